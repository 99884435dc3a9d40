"""From a file to this rank's microbatches of each step."""

import itertools
import logging
import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.utils.data
from torch.utils._pytree import tree_map_only

from accel.common.errors import DataError
from accel.common.paths import local_path
from accel.common.processes import STOP_SIGNALS, die_with_parent
from accel.common.randomness import seeded
from accel.data.collation import Batch, Instance
from accel.data.dealing import Dealer
from accel.data.order import IndexedOrder, Position, Rows, StreamedOrder
from accel.data.reader import DatasetReader
from accel.data.settings import LoaderSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    """This rank's part of one optimizer step. The counts are of the whole step."""

    batches: list[Batch]
    spare: Batch | None
    """The step's shortest rows, to run as a filler, if another rank has more microbatches."""
    rows: int
    tokens: int
    padded_tokens: int
    following: Position
    ends_epoch: bool

    def pin_memory(self) -> "Step":
        return replace(self, batches=tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.batches))


class DataLoader:
    def __init__(
        self, reader: DatasetReader, path: str | os.PathLike[str], settings: LoaderSettings, seed: int = 0
    ) -> None:
        """`settings` should be `resolved`; if not, a step is one batch."""
        self.reader, self.path, self.settings = reader, str(local_path(path)), settings.resolved(1)
        self.order = (StreamedOrder if settings.streaming else IndexedOrder)(reader, self.path, self.settings, seed)
        self._seed = seed
        self._workers: torch.utils.data.DataLoader | None = None
        self._shutdown: Any = None
        self.distribute(rank=0, ranks=1)
        if self.order.size is not None and not settings.quiet:
            logger.info("%s: %s examples.", path, f"{self.order.size:,}")

    @property
    def steps_per_epoch(self) -> int | None:
        """Unknown for a stream."""
        return self.settings.batches_per_epoch or self.order.steps

    def distribute(self, rank: int, ranks: int, pin_by_default: bool = False, **costs: Any) -> None:
        """From now on give the rows of one of several ranks. `costs` are the `Dealer`'s `overhead` and `lockstep`."""
        self.close()
        dealer = Dealer(ranks, self.settings.batch_size or 1, balance=self.settings.balance, **costs)
        self._source = _StepSource(self.order, self.reader, dealer, rank, self._seed, self.settings)
        wanted = pin_by_default if self.settings.pin_memory is None else self.settings.pin_memory
        self._pin = wanted and torch.accelerator.is_available()

    def samples(self) -> Iterator[Batch]:
        """Full microbatches from the start of the data, the same on every rank."""
        size = min(self.settings.batch_size or 1, self.settings.global_batch_size or 1)
        for instances in self.order.samples(size):
            with seeded(self._seed):
                rows = [self.reader.randomize(row, (self._seed, number)) for number, row in enumerate(instances)]
                batch = self.reader.collate(rows)
            yield batch

    def steps(self, start: Position = Position(), done_in_epoch: int = 0) -> Iterator[Step]:  # noqa: B008
        """The rest of an epoch."""
        self._source.start_at(start, done_in_epoch)
        if not self.settings.num_workers:
            yield from (step.pin_memory() if self._pin else step for step in self._source.steps(0, 1))
            return
        if self._workers is None:
            self._workers = self._start_workers()
        steps: Any = iter(self._workers)
        if self._shutdown:
            self._shutdown.cancel()
        # The workers ignore SIGTERM, with which multiprocessing would end them at exit, so they are asked first.
        self._shutdown = multiprocessing.util.Finalize(self, steps._shutdown_workers, exitpriority=100)
        for step in steps:
            if isinstance(step, DataError):
                raise step
            yield step

    def close(self) -> None:
        """End the workers."""
        if self._shutdown:
            self._shutdown()
        self._workers = self._shutdown = None

    def _start_workers(self) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(
            self._source,
            batch_size=None,
            num_workers=self.settings.num_workers,
            collate_fn=_as_it_is,
            pin_memory=self._pin,
            worker_init_fn=_set_up_worker,
            multiprocessing_context=self.settings.start_method,
            generator=torch.Generator(),  # or starting an epoch would draw from the model's generator
            persistent_workers=self.settings.persistent_workers,
        )


class _StepSource(torch.utils.data.IterableDataset):
    def __init__(
        self,
        order: IndexedOrder | StreamedOrder,
        reader: DatasetReader,
        dealer: Dealer,
        rank: int,
        seed: int,
        settings: LoaderSettings,
    ) -> None:
        self._order, self._reader, self._dealer, self._rank = order, reader, dealer, rank
        self._seed, self._limit, self._step_size = seed, settings.batches_per_epoch, settings.global_batch_size or 1
        self._start = multiprocessing.RawArray("q", 3)  # shared, so that persistent workers see each epoch's

    def start_at(self, position: Position, done_in_epoch: int) -> None:
        self._start[:] = position.cycle, position.step, done_in_epoch

    def __iter__(self) -> Iterator[Step | DataError]:
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        try:
            yield from self.steps(worker.id, worker.num_workers)
        except DataError as error:  # torch would bury the message in a traceback
            yield error

    def steps(self, first: int, stride: int) -> Iterator[Step]:
        for rows, ends_epoch in itertools.islice(self._epoch(), first, None, stride):
            with seeded(self._seed, rows.position.cycle, rows.position.step, self._rank):
                step = self._collate(rows, ends_epoch)
            yield step

    def _epoch(self) -> Iterator[tuple[Rows, bool]]:
        cycle, step, done = self._start
        while True:
            for rows in self._order.cycle(Position(cycle, step)):
                done += 1
                ends_epoch = done >= self._limit if self._limit else rows.ends_cycle
                yield rows, ends_epoch
                if ends_epoch:
                    return
            cycle, step = cycle + 1, 0

    def _collate(self, rows: Rows, ends_epoch: bool) -> Step:
        lengths, position = rows.lengths, rows.position
        deal = self._dealer.deal(lengths)
        first = position.step * self._step_size

        def instance(row: int) -> Instance:
            return self._reader.randomize(rows.instance(row), (self._seed, position.cycle, first + row))

        spare = None
        if len(deal[self._rank]) < (max(map(len, deal)) if self._dealer.lockstep else 1):
            shortest = instance(lengths.index(min(lengths)))
            spare = self._reader.collate([shortest] * min(2, self._dealer.batch_size))  # batch norm refuses one row
        return Step(
            batches=[self._reader.collate([instance(row) for row in batch]) for batch in deal[self._rank]],
            spare=spare,
            rows=len(lengths),
            tokens=sum(lengths),
            padded_tokens=sum(len(batch) * max(lengths[row] for row in batch) for hand in deal for batch in hand),
            following=rows.following,
            ends_epoch=ends_epoch,
        )


def _as_it_is(step: Any) -> Any:
    return step


def _set_up_worker(index: int) -> None:
    """A scheduler signals the workers too, and the rank still needs them to finish its step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with_parent()
