"""Text for language models."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from accel.common.data_warnings import LineWarnings
from accel.common.errors import ConfigurationError, DataError
from accel.common.storage.text_files import format_suffix, read_lines
from accel.data.cache.rows import Block, Piece, Preprocessor, Start
from accel.data.cached_reader import CachedReader
from accel.data.collation import Instance
from accel.data.reader import DatasetReader, Prompt, Query
from accel.data.sources.columnar import is_columnar
from accel.data.sources.conll import has_tagged_words
from accel.data.sources.field_names import FieldNames, Fields
from accel.data.sources.fields import MissingField
from accel.data.sources.records import JSON_SUFFIXES, TABLE_SUFFIXES, Record, field_text, read_records
from accel.data.tokenizers import ByteTokenizer, Tokenizer

# The paragraphs of a corpus: those of a plain text file, or one field of each record.


TextPiece = tuple[str, bool]
"""Text of bounded size, and whether it ends a paragraph."""

_MAX_PIECE_CHARACTERS = 1 << 16
_START_OF_RECORDS = re.compile(r'\s*+\[?\s*+\{\s*+"[^"\n]*"\s*:')


def holds_records(path: str, encoding: str | None) -> bool:
    """Tell records from plain text, by the file's suffix or else its start. Refuse CoNLL files, which are neither."""
    if format_suffix(path) in JSON_SUFFIXES + TABLE_SUFFIXES or is_columnar(path):
        return True
    head = itertools.islice(filter(str.strip, read_lines(path, encoding)), 3)
    if _START_OF_RECORDS.match("".join(line[:1000] for line in head)):
        return True
    if has_tagged_words(path, encoding):
        raise DataError(
            f"{path}: has a word and its tags on each line, as CoNLL files do. "
            "Use the reader 'tagged_words', or set `format: 'plain'` to train on it as prose, tags and all."
        )
    return False


def plain_pieces(path: str, encoding: str | None, by_line: bool) -> Iterator[TextPiece]:
    """Yield a plain file's text in pieces. Blank lines separate paragraphs, or with `by_line` each line is one."""
    pending = ""
    for line in itertools.chain(map(str.rstrip, read_lines(path, encoding)), [""]):
        if line:
            *full, pending = _split(f"{pending}\n{line}" if pending else line)
            yield from ((piece, False) for piece in full)
        if pending and (by_line or not line):
            yield pending, True
            pending = ""


def plain_paragraphs(path: str, encoding: str | None, by_line: bool) -> Iterator[tuple[str, str]]:
    """Yield the paragraphs of `plain_pieces` whole, as (location, text)."""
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


def record_pieces(path: str, records: Iterator[Record], field: str, by_line: bool) -> Iterator[TextPiece]:
    """Each record's text is one paragraph, blank lines and all, or with `by_line` each of its lines is."""
    with LineWarnings(path) as warnings:
        for record in records:
            text = record_text(record, field)
            if not text:  # published corpora have many, and there is nothing in them to lose
                warnings.add("left out {} with an empty text", record.line)
            paragraphs = map(str.rstrip, text.split("\n")) if by_line else [text]
            for paragraph in filter(None, paragraphs):
                *full, last = _split(paragraph)
                yield from ((piece, False) for piece in full)
                yield last, True


def _split(text: str) -> list[str]:
    """Split a long text into pieces, before a space where there is one, so that a tokenizer sees whole words."""
    pieces = []
    start = 0
    while len(text) - start > _MAX_PIECE_CHARACTERS:
        limit = start + _MAX_PIECE_CHARACTERS
        space = text.rfind(" ", start, limit)
        stop = space if space > start else limit
        pieces.append(text[start:stop])
        start = stop
    return [*pieces, text[start:]]


# Text for language models.


TextFormat = Literal["auto", "plain"]

TokenPiece = tuple[np.ndarray, bool]
"""A chunk of token ids of bounded size, and whether it ends a paragraph."""

_PIECES_AT_ONCE = 128
_ROWS_AT_ONCE = 256


@DatasetReader.register("text")
class TextReader(CachedReader):
    """Plain text in which blank lines separate paragraphs. Gives `tokens`, and as `labels` the token after each.

    In files of records, a paragraph is each record's `text_field` (unset: `text`); `format: 'plain'`
    reads such a file as prose. `packed` joins the paragraphs and cuts rows of `sequence_length`. `paragraphs` makes a
    row of each paragraph, and `lines` of each line; a longer one goes on in further rows. With `add_start_token`,
    a paragraph opens with the tokenizer's start token, if its models expect one.
    """

    most_uncached_bytes: float = 1 << 26

    def __init__(
        self,
        sequence_length: PositiveInt = 128,
        mode: Literal["packed", "paragraphs", "lines"] = "packed",
        tokenizer: Tokenizer | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        text_field: str | None = None,
        format: TextFormat = "auto",
        fields: Fields | None = None,
        add_start_token: bool = True,
    ) -> None:
        super().__init__(max_instances)
        self.field_names = FieldNames(fields, ("text",))
        if "text" in self.field_names.renamed:
            text_field = self.field_names.column("text", text_field)
        if text_field is not None and format == "plain":
            raise ConfigurationError("plain text has no fields; give `text_field` or `format: 'plain'`, not both.")
        self.sequence_length = sequence_length
        self.mode = mode
        self.tokenizer = tokenizer or ByteTokenizer()
        self.encoding = encoding
        self.text_field = text_field
        self.format = format
        self.add_start_token = add_start_token

    def read_file(self, path: str) -> Iterator[Instance]:
        return map(self.instance, self.rows(path))

    def make_preprocessor(self, paths: Sequence[str]) -> Preprocessor:
        return _TextPreprocessor(self)

    def row_decoder(self, path: str, findings: dict[str, Any]) -> Callable[[np.ndarray], Instance]:
        return self.instance

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        return (replace(self.prompt(text), place=place, id=own_id) for place, text, own_id in self.whole_texts(path))

    def prompt(self, text: Any) -> Prompt:
        """Encode the text to start as a paragraph does in training."""
        end = self.tokenizer.end_of_text
        (ids,) = self.tokenizer.encode([field_text(text, "text", "the prompt")])
        return Prompt("the prompt", [end if self._start_id is None else self._start_id, *map(int, ids)], [end])

    def whole_texts(self, path: str) -> Iterator[tuple[str, str, Any]]:
        """Yield the place, text and id of each record, or of each paragraph of a plain file."""
        field = self._field_in(path)
        if field is None:
            paragraphs = plain_paragraphs(path, self.encoding, by_line=self.mode == "lines")
            return ((place, text, None) for place, text in paragraphs)
        records = read_records(path, [field], self.encoding, every_row=True)
        return ((record.place, record_text(record, field), record.id) for record in records)

    def instance(self, row: np.ndarray) -> Instance:
        row = row.astype(np.int64)
        return {"tokens": row[:-1], "labels": row[1:]}

    def rows(self, path: str) -> Iterator[np.ndarray]:
        return self.rows_of(_tokenise(self.text_pieces(path), self.tokenizer))

    def rows_of(self, pieces: Iterable[TokenPiece]) -> Iterator[np.ndarray]:
        """Cut the pieces into rows of up to `sequence_length` + 1 ids.

        Each starts with the last of the one before, so each id is a label once. A paragraph opens with the tokenizer's
        start of text; if there is none, the end of the paragraph before it stands in.
        """
        nothing = np.empty(0, dtype=np.int64)
        end = np.array([self.tokenizer.end_of_text])
        start_id = self._start_id
        start = nothing if start_id is None else np.array([start_id])
        lead = end if start_id is None else nothing

        pending = lead
        starts_paragraph = True
        for ids, ends_paragraph in pieces:
            before = start if starts_paragraph else nothing
            after = end if ends_paragraph else nothing
            pending = np.concatenate([pending, before, ids, after])
            while len(pending) > self.sequence_length:
                yield pending[: self.sequence_length + 1]
                pending = pending[self.sequence_length :]
            if ends_paragraph and self.mode != "packed":
                if len(pending) > 1:
                    yield pending
                pending = lead
            starts_paragraph = ends_paragraph
        if len(pending) > 1:
            yield pending

    @property
    def _start_id(self) -> int | None:
        return self.tokenizer.start_of_text if self.add_start_token else None

    def _field_in(self, path: str) -> str | None:
        """Return the field that holds the text, or None for a file of plain text."""
        if self.text_field is not None:
            return self.text_field
        return "text" if self.format == "auto" and holds_records(path, self.encoding) else None

    def text_pieces(self, path: str) -> Iterator[TextPiece]:
        field = self._field_in(path)
        by_line = self.mode == "lines"
        if field is None:
            yield from plain_pieces(path, self.encoding, by_line)
            return
        try:
            yield from record_pieces(path, self.field_names.records(path, [field], self.encoding), field, by_line)
        except MissingField as error:
            raise DataError(f"{error} To read the whole file as prose, set `format: 'plain'` instead.") from None


def _tokenise(pieces: Iterator[TextPiece], tokenizer: Tokenizer) -> Iterator[TokenPiece]:
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        texts, ends = zip(*batch, strict=True)
        for ids, ends_paragraph in zip(tokenizer.encode(texts), ends, strict=True):
            yield np.asarray(ids, dtype=np.int64), ends_paragraph


class _TextPreprocessor(Preprocessor):
    """Rows are cut only when the pieces are joined, so another `sequence_length` needs no tokenising."""

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader
        self.dtype = np.dtype(np.uint16 if reader.tokenizer.vocab_size <= 1 << 16 else np.uint32)
        self.piece_key = repr([reader.code_key(), reader.tokenizer.fingerprint()])
        how_read = [reader.encoding, reader.text_field, reader.format]
        self.entry_key = repr([reader.add_start_token, reader.sequence_length, reader.mode, how_read])

    def records(self, path: str) -> Iterator[Record]:
        return (Record(path, piece) for piece in self._reader.text_pieces(path))

    def make(self, records: Sequence[Record]) -> Piece:
        pieces = ((record.values[0], record.values[1]) for record in records)
        ids, ends = zip(*_tokenise(pieces, self._reader.tokenizer), strict=True)
        arrays = {
            "ids": np.concatenate(ids).astype(self.dtype),
            "sizes": np.array(list(map(len, ids)), dtype=np.int32),
            "ends": np.array(ends),
        }
        return Piece(arrays)

    def join(self, path: str, pieces: Iterator[tuple[Start, Piece]], findings: dict[str, Any]) -> Iterator[Block]:
        def token_pieces() -> Iterator[TokenPiece]:
            for _, piece in pieces:
                ids = np.split(piece.arrays["ids"].astype(np.int64), np.cumsum(piece.arrays["sizes"])[:-1])
                yield from zip(ids, piece.arrays["ends"].tolist(), strict=True)

        # An instance is longer or shorter than its row by the same amount whatever the row.
        length_change = self._reader.length(self._reader.instance(np.ones(2))) - 2
        rows = self._reader.rows_of(token_pieces())
        while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            sizes = np.array(list(map(len, block)))
            yield Block(np.concatenate(block), sizes, sizes + length_change)
        findings["unread"] = list(self._reader.field_names.unread[path])
