"""Text for language models."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import Instance
from accel.data.reader import Dataset, DatasetReader
from accel.data.sources.fields import MissingField
from accel.data.sources.paragraphs import Piece, holds_records, plain_pieces, record_pieces
from accel.data.token_cache import TokenRows, cached_rows
from accel.data.tokenizers import ByteTokenizer, Tokenizer

TextFormat = Literal["auto", "plain"]

_PIECES_AT_ONCE = 128


@DatasetReader.register("text")
class TextReader(DatasetReader):
    """Plain text in which blank lines separate paragraphs. Gives `tokens`, and as `labels` the token after each.

    In JSON Lines, JSON, CSV and TSV files, a paragraph is each record's `text_field` (unset: `text`); `format: 'plain'`
    reads such a file as prose. `packed` joins the paragraphs and cuts rows of `sequence_length`. `paragraphs` makes a
    row of each paragraph, and `lines` of each line; a longer one goes on in further rows.
    """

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

    def read(self, path: str) -> Iterator[Instance]:
        return map(self.instance, self.rows(path))

    def load(self, path: str) -> Dataset:
        if type(self).read is not TextReader.read or not os.path.isfile(path):
            return super().load(path)
        settings = [
            type(self).__qualname__,
            self.sequence_length,
            self.mode,
            self.encoding,
            self.tokenizer.fingerprint(),
            self._field_in(path),
        ]
        rows = cached_rows(path, repr(settings), self.tokenizer.vocab_size, lambda: self.rows(path))
        # An instance is longer or shorter than its row by the same amount whatever the row.
        length_change = self.length(self.instance(np.ones(2))) - 2
        return _CachedText(rows, self.instance, length_change)

    def instance(self, row: np.ndarray) -> Instance:
        row = row.astype(np.int64)
        return {"tokens": row[:-1], "labels": row[1:]}

    def rows(self, path: str) -> Iterator[np.ndarray]:
        """Runs of up to `sequence_length` + 1 ids.

        Each starts with the last of the one before, so each id is a label once. A paragraph opens with the tokenizer's
        start of text; if there is none, the end of the paragraph before it stands in.
        """
        nothing = np.empty(0, dtype=np.int64)
        end = np.array([self.tokenizer.end_of_text])
        start_id = self.tokenizer.start_of_text
        start = nothing if start_id is None else np.array([start_id])
        lead = end if start_id is None else nothing

        pending = lead
        starts_paragraph = True
        for ids, ends_paragraph in self.token_pieces(path):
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

    def token_pieces(self, path: str) -> Iterator[tuple[np.ndarray, bool]]:
        """The ids of the text in pieces of bounded size, each with whether it ends a paragraph."""
        pieces = self._text_pieces(path)
        while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            texts, ends = zip(*batch, strict=True)
            for ids, ends_paragraph in zip(self.tokenizer.encode(texts), ends, strict=True):
                yield np.asarray(ids, dtype=np.int64), ends_paragraph

    def _field_in(self, path: str) -> str | None:
        """None for a file of plain text."""
        if self.text_field is not None:
            return self.text_field
        return "text" if self.format == "auto" and holds_records(path, self.encoding) else None

    def _text_pieces(self, path: str) -> Iterator[Piece]:
        field = self._field_in(path)
        by_line = self.mode == "lines"
        if field is None:
            yield from plain_pieces(path, self.encoding, by_line)
            return
        try:
            yield from record_pieces(path, field, self.encoding, by_line)
        except MissingField as error:
            raise DataError(f"{error} To read the whole file as prose, set `format: 'plain'` instead.") from None


class _CachedText:
    def __init__(self, rows: TokenRows, to_instance: Callable[[np.ndarray], Instance], length_change: int) -> None:
        self._rows = rows
        self._to_instance = to_instance
        self.lengths = rows.lengths + length_change

    def __getitem__(self, index: int) -> Instance:
        return self._to_instance(self._rows[index])
