"""An example as one row of 32-bit integers, which is how the cache holds it.

A row starts with the number of its form: the names and kinds of its fields. Each field's value follows, a list with
its size before it. In a piece, forms and labels are numbered as they first occur, so that the piece doesn't depend on
the rest of the file or on the run's labels. They get their final numbers when the pieces are joined.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accel.common.errors import DataError
from accel.data.cache.recipe import Block, Piece
from accel.data.collation import IGNORED_LABEL, Instance

Form = Sequence[Sequence[str]]

_REAL = struct.Struct("=d")
_HALVES = struct.Struct("=ii")


@dataclass(frozen=True)
class Named:
    """As an example's value: a label by its name, or a list of them in which None is no target."""

    names: str | list[str | None]


def with_numbers(example: Instance, number_of: Callable[[str], int]) -> Instance:
    """The example as it would come back from the cache."""

    def plain(value: Any) -> Any:
        if isinstance(value, Named):
            if isinstance(value.names, str):
                return number_of(value.names)
            value = [IGNORED_LABEL if name is None else number_of(name) for name in value.names]
        if isinstance(value, np.generic):
            return value.item()
        return value if isinstance(value, int | float) else np.asarray(value, dtype=np.int64)

    return {key: plain(value) for key, value in example.items()}


class Packer:
    """Makes a piece of examples."""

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
        narrow = values.astype(np.int16)
        arrays = {
            "values": narrow if np.array_equal(narrow, values) else values,
            "sizes": np.array(self._sizes),
            "lengths": np.array(self._lengths),
            "label_places": np.array(self._label_places, dtype=np.int64),
        }
        labels = list(zip(self._labels, self._label_lines, strict=True))
        return Piece(arrays, {"forms": list(self._forms), "labels": labels, **notes})

    def _add_value(self, value: Any, line: int) -> str:
        """Returns its kind."""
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


def renumber(piece: Piece, forms: list[Form], number_of: Callable[[str, int], int]) -> Block:
    """A piece's rows with the file's `forms`, to which new ones are added, and the number of each label and line."""
    values = piece.arrays["values"].astype(np.int32)
    sizes = piece.arrays["sizes"]

    forms += [form for form in piece.notes["forms"] if form not in forms]
    form_numbers = np.array([forms.index(form) for form in piece.notes["forms"]], dtype=np.int32)
    starts = np.cumsum(sizes) - sizes
    values[starts] = form_numbers[values[starts]]

    label_numbers = np.array([number_of(name, line) for name, line in piece.notes["labels"]], dtype=np.int32)
    places = piece.arrays["label_places"]
    values[places] = label_numbers[values[places]]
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
