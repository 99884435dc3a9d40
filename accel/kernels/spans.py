"""Packing a microbatch's rows into one sequence, with each shared prefix once; and the attention window in a row.

The packed tokens are cut into segments, called *spans*. A row is a path in a tree of spans: its shared prefixes, and
then the part that is its own. A token attends to its own span and to that span's ancestors. Spans are listed parents
first, so the tokens of a span's descendants follow it without a gap.

A *place* is an index into the flattened padded batch: `row * length + position`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel.data.batching.costs import SHORTEST_SHARED_PREFIX
from accel.data.batching.prefix_tree import sorted_lcps, worthwhile_lcps

NO_PARENT = -1
NOT_COMPUTED = -1
_DUMMY_PREFIXES = 2


# The attention window: which tokens of its own row a token attends to.


@dataclass(frozen=True)
class AttentionWindow:
    is_causal: bool
    window: int | None = None
    """The greatest distance to a key."""
    chunk: int | None = None
    """A row is cut into pieces of this many tokens, which don't see each other."""

    def within(self, length: int) -> "AttentionWindow":
        """Return this window without the limits that have no effect on a row of this length."""
        window = self.window if self.window is not None and self.window < length - 1 else None
        chunk = self.chunk if self.chunk is not None and self.chunk < length else None
        return AttentionWindow(self.is_causal, window, chunk)

    @property
    def is_local(self) -> bool:
        return self.window is not None or self.chunk is not None

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the boolean mask (queries, keys) for positions (queries,) and (keys,)."""
        distance = queries[:, None] - keys
        allowed = distance >= 0 if self.is_causal else torch.ones_like(distance, dtype=torch.bool)
        if self.window is not None:
            allowed = allowed & (distance.abs() <= self.window)
        if self.chunk is not None:
            allowed = allowed & (queries[:, None] // self.chunk == keys // self.chunk)
        return allowed

    def keys_of(self, position: int, length: int) -> range:
        """Return the positions that the query at `position` attends to, in a row of this length."""
        start = 0
        stop = position + 1 if self.is_causal else length
        if self.window is not None:
            start = max(start, position - self.window)
            stop = min(stop, position + self.window + 1)
        if self.chunk is not None:
            first = position - position % self.chunk
            start = max(start, first)
            stop = min(stop, first + self.chunk)
        return range(start, stop)


# Packing.


class AttentionTables(NamedTuple):
    """The tables of `Spans` that attention reads. On a device the host knows only their sizes, so those say enough."""

    bounds: Tensor
    parents: Tensor
    positions: Tensor
    span_starts: Tensor
    subtree_ends: Tensor
    columns: Tensor
    prefixes: Tensor

    @property
    def longest_row(self) -> int:
        return len(self.columns)

    @property
    def has_shared_prefix(self) -> bool:
        return len(self.prefixes) > _DUMMY_PREFIXES


@dataclass(frozen=True)
class Spans:
    places: Tensor
    """(tokens,): the place that each packed token is taken from. A shared one is taken from one of its rows."""
    grid: Tensor
    """(rows, length): the index of the packed token for each place, or `NOT_COMPUTED`."""
    bounds: Tensor
    """(spans + 1,): where each span starts, and the last one ends (`cu_seqlens`)."""
    parents: Tensor
    """(spans + 1,): each span's parent. The last entry is a dummy: a compiled graph would specialise on a size of 1."""
    positions: Tensor
    """(tokens,): each token's position in its rows."""
    span_starts: Tensor
    """(tokens,): where each token's span starts."""
    subtree_ends: Tensor
    """(tokens,): where the subtree of each token's span ends."""
    columns: Tensor
    """(length,): the positions of a padded row."""
    prefixes: Tensor
    """The spans that have descendants, and then two dummy entries, for the same reason as in `parents`."""

    def as_dict(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def for_attention(self) -> AttentionTables:
        return AttentionTables(*[getattr(self, name) for name in AttentionTables._fields])

    def join(self, padded: Tensor) -> Tensor:
        """Pack (rows, length), or what broadcasts to that, into (1, tokens)."""
        return padded.expand_as(self.grid).flatten().index_select(0, self.places)[None]

    def pad(self, joined: Tensor) -> Tensor:
        """Unpack (tokens, ...) into (rows, length, ...). The first token stands in for those that were not computed."""
        padded = joined.index_select(0, self.grid.flatten().clamp(min=0))
        return padded.view(*self.grid.shape, *joined.shape[1:])


@dataclass(frozen=True)
class Order:
    """The rows in the order in which they are packed."""

    rows: list[int]
    reused: list[int]
    """The length of the prefix that each row shares with the one before it (its LCP)."""
    lengths: list[int]

    @property
    def tokens(self) -> int:
        return sum(self.lengths) - sum(self.reused)

    @staticmethod
    def apart(lengths: Sequence[int]) -> "Order":
        """Order rows that share nothing by length, so that attention takes those of one length in one call."""
        rows = sorted((row for row, length in enumerate(lengths) if length), key=lengths.__getitem__)
        return Order(rows, [0] * len(rows), [lengths[row] for row in rows])

    @staticmethod
    def sharing(
        texts: Sequence[np.ndarray], groups: Sequence[Sequence[int]], shortest: int = SHORTEST_SHARED_PREFIX
    ) -> "Order":
        """Sort the rows to share prefixes. Only the rows of one of `groups` share with each other."""
        rows: list[int] = []
        reused: list[int] = []
        for group in groups:
            members = [row for row in group if len(texts[row])]
            order, lcps = sorted_lcps([texts[row] for row in members])
            rows += [members[index] for index in order]
            reused += worthwhile_lcps(lcps, shortest)
        if not any(reused):
            return Order.apart([len(text) for text in texts])
        return Order(rows, reused, [len(texts[row]) for row in rows])


def lay_out(order: Order, shape: Sequence[int], total: int | None = None) -> Spans:
    """Build the spans. `shape` is the padded batch's. Dummy spans, which no row sees, pad the tokens to `total`."""
    width = shape[1]
    grid = np.full(shape, NOT_COMPUTED, dtype=np.int64)
    places: list[np.ndarray] = []
    bounds = [0]
    parents: list[int] = []
    path: list[tuple[int, int]] = []  # the spans of the latest row, each with the position at which it ends

    for index, (row, reused, length) in enumerate(zip(order.rows, order.reused, order.lengths, strict=True)):
        grid[row, :reused] = grid[order.rows[index - 1], :reused]
        grid[row, reused:length] = np.arange(bounds[-1], bounds[-1] + length - reused)
        places.append(row * width + np.arange(reused, length))
        path = [(span, end) for span, end in path if end <= reused]
        start = reused
        for end in _ends_of_spans(order, index):
            parents.append(path[-1][0] if path else NO_PARENT)
            path.append((len(parents) - 1, end))
            bounds.append(bounds[-1] + end - start)
            start = end

    while total and bounds[-1] < total:
        count = min(total - bounds[-1], width)  # kernels count on no span being longer than a row
        places.append(np.full(count, width - 1))
        parents.append(NO_PARENT)
        bounds.append(bounds[-1] + count)

    all_places = np.concatenate(places)
    sizes = np.diff(bounds)
    return Spans(
        places=torch.from_numpy(all_places),
        grid=torch.from_numpy(grid),
        bounds=_table(bounds),
        parents=_table([*parents, NO_PARENT]),
        positions=_table(all_places % width),
        span_starts=_table(np.repeat(bounds[:-1], sizes)),
        subtree_ends=_table(np.repeat(ends_of_subtrees(bounds, parents), sizes)),
        columns=_table(np.arange(width)),
        prefixes=_table(sorted(set(parents) - {NO_PARENT}) + [NO_PARENT] * _DUMMY_PREFIXES),
    )


def ends_of_subtrees(bounds: Sequence[int], parents: Sequence[int]) -> list[int]:
    """Return, for each span, the token index at which its last descendant ends."""
    ends = list(bounds[1:])
    for span in reversed(range(len(ends))):
        if parents[span] != NO_PARENT:
            ends[parents[span]] = max(ends[parents[span]], ends[span])
    return ends


def _ends_of_spans(order: Order, index: int) -> list[int]:
    """Return where a row's new spans end: its new tokens are cut wherever a later row diverges from them."""
    reused = order.reused[index]
    ends = {order.lengths[index]}
    in_common = order.lengths[index]
    for later in range(index + 1, len(order.rows)):
        in_common = min(in_common, order.reused[later])
        if in_common <= reused:
            break
        ends.add(in_common)
    return sorted(ends - {reused})


def _table(numbers: Sequence[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.asarray(numbers, dtype=np.int32))
