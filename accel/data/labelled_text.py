"""Texts with a label each, for classifiers."""

import unicodedata
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from accel.common.errors import DataError
from accel.data.collation import Instance
from accel.data.labels import Labels
from accel.data.reader import DatasetReader
from accel.data.records import read_records
from accel.data.tokenizers import ByteTokenizer, Tokenizer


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

    Tokens past `sequence_length` are cut off.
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
    ) -> None:
        super().__init__(max_instances)
        self.fields = [label_field, text_field, *filter(None, [pair_field])]
        self.labels = Labels(labels) if labels else None
        self.sequence_length = sequence_length
        self.tokenizer = tokenizer or ByteTokenizer()
        self.encoding = encoding

    def label_values(self, path: str) -> Iterator[tuple[str, Any]]:
        return ((record.place, record.values[0]) for record in read_records(path, self.fields, self.encoding))

    def read(self, path: str) -> Iterator[Instance]:
        labels = self.labels_for(path)
        for record in read_records(path, self.fields, self.encoding):
            label, *texts = record.values
            text, *pair = (
                as_text(value, field, record.place) for value, field in zip(texts, self.fields[1:], strict=True)
            )
            encoded = self.tokenizer.encode_input(text, pair[0] if pair else None, self.sequence_length)
            yield {**encoded, "mask": [1] * len(encoded["tokens"]), "labels": labels.number(label, record.place)}


def as_text(value: Any, field: str, place: str) -> str:
    if isinstance(value, list | dict):
        raise DataError(f"{place}: '{field}' must be text, not {str(value)[:40]}.")
    text = "" if value is None or value != value else unicodedata.normalize("NFC", str(value)).strip()
    if not text:
        raise DataError(f"{place}: '{field}' is empty. Fill it in, or remove the row.")
    return text.replace("\r\n", "\n").encode(errors="replace").decode()  # JSON can spell half a character
