"""From the loader's microbatches to the pipeline's: enough of them to fill it, and none larger than was planned for."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accel.common.arithmetic import ceil_div
from accel.costs.packing import Packing
from accel.data.packed_dealing import split_batch
from accel.parallel.microbatches import Microbatch
from accel.parallel.pipeline.graph.batches import count_rows, row_size, take_rows
from accel.parallel.pipeline.graph.packing import tokens_if_joined

LossWeight = Callable[[dict[str, Any]], float]

_NO_PACKING = Packing()


@dataclass(frozen=True)
class Largest:
    """The microbatch that the plan has memory for: this many rows of this size, or more rows that are shorter."""

    rows: int
    row_size: int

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

    Padded rows are cut into equal runs. Rows that the model joins go by their tokens, and are dealt by their prices.
    """
    rows = [_divisible_rows(microbatch) for microbatch in microbatches]
    tokens = [tokens_if_joined(microbatch.batch, packing) for microbatch in microbatches]
    parts = [1] * len(rows)
    if largest:
        # The loader deals by length and not evenly, so one may be too large even where there are enough.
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
            finer += _split(microbatch, _by_price(microbatch.batch, number, largest, packing), loss_weight)
        else:
            finer += _split(microbatch, _in_runs(own_rows, number), loss_weight)
    return finer


def _divisible_rows(microbatch: Microbatch) -> int:
    """1 for a microbatch that must stay whole."""
    return (count_rows(microbatch.batch) or 1) if microbatch.share else 1


def _in_runs(rows: int, number: int) -> list[list[int]]:
    bounds = [rows * index // number for index in range(number + 1)]
    return [list(range(start, stop)) for start, stop in itertools.pairwise(bounds)]


def _by_price(batch: dict[str, Any], number: int, largest: Largest | None, packing: Packing) -> list[list[int]]:
    """Each part computes its own prefixes, so one may still be too large. It is then cut again."""
    groups = split_batch(batch, number, packing)
    if largest is None or len(groups) == 1:
        return groups
    fitting = []
    for group, part in zip(groups, take_rows(batch, groups), strict=True):
        if len(group) > 1 and tokens_if_joined(part, packing) > largest.tokens:
            fitting += [[group[row] for row in half] for half in _by_price(part, 2, largest, packing)]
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
