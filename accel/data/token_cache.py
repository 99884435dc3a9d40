"""A text file's tokens, computed once and mapped into memory."""

import hashlib
import logging
import mmap
import os
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from accel.common.errors import ConfigurationError
from accel.common.files import atomic_file
from accel.common.paths import cache_folder

logger = logging.getLogger(__name__)

_LAYOUT_VERSION = 1
_READS_BETWEEN_RELEASES = 64


class CachedRows:
    """Rows of token ids. Only the index of where each starts stays in memory."""

    def __init__(
        self, path: str, settings: str, vocab_size: int, make_rows: Callable[[], Iterable[np.ndarray]]
    ) -> None:
        self._dtype = np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32)
        status = os.stat(path)
        name = _digest(_LAYOUT_VERSION, os.path.realpath(path), settings)
        content = _digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        self._file = cache_folder("tokens") / f"{name}-{content}.tokens"
        with FileLock(self._file.with_name(f"{name}.lock")):  # one process tokenises; the others wait for it
            offsets = self._read_index()
            if offsets is None:
                logger.info("Tokenising %s into %s.", path, self._file.parent)
                for stale in self._file.parent.glob(f"{name}-*"):
                    stale.unlink()
                offsets = self._write(make_rows())
            self._offsets = offsets
            self._open()

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._offsets).astype(np.int32)

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = self._offsets[index : index + 2] * self._dtype.itemsize
        row = np.frombuffer(self._map[start:stop], dtype=self._dtype)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:  # or the whole corpus would come to count as this process's
            self._map.madvise(mmap.MADV_DONTNEED)
        return row

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "_map"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._open()

    def _open(self) -> None:
        self._reads = 0
        with open(self._file, "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self._offsets[-1] else mmap.mmap(-1, 1)

    def _read_index(self) -> np.ndarray | None:
        try:
            offsets = np.fromfile(self._index_file, dtype=np.int64)
            return offsets if offsets[-1] * self._dtype.itemsize == self._file.stat().st_size else None
        except (OSError, IndexError):
            return None

    def _write(self, rows: Iterable[np.ndarray]) -> np.ndarray:
        offsets = array("q", [0])
        try:
            with atomic_file(self._file) as file:
                for row in rows:
                    file.write(row.astype(self._dtype).tobytes())
                    offsets.append(offsets[-1] + len(row))
            with atomic_file(self._index_file) as file:
                offsets.tofile(file)
        except OSError as error:
            raise ConfigurationError(
                f"{self._file}: can't be written: {error.strerror}. Set ACCEL_CACHE_DIR."
            ) from None
        return np.frombuffer(offsets, dtype=np.int64)

    @property
    def _index_file(self) -> Path:
        return self._file.with_suffix(".index")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
