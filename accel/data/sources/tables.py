"""CSV and TSV files, as people and spreadsheets save them.

The header is the first line that names all the wanted fields, and the separator is the one with which it does. Every
other line that has content is a row, an error, or counted in a warning. A row is read by the header and its own text,
whatever the other rows hold.
"""

import csv
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accel.common.data_warnings import LineWarnings, counted
from accel.common.errors import DataError
from accel.common.storage.text_files import MAX_LINE_CHARACTERS, format_suffix, read_lines
from accel.data.sources.fields import Column, find_column, fold_name, matching_columns

LINES_TO_FIND_HEADER = 50
_MOST_LINES_OF_TSV_ROW = 100_000
_SEPARATORS = ",\t;|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's first line
_LIKE_A_NAME = re.compile(r"\s*(?:[\w.-]+(?:[ :]+[\w.-]+)?)?\s*")
_RULE = re.compile(r"[-=_]{3,}|```\w*|")

RawRow = tuple[int, list[str], str]
"""A row's first line, its cells, and its text in the file."""


class Cells(dict[str, Any]):
    """A whole row of a table, in which a list or an object can only be written as text."""


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    last_line: int
    """A quoted name may have line breaks."""

    @property
    def width(self) -> int:
        """The number of columns, without the unnamed ones that spreadsheets leave at the end."""
        return max((index + 1 for index, name in enumerate(self.names) if name.strip()), default=0)


def read_table(
    path: str,
    fields: Sequence[str] | None,
    encoding: str | None,
    head: list[str],
    optional: Sequence[str],
    likely: Collection[str],
    every_row: bool,
) -> Iterator[tuple[int, tuple[Any, ...], dict[str, str]]]:
    """Yield each row's line, its values of `fields` (or else one dict of all), and its other cells by their names.

    `head` is the first lines of the file. Without `fields`, the `likely` names tell the header. With `every_row`, a row
    is refused where it would be left out, since the results for the later ones would move up.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header = _find_header(path, fields, likely, head)
    is_whole = fields is None
    if fields is None:
        fields = [name for name in header.names if name.strip()]
    columns = [find_column(header.names, field, f"{path}: the header (line {header.line})") for field in fields]
    further = [next(iter(matching_columns(header.names, field)), None) for field in optional]
    _warn_of_lines_above(path, header, head)

    names = [name.strip() for name in header.names]
    width = header.width
    needed = max((column.index for column in columns), default=0) + 1
    used = {column.index for column in [*columns, *further] if column}
    unused = {index: name for index, name in enumerate(names) if name and index not in used}
    is_padded = any(name != name.strip() for name in head[header.line - 1].rstrip("\n").split(header.separator))
    left_out = None
    with LineWarnings(path) as warnings:
        for number, row, raw in _rows(path, encoding, header, head):
            cells = [cell.strip() for cell in row]
            if not any(cells) and not (width == 1 and '""' in raw):  # that is how pandas writes an empty text
                if width == 1 or len(cells) > 1:
                    left_out = left_out or f"line {number}: is an empty row"
                continue
            text = header.separator.join(cells)
            if what := _why_no_row(cells, names, width):
                warnings.add(what, number, text)
                left_out = left_out or f"line {number}: {text[:40]!r} is not a whole row"
                continue
            if every_row and left_out:
                raise DataError(
                    f"{path}: {left_out}, so the later results would not be level with their rows. "
                    "Fill it in, or remove it."
                )

            place = f"{path}: line {number}"
            overflows = any(cells[width:])
            if len(cells) < needed or any(cells[len(names) :]) or (overflows and width == len(fields)):
                raise DataError(
                    f"{place}: has {counted(len(cells), 'field')}, and the header has {width}. "
                    f"A value that holds {header.separator!r} or a line break must be in double quotes."
                )
            # Some tools leave out the empty cells at a row's end, and people write notes beside a table.
            if overflows or len(cells) < width:
                warnings.add("check {} with more or fewer fields than the header, for shifted values", number, text)
            if cells != row:
                cells = [_without_padding(cell, raw, is_padded) for cell in row]
            if is_whole:
                yield number, (Cells({column.name: cells[column.index] for column in columns}),), {}
            else:
                values = [column.value(cells, place) for column in columns]
                values += [_optional_value(column, cells, place) for column in further]
                yield number, tuple(values), {name: cells[index] for index, name in unused.items() if index < len(row)}


def _without_padding(cell: str, raw: str, is_padded: bool) -> str:
    """Strip a cell, but keep spaces within quotes, and indentation unless the header shows aligned columns."""
    if '"' + cell.replace('"', '""') + '"' in raw:
        return cell
    return cell.rstrip() if cell.startswith(("  ", "\t")) and not is_padded else cell.strip()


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


def _find_header(path: str, fields: Sequence[str] | None, likely: Collection[str], head: list[str]) -> _Header:
    """Return the first line that names all the `fields`, or else the likeliest header, for the error message.

    Without `fields`, return the likeliest header too.
    """
    declared = _DECLARED_SEPARATOR.fullmatch(head[0])
    separators = declared[1] if declared else _SEPARATORS
    if not declared and format_suffix(path) == ".tsv":  # a header of one name shows no separator
        separators = "\t" + separators

    candidates = []
    for number in range(1, len(head) + 1):
        for separator in separators:
            if (header := _header_at(number, separator, head)) is None:
                continue
            names = header.names
            if fields is None:
                is_json = any("{" in name for name in names)  # a row of messages, whose texts may have any words
                found = 0 if is_json else min(len(set(map(fold_name, names)).intersection(likely)), 2)
            else:
                found = sum(bool(matching_columns(names, field)) for field in fields)
                if found == len(fields):
                    return header
            has_columns = sum(map(bool, names)) > 1
            is_plain = fields is None and not found and any(names) and all(map(_LIKE_A_NAME.fullmatch, names))
            candidates.append(((found, is_plain, has_columns, -number, len(names)), header))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _header_at(number: int, separator: str, head: list[str]) -> _Header | None:
    # Read strictly, a name may go on in the next lines. A title with a stray quote must not.
    for lines, is_strict in ((head[number - 1 :], True), ([head[number - 1].rstrip("\n")], False)):
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_strict)
        try:
            names = next(reader, [])
        except csv.Error:
            continue
        return _Header(number, separator, names, number + reader.line_num - 1)
    return None


def _warn_of_lines_above(path: str, header: _Header, head: list[str]) -> None:
    """Warn of lines above the header: they are titles, or rows that moved there when the file was sorted."""
    with LineWarnings(path) as warnings:
        for number, line in enumerate(head[: header.line - 1], 1):
            if line.replace(header.separator, "").strip() and not _DECLARED_SEPARATOR.fullmatch(line):
                warnings.add("left out {} above the header; any rows among them must move below it", number, line)


def _rows(path: str, encoding: str | None, header: _Header, head: list[str]) -> Iterator[RawRow]:
    # A header with a space after each separator says that the rows' spaces are no part of the values either.
    is_spaced = all(name.startswith(" ") for name in head[header.line - 1].split(header.separator)[1:])
    is_spaced = is_spaced and len(header.names) > 1
    dialect: dict[str, Any] = {"delimiter": header.separator, "skipinitialspace": is_spaced, "strict": True}
    lines = itertools.islice(read_lines(path, encoding), header.last_line, None)
    read_rows = _tsv_rows if header.separator == "\t" else _csv_rows
    return read_rows(path, lines, header, dialect)


def _csv_rows(path: str, lines: Iterator[str], header: _Header, dialect: dict[str, Any]) -> Iterator[RawRow]:
    taken: list[str] = []
    number = header.last_line + 1
    try:
        for row in csv.reader(_noting(lines, taken), **dialect):
            yield number, row, "".join(taken)
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise DataError(
            f"{path}: line {number}: a quoted value is not closed properly ({error}). Inside one, write a quote twice."
        ) from None


def _tsv_rows(path: str, lines: Iterator[str], header: _Header, dialect: dict[str, Any]) -> Iterator[RawRow]:
    """Read TSV, which spreadsheets and pandas quote like CSV. Most other tools never do, and their quotes are text."""
    put_back: deque[str] = deque()

    def next_line() -> str:
        return put_back.popleft() if put_back else next(lines, "")

    number = header.last_line + 1
    while line := next_line():
        taken: list[str] = []
        quoted = None
        if '"' in line:
            ahead = itertools.chain([line], itertools.islice(iter(next_line, ""), _MOST_LINES_OF_TSV_ROW))
            with suppress(csv.Error):
                quoted = next(csv.reader(_noting(ahead, taken), **dialect))
        if quoted is not None and _is_one_row(quoted, taken, header, f"{path}: line {number}"):
            yield number, quoted, "".join(taken)
            number += len(taken)
        else:
            put_back.extendleft(reversed(taken[1:]))
            yield number, line.removesuffix("\n").split("\t"), ""
            number += 1


def _is_one_row(cells: list[str], lines: list[str], header: _Header, place: str) -> bool:
    """Whether `lines` are the quoted row `cells`, rather than rows with stray quotes."""

    def is_whole(row: list[str]) -> bool:
        return header.width <= len(row) <= len(header.names)

    bare = [line.removesuffix("\n").split("\t") for line in lines]
    if not all(is_whole(row) and row[0].strip() for row in bare):
        return True
    if not is_whole(cells):
        return False
    if len(lines) == 1 or '""' in "".join(lines):
        return True
    if "\n" not in cells[header.width - 1]:  # the value would hold the rest of its own row, tab for tab
        return False
    raise DataError(
        f"{place}: a quote opens here and closes {counted(len(lines) - 1, 'line')} below, so these lines may be one "
        "row or several. If they are several, put that value in quotes and write its own quote twice. "
        "If they are one, save the file as CSV or JSON Lines."
    )


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    """Pass the lines on to `csv`, and add each to `taken`, which the caller empties after a row."""
    quotes = 0
    for line in lines:
        quotes = (quotes if taken else 0) + line.count('"')
        taken.append(line)
        # Spaces after a closing quote are an error to `csv`, and mean nothing.
        yield re.sub(r'" +$', '"', line) if quotes % 2 == 0 and line.endswith(" \n") else line
