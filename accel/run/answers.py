"""Predictions from a model's `forward`: labels, scores, tags, filled-in masks, or whatever it calls `prediction`."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch

from accel.common.errors import ConfigurationError, TrainingError, some_of
from accel.common.randomness import seeded
from accel.data.collation import Batch, Instance, instance_length, is_label_field
from accel.data.microbatches import to_device
from accel.data.queries import Queries, query_length
from accel.data.reader import Blanks, DatasetReader, Prompt, Query, Words
from accel.models.huggingface.model import HuggingfaceModel
from accel.parallel.lockstep import Lockstep
from accel.parallel.parallel_model import ParallelModel
from accel.run.trained import TrainedModel

Answer = dict[str, Any]
"""Has the key `prediction`."""

RowOutput = dict[str, Any]
"""One row's part of what `forward` returned."""

_HOW_TO_PREDICT = "Let `labels` default to None, and without them return `logits`, or a `prediction` for each row."
_USUAL_BATCH_SIZE = 16


class ForwardAnswerer:
    """An `Answerer`. A record's type decides the format; for a plain `Query`, the model's output does."""

    def __init__(self, trained: TrainedModel, records: Queries, batch_size: int | None = None) -> None:
        """The `batch_size` is by default no larger than the run's, which is known to fit."""
        settings = trained.experiment.validation_data_loader or trained.experiment.data_loader
        self.batch_size = batch_size or min(settings.batch_size or settings.global_batch_size or 1, _USUAL_BATCH_SIZE)
        self._trained = trained
        self._model = trained.model
        self._reader: Any = trained.reader
        self._signature = inspect.signature(trained.model.forward)
        self._label_names: list[str] = getattr(getattr(trained.reader, "labels", None), "names", [])
        self._first: Any = next(filter(query_length, records), None)

    def answer(self, queries: Sequence[Query], numbers: Sequence[int]) -> list[list[Answer]]:
        """Return one prediction per query, of which all are of one type. It is collective if the model is sharded."""
        with torch.no_grad(), self._trained.wrapped.autocast():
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

    def records_in_batch(self, length: int) -> int:
        """Return how many rows of `length` tokens may run in one forward pass."""
        if self._model.alone_above is not None and length > self._model.alone_above:
            return 1
        limit = self._trained.max_tokens
        return min(self.batch_size, max(limit // max(length, 1), 1)) if limit else self.batch_size

    # Running the model.

    def _answer_here(self, queries: Sequence[Query]) -> list[list[Answer]]:
        outputs = self._row_outputs([row for query in queries for row in query.rows])
        return [[self._answer_one(query, outputs)] for query in queries]

    @cached_property
    def _lockstep(self) -> Lockstep:
        return Lockstep(self._trained.wrapped, lambda: self._first and self._forward(self._first.rows[:1]))

    def _row_outputs(self, rows: Sequence[Instance]) -> Iterator[RowOutput]:
        """Yield each row's output lazily, since one record may have more rows than fit in a forward pass."""
        size = self.records_in_batch(max(map(instance_length, rows), default=1))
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
            return {key: as_json(output[key]) for key in ("prediction", *output)}
        if isinstance(self._model, HuggingfaceModel) and self._model.objective.generates:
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


def as_json(value: Any) -> Any:
    """Convert to JSON types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(inner) for inner in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigurationError(
        f"The model's prediction holds a {type(value).__name__}. Return tensors, numbers, texts, lists and dicts."
    )
