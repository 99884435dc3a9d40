"""Named fields from JSON Lines, JSON, CSV, TSV, Parquet and Arrow files."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accel.common.errors import DataError
from accel.common.text_files import format_suffix, read_lines
from accel.data.sources.columnar import is_columnar, read_columnar
from accel.data.sources.fields import MissingField, value_of
from accel.data.sources.json_files import is_comment, read_json_array, read_json_lines
from accel.data.sources.tables import LINES_TO_FIND_HEADER, read_table

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_START_OF_JSON = re.compile(r'\{\s*"|\[\s*(\{|$)')


@dataclass(frozen=True)
class Record:
    place: str
    """The file and line, to start a message with."""
    values: tuple[Any, ...]
    line: int = 0


def read_records(
    path: str, fields: Sequence[str], encoding: str | None = None, optional: Sequence[str] = ()
) -> Iterator[Record]:
    """The values of `fields` in each row, then those of `optional`, or None. A name may be dotted: `translation.en`."""
    return _read(path, fields, encoding, optional)


def read_objects(path: str, encoding: str | None = None) -> Iterator[Record]:
    """Each row whole: a record's one value is a dict of all its fields."""
    return _read(path, None, encoding, ())


def field_text(value: Any, field: str, place: str) -> str:
    """A record's value as text, which is empty if the value is missing."""
    if isinstance(value, list | dict):
        inner = f" Name a part of it, such as '{field}.{next(iter(value)) if isinstance(value, dict) else 0}'."
        raise DataError(f"{place}: '{field}' must be text, not {str(value)[:40]}.{inner if value else ''}")
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):  # some tools write Parquet's strings without saying that they are
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise DataError(f"{place}: '{field}' must be text, but holds bytes that are not UTF-8.") from None
    # JSON can spell half a character, which no tokenizer takes.
    return str(value).replace("\r\n", "\n").encode(errors="replace").decode()


def _read(path: str, fields: Sequence[str] | None, encoding: str | None, optional: Sequence[str]) -> Iterator[Record]:
    if is_columnar(path):
        items = read_columnar(path, fields, optional)
        return (_record(f"{path}: row {row}", row, item, fields, optional) for row, item in items)
    head = list(itertools.islice(read_lines(path, encoding), LINES_TO_FIND_HEADER))
    first = next((line.strip() for line in head if line.strip() and not is_comment(line)), "")
    if not first and len(head) < LINES_TO_FIND_HEADER:
        raise DataError(f"{path}: is empty.")
    # The content counts too, since a download's name may say nothing.
    if format_suffix(path) in JSON_SUFFIXES or _START_OF_JSON.match(first):
        read_items = read_json_array if first.startswith("[") else read_json_lines
        items = read_items(path, encoding)
        return (_record(f"{path}: line {line}", line, item, fields, optional) for line, item in items)
    rows = read_table(path, fields, encoding, head, optional)
    return (Record(f"{path}: line {line}", values, line) for line, values in rows)


def _record(place: str, line: int, item: Any, fields: Sequence[str] | None, optional: Sequence[str]) -> Record:
    if not isinstance(item, dict):
        raise DataError(f"{place}: expected an object ({{...}}), got {repr(item)[:40]}.")
    values = [item] if fields is None else [value_of(item, field, place) for field in fields]
    for field in optional:
        try:
            values.append(value_of(item, field, place))
        except MissingField:
            values.append(None)
    return Record(place, tuple(values), line)
