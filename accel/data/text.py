"""Plain text, for language models."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from accel.common.text_files import read_lines
from accel.data.collation import Instance
from accel.data.reader import Dataset, DatasetReader
from accel.data.token_cache import CachedRows
from accel.data.tokenizers import ByteTokenizer, Tokenizer

_MAX_PIECE_CHARACTERS = 1 << 16
_PIECES_AT_ONCE = 128


@DatasetReader.register("text")
class TextReader(DatasetReader):
    """Plain text in which blank lines separate paragraphs. Gives `tokens`, and as `labels` the token after each.

    `packed` joins the paragraphs and cuts rows of `sequence_length`. `paragraphs` makes a row of each paragraph,
    and `lines` of each line; a longer one goes on in further rows.
    """

    def __init__(
        self,
        sequence_length: PositiveInt = 128,
        mode: Literal["packed", "paragraphs", "lines"] = "packed",
        tokenizer: Tokenizer | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
    ) -> None:
        super().__init__(max_instances)
        self.sequence_length = sequence_length
        self.mode = mode
        self.tokenizer = tokenizer or ByteTokenizer()
        self.encoding = encoding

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
        ]
        rows = CachedRows(path, repr(settings), self.tokenizer.vocab_size, lambda: self.rows(path))
        return _CachedText(rows, self.instance, self.length(self.instance(np.ones(2))) - 2)

    def instance(self, row: np.ndarray) -> Instance:
        row = row.astype(np.int64)
        return {"tokens": row[:-1], "labels": row[1:]}

    def rows(self, path: str) -> Iterator[np.ndarray]:
        """Runs of up to `sequence_length` + 1 ids.

        Each starts with the last of the one before, so each id is a label once.
        """
        separator = np.array([self.tokenizer.end_of_text])
        pending = separator
        for ids, ends_paragraph in self.token_pieces(path):
            pending = np.concatenate([pending, ids, separator[: int(ends_paragraph)]])
            while len(pending) > self.sequence_length:
                yield pending[: self.sequence_length + 1]
                pending = pending[self.sequence_length :]
            if ends_paragraph and self.mode != "packed" and len(pending) > 1:
                yield pending
                pending = separator
        if len(pending) > 1:
            yield pending

    def token_pieces(self, path: str) -> Iterator[tuple[np.ndarray, bool]]:
        """The ids of the text in pieces of bounded size, each with whether it ends a paragraph."""
        pieces = self._text_pieces(path)
        while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            texts, ends = zip(*batch, strict=True)
            yield from zip((np.asarray(ids, dtype=np.int64) for ids in self.tokenizer.encode(texts)), ends, strict=True)

    def _text_pieces(self, path: str) -> Iterator[tuple[str, bool]]:
        pending = ""
        for line in itertools.chain(map(str.rstrip, read_lines(path, self.encoding)), [""]):
            if line:
                pending = f"{pending}\n{line}" if pending else line
                start = 0
                while len(pending) - start > _MAX_PIECE_CHARACTERS:
                    stop = start + _MAX_PIECE_CHARACTERS
                    cut = space if (space := pending.rfind(" ", start, stop)) > start else stop
                    yield pending[start:cut], False
                    start = cut
                pending = pending[start:]
            if pending and (not line or self.mode == "lines"):
                yield pending, True
                pending = ""


class _CachedText:
    def __init__(self, rows: CachedRows, to_instance: Callable[[np.ndarray], Instance], length_change: int) -> None:
        self._rows, self._to_instance = rows, to_instance
        self.lengths = rows.lengths + length_change

    def __getitem__(self, index: int) -> Instance:
        return self._to_instance(self._rows[index])
