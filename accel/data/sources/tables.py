"""CSV and TSV files, as people and spreadsheets save them.

The header is the first line that names all the wanted fields, and the separator is the one with which it does. Every
other line that has content is a row, an error, or counted in a warning.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accel.common.errors import DataError
from accel.common.notices import counted
from accel.common.text_files import MAX_LINE_CHARACTERS, format_suffix, read_lines
from accel.data.sources.fields import Column, find_column, matching_columns
from accel.data.sources.oddities import Oddities

LINES_TO_FIND_HEADER = 50
_SEPARATORS = ",\t;|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's first line
_LIKE_A_NAME = re.compile(r"\s*(?:[\w.-]+(?:[ :]+[\w.-]+)?)?\s*")
_RULE = re.compile(r"[-=_]{3,}|```\w*|")


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        """Without the unnamed columns that spreadsheets leave at the end."""
        return max((index + 1 for index, name in enumerate(self.names) if name.strip()), default=0)


def read_table(
    path: str, fields: Sequence[str] | None, encoding: str | None, head: list[str], optional: Sequence[str] = ()
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each row's line, and its values of `fields`, or else one dict of all. `head` is the first lines of the file."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header = _find_header(path, fields, head)
    is_whole = fields is None
    if fields is None:
        fields = [name for name in header.names if name.strip()]
    columns = [find_column(header.names, field, f"{path}: the header (line {header.line})") for field in fields]
    further = [next(iter(matching_columns(header.names, field)), None) for field in optional]
    _warn_of_lines_above(path, header, head)

    names = [name.strip() for name in header.names]
    width = header.width
    needed = max((column.index for column in columns), default=0) + 1
    with Oddities(path) as oddities:
        for number, row in _rows(path, encoding, header, head):
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            text = header.separator.join(cells)
            if what := _why_no_row(cells, names, width):
                oddities.add(what, number, text)
                continue

            place = f"{path}: line {number}"
            overflows = any(cells[width:])
            if len(cells) < needed or any(cells[len(names) :]) or (overflows and width == len(fields)):
                raise DataError(
                    f"{place}: has {counted(len(cells), 'field')}, and the header has {width}. "
                    f"A value that holds {header.separator!r} or a line break must be in double quotes."
                )
            # Some tools leave out the empty cells at a row's end, and people write notes beside a table.
            if overflows or len(cells) < width:
                oddities.add("check {} with more or fewer fields than the header, for shifted values", number, text)
            if is_whole:
                yield number, ({column.name: cells[column.index] for column in columns},)
            else:
                values = [column.value(cells, place) for column in columns]
                yield number, (*values, *(_optional_value(column, cells, place) for column in further))


def _optional_value(column: Column | None, cells: list[str], place: str) -> Any:
    is_given = column is not None and any(cells[column.index : column.index + 1])
    return column.value(cells, place) if column and is_given else None


def _why_no_row(cells: list[str], names: list[str], width: int) -> str | None:
    if cells == names:
        return "left out {} with the header again"
    if width == 1:  # any text is a whole row
        return None
    if len(cells) == 1 and cells[0].startswith("#"):
        return "left out {} with a '#' first and no other field"
    if all(map(_RULE.fullmatch, cells)):
        return "left out {} with only a rule or a fence"
    return None


def _find_header(path: str, fields: Sequence[str] | None, head: list[str]) -> _Header:
    """If no line names all the fields, the likeliest one, for the message. Without fields, the likeliest one too."""
    declared = _DECLARED_SEPARATOR.fullmatch(head[0])
    separators = declared[1] if declared else _SEPARATORS
    if not declared and format_suffix(path) == ".tsv":  # a header of one name shows no separator
        separators = "\t" + separators

    candidates = []
    for number, line in enumerate(head, 1):
        for separator in separators:
            try:
                names = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:
                continue
            header = _Header(number, separator, names)
            if fields is None:
                found = int(any(names) and all(map(_LIKE_A_NAME.fullmatch, names)))
            else:
                found = sum(bool(matching_columns(names, field)) for field in fields)
                if found == len(fields):
                    return header
            has_columns = sum(map(bool, names)) > 1
            candidates.append(((found, has_columns, -number, len(names)), header))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _warn_of_lines_above(path: str, header: _Header, head: list[str]) -> None:
    """They are titles, or else rows that came above the header when the file was sorted."""
    with Oddities(path) as oddities:
        for number, line in enumerate(head[: header.line - 1], 1):
            if line.replace(header.separator, "").strip() and not _DECLARED_SEPARATOR.fullmatch(line):
                oddities.add("left out {} above the header; any rows among them must move below it", number, line)


def _rows(path: str, encoding: str | None, header: _Header, head: list[str]) -> Iterator[tuple[int, list[str]]]:
    # A header with a space after each separator says that the rows' spaces are no part of the values either.
    is_spaced = all(name.startswith(" ") for name in head[header.line - 1].split(header.separator)[1:])
    dialect: dict[str, Any] = {"delimiter": header.separator, "skipinitialspace": is_spaced, "strict": True}
    if header.separator == "\t" and not _is_quoted(path, encoding, header, dialect):
        dialect["quoting"] = csv.QUOTE_NONE

    lines = itertools.islice(read_lines(path, encoding), header.line, None)
    # Spaces after a closing quote are an error to `csv`, and mean nothing.
    rows = csv.reader((re.sub(r'" +$', '"', line) for line in lines), **dialect)
    number = header.line + 1
    try:
        for row in rows:
            yield number, row
            number = header.line + rows.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}: line {number}: a quoted value is not closed properly ({error}). Inside one, write a quote twice."
        ) from None


def _is_quoted(path: str, encoding: str | None, header: _Header, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote TSV as they do CSV. Most other tools never do, and a quote in theirs is just text."""
    rows = csv.reader(itertools.islice(read_lines(path, encoding), header.line - 1, None), **dialect)
    try:
        swallows_a_row = any("\n" in cell and "\t" in cell for row in rows for cell in row)
    except csv.Error:
        return False
    return not swallows_a_row
