"""Sentences with a tag for each word, from files of records or in CoNLL's layouts."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from accel.common.errors import DataError
from accel.data.readers.labelled_text import as_text
from accel.data.sources.cells import parse_list
from accel.data.sources.conll import looks_like_conll, read_conll, read_conll_words
from accel.data.sources.records import Record, read_records

TaggedFormat = Literal["auto", "conll", "conllu"]

_START_OF_QUOTED_LIST = re.compile(r"""\[['"]\S""")
_LIST_WITH_QUOTES = re.compile(r"""[\[(](np\.\w+\()?['"].*[\])]""", re.DOTALL)


@dataclass(frozen=True)
class Sentence:
    place: str
    words: list[str]
    tags: list[Any]


def read_tagged(
    path: str,
    words_field: str | int = "words",
    tags_field: str | int = "tags",
    format: TaggedFormat = "auto",
    encoding: str | None = None,
) -> Iterator[Sentence]:
    fields = [str(words_field), str(tags_field)]
    return (as_sentence(record, fields) for record in tagged_records(path, fields, format, encoding))


def tagged_records(path: str, fields: Sequence[str], format: TaggedFormat, encoding: str | None) -> Iterator[Record]:
    if format != "auto" or looks_like_conll(path, encoding):
        return read_conll(path, encoding, fields, is_conllu=format == "conllu")
    return read_records(path, fields, encoding)


def as_sentence(record: Record, fields: Sequence[str]) -> Sentence:
    words, tags = _as_lists(record, fields)
    if len(words) != len(tags) or not words:
        raise DataError(f"{record.place}: has {len(words)} words and {len(tags)} tags.")
    return Sentence(record.place, [_as_word(word, record.place) for word in words], tags)


def untagged_records(path: str, fields: Sequence[str], format: TaggedFormat, encoding: str | None) -> Iterator[Record]:
    """Each one's value is a list of words."""
    if format != "auto" or looks_like_conll(path, encoding):
        records = read_conll_words(path, encoding, fields, is_conllu=format == "conllu")
    else:
        records = read_records(path, fields[:1], encoding)
    for record in records:
        (words,) = record.values
        if not isinstance(words, list):
            words = _items(as_text(words, fields[0], record.place), fields[0], record.place)
        if not words:
            raise DataError(f"{record.place}: has no words.")
        yield Record(record.place, ([_as_word(word, record.place) for word in words],), record.line)


def split_sentence(token_counts: Sequence[int], tags: Sequence[Any], room: int) -> list[slice]:
    """Runs of words of at most `room` tokens each, which together hold every word once.

    A run ends outside an entity if it can, or the entity would count as two. A word longer than `room` stands alone.
    """
    runs = []
    start = 0
    while start < len(token_counts):
        stop = start + 1
        tokens = token_counts[start]
        while stop < len(token_counts) and tokens + token_counts[stop] <= room:
            tokens += token_counts[stop]
            stop += 1
        if stop < len(token_counts):
            gaps = (place for place in range(stop, start, -1) if not _continues(tags[place - 1], tags[place]))
            stop = next(gaps, stop)
        runs.append(slice(start, stop))
        start = stop
    return runs


def _continues(before: Any, tag: Any) -> bool:
    """Whether two neighbouring tags are of one entity."""
    opened = re.fullmatch(r"[BI][-_](.+)", str(before).upper())
    inside = re.fullmatch(r"[IEL][-_](.+)", str(tag).upper())
    return bool(opened and inside and opened[1] == inside[1])


def _as_lists(record: Record, fields: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Each of the two values is a list, the text of a list, or items with spaces between them."""
    words, tags = (
        value if isinstance(value, list) else as_text(value, field, record.place)
        for value, field in zip(record.values, fields, strict=True)
    )
    if isinstance(tags, str):
        is_bracketed = tags.startswith("[") and tags.endswith("]") and "," in tags
        tag_list = _items(tags, fields[1], record.place, must_be_list=is_bracketed)
    else:
        tag_list = tags
    if isinstance(words, list):
        return words, tag_list

    # A sentence may itself be in brackets, as '[ 1 ]' and '(3)' are. Its tags tell.
    spaced = words.split()
    has_spaced_tags = isinstance(tags, str) and tag_list == tags.split()
    if has_spaced_tags and len(spaced) == len(tag_list) and not _LIST_WITH_QUOTES.fullmatch(words):
        return spaced, tag_list
    return _items(words, fields[0], record.place), tag_list


def _items(cell: str, field: str, place: str, must_be_list: bool = False) -> list[Any]:
    items = parse_list(cell)
    if items is None and (must_be_list or _START_OF_QUOTED_LIST.match(cell)):
        raise DataError(
            f"{place}: '{field}' starts like a list, but is not a whole one: {cell[:40]!r}. "
            "Write it as JSON, with each item in quotes, or separate the items by spaces alone."
        )
    return cell.split() if items is None else items


def _as_word(word: Any, place: str) -> str:
    is_missing = word is None or word != word  # pandas reads the word 'null' as NaN
    if is_missing or isinstance(word, list | dict):
        raise DataError(f"{place}: a word must be text, not {str(word)[:40]}.")
    return unicodedata.normalize("NFC", str(word)).encode(errors="replace").decode()
