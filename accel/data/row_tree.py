"""A step's rows as a model that joins them will compute them: what each costs, and what any two have in common.

A row has a text for each field that is named like `tokens`: one as a rule, and two in a pair. Its *stem* is what all
its texts begin with. Rows are sorted by their stems, and from then on named by their places in that order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from accel.costs.microbatches import packed_cost
from accel.costs.packing import Packing
from accel.data.collation import IGNORED_LABEL, Batch, Instance
from accel.data.prefixes import sorted_links, worthwhile_links


@dataclass(frozen=True)
class Text:
    tokens: np.ndarray
    """Those that are computed: not padding, and nothing that only follows a language model's last target."""
    targets: int


def texts_of(row: Mapping[str, Any]) -> list[Text]:
    """Of an instance, or of a row of a padded batch. None are found where the fields have other names."""
    texts = []
    for key, value in row.items():
        if not isinstance(key, str) or not key.endswith("tokens") or (tokens := _flat_integers(value)) is None:
            continue
        side = key.removesuffix("tokens")
        mask = _flat_integers(row.get(f"{side}mask"), len(tokens))
        labels = _flat_integers(row.get(f"{side}labels"), len(tokens))
        places = np.empty(0, dtype=int) if labels is None else np.flatnonzero(labels != IGNORED_LABEL)
        if mask is not None:
            tokens = tokens[mask != 0]
        elif labels is not None:
            tokens = tokens[: places[-1] + 1 if len(places) else 0]
        texts.append(Text(tokens, len(tokens) if labels is None else len(places)))
    return texts


def rows_of(batch: Batch) -> list[Instance]:
    """The rows of a padded batch's tensors."""
    fields = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor) and value.dim()}
    count = min(map(len, fields.values()), default=0)
    return [{key: value[row] for key, value in fields.items()} for row in range(count)]


def joined_tokens(rows: Sequence[Sequence[Text]], packing: Packing) -> int:
    """How many tokens one microbatch of these rows has when they are joined, before that is rounded."""
    groups = [[text for row in rows for text in row]] if packing.shares_across_rows else rows
    total = sum(len(text.tokens) for row in rows for text in row)
    return total - sum(map(_shared_among, groups)) if packing.shares_prefixes else total


def batch_tokens(batch: Batch, packing: Packing) -> int:
    """`joined_tokens` of a padded batch."""
    return joined_tokens([texts_of(row) for row in rows_of(batch)], packing)


class RowTree:
    """Costs are in tokens. A set of rows costs their sum, less what each has in common with the one before it."""

    def __init__(
        self, order: list[int], tokens: list[int], costs: list[float], links: list[int], head_share: float = 0.0
    ) -> None:
        self.order = order
        """For each place, the row's index in the step."""
        self.tokens = tokens
        self.costs = costs
        self.links = links
        """The tokens that a row shares with the one before it."""
        self._head_share = head_share
        self._shares_any = any(links)

    @staticmethod
    def of_lengths(lengths: Sequence[int]) -> "RowTree":
        """For rows that share nothing, and whose tokens all cost alike."""
        costs = [packed_cost(length) for length in lengths]
        return RowTree(list(range(len(lengths))), list(lengths), costs, [0] * len(lengths))

    @staticmethod
    def of_texts(rows: Sequence[Sequence[Text]], packing: Packing, head_share: float = 0.0) -> "RowTree":
        """Every row must have a text. `head_share` is the head's part of a token's arithmetic."""
        head_share = head_share if packing.chunks_head else 0.0
        tokens = []
        costs = []
        stems = []
        for texts in rows:
            inner = _links_among(texts) if packing.shares_prefixes and len(texts) > 1 else []
            whole = sum(packed_cost(len(text.tokens), text.targets, head_share) for text in texts)
            tokens.append(sum(len(text.tokens) for text in texts) - sum(inner))
            costs.append(whole - sum(packed_cost(link, 0, head_share) for link in inner))
            stems.append(texts[0].tokens[: min(inner[1:], default=None)])

        order = list(range(len(rows)))
        links = [0] * len(rows)
        if packing.shares_prefixes and packing.shares_across_rows:
            order, all_links = sorted_links(stems)
            links = worthwhile_links(all_links)
        return RowTree(order, [tokens[row] for row in order], [costs[row] for row in order], links, head_share)

    def __len__(self) -> int:
        return len(self.order)

    def shared(self, first: int, second: int) -> int:
        """The tokens that two rows have in common. `first` is the earlier."""
        if not self._shares_any:
            return 0
        level = (second - first).bit_length() - 1
        least = self._least_links[level]
        return min(least[first + 1], least[second + 1 - (1 << level)])

    def saving(self, shared: int) -> float:
        """What it saves to compute a prefix once less. Its targets, if any, still each go through the head."""
        return packed_cost(shared, 0, self._head_share) if shared else 0.0

    @cached_property
    def _least_links(self) -> list[list[int]]:
        """At [level][place], the least of the 2 ** level links from that place on."""
        levels = [np.array(self.links)]
        width = 1
        while 2 * width <= len(self.links):
            levels.append(np.minimum(levels[-1][:-width], levels[-1][width:]))
            width *= 2
        return [level.tolist() for level in levels]


def _links_among(texts: Sequence[Text]) -> list[int]:
    return worthwhile_links(sorted_links([text.tokens for text in texts])[1])


def _shared_among(texts: Sequence[Text]) -> int:
    return sum(_links_among(texts)) if len(texts) > 1 else 0


def _flat_integers(value: Any, length: int | None = None) -> np.ndarray | None:
    """The field as an array, if it is a flat list of integers, and of that length."""
    if not isinstance(value, np.ndarray | torch.Tensor | list | tuple):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # ragged lists, or a tensor that NumPy can't view
        return None
    is_flat = array.ndim == 1 and array.dtype.kind in "biu"
    return array if is_flat and length in (None, len(array)) else None
