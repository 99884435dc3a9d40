"""Which examples make up each step, for a dataset or a stream. Nothing here knows of ranks."""

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from accel.common.arithmetic import ceil_div
from accel.common.errors import DataError
from accel.common.randomness import derive_seed, seeded
from accel.data.collation import Instance
from accel.data.reader import Dataset, DatasetReader
from accel.data.settings import LoaderSettings
from accel.data.shares import Shares
from accel.data.sources.corpus import Corpus

T = TypeVar("T")

Load = Callable[[Sequence[str]], Dataset | None]
"""Loads files as one dataset, or returns None if they must be read as a stream."""

_DRAWS_AT_ONCE = 1 << 18


# Shuffling: a full permutation, or a shuffle buffer.


def shuffled_indices(count: int, settings: LoaderSettings, seed: int | None, skip: int) -> Iterator[int]:
    """Return the numbers below `count`, shuffled unless `seed` is None, without the first `skip` of that order."""
    if seed is None:
        return iter(range(skip, count))
    if settings.streaming:
        return numbers_through_buffer(count, settings.shuffle_buffer, seed, skip)
    order = np.arange(count, dtype=np.min_scalar_type(count))
    np.random.RandomState(seed).shuffle(order)  # NumPy promises that this generator's output never changes
    return map(int, order[skip:])


def through_buffer(items: Iterator[T], capacity: int, seed: int | None) -> Iterator[T]:
    """Shuffle through a buffer: each new item replaces a random buffered one, which is yielded."""
    if seed is None:
        yield from items
    else:
        yield from _exchange(list(itertools.islice(items, capacity)), items, random.Random(seed))


def numbers_through_buffer(count: int, capacity: int, seed: int, skip: int) -> Iterator[int]:
    """Return `through_buffer` of `range(count)` without its first `skip` items, which take almost no time to skip."""
    size = min(capacity, count)
    draws = min(skip, count - size)

    # Python and NumPy have the same generator, so NumPy can make the skipped draws and hand the state back.
    generator = random.Random(seed)
    version, words, _ = generator.getstate()
    numpy_generator = np.random.RandomState()
    numpy_generator.set_state(("MT19937", np.array(words[:-1], dtype=np.uint32), words[-1], 0, 0.0))
    held = np.arange(size)
    for start in range(0, draws, _DRAWS_AT_ONCE):
        arrivals = size + np.arange(start, min(start + _DRAWS_AT_ONCE, draws))
        places = (numpy_generator.random_sample(len(arrivals)) * size).astype(np.int64)
        np.maximum.at(held, places, arrivals)  # a place holds the last that arrived there
    state = numpy_generator.get_state(legacy=False)["state"]
    generator.setstate((version, (*state["key"].tolist(), int(state["pos"])), None))

    rest = _exchange(held.tolist(), iter(range(size + draws, count)), generator)
    return itertools.islice(rest, skip - draws, None)


def _exchange(held: list[T], items: Iterator[T], generator: random.Random) -> Iterator[T]:
    for item in items:
        index = int(generator.random() * len(held))
        yield held[index]
        held[index] = item
    yield from sorted(held, key=lambda _: generator.random())


# Orders, for indexed data and for streams.


@dataclass(frozen=True)
class Position:
    """The next step is number `step` of pass number `cycle` through the data; both count from 0."""

    cycle: int = 0
    step: int = 0


@dataclass(frozen=True)
class Offsets:
    """How a fork's order is displaced, so that it goes on where its parent stood, under another step size or mix."""

    shift: int = 0
    """The examples by which each step begins later: in a mix from now on, and else in `cycle` alone."""
    cycle: int = 0
    shuffle_keys: tuple[tuple[int, ...], ...] = ()
    """For each source, what it adds to the seed. It keeps that, and so its order, wherever it stands in a mix."""
    taken: tuple[int, ...] = ()
    """For each source of a mix, how many more examples it has supplied than its weight accounts for."""

    def shift_in(self, cycle: int) -> int:
        return self.shift if cycle == self.cycle else 0

    def shuffle_key(self, source: int | None = None) -> tuple[int, ...]:
        """`source` is `None` outside a mix."""
        if self.shuffle_keys:
            return self.shuffle_keys[source or 0]
        return () if source is None else (source,)

    def taken_before(self, shares: Shares, place: int) -> list[int]:
        counts = shares.taken_before(place)
        return [max(count + more, 0) for count, more in itertools.zip_longest(counts, self.taken, fillvalue=0)]


class SourcePlace(NamedTuple):
    """A source has supplied `passes` times all its examples, and `examples` more."""

    shuffle_key: tuple[int, ...]
    passes: int
    examples: int


@dataclass(frozen=True)
class Bookmark:
    """A place in the data, in terms that hold under another step size or mix."""

    cycle: int
    examples: int
    """Those of this cycle that have been read."""
    sources: Sequence[SourcePlace | None]
    """`None` for a source that begins here."""
    place_in_mix: int | None = None

    @staticmethod
    def of(
        position: Position,
        offsets: Offsets,
        weights: Sequence[float],
        size: int | None,
        step_size: int,
        drop_last: bool,
    ) -> "Bookmark":
        """Describe a position in an order of `size` examples, whose data need not exist any more."""
        examples = position.step * step_size
        if not weights or size is None:
            examples += offsets.shift_in(position.cycle)
            return Bookmark(position.cycle, examples, [SourcePlace(offsets.shuffle_key(), position.cycle, examples)])
        place = position.cycle * (size - size % step_size if drop_last else size) + examples + offsets.shift
        taken = offsets.taken_before(Shares(weights), place)
        sources = [SourcePlace(offsets.shuffle_key(source), 0, count) for source, count in enumerate(taken)]
        return Bookmark(position.cycle, examples, sources, place)


class ExampleKey(NamedTuple):
    """Identifies one use of an example, whatever the process count, the load balancing or the padding."""

    cycle: int
    """The pass through the data, which is the epoch unless `batches_per_epoch` is set."""
    place: int
    """The index in that pass's order. Without shuffling, it is the example's index in the file."""


@dataclass(frozen=True)
class Rows:
    """One step's examples, over all ranks."""

    position: Position
    lengths: Sequence[int]
    instance: Callable[[int], Instance]
    ends_cycle: bool

    @property
    def following(self) -> Position:
        if self.ends_cycle:
            return Position(self.position.cycle + 1, 0)
        return Position(self.position.cycle, self.position.step + 1)


class Order(ABC):
    size: int | None = None
    """The number of examples in a cycle. None for a stream."""
    steps: int | None = None
    is_slow_to_restart = False
    """Whether resuming from a position means reading all the data before it."""
    offsets = Offsets()

    def __init__(self, reader: DatasetReader, corpus: Corpus, settings: LoaderSettings, seed: int) -> None:
        self._reader = reader
        self._corpus = corpus
        self._settings = settings
        self._seed = seed
        self._step_size = settings.global_batch_size or 1
        self._longest: tuple[Dataset, int] | None = None
        """The dataset and the index of the longest example."""
        self._mean_share = 1.0

    @abstractmethod
    def cycle(self, start: Position) -> Iterator[Rows]:
        """Yield the steps from `start` to the end of its cycle."""

    @abstractmethod
    def samples(self, count: int) -> Iterator[list[Instance]]:
        """Yield lists of `count` examples. The first has the longest, if known, so that memory plans allow for it."""

    def rows_from(self, start: Position) -> Iterator[Rows]:
        """Yield the steps from `start` on, cycling forever."""
        yield from self.cycle(start)
        for cycle in itertools.count(start.cycle + 1):
            yield from self.cycle(Position(cycle, 0))

    def go_on_from(self, bookmark: Bookmark) -> Position:
        """Set `offsets` so that each source goes on with its next example, and return the position of that step."""
        (source,) = bookmark.sources
        if source is None:
            return Position(bookmark.cycle, 0)
        passes, examples = 0, source.examples
        if bookmark.place_in_mix is not None:  # which counts straight through its passes
            passes, examples = divmod(
                examples, self.size or sum(1 for _ in stream_instances(self._reader, self._corpus.files))
            )
        step, shift = divmod(examples, self._step_size)
        self.offsets = Offsets(shift, source.passes + passes, (source.shuffle_key,))
        return Position(self.offsets.cycle, step)

    def steps_in(self, cycle: int) -> int | None:
        """Return `steps`, or fewer in the cycle in which a fork has changed the step size."""
        return self.size and self._steps_of(self.size - self.offsets.shift_in(cycle))

    def longest(self) -> Instance | None:
        """Return the longest example, or None for a stream."""
        if self._longest is None:
            return None
        dataset, index = self._longest
        return dataset[index]

    def mean_share_of_longest(self) -> float:
        """Return the mean length divided by the greatest; for a stream, within its first step."""
        if self._longest is not None:
            return self._mean_share
        first_step = next(self.samples(self._step_size), [])
        lengths = [max(self._reader.length(instance), 1) for instance in first_step] or [1]
        return sum(lengths) / len(lengths) / max(lengths)

    def _measure(self, datasets: Sequence[Dataset], weights: Sequence[float]) -> None:
        """Find the longest example and the mean length. Not for a stream, which must not depend on having a cache."""
        with_longest = max(datasets, key=lambda dataset: dataset.lengths.max())
        self._longest = with_longest, int(with_longest.lengths.argmax())
        means = [weight * float(dataset.lengths.mean()) for weight, dataset in zip(weights, datasets, strict=True)]
        self._mean_share = sum(means) / sum(weights) / max(int(with_longest.lengths.max()), 1)

    def _count_steps(self, examples: int) -> int:
        name = self._corpus.name
        size = self._step_size
        if not examples:
            raise DataError(f"{name}: holds no examples.")
        if self._settings.drop_last and examples < size:
            raise DataError(
                f"{name}: its {examples} examples are fewer than one step of {size}, and `drop_last` drops them."
            )
        return self._steps_of(examples)

    def _steps_of(self, examples: int) -> int:
        return examples // self._step_size if self._settings.drop_last else ceil_div(examples, self._step_size)

    def _shuffle_seed(self, cycle: int) -> int | None:
        return derive_seed(self._seed, *self.offsets.shuffle_key(), cycle) if self._settings.shuffle else None

    def _ended_early(self, steps: int, start: Position) -> DataError:
        return DataError(f"{self._corpus.name}: ends after {steps} steps, but the run had read {start.step}.")


class IndexedOrder(Order):
    """The order of a dataset with random access: any step is available at once, and a rank reads only its own rows.

    A cached stream gets the order of `StreamedOrder` and no `size`, so a run is the same with the cache and without.
    """

    def __init__(
        self, dataset: Dataset, reader: DatasetReader, corpus: Corpus, settings: LoaderSettings, seed: int
    ) -> None:
        super().__init__(reader, corpus, settings, seed)
        self._dataset = dataset
        self._count = len(dataset.lengths)
        if not settings.streaming:
            self.size = self._count
            self.steps = self._count_steps(self._count)
            self._measure([dataset], [1])

    def cycle(self, start: Position) -> Iterator[Rows]:
        shift = self.offsets.shift_in(start.cycle)
        steps = self._count_steps(self._count - shift)
        if self._settings.streaming and start.step >= steps:
            raise self._ended_early(steps, start)
        skip = start.step * self._step_size + shift
        order = shuffled_indices(self._count, self._settings, self._shuffle_seed(start.cycle), skip)
        for step in range(start.step, steps):
            indices = list(itertools.islice(order, self._step_size))
            yield self._rows_at(indices, Position(start.cycle, step), ends_cycle=step + 1 == steps)

    def samples(self, count: int) -> Iterator[list[Instance]]:
        for start in range(0, self._count, count):
            indices = range(start, min(start + count, self._count))
            if start == 0 and self._longest and self._longest[1] not in indices:
                yield [self._dataset[index] for index in [self._longest[1], *indices[1:]]]
            yield [self._dataset[index] for index in indices]

    def _rows_at(self, indices: list[int], position: Position, ends_cycle: bool) -> Rows:
        dataset = self._dataset
        return Rows(position, dataset.lengths[indices].tolist(), lambda row: dataset[indices[row]], ends_cycle)


class StreamedOrder(Order):
    """Every rank reads the whole stream, which keeps the order and the load balancing the same on all."""

    is_slow_to_restart = True

    def cycle(self, start: Position) -> Iterator[Rows]:
        shift = self.offsets.shift_in(start.cycle)
        runs = self._runs(start.cycle, self._step_size, self._shuffle_seed(start.cycle), shift)
        upcoming = next(runs, [])
        self._count_steps(len(upcoming))  # which refuses a stream that has no step
        for step in itertools.count():
            current = upcoming
            upcoming = next(runs, [])  # read ahead, to know whether this step is the last
            is_last = len(upcoming) < (len(current) if self._settings.drop_last else 1)
            if step >= start.step:
                lengths = [self._reader.length(instance) for instance in current]
                yield Rows(Position(start.cycle, step), lengths, current.__getitem__, is_last)
            if is_last:
                if step < start.step:
                    raise self._ended_early(step + 1, start)
                return

    def samples(self, count: int) -> Iterator[list[Instance]]:
        return self._runs(0, count, shuffle_seed=None)

    def _runs(self, cycle: int, size: int, shuffle_seed: int | None, skip: int = 0) -> Iterator[list[Instance]]:
        stream = stream_instances(self._reader, self._corpus.files)
        instances = itertools.islice(through_buffer(stream, self._settings.shuffle_buffer, shuffle_seed), skip, None)
        for step in itertools.count():
            with seeded(self._seed, cycle, step):  # a reader that draws random numbers draws the same on every rank
                run = list(itertools.islice(instances, size))
            if not run:
                return
            yield run


def stream_instances(reader: DatasetReader, files: Sequence[str]) -> Iterator[Instance]:
    return itertools.islice(itertools.chain.from_iterable(map(reader.instances, files)), reader.max_instances)
