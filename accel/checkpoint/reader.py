"""Reading a checkpoint. Every byte that is read is checked first."""

import re
import zlib
from functools import partial
from pathlib import Path

import torch

from accel.checkpoint.manifest import FileEntry, Manifest, PieceEntry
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
    """An open checkpoint folder. Opening finds a file that is missing, truncated or another checkpoint's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        for name, entry in self.manifest.files.items():
            self._check_file(folder / name, entry)
        catalog, pieces = Catalog(ties=dict(self.manifest.ties)), {}
        for name, tensor in self.manifest.tensors.items():
            info = catalog.tensors[name] = TensorInfo(tensor.shape, dtype_named(tensor.dtype))
            pieces[name] = [StoredPiece(p.region, partial(self._fetch, name, p, info.dtype)) for p in tensor.pieces]
        super().__init__(TensorSource(str(folder), catalog, pieces).check_complete(), self.manifest.values)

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
        path, block = self.folder / piece.file, self.manifest.block_bytes
        start, stop = start * dtype.itemsize, stop * dtype.itemsize
        first = start // block * block
        last = min(-(-stop // block) * block, piece.region.numel * dtype.itemsize)
        data = read_bytes(path, piece.offset + first, last - first)
        view = data.numpy().data
        for at in range(first, last, block):
            if [zlib.crc32(view[at - first : at - first + block])] != piece.checksums[at // block : at // block + 1]:
                raise DamagedCheckpoint(f"{path}: is corrupt: a checksum of '{name}' does not match.")
        return data[start - first : stop - first].view(dtype)


def _header_checksum(path: Path, entry: FileEntry) -> int:
    return zlib.crc32(read_bytes(path, 0, entry.header_size).numpy().data)
