"""Reading a checkpoint. Every byte that is read is checked first."""

import re
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from accel.checkpoint.manifest import MANIFEST_NAME, PIECES_NAME, FileEntry, Manifest, PieceEntry, TensorEntry
from accel.checkpoint.piece_table import PieceTable
from accel.checkpoint.plausibility import manifest_fault, piece_fault
from accel.checkpoint.safetensors_file import read_bytes, read_metadata
from accel.checkpoint.state import StateReader
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource, dtype_named
from accel.common import outputs
from accel.common.errors import CheckpointError, DamagedCheckpoint


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(parent: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, oldest first."""
    found = [path for path in outputs.checkpoint_folders(parent) if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


class Checkpoint(StateReader):
    """An open checkpoint folder. Opening finds a file that is missing, truncated or another checkpoint's.

    Ranks that all open it can share the checking: each gives its `rank` and the `world_size`.
    """

    def __init__(self, folder: Path, rank: int = 0, world_size: int = 1) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        if fault := manifest_fault(self.manifest):
            raise self._implausible(fault)
        self._checked_files: set[str] = set()
        for name in list(self.manifest.files)[rank::world_size]:
            self._check_once(name)

        catalog = Catalog(ties=dict(self.manifest.ties))
        pieces = {}
        for name, tensor in self.manifest.tensors.items():
            catalog.tensors[name] = TensorInfo(tensor.shape, dtype_named(tensor.dtype))
            pieces[name] = self._open_pieces(name, catalog.tensors[name], tensor)
        super().__init__(TensorSource(str(folder), catalog, pieces), self.manifest.values)
        for name in list(catalog.tensors)[rank::world_size]:
            if not self.tensors.is_complete(name):
                raise DamagedCheckpoint(f"{folder}: the pieces of '{name}' don't make up the whole tensor.")

    def _open_pieces(self, name: str, info: TensorInfo, tensor: TensorEntry) -> Sequence[StoredPiece]:
        open_piece = partial(self._open_piece, name, info)
        if tensor.table:
            return PieceTable(self.folder / PIECES_NAME, name, info, tensor.table, open_piece)
        return [open_piece(piece) for piece in tensor.pieces]

    def _open_piece(self, name: str, info: TensorInfo, piece: PieceEntry) -> StoredPiece:
        if fault := piece_fault(self.manifest, info, piece):
            raise self._implausible(f"a piece of {name!r} {fault}")
        return StoredPiece(piece.region, partial(self._fetch, name, piece, info.dtype))

    def _implausible(self, fault: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self.folder / MANIFEST_NAME}: is corrupt: {fault}.")

    def _check_once(self, name: str) -> None:
        if name not in self._checked_files:
            self._check_file(self.folder / name, self.manifest.files[name])
            self._checked_files.add(name)

    def _check_file(self, path: Path, entry: FileEntry) -> None:
        if not path.is_file():
            raise DamagedCheckpoint(f"{path}: is missing; the checkpoint has {len(self.manifest.files)} files.")
        size = path.stat().st_size
        if size == entry.size and _header_checksum(path, entry) == entry.header_checksum:
            return
        try:
            metadata = read_metadata(path)
        except CheckpointError:
            metadata = {}
        if metadata.get("accel_checkpoint", self.manifest.id) != self.manifest.id:
            raise DamagedCheckpoint(f"{path}: belongs to another checkpoint.")
        if metadata.get("rank", "").isdecimal() and path.name != f"rank-{int(metadata['rank']):05d}.safetensors":
            raise DamagedCheckpoint(f"{path}: is a copy of rank {metadata['rank']}'s file.")
        if size < entry.size:
            raise DamagedCheckpoint(f"{path}: is truncated: it has {size:,} of {entry.size:,} bytes.")
        raise DamagedCheckpoint(f"{path}: is corrupt: its size or its header is not what was written.")

    def _fetch(self, name: str, piece: PieceEntry, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the piece. A checksum covers a whole block, so whole blocks are read."""
        self._check_once(piece.file)
        path = self.folder / piece.file
        block = self.manifest.block_bytes
        wanted = range(start * dtype.itemsize, stop * dtype.itemsize)
        blocks = range(wanted.start // block * block, wanted.stop, block)  # where each begins, in the piece's bytes
        size = min(len(blocks) * block, piece.region.numel * dtype.itemsize - blocks.start)
        data = read_bytes(path, piece.offset + blocks.start, size)
        view = data.numpy().data
        for index, at in enumerate(blocks):
            if zlib.crc32(view[index * block : (index + 1) * block]) != piece.checksums[at // block]:
                raise DamagedCheckpoint(f"{path}: is corrupt: a checksum of '{name}' does not match.")
        return data[wanted.start - blocks.start : wanted.stop - blocks.start].view(dtype)


def _header_checksum(path: Path, entry: FileEntry) -> int:
    return zlib.crc32(read_bytes(path, 0, entry.header_size).numpy().data)
