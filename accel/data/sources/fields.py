"""Finding a field by its name, which may be dotted, among columns or keys; and parsing the nested values in cells."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from accel.common.errors import DataError, did_you_mean, some_of

PYTHON_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# The groups are not possessive: before Python 3.11.5, such a group keeps the start of a match that failed, as in `1e`.
_NUMBER = r"-?[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?"
# NumPy puts no commas between an array's items, and from version 2 it writes a scalar as `np.str_('a')`.
_ITEM = re.compile(rf"(?:np\.\w+\()?({PYTHON_STRING}|{_NUMBER})\)?(?:\s*+,\s*+|\s++|\Z)", re.DOTALL)
# Python's parser needs hundreds of bytes for each character.
_MAX_LITERAL_CHARACTERS = 1 << 22


# Lists and objects that were written into one cell of a table, by JSON, Python, pandas or NumPy.


def parse_list(cell: str) -> list[Any] | None:
    """Parse the strings and numbers of a cell such as `['a', 'b']`, `["a", "b"]` or `[1 2]`. None for any other."""
    if cell[:1] + cell[-1:] not in ("[]", "()"):
        return None
    parsed = _from_json(cell)
    if isinstance(parsed, list):
        return parsed

    # Item by item, since Python would join NumPy's `['a' 'b']` into one string.
    inside = cell[1:-1].strip()
    items = []
    position = 0
    while position < len(inside):
        match = _ITEM.match(inside, position)
        item = _from_python(match[1]) if match else None
        if match is None or item is None:
            return None
        items.append(item)
        position = match.end()
    return items


def parse_nested(cell: str) -> dict[str, Any] | list[Any] | None:
    """Parse the object or list in a cell. None if it holds neither."""
    parsed = parse_list(cell) or _from_json(cell) or _from_python(cell)
    return parsed if isinstance(parsed, dict | list) else None


def _from_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _from_python(text: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARACTERS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


# Looking up fields.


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
    """Return the value of a field, whose name may be dotted. A list's fields are its indices, from 0."""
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
            "The reader's `fields` say which to use."
        )
    return found[0]


def matching_columns(names: Sequence[str], field: str) -> list[Column]:
    """Find a field's columns. A name with the dots in it wins over a nested one, and an exact name over other cases."""
    parts = field.split(".")
    for length in range(len(parts), 0, -1):
        outer = ".".join(parts[:length])
        exact = [index for index, name in enumerate(names) if name == outer]
        found = exact or [index for index, name in enumerate(names) if fold_name(name) == fold_name(outer)]
        if found:
            return [Column(index, names[index].strip(), ".".join(parts[length:])) for index in found]
    return []


def is_missing(value: Any) -> bool:
    """Whether the value is None or NaN. pandas writes NaN where others write null."""
    return value is None or value != value


def is_blank(value: Any) -> bool:
    """Whether the value is missing or only white space. An empty cell is how a table leaves a field out."""
    return is_missing(value) or (isinstance(value, str) and not value.strip())


@lru_cache(maxsize=4096)
def fold_name(name: str) -> str:
    """Normalise a name, so that case, spacing and the Unicode form of accents make no difference."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
