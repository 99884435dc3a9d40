"""Named fields from JSON Lines, JSON, CSV, TSV, Parquet and Arrow files."""

import dataclasses
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from accel.common.data_warnings import LineWarnings, warn_about_file
from accel.common.errors import DataError
from accel.common.storage.text_files import format_suffix, is_longer_than, read_lines
from accel.data.sources.columnar import is_columnar, read_columnar
from accel.data.sources.fields import GIVEN_TWICE, MissingField, is_blank, is_missing, matching_columns, value_of
from accel.data.sources.tables import LINES_TO_FIND_HEADER, read_table

logger = logging.getLogger(__name__)

MAX_JSON_ARRAY_CHARACTERS = 1 << 30
_LINES_JOINED_AT_ONCE = 10_000
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_COMMENT = r"^[ \t]*+(?P<comment>(?:#|//|```).*)"
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|' + _COMMENT, re.MULTILINE)
_ID = "id"
_LEFT_OUT_COMMENTS = "left out {} of comment"

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_START_OF_JSON = re.compile(r'\{\s*"|\[\s*(\{|\]?$)')


# The objects of a JSON Lines file or a JSON array, each with the number of its line.


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//", "```"))


def read_json_lines(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with LineWarnings(path) as warnings:
        for number, line in enumerate(read_lines(path, encoding), 1):
            if is_comment(line):
                warnings.add(_LEFT_OUT_COMMENTS, number, line)
            elif line.strip():
                try:
                    item = _DECODER.decode(line.strip().removesuffix(","))
                except (ValueError, RecursionError) as error:
                    hint = " JSON Lines has one whole object on each line."
                    raise _bad_json(path, number, error, hint) from None
                yield number, item


def read_json_array(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    text = _without_comments(_whole_text(path, encoding), path)
    position = _next_item(text, text.index("[") + 1)
    number = 1
    counted_to = 0
    while not text.startswith("]", position):
        number += text.count("\n", counted_to, position)
        counted_to = position
        try:
            item, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, getattr(error, "lineno", number), error) from None
        yield number, item
        position = _next_item(text, end)
    if text[position + 1 :].strip():
        number += text.count("\n", counted_to, position)
        raise DataError(f"{path}: line {number}: more follows the end of the array.")


def _next_item(text: str, position: int) -> int:
    gap = _BETWEEN_ITEMS.match(text, position)
    return gap.end() if gap else position


def _whole_text(path: str, encoding: str | None) -> str:
    if is_longer_than(path, MAX_JSON_ARRAY_CHARACTERS, encoding):
        raise DataError(f"{path}: a JSON array is limited to {MAX_JSON_ARRAY_CHARACTERS:,} characters; use JSON Lines.")
    # A list of all the short lines of an indented array would take several times the memory of their text.
    lines = read_lines(path, encoding)
    blocks = iter(lambda: "".join(itertools.islice(lines, _LINES_JOINED_AT_ONCE)), "")
    return "".join(blocks)


def _without_comments(text: str, path: str) -> str:
    """Remove the comment lines, with a warning. A line that looks like one stays if it is part of a string."""
    if not re.search(_COMMENT, text, re.MULTILINE):
        return text
    kept = []
    position = 0
    number = 1
    with LineWarnings(path) as warnings:
        for match in _STRING_OR_COMMENT.finditer(text):
            if match["comment"]:
                kept.append(text[position : match.start()])
                number += kept[-1].count("\n")
                position = match.end()
                warnings.add(_LEFT_OUT_COMMENTS, number, match["comment"])
    return "".join([*kept, text[position:]])


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object with repeated keys marked `GIVEN_TWICE`. `json` itself would keep the last value."""
    result = dict(pairs)
    if len(result) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        result |= {key: GIVEN_TWICE for key, count in counts.items() if count > 1}
    return result


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _bad_json(path: str, line: int, error: Exception, hint: str = "") -> DataError:
    cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else "too deep or too long"
    return DataError(f"{path}: line {line}: is not valid JSON: {cause}.{hint}")


# Records, from a file of any format.


@dataclass(frozen=True)
class Record:
    place: str
    """The file and line, to start a message with."""
    values: tuple[Any, ...]
    line: int = 0
    others: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """The fields that were not asked for. A column that was not loaded has None."""
    id: Any = dataclasses.field(default=None, compare=False, repr=False)
    """The value of its field `id`, if it was read with `every_row`."""


def read_records(
    path: str,
    fields: Sequence[str] | None,
    encoding: str | None = None,
    optional: Sequence[str] = (),
    *,
    also: Callable[[str], bool] | None = None,
    likely: Collection[str] = (),
    every_row: bool = False,
) -> Iterator[Record]:
    """Yield each row's values of `fields`, then those of `optional`, or None. A name may be dotted: `translation.en`.

    If `fields` is None, a record's one value is a dict of all its fields, and the `likely` names tell a table's header.
    With `also`, a record has its `others`, with the values of at least those that `also` picks by name.
    With `every_row`, a table's row is refused rather than left out, so that results stay level with the rows, and
    a record has its `id`.
    """

    def id_in(item: Mapping[str, Any]) -> Any:
        columns = matching_columns(list(map(str, item)), _ID) if every_row else []
        value = list(item.values())[columns[0].index] if len(columns) == 1 else None
        return None if value is GIVEN_TWICE or is_blank(value) else value

    def record(unit: str, number: int, item: Any) -> Record:
        place = f"{path}: {unit} {number}"
        if not isinstance(item, dict):
            raise DataError(f"{place}: expected an object ({{...}}), got {repr(item)[:40]}.")
        if fields is None:
            return Record(place, (item,), number, id=id_in(item))
        values = [value_of(item, field, place) for field in fields]
        for field in optional:
            try:
                values.append(value_of(item, field, place))
            except MissingField:
                values.append(None)
        others = _other_names(tuple(item), (*fields, *optional)) if also else ()
        return Record(place, tuple(values), number, {name: item[name] for name in others}, id_in(item))

    if is_columnar(path):
        loaded = [*optional, _ID] if every_row else optional
        return (record("row", number, item) for number, item in read_columnar(path, fields, loaded, also))
    head = list(itertools.islice(read_lines(path, encoding), LINES_TO_FIND_HEADER))
    first = next((line.strip() for line in head if line.strip() and not is_comment(line)), "")
    if not first and len(head) < LINES_TO_FIND_HEADER:  # Spark writes a part for each task, if only an empty one
        warn_about_file(logger, path, "is empty.")
        return iter(())
    # The content counts too, since a download's name may say nothing.
    if format_suffix(path) in JSON_SUFFIXES or _START_OF_JSON.match(first):
        read_items = read_json_array if first.startswith("[") else read_json_lines
        return (record("line", number, item) for number, item in read_items(path, encoding))
    rows = read_table(path, fields, encoding, head, optional, likely, every_row)
    return (
        Record(f"{path}: line {line}", values, line, others, id_in(values[0] if fields is None else others))
        for line, values, others in rows
    )


def field_text(value: Any, field: str, place: str) -> str:
    """Return a record's value as text, which is empty if the value is missing."""
    if isinstance(value, list | dict):
        inner = f" Name a part of it, such as '{field}.{next(iter(value)) if isinstance(value, dict) else 0}'."
        raise DataError(f"{place}: '{field}' must be text, not {str(value)[:40]}.{inner if value else ''}")
    if is_missing(value):
        return ""
    if isinstance(value, bytes):  # some tools write Parquet's strings without saying that they are
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise DataError(f"{place}: '{field}' must be text, but holds bytes that are not UTF-8.") from None
    # JSON can spell half a character, which no tokenizer takes.
    return str(value).replace("\r\n", "\n").encode(errors="replace").decode()


@lru_cache(maxsize=256)
def _other_names(names: tuple[str, ...], fields: tuple[str, ...]) -> list[str]:
    used = {column.index for field in fields for column in matching_columns(names, field)}
    return [name for index, name in enumerate(names) if index not in used]
