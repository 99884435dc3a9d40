"""Laying a microbatch's rows end to end, with each shared prefix once.

The joined tokens are cut into *spans*. A row is a path in a tree of spans: its shared beginnings, and then the part
that is its own. A token attends to its own span and to that span's ancestors. Spans are listed parents first, so the
tokens of all that descends from a span follow it without a gap.

A *place* is an index into the padded batch, counting through all rows: `row * length + position`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from accel.costs.packing import SHORTEST_SHARED_PREFIX
from accel.data.prefixes import sorted_links, worthwhile_links

NO_PARENT = -1
NOT_COMPUTED = -1


@dataclass(frozen=True)
class Spans:
    places: Tensor
    """(tokens,): where each joined token is taken from. A shared one is taken from one of its rows."""
    grid: Tensor
    """(rows, length): the joined token that stands for each place, or `NOT_COMPUTED`."""
    bounds: Tensor
    """(spans + 1,): where each span starts, and the last one ends."""
    parents: Tensor
    """(spans + 1,). The last entry means nothing: a captured graph would not take a size of 1 for a general one."""
    keys: Tensor
    """(keys,): for each span in turn, the tokens of its ancestors and its own."""
    key_bounds: Tensor
    """(spans + 1,): the bounds of the spans in `keys`."""

    def as_dict(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def join(self, padded: Tensor) -> Tensor:
        """From (rows, length), or what broadcasts to that, to (1, tokens)."""
        return padded.expand_as(self.grid).flatten().index_select(0, self.places)[None]

    def pad(self, joined: Tensor) -> Tensor:
        """From (tokens, ...) to (rows, length, ...). The first token stands in for those that were not computed."""
        padded = joined.index_select(0, self.grid.flatten().clamp(min=0))
        return padded.view(*self.grid.shape, *joined.shape[1:])


@dataclass(frozen=True)
class Order:
    """The rows as they are laid down."""

    rows: list[int]
    reused: list[int]
    """How many tokens each of them has in common with the one before it."""
    lengths: list[int]

    @property
    def tokens(self) -> int:
        return sum(self.lengths) - sum(self.reused)

    @staticmethod
    def apart(lengths: Sequence[int]) -> "Order":
        """Rows of one length become neighbours, which attention takes in one call."""
        rows = sorted((row for row, length in enumerate(lengths) if length), key=lengths.__getitem__)
        return Order(rows, [0] * len(rows), [lengths[row] for row in rows])

    @staticmethod
    def sharing(
        texts: Sequence[np.ndarray], groups: Sequence[Sequence[int]], shortest: int = SHORTEST_SHARED_PREFIX
    ) -> "Order":
        """Only the rows of one of `groups` share with each other."""
        rows: list[int] = []
        reused: list[int] = []
        for group in groups:
            members = [row for row in group if len(texts[row])]
            order, links = sorted_links([texts[row] for row in members])
            rows += [members[index] for index in order]
            reused += worthwhile_links(links, shortest)
        if not any(reused):
            return Order.apart([len(text) for text in texts])
        return Order(rows, reused, [len(texts[row]) for row in rows])


def lay_out(order: Order, shape: Sequence[int], total: int | None = None) -> Spans:
    """`shape` is that of the padded batch. Fillers, which no row sees, bring the tokens up to `total`."""
    width = shape[1]
    grid = np.full(shape, NOT_COMPUTED, dtype=np.int64)
    places: list[np.ndarray] = []
    keys: list[np.ndarray] = []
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
            keys.append(grid[row, :end])
            start = end

    while total and bounds[-1] < total:
        count = min(total - bounds[-1], width)  # kernels count on no span being longer than a row
        places.append(np.full(count, width - 1))
        keys.append(np.arange(bounds[-1], bounds[-1] + count))
        parents.append(NO_PARENT)
        bounds.append(bounds[-1] + count)

    return Spans(
        places=torch.from_numpy(np.concatenate(places)),
        grid=torch.from_numpy(grid),
        bounds=_table(bounds),
        parents=_table([*parents, NO_PARENT]),
        keys=torch.from_numpy(np.concatenate(keys)),
        key_bounds=_table(np.cumsum([0, *map(len, keys)])),
    )


def _ends_of_spans(order: Order, index: int) -> list[int]:
    """A row's new tokens are cut wherever a later row parts from them."""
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
