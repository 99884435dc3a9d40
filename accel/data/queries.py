"""The records that a model is to answer: all read before the first answer, and batched alike on any number of ranks."""

import itertools
import logging
import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from accel.common.data_warnings import counted
from accel.common.errors import DataError, some_of
from accel.common.ranks import Ranks
from accel.data.collation import instance_length
from accel.data.reader import Blanks, DatasetReader, Prompt, Query

logger = logging.getLogger(__name__)

_BATCHES_IN_WINDOW = 256


class Queries:
    """The records of some files, parsed, and pickled in an anonymous temporary file that only this process writes."""

    def __init__(
        self,
        reader: DatasetReader,
        files: Sequence[str],
        fit: Callable[[Prompt], Prompt],
        longest_input: int | None,
        most: int | None = None,
    ) -> None:
        """`fit` shortens a prompt that fills the model's `longest_input` positions. `most` limits the records."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.count = 0
        too_long = f"fills the model's {longest_input} positions, so only its end is used"
        without_blank = "has no mask token, so it comes back as it is"
        warned: Counter[str] = Counter()
        first_places: dict[str, str] = {}
        for query in itertools.islice((query for path in files for query in reader.queries(str(path))), most):
            kept = fit(query) if isinstance(query, Prompt) else query
            if kept is not query or (isinstance(query, Blanks) and not any(query.positions)):
                warning = without_blank if kept is query else too_long
                warned[warning] += 1
                first_places.setdefault(warning, query.place)
            pickle.dump(kept, self._file)
            self.count += 1
        self._file.flush()
        if not self.count:
            raise DataError(f"{some_of(files, 3)}: holds no records.")
        for warning, place in first_places.items():
            logger.warning("%s: %s (%s in all).", place, warning, counted(warned[warning], "record"))

    def __iter__(self) -> Iterator[Query | Prompt]:
        """Only one iteration may be under way."""
        self._file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._file)


def query_length(query: Query | Prompt) -> int:
    if isinstance(query, Prompt):
        return len(query.tokens)
    return max(map(instance_length, query.rows), default=0)


# Each window of records is sorted by length and batched independently of the world size. The batches then go to the
# data-parallel ranks round-robin. So a record is padded and computed identically on any number of processes.


class Answerer(Protocol):
    @property
    def batch_size(self) -> int: ...

    def records_in_batch(self, length: int) -> int:
        """Return how many records of `length` tokens make a batch."""

    def data_parallel_place(self) -> tuple[int, int]:
        """Return which batch of a round this rank answers, and how many batches a round has."""

    def answer(self, queries: Sequence[Any], numbers: Sequence[int]) -> list[list[dict[str, Any]]]:
        """Collective. Return the answers to each of this rank's queries, which may be none, as JSON."""


@dataclass(frozen=True)
class Answered:
    number: int
    """The record's place in the data, from 0."""
    query: Query | Prompt
    answers: list[dict[str, Any]]
    """One, or one for each sample."""


def answer_all(
    queries: Iterator[Query | Prompt], answerer: Answerer, after_round: Callable[[int], None] = lambda count: None
) -> Iterator[Answered]:
    """Collective. Yield all answers on every rank, in the records' order. `after_round` is told how many were done."""
    data_rank, data_size = answerer.data_parallel_place()
    numbered = enumerate(queries)
    while window := dict(itertools.islice(numbered, answerer.batch_size * _BATCHES_IN_WINDOW)):
        batches = _batches(window, answerer)
        answers: dict[int, list[dict[str, Any]]] = {}
        for start in range(0, len(batches), data_size):
            round_batches = batches[start : start + data_size]
            own = round_batches[data_rank] if data_rank < len(round_batches) else []
            answered = zip(own, answerer.answer([window[number] for number in own], own), strict=True)
            answers.update(itertools.chain.from_iterable(Ranks().gather(list(answered))))
            after_round(sum(map(len, round_batches)))
        yield from (Answered(number, query, answers[number]) for number, query in window.items())


def _batches(window: dict[int, Query | Prompt], answerer: Answerer) -> list[list[int]]:
    """Return batches of the records' numbers, longest first, so that an out-of-memory error comes at once."""
    order = sorted(window, key=lambda number: -query_length(window[number]))
    batches = []
    start = 0
    while start < len(order):
        size = answerer.records_in_batch(query_length(window[order[start]]))
        batches.append(order[start : start + size])
        start += size
    return batches
