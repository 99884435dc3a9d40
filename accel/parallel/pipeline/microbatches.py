"""From the loader's microbatches to the pipeline's: enough of them to fill it, and none larger than was planned for."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accel.parallel.microbatches import Microbatch
from accel.parallel.pipeline.graph.batches import count_rows, row_size, take_rows

LossWeight = Callable[[dict[str, Any]], float]


@dataclass(frozen=True)
class Largest:
    """The microbatch that the plan has memory for: this many rows of this size, or more rows that are shorter."""

    rows: int
    row_size: int

    def rows_like(self, batch: dict[str, Any]) -> int:
        return max(self.rows, self.rows * self.row_size // row_size(batch))


def cut_finer(
    microbatches: Sequence[Microbatch], count: int, loss_weight: LossWeight, largest: Largest | None = None
) -> list[Microbatch]:
    """Cut by rows until there are `count` microbatches and none is above `largest`, as far as the rows go."""
    rows = [_divisible_rows(microbatch) for microbatch in microbatches]
    parts = [1] * len(rows)
    if largest:
        # The loader deals by length and not evenly, so one may be too large even where there are enough.
        for index, microbatch in enumerate(microbatches):
            parts[index] = math.ceil(rows[index] / largest.rows_like(microbatch.batch))

    # Each further part goes to the microbatch whose parts have the most rows.
    by_part_size = [(-rows[index] / parts[index], index) for index in range(len(rows))]
    heapq.heapify(by_part_size)
    for _ in range(min(count, sum(rows)) - sum(parts)):
        _, index = heapq.heappop(by_part_size)
        parts[index] += 1
        heapq.heappush(by_part_size, (-rows[index] / parts[index], index))

    finer = []
    for microbatch, size, number in zip(microbatches, rows, parts, strict=True):
        finer += _split(microbatch, size, number, loss_weight) if number > 1 else [microbatch]
    return finer


def _divisible_rows(microbatch: Microbatch) -> int:
    """1 for a microbatch that must stay whole."""
    return (count_rows(microbatch.batch) or 1) if microbatch.share else 1


def _split(microbatch: Microbatch, rows: int, number: int, loss_weight: LossWeight) -> list[Microbatch]:
    """Each part gets its part of the share, and the keys of its rows."""

    def between(bounds: list[int]) -> list[dict[str, Any]]:
        return take_rows(microbatch.batch, [slice(start, stop) for start, stop in itertools.pairwise(bounds)])

    bounds = [rows * index // number for index in range(number + 1)]
    batches = between(bounds)
    weights = [loss_weight(batch) for batch in batches]

    # A part without targets would have a NaN loss, so it joins its neighbour.
    if not all(weights):
        stops = [stop for stop, weight in zip(bounds[1:], weights, strict=True) if weight]
        if len(stops) < 2:
            return [microbatch]
        bounds = [0, *stops[:-1], rows]
        batches = between(bounds)
        weights = [loss_weight(batch) for batch in batches]

    total = sum(weights)
    parts = []
    for batch, weight, (start, stop) in zip(batches, weights, itertools.pairwise(bounds), strict=True):
        parts.append(Microbatch(batch, microbatch.share * weight / total, keys=microbatch.keys[start:stop]))
    return parts
