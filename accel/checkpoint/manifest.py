"""`manifest.json`: what a checkpoint holds and where. docs/checkpoints.md describes each field."""

import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BaseRecord
from accel.checkpoint.regions import Region
from accel.common.errors import ConfigurationError, DamagedCheckpoint
from accel.common.files import parse_record

FORMAT_VERSION = 3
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


def rank_file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def frozen_prefix(set_id: str) -> str:
    """What the names of a set of frozen weights' files begin with."""
    return f"frozen-{set_id}-"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class PieceEntry(_Record):
    file: str
    offset: int
    region: Region
    checksums: list[int]
    """CRC-32 of each block of the piece, so that a reader can check the part that it needs."""


class TableEntry(_Record):
    """Where in `pieces.bin` a tensor's table is."""

    position: NonNegativeInt
    count: PositiveInt
    checksum: int


class TensorEntry(_Record):
    shape: tuple[int, ...]
    dtype: str
    pieces: list[PieceEntry]
    table: TableEntry | None = None
    """In place of `pieces`, if they are many. Since version 2."""


class FileEntry(_Record):
    size: int
    header_size: int
    header_checksum: int


class Manifest(_Record):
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
    """By the id of a set of frozen weights in the same folder, the tensors that are read from it. Since version 3."""
    base: BaseRecord | None = None
    """Since version 3."""
    adapter: Adapter | None = None
    """Since version 3."""

    def referring_to(
        self, frozen: dict[str, list[str]], base: BaseRecord | None, adapter: Adapter | None
    ) -> "Manifest":
        """Without any of these the version stays as it is, so that earlier releases can read the checkpoint."""
        if not (frozen or base or adapter):
            return self
        return self.model_copy(update={"format_version": 3, "frozen": frozen or None, "base": base, "adapter": adapter})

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
