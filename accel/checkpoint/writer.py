"""Writing a checkpoint: each rank its own file, then one rename that makes the whole appear."""

import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accel.checkpoint.manifest import BLOCK_BYTES, MANIFEST_NAME, FileEntry, PieceEntry
from accel.checkpoint.parts import join_parts, write_part
from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.safetensors_file import bytes_of, plan_file
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import TensorInfo
from accel.common import outputs
from accel.common.errors import CheckpointError, TrainingError
from accel.common.files import staging_path, sync
from accel.common.ranks import Ranks

_REPLACED = ".replaced"


def write_checkpoint(
    folder: Path,
    state: CheckpointState,
    ranks: Ranks,
    before_commit: Callable[[Checkpoint], None] | None = None,
    keep: bool = True,
) -> None:
    """Collective. If any rank fails, all raise a `TrainingError` and nothing is left behind.

    The first rank calls `before_commit` with the finished checkpoint before it appears; with `keep` false it never
    does.
    """
    identifier, staging_name = ranks.broadcast([uuid.uuid4().hex, staging_path(folder).name])
    staging = folder.with_name(staging_name)

    def write() -> None:
        with _reporting(folder, ranks.rank):
            with suppress(FileExistsError):  # another node has made it, and this one's NFS cache still denies it
                staging.mkdir(parents=True, exist_ok=True)
            _write_rank_file(staging, state, ranks.rank, identifier)

    def commit() -> None:
        with _reporting(folder, ranks.rank):
            manifest = join_parts(staging, ranks.size, identifier)
            (staging / MANIFEST_NAME).write_bytes(manifest.to_bytes())
            checkpoint = Checkpoint(staging)  # proves that the ranks' files are all here and make up every tensor
            if before_commit:
                before_commit(checkpoint)
            if keep:
                sync(staging / MANIFEST_NAME)
                sync(staging)
                _replace(staging, folder)

    try:
        ranks.together(write)
        ranks.on_first(commit)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def remove_checkpoint(folder: Path) -> None:
    outputs.delete_checkpoint(folder)


def clean_up(parent: Path) -> None:
    """Undo what a killed writer left in `parent`."""
    for aside in outputs.checkpoint_folders(parent):
        if aside.suffix != _REPLACED:
            continue
        folder = aside.with_suffix("")
        if folder.exists():
            _retire(aside, folder)
        else:
            aside.rename(folder)
    outputs.delete_leftovers(parent)


@contextmanager
def _reporting(folder: Path, rank: int) -> Iterator[None]:
    try:
        yield
    except (OSError, CheckpointError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise TrainingError(f"{folder}: rank {rank} could not save: {cause}. Earlier checkpoints are kept.") from None


def _write_rank_file(folder: Path, state: CheckpointState, rank: int, identifier: str) -> None:
    """The rank's tensors, and its part of the manifest."""
    name = f"rank-{rank:05d}.safetensors"
    pieces = {}
    for index, piece in enumerate(state.pieces):
        pieces[piece.name if piece.name not in pieces else f"{piece.name}#{index}"] = piece
    infos = {
        key: TensorInfo(tuple(piece.tensor.shape), state.catalog[piece.name].dtype) for key, piece in pieces.items()
    }
    header, order = plan_file(infos, {"accel_checkpoint": identifier, "rank": str(rank)})
    entries = []
    with open(folder / name, "wb") as file:
        file.write(header)
        for key in order:
            piece = pieces[key]
            data = bytes_of(piece.tensor.to(infos[key].dtype))
            offset = file.tell()
            checksums = []
            for start in range(0, len(data), BLOCK_BYTES):
                block = data[start : start + BLOCK_BYTES]
                checksums.append(zlib.crc32(block))
                file.write(block)
            entries.append((piece.name, PieceEntry(file=name, offset=offset, region=piece.region, checksums=checksums)))
        file.flush()
        os.fsync(file.fileno())
        written = FileEntry(size=file.tell(), header_size=len(header), header_checksum=zlib.crc32(header))
    write_part(folder, rank, state, {name: written}, entries)


def _replace(staging: Path, folder: Path) -> None:
    aside = folder.with_name(folder.name + _REPLACED)
    if folder.exists():  # the same step, saved before its epoch's validation and again after it
        folder.rename(aside)
    staging.rename(folder)
    sync(folder.parent)
    if aside.exists():
        _retire(aside, folder)


def _retire(old: Path, successor: Path) -> None:
    """Delete a checkpoint that was replaced. What the user kept in its folder stays where they put it."""
    outputs.delete_checkpoint(old)
    if old.is_dir():
        for path in list(old.iterdir()):
            path.rename(successor / path.name)
        old.rmdir()
