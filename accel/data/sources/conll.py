"""Tagged sentences in CoNLL's layouts: a word on each line, and blank lines between sentences.

A column is chosen by its number, from 1, or by its name in CoNLL-U. Where the reader chooses none, the word is first
and its tag last; a file whose first sentences don't look so is refused.
"""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from accel.common.data_warnings import counted, warn_about_file
from accel.common.errors import DataError, some_of
from accel.common.storage.text_files import read_lines
from accel.data.sources.columnar import is_columnar
from accel.data.sources.records import Record

logger = logging.getLogger(__name__)

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_SUFFIX = re.compile(r"\.(conll\d*|conllup?|conllx|bio|iob2?)")
_DOCUMENT_MARK = "-DOCSTART-"
_COMMENT = re.compile(r"# ?\w[\w. ]* = |# (newdoc|newpar)\s*$")
_DECLARED_COLUMNS = re.compile(r"# ?global\.columns ?=(.+)")  # the first line of CoNLL-U Plus
_INDEX = re.compile(r"[0-9]+([-.][0-9]+)?")
_NO_WORD_INDEX = re.compile(r"[0-9]+[-.][0-9]+")  # a contraction above its words, or a word that is only implied
_ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")
_PART_OF_SPEECH = re.compile(
    r"NOUN|VERB|ADJ|ADV|ADP|AUX|DET|PRON|PROPN|PUNCT|NUM|PART|[CS]?CONJ|INTJ"
    r"|NNP?S?|VB[DGNPZ]?|JJ[RS]?|RB[RS]?|PRP\$?|W?DT|IN|CC|CD|MD|TO|POS"
)
_LINES_TO_JUDGE = 200
_SENTENCES_TO_JUDGE = 100


@dataclass(frozen=True)
class _Line:
    number: int
    cells: list[str]


def looks_like_conll(path: str, encoding: str | None) -> bool:
    suffixes = Path(path.lower()).suffixes
    return any(map(_SUFFIX.fullmatch, suffixes)) or (not is_columnar(path) and has_tagged_words(path, encoding))


def has_tagged_words(path: str, encoding: str | None) -> bool:
    """Whether the file's first lines are in CoNLL's layout, whatever its name."""
    head = [line.strip() for line in itertools.islice(read_lines(path, encoding), _LINES_TO_JUDGE)]
    if next(filter(None, head), "").startswith(_DOCUMENT_MARK) or _column_names(path, encoding):
        return True
    rows = [line.split("\t" if "\t" in line else None) for line in head if line and not _COMMENT.match(line)]
    if len(rows) < 2 or len(set(map(len, rows))) > 1 or any(" " in cell for row in rows for cell in row[1:]):
        return False
    _, *columns = zip(*rows, strict=True)
    return any(_are_entity_tags(column) or _are_parts_of_speech(column) for column in columns)


def read_conll(
    path: str, encoding: str | None, fields: Sequence[str | int] = ("words", "tags"), is_conllu: bool = False
) -> Iterator[Record]:
    """Yield each sentence's words and tags, which are in the columns that the two `fields` name."""
    names = _column_names(path, encoding) or (CONLLU_COLUMNS if is_conllu else ())
    sentences = _sentences(path, encoding, names)
    sample = list(itertools.islice(sentences, _SENTENCES_TO_JUDGE))
    if not sample:
        warn_about_file(logger, path, "is empty.")
        return
    if names:
        words, tags = _named_columns(path, fields, names)
    else:
        words, tags = _numbered_columns(path, fields, sample)
    if words == tags:
        raise DataError(f"{path}: column {words + 1} can't be both words and tags. {_how_to_choose(sample[0][0])}")

    for lines in itertools.chain(sample, sentences):
        values = ([line.cells[words] for line in lines], [line.cells[tags] for line in lines])
        yield Record(f"{path}: line {lines[0].number}", values, lines[0].number)


def read_conll_words(
    path: str, encoding: str | None, fields: Sequence[str | int], is_conllu: bool = False
) -> Iterator[Record]:
    """Yield each sentence's words. The file may have tags, or be of one column."""
    lines = (line for line in read_lines(path, encoding) if not _COMMENT.match(line))
    head = [line for line in itertools.islice(lines, _LINES_TO_JUDGE) if not line.startswith(_DOCUMENT_MARK)]
    if any(len(line.split()) > 1 for line in head):
        for record in read_conll(path, encoding, fields, is_conllu):
            yield Record(record.place, record.values[:1], record.line)
        return
    for sentence in _sentences(path, encoding, ["form"]):
        first = sentence[0].number
        yield Record(f"{path}: line {first}", ([line.cells[0] for line in sentence],), first)


def _column_names(path: str, encoding: str | None) -> tuple[str, ...]:
    """Return the names of the columns, which are empty unless the file is CoNLL-U."""
    head = [line for line in itertools.islice(read_lines(path, encoding), _LINES_TO_JUDGE) if line.strip()]
    if head and (declared := _DECLARED_COLUMNS.match(head[0])):
        return tuple(declared[1].lower().split())
    first = next((line for line in head if not line.startswith("#")), "")
    cells = first.strip().split("\t")
    has_the_shape = len(cells) == len(CONLLU_COLUMNS) and _INDEX.fullmatch(cells[0])
    return CONLLU_COLUMNS if has_the_shape or ".conllu" in Path(path.lower()).suffixes else ()


def _sentences(path: str, encoding: str | None, names: Sequence[str]) -> Iterator[list[_Line]]:
    has_index = bool(names) and names[0] == "id"
    width = len(names)
    sentence: list[_Line] = []
    for number, line in enumerate(read_lines(path, encoding), 1):
        text = line.strip()
        # Without an index before it, '#' may be a word, as it is in a tweet.
        is_comment = text.startswith("#") if has_index else bool(_COMMENT.match(text))
        if not text or is_comment or text.startswith(_DOCUMENT_MARK):
            if sentence:
                yield sentence
            sentence = []
        else:
            # Where tabs separate the columns, a word may have spaces.
            cells = re.split(r" *\t[ \t]*" if "\t" in text else " +", text)
            width = width or max(2, len(cells))
            if len(cells) != width:
                layout = some_of(names, len(names)) if names else "a word and its tag, as many in each line"
                raise DataError(
                    f"{path}: line {number}: has {counted(len(cells), 'column')}, and should have {width}: {layout}."
                )
            if not (has_index and _NO_WORD_INDEX.fullmatch(cells[0])):
                sentence.append(_Line(number, cells))
    if sentence:
        yield sentence


def _named_columns(path: str, fields: Sequence[str | int], names: Sequence[str]) -> list[int]:
    words, tags = fields
    columns = []
    for option, field in {"words_field": "form" if words == "words" else words, "tags_field": tags}.items():
        column = _column_number(path, field, len(names))
        name = str(field).lower()
        if column is None and name not in names:
            raise DataError(
                f"{path}: is CoNLL-U, and has no column '{field}'. "
                f"Set the reader's `{option}` to one of {some_of(names, len(names))}."
            )
        columns.append(names.index(name) if column is None else column)
    return columns


def _numbered_columns(path: str, fields: Sequence[str | int], sample: list[list[_Line]]) -> list[int]:
    first = sample[0][0]
    columns = list(zip(*(line.cells for sentence in sample for line in sentence), strict=True))
    width = len(columns)
    words, tags = (_column_number(path, field, width) for field in fields)
    if words is not None and tags is not None:
        return [words, tags]

    def refusal(cause: str) -> DataError:
        return DataError(f"{path}: {cause}. {_how_to_choose(first)}")

    for field in fields:
        if field in CONLLU_COLUMNS and width > 2:
            raise refusal(f"is not CoNLL-U, so it has no column '{field}'")
    is_indexed = all(map(_INDEX.fullmatch, columns[0])) and (width > 2 or len(columns[0]) > len(sample))
    if words is None:
        words = 1 if is_indexed else 0
        if width == 2 and is_indexed:
            raise refusal("the first of its two columns holds only numbers, where the words should be")
        if _are_entity_tags(columns[words]):
            raise refusal(f"column {words + 1} holds tags, where the words should be")
        if width > 2 and _names_the_sentences(words, sample):
            raise refusal(f"column {words + 1} is the same throughout each sentence, where the words should be")
    if tags is None:
        tags = width - 1
        if is_indexed and width > 3:
            raise refusal(f"has {width - 2} columns after the index and the word, any of which may be the tags")

    if width > 2:
        is_doubtful = not _are_entity_tags(columns[tags]) and any(map(_are_entity_tags, columns))
        message = f"reading column {words + 1} as the words, and {tags + 1} as the tags. {_how_to_choose(first)}"
        warn_about_file(logger, path, message, logging.WARNING if is_doubtful else logging.INFO)
    return [words, tags]


def _column_number(path: str, field: str | int, width: int) -> int | None:
    """Return the 0-based index for a field that is a column number, or None for a field that is a name."""
    if not re.fullmatch(r"[0-9]{1,9}", str(field)):
        return None
    if not 1 <= int(field) <= width:
        raise DataError(f"{path}: has no column {field}; its columns are numbered from 1 to {width}.")
    return int(field) - 1


def _are_entity_tags(column: Sequence[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, column)) and set(column) != {"O"}


def _are_parts_of_speech(column: Sequence[str]) -> bool:
    """Whether the column mostly holds POS tags of Universal Dependencies or the Penn Treebank."""
    named = [cell for cell in column if any(map(str.isalpha, cell))]
    return len(set(named)) > 1 and sum(bool(_PART_OF_SPEECH.fullmatch(cell)) for cell in named) >= 0.8 * len(named)


def _names_the_sentences(column: int, sample: list[list[_Line]]) -> bool:
    """Whether the column is constant within each sentence, as the document's name is in OntoNotes."""
    is_constant = all(len({line.cells[column] for line in sentence}) == 1 for sentence in sample)
    return is_constant and max(map(len, sample)) > 2


def _how_to_choose(line: _Line) -> str:
    cells = some_of(f"{number}={cell[:20]!r}" for number, cell in enumerate(line.cells, 1))
    return f"The reader's `words_field` and `tags_field` choose columns by number; line {line.number} has {cells}."
