"""The order of a weighted mix of sources, and the choice of an order for a corpus."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from accel.common.errors import DataError, some_of
from accel.common.randomness import derive_seed, seeded
from accel.data.collation import Instance
from accel.data.order import (
    Bookmark,
    IndexedOrder,
    Load,
    Offsets,
    Order,
    Position,
    Rows,
    SourcePlace,
    StreamedOrder,
    shuffled_indices,
    stream_instances,
    through_buffer,
)
from accel.data.reader import Dataset, DatasetReader
from accel.data.settings import LoaderSettings
from accel.data.shares import Shares
from accel.data.sources.corpus import Corpus

_READ_AT_ONCE = 64


class _LazyExample(NamedTuple):
    length: int
    instance: Callable[[], Instance]


class _IndexedSupply:
    """A source with random access to its examples."""

    def __init__(self, dataset: Dataset, settings: LoaderSettings) -> None:
        self.dataset = dataset
        self.size = len(dataset.lengths)
        self._settings = settings

    def one_pass(self, seed: int, shuffle: bool, skip: int) -> Iterator[_LazyExample]:
        for index in shuffled_indices(self.size, self._settings, seed if shuffle else None, skip):
            yield _LazyExample(int(self.dataset.lengths[index]), partial(self.dataset.__getitem__, index))


class _StreamedSupply:
    """A source that can only be read sequentially. It is read once up front, since its size sets the epoch's length."""

    def __init__(self, reader: DatasetReader, files: Sequence[str], settings: LoaderSettings) -> None:
        self._reader = reader
        self._files = files
        self._settings = settings
        self.size = sum(1 for _ in stream_instances(reader, files))

    def one_pass(self, seed: int, shuffle: bool, skip: int) -> Iterator[_LazyExample]:
        instances = through_buffer(self._instances(seed), self._settings.shuffle_buffer, seed if shuffle else None)
        for instance in itertools.islice(instances, skip, None):
            yield _LazyExample(self._reader.length(instance), partial(_itself, instance))

    def _instances(self, seed: int) -> Iterator[Instance]:
        instances = stream_instances(self._reader, self._files)
        count = 0
        while True:
            with seeded(seed, count):  # a reader that draws random numbers draws the same on every rank
                run = list(itertools.islice(instances, _READ_AT_ONCE))
            if not run:
                break
            count += len(run)
            yield from run
        if count != self.size:
            name = some_of(self._files, 3)
            raise DataError(f"{name}: had {self.size:,} examples when the run started, and now has {count:,}.")


class MixedOrder(Order):
    def __init__(self, load: Load, reader: DatasetReader, corpus: Corpus, settings: LoaderSettings, seed: int) -> None:
        super().__init__(reader, corpus, settings, seed)
        self._supplies: list[_IndexedSupply | _StreamedSupply] = []
        for files in corpus.parts:
            dataset = load(files)
            supply = _StreamedSupply(reader, files, settings) if dataset is None else _IndexedSupply(dataset, settings)
            if not supply.size:
                raise DataError(f"{some_of(files, 3)}: holds no examples, so it can't have a share of the mix.")
            self._supplies.append(supply)

        self._shares = Shares(corpus.weights)
        total = sum(supply.size for supply in self._supplies)
        self.size = total
        self.steps = self._count_steps(total)
        self._places_in_cycle = min(total, self.steps * self._step_size)
        datasets = [supply.dataset for supply in self._supplies if isinstance(supply, _IndexedSupply)]
        self.is_slow_to_restart = len(datasets) < len(self._supplies)
        if not settings.streaming:
            self._measure(datasets, corpus.weights)

    def cycle(self, start: Position) -> Iterator[Rows]:
        return itertools.islice(self.rows_from(start), (self.steps or 0) - start.step)

    def rows_from(self, start: Position) -> Iterator[Rows]:
        examples = self._examples(self._place_of(start) + self.offsets.shift, self._settings.shuffle, self.offsets)
        position = start
        while True:
            left = self._places_in_cycle - position.step * self._step_size
            step = list(itertools.islice(examples, min(left, self._step_size)))
            lengths = [example.length for example in step]
            rows = Rows(position, lengths, partial(_instance_in, step), ends_cycle=left <= self._step_size)
            yield rows
            position = rows.following

    def samples(self, count: int) -> Iterator[list[Instance]]:
        examples = itertools.islice(self._examples(0, False, Offsets()), self.size)
        longest = self.longest()
        while run := [example.instance() for example in itertools.islice(examples, count)]:
            if longest is not None:
                yield [longest, *run[1:]]
                longest = None
            yield run

    def go_on_from(self, bookmark: Bookmark) -> Position:
        position = Position(bookmark.cycle, min(bookmark.examples // self._step_size, (self.steps or 1) - 1))
        place = self._place_of(position) if bookmark.place_in_mix is None else bookmark.place_in_mix
        sources = [source or SourcePlace((number,), 0, 0) for number, source in enumerate(bookmark.sources)]
        by_weight = self._shares.taken_before(place)
        self.offsets = Offsets(
            shift=place - self._place_of(position),
            shuffle_keys=tuple(source.shuffle_key for source in sources),
            taken=tuple(
                source.passes * supply.size + source.examples - count
                for source, supply, count in zip(sources, self._supplies, by_weight, strict=True)
            ),
        )
        return position

    def steps_in(self, cycle: int) -> int | None:
        return self.steps

    def _place_of(self, position: Position) -> int:
        return position.cycle * self._places_in_cycle + position.step * self._step_size

    def _examples(self, first_place: int, shuffle: bool, offsets: Offsets) -> Iterator[_LazyExample]:
        taken = offsets.taken_before(self._shares, first_place)
        sources = [self._passes(source, count, shuffle) for source, count in enumerate(taken)]
        return (next(sources[self._shares.source_at(place)]) for place in itertools.count(first_place))

    def _passes(self, source: int, taken: int, shuffle: bool) -> Iterator[_LazyExample]:
        supply = self._supplies[source]
        first_pass, skip = divmod(taken, supply.size)
        for number in itertools.count(first_pass):
            yield from supply.one_pass(
                derive_seed(self._seed, *self.offsets.shuffle_key(source), number), shuffle, skip
            )
            skip = 0


def _instance_in(step: Sequence[_LazyExample], row: int) -> Instance:
    return step[row].instance()


def _itself(instance: Instance) -> Instance:
    return instance


def make_order(load: Load, reader: DatasetReader, corpus: Corpus, settings: LoaderSettings, seed: int) -> Order:
    """Load the corpus, and return the order that suits it."""
    with seeded(seed):
        if corpus.weights:
            return MixedOrder(load, reader, corpus, settings, seed)
        dataset = load(corpus.files)
    if dataset is None:
        return StreamedOrder(reader, corpus, settings, seed)
    return IndexedOrder(dataset, reader, corpus, settings, seed)
