"""From the order of the examples to one rank's microbatches of each step."""

import itertools
import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from accel.common.randomness import seeded
from accel.data.collation import Batch, Instance
from accel.data.hands import Hands, Work
from accel.data.order import ExampleKey, Order, Position, Rows
from accel.data.settings import LoaderSettings
from accel.data.shapes import collate_rounded


@dataclass(frozen=True)
class Step:
    """This rank's part of one optimizer step. The counts are of the whole step."""

    batches: list[Batch]
    spare: Batch | None
    """The step's shortest rows, to run as a filler, if another rank may have more microbatches."""
    rows: int
    tokens: int
    padded_tokens: int
    following: Position
    ends_epoch: bool
    keys: list[tuple[ExampleKey, ...]] = field(default_factory=list)
    """For each of `batches`, which examples its rows are."""
    work: Work = field(default_factory=Work)
    """Of `batches` alone: a rank may not have read the other rows."""

    def pin_memory(self) -> "Step":
        return replace(self, batches=tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.batches))


class StepSource:
    """Makes the steps of an epoch. Each depends on its position alone, so any process can make any of them."""

    def __init__(self, order: Order, hands: Hands, rank: int, seed: int, settings: LoaderSettings) -> None:
        self._order = order
        self._hands = hands
        self._reader = hands.reader
        self._dealer = hands.dealer
        self._rank = rank
        self._seed = seed
        self._settings = settings
        self._start = multiprocessing.RawArray("q", 3)  # shared, so that persistent workers see each epoch's
        self._left_off: dict[Position, Iterator[Rows]] = {}
        """Where the last epoch ended, so that the next need not find that place again."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_left_off": {}}

    def start_at(self, position: Position, done_in_epoch: int) -> None:
        self._start[:] = position.cycle, position.step, done_in_epoch

    def steps(self, first: int = 0, stride: int = 1) -> Iterator[Step]:
        for rows, ends_epoch in itertools.islice(self._epoch(), first, None, stride):
            with seeded(self._seed, rows.position.cycle, rows.position.step, self._rank):
                step = self._make(rows, ends_epoch)
            yield step

    def _epoch(self) -> Iterator[tuple[Rows, bool]]:
        cycle, step, done = self._start
        position = Position(cycle, step)
        limit = self._settings.batches_per_epoch
        all_rows = self._left_off.pop(position, None) or self._order.rows_from(position)
        self._left_off.clear()
        for rows in all_rows:
            done += 1
            ends_epoch = done >= limit if limit else rows.ends_cycle
            if ends_epoch:
                self._left_off = {rows.following: all_rows}
            yield rows, ends_epoch
            if ends_epoch:
                return

    def _make(self, rows: Rows, ends_epoch: bool) -> Step:
        lengths = rows.lengths
        position = rows.position
        rows = replace(rows, instance=cache(rows.instance))
        longest = self._row_to_round_by(rows)
        with seeded(self._seed, position.cycle, position.step):  # the ranks must read alike to deal alike
            hand = self._hands.deal(self._rank, lengths, rows.instance, self._reader.length(longest) if longest else 0)

        def collate(instances: list[Instance]) -> Batch:
            return collate_rounded(self._reader, instances, longest) if longest else self._reader.collate(instances)

        spare = None
        if len(hand.batches) < hand.passes_needed:
            pair = [self.instance(rows, lengths.index(min(lengths)))] * min(2, self._dealer.batch_size)
            spare = collate(pair[: self._hands.rows_that_fit(pair, longest)])  # batch norm refuses one row

        batches: list[Batch] = []
        keys = []
        work = Work()
        for dealt in hand.batches:
            instances = [self.instance(rows, row) for row in dealt]
            runs = self._hands.within_limit(instances, longest)
            passes = [instances[run.start : run.stop] for run in runs]
            work += self._hands.work(passes, [lengths[row] for row in dealt], longest)
            batches += map(collate, passes)
            keys += [tuple(self.key(rows, dealt[index]) for index in run) for run in runs]
        return Step(
            batches=batches,
            spare=spare,
            rows=len(lengths),
            tokens=sum(lengths),
            padded_tokens=hand.padded_tokens,
            following=rows.following,
            ends_epoch=ends_epoch,
            keys=keys,
            work=work,
        )

    def _row_to_round_by(self, rows: Rows) -> Instance | None:
        """Rows of one length are never padded: the model may not expect it."""
        lengths = rows.lengths
        if not self._dealer.repeat_shapes or min(lengths) == max(lengths):
            return None
        longest = self._order.longest() or rows.instance(lengths.index(max(lengths)))
        with seeded(self._seed):  # the real rows draw what they would without it
            return self._reader.randomize(longest, (self._seed,))

    def key(self, rows: Rows, row: int) -> ExampleKey:
        step_size = self._settings.global_batch_size or 1
        return ExampleKey(rows.position.cycle, rows.position.step * step_size + row)

    def instance(self, rows: Rows, row: int) -> Instance:
        return self._reader.randomize(rows.instance(row), (self._seed, *self.key(rows, row)))
