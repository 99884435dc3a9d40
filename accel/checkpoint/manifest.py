"""`manifest.json`: what a checkpoint holds and where. docs/checkpoints.md describes each field."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BaseRecord
from accel.checkpoint.safetensors_file import read_bytes
from accel.checkpoint.tensors import (
    FlatRange,
    PieceIndex,
    Region,
    Shape,
    StoredPiece,
    TensorInfo,
    is_exact_cover,
    span_of,
)
from accel.common.errors import ConfigurationError, DamagedCheckpoint
from accel.common.storage.files import parse_record

FORMAT_VERSION = 4
MANIFEST_NAME = "manifest.json"
PIECES_NAME = "pieces.bin"
MAX_MANIFEST_BYTES = 1 << 31
BLOCK_BYTES = 1 << 20
SET_ID_LENGTH = 12

# How tensors and values are named.
MODEL = "model/"
EXTRA_STATE = "model_extra_state/"
OPTIMIZER = "optimizer/"
GROUPS = "optimizer_groups"
GROUP_OF = "optimizer_group_of/"

ROW = np.dtype(
    [("start", "<i8"), ("stop", "<i8"), ("numel", "<i8"), ("position", "<i8"), ("length", "<u4"), ("checksum", "<u4")]
)


def rank_file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def frozen_prefix(set_id: str) -> str:
    """Return the prefix of the file names of a set of frozen weights."""
    return f"frozen-{set_id}-"


class PieceEntry(BaseModel, frozen=True):
    file: str
    offset: int
    region: Region
    checksums: list[int]
    """CRC-32 of each block of the piece, so that a reader can check the part that it needs."""


class TableEntry(BaseModel, frozen=True):
    """Where in `pieces.bin` a tensor's table is."""

    position: NonNegativeInt
    count: PositiveInt
    checksum: int


class TensorEntry(BaseModel, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    pieces: list[PieceEntry]
    table: TableEntry | None = None
    """Replaces `pieces` if there are many."""


class FileEntry(BaseModel, frozen=True):
    size: int
    header_size: int
    header_checksum: int


class Manifest(BaseModel, frozen=True):
    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]
    ties: dict[str, str]
    values: dict[str, Any]
    format_version: int = FORMAT_VERSION
    id: str
    """Also in each file's header, which tells a file of another checkpoint from a damaged one."""
    created: float
    world_size: int
    block_bytes: int = BLOCK_BYTES
    frozen: dict[str, list[str]] | None = None
    """By the id of a set of frozen weights in the same folder, the tensors that are read from it."""
    base: BaseRecord | None = None
    adapter: Adapter | None = None
    nf4: list[str] | None = None
    """The tensors, its own or frozen, whose bytes are weights packed in NF4."""

    def to_bytes(self) -> bytes:
        data = self.model_dump(mode="json", exclude_none=True)
        return json.dumps({"format_version": self.format_version, "checksum": _checksum(data), **data}).encode()

    @staticmethod
    def read(folder: Path, prefix: str = "") -> "Manifest":
        path = folder / (prefix + MANIFEST_NAME)
        try:
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise DamagedCheckpoint(f"{path}: is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes.")
            data = json.loads(path.read_bytes())
            is_intact = isinstance(data, dict) and data.pop("checksum", None) == _checksum(data)
        except OSError as error:
            raise DamagedCheckpoint(f"{path}: can't be read: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise DamagedCheckpoint(f"{path}: is truncated or corrupt: {error}.") from None

        version = data.get("format_version") if isinstance(data, dict) else None
        is_newer = isinstance(version, int) and version > FORMAT_VERSION
        if not is_intact:
            message = f"{path}: is corrupt: its checksum does not match."
            if is_newer:
                message += f" It gives format version {version}; this release reads up to {FORMAT_VERSION}."
            raise DamagedCheckpoint(message)
        try:
            return parse_record(Manifest, data, path, "checkpoint manifest", FORMAT_VERSION)
        except ConfigurationError as error:
            if is_newer:  # it is sound, so a resume must not pass over it
                raise
            raise DamagedCheckpoint(str(error)) from None


def _checksum(data: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(data, sort_keys=True, separators=(",", ":")).encode())


# Piece tables (`pieces.bin`).
#
# Listed in the manifest, the pieces of 1,000 tensors on 512 ranks would be half a million objects for every rank to
# parse. Instead a tensor with many pieces has a table with a fixed-size row for each: which span of the flattened
# tensor it lies in, and where in the file its description is. A reader scans the table as an array, and parses only the
# descriptions of the pieces that it needs.


def describe(piece: PieceEntry, shape: Shape, position: int) -> tuple[tuple[int, ...], bytes]:
    """Return the piece's table row, and its JSON description, which is to be written at byte `position`."""
    text = piece.model_dump_json().encode()
    span = span_of(piece.region, shape)
    return (span.start, span.stop, piece.region.numel, position, len(text), zlib.crc32(text)), text


@dataclass(eq=False)
class PieceTable(PieceIndex):
    """One tensor's pieces, read lazily from `pieces.bin`."""

    path: Path
    name: str
    info: TensorInfo
    entry: TableEntry
    open_piece: Callable[[PieceEntry], StoredPiece]

    def __len__(self) -> int:
        return self.entry.count

    def __getitem__(self, index: Any) -> Any:
        return _piece(self, index)

    def near(self, span: FlatRange) -> list[StoredPiece]:
        rows = _rows(self)
        indices = np.flatnonzero((rows["start"] < span.stop) & (rows["stop"] > span.start))
        return [self[index] for index in indices.tolist()]

    def is_complete(self) -> bool:
        rows = _rows(self)
        if np.any(rows["stop"] - rows["start"] != rows["numel"]):  # boxes with gaps, whose spans interleave
            return is_exact_cover([piece.region for piece in self], self.info.shape)
        # Ranges cover the tensor if each begins where the one before it ends.
        ends = np.append(0, rows["stop"])
        beginnings = np.append(rows["start"], self.info.numel)
        return bool(np.all(rows["numel"] > 0)) and np.array_equal(ends, beginnings)

    def read_rows(self) -> np.ndarray:
        data = self._read(self.entry.position, self.entry.count * ROW.itemsize, self.entry.checksum)
        return np.frombuffer(data, ROW)  # (pieces,), by start

    def read_entry(self, index: int) -> PieceEntry:
        position, length, checksum = _rows(self)[["position", "length", "checksum"]][index].tolist()
        try:
            return PieceEntry.model_validate_json(self._read(position, length, checksum))
        except ValidationError:
            raise self._corrupt() from None

    def read_piece(self, index: int) -> StoredPiece:
        start, stop, numel = _rows(self)[["start", "stop", "numel"]][index].tolist()
        piece = self.open_piece(self.read_entry(index))
        if span_of(piece.region, self.info.shape) != FlatRange(start, stop) or piece.region.numel != numel:
            raise self._corrupt()
        return piece

    def _read(self, position: int, length: int, checksum: int) -> bytes:
        data = read_bytes(self.path, position, length).numpy().tobytes()
        if zlib.crc32(data) != checksum:
            raise self._corrupt()
        return data

    def _corrupt(self) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self.path}: is corrupt: its table of '{self.name}' is not what was written.")


# A tensor is read in many chunks, one after another. Only the last few tables stay in memory.
_rows = lru_cache(maxsize=4)(PieceTable.read_rows)
_piece = lru_cache(maxsize=16)(PieceTable.read_piece)
