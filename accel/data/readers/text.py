"""Text for language models."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.cache import recipe
from accel.data.cache.rows import Rows
from accel.data.cached_reader import CachedReader
from accel.data.collation import Instance
from accel.data.queries import Prompt, Query
from accel.data.reader import Dataset, DatasetReader
from accel.data.sources.fields import MissingField
from accel.data.sources.paragraphs import (
    Piece,
    holds_records,
    plain_paragraphs,
    plain_pieces,
    record_pieces,
    record_text,
)
from accel.data.sources.records import Record, field_text, read_records
from accel.data.tokenizers import ByteTokenizer, Tokenizer

TextFormat = Literal["auto", "plain"]

TokenPiece = tuple[np.ndarray, bool]
"""Ids of bounded number, and whether they end a paragraph."""

_PIECES_AT_ONCE = 128
_ROWS_AT_ONCE = 256


@DatasetReader.register("text")
class TextReader(CachedReader):
    """Plain text in which blank lines separate paragraphs. Gives `tokens`, and as `labels` the token after each.

    In files of records, a paragraph is each record's `text_field` (unset: `text`); `format: 'plain'`
    reads such a file as prose. `packed` joins the paragraphs and cuts rows of `sequence_length`. `paragraphs` makes a
    row of each paragraph, and `lines` of each line; a longer one goes on in further rows.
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
    ) -> None:
        super().__init__(max_instances)
        if text_field is not None and format == "plain":
            raise ConfigurationError("plain text has no fields; give `text_field` or `format: 'plain'`, not both.")
        self.sequence_length = sequence_length
        self.mode = mode
        self.tokenizer = tokenizer or ByteTokenizer()
        self.encoding = encoding
        self.text_field = text_field
        self.format = format

    def set_reading_version(self, version: int) -> None:
        super().set_reading_version(version)
        if version == 1:  # which read every file as prose
            self.format = "plain"

    def read_file(self, path: str) -> Iterator[Instance]:
        return map(self.instance, self.rows(path))

    def uses_cache(self) -> bool:
        return super().uses_cache() and not self.overrides(TextReader, "rows", "token_pieces")

    def recipe(self, paths: Sequence[str]) -> recipe.Recipe:
        return _TextRecipe(self)

    def dataset(self, path: str, rows: Rows) -> Dataset:
        return _CachedText(rows, self.instance)

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        return (replace(self.prompt(text), place=place) for place, text in self.whole_texts(path))

    def prompt(self, text: Any) -> Prompt:
        """It starts as a paragraph does in training."""
        end = self.tokenizer.end_of_text
        (ids,) = self.tokenizer.encode([field_text(text, "text", "the prompt")])
        return Prompt("the prompt", [end if self._start_id is None else self._start_id, *map(int, ids)], [end])

    def whole_texts(self, path: str) -> Iterator[tuple[str, str]]:
        """The place and text of each record, or of each paragraph of a plain file."""
        field = self._field_in(path)
        if field is None:
            return plain_paragraphs(path, self.encoding, by_line=self.mode == "lines")
        records = read_records(path, [field], self.encoding)
        return ((record.place, record_text(record, field)) for record in records)

    def instance(self, row: np.ndarray) -> Instance:
        row = row.astype(np.int64)
        return {"tokens": row[:-1], "labels": row[1:]}

    def rows(self, path: str) -> Iterator[np.ndarray]:
        return self.rows_of(self.token_pieces(path))

    def rows_of(self, pieces: Iterable[TokenPiece]) -> Iterator[np.ndarray]:
        """Runs of up to `sequence_length` + 1 ids.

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

    def token_pieces(self, path: str) -> Iterator[TokenPiece]:
        return _tokenise(self.text_pieces(path), self.tokenizer)

    @property
    def _start_id(self) -> int | None:
        """Version 1 gave no text a start of its own."""
        return None if self.reading_version == 1 else self.tokenizer.start_of_text

    def _field_in(self, path: str) -> str | None:
        """None for a file of plain text."""
        if self.text_field is not None:
            return self.text_field
        return "text" if self.format == "auto" and holds_records(path, self.encoding) else None

    def text_pieces(self, path: str) -> Iterator[Piece]:
        field = self._field_in(path)
        by_line = self.mode == "lines"
        if field is None:
            yield from plain_pieces(path, self.encoding, by_line)
            return
        try:
            yield from record_pieces(path, field, self.encoding, by_line)
        except MissingField as error:
            raise DataError(f"{error} To read the whole file as prose, set `format: 'plain'` instead.") from None


def _tokenise(pieces: Iterator[Piece], tokenizer: Tokenizer) -> Iterator[TokenPiece]:
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        texts, ends = zip(*batch, strict=True)
        for ids, ends_paragraph in zip(tokenizer.encode(texts), ends, strict=True):
            yield np.asarray(ids, dtype=np.int64), ends_paragraph


class _TextRecipe(recipe.Recipe):
    """Rows are cut only when the pieces are joined, so another `sequence_length` needs no tokenising."""

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader
        self.dtype = np.dtype(np.uint16 if reader.tokenizer.vocab_size <= 1 << 16 else np.uint32)
        self.piece_key = repr([reader.code_key(), reader.tokenizer.fingerprint()])
        how_read = [reader.encoding, reader.text_field, reader.format]
        self.entry_key = repr([reader.reading_version, reader.sequence_length, reader.mode, how_read])

    def records(self, path: str) -> Iterator[Record]:
        return (Record(path, piece) for piece in self._reader.text_pieces(path))

    def make(self, records: Sequence[Record]) -> recipe.Piece:
        pieces = ((record.values[0], record.values[1]) for record in records)
        ids, ends = zip(*_tokenise(pieces, self._reader.tokenizer), strict=True)
        arrays = {
            "ids": np.concatenate(ids).astype(self.dtype),
            "sizes": np.array(list(map(len, ids)), dtype=np.int32),
            "ends": np.array(ends),
        }
        return recipe.Piece(arrays)

    def join(
        self, path: str, pieces: Iterator[tuple[recipe.Start, recipe.Piece]], findings: dict[str, Any]
    ) -> Iterator[recipe.Block]:
        def token_pieces() -> Iterator[TokenPiece]:
            for _, piece in pieces:
                ids = np.split(piece.arrays["ids"].astype(np.int64), np.cumsum(piece.arrays["sizes"])[:-1])
                yield from zip(ids, piece.arrays["ends"].tolist(), strict=True)

        # An instance is longer or shorter than its row by the same amount whatever the row.
        length_change = self._reader.length(self._reader.instance(np.ones(2))) - 2
        rows = self._reader.rows_of(token_pieces())
        while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            sizes = np.array(list(map(len, block)))
            yield recipe.Block(np.concatenate(block), sizes, sizes + length_change)


class _CachedText:
    def __init__(self, rows: Rows, to_instance: Callable[[np.ndarray], Instance]) -> None:
        self._rows = rows
        self._to_instance = to_instance
        self.lengths: np.ndarray = rows.lengths

    def __getitem__(self, index: int) -> Instance:
        return self._to_instance(self._rows[index])
