"""The rows of a cache entry: how a reader makes them, their file format, and reading them through a memory map."""

import json
import mmap
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accel.common.storage.cache import CacheError
from accel.data.sources.records import Record

# The interface by which a reader fills the cache: from a file's records to pieces, and from pieces to rows.


@dataclass(frozen=True)
class Piece:
    """The preprocessed form of a chunk of consecutive records. It must not depend on where in the file they are."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON metadata. It refers to a record by its line offset from the chunk's first record."""


@dataclass(frozen=True)
class Start:
    """Where a piece's first record is."""

    place: str
    """Without the file's name, such as 'line 12'."""
    line: int

    def below(self, lines: int) -> str:
        """Describe the location of the record that is `lines` below the piece's first, for a message."""
        if self.line and self.place.endswith(f" {self.line}"):
            return f"{self.place.removesuffix(str(self.line))}{self.line + lines}"
        return f"{self.place} or soon after"


@dataclass(frozen=True)
class Block:
    """Finished rows."""

    values: np.ndarray
    """The values of all the rows, concatenated."""
    sizes: np.ndarray
    """How many values each row has."""
    lengths: np.ndarray
    """Each row's length in tokens, for load balancing."""


class Preprocessor(ABC):
    activity = "Tokenising"
    dtype: np.dtype = np.dtype(np.int32)
    """The type of the rows' values."""
    piece_key: str
    """A cache key that changes whenever `make` would return something else for the same records."""
    entry_key: str
    """A cache key that changes whenever `records` or `join` would yield something else."""

    @abstractmethod
    def records(self, path: str) -> Iterator[Record]:
        """Parse the file. This must be cheap: every rank that works on a file reads all its records."""

    @abstractmethod
    def make(self, records: Sequence[Record]) -> Piece:
        """Preprocess a chunk of records. This is the costly part, which is divided among the ranks."""

    @abstractmethod
    def join(self, path: str, pieces: Iterator[tuple[Start, Piece]], findings: dict[str, Any]) -> Iterator[Block]:
        """Yield the file's rows from its pieces. JSON metadata added to `findings` is stored with them."""


# The file format of a cache entry, and reading it through a memory map.
#
# In order: all rows' values, their offsets, their lengths in tokens, a JSON summary, and a footer with the summary's
# size.


_FOOTER = struct.Struct("<q8s")
_MAGIC = b"accelrow"
_BOUNDS = struct.Struct("=qq")
_MOST_OPEN_MAPS = 256  # each holds a file descriptor, of which a process often has 1,024
_READS_BETWEEN_RELEASES = 8  # one read can map 2 MiB in each of two places

_maps_read: list[mmap.mmap] = []
"""The map of each read since the last release."""


def write_rows(file: BinaryIO, blocks: Iterable[Block], dtype: np.dtype, summary: dict[str, Any]) -> None:
    """Write an entry. `summary` is written last, so the generator of `blocks` may still add to it."""
    offsets = array("q", [0])
    lengths = array("i")
    for block in blocks:
        file.write(block.values.astype(dtype).tobytes())
        offsets.frombytes((offsets[-1] + np.cumsum(block.sizes, dtype=np.int64)).tobytes())
        lengths.frombytes(block.lengths.astype(np.int32).tobytes())
    file.write(offsets)
    file.write(lengths)
    text = json.dumps(summary | {"rows": len(lengths), "values": offsets[-1], "dtype": dtype.str}).encode()
    file.write(text + _FOOTER.pack(len(text), _MAGIC))


class Rows:
    """Rows of integers, in memory. Raises ValueError if `content` is not all that `write_rows` wrote."""

    def __init__(self, content: bytes | mmap.mmap) -> None:
        if len(content) < _FOOTER.size or content[-len(_MAGIC) :] != _MAGIC:
            raise ValueError("it is cut short")
        summary_bytes, _ = _FOOTER.unpack(content[-_FOOTER.size :])
        summary_start = len(content) - _FOOTER.size - summary_bytes
        self.summary: dict[str, Any] = json.loads(content[summary_start : -_FOOTER.size])
        self._dtype = np.dtype(self.summary["dtype"])
        self._offsets_start = self.summary["values"] * self._dtype.itemsize
        lengths_start = self._offsets_start + 8 * (self.summary["rows"] + 1)
        self.lengths = np.frombuffer(content[lengths_start:summary_start], dtype=np.int32)
        if len(self.lengths) != self.summary["rows"]:
            raise ValueError("it is cut short")
        self._held = content

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self.lengths))[index]
        content = self._content()
        start, stop = _BOUNDS.unpack_from(content, self._offsets_start + 8 * index)
        width = self._dtype.itemsize
        return np.frombuffer(content[start * width : stop * width], dtype=self._dtype)

    def _content(self) -> bytes | mmap.mmap:
        return self._held


class MappedRows(Rows):
    """Rows in a memory-mapped file. Only the lengths stay in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._map_key = object()  # an earlier map of this path may be of a damaged file that has since been replaced
        super().__init__(self._map())
        self._held = b""
        _release_pages()

    def _map(self) -> mmap.mmap:
        if len(_maps_read) >= _READS_BETWEEN_RELEASES:
            _release_pages()
        mapped = _open_map(self._path, self._map_key)
        _maps_read.append(mapped)
        return mapped

    def _content(self) -> mmap.mmap:
        try:
            return self._map()
        except (OSError, ValueError):
            raise CacheError(
                f"{self._path}: was removed from the cache while it was in use, or its data file has changed. "
                "Run the command again; for a run, with --recover."
            ) from None


@lru_cache(maxsize=_MOST_OPEN_MAPS)
def _open_map(path: Path, key: object) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _release_pages() -> None:
    """Drop the pages that were read, or the whole corpus would come to count as this process's resident memory."""
    for mapped in set(_maps_read):
        mapped.madvise(mmap.MADV_DONTNEED)
    _maps_read.clear()
