"""The file that holds a data file's finished rows.

It has the values of all rows, where each row starts, what each costs, a summary in JSON, and the summary's size.
"""

import json
import mmap
import os
import struct
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accel.common.cache import CacheError
from accel.data.cache.recipe import Block

_END = struct.Struct("<q8s")
_MARK = b"accelrow"
_BOUNDS = struct.Struct("=qq")
_MOST_OPEN_MAPS = 256  # each holds a file descriptor, of which a process often has 1,024
_READS_BETWEEN_RELEASES = 8  # one read can map 2 MiB in each of two places


def write_rows(file: BinaryIO, blocks: Iterable[Block], dtype: np.dtype, summary: dict[str, Any]) -> None:
    """`summary` is written last, so whatever makes the blocks may still add to it."""
    offsets = array("q", [0])
    lengths = array("i")
    for block in blocks:
        file.write(block.values.astype(dtype).tobytes())
        offsets.frombytes((offsets[-1] + np.cumsum(block.sizes, dtype=np.int64)).tobytes())
        lengths.frombytes(block.lengths.astype(np.int32).tobytes())
    file.write(offsets)
    file.write(lengths)
    text = json.dumps(summary | {"rows": len(lengths), "values": offsets[-1], "dtype": dtype.str}).encode()
    file.write(text + _END.pack(len(text), _MARK))


class Rows:
    """Rows of integers, in memory. Raises ValueError if `content` is not all that `write_rows` wrote."""

    def __init__(self, content: bytes | mmap.mmap) -> None:
        if len(content) < _END.size or content[-len(_MARK) :] != _MARK:
            raise ValueError("it is cut short")
        summary_bytes, _ = _END.unpack(content[-_END.size :])
        summary_start = len(content) - _END.size - summary_bytes
        self.summary: dict[str, Any] = json.loads(content[summary_start : -_END.size])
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
    """Only the lengths stay in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(_MAPS.open(path))
        self._held = b""
        _MAPS.release()

    def _content(self) -> mmap.mmap:
        try:
            return _MAPS.get(self._path)
        except (OSError, ValueError):
            raise CacheError(
                f"{self._path}: was removed from the cache while it was in use, or its data file has changed. "
                "Run the command again; for a run, with --recover."
            ) from None


class _Maps:
    """The files that this process has mapped; of very many, those that were last used."""

    def __init__(self) -> None:
        self._maps: OrderedDict[Path, mmap.mmap] = OrderedDict()
        self._touched: list[mmap.mmap] = []

    def open(self, path: Path) -> mmap.mmap:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)
        self._maps[path] = mapped
        self._maps.move_to_end(path)
        self._touched.append(mapped)
        if len(self._maps) > _MOST_OPEN_MAPS:
            self._maps.popitem(last=False)
        return mapped

    def get(self, path: Path) -> mmap.mmap:
        if len(self._touched) >= _READS_BETWEEN_RELEASES:
            self.release()
        if path not in self._maps:
            return self.open(path)
        self._maps.move_to_end(path)
        self._touched.append(self._maps[path])
        return self._maps[path]

    def release(self) -> None:
        """Or the whole corpus would come to count as this process's memory."""
        for mapped in set(self._touched):
            mapped.madvise(mmap.MADV_DONTNEED)
        self._touched = []


_MAPS = _Maps()
