"""The nested values of a chat record, which a table or a careless export holds as text."""

import re
from typing import Any

from accel.common.errors import DataError
from accel.data.sources.cells import parse_nested
from accel.data.sources.fields import GIVEN_TWICE, matching_columns
from accel.data.sources.records import field_text

MAX_DEPTH = 64

# `datasets` and pandas write a list as NumPy prints it: no commas between objects, and `array(...)` around inner lists.
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_STRING_OR_NUMPY = re.compile(rf"{_STRING}|(?P<gap>\}}\s++(?=\{{))|(?P<array>\barray(?=\()|,\s*+dtype=\w+)", re.DOTALL)


def is_missing(value: Any) -> bool:
    """pandas writes NaN where others write null."""
    return value is None or value != value


def is_blank(value: Any) -> bool:
    """An empty cell is how a table leaves a field out."""
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def find(fields: dict[str, Any], *names: str) -> tuple[str, Any]:
    """The first of `names` that has a value, in any case or spacing, and that value. Else the first name, and None."""
    keys = list(fields)
    for name in names:
        columns = matching_columns(keys, name)
        values = [fields[keys[column.index]] for column in columns]
        if values and not is_blank(values[0]):
            return name, values[0]
    return names[0], None


def checked(value: Any, place: str, depth: int = 0) -> Any:
    """A copy in which each text is fit for a tokenizer, and no key was given twice."""
    if depth > MAX_DEPTH:
        raise DataError(f"{place}: is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, str):
        return field_text(value, "", place)
    if isinstance(value, list | tuple):
        return [checked(item, place, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        if item is GIVEN_TWICE:
            raise DataError(f"{place}: has more than one field named {key!r}.")
    return {field_text(key, "", place): checked(item, place, depth + 1) for key, item in value.items()}


def nested(value: Any, what: str, place: str) -> Any:
    """The list or object that a value is, or that its text spells in JSON or Python."""
    if isinstance(value, list | dict):
        return value
    parsed = parse_text(value) if isinstance(value, str) else None
    if parsed is None:
        raise DataError(f"{place}: {what} must be a list or an object, in JSON, and is {str(value)[:40]!r}.")
    return checked(parsed, place)


def parse_text(text: str) -> Any:
    """None if it is no list or object."""
    text = text.strip()
    parsed = parse_nested(text)
    return parse_nested(_STRING_OR_NUMPY.sub(_as_python, text)) if parsed is None else parsed


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:
        return "}, "
    return "" if match["array"] else match[0]
