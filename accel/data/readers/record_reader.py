"""The base of readers that make examples of each record on its own, and how the cache stores those examples."""

import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from accel.common.errors import DataError
from accel.data.cache.rows import Block, Piece, Preprocessor, Start
from accel.data.cached_reader import CachedReader
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.reader import CutOff
from accel.data.sources.records import Record

Length = Annotated[int, Field(ge=4)]
"""A reader's limit on the tokens of a row."""

Form = Sequence[Sequence[str]]

_REAL = struct.Struct("=d")
_HALVES = struct.Struct("=ii")

_FEW_INSTANCES = 100_000

LabelNumbers = Callable[[str, str], int]
"""Maps a label's name, and its location for error messages, to its class index."""


# Serialising an example as one row of 32-bit integers, for the cache.
#
# A row starts with the index of its `Form`, a schema of the names and kinds of its fields. Each field's value follows,
# a list with its size before it. In a piece, forms and labels are numbered as they first occur, so that the piece
# doesn't depend on the rest of the file or on the run's labels. They get their final numbers when the pieces are
# joined.


@dataclass(frozen=True)
class Named:
    """An example's label given by name, or a list of such labels in which None is no target."""

    names: str | list[str | None]


def with_numbers(example: Instance, number_of: LabelNumbers, place: str) -> Instance:
    """Return the example as it would come back from the cache, with class indices for its `Named` labels."""

    def plain(value: Any) -> Any:
        if isinstance(value, Named):
            if isinstance(value.names, str):
                return number_of(value.names, place)
            value = [IGNORED_LABEL if name is None else number_of(name, place) for name in value.names]
        if isinstance(value, np.generic):
            return value.item()
        return value if isinstance(value, int | float) else np.asarray(value, dtype=np.int64)

    return {key: plain(value) for key, value in example.items()}


class _PieceBuilder:
    """Serialises examples into one piece of the cache."""

    def __init__(self) -> None:
        self._values = array("i")
        self._sizes = array("i")
        self._lengths = array("i")
        self._label_places = array("q")
        self._forms: dict[tuple[tuple[str, str], ...], int] = {}
        self._labels: dict[str, int] = {}
        self._label_lines: list[int] = []

    def add(self, example: Instance, length: int, place: str, line: int) -> None:
        start = len(self._values)
        self._values.append(0)
        form = []
        for key, value in example.items():
            try:
                form.append((key, self._add_value(value, line)))
            except (TypeError, OverflowError):
                raise DataError(
                    f"{place}: the field '{key}' must be a number or a flat list of 32-bit integers, "
                    f"not {str(value)[:40]}."
                ) from None
        self._values[start] = self._forms.setdefault(tuple(form), len(self._forms))
        self._sizes.append(len(self._values) - start)
        self._lengths.append(length)

    def piece(self, **notes: Any) -> Piece:
        values = np.array(self._values)
        downcast = values.astype(np.int16)
        arrays = {
            "values": downcast if np.array_equal(downcast, values) else values,
            "sizes": np.array(self._sizes),
            "lengths": np.array(self._lengths),
            "label_places": np.array(self._label_places, dtype=np.int64),
        }
        labels = list(zip(self._labels, self._label_lines, strict=True))
        return Piece(arrays, {"forms": list(self._forms), "labels": labels, **notes})

    def _add_value(self, value: Any, line: int) -> str:
        """Append one field's value, and return its kind: 'integer', 'real' or 'list'."""
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Named):
            return self._add_labels(value.names, line)
        if isinstance(value, float):
            self._values.extend(_HALVES.unpack(_REAL.pack(value)))
            return "real"
        if isinstance(value, int):
            self._values.append(value)
            return "integer"
        self._values.append(len(value))
        self._values.extend(value)
        return "list"

    def _add_labels(self, names: str | list[str | None], line: int) -> str:
        if isinstance(names, str):
            self._add_label(names, line)
            return "integer"
        self._values.append(len(names))
        for name in names:
            self._add_label(name, line)
        return "list"

    def _add_label(self, name: str | None, line: int) -> None:
        if name is None:
            self._values.append(IGNORED_LABEL)
            return
        if name not in self._labels:
            self._labels[name] = len(self._labels)
            self._label_lines.append(line)
        self._label_places.append(len(self._values))
        self._values.append(self._labels[name])


def renumber(piece: Piece, forms: list[Form], classes: list[int]) -> Block:
    """Return a piece's rows with the file's form and label indices.

    New forms are appended to `forms`. `classes` has the class index of each of the piece's labels.
    """
    values = piece.arrays["values"].astype(np.int32)
    sizes = piece.arrays["sizes"]

    forms += [form for form in piece.notes["forms"] if form not in forms]
    form_numbers = np.array([forms.index(form) for form in piece.notes["forms"]], dtype=np.int32)
    starts = np.cumsum(sizes) - sizes
    values[starts] = form_numbers[values[starts]]

    places = piece.arrays["label_places"]
    values[places] = np.array(classes, dtype=np.int32)[values[places]]
    return Block(values, sizes, piece.arrays["lengths"])


def unpack(row: np.ndarray, forms: Sequence[Form]) -> Instance:
    example: Instance = {}
    position = 1
    for key, kind in forms[row[0]]:
        first = int(row[position])
        position += 1
        if kind == "integer":
            example[key] = first
        elif kind == "real":
            (example[key],) = _REAL.unpack(_HALVES.pack(first, row[position]))
            position += 1
        else:
            example[key] = row[position : position + first].astype(np.int64)
            position += first
    return example


# The reader and its preprocessor.


class RecordReader(CachedReader):
    """Records in, examples of integers out. A subclass defines `records`, `examples` and `cache_key`."""

    def records(self, path: str) -> Iterator[Record]:
        """Yield one file's records. The work that takes time belongs in `examples`."""
        raise NotImplementedError

    def examples(self, record: Record, cuts: CutOff) -> Iterable[Instance]:
        """Return any number of examples, from the record's values alone. A field is a number or flat integer list."""
        raise NotImplementedError

    def cache_key(self) -> object:
        """Return a key whose `repr` changes whenever `examples` would give something else for the same record."""
        raise NotImplementedError

    def records_key(self) -> object:
        """Return a key whose `repr` changes whenever `records` would give something else for the same file."""
        return getattr(self, "fields", None), getattr(self, "encoding", None), self.field_names.key()

    def instance(self, example: Instance) -> Instance:
        """Add what need not be stored, such as a mask. The example's lists have become int64 arrays."""
        return example

    def label_numbers(self, paths: Sequence[str]) -> tuple[object, LabelNumbers]:
        """Return a cache key for the class indices of `Named` labels, and the function that looks them up."""
        return None, _no_labels

    def uses_cache(self) -> bool:
        """Skip the cache if `max_instances` is small: such a run should not wait for the whole file's tokenising."""
        is_small_run = self.max_instances is not None and self.max_instances <= _FEW_INSTANCES
        return not is_small_run and super().uses_cache()

    def read_file(self, path: str) -> Iterator[Instance]:
        _, number_of = self.label_numbers([path])
        with self.counting_cuts(path) as cuts:
            for record in self.records(path):
                for example in self.examples(record, cuts):
                    yield self.instance(with_numbers(example, number_of, record.place))

    def make_preprocessor(self, paths: Sequence[str]) -> Preprocessor:
        return _ExamplesPreprocessor(self, paths)

    def row_decoder(self, path: str, findings: dict[str, Any]) -> Callable[[np.ndarray], Instance]:
        with self.counting_cuts(path) as cuts:  # so that the file's warnings are given again
            cuts.merge(findings["cuts"], lambda place: f"{path}: {place}")
        return partial(self._instance_of_row, findings["forms"])

    def _instance_of_row(self, forms: Sequence[Form], row: np.ndarray) -> Instance:
        return self.instance(unpack(row, forms))


def _no_labels(name: str, place: str) -> int:
    raise NotImplementedError("A reader with `Named` labels must define `label_numbers`.")


class _ExamplesPreprocessor(Preprocessor):
    def __init__(self, reader: RecordReader, paths: Sequence[str]) -> None:
        self._reader = reader
        labels_key, self._number_of = reader.label_numbers(paths)
        self.piece_key = repr([reader.code_key(), reader.cache_key()])
        self.entry_key = repr([reader.records_key(), labels_key])

    def records(self, path: str) -> Iterator[Record]:
        return self._reader.records(path)

    def make(self, records: Sequence[Record]) -> Piece:
        reader = self._reader
        builder = _PieceBuilder()
        cuts = CutOff("")
        for record in records:
            for example in reader.examples(record, cuts):
                length = reader.length(reader.instance(with_numbers(example, lambda *_: 0, record.place)))
                builder.add(example, length, record.place, record.line - records[0].line)

        def lines_below(place: str) -> int:
            owner = next((record for record in records if f"{place}:".startswith(f"{record.place}:")), records[0])
            return owner.line - records[0].line

        return builder.piece(cuts=cuts.state(lines_below))

    def join(self, path: str, pieces: Iterator[tuple[Start, Piece]], findings: dict[str, Any]) -> Iterator[Block]:
        forms: list[Form] = []
        cuts = CutOff(path)
        for start, piece in pieces:
            cuts.merge(piece.notes["cuts"], start.below)
            classes = [self._number_of(name, f"{path}: {start.below(lines)}") for name, lines in piece.notes["labels"]]
            yield renumber(piece, forms, classes)
        findings["forms"] = forms
        findings["unread"] = list(self._reader.field_names.unread[path])
        findings["cuts"] = cuts.state(str)
