"""`manifest.json`: what a checkpoint holds and where. docs/checkpoints.md describes each field."""

import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from accel.checkpoint.regions import Region
from accel.common.errors import ConfigurationError, DamagedCheckpoint
from accel.common.files import parse_record

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
MAX_MANIFEST_BYTES = 1 << 31
BLOCK_BYTES = 1 << 20

# How tensors and values are named.
MODEL = "model/"
EXTRA_STATE = "model_extra_state/"
OPTIMIZER = "optimizer/"
GROUPS = "optimizer_groups"
GROUP_OF = "optimizer_group_of/"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class PieceEntry(_Record):
    file: str
    offset: int
    region: Region
    checksums: list[int]
    """CRC-32 of each block of the piece, so that a reader can check the part that it needs."""


class TensorEntry(_Record):
    shape: tuple[int, ...]
    dtype: str
    pieces: list[PieceEntry]


class FileEntry(_Record):
    size: int
    header_size: int
    header_checksum: int


class Contents(_Record):
    """One rank's part of a manifest."""

    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]
    ties: dict[str, str]
    values: dict[str, Any]


class Manifest(Contents):
    format_version: int = FORMAT_VERSION
    id: str
    """Also in each file's header, which tells a file of another checkpoint from a damaged one."""
    created: float
    world_size: int
    block_bytes: int = BLOCK_BYTES

    def to_bytes(self) -> bytes:
        data = self.model_dump(mode="json")
        return json.dumps({"format_version": self.format_version, "checksum": _checksum(data), **data}).encode()

    @staticmethod
    def read(folder: Path) -> "Manifest":
        path = folder / MANIFEST_NAME
        try:
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise DamagedCheckpoint(f"{path}: is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes.")
            data = json.loads(path.read_bytes())
        except OSError as error:
            raise DamagedCheckpoint(f"{path}: can't be read: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise DamagedCheckpoint(f"{path}: is truncated or corrupt: {error}.") from None
        if not isinstance(data, dict) or data.pop("checksum", None) != _checksum(data):
            version = data.get("format_version") if isinstance(data, dict) else FORMAT_VERSION
            hint = ""
            if version != FORMAT_VERSION:
                hint = f" It gives format version {version}; this release reads up to {FORMAT_VERSION}."
            raise DamagedCheckpoint(f"{path}: is corrupt: its checksum does not match.{hint}")
        manifest = parse_record(Manifest, data, path, "checkpoint manifest", FORMAT_VERSION)
        named = {piece.file for entry in manifest.tensors.values() for piece in entry.pieces}
        if not named <= manifest.files.keys() or any(Path(name).name != name for name in manifest.files):
            raise ConfigurationError(f"{path}: names a file that is not one of the checkpoint's.")
        return manifest


def _checksum(data: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(data, sort_keys=True, separators=(",", ":")).encode())
