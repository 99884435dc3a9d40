"""Finding a field by its name among a table's columns or an object's keys. A dotted name goes into nested values."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from accel.common.errors import DataError, did_you_mean, some_of
from accel.data.sources.cells import parse_nested


class _Mark(Enum):
    GIVEN_TWICE = auto()


GIVEN_TWICE = _Mark.GIVEN_TWICE
"""Stands for the value of a key that an object has more than once."""


class MissingField(DataError):
    """A record or a header lacks a field that the reader needs."""


@dataclass(frozen=True)
class Column:
    """Where a field is in a row."""

    index: int
    name: str
    inner: str
    """The rest of a dotted name, to be looked up in the value at `index`."""

    def value(self, row: Sequence[Any], place: str) -> Any:
        value = row[self.index]
        if value is GIVEN_TWICE:
            raise DataError(f"{place}: has more than one field named '{self.name}'.")
        if not self.inner:
            return value
        nested = parse_nested(value) if isinstance(value, str) else value
        if not isinstance(nested, dict | list):
            raise DataError(f"{place}: '{self.name}' is {str(value)[:40]!r}, which has no field '{self.inner}'.")
        return value_of(nested, self.inner, f"{place}: '{self.name}'")


def value_of(record: dict[str, Any] | list[Any], field: str, place: str) -> Any:
    """A list's fields are its indices, from 0."""
    if isinstance(record, list):
        record = {str(index): item for index, item in enumerate(record)}
    if record.get(field, GIVEN_TWICE) is not GIVEN_TWICE:
        return record[field]
    return find_column(list(map(str, record)), field, place).value(list(record.values()), place)


def find_column(names: Sequence[str], field: str, place: str) -> Column:
    found = matching_columns(names, field)
    if len(found) > 1:
        raise DataError(f"{place}: has more than one field named '{field}'.")
    if not found:
        others = some_of(repr(name[:30]) for name in names) or "none"
        raise MissingField(
            f"{place}: has no field '{field}', only {others}.{did_you_mean(field, names)} "
            "The reader's *_field options say which to use."
        )
    return found[0]


def matching_columns(names: Sequence[str], field: str) -> list[Column]:
    """A name that itself has the dots wins over a nested one, and an exact name over one in another case."""
    parts = field.split(".")
    for length in range(len(parts), 0, -1):
        outer = ".".join(parts[:length])
        exact = [index for index, name in enumerate(names) if name == outer]
        found = exact or [index for index, name in enumerate(names) if _fold(name) == _fold(outer)]
        if found:
            return [Column(index, names[index].strip(), ".".join(parts[length:])) for index in found]
    return []


def _fold(name: str) -> str:
    """The same for names that differ in case, spacing or the form of their accents."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
