"""Packing a microbatch, on the host.

A packed batch is the padded one with a field `packed`, which holds tables of indices into it: `targets`, the places of
the labels that count, and under `joined`, the `Spans` of each text whose rows are joined.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.costs.packing import SHORTEST_SHARED_PREFIX, Packing, rounded_total
from accel.data.collation import IGNORED_LABEL
from accel.parallel.spans.split import TokenSplit
from accel.parallel.spans.tree import Order, Spans, lay_out


@dataclass(frozen=True)
class Text:
    """What one call of the model is given. Each tensor is (rows, length)."""

    tokens: Tensor
    mask: Tensor | None = None
    token_types: Tensor | None = None
    labels: Tensor | None = None
    """Of a task that predicts tokens."""
    is_causal: bool = False
    """Whether no label depends on the tokens after it."""
    examples: int | None = None
    """If there are fewer than rows: row `n` is then of example `n % examples`."""
    needs_all_tokens: bool = False
    """Whether those of the mask that no label depends on must be computed too."""


@dataclass(frozen=True)
class Rules:
    parts: Packing
    always_joins: bool = False
    """Even where that saves nothing."""
    split: TokenSplit | None = None
    shows_width: bool = False
    """Whether some token must stand at the last position of the padded rows."""
    shortest_shared: int = SHORTEST_SHARED_PREFIX


def make_tables(texts: Mapping[str, Text], rules: Rules) -> dict[str, Any]:
    """Empty if there is nothing to gain."""
    tables: dict[str, Any] = {}
    if rules.parts.joins_rows:
        laid_out = {name: _spans(text, rules) for name, text in texts.items()}
        if joined := {name: spans.as_dict() for name, spans in laid_out.items() if spans is not None}:
            tables["joined"] = joined
    for text in texts.values():
        if text.labels is not None and (tables or rules.parts.chunks_head):
            targets = (text.labels != IGNORED_LABEL).flatten().nonzero().flatten()
            if not len(targets):
                return {}
            tables["targets"] = targets
            if rules.split is not None and "joined" in tables:
                (joined_text,) = tables["joined"].values()
                own = rules.split.own_targets(joined_text["grid"].flatten()[targets], len(joined_text["places"]))
                tables |= {} if own is None else {"own_targets": own}
    return tables


def _spans(text: Text, rules: Rules) -> Spans | None:
    lengths = _needed_lengths(text)
    if lengths is None or not any(lengths):
        return None
    order = _sharing(text, lengths, rules) if text.is_causal and rules.parts.shares_prefixes else Order.apart(lengths)
    total = order.tokens + rules.shows_width
    if rules.parts.repeats_shapes:
        total = rounded_total(total)
    if rules.split is not None:
        total = rules.split.length(total)
    if total >= text.tokens.numel() and not rules.always_joins:
        return None  # the model's own batched attention is the fastest then
    return lay_out(order, text.tokens.shape, total)


def _needed_lengths(text: Text) -> list[int] | None:
    """How much of each row must be computed. `None` unless that is a beginning of the row with no padding in it.

    Models differ in how they count positions across padding, so other rows are left to the model.
    """
    rows, width = text.tokens.shape
    ends = torch.arange(1, width + 1, device=text.tokens.device)
    lengths = text.tokens.new_full((rows,), width)
    if text.mask is not None:
        lengths = (text.mask != 0).sum(1)
        if not torch.equal(text.mask != 0, ends <= lengths[:, None]):
            return None
    if text.labels is None or text.needs_all_tokens:
        return lengths.tolist() if lengths.all() else None
    if text.labels.shape != text.tokens.shape or not width:
        return None

    last_targets = ((text.labels != IGNORED_LABEL) * ends).amax(1)
    if (last_targets > lengths).any():
        return None
    return (last_targets if text.is_causal else lengths * (last_targets > 0)).tolist()


def _sharing(text: Text, lengths: list[int], rules: Rules) -> Order:
    marks = text.tokens.numpy()
    if text.token_types is not None:  # a token of another type is another token
        types = text.token_types.numpy().astype(np.int64)
        marks = marks * (types.max() + 1) + types
    rows = range(len(lengths))
    examples = text.examples or len(rows)
    groups = [rows] if rules.parts.shares_across_rows else [rows[example::examples] for example in range(examples)]
    return Order.sharing([marks[row, : lengths[row]] for row in rows], groups, rules.shortest_shared)
