"""`pieces.bin`: where the pieces are of the tensors that have many.

Listed in the manifest, the pieces of 1,000 tensors on 512 ranks would be half a million objects for every rank to
parse. Instead each such tensor has a table with a row of fixed size for each piece: which span of the flattened tensor
it lies in, and where in the file its description is. A reader scans the table as an array, and parses only the
descriptions of the pieces that it needs.
"""

import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from accel.checkpoint.manifest import PieceEntry, TableEntry
from accel.checkpoint.regions import FlatRange, Shape, is_exact_cover, span_of
from accel.checkpoint.safetensors_file import read_bytes
from accel.checkpoint.tensors import PieceIndex, StoredPiece, TensorInfo
from accel.common.errors import DamagedCheckpoint

ROW = np.dtype(
    [("start", "<i8"), ("stop", "<i8"), ("numel", "<i8"), ("position", "<i8"), ("length", "<u4"), ("checksum", "<u4")]
)


def describe(piece: PieceEntry, shape: Shape, position: int) -> tuple[tuple[int, ...], bytes]:
    """The piece's row, and its description, which is to be written at `position`."""
    text = piece.model_dump_json().encode()
    span = span_of(piece.region, shape)
    return (span.start, span.stop, piece.region.numel, position, len(text), zlib.crc32(text)), text


class PieceTable(PieceIndex):
    """One tensor's pieces. Nothing is read until it is needed."""

    def __init__(
        self,
        path: Path,
        name: str,
        info: TensorInfo,
        entry: TableEntry,
        open_piece: Callable[[PieceEntry], StoredPiece],
    ) -> None:
        self._path = path
        self._name = name
        self._info = info
        self._entry = entry
        self._open_piece = open_piece

    def __len__(self) -> int:
        return self._entry.count

    def piece(self, index: int) -> StoredPiece:
        return _piece(self, index)

    def near(self, span: FlatRange) -> list[StoredPiece]:
        rows = _rows(self)
        indices = np.flatnonzero((rows["start"] < span.stop) & (rows["stop"] > span.start))
        return [self.piece(index) for index in indices.tolist()]

    def is_complete(self) -> bool:
        rows = _rows(self)
        if np.any(rows["stop"] - rows["start"] != rows["numel"]):  # boxes with gaps, whose spans interleave
            return is_exact_cover([piece.region for piece in self], self._info.shape)
        # Ranges cover the tensor if each begins where the one before it ends.
        ends = np.append(0, rows["stop"])
        beginnings = np.append(rows["start"], self._info.numel)
        return bool(np.all(rows["numel"] > 0)) and np.array_equal(ends, beginnings)

    def read_rows(self) -> np.ndarray:
        data = self._read(self._entry.position, self._entry.count * ROW.itemsize, self._entry.checksum)
        return np.frombuffer(data, ROW)  # (pieces,), by start

    def read_entry(self, index: int) -> PieceEntry:
        position, length, checksum = _rows(self)[["position", "length", "checksum"]][index].tolist()
        try:
            return PieceEntry.model_validate_json(self._read(position, length, checksum))
        except ValidationError:
            raise self._corrupt() from None

    def read_piece(self, index: int) -> StoredPiece:
        start, stop, numel = _rows(self)[["start", "stop", "numel"]][index].tolist()
        piece = self._open_piece(self.read_entry(index))
        if span_of(piece.region, self._info.shape) != FlatRange(start, stop) or piece.region.numel != numel:
            raise self._corrupt()
        return piece

    def _read(self, position: int, length: int, checksum: int) -> bytes:
        data = read_bytes(self._path, position, length).numpy().tobytes()
        if zlib.crc32(data) != checksum:
            raise self._corrupt()
        return data

    def _corrupt(self) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self._path}: is corrupt: its table of '{self._name}' is not what was written.")


# A tensor is read in many chunks, one after another. Only the last few tables stay in memory.
_rows = lru_cache(maxsize=4)(PieceTable.read_rows)
_piece = lru_cache(maxsize=16)(PieceTable.read_piece)
