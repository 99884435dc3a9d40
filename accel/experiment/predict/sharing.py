"""Dividing the records among the ranks, so that the answers are those of one process.

Each window of records is sorted by length and cut into batches, with no regard to the ranks. The ranks then take a
batch each in turn. So a record is padded and computed alike on any number of processes.
"""

import itertools
from collections.abc import Iterator, Sequence

from rich.progress import MofNCompleteColumn, TimeRemainingColumn

from accel.common.ranks import Ranks
from accel.common.terminal import progress_bar
from accel.data.collation import instance_length
from accel.data.queries import Prompt, Query
from accel.experiment.predict.answers import Answer, Answerer
from accel.experiment.predict.records import Records
from accel.experiment.trained import TrainedModel, leave_if_signalled

_BATCHES_IN_WINDOW = 256
_USUAL_BATCH_SIZE = 16


def choose_batch_size(trained: TrainedModel, asked: int | None) -> int:
    """By default no more rows than the run has shown to fit, or said that its model can take."""
    settings = trained.experiment.validation_data_loader or trained.experiment.data_loader
    return asked or min(settings.batch_size or settings.global_batch_size or 1, _USUAL_BATCH_SIZE)


def answer_all(records: Records, answerer: Answerer, batch_size: int) -> Iterator[Answer]:
    """Collective. Every rank gets every answer, in the records' order."""
    ranks = Ranks()
    queries = iter(records)
    bar = progress_bar(MofNCompleteColumn(), TimeRemainingColumn())
    bar.disable = bar.disable or ranks.rank > 0
    with bar:
        task = bar.add_task("Predicting", total=records.count)
        while window := list(itertools.islice(queries, batch_size * _BATCHES_IN_WINDOW)):
            batches = _batches(window, answerer)
            answers: dict[int, Answer] = {}
            for start in range(0, len(batches), ranks.size):
                turn = batches[start : start + ranks.size]
                answers |= _take_turn(window, turn, answerer, ranks)
                bar.advance(task, sum(map(len, turn)))
            yield from (answers[index] for index in range(len(window)))


def _take_turn(
    window: Sequence[Query | Prompt], turn: list[list[int]], answerer: Answerer, ranks: Ranks
) -> dict[int, Answer]:
    """`turn` has a batch for each rank, or for the first few."""
    leave_if_signalled()
    has_batch = ranks.rank < len(turn)
    own = answerer.answer([window[index] for index in turn[ranks.rank]]) if has_batch else []
    indices = itertools.chain.from_iterable(turn)
    answers = itertools.chain.from_iterable(ranks.gather(own))
    return dict(zip(indices, answers, strict=True))


def _batches(window: Sequence[Query | Prompt], answerer: Answerer) -> list[list[int]]:
    """Indices into the window. The longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(window)), key=lambda index: -_length(window[index]))
    batches = []
    start = 0
    while start < len(order):
        size = answerer.rows_in_pass(_length(window[order[start]]))
        batches.append(order[start : start + size])
        start += size
    return batches


def _length(query: Query | Prompt) -> int:
    if isinstance(query, Prompt):
        return len(query.tokens)
    return max(map(instance_length, query.rows), default=0)
