"""Tagged sentences in CoNLL's layout: a word on each line with its tag last, and blank lines between sentences."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from accel.common.errors import DataError
from accel.common.text_files import read_lines
from accel.data.records import Record

_DOCUMENT_MARK = "-DOCSTART-"


def looks_like_conll(path: str, encoding: str | None) -> bool:
    first = next(filter(str.strip, read_lines(path, encoding)), "")
    is_named_so = any(re.fullmatch(r"\.(conll\d*|bio|iob2?)", suffix) for suffix in Path(path.lower()).suffixes)
    return is_named_so or first.startswith(_DOCUMENT_MARK)


def read_conll(path: str, encoding: str | None) -> Iterator[Record]:
    """Each sentence's words and tags."""
    lines = ((number, _cells(line)) for number, line in enumerate(read_lines(path, encoding), 1))
    width = 0
    for has_words, group in itertools.groupby(lines, key=lambda line: bool(line[1])):
        if has_words:
            numbers, rows = zip(*group, strict=True)
            width = width or max(2, len(rows[0]))
            for number, row in zip(numbers, rows, strict=True):
                if len(row) != width:
                    raise DataError(
                        f"{path}: line {number}: has {len(row)} column{'s' * (len(row) > 1)}, and should have {width}: "
                        "a word first and its tag last."
                    )
            yield Record(f"{path}: line {numbers[0]}", ([row[0] for row in rows], [row[-1] for row in rows]))


def _cells(line: str) -> list[str]:
    """None for a line that holds no word. Where tabs separate the columns, a word may have spaces."""
    if not line.strip() or line.startswith(_DOCUMENT_MARK) or re.match(r"# ?\w[\w ]* = ", line):
        return []
    return re.split(r" *\t[ \t]*" if "\t" in line.strip() else " +", line.strip())
