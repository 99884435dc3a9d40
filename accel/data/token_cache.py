"""A text file's tokens, computed once and mapped into memory.

An entry is two files: the ids of all rows, one after the other, and an index of where each row starts. Its name is a
digest of the text's path and the reader's settings, then one of the text's size and times.
"""

import hashlib
import io
import logging
import mmap
import os
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from accel.common.cache import CacheError, cache_folder, publish, taking_turns, writing_cache
from accel.common.files import staging_path, sync

logger = logging.getLogger(__name__)

_LAYOUT_VERSION = 1
_READS_BETWEEN_RELEASES = 64
_MAX_UNCACHED_BYTES = 1 << 26  # of the text: without a cache, every rank holds all its tokens

MakeRows = Callable[[], Iterable[np.ndarray]]


class TokenRows:
    """Rows of token ids, in memory."""

    def __init__(self, content: bytes | mmap.mmap, offsets: np.ndarray, dtype: np.dtype) -> None:
        self._content = content
        self._offsets = offsets
        self._dtype = dtype

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._offsets).astype(np.int32)

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = self._offsets[index : index + 2] * self._dtype.itemsize
        return np.frombuffer(self._content[start:stop], dtype=self._dtype)


class _MappedRows(TokenRows):
    """Only the index stays in memory."""

    def __init__(self, path: Path, offsets: np.ndarray, dtype: np.dtype) -> None:
        self._path = path
        self._reads = 0
        with open(path, "rb") as file:
            is_empty = offsets[-1] == 0  # such a file can't be mapped
            self._map = mmap.mmap(-1, 1) if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        super().__init__(self._map, offsets, dtype)

    def __getitem__(self, index: int) -> np.ndarray:
        row = super().__getitem__(index)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:  # or the whole corpus would come to count as this process's
            self._map.madvise(mmap.MADV_DONTNEED)
        return row

    def __reduce__(self) -> tuple[object, ...]:
        return _MappedRows, (self._path, self._offsets, self._dtype)


def cached_rows(path: str, settings: str, vocab_size: int, make_rows: MakeRows) -> TokenRows:
    """The rows that `make_rows` makes of the text in `path`. A small one can do without the cache."""
    dtype = np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32)
    try:
        return _Entry(path, settings, dtype).load(make_rows)
    except CacheError as error:
        if os.path.getsize(path) > _MAX_UNCACHED_BYTES:
            raise
        logger.warning("%s This run keeps the tokens of %s in memory.", error, path)
    content = io.BytesIO()
    offsets = _write_rows(content, make_rows(), dtype)
    return TokenRows(content.getvalue(), offsets, dtype)


class _Entry:
    def __init__(self, source: str, settings: str, dtype: np.dtype) -> None:
        status = os.stat(source)
        self._source = source
        self._dtype = dtype
        self._folder = cache_folder("tokens")
        self._name = _digest(_LAYOUT_VERSION, os.path.realpath(source), settings)
        version = _digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        self._tokens = self._folder / f"{self._name}-{version}.tokens"
        self._index = self._tokens.with_suffix(".index")

    def load(self, make_rows: MakeRows) -> TokenRows:
        # A finished entry needs no lock, so it can be used from a read-only folder.
        if rows := self._open():
            return rows
        with taking_turns(self._folder / f"{self._name}.lock") as is_alone:
            if rows := self._open():
                return rows
            logger.info("Tokenising %s into %s.", self._source, self._folder)
            self._remove_stale(is_alone)
            with writing_cache(self._tokens):
                return _MappedRows(self._tokens, self._write(make_rows()), self._dtype)

    def _open(self) -> TokenRows | None:
        """None unless the entry is whole."""
        with suppress(OSError, IndexError):
            offsets = np.fromfile(self._index, dtype=np.int64)
            if offsets[-1] * self._dtype.itemsize == self._tokens.stat().st_size:
                return _MappedRows(self._tokens, offsets, self._dtype)
        return None

    def _remove_stale(self, is_alone: bool) -> None:
        """Entries of earlier versions of the text. Without the lock, files of this one may be in use."""
        stale = set(self._folder.glob(f"{self._name}-*"))
        if is_alone:
            stale.update(self._folder.glob(f".{self._name}-*"))  # half written when a run was killed
        else:
            stale -= {self._tokens, self._index}
        for path in stale:
            with suppress(OSError):
                path.unlink()

    def _write(self, rows: Iterable[np.ndarray]) -> np.ndarray:
        staged_tokens = staging_path(self._tokens)
        staged_index = staging_path(self._index)
        try:
            with open(staged_tokens, "wb") as file:
                offsets = _write_rows(file, rows, self._dtype)
            staged_index.write_bytes(offsets.tobytes())
            for staged, path in ((staged_tokens, self._tokens), (staged_index, self._index)):
                sync(staged)
                publish(staged, path)
        finally:
            for staged in (staged_tokens, staged_index):
                with suppress(OSError):
                    staged.unlink()
        return offsets


def _write_rows(file: BinaryIO, rows: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Returns where each row starts, and where the last ends."""
    offsets = array("q", [0])
    for row in rows:
        file.write(row.astype(dtype).tobytes())
        offsets.append(offsets[-1] + len(row))
    return np.frombuffer(offsets, dtype=np.int64)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
