"""The prefix tree of a step's rows: the cost of each row when packed, and the prefix that any two rows share.

A row has one token sequence (a `Text`) for each field whose name ends in `tokens`: usually one, and two in a pair. A
field of hard negatives has several. A row's prefix is the common prefix of its sequences. Rows are sorted by prefix,
and then indexed in that order.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from accel.data.batching.costs import SHORTEST_SHARED_PREFIX, Packing, packed_cost
from accel.data.collation import IGNORED_LABEL, Batch, Instance, Sequences

# Longest common prefixes (LCPs).
#
# In lexicographic order, sequences that begin alike are neighbours. A sequence's LCP is the number of leading tokens it
# shares with the one before it, and any two sequences share the minimum of the LCPs between them. So the LCP array
# describes the whole prefix tree, and computing each prefix once saves exactly its sum.


def sorted_lcps(texts: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return the indices of the sequences in sorted order, and the LCP of each in that order. The first LCP is 0."""
    keys = [text.astype(np.int32).tobytes() for text in texts]  # any order of the tokens will do
    order = sorted(range(len(texts)), key=keys.__getitem__)
    lcps = [common_length(texts[before], texts[index]) for before, index in itertools.pairwise(order)]
    return order, [0, *lcps][: len(texts)]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    if not length or first[0] != second[0]:
        return 0
    differs = first[:length] != second[:length]
    place = int(differs.argmax())
    return place if differs[place] else length


def worthwhile_lcps(lcps: Sequence[int], shortest: int = SHORTEST_SHARED_PREFIX) -> list[int]:
    """Return the LCPs without the forks that are under `shortest` tokens past the last kept fork, or past the start."""
    # A fork's parent is the larger of the nearest smaller LCPs on its two sides.
    on_left = _nearest_shallower(lcps, range(len(lcps)))
    on_right = _nearest_shallower(lcps, range(len(lcps) - 1, -1, -1))
    kept = [0] * len(lcps)
    for index in sorted(range(len(lcps)), key=lcps.__getitem__):
        parents = [kept[other] for other in (on_left[index], on_right[index]) if other is not None]
        above = max(parents, default=0)
        kept[index] = lcps[index] if lcps[index] - above >= shortest else above
    return kept


def _nearest_shallower(lcps: Sequence[int], direction: range) -> list[int | None]:
    nearest: list[int | None] = [None] * len(lcps)
    rising: list[int] = []
    for index in direction:
        while rising and lcps[rising[-1]] >= lcps[index]:
            rising.pop()
        nearest[index] = rising[-1] if rising else None
        rising.append(index)
    return nearest


# The rows' token sequences, and their costs when packed.


@dataclass(frozen=True)
class Text:
    tokens: np.ndarray
    """The tokens that are computed: no padding, and none after a language model's last target."""
    targets: int


def texts_of(row: Mapping[str, Any]) -> list[Text]:
    """Return the token sequences of an instance or of a padded batch's row. Empty if no field is named `*tokens`."""
    texts = []
    for key, value in row.items():
        if not isinstance(key, str) or not key.endswith("tokens"):
            continue
        side = key.removesuffix("tokens")
        if (masks := row.get(f"{side}mask")) is not None and (isinstance(masks, Sequences) or _has_rows(masks)):
            several = [texts_of({"tokens": own, "mask": mask}) for own, mask in zip(value, masks, strict=False)]
            texts += [text for text in itertools.chain.from_iterable(several) if len(text.tokens)]
            continue
        if (tokens := _flat_integers(value)) is None:
            continue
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
    """Split a padded batch's tensors into one dict for each row."""
    fields = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor) and value.dim()}
    count = min(map(len, fields.values()), default=0)
    return [{key: value[row] for key, value in fields.items()} for row in range(count)]


def joined_tokens(rows: Sequence[Sequence[Text]], packing: Packing) -> int:
    """Count the tokens of these rows when packed into one microbatch, before the total is rounded up."""
    groups = [[text for row in rows for text in row]] if packing.shares_across_rows else rows
    total = sum(len(text.tokens) for row in rows for text in row)
    return total - sum(sum(_lcps_among(texts)) for texts in groups) if packing.shares_prefixes else total


def batch_tokens(batch: Batch, packing: Packing) -> int:
    """Return the `joined_tokens` of a padded batch."""
    return joined_tokens([texts_of(row) for row in rows_of(batch)], packing)


class PrefixTree:
    """Rows sorted by prefix. A set of rows costs their sum, in tokens, less each one's LCP with the one before it."""

    def __init__(
        self, order: list[int], tokens: list[int], costs: list[float], lcps: list[int], head_share: float = 0.0
    ) -> None:
        self.order = order
        """For each sorted position, the row's index in the step."""
        self.tokens = tokens
        self.costs = costs
        self.lcps = lcps
        """For each row, the number of leading tokens that it shares with the row before it."""
        self._head_share = head_share
        self._shares_any = any(lcps)

    @staticmethod
    def of_lengths(lengths: Sequence[int]) -> "PrefixTree":
        """Build the tree of rows that share no prefix, and whose tokens all cost the same."""
        costs = [packed_cost(length) for length in lengths]
        return PrefixTree(list(range(len(lengths))), list(lengths), costs, [0] * len(lengths))

    @staticmethod
    def of_texts(rows: Sequence[Sequence[Text]], packing: Packing, head_share: float = 0.0) -> "PrefixTree":
        """Build the tree of rows of at least one sequence each. `head_share` is the LM head's fraction of FLOPs."""
        head_share = head_share if packing.chunks_head else 0.0
        tokens = []
        costs = []
        prefixes = []
        for texts in rows:
            inner = _lcps_among(texts) if packing.shares_prefixes else []
            whole = sum(packed_cost(len(text.tokens), text.targets, head_share) for text in texts)
            tokens.append(sum(len(text.tokens) for text in texts) - sum(inner))
            costs.append(whole - sum(packed_cost(lcp, 0, head_share) for lcp in inner))
            prefixes.append(texts[0].tokens[: min(inner[1:], default=None)])

        order = list(range(len(rows)))
        lcps = [0] * len(rows)
        if packing.shares_prefixes and packing.shares_across_rows:
            order, all_lcps = sorted_lcps(prefixes)
            lcps = worthwhile_lcps(all_lcps)
        return PrefixTree(order, [tokens[row] for row in order], [costs[row] for row in order], lcps, head_share)

    def __len__(self) -> int:
        return len(self.order)

    def shared(self, first: int, second: int) -> int:
        """Return the length of two rows' common prefix. `first` must be less than `second`."""
        if not self._shares_any:
            return 0
        level = (second - first).bit_length() - 1
        least = self._sparse_table[level]
        return min(least[first + 1], least[second + 1 - (1 << level)])

    def saving(self, shared: int) -> float:
        """Return the cost saved by reusing a prefix of `shared` tokens. Its targets still each go through the head."""
        return packed_cost(shared, 0, self._head_share) if shared else 0.0

    @cached_property
    def _sparse_table(self) -> list[list[int]]:
        """For range-minimum queries: [level][index] is the minimum of the 2 ** level LCPs from that index on."""
        levels = [np.array(self.lcps)]
        width = 1
        while 2 * width <= len(self.lcps):
            levels.append(np.minimum(levels[-1][:-width], levels[-1][width:]))
            width *= 2
        return [level.tolist() for level in levels]


def _lcps_among(texts: Sequence[Text]) -> list[int]:
    return worthwhile_lcps(sorted_lcps([text.tokens for text in texts])[1]) if len(texts) > 1 else []


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 2


def _flat_integers(value: Any, length: int | None = None) -> np.ndarray | None:
    """Return the field as an array if it is a flat list of integers (of `length`, if given), and else None."""
    if not isinstance(value, np.ndarray | torch.Tensor | list | tuple):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # ragged lists, or a tensor that NumPy can't view
        return None
    is_flat = array.ndim == 1 and array.dtype.kind in "biu"
    return array if is_flat and length in (None, len(array)) else None
