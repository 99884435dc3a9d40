"""From the loader's microbatches to the pipeline's: enough of them to fill it, and none larger than was planned for."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accel.common.arithmetic import ceil_div
from accel.data.batching.costs import Packing
from accel.data.batching.packed import split_batch
from accel.data.batching.prefix_tree import batch_tokens, joined_tokens, rows_of, texts_of
from accel.data.microbatches import Microbatch, count_rows, row_size, take_rows

LossWeight = Callable[[dict[str, Any]], float]

_NO_PACKING = Packing()


@dataclass(frozen=True)
class Largest:
    """The microbatch that the plan has memory for: this many rows of this size, or more rows that are shorter."""

    rows: int
    row_size: int

    @staticmethod
    def like(example: dict[str, Any], rows: int, packing: Packing) -> "Largest":
        """The example has the longest row, whose size is in packed tokens if the model packs it."""
        packed_rows = rows_of(example) if packing.joins_rows else []
        longest = max((joined_tokens([texts_of(row)], packing) for row in packed_rows), default=0)
        return Largest(rows, longest or row_size(example))

    @property
    def tokens(self) -> int:
        return self.rows * self.row_size

    def rows_like(self, batch: dict[str, Any]) -> int:
        return max(self.rows, self.tokens // row_size(batch))


def cut_finer(
    microbatches: Sequence[Microbatch],
    count: int,
    loss_weight: LossWeight,
    largest: Largest | None = None,
    packing: Packing = _NO_PACKING,
) -> list[Microbatch]:
    """Cut by rows until there are `count` microbatches and none is above `largest`, as far as the rows go.

    Padded rows are cut into equal runs. Rows that the model joins go by their tokens, and are balanced by their costs.
    """
    rows = [_divisible_rows(microbatch) for microbatch in microbatches]
    tokens = [_packed_tokens(microbatch.batch, packing) for microbatch in microbatches]
    parts = [1] * len(rows)
    if largest:
        # The loader groups by length and not evenly, so one may be too large even where there are enough.
        for index, microbatch in enumerate(microbatches):
            by_rows = math.ceil(rows[index] / largest.rows_like(microbatch.batch))
            parts[index] = min(ceil_div(tokens[index], largest.tokens), rows[index]) or by_rows

    # Each further part goes to the microbatch whose parts are largest.
    sizes = tokens if all(tokens) else rows
    by_part_size = [(-sizes[index] / parts[index], index) for index in range(len(rows)) if parts[index] < rows[index]]
    heapq.heapify(by_part_size)
    for _ in range(min(count, sum(rows)) - sum(parts)):
        _, index = heapq.heappop(by_part_size)
        parts[index] += 1
        if parts[index] < rows[index]:
            heapq.heappush(by_part_size, (-sizes[index] / parts[index], index))

    finer = []
    for microbatch, own_rows, is_joined, number in zip(microbatches, rows, tokens, parts, strict=True):
        if number == 1:
            finer.append(microbatch)
        elif is_joined:
            finer += _split(microbatch, _by_cost(microbatch.batch, number, largest, packing), loss_weight)
        else:
            finer += _split(microbatch, _in_runs(own_rows, number), loss_weight)
    return finer


def _packed_tokens(batch: dict[str, Any], packing: Packing) -> int:
    """Return the tokens that the model computes, or 0 if it doesn't pack this batch's rows."""
    return batch_tokens(batch, packing) if packing.joins_rows else 0


def _divisible_rows(microbatch: Microbatch) -> int:
    """1 for a microbatch that must stay whole."""
    return (count_rows(microbatch.batch) or 1) if microbatch.share else 1


def _in_runs(rows: int, number: int) -> list[list[int]]:
    bounds = [rows * index // number for index in range(number + 1)]
    return [list(range(start, stop)) for start, stop in itertools.pairwise(bounds)]


def _by_cost(batch: dict[str, Any], number: int, largest: Largest | None, packing: Packing) -> list[list[int]]:
    """Each part computes its own prefixes, so one may still be too large. It is then cut again."""
    groups = split_batch(batch, number, packing)
    if largest is None or len(groups) == 1:
        return groups
    fitting = []
    for group, part in zip(groups, take_rows(batch, groups), strict=True):
        if len(group) > 1 and _packed_tokens(part, packing) > largest.tokens:
            fitting += [[group[row] for row in half] for half in _by_cost(part, 2, largest, packing)]
        else:
            fitting.append(group)
    return fitting


def _split(microbatch: Microbatch, groups: list[list[int]], loss_weight: LossWeight) -> list[Microbatch]:
    """Each group of rows gets its part of the share, and the keys of its rows."""
    batches = take_rows(microbatch.batch, groups)
    weights = [loss_weight(batch) for batch in batches]

    # A part without targets would have a NaN loss, so it joins its neighbour.
    if not all(weights):
        stops = [stop for stop, weight in enumerate(weights, 1) if weight]
        if len(stops) < 2:
            return [microbatch]
        bounds = itertools.pairwise([0, *stops[:-1], len(groups)])
        groups = [list(itertools.chain.from_iterable(groups[start:stop])) for start, stop in bounds]
        batches = take_rows(microbatch.batch, groups)
        weights = [loss_weight(batch) for batch in batches]

    total = sum(weights)
    parts = []
    for batch, weight, group in zip(batches, weights, groups, strict=True):
        keys = tuple(microbatch.keys[row] for row in group) if microbatch.keys else ()
        parts.append(Microbatch(batch, microbatch.share * weight / total, keys=keys))
    return parts
