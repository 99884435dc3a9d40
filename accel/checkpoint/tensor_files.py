"""Reading the tensors that one manifest describes. Every byte that is read is checked first."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from accel.checkpoint.manifest import (
    MANIFEST_NAME,
    PIECES_NAME,
    FileEntry,
    Manifest,
    PieceEntry,
    TensorEntry,
    frozen_prefix,
    rank_file_name,
)
from accel.checkpoint.piece_table import PieceTable
from accel.checkpoint.plausibility import manifest_fault, piece_fault
from accel.checkpoint.safetensors_file import read_bytes, read_metadata
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource, dtype_named
from accel.common.errors import CheckpointError, DamagedCheckpoint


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
        """The set of frozen weights that is to have these `names`."""
        files = TensorFiles(folder, frozen_prefix(set_id))
        if files.manifest.id != set_id or not files.manifest.tensors.keys() >= set(names):
            raise DamagedCheckpoint(f"{files.path_of(MANIFEST_NAME)}: belongs to another checkpoint.")
        return files

    def path_of(self, name: str) -> Path:
        return self._folder / (self._prefix + name)

    def check(self, rank: int = 0, world_size: int = 1) -> None:
        """This rank's share of checking that the files are there, and that the pieces make up each tensor."""
        for name in list(self.manifest.files)[rank::world_size]:
            self._check_once(name)
        for name in list(self.manifest.tensors)[rank::world_size]:
            if not self.tensors.is_complete(name):
                raise DamagedCheckpoint(f"{self._folder}: the pieces of '{name}' don't make up the whole tensor.")

    def entries(self, name: str) -> Iterator[PieceEntry]:
        """What the manifest, or its table, says of each piece of a tensor."""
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

    def _check_once(self, name: str) -> None:
        if name not in self._checked_files:
            self._check_file(name, self.manifest.files[name])
            self._checked_files.add(name)

    def _check_file(self, name: str, entry: FileEntry) -> None:
        path = self.path_of(name)
        if not path.is_file():
            raise DamagedCheckpoint(f"{path}: is missing; the checkpoint has {len(self.manifest.files)} files.")
        size = path.stat().st_size
        if size == entry.size and _header_checksum(path, entry) == entry.header_checksum:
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
        """Elements `start` to `stop` of the piece. A checksum covers a whole block, so whole blocks are read."""
        self._check_once(piece.file)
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
