"""Texts with a label each, for classifiers."""

import unicodedata
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import Instance
from accel.data.reader import DatasetReader
from accel.data.readers.labels import Labels, real_label
from accel.data.sources.records import field_text, read_records
from accel.data.tokenizers import ByteTokenizer, Tokenizer

_NO_LIMIT = 1_000_000_000


class LabelledReader(DatasetReader):
    """A reader whose labels are listed in the config, or else found in the training file."""

    labels: Labels | None = None

    def label_values(self, path: str) -> Iterator[tuple[str, Any]]:
        """Each label in the file, with its place."""
        raise NotImplementedError

    def fit(self, path: str) -> None:
        self.labels = self.labels_for(path)

    def labels_for(self, path: str) -> Labels:
        if self.labels is None:
            self.labels = Labels.discover(self.label_values(path))
            if not self.labels.names:
                raise DataError(f"{path}: holds no examples.")
        return self.labels

    def state_dict(self) -> dict[str, Any]:
        return {"labels": self.labels.names} if self.labels else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "labels" in state:
            self.labels = Labels(state["labels"])


@DatasetReader.register("labelled_text")
class LabelledTextReader(LabelledReader):
    """JSON Lines, CSV or TSV with a text (or two) and a label in each row. Gives `tokens`, `mask` and `labels`.

    Tokens past `sequence_length` are cut off, and counted in a warning. With `real_labels`, which a model's
    `task: 'regression'` turns on, labels are numbers and not classes.
    """

    def __init__(
        self,
        text_field: str = "text",
        label_field: str = "label",
        pair_field: str | None = None,
        labels: list[str | int | bool] | None = None,
        sequence_length: Annotated[int, Field(ge=4)] = 256,
        tokenizer: Tokenizer | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        real_labels: bool = False,
    ) -> None:
        super().__init__(max_instances)
        self.fields = [label_field, text_field, *filter(None, [pair_field])]
        self.labels = Labels(labels) if labels else None
        self.sequence_length = sequence_length
        self.tokenizer = tokenizer or ByteTokenizer()
        self.encoding = encoding
        self.real_labels = False
        if real_labels:
            self._use_real_labels()

    def set_task(self, task: str | None) -> None:
        if task == "regression":
            self._use_real_labels()

    def label_values(self, path: str) -> Iterator[tuple[str, Any]]:
        return ((record.place, record.values[0]) for record in read_records(path, self.fields, self.encoding))

    def fit(self, path: str) -> None:
        if not self.real_labels:
            super().fit(path)

    def state_dict(self) -> dict[str, Any]:
        return {"real_labels": True} if self.real_labels else super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("real_labels"):
            self._use_real_labels()
        super().load_state_dict(state)

    def read(self, path: str) -> Iterator[Instance]:
        to_number = real_label if self.real_labels else self.labels_for(path).number
        with self.counting_cuts(path) as cuts:
            for record in read_records(path, self.fields, self.encoding):
                label, *values = record.values
                texts = [
                    as_text(value, field, record.place) for value, field in zip(values, self.fields[1:], strict=True)
                ]
                encoded, tokens_lost = self._encode(*texts)
                cuts.add(record.place, tokens_lost)
                yield {**encoded, "mask": [1] * len(encoded["tokens"]), "labels": to_number(label, record.place)}

    def _encode(self, text: str, pair: str | None = None) -> tuple[dict[str, list[int]], int]:
        """The model's inputs, and how many tokens did not fit."""
        encoded = self.tokenizer.encode_input(text, pair, self.sequence_length)
        kept = len(encoded["tokens"])
        if kept < self.sequence_length:
            return encoded, 0
        whole = self.tokenizer.encode_input(text, pair, _NO_LIMIT)
        return encoded, len(whole["tokens"]) - kept

    def _use_real_labels(self) -> None:
        if self.labels is not None:
            raise ConfigurationError("`labels` lists classes, and a regression has none. Remove it.")
        self.real_labels = True


def as_text(value: Any, field: str, place: str) -> str:
    text = unicodedata.normalize("NFC", field_text(value, field, place)).strip()
    if not text:
        raise DataError(f"{place}: '{field}' is empty. Fill it in, or remove the row.")
    return text
