"""Named fields from JSON Lines, JSON, CSV and TSV files, as people and spreadsheets save them."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.common.errors import DataError, did_you_mean, some_of
from accel.common.text_files import MAX_LINE_CHARACTERS, read_lines

MAX_JSON_ARRAY_CHARACTERS = 1 << 30
_LINES_ABOVE_HEADER = 50
_SEPARATORS = ",\t;|"
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Record:
    place: str
    """The file and line, to start a message with."""
    values: tuple[Any, ...]


def read_records(path: str, fields: Sequence[str], encoding: str | None = None) -> Iterator[Record]:
    """The values of `fields` in each row. The content decides the format, since a download's name may not."""
    head = list(itertools.islice(read_lines(path, encoding), _LINES_ABOVE_HEADER))
    first = next((line.strip() for line in head if not _is_remark(line)), "")
    is_named_json = bool({".jsonl", ".ndjson", ".json"} & set(Path(path.lower()).suffixes))
    if not first and len(head) < _LINES_ABOVE_HEADER:
        raise DataError(f"{path}: is empty.")
    if is_named_json or re.match(r'\{\s*"|\[\s*(\{|$)', first):
        return _read_json(path, fields, encoding, is_array=first.startswith("["))
    return _read_table(path, fields, encoding, head)


def _is_remark(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//", "```"))


def _fold(name: str) -> str:
    """The same for names that differ in case, spacing or the form of their accents."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _find(names: Sequence[str], field: str) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == field]
    return exact or [index for index, name in enumerate(names) if _fold(name) == _fold(field)]


def _columns(names: Sequence[str], fields: Sequence[str], place: str) -> list[int]:
    columns = []
    for field in fields:
        found = _find(names, field)
        if len(found) > 1:
            raise DataError(f"{place}: has more than one field named '{field}'.")
        if not found:
            raise DataError(
                f"{place}: has no field '{field}', only {some_of(repr(name[:30]) for name in names) or 'none'}."
                f"{did_you_mean(field, names)} The reader's *_field options say which to use."
            )
        columns.append(found[0])
    return columns


def _read_json(path: str, fields: Sequence[str], encoding: str | None, is_array: bool) -> Iterator[Record]:
    for number, item in (_array_items if is_array else _json_lines)(path, encoding):
        place = f"{path}: line {number}"
        if not isinstance(item, dict):
            raise DataError(f"{place}: expected an object ({{...}}), got {json.dumps(item)[:40]}.")
        values = list(item.values())
        yield Record(place, tuple(values[column] for column in _columns(list(item), fields, place)))


def _json_lines(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not _is_remark(line):
            try:
                yield number, json.loads(line.strip().removesuffix(","), strict=False)
            except (ValueError, RecursionError) as error:
                raise _bad_json(path, number, error, " JSON Lines has one whole object on each line.") from None


def _array_items(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    lines, size = [], 0
    for line in read_lines(path, encoding):
        lines.append("\n" if _is_remark(line) else line)
        if (size := size + len(line)) > MAX_JSON_ARRAY_CHARACTERS:
            raise DataError(
                f"{path}: a JSON array is limited to {MAX_JSON_ARRAY_CHARACTERS:,} characters; use JSON Lines."
            )
    text, decoder = "".join(lines), json.JSONDecoder(strict=False)
    position, counted, number = text.index("[") + 1, 0, 1
    while not text.startswith("]", position := _BETWEEN_ITEMS.match(text, position).end()):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, position), position
        try:
            item, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, getattr(error, "lineno", number), error) from None
        yield number, item
    if text[position + 1 :].strip():
        raise DataError(f"{path}: line {text.count(chr(10), 0, position) + 1}: more follows the end of the array.")


def _bad_json(path: str, line: int, error: Exception, hint: str = "") -> DataError:
    cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else "too deep or too long"
    return DataError(f"{path}: line {line}: is not valid JSON: {cause}.{hint}")


def _read_table(path: str, fields: Sequence[str], encoding: str | None, head: list[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    above, separator, header = _find_header(path, fields, head)
    columns = _columns(header, fields, f"{path}: line {above + 1}")
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    # A header with a space after each separator says that the rows' spaces are no part of the values either.
    dialect: dict[str, Any] = {
        "delimiter": separator,
        "skipinitialspace": all(n[:1] == " " for n in head[above].split(separator)[1:]),
    }
    if separator == "\t" and not _is_quoted(path, encoding, above, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    for number, row in _rows(path, encoding, above + 1, dialect):
        place, cells = f"{path}: line {number}", [cell.strip() for cell in row]
        is_rule = all(re.fullmatch(r"[-=_]{3,}|```\w*|", cell) for cell in cells)  # a blank row too
        is_comment = len(cells) == 1 < width and cells[0].startswith("#")
        if is_rule or is_comment or cells == [name.strip() for name in header]:
            continue
        if len(row) <= max(columns) or any(cells[len(header) :]) or (any(cells[width:]) and width == len(fields)):
            raise DataError(
                f"{place}: has {len(row)} field{'s' * (len(row) > 1)}, and the header has {width}. "
                f"A value that holds {separator!r} or a line break must be in double quotes."
            )
        yield Record(place, tuple(cells[column] for column in columns))


def _find_header(path: str, fields: Sequence[str], head: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names all the fields, with its separator. Titles and notes may stand above it."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE)
    candidates = []
    for above, line in enumerate(head):
        for separator in declared[1] if declared else _SEPARATORS:
            with suppress(csv.Error):
                names = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
                found = sum(bool(_find(names, field)) for field in fields)
                if found == len(fields):
                    return above, separator, names
                candidates.append((found, sum(map(bool, names)) > 1, -above, len(names), separator, names))
    _, _, line_index, _, separator, names = max(candidates)
    _columns(names, fields, f"{path}: the header (line {1 - line_index})")
    raise AssertionError("a header that lacks a field has been refused")


def _is_quoted(path: str, encoding: str | None, above: int, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote TSV as they do CSV. Most other tools never do, and a quote in theirs is just text."""
    rows = csv.reader(itertools.islice(read_lines(path, encoding), above, None), strict=True, **dialect)
    try:
        return not any("\n" in cell and "\t" in cell for row in rows for cell in row)  # or a quote swallowed a row
    except csv.Error:
        return False


def _rows(path: str, encoding: str | None, skip: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    # Spaces after a closing quote are an error to `csv`, and mean nothing.
    lines = (re.sub(r'" +$', '"', line) for line in itertools.islice(read_lines(path, encoding), skip, None))
    rows, number = csv.reader(lines, strict=True, **dialect), skip + 1
    try:
        for row in rows:
            yield number, row
            number = skip + rows.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}: line {number}: a quoted value is not closed properly ({error}). Inside one, write a quote twice."
        ) from None
