"""`accel predict`: a run's predictions for a data file as JSON Lines, and metrics for generated text."""

import inspect
import itertools
import logging
import os
import pickle
import shutil
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import torch
from rich.progress import MofNCompleteColumn, TimeRemainingColumn

from accel.common.config.loading import Overrides
from accel.common.config.registrable import import_plugins
from accel.common.data_warnings import counted
from accel.common.errors import ConfigurationError, DataError, TrainingError, some_of
from accel.common.logs import progress_bar
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.common.storage import outputs
from accel.common.storage.files import to_json, writing_to
from accel.data.cached_reader import files_for
from accel.data.collation import Batch, Instance, instance_length, is_label_field
from accel.data.microbatches import to_device
from accel.data.reader import Blanks, DatasetReader, Prompt, Query, Words
from accel.data.sources.corpus import Corpus, describe
from accel.model import Model
from accel.models.huggingface.model import HuggingfaceModel
from accel.parallel.lockstep import Lockstep
from accel.parallel.parallel_model import ParallelModel
from accel.run.trained import Backend, TrainedModel, TrainedRun, leave_if_signalled
from accel.training.generation import (
    DEFAULT_NEW_TOKENS,
    Generated,
    answer_prompts,
    check_new_tokens,
    fit_prompt,
    new_token_limit,
)

logger = logging.getLogger(__name__)

Answer = dict[str, Any]
"""Has the key `prediction`."""

RowOutput = dict[str, Any]
"""One row's part of what `forward` returned."""

_GENERATING_TASKS = ("causal_lm", "seq2seq", "preference")
_HOW_TO_PREDICT = "Let `labels` default to None, and without them return `logits`, or a `prediction` for each row."
_BATCHES_IN_WINDOW = 256
_USUAL_BATCH_SIZE = 16
_TRIAL_TOKENS = 8


# Reading records. All are read before the first prediction, so that a bad record wastes no compute.


@dataclass(frozen=True)
class Records:
    """The parsed records, pickled in an anonymous temporary file that only this process writes."""

    file: IO[bytes]
    count: int

    def __iter__(self) -> Iterator[Query | Prompt]:
        self.file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self.file)


@contextmanager
def read_queries(reader: DatasetReader, data_path: str, model: Model, max_new_tokens: int) -> Iterator[Records]:
    too_long = f"fills the model's {model.longest_input} positions, so only its end is used"
    without_blank = "has no mask token, so it comes back as it is"
    warned: Counter[str] = Counter()
    first_places: dict[str, str] = {}
    count = 0
    with tempfile.TemporaryFile() as file:
        for path in files_for(reader, data_path):
            for query in reader.queries(str(path)):
                kept = fit_prompt(query, model, max_new_tokens) if isinstance(query, Prompt) else query
                if kept is not query or (isinstance(query, Blanks) and not any(query.positions)):
                    warning = without_blank if kept is query else too_long
                    warned[warning] += 1
                    first_places.setdefault(warning, query.place)
                pickle.dump(kept, file)
                count += 1
        if not count:
            raise DataError(f"{describe(data_path)}: holds no records.")
        for warning, place in first_places.items():
            logger.warning("%s: %s (%s in all).", place, warning, counted(warned[warning], "record"))
        yield Records(file, count)


# Running the model, and turning its output into one JSON line per record.


class Answerer:
    """Predicts for records. A record's type decides the format; for a plain `Query`, the model's output does."""

    def __init__(
        self, trained: TrainedModel, records: Records, max_new_tokens: int, batch_size: int | None = None
    ) -> None:
        """The `batch_size` is by default no larger than the run's, which is known to fit."""
        settings = trained.experiment.validation_data_loader or trained.experiment.data_loader
        self.batch_size = batch_size or min(settings.batch_size or settings.global_batch_size or 1, _USUAL_BATCH_SIZE)
        self._trained = trained
        self._model = trained.model
        self._reader: Any = trained.reader
        self._max_new_tokens = max_new_tokens
        self._signature = inspect.signature(trained.model.forward)
        self._label_names: list[str] = getattr(getattr(trained.reader, "labels", None), "names", [])
        self._first = next((query for query in records if _length(query)), None)

    def answer(self, queries: Sequence[Any]) -> list[Answer]:
        """Return one prediction per query, of which all are of one type. It is collective if the model is sharded."""
        with self._trained.running():
            if not self._trained.wrapped.is_sharded:
                return self._answer_here(queries)
            with seeded(0):  # if the model draws random numbers in evaluation too, ranks that share rows draw alike
                return self._lockstep.run(partial(self._answer_here, queries))

    def example(self) -> Batch | None:
        """Return a batch of the first record, by which a backend can divide the model; `None` if there is none."""
        if not isinstance(self._first, Prompt):
            return self._batch_of(self._first.rows[:1]) if self._first else None
        tokens = torch.tensor([list(map(int, self._first.tokens))])
        # A model with its own `generate` may require labels, or take other fields altogether.
        for batch in ({"tokens": tokens}, {"tokens": tokens, "labels": tokens.roll(-1, 1)}):
            with suppress(TypeError):
                self._signature.bind(**batch)
                return batch
        return None

    def data_parallel_place(self) -> tuple[int, int]:
        """Return which batch of a round this rank answers, and how many batches a round has."""
        wrapped = self._trained.wrapped
        # Stages lend each other a weight when an operation needs it, which may depend on the rows, as with experts.
        if isinstance(wrapped, ParallelModel) and wrapped.parts.layout.is_pipeline:
            return 0, 1
        return wrapped.data_parallel_rank, wrapped.data_parallel_size

    def rows_in_pass(self, length: int) -> int:
        """Return how many rows of `length` tokens may run in one forward pass."""
        if self._model.alone_above is not None and length > self._model.alone_above:
            return 1
        limit = self._trained.max_tokens
        return min(self.batch_size, max(limit // max(length, 1), 1)) if limit else self.batch_size

    # Running the model.

    def _answer_here(self, queries: Sequence[Any]) -> list[Answer]:
        if queries and isinstance(queries[0], Prompt):
            return list(map(_as_line, answer_prompts(self._model, self._reader, queries, self._max_new_tokens)))
        outputs = self._row_outputs([row for query in queries for row in query.rows])
        return [self._answer_one(query, outputs) for query in queries]

    @cached_property
    def _lockstep(self) -> Lockstep:
        def trial() -> None:
            if isinstance(self._first, Prompt):  # the second token may take another way than the first
                self._model.generate([list(map(int, self._first.tokens[-_TRIAL_TOKENS:]))], 2, [])
            elif self._first:
                self._forward(self._first.rows[:1])

        return Lockstep(self._trained.wrapped, trial)

    def _row_outputs(self, rows: Sequence[Instance]) -> Iterator[RowOutput]:
        """Yield each row's output lazily, since one record may have more rows than fit in a forward pass."""
        size = self.rows_in_pass(max(map(instance_length, rows), default=1))
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            columns = self._columns(self._forward(some), len(some))
            for index in range(len(some)):
                yield {name: column[index] for name, column in columns.items()}

    def _forward(self, rows: Sequence[Instance]) -> Any:
        return self._model(**to_device(self._batch_of(rows), self._trained.wrapped.device))

    def _batch_of(self, rows: Sequence[Instance]) -> Batch:
        # Some rows may have labels and some not. But a reader's own `collate` may count on finding them.
        if type(self._reader).collate is DatasetReader.collate:
            rows = [self._without_labels(row) for row in rows]
        batch = self._without_labels(self._reader.collate(rows))
        try:
            self._signature.bind(**batch)
        except TypeError as error:
            raise ConfigurationError(
                f"{type(self._model).__name__}.forward can't be called with the fields {some_of(batch)} ({error}). "
                f"{_HOW_TO_PREDICT}"
            ) from None
        return batch

    def _without_labels(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Drop the label fields, except those that `forward` requires."""
        parameters = self._signature.parameters
        required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        return {key: value for key, value in fields.items() if key in required or not is_label_field(str(key))}

    def _columns(self, output: Any, rows: int) -> dict[str, Any]:
        """Return the outputs that have an entry for each row."""
        name = type(self._model).__name__
        keys = list(output) if isinstance(output, Mapping) else []
        main_key = next((key for key in ("prediction", "logits") if key in keys), None)
        if main_key is None:
            returned = some_of(keys) or f"a {type(output).__name__}"
            raise ConfigurationError(f"{name}.forward returned {returned}, and so no prediction. {_HOW_TO_PREDICT}")
        if not _has_rows(output[main_key], rows):
            raise ConfigurationError(f"{name}.forward: `{main_key}` must have an entry for each of the {rows} rows.")
        return {key: value for key, value in output.items() if key != "loss" and _has_rows(value, rows)}

    # Reading its output.

    def _answer_one(self, query: Query, outputs: Iterator[RowOutput]) -> Answer:
        if isinstance(query, Words):
            tags = self._likeliest_at(query, outputs)
            return {"prediction": [self._label(tag) for tag in tags], "words": list(query.words)}
        if isinstance(query, Blanks):
            return self._filled(query, self._likeliest_at(query, outputs))
        answers = [self._answer_row(query, row, next(outputs)) for row in query.rows]
        if len(answers) == 1:
            return answers[0]
        return {key: [answer[key] for answer in answers] for key in answers[0]} if answers else {"prediction": []}

    def _answer_row(self, query: Query, row: Instance, output: RowOutput) -> Answer:
        if "prediction" in output:
            return {key: _plain(output[key]) for key in ("prediction", *output)}
        if getattr(self._model, "task", None) in _GENERATING_TASKS:
            raise ConfigurationError(
                f"{type(self._reader).__name__} gives no prompts to generate from. "
                "Define its `queries(path)`, which yields an accel.Prompt for each record."
            )
        logits = self._logits(query, output)
        if logits.dim() > 1:  # (length, classes)
            classes = _checked(logits[: instance_length(row)], query).argmax(-1).flatten()
            return {"prediction": [self._label(number) for number in classes.tolist()]}
        if _checked(logits, query).numel() == 1:
            return {"prediction": logits.item()}
        probabilities = logits.float().softmax(-1).tolist()  # (classes,)
        return {
            "prediction": self._label(int(logits.argmax())),
            "probabilities": {str(self._label(number)): share for number, share in enumerate(probabilities)},
        }

    def _likeliest_at(self, query: Words | Blanks, outputs: Iterator[RowOutput]) -> list[int]:
        """Return the argmax class at each of the query's positions, over all of its rows."""
        classes: list[int] = []
        for positions in query.positions:
            logits = self._logits(query, next(outputs))  # (length, classes)
            if logits.dim() != 2:
                raise ConfigurationError(f"{type(self._model).__name__}'s `logits` must be (rows, length, classes).")
            classes += _checked(logits[list(positions)], query).argmax(-1).tolist()
        return classes

    def _filled(self, query: Blanks, tokens: list[int]) -> Answer:
        fills = [self._reader.tokenizer.inner.decode([token]).strip() for token in tokens]
        pieces = itertools.zip_longest(query.text.split(query.mask_token), fills, fillvalue="")
        return {"prediction": "".join(before + fill for before, fill in pieces), "fills": fills}

    def _logits(self, query: Query, output: RowOutput) -> torch.Tensor:
        if not isinstance(output.get("logits"), torch.Tensor):
            raise ConfigurationError(f"{query.place}: needs a tensor of `logits` from {type(self._model).__name__}.")
        return output["logits"]

    def _label(self, number: int) -> str | int:
        """Return the class's name, or its index: a head may have more classes than the data had."""
        return self._label_names[number] if number < len(self._label_names) else number


def _as_line(answer: Generated) -> Answer:
    reasoning = {"reasoning": answer.reasoning} if answer.reasoning else {}
    return {"prediction": answer.text} | reasoning | ({"finished": False} if answer.is_cut else {})


def _has_rows(value: Any, rows: int) -> bool:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_sequence and len(value) == rows


def _checked(logits: torch.Tensor, query: Query) -> torch.Tensor:
    """Reject NaN logits, for which `argmax` would silently pick a class."""
    if logits.isnan().any():
        raise TrainingError(
            f"{query.place}: the model's output is not a number. If `use_amp` is on, turn it off with -o."
        )
    return logits


def _plain(value: Any) -> Any:
    """Convert to JSON types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigurationError(
        f"The model's prediction holds a {type(value).__name__}. Return tensors, numbers, texts, lists and dicts."
    )


# Batching records across ranks, with the same results as on one process.
#
# Each window of records is sorted by length and batched independently of the world size. The batches then go to the
# data-parallel ranks round-robin. So a record is padded and computed identically on any number of processes.


def answer_all(records: Records, answerer: Answerer) -> Iterator[Answer]:
    """Collective. Every rank gets every answer, in the records' order."""
    ranks = Ranks()
    data_rank, data_size = answerer.data_parallel_place()
    queries = iter(records)
    bar = progress_bar(MofNCompleteColumn(), TimeRemainingColumn())
    bar.disable = bar.disable or ranks.rank > 0
    with bar:
        task = bar.add_task("Predicting", total=records.count)
        while window := list(itertools.islice(queries, answerer.batch_size * _BATCHES_IN_WINDOW)):
            batches = _batches(window, answerer)
            answers: dict[int, Answer] = {}
            for start in range(0, len(batches), data_size):
                round_batches = batches[start : start + data_size]
                own = round_batches[data_rank] if data_rank < len(round_batches) else []
                answers |= _run_round(window, own, answerer)
                bar.advance(task, sum(map(len, round_batches)))
            yield from (answers[index] for index in range(len(window)))


def _run_round(window: Sequence[Query | Prompt], own: list[int], answerer: Answerer) -> dict[int, Answer]:
    """Answer this rank's batch of indices into the window, which may be empty, and all-gather the round's answers."""
    leave_if_signalled()
    answers = answerer.answer([window[index] for index in own])
    return dict(itertools.chain.from_iterable(Ranks().gather(list(zip(own, answers, strict=True)))))


def _batches(window: Sequence[Query | Prompt], answerer: Answerer) -> list[list[int]]:
    """Return batches of indices into the window, longest first, so that an out-of-memory error comes at once."""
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


# Metrics for generated text.


def import_sacrebleu() -> Any:
    try:
        import sacrebleu
    except ImportError:
        raise ConfigurationError("--generate needs sacrebleu: install accel's extra 'results'.") from None
    return sacrebleu


def generation_metrics(trained: TrainedModel, data_path: str, max_new_tokens: int) -> dict[str, float]:
    """Collective. Score the answers that `accel predict` gives, allowing enough tokens for the longest reference."""
    reader = trained.reader
    with read_queries(reader, data_path, trained.model, new_token_limit(max_new_tokens, reader)) as records:
        references = [_reference_of(query, trained) for query in records]
        # A token has at least one byte, so no answer that could match its reference is cut.
        limit = new_token_limit(max_new_tokens, reader, max(len(text.encode()) for text in references))
        answers = [answer["prediction"] for answer in answer_all(records, Answerer(trained, records, limit))]
    return text_scores(answers, references)


def text_scores(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return `exact_match` (0 to 1), and `bleu` and `chrf` with sacrebleu's defaults (0 to 100)."""
    sacrebleu = import_sacrebleu()
    answers = list(map(_normalised, answers))
    references = list(map(_normalised, references))
    return {
        "exact_match": fmean(answer == reference for answer, reference in zip(answers, references, strict=True)),
        "bleu": sacrebleu.corpus_bleu(answers, [references]).score,
        "chrf": sacrebleu.corpus_chrf(answers, [references]).score,
    }


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _reference_of(query: Query | Prompt, trained: TrainedModel) -> str:
    if not isinstance(query, Prompt):
        raise ConfigurationError(
            f"--generate needs a model that writes text, and the reader '{trained.reader.registered_name()}' "
            "gives no prompts. Leave it out."
        )
    if query.reference is None:
        raise DataError(
            f"{query.place}: has no answer to compare the model's with. --generate needs chats, preferences or "
            "pairs of texts, each with its answer. For the model's answers alone, use `accel predict`."
        )
    return query.reference


# The command.


def predict(
    serialization_dir: str | os.PathLike[str],
    data_path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    overrides: Overrides = None,
    *,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    batch_size: int | None = None,
    num_processes: int | None = None,
    device: str = "auto",
    accelerator: Backend = None,
    include_package: Sequence[str] = (),
) -> int:
    """The `predict` command as a function: writes a line for each record to `output`, and returns how many.

    `accelerator` is a backend's name or section. Unset, the processes shard the model if a whole copy doesn't fit.
    """
    check_new_tokens(max_new_tokens)
    if batch_size is not None and batch_size < 1:
        raise ConfigurationError(f"batch_size must be above 0, not {batch_size}.")
    import_plugins(include_package)
    data = os.fspath(data_path)
    target = outputs.claim(output, outputs.PREDICTIONS, Corpus.inputs_of(data))
    run = TrainedRun.open(serialization_dir, overrides, device, num_processes, accelerator)
    return run.on_each_process(partial(_predict, data, target, max_new_tokens, batch_size))


def _predict(data_path: str, output: Path, max_new_tokens: int, batch_size: int | None, trained: TrainedModel) -> int:
    limit = new_token_limit(max_new_tokens, trained.reader)
    with read_queries(trained.reader, data_path, trained.model, limit) as records:
        if isinstance(trained.model, HuggingfaceModel):
            trained.model.reference = None  # only a preference's loss needs it, and it is as large as the model
        answerer = Answerer(trained, records, limit, batch_size)
        trained.load_weights(answerer.example() if trained.backend else None)
        answers = answer_all(records, answerer)
        if Ranks().rank == 0:
            _write(output, answers)
        else:
            for _ in answers:
                pass
    Ranks().barrier()  # no rank returns before the file is there
    logger.info("Wrote %s to %s.", counted(records.count, "prediction"), output)
    return records.count


def _write(output: Path, answers: Iterable[Answer]) -> None:
    """Write through an anonymous temporary file, so that a killed job leaves nothing behind."""
    with writing_to(output):
        lines = tempfile.TemporaryFile(dir=output.parent)  # noqa: SIM115
    with lines:
        for answer in answers:
            lines.write(to_json(answer).encode() + b"\n")
        lines.seek(0)
        # Hours may have passed, and a file that has been put there since is not ours to replace.
        if output.exists() and output.stat().st_size:
            outputs.make_way(output, outputs.PREDICTIONS)
        with outputs.hashed_output(output, outputs.PREDICTIONS) as file:
            shutil.copyfileobj(lines, file)
