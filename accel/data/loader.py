"""From a data path to this rank's microbatches of each step."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from accel.common.arithmetic import ceil_div
from accel.common.errors import TrainingError
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.costs.packing import Packing
from accel.data.collation import Batch, Instance
from accel.data.corpus_reading import corpus_for
from accel.data.dealing import Dealer
from accel.data.hands import Hands
from accel.data.mixing import MixedOrder
from accel.data.order import ExampleKey, Position
from accel.data.ordering import make_order
from accel.data.reader import DatasetReader
from accel.data.settings import LoaderSettings
from accel.data.shapes import can_round
from accel.data.sources.corpus import AnyDataPath
from accel.data.steps import Step as Step
from accel.data.steps import StepSource
from accel.data.workers import WorkerDied, Workers

logger = logging.getLogger(__name__)

_DEATHS_AT_ONE_STEP = 2


class Example(NamedTuple):
    key: ExampleKey
    instance: Instance


class DataLoader:
    """Gives one rank its part of each step. Which examples make up a step doesn't depend on the ranks."""

    def __init__(
        self,
        reader: DatasetReader,
        path: AnyDataPath,
        settings: LoaderSettings,
        seed: int = 0,
        *,
        ranks: Ranks | None = None,
    ) -> None:
        """`settings` should be `in_steps` or `resolved`; if not, a step is one batch.

        If all of `ranks` make the same loader at once, they divide the tokenising among them.
        """
        corpus = corpus_for(reader, path)
        self.reader = reader
        self.path = corpus.files[0] if len(corpus.files) == 1 else corpus.name
        self.settings = settings.resolved(1)
        self.goes_by_memory = settings.batch_size is None and settings.max_tokens is None
        """Whether the settings leave the size of a pass open, so that a trainer sets `max_tokens`."""
        self.max_tokens = settings.max_tokens
        """The limit in force. A change holds for `samples` at once, and for `steps` from the next `distribute` on."""
        self.order = make_order(reader, corpus, self.settings, seed, ranks)
        self._seed = seed
        self._workers: Workers | None = None
        self.distribute(rank=0, ranks=1)
        if self.order.size is not None and not settings.quiet:
            logger.info("%s: %s examples.", corpus.name, f"{self.order.size:,}")

    @property
    def steps_per_epoch(self) -> int | None:
        """Unknown for a stream."""
        return self.settings.batches_per_epoch or self.order.steps

    def distribute(
        self,
        rank: int,
        ranks: int,
        pin_by_default: bool = False,
        repeat_shapes: bool = False,
        *,
        packing: Packing | None = None,
        head_share: float = 0.0,
        least_microbatches: int = 1,
        **costs: Any,
    ) -> None:
        """From now on give the rows of one of several ranks. `costs` are the `Dealer`'s `overhead` and `lockstep`.

        `packing` is what the model leaves out of a padded batch, and `head_share` its head's part of a token's
        arithmetic. If it joins rows, each rank gets `least_microbatches`, as far as the rows go.
        """
        packing = packing or Packing()
        self.close()
        batch_size = self.settings.batch_size or 1
        balance = self.settings.balance
        # Whoever asks for one row at a time may have a model that can't take padding.
        repeat_shapes = repeat_shapes and balance and batch_size > 1 and can_round(self.reader)
        rounds_rows = repeat_shapes and not packing.joins_rows  # of joined rows, the model rounds the total
        dealer = Dealer(
            ranks, batch_size, balance=balance, repeat_shapes=rounds_rows, max_tokens=self.max_tokens, **costs
        )
        hands = Hands(dealer, self.reader, packing, head_share, least_microbatches)
        self._hands = hands
        self._source = StepSource(self.order, hands, rank, self._seed, self.settings)
        wants_pinning = pin_by_default if self.settings.pin_memory is None else self.settings.pin_memory
        self._pins = wants_pinning and torch.accelerator.is_available()

    def samples(self, ranks: int = 1) -> Iterator[Batch]:
        """Microbatches from the start of the data, the same on every rank, and no larger than one of `ranks` runs."""
        # They are counted as padded, since they are also run before it is settled what the model packs.
        hands = Hands(Dealer(ranks, self.settings.batch_size or 1, max_tokens=self.max_tokens), self.reader)
        for instances in self.order.samples(self.sample_size(ranks)):
            with seeded(self._seed):
                rows = [self.reader.randomize(row, (self._seed, number)) for number, row in enumerate(instances)]
            for run in hands.within_limit(rows):
                with seeded(self._seed):
                    batch = self.reader.collate(rows[run.start : run.stop])
                yield batch

    def sample_size(self, ranks: int = 1) -> int:
        """The most rows of a microbatch from `samples`."""
        step_size = self.settings.global_batch_size or 1
        batch_size = self.settings.batch_size or 1
        rows = ceil_div(step_size, ranks)
        if batch_size >= step_size:
            # Nobody has said how many rows fit. The first sample is padded to the longest example, so it gets as
            # many rows as then make up a rank's usual tokens.
            rows = int(rows * self.order.mean_share_of_longest())
        rows = max(rows, 2)  # batch norm refuses one row
        if self.max_tokens:
            rows = min(rows, max(self.max_tokens // self.longest_length(), 1))
        return min(rows, batch_size, step_size, self.order.size or rows)

    def longest_length(self) -> int:
        """The tokens of the longest example; for a stream, of those in its first step."""
        return max([1, *(self.reader.padded_length([instance]) for instance in self._longest)])

    def longest_batch(self, rows: int) -> Batch:
        """That many copies of that example, whatever the limits."""
        with seeded(self._seed):
            copies = [self.reader.randomize(self._longest[0], (self._seed, number)) for number in range(rows)]
            return self.reader.collate(copies)

    def follow_limit(self, training: "DataLoader") -> None:
        """If the size of a pass is left open, keep to what training shows to fit."""
        if self.goes_by_memory and self is not training:
            self.max_tokens = training.max_tokens or (training.settings.batch_size or 1) * training.longest_length()

    def steps(self, start: Position = Position(), done_in_epoch: int = 0) -> Iterator[Step]:  # noqa: B008
        """The rest of an epoch."""
        self._source.start_at(start, done_in_epoch)
        steps = self._from_workers(start, done_in_epoch) if self.settings.num_workers else self._source.steps()
        for step in steps:
            yield step.pin_memory() if self._pins else step

    def examples_at(self, position: Position, seed: int = 0) -> list[Example]:
        """All of a step's, whichever ranks they go to. `seed` is for what the reader draws though it shouldn't."""
        rows = next(self.order.rows_from(position))
        with seeded(seed):
            places = range(len(rows.lengths))
            return [Example(self._source.key(rows, row), self._source.instance(rows, row)) for row in places]

    def within_limit(self, instances: Sequence[Instance]) -> list[range]:
        """These rows in runs that keep to `max_tokens`."""
        return self._hands.within_limit(instances)

    def resized(self, batch_size: int | None, max_tokens: int | None) -> "DataLoader":
        """Another loader of the same steps, for which the data need not be read again."""
        other = copy.copy(self)
        other._workers = None
        other.settings = replace(self.settings, batch_size=batch_size, max_tokens=max_tokens).resolved(1)
        other.goes_by_memory = batch_size is None and max_tokens is None
        other.max_tokens = max_tokens
        other.distribute(rank=0, ranks=1)
        return other

    def close(self) -> None:
        """End the workers."""
        if self._workers:
            self._workers.close()
        self._workers = None

    @cached_property
    def _longest(self) -> list[Instance]:
        """One example, or none of an empty stream."""
        with seeded(self._seed):
            longest = self.order.longest()
            known = [longest] if longest else next(self.order.samples(self.settings.global_batch_size or 1), [])
        return [max(known, key=self.reader.length)] if known else []

    def _from_workers(self, position: Position, done_in_epoch: int) -> Iterator[Step]:
        """A step depends on its position alone, so new workers can go on where one that died left off."""
        deaths = 0
        is_epoch_read = False
        # New workers would read the stream from its top, to find where the last epoch ended.
        ends_midway = self.settings.batches_per_epoch is not None or isinstance(self.order, MixedOrder)
        must_persist = ends_midway and self.order.is_slow_to_restart
        while not is_epoch_read:
            self._workers = self._workers or Workers(self._source, self.settings, must_persist)
            try:
                for step in self._workers.steps():
                    yield step
                    is_epoch_read = step.ends_epoch
                    position = step.following
                    done_in_epoch += 1
                    deaths = 0
                return
            except WorkerDied as how:
                deaths += 1
                self.close()
                if deaths == _DEATHS_AT_ONE_STEP:
                    raise TrainingError(
                        f"{self.path}: a loader worker {how} before step {done_in_epoch + 1} of the epoch, and so had "
                        "the one before it. Set data_loader.num_workers to 0 to see why, and pass --recover."
                    ) from None
                logger.warning("A loader worker %s. New ones go on from there.", how)
                self._source.start_at(position, done_in_epoch)
