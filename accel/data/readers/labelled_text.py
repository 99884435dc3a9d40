"""Texts with a label each, for classifiers."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import Instance
from accel.data.cut_off import CutOff
from accel.data.queries import Query
from accel.data.reader import DatasetReader
from accel.data.readers.labelled_reader import LabelledReader as LabelledReader
from accel.data.readers.labelled_reader import as_lists
from accel.data.readers.labels import Labels, real_label, spell
from accel.data.readers.packed_examples import Named
from accel.data.sources.records import Record, field_text, read_records
from accel.data.tokenizers import ByteTokenizer, Tokenizer

_NO_LIMIT = 1_000_000_000


@DatasetReader.register("labelled_text")
class LabelledTextReader(LabelledReader):
    """Records with a text (or two) and a label in each. Gives `tokens`, `mask` and `labels`.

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

    def needs_labels(self) -> bool:
        return not self.real_labels

    def state_dict(self) -> dict[str, Any]:
        return {"real_labels": True} if self.real_labels else super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("real_labels"):
            self._use_real_labels()
        super().load_state_dict(state)

    def records(self, path: str) -> Iterator[Record]:
        return read_records(path, self.fields, self.encoding)

    def labels_in(self, record: Record) -> Iterable[Any]:
        return record.values[:1]

    def cache_key(self) -> object:
        return self.tokenizer.fingerprint(), self.sequence_length, self.real_labels

    def examples(self, record: Record, cuts: CutOff) -> Iterator[Instance]:
        label, *values = record.values
        encoded, tokens_lost = self._encode(*self._texts(values, record.place))
        cuts.add(record.place, tokens_lost)
        target = real_label(label, record.place) if self.real_labels else Named(spell(label, record.place))
        yield {**encoded, "labels": target}

    def instance(self, example: Instance) -> Instance:
        instance = as_lists(example)
        if self.reading_version == 1 and len(self.fields) == 2:  # which gave types only to a pair
            instance.pop("token_types", None)
        return instance

    def file_queries(self, path: str) -> Iterator[Query]:
        with self.counting_cuts(path) as cuts:
            for record in read_records(path, self.fields[1:], self.encoding):
                encoded, tokens_lost = self._encode(*self._texts(record.values, record.place))
                cuts.add(record.place, tokens_lost)
                yield Query(record.place, [self.instance(encoded)])

    def _texts(self, values: Sequence[Any], place: str) -> list[str]:
        return [as_text(value, field, place) for value, field in zip(values, self.fields[1:], strict=True)]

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
