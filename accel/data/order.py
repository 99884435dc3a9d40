"""Which examples make up each step. Nothing here knows how many processes there are."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accel.common.arithmetic import ceil_div
from accel.common.errors import DataError
from accel.common.randomness import derive_seed, seeded
from accel.data.collation import Instance
from accel.data.reader import Dataset, DatasetReader
from accel.data.settings import LoaderSettings
from accel.data.shuffling import numbers_through_buffer, permutation, through_buffer


@dataclass(frozen=True)
class Position:
    """The next step is number `step` of pass number `cycle` through the data; both count from 0."""

    cycle: int = 0
    step: int = 0


class ExampleKey(NamedTuple):
    """Names one use of an example, whatever the process count, the dealing or the padding."""

    cycle: int
    """The pass through the data, which is the epoch unless `batches_per_epoch` is set."""
    place: int
    """In that pass's order. Without shuffling, it is the example's place in the file."""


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
    """The examples in a cycle. A stream's are not known."""
    steps: int | None = None
    is_slow_to_restart = False
    """Whether going on from a position takes reading all that is before it."""

    def longest(self) -> Instance | None:
        """A stream's is not known."""
        return None

    @abstractmethod
    def mean_share_of_longest(self) -> float:
        """The mean length over the greatest; for a stream, in its first step."""

    @abstractmethod
    def cycle(self, start: Position) -> Iterator[Rows]:
        """The steps from `start` to the end of its cycle."""

    @abstractmethod
    def samples(self, count: int) -> Iterator[list[Instance]]:
        """Runs of `count` examples. The first holds the longest, if known, so that plans made from it have room."""

    def rows_from(self, start: Position) -> Iterator[Rows]:
        """Without end."""
        yield from self.cycle(start)
        for cycle in itertools.count(start.cycle + 1):
            yield from self.cycle(Position(cycle, 0))


class IndexedOrder(Order):
    """For data whose examples can be had in any order."""

    def __init__(self, dataset: Dataset, name: str, settings: LoaderSettings, seed: int) -> None:
        self._dataset = dataset
        self._settings = settings
        self._seed = seed
        self._lengths = dataset.lengths
        self.size = len(self._lengths)
        self.steps = count_steps(len(self._lengths), name, settings)
        self._longest = int(self._lengths.argmax())

    def longest(self) -> Instance | None:
        return self._dataset[self._longest]

    def mean_share_of_longest(self) -> float:
        return float(self._lengths.mean()) / max(int(self._lengths[self._longest]), 1)

    def cycle(self, start: Position) -> Iterator[Rows]:
        size = self._settings.global_batch_size or 1
        steps = self.steps or 0
        order = permutation(len(self._lengths), _shuffle_seed(self._settings, self._seed, start.cycle))
        for step in range(start.step, steps):
            indices = order[step * size : (step + 1) * size].tolist()
            yield _rows_at(self._dataset, indices, Position(start.cycle, step), ends_cycle=step + 1 == steps)

    def samples(self, count: int) -> Iterator[list[Instance]]:
        total = self.size or 0
        for start in range(0, total, count):
            indices = list(range(start, min(start + count, total)))
            if start == 0 and self._longest not in indices:
                yield [self._dataset[index] for index in [self._longest, *indices[1:]]]
            yield [self._dataset[index] for index in indices]


class StreamedOrder(Order):
    """Every rank reads the whole stream, which keeps the order and the dealing the same on all."""

    is_slow_to_restart = True

    def __init__(
        self,
        reader: DatasetReader,
        read: Callable[[], Iterator[Instance]],
        name: str,
        settings: LoaderSettings,
        seed: int,
    ) -> None:
        self._reader = reader
        self._read = read
        self._name = name
        self._settings = settings
        self._seed = seed

    def mean_share_of_longest(self) -> float:
        first_step = next(self.samples(self._settings.global_batch_size or 1), [])
        return mean_share([self._reader.length(instance) for instance in first_step])

    def cycle(self, start: Position) -> Iterator[Rows]:
        shuffle_seed = _shuffle_seed(self._settings, self._seed, start.cycle)
        runs = self._runs(start.cycle, self._settings.global_batch_size or 1, shuffle_seed)
        upcoming = next(runs, [])
        count_steps(len(upcoming), self._name, self._settings)
        for step in itertools.count():
            current = upcoming
            upcoming = next(runs, [])  # read ahead, to know whether this step is the last
            is_last = len(upcoming) < (len(current) if self._settings.drop_last else 1)
            if step >= start.step:
                lengths = [self._reader.length(instance) for instance in current]
                yield Rows(Position(start.cycle, step), lengths, current.__getitem__, is_last)
            if is_last:
                if step < start.step:
                    raise _ended_early(self._name, step + 1, start)
                return

    def samples(self, count: int) -> Iterator[list[Instance]]:
        return self._runs(0, count, shuffle_seed=None)

    def _runs(self, cycle: int, size: int, shuffle_seed: int | None) -> Iterator[list[Instance]]:
        instances = through_buffer(self._read(), self._settings.shuffle_buffer, shuffle_seed)
        for step in itertools.count():
            with seeded(self._seed, cycle, step):  # a reader that draws random numbers draws the same on every rank
                run = list(itertools.islice(instances, size))
            if not run:
                return
            yield run


class CachedStreamOrder(Order):
    """The order of `StreamedOrder`, from the cache: any step can be had at once, and a rank reads only its own rows.

    It keeps its size to itself, so that a run is the same with the cache and without.
    """

    def __init__(self, dataset: Dataset, name: str, settings: LoaderSettings, seed: int) -> None:
        self._dataset = dataset
        self._name = name
        self._settings = settings
        self._seed = seed
        self._count = len(dataset.lengths)

    def mean_share_of_longest(self) -> float:
        return mean_share(self._dataset.lengths[: self._settings.global_batch_size or 1].tolist())

    def cycle(self, start: Position) -> Iterator[Rows]:
        size = self._settings.global_batch_size or 1
        steps = count_steps(self._count, self._name, self._settings)
        if start.step >= steps:
            raise _ended_early(self._name, steps, start)
        shuffle_seed = _shuffle_seed(self._settings, self._seed, start.cycle)
        order = numbers_through_buffer(self._count, self._settings.shuffle_buffer, shuffle_seed, start.step * size)
        for step in range(start.step, steps):
            indices = list(itertools.islice(order, size))
            yield _rows_at(self._dataset, indices, Position(start.cycle, step), ends_cycle=step + 1 == steps)

    def samples(self, count: int) -> Iterator[list[Instance]]:
        for start in range(0, self._count, count):
            yield [self._dataset[index] for index in range(start, min(start + count, self._count))]


def mean_share(lengths: Sequence[int]) -> float:
    """The mean length over the greatest."""
    lengths = [max(length, 1) for length in lengths] or [1]
    return sum(lengths) / len(lengths) / max(lengths)


def _rows_at(dataset: Dataset, indices: list[int], position: Position, ends_cycle: bool) -> Rows:
    return Rows(position, dataset.lengths[indices].tolist(), lambda row: dataset[indices[row]], ends_cycle)


def _shuffle_seed(settings: LoaderSettings, seed: int, cycle: int) -> int | None:
    return derive_seed(seed, cycle) if settings.shuffle else None


def _ended_early(name: str, steps: int, start: Position) -> DataError:
    return DataError(f"{name}: ends after {steps} steps, but the run had read {start.step}.")


def count_steps(examples: int, path: str, settings: LoaderSettings) -> int:
    size = settings.global_batch_size or 1
    if not examples:
        raise DataError(f"{path}: holds no examples.")
    if settings.drop_last and examples < size:
        raise DataError(
            f"{path}: its {examples} examples are fewer than one step of {size}, and `drop_last` drops them."
        )
    return examples // size if settings.drop_last else ceil_div(examples, size)
