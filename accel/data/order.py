"""Which examples make up each step. Nothing here knows how many processes there are."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accel.common.arithmetic import ceil_div
from accel.common.errors import DataError
from accel.common.randomness import derive_seed, seeded
from accel.data.collation import Instance
from accel.data.reader import DatasetReader
from accel.data.settings import LoaderSettings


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


class IndexedOrder:
    """For data whose examples can be had in any order."""

    def __init__(self, reader: DatasetReader, path: str, settings: LoaderSettings, seed: int) -> None:
        with seeded(seed):
            self._dataset = reader.load(path)
        self._settings = settings
        self._seed = seed
        self._lengths = self._dataset.lengths[: reader.max_instances]
        self.size: int | None = len(self._lengths)
        self.steps: int | None = _count_steps(len(self._lengths), path, settings)
        self._longest = int(self._lengths.argmax())

    def longest(self) -> Instance | None:
        return self._dataset[self._longest]

    def mean_share_of_longest(self) -> float:
        """The mean length over the greatest."""
        return float(self._lengths.mean()) / max(int(self._lengths[self._longest]), 1)

    def cycle(self, start: Position) -> Iterator[Rows]:
        count = len(self._lengths)
        size = self._settings.global_batch_size or 1
        steps = self.steps or 0
        order = np.arange(count, dtype=np.min_scalar_type(count))
        if self._settings.shuffle:  # NumPy promises that this generator's output never changes
            np.random.RandomState(derive_seed(self._seed, start.cycle)).shuffle(order)
        for step in range(start.step, steps):
            indices = order[step * size : (step + 1) * size].tolist()
            yield self._rows(Position(start.cycle, step), indices, ends_cycle=step + 1 == steps)

    def samples(self, count: int) -> Iterator[list[Instance]]:
        """Runs of `count` examples. The first holds the longest of all, so that plans made from it have room."""
        total = self.size or 0
        for start in range(0, total, count):
            indices = list(range(start, min(start + count, total)))
            if start == 0 and self._longest not in indices:
                yield [self._dataset[index] for index in [self._longest, *indices[1:]]]
            yield [self._dataset[index] for index in indices]

    def _rows(self, position: Position, indices: list[int], ends_cycle: bool) -> Rows:
        return Rows(position, self._lengths[indices].tolist(), lambda row: self._dataset[indices[row]], ends_cycle)


class StreamedOrder:
    """Every rank reads the whole stream, which keeps the order and the dealing the same on all."""

    size: int | None = None
    steps: int | None = None

    def __init__(self, reader: DatasetReader, path: str, settings: LoaderSettings, seed: int) -> None:
        self._reader = reader
        self._path = path
        self._settings = settings
        self._seed = seed

    def longest(self) -> Instance | None:
        """A stream's is not known."""
        return None

    def mean_share_of_longest(self) -> float:
        """The mean length over the greatest, in the first step."""
        first_step = next(self.samples(self._settings.global_batch_size or 1), [])
        lengths = [max(self._reader.length(instance), 1) for instance in first_step] or [1]
        return sum(lengths) / len(lengths) / max(lengths)

    def cycle(self, start: Position) -> Iterator[Rows]:
        runs = self._runs(start.cycle, self._settings.global_batch_size or 1, self._settings.shuffle)
        upcoming = next(runs, [])
        _count_steps(len(upcoming), self._path, self._settings)
        for step in itertools.count():
            current = upcoming
            upcoming = next(runs, [])  # read ahead, to know whether this step is the last
            is_last = len(upcoming) < (len(current) if self._settings.drop_last else 1)
            if step >= start.step:
                lengths = [self._reader.length(instance) for instance in current]
                yield Rows(Position(start.cycle, step), lengths, current.__getitem__, is_last)
            if is_last:
                if step < start.step:
                    raise DataError(f"{self._path}: ends after {step + 1} steps, but the run had read {start.step}.")
                return

    def samples(self, count: int) -> Iterator[list[Instance]]:
        return self._runs(0, count, shuffle=False)

    def _runs(self, cycle: int, size: int, shuffle: bool) -> Iterator[list[Instance]]:
        instances = self._reader.instances(self._path)
        if shuffle:
            instances = _shuffled(
                instances, self._settings.shuffle_buffer, random.Random(derive_seed(self._seed, cycle))
            )
        for step in itertools.count():
            with seeded(self._seed, cycle, step):  # a reader that draws random numbers draws the same on every rank
                run = list(itertools.islice(instances, size))
            if not run:
                return
            yield run


def _shuffled(instances: Iterator[Instance], capacity: int, generator: random.Random) -> Iterator[Instance]:
    held = list(itertools.islice(instances, capacity))
    for instance in instances:
        index = int(generator.random() * len(held))
        yield held[index]
        held[index] = instance
    yield from sorted(held, key=lambda _: generator.random())


def _count_steps(examples: int, path: str, settings: LoaderSettings) -> int:
    size = settings.global_batch_size or 1
    if not examples:
        raise DataError(f"{path}: holds no examples.")
    if settings.drop_last and examples < size:
        raise DataError(
            f"{path}: its {examples} examples are fewer than one step of {size}, and `drop_last` drops them."
        )
    return examples // size if settings.drop_last else ceil_div(examples, size)
