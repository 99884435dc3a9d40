"""Validating and reading a checkpoint: its own tensors, its shared frozen weights, and its base model's."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from accel.checkpoint.base import BasePlace
from accel.checkpoint.manifest import (
    MANIFEST_NAME,
    MODEL,
    PIECES_NAME,
    SET_ID_LENGTH,
    FileEntry,
    Manifest,
    PieceEntry,
    PieceTable,
    TensorEntry,
    frozen_prefix,
    rank_file_name,
)
from accel.checkpoint.quantized import marked_as_nf4
from accel.checkpoint.safetensors_file import can_hold, read_bytes, read_metadata
from accel.checkpoint.state import StateReader
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource, dtype_named, fits
from accel.common.errors import CheckpointError, DamagedCheckpoint
from accel.common.storage import outputs

_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 1 << 56
_MAX_BLOCK_BYTES = 1 << 28
_LARGEST_ITEM_BYTES = 8


# Manifest validation. A matching checksum shows only that a manifest is as it was written, not that it is valid.
#
# Each function returns a description of the fault, or an empty string.


def manifest_fault(manifest: Manifest) -> str:
    if not 0 < manifest.block_bytes <= _MAX_BLOCK_BYTES or manifest.block_bytes % _LARGEST_ITEM_BYTES:
        return f"block_bytes is {manifest.block_bytes}"
    if not manifest.files or manifest.world_size != len(manifest.files):
        return f"world_size is {manifest.world_size}, with {len(manifest.files)} files"
    for name, file in manifest.files.items():
        if not re.fullmatch(r"rank-[0-9]{5,9}\.safetensors", name):
            return f"it names {name!r}, a file that is not one of the checkpoint's"
        if not 0 < file.header_size <= file.size:
            return f"the header of {name} has {file.header_size:,} of its {file.size:,} bytes"

    stored = set(manifest.tensors)
    for set_id, names in (manifest.frozen or {}).items():
        if not re.fullmatch(f"[0-9a-f]{{{SET_ID_LENGTH}}}", set_id):
            return f"it names {set_id!r}, which is not a set of frozen weights"
        if twice := stored.intersection(names):
            return f"it holds {min(twice)!r} twice"
        stored.update(names)
    for alias, name in manifest.ties.items():
        if name not in stored or alias in stored:
            return f"{alias!r} can't be tied to {name!r}"

    bytes_left = sum(file.size for file in manifest.files.values())
    for name, tensor in manifest.tensors.items():
        if fault := _tensor_fault(tensor):
            return f"{name!r} {fault}"
        bytes_left -= TensorInfo(tensor.shape, dtype_named(tensor.dtype)).nbytes
        if bytes_left < 0:
            return f"{name!r} has shape {list(tensor.shape)}, for which the files have no room"
    return ""


def piece_fault(manifest: Manifest, info: TensorInfo, piece: PieceEntry) -> str:
    if piece.file not in manifest.files:
        return f"is in {piece.file!r}, a file that is not one of the checkpoint's"
    if not fits(piece.region, info.shape):
        return f"lies outside the shape {list(info.shape)}"
    file = manifest.files[piece.file]
    size = piece.region.numel * info.dtype.itemsize
    if not file.header_size <= piece.offset <= file.size - size:
        return f"lies outside the data of {piece.file}"
    if len(piece.checksums) != math.ceil(size / manifest.block_bytes):
        return f"has {len(piece.checksums)} checksums for {size:,} bytes"
    return ""


def _tensor_fault(tensor: TensorEntry) -> str:
    if len(tensor.shape) > _MAX_DIMENSIONS:
        return f"has {len(tensor.shape)} dimensions"
    # An empty tensor needs no room, but its other dimensions still have to be numbers that torch can hold.
    if min(tensor.shape, default=0) < 0 or math.prod(filter(None, tensor.shape)) > _MAX_ELEMENTS:
        return f"has shape {list(tensor.shape)}"
    try:
        is_known = can_hold(dtype_named(tensor.dtype)) or 0 in tensor.shape
    except CheckpointError:
        is_known = False
    if not is_known:
        return f"has type {tensor.dtype!r}"
    if tensor.table and tensor.pieces:
        return "has both a list and a table of pieces"
    return ""


# The tensors of one manifest. Every byte read is verified against a checksum.


class TensorFiles:
    """A manifest and the files that it lists, each with `prefix` before its name. Opening reads only the manifest."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder = folder
        self._prefix = prefix
        self._checked_files: set[str] = set()
        self.manifest = Manifest.read(folder, prefix)
        if fault := manifest_fault(self.manifest):
            raise self._implausible(fault)

        catalog = Catalog()
        pieces = {}
        for name, tensor in self.manifest.tensors.items():
            catalog.tensors[name] = TensorInfo(tensor.shape, dtype_named(tensor.dtype))
            pieces[name] = self._open_pieces(name, catalog.tensors[name], tensor)
        self.tensors = TensorSource(str(folder), catalog, pieces)

    @staticmethod
    def of_frozen_set(folder: Path, set_id: str, names: Iterable[str]) -> "TensorFiles":
        """Open a set of frozen weights, and check that it has these `names`."""
        files = TensorFiles(folder, frozen_prefix(set_id))
        if files.manifest.id != set_id or not files.manifest.tensors.keys() >= set(names):
            raise DamagedCheckpoint(f"{files.path_of(MANIFEST_NAME)}: belongs to another checkpoint.")
        return files

    def path_of(self, name: str) -> Path:
        return self._folder / (self._prefix + name)

    def check(self, rank: int = 0, world_size: int = 1) -> None:
        """Do this rank's share of checking that the files are intact and that the pieces cover each tensor."""
        for name in list(self.manifest.files)[rank::world_size]:
            self._check_file(name)
        for name in list(self.manifest.tensors)[rank::world_size]:
            if not self.tensors.is_complete(name):
                raise DamagedCheckpoint(f"{self._folder}: the pieces of '{name}' don't make up the whole tensor.")

    def entries(self, name: str) -> Iterator[PieceEntry]:
        """Iterate over the entries for a tensor's pieces, from the manifest or from the piece table."""
        pieces = self.tensors.pieces[name]
        if isinstance(pieces, PieceTable):
            return map(pieces.read_entry, range(len(pieces)))
        return iter(self.manifest.tensors[name].pieces)

    def _open_pieces(self, name: str, info: TensorInfo, tensor: TensorEntry) -> Sequence[StoredPiece]:
        open_piece = partial(self._open_piece, name, info)
        if tensor.table:
            return PieceTable(self.path_of(PIECES_NAME), name, info, tensor.table, open_piece)
        return [open_piece(piece) for piece in tensor.pieces]

    def _open_piece(self, name: str, info: TensorInfo, piece: PieceEntry) -> StoredPiece:
        if fault := piece_fault(self.manifest, info, piece):
            raise self._implausible(f"a piece of {name!r} {fault}")
        return StoredPiece(piece.region, partial(self._fetch, name, piece, info.dtype))

    def _implausible(self, fault: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self.path_of(MANIFEST_NAME)}: is corrupt: {fault}.")

    def _check_file(self, name: str) -> None:
        """Check a rank file's size and header, unless that was done before."""
        if name in self._checked_files:
            return
        entry = self.manifest.files[name]
        path = self.path_of(name)
        if not path.is_file():
            raise DamagedCheckpoint(f"{path}: is missing; the checkpoint has {len(self.manifest.files)} files.")
        size = path.stat().st_size
        if size == entry.size and _header_checksum(path, entry) == entry.header_checksum:
            self._checked_files.add(name)
            return

        # The file is not the right one. Its header may tell what it is instead.
        try:
            metadata = read_metadata(path)
        except CheckpointError:
            metadata = {}
        if metadata.get("accel_checkpoint", self.manifest.id) != self.manifest.id:
            raise DamagedCheckpoint(f"{path}: belongs to another checkpoint.")
        rank = metadata.get("rank", "")
        if rank.isdecimal() and name != rank_file_name(int(rank)):
            raise DamagedCheckpoint(f"{path}: is a copy of rank {rank}'s file.")
        if size < entry.size:
            raise DamagedCheckpoint(f"{path}: is truncated: it has {size:,} of {entry.size:,} bytes.")
        raise DamagedCheckpoint(f"{path}: is corrupt: its size or its header is not what was written.")

    def _fetch(self, name: str, piece: PieceEntry, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
        """Read elements `start` to `stop` of the piece. A checksum covers a whole block, so whole blocks are read."""
        self._check_file(piece.file)
        path = self.path_of(piece.file)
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


# Whole checkpoints.


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(parent: Path) -> list[Path]:
    """List the checkpoints in a run's `checkpoints` folder, oldest first."""
    found = [path for path in outputs.checkpoint_folders(parent) if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


class Checkpoint(StateReader):
    """An open checkpoint folder. Opening finds a file that is missing, truncated or another checkpoint's.

    Ranks that all open it can share the checking: each gives its `rank` and the `world_size`. A base is looked for
    when one of its tensors is first read: at `base_place`, or else where it was when the checkpoint was written.
    """

    def __init__(self, folder: Path, rank: int = 0, world_size: int = 1, base_place: BasePlace | None = None) -> None:
        own = TensorFiles(folder)
        own.check(rank, world_size)
        self.folder = folder
        self.manifest = own.manifest
        self.base = self.manifest.base.moved_to(base_place) if self.manifest.base else None

        tensors = own.tensors
        for set_id, names in (self.manifest.frozen or {}).items():
            frozen = TensorFiles.of_frozen_set(folder, set_id, names)
            frozen.check(rank, world_size)
            tensors |= frozen.tensors.only(set(names))
        catalog = Catalog(tensors.catalog.tensors, dict(self.manifest.ties))
        catalog = marked_as_nf4(catalog, self.manifest.nf4 or (), str(folder))
        tensors = TensorSource(str(folder), catalog, tensors.pieces)
        if self.base:
            tensors |= self.base.open(str(folder)).renamed(lambda name: MODEL + name)
        super().__init__(tensors, self.manifest.values)
