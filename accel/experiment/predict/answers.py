"""From a batch of records to the line of JSON for each."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from accel.common.errors import ConfigurationError, TrainingError, some_of
from accel.data.collation import Instance, instance_length, is_label_field
from accel.data.queries import Blanks, Prompt, Query, Words
from accel.data.reader import DatasetReader
from accel.experiment.trained import TrainedModel
from accel.parallel.microbatches import to_device
from accel.training.generation import answer_prompts

Answer = dict[str, Any]
"""Has the key `prediction`."""

RowOutput = dict[str, Any]
"""One row's part of what `forward` returned."""

_GENERATING_TASKS = ("causal_lm", "seq2seq", "preference")
_HOW_TO_PREDICT = "Let `labels` default to None, and without them return `logits`, or a `prediction` for each row."


class Answerer:
    """The kind of a record says what it wants; for a plain `Query`, the model's output does."""

    def __init__(self, trained: TrainedModel, reader: DatasetReader, batch_size: int, max_new_tokens: int) -> None:
        self._trained = trained
        self._model = trained.model
        self._reader: Any = reader
        self._batch_size = batch_size
        self._max_new_tokens = max_new_tokens
        self._signature = inspect.signature(trained.model.forward)
        self._label_names: list[str] = getattr(getattr(reader, "labels", None), "names", [])

    def answer(self, queries: Sequence[Any]) -> list[Answer]:
        """All are of one kind."""
        with self._trained.running():
            if isinstance(queries[0], Prompt):
                texts = answer_prompts(self._model, self._reader, queries, self._max_new_tokens)
                return [{"prediction": text} for text in texts]
            outputs = self._row_outputs([row for query in queries for row in query.rows])
            return [self._answer_one(query, outputs) for query in queries]

    def rows_in_pass(self, length: int) -> int:
        """How many rows of that length may be run at once."""
        limit = self._trained.max_tokens
        return min(self._batch_size, max(limit // max(length, 1), 1)) if limit else self._batch_size

    # Running the model.

    def _row_outputs(self, rows: Sequence[Instance]) -> Iterator[RowOutput]:
        """Lazily, since one record may be more rows than fit in a pass."""
        size = self.rows_in_pass(max(map(instance_length, rows), default=1))
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            columns = self._columns(self._forward(some), len(some))
            for index in range(len(some)):
                yield {name: column[index] for name, column in columns.items()}

    def _forward(self, rows: Sequence[Instance]) -> Any:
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
        return self._model(**to_device(batch, self._trained.wrapped.device))

    def _without_labels(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Labels stay if `forward` insists on them."""
        parameters = self._signature.parameters
        required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        return {key: value for key, value in fields.items() if key in required or not is_label_field(str(key))}

    def _columns(self, output: Any, rows: int) -> dict[str, Any]:
        """The outputs that have an entry for each row."""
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
        """The likeliest class at each of the positions, through all of the record's rows."""
        classes: list[int] = []
        for positions in query.positions:
            logits = self._logits(query, next(outputs))  # (length, classes)
            if logits.dim() != 2:
                raise ConfigurationError(f"{type(self._model).__name__}'s `logits` must be (rows, length, classes).")
            classes += _checked(logits[list(positions)], query).argmax(-1).tolist()
        return classes

    def _filled(self, query: Blanks, tokens: list[int]) -> Answer:
        fills = [self._reader.tokenizer.inner.decode([token]).strip() for token in tokens]
        pieces = zip_longest(query.text.split(query.mask_token), fills, fillvalue="")
        return {"prediction": "".join(before + fill for before, fill in pieces), "fills": fills}

    def _logits(self, query: Query, output: RowOutput) -> torch.Tensor:
        if not isinstance(output.get("logits"), torch.Tensor):
            raise ConfigurationError(f"{query.place}: needs a tensor of `logits` from {type(self._model).__name__}.")
        return output["logits"]

    def _label(self, number: int) -> str | int:
        """A head may have more classes than the data had."""
        return self._label_names[number] if number < len(self._label_names) else number


def _has_rows(value: Any, rows: int) -> bool:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_sequence and len(value) == rows


def _checked(logits: torch.Tensor, query: Query) -> torch.Tensor:
    """Of values that are not numbers, `argmax` would pick one all the same."""
    if logits.isnan().any():
        raise TrainingError(
            f"{query.place}: the model's output is not a number. If `use_amp` is on, turn it off with -o."
        )
    return logits


def _plain(value: Any) -> Any:
    """As JSON."""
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
