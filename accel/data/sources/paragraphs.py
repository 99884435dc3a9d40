"""The paragraphs of a corpus: those of a plain text file, or one field of each record."""

import itertools
import logging
import re
from collections.abc import Iterator

from accel.common.remarks import remark
from accel.common.text_files import format_suffix, read_lines
from accel.data.sources.columnar import is_columnar
from accel.data.sources.oddities import Oddities
from accel.data.sources.records import JSON_SUFFIXES, TABLE_SUFFIXES, Record, field_text, read_records

logger = logging.getLogger(__name__)

Piece = tuple[str, bool]
"""Text of bounded size, and whether it ends a paragraph."""

_MAX_PIECE_CHARACTERS = 1 << 16
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:.*\}\s*')


def holds_records(path: str, encoding: str | None) -> bool:
    """By the file's suffix, or else by its first line. A `.txt` file is always prose."""
    suffix = format_suffix(path)
    if suffix in JSON_SUFFIXES + TABLE_SUFFIXES or is_columnar(path):
        return True
    first = next(filter(str.strip, read_lines(path, encoding)), "")
    is_json = bool(_JSON_OBJECT.fullmatch(first))
    if is_json and suffix == ".txt":
        message = "looks like JSON Lines, but is read as prose, braces and all. To read one field, set `text_field`."
        remark(logger, path, message)
    return is_json and suffix != ".txt"


def plain_pieces(path: str, encoding: str | None, by_line: bool) -> Iterator[Piece]:
    """Blank lines separate paragraphs, or with `by_line` each line is one."""
    pending = ""
    for line in itertools.chain(map(str.rstrip, read_lines(path, encoding)), [""]):
        if line:
            *full, pending = _split(f"{pending}\n{line}" if pending else line)
            yield from ((piece, False) for piece in full)
        if pending and (by_line or not line):
            yield pending, True
            pending = ""


def plain_paragraphs(path: str, encoding: str | None, by_line: bool) -> Iterator[tuple[str, str]]:
    """The same paragraphs whole, each after its place."""
    lines: list[str] = []
    place = path
    for number, line in enumerate(itertools.chain(map(str.rstrip, read_lines(path, encoding)), [""]), 1):
        if line:
            place = place if lines else f"{path}: line {number}"
            lines.append(line)
        if lines and (by_line or not line):
            yield place, "\n".join(lines)
            lines = []


def record_text(record: Record, field: str) -> str:
    return field_text(record.values[0], field, record.place).rstrip().lstrip("\n")


def record_pieces(path: str, field: str, encoding: str | None, by_line: bool) -> Iterator[Piece]:
    """Each record's text is one paragraph, blank lines and all, or with `by_line` each of its lines is."""
    with Oddities(path) as oddities:
        for record in read_records(path, [field], encoding):
            text = record_text(record, field)
            if not text:  # published corpora have many, and there is nothing in them to lose
                oddities.add("left out {} with an empty text", record.line)
            paragraphs = map(str.rstrip, text.split("\n")) if by_line else [text]
            for paragraph in filter(None, paragraphs):
                *full, last = _split(paragraph)
                yield from ((piece, False) for piece in full)
                yield last, True


def _split(text: str) -> list[str]:
    """Before a space where there is one, so that a tokenizer sees whole words."""
    pieces = []
    start = 0
    while len(text) - start > _MAX_PIECE_CHARACTERS:
        limit = start + _MAX_PIECE_CHARACTERS
        space = text.rfind(" ", start, limit)
        stop = space if space > start else limit
        pieces.append(text[start:stop])
        start = stop
    return [*pieces, text[start:]]
