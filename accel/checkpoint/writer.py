"""Writing a checkpoint: each rank its own file, then one rename that makes the whole appear."""

import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accel.checkpoint import frozen_sets
from accel.checkpoint.manifest import (
    BLOCK_BYTES,
    MANIFEST_NAME,
    SET_ID_LENGTH,
    FileEntry,
    Manifest,
    PieceEntry,
    frozen_prefix,
    rank_file_name,
)
from accel.checkpoint.parts import join_parts, write_part
from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.safetensors_file import bytes_of, plan_file
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import Piece, TensorInfo
from accel.common import outputs
from accel.common.errors import CheckpointError, TrainingError
from accel.common.files import atomic_file, staging_path, sync
from accel.common.ranks import Ranks

_REPLACED = ".replaced"


def write_checkpoint(
    folder: Path,
    state: CheckpointState,
    ranks: Ranks,
    before_commit: Callable[[Checkpoint], None] | None = None,
    keep: bool = True,
    earlier: Path | None = None,
) -> None:
    """Collective. If any rank fails, all raise a `TrainingError` and nothing is left behind.

    The first rank calls `before_commit` with the finished checkpoint before it appears; with `keep` false it never
    does. Frozen weights that the `earlier` checkpoint has are not written again.
    """
    identifier, staging_name = ranks.broadcast([uuid.uuid4().hex, staging_path(folder).name])
    staging = folder.with_name(staging_name)

    shared_sets = frozen_sets.find_unchanged(state, earlier, ranks)
    unwritten = state.frozen.difference(*shared_sets.values())
    new_id = identifier[:SET_ID_LENGTH]
    new_sets = {new_id: sorted(unwritten)} if unwritten else {}

    def write() -> None:
        with _reporting(folder, ranks.rank):
            _make_folder(staging)
            _write_rank_file(staging, state.without(state.frozen), ranks.rank, identifier)
            if unwritten:
                _write_rank_file(staging, state.only(unwritten), ranks.rank, new_id, frozen_prefix(new_id))
            if earlier:
                frozen_sets.take_over(shared_sets, earlier, staging, ranks)

    def commit() -> None:
        with _reporting(folder, ranks.rank):
            if unwritten:
                _finish_frozen_set(staging, ranks.size, new_id)
            manifest = join_parts(staging, ranks.size, identifier)
            manifest = manifest.referring_to(shared_sets | new_sets, state.base, state.adapter)
            (staging / MANIFEST_NAME).write_bytes(manifest.to_bytes())
            checkpoint = Checkpoint(staging)  # proves that the ranks' files are all here and make up every tensor
            if before_commit:
                before_commit(checkpoint)
            if keep:
                sync(staging / MANIFEST_NAME)
                sync(staging)
                _replace(staging, folder)

    _write_and_commit(write, commit, staging, ranks)


def replace_frozen_set(folder: Path, old_id: str, tensors: CheckpointState, ranks: Ranks) -> None:
    """Collective. Give a checkpoint a new set of `tensors`, in place of one that it has. A crash leaves the old."""
    new_id, staging_name = ranks.broadcast([uuid.uuid4().hex[:SET_ID_LENGTH], staging_path(folder).name])
    staging = folder.with_name(staging_name)

    def write() -> None:
        with _reporting(folder, ranks.rank):
            _make_folder(staging)
            _write_rank_file(staging, tensors, ranks.rank, new_id, frozen_prefix(new_id))

    def commit() -> None:
        with _reporting(folder, ranks.rank):
            _finish_frozen_set(staging, ranks.size, new_id)
            for path in outputs.checkpoint_files(staging):
                path.rename(folder / path.name)

            manifest = Manifest.read(folder)
            sets = dict(manifest.frozen or {})
            sets[new_id] = sets.pop(old_id)
            with atomic_file(folder / MANIFEST_NAME) as file:
                file.write(manifest.referring_to(sets, manifest.base, manifest.adapter).to_bytes())

            old = [path for path in outputs.checkpoint_files(folder) if path.name.startswith(frozen_prefix(old_id))]
            outputs.delete(old, within=folder)

    _write_and_commit(write, commit, staging, ranks)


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


def _write_and_commit(write: Callable[[], None], commit: Callable[[], None], staging: Path, ranks: Ranks) -> None:
    try:
        ranks.together(write)
        ranks.on_first(commit)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _reporting(folder: Path, rank: int) -> Iterator[None]:
    try:
        yield
    except (OSError, CheckpointError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise TrainingError(f"{folder}: rank {rank} could not save: {cause}. Earlier checkpoints are kept.") from None


def _make_folder(path: Path) -> None:
    with suppress(FileExistsError):  # another node has made it, and this one's NFS cache still denies it
        path.mkdir(parents=True, exist_ok=True)


def _write_rank_file(folder: Path, state: CheckpointState, rank: int, identifier: str, prefix: str = "") -> None:
    """The rank's tensors, and its part of the manifest."""
    name = rank_file_name(rank)
    pieces = _by_key(state.pieces)
    infos = {}
    for key, piece in pieces.items():
        infos[key] = TensorInfo(tuple(piece.tensor.shape), state.catalog[piece.name].dtype)
    header, order = plan_file(infos, {"accel_checkpoint": identifier, "rank": str(rank)})

    entries = []
    with open(folder / (prefix + name), "wb") as file:
        file.write(header)
        for key in order:
            piece = pieces[key]
            data = bytes_of(piece.tensor.to(infos[key].dtype))
            offset = file.tell()
            checksums = []
            # A block is still in the processor's cache when it is written.
            for start in range(0, len(data), BLOCK_BYTES):
                block = data[start : start + BLOCK_BYTES]
                checksums.append(zlib.crc32(block))
                file.write(block)
            entry = PieceEntry(file=name, offset=offset, region=piece.region, checksums=checksums)
            entries.append((piece.name, entry))
        file.flush()
        os.fsync(file.fileno())
        written = FileEntry(size=file.tell(), header_size=len(header), header_checksum=zlib.crc32(header))
    write_part(folder, rank, state, {name: written}, entries, prefix)


def _by_key(pieces: list[Piece]) -> dict[str, Piece]:
    """By their keys in the file: the tensor's name, with a number if the rank has several pieces of it."""
    keyed: dict[str, Piece] = {}
    for index, piece in enumerate(pieces):
        key = f"{piece.name}#{index}" if piece.name in keyed else piece.name
        keyed[key] = piece
    return keyed


def _finish_frozen_set(folder: Path, world_size: int, set_id: str) -> None:
    prefix = frozen_prefix(set_id)
    manifest = join_parts(folder, world_size, set_id, prefix)
    with atomic_file(folder / (prefix + MANIFEST_NAME)) as file:
        file.write(manifest.to_bytes())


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
