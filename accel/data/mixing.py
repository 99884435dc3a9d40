"""The order of a weighted mix.

The run's places are numbered straight through its epochs, and `Shares` gives each to a source. A source goes through
its examples again and again, shuffled anew each time, whatever the epochs do. So a large source with a small weight
is all seen in the end, and the shares hold across the end of an epoch too.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from accel.common.errors import DataError
from accel.common.randomness import derive_seed, seeded
from accel.data.collation import Instance
from accel.data.order import Order, Position, Rows, count_steps, mean_share
from accel.data.reader import Dataset, DatasetReader
from accel.data.settings import LoaderSettings
from accel.data.shares import Shares
from accel.data.shuffling import numbers_through_buffer, permutation, through_buffer

_READ_AT_ONCE = 64


class Example(NamedTuple):
    length: int
    instance: Callable[[], Instance]


class IndexedSupply:
    """A source whose examples can be had in any order."""

    def __init__(self, dataset: Dataset, settings: LoaderSettings) -> None:
        self.dataset = dataset
        self.size = len(dataset.lengths)
        self._settings = settings

    def one_pass(self, seed: int, shuffle: bool, skip: int) -> Iterator[Example]:
        shuffle_seed = seed if shuffle else None
        if self._settings.streaming:
            indices = numbers_through_buffer(self.size, self._settings.shuffle_buffer, shuffle_seed, skip)
        else:
            indices = map(int, permutation(self.size, shuffle_seed)[skip:])
        return (
            Example(int(self.dataset.lengths[index]), partial(self.dataset.__getitem__, index)) for index in indices
        )


class StreamedSupply:
    """A source that can only be read from its top. It is read once to be counted, since that makes an epoch."""

    def __init__(
        self, name: str, reader: DatasetReader, read: Callable[[], Iterator[Instance]], settings: LoaderSettings
    ) -> None:
        self._name = name
        self._reader = reader
        self._read = read
        self._settings = settings
        self.size = sum(1 for _ in read())

    def one_pass(self, seed: int, shuffle: bool, skip: int) -> Iterator[Example]:
        instances = through_buffer(self._instances(seed), self._settings.shuffle_buffer, seed if shuffle else None)
        for instance in itertools.islice(instances, skip, None):
            yield Example(self._reader.length(instance), partial(_itself, instance))

    def _instances(self, seed: int) -> Iterator[Instance]:
        instances = self._read()
        count = 0
        while True:
            with seeded(seed, count):  # a reader that draws random numbers draws the same on every rank
                run = list(itertools.islice(instances, _READ_AT_ONCE))
            if not run:
                break
            count += len(run)
            yield from run
        if count != self.size:
            raise DataError(f"{self._name}: had {self.size:,} examples when the run started, and now has {count:,}.")


Supply = IndexedSupply | StreamedSupply


class MixedOrder(Order):
    def __init__(
        self, supplies: Sequence[Supply], weights: Sequence[float], name: str, settings: LoaderSettings, seed: int
    ) -> None:
        self._supplies = supplies
        self._shares = Shares(weights)
        self._settings = settings
        self._seed = seed
        self._step_size = settings.global_batch_size or 1
        total = sum(supply.size for supply in supplies)
        self.size = total
        self.steps = count_steps(total, name, settings)
        self._places_in_cycle = min(total, self.steps * self._step_size)
        self.is_slow_to_restart = any(isinstance(supply, StreamedSupply) for supply in supplies)

        # A stream's lengths are not known without the cache, and nothing may depend on whether there is one.
        self._longest: Callable[[], Instance] | None = None
        self._mean_share = 1.0
        datasets = [supply.dataset for supply in supplies if isinstance(supply, IndexedSupply)]
        if not settings.streaming:
            holder = max(datasets, key=lambda dataset: dataset.lengths.max())
            self._longest = partial(holder.__getitem__, int(holder.lengths.argmax()))
            means = [weight * float(dataset.lengths.mean()) for weight, dataset in zip(weights, datasets, strict=True)]
            self._mean_share = sum(means) / sum(weights) / max(int(holder.lengths.max()), 1)

    def longest(self) -> Instance | None:
        return self._longest() if self._longest else None

    def mean_share_of_longest(self) -> float:
        if self._longest:
            return self._mean_share
        first_step = itertools.islice(self._examples(0, shuffle=False), self._step_size)
        return mean_share([example.length for example in first_step])

    def cycle(self, start: Position) -> Iterator[Rows]:
        return itertools.islice(self.rows_from(start), (self.steps or 0) - start.step)

    def rows_from(self, start: Position) -> Iterator[Rows]:
        first_place = start.cycle * self._places_in_cycle + start.step * self._step_size
        examples = self._examples(first_place, self._settings.shuffle)
        position = start
        while True:
            left = self._places_in_cycle - position.step * self._step_size
            step = list(itertools.islice(examples, min(left, self._step_size)))
            lengths = [example.length for example in step]
            rows = Rows(position, lengths, partial(_instance_in, step), ends_cycle=left <= self._step_size)
            yield rows
            position = rows.following

    def samples(self, count: int) -> Iterator[list[Instance]]:
        examples = itertools.islice(self._examples(0, shuffle=False), self.size)
        longest = self.longest()
        while run := [example.instance() for example in itertools.islice(examples, count)]:
            if longest is not None:
                yield [longest, *run[1:]]
                longest = None
            yield run

    def _examples(self, first_place: int, shuffle: bool) -> Iterator[Example]:
        taken = self._shares.taken_before(first_place)
        sources = [self._passes(source, count, shuffle) for source, count in enumerate(taken)]
        return (next(sources[self._shares.source_at(place)]) for place in itertools.count(first_place))

    def _passes(self, source: int, taken: int, shuffle: bool) -> Iterator[Example]:
        supply = self._supplies[source]
        first_pass, skip = divmod(taken, supply.size)
        for number in itertools.count(first_pass):
            yield from supply.one_pass(derive_seed(self._seed, source, number), shuffle, skip)
            skip = 0


def _instance_in(step: Sequence[Example], row: int) -> Instance:
    return step[row].instance()


def _itself(instance: Instance) -> Instance:
    return instance
