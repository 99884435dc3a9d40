"""Comparing a packed pass with the model's own, part by part.

Both run on the model's twin, on a few short rows of the data's own tokens that have padding, a shared prefix and a
nested one. They are compared value by value. What rows this short can't show is looked for apart: `traits` reads the
config, the audit follows each mask along a very long row, and `_FarIndices` moves the joined row far along.
"""

import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accel.costs.packing import Packing
from accel.data.collation import IGNORED_LABEL
from accel.models.huggingface import configuration
from accel.models.huggingface.head import Head
from accel.models.huggingface.packing import interface, traits
from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.packing.tables import Rules, Text, make_tables
from accel.models.huggingface.packing.task import PackableTask
from accel.models.huggingface.packing.twin import make_twin, running_twin
from accel.parallel.spans.tree import Spans

logger = logging.getLogger(__name__)

_PREFIX = 3
# Each letter is a token. Joined, they are 29 and no size of a model; with the prefixes shared, 20.
_ROWS = ("abcdefghij", "abcdefkl", "abcmno", "pq_rs")
_DISTINCT_TOKENS = 19
_FAR = 2**20
# Of the spread of the values. Rounding is a hundred times less, and a token seen wrongly a hundred times more.
_TOLERANCE = 1e-3
_NO_INTERFACE = "its layers don't attend through transformers' attention interface"


@dataclass
class Findings:
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why, for each part that is not exact."""
    head_sizes: set[int] = field(default_factory=set)


def check(
    model: Any, task: PackableTask, head: Head | None, parts: list[str], tokens: Tensor | None, with_types: bool
) -> Findings:
    """`parts` are names of `Packing`'s fields. `tokens` are some of the data's."""
    with running_twin(), warnings.catch_warnings(action="ignore"):
        text = _sample(model, task, tokens, with_types)
        findings = _check_twin(model, task, head, parts, text, seed=0)
        # Rounding may tip a router's choice between two experts. A true difference shows with any weights.
        if any("differ" in reason for reason in findings.obstacles.values()):
            findings = _check_twin(model, task, head, parts, text, seed=1)
    return findings


def _check_twin(model: Any, task: PackableTask, head: Head | None, parts: list[str], text: Text, seed: int) -> Findings:
    findings = Findings()
    try:
        twin = make_twin(model, head, seed)
        interface.uninstall(twin)
        expected = task.trial_values(twin, text, None)
    except Exception as error:  # a model's own code may do anything; a true fault of it shows in training
        logger.debug("The model's twin can't run.", exc_info=True)
        return Findings(dict.fromkeys(parts, f"it can't be checked on the host ({_named(error)})"))

    for part in parts:
        if part == "shares_prefixes" and "joins_rows" in findings.obstacles:
            findings.obstacles[part] = findings.obstacles["joins_rows"]
            continue
        packing = Packing(joins_rows=True, shares_prefixes=part == "shares_prefixes")
        packing = Packing(chunks_head=True) if part == "chunks_head" else packing
        with interface.audited() as audit:
            try:
                obstacle = _difference(_packed_values(twin, task, head, text, packing), expected)
                if part == "joins_rows" and not obstacle:  # an unpacked pass must stay what it was
                    obstacle = _difference(task.trial_values(twin, text, None), expected)
            except interface.NotJoinable as error:
                obstacle = str(error)
            except Exception as error:
                logger.debug("A packed pass fails.", exc_info=True)
                is_unused = packing.joins_rows and not traits.knows_interface(twin)
                obstacle = _NO_INTERFACE if is_unused else f"a packed pass fails ({_named(error)})"
            else:
                obstacle = _NO_INTERFACE if packing.joins_rows and not audit.head_sizes else obstacle
        interface.uninstall(twin)
        findings.head_sizes |= audit.head_sizes
        if obstacle:
            findings.obstacles[part] = obstacle
    return findings


def _packed_values(twin: Any, task: PackableTask, head: Head | None, text: Text, packing: Packing) -> Tensor:
    tables = make_tables({"tokens": text}, Rules(packing, always_joins=True, shortest_shared=_PREFIX))
    texts = {name: Spans(**spans) for name, spans in tables.get("joined", {}).items()}
    own_head = head if packing.chunks_head else None
    packed = PackedPass(texts, tables.get("targets"), own_head, traits.position_padding(twin))
    if packing.joins_rows:
        interface.install(twin)
    is_only_joined = packing.joins_rows and not packing.shares_prefixes
    with _FarIndices(len(texts["tokens"].places)) if is_only_joined else nullcontext():
        return task.trial_values(twin, text, packed)


def _difference(found: Tensor, expected: Tensor) -> str | None:
    found = found.double()
    expected = expected.double()
    allowed = _TOLERANCE * expected.std() + 1e-5 * expected.abs().max()
    if found.shape == expected.shape and (found - expected).abs().max() <= allowed:
        return None
    return "its results differ from those of its own pass"


def _sample(model: Any, task: PackableTask, tokens: Tensor | None, with_types: bool) -> Text:
    words = _words(model, tokens)
    # A text may hold the padding's token, which some models treat apart wherever it stands.
    spelling = {chr(ord("a") + number): word for number, word in enumerate(words)}
    spelling["_"] = configuration.token_id(model.config, "pad_token_id") or 0
    width = min(len(_ROWS[0]), configuration.longest_input(model) or len(_ROWS[0]))
    rows = [torch.tensor([spelling[letter] for letter in row[:width]]) for row in _ROWS]

    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # (rows, length)
    positions = torch.arange(width).expand_as(padded)
    mask = positions < torch.tensor([len(row) for row in rows])[:, None]
    kinds = getattr(model.config, "type_vocab_size", None) or 2
    types = (positions >= _PREFIX + 1).long().clamp(max=kinds - 1) * mask if with_types else None
    if not task.predicts_tokens:
        return Text(padded, mask.long(), types)
    # Rows that share a token give it different labels.
    labels = torch.tensor(words)[torch.arange(padded.numel()).view_as(padded) % len(words)]
    labels = labels.masked_fill(~mask | (positions == 0) & task.is_causal, IGNORED_LABEL)
    return Text(padded, None if task.is_causal else mask.long(), types, labels, task.is_causal)


def _words(model: Any, tokens: Tensor | None) -> list[int]:
    """The data's, and then others of the vocabulary if it has too few."""
    size = model.get_input_embeddings().weight.shape[0]
    outputs = model.get_output_embeddings()
    size = size if outputs is None else min(size, outputs.weight.shape[0])
    padding = configuration.token_id(model.config, "pad_token_id")
    real = [] if tokens is None else tokens.flatten()[:4096].tolist()
    spare = range(size // 2, min(size, size // 2 + 2 * _DISTINCT_TOKENS))
    words = [word for word in dict.fromkeys([*real, *spare]) if 0 <= word < size and word != padding] or [0]
    return [words[number % len(words)] for number in range(_DISTINCT_TOKENS)]


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:100]


class _FarIndices(TorchFunctionMode):
    """A model that numbers the joined tokens itself, in spite of their positions, is given very large numbers.

    Llama 4 scales its queries by such numbers, but only from the 8,192nd on.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result + _FAR if function is torch.arange and len(result) == self._tokens else result
