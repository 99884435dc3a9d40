"""Writing a checkpoint: each rank's file, the frozen weights that a run writes once, and the commit of the folder."""

import itertools
import json
import os
import shutil
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from accel.checkpoint.manifest import (
    BLOCK_BYTES,
    MANIFEST_NAME,
    PIECES_NAME,
    ROW,
    SET_ID_LENGTH,
    FileEntry,
    Manifest,
    PieceEntry,
    TableEntry,
    TensorEntry,
    describe,
    frozen_prefix,
    rank_file_name,
)
from accel.checkpoint.quantized import nf4_names
from accel.checkpoint.reader import Checkpoint, TensorFiles
from accel.checkpoint.safetensors_file import bytes_of, plan_file
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import (
    CHUNK_BYTES,
    Piece,
    Region,
    TensorInfo,
    TensorSource,
    as_flat_range,
    cut_range,
    dtype_name,
)
from accel.common.errors import CheckpointError, ConfigurationError, DamagedCheckpoint, TrainingError
from accel.common.ranks import Ranks
from accel.common.storage import outputs
from accel.common.storage.files import atomic_file, staging_path, sync

MOST_LISTED_PIECES = 8
"""A tensor with more pieces gets a piece table instead of a list in the manifest."""

_REPLACED = ".replaced"


# Frozen weights, which a run writes once.
#
# They are not in a checkpoint's rank files, but in *sets* beside them: each has rank files and a manifest of its own,
# under names that start with `frozen-<id>-`. The next checkpoint reuses a set through hard links, so each folder is
# self-contained, and deleting one doesn't affect the others.
#
# Before a tensor is reused, the ranks read it back and compare it with their own copy, whatever parallel layout wrote
# it. A tensor that differs, through a callback or through damage on the disk, goes into a new set.


Sets = dict[str, list[str]]
"""Maps a set's id to the names of the tensors that a checkpoint reads from it."""


def find_unchanged(state: CheckpointState, earlier: Path | None, ranks: Ranks) -> Sets:
    """Collective. Find the frozen tensors that the `earlier` checkpoint holds intact and unchanged."""
    if earlier is None or not state.frozen:
        return {}
    try:
        sets = _unchanged_here(state, earlier, ranks)
    except ConfigurationError:  # it is gone, or damaged: that is no reason not to save
        sets = {}

    names = sorted(state.frozen)
    unchanged = {name for members in sets.values() for name in members}
    objections = ranks.sum([name not in unchanged for name in names])
    agreed = {name for name, count in zip(names, objections, strict=True) if not count}
    return {set_id: kept for set_id, members in sets.items() if (kept := [name for name in members if name in agreed])}


def link_sets(sets: Sets, earlier: Path, folder: Path, ranks: Ranks) -> None:
    """Link or copy this rank's share of the sets' files into `folder`."""
    for set_id, names in sets.items():
        files = TensorFiles.of_frozen_set(earlier, set_id, names)
        for name in list(files.manifest.files)[ranks.rank :: ranks.size]:
            _link(files.path_of(name), folder)
        if ranks.rank == 0:
            # These are copied: with its own checksums, a checkpoint can be repaired when shared data is damaged.
            for path in filter(Path.exists, map(files.path_of, (MANIFEST_NAME, PIECES_NAME))):
                _copy(path, folder)


def holds_piece(source: TensorSource, piece: Piece, info: TensorInfo) -> bool:
    """Return whether `source` has a bitwise copy of the piece. `info` describes the whole tensor."""
    if piece.name not in source.catalog or source.catalog[piece.name] != info:
        return False
    for region, held in _in_chunks(piece, info):
        stored = source.read(piece.name, region)
        if bytes_of(stored).tobytes() != bytes_of(held.to(info.dtype)).tobytes():
            return False
    return True


def _unchanged_here(state: CheckpointState, earlier: Path, ranks: Ranks) -> Sets:
    """Find the unchanged frozen tensors, judging only by this rank's pieces."""
    sets = {}
    for set_id, names in (Manifest.read(earlier).frozen or {}).items():
        try:
            files = TensorFiles.of_frozen_set(earlier, set_id, names)
            files.check(ranks.rank, ranks.size)
            unchanged = set(state.frozen.intersection(names))
            for piece in state.pieces:
                if piece.name in unchanged and not holds_piece(files.tensors, piece, state.catalog[piece.name]):
                    unchanged.remove(piece.name)
        except DamagedCheckpoint:  # no part of a damaged set is handed on
            continue
        sets[set_id] = sorted(unchanged)
    return sets


def _in_chunks(piece: Piece, info: TensorInfo) -> Iterator[tuple[Region, torch.Tensor]]:
    flat = as_flat_range(piece.region, info.shape)
    if flat is None:
        yield piece.region, piece.tensor
        return
    elements = piece.tensor.reshape(-1)
    for part in cut_range(flat.start, flat.stop, CHUNK_BYTES // info.dtype.itemsize):
        yield part, elements[part.start - flat.start : part.stop - flat.start]


def _link(path: Path, folder: Path) -> None:
    try:
        os.link(os.path.realpath(path), folder / path.name)
    except OSError:  # the file system has no hard links, or no more of them for this file
        _copy(path, folder)


def _copy(path: Path, folder: Path) -> None:
    shutil.copyfile(path, folder / path.name)
    sync(folder / path.name)


# Building the manifest from each rank's part.
#
# A rank leaves its part as a file in the checkpoint's folder, and only rank 0 reads them. A part has three paragraphs:
# a line of JSON for each entry of the manifest; a line with the tensor's name for each piece; and the pieces' rows and
# descriptions. Most ranks have nearly the same lines, so rank 0 parses each distinct line once. It sorts the rows as
# one array, and copies the descriptions unparsed.


def write_part(
    folder: Path,
    rank: int,
    state: CheckpointState,
    files: dict[str, FileEntry],
    pieces: Sequence[tuple[str, PieceEntry]],
    prefix: str = "",
) -> None:
    rows = np.empty(len(pieces), ROW)
    descriptions = bytearray()
    for index, (name, piece) in enumerate(pieces):
        rows[index], text = describe(piece, state.catalog[name].shape, len(descriptions))
        descriptions += text
    sections: dict[str, dict[str, Any]] = {
        "files": {name: entry.model_dump() for name, entry in files.items()},
        "tensors": {name: [info.shape, dtype_name(info.dtype)] for name, info in state.catalog.tensors.items()},
        "ties": state.catalog.ties,
        "values": state.values,
    }
    entries = [[section, name, item] for section, items in sections.items() for name, item in items.items()]
    names = [state.catalog.ties.get(name, name) for name, _ in pieces]
    paragraphs = [_lines(entries), _lines(names), rows.tobytes() + descriptions]
    _part_path(folder, prefix, rank).write_bytes(b"\n\n".join(paragraphs))


def join_parts(folder: Path, world_size: int, identifier: str, prefix: str = "") -> Manifest:
    """Turn the parts in `folder` into a manifest, and into `pieces.bin` if a tensor needs a table."""
    joined = _Joined()
    for rank in range(world_size):
        path = _part_path(folder, prefix, rank)
        joined.add(path.read_bytes())
        path.unlink()

    sections = joined.sections()
    rows = joined.rows_by_tensor()
    tables: dict[str, TableEntry] = {}
    large = {name: table for name, table in rows.items() if len(table) > MOST_LISTED_PIECES}
    if large:
        with atomic_file(folder / (prefix + PIECES_NAME)) as file:
            file.write(joined.descriptions)
            tables = {name: _write_table(file, table) for name, table in large.items()}

    tensors = {}
    for name, (shape, dtype) in sections["tensors"].items():
        listed = joined.pieces(rows[name]) if name in rows and name not in tables else []
        tensors[name] = TensorEntry(shape=shape, dtype=dtype, pieces=listed, table=tables.get(name))
    return Manifest(
        id=identifier,
        created=time.time(),
        world_size=world_size,
        files=sections["files"],
        tensors=tensors,
        ties=sections["ties"],
        values=sections["values"],
    )


class _Joined:
    """The manifest parts merged so far. Where several have an entry of the same name, the lowest rank's wins."""

    def __init__(self) -> None:
        self.descriptions = bytearray()
        self._entries: dict[bytes, None] = {}  # a set that keeps its order
        self._numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)  # by a tensor's name, as JSON
        self._rows: list[np.ndarray] = []
        self._owners: list[np.ndarray] = []  # for each row, its tensor's number

    def add(self, part: bytes) -> None:
        entries, names, rest = part.split(b"\n\n", 2)
        self._entries.update(dict.fromkeys(entries.splitlines()))
        owners = np.fromiter(map(self._numbers.__getitem__, names.splitlines()), np.int64)
        rows = np.frombuffer(rest, ROW, len(owners)).copy()
        # A part counts from its own first description, which will come after those of the earlier ranks.
        rows["position"] += len(self.descriptions)
        self.descriptions += rest[rows.nbytes :]
        self._rows.append(rows)
        self._owners.append(owners)

    def sections(self) -> dict[str, dict[str, Any]]:
        sections: dict[str, dict[str, Any]] = defaultdict(dict)
        for section, name, item in map(json.loads, self._entries):
            sections[section].setdefault(name, item)
        return sections

    def rows_by_tensor(self) -> dict[str, np.ndarray]:
        """Return each tensor's table rows, sorted by their start."""
        rows = np.concatenate(self._rows)  # (pieces,)
        owners = np.concatenate(self._owners)  # (pieces,)
        rows = rows[np.lexsort((rows["start"], owners))]
        ends = np.cumsum(np.bincount(owners, minlength=len(self._numbers)))  # (tensors,)
        names = map(json.loads, self._numbers)
        tables = np.split(rows, ends)[:-1]  # nothing follows the last end
        return dict(zip(names, tables, strict=True))

    def pieces(self, rows: np.ndarray) -> list[PieceEntry]:
        places = rows[["position", "length"]].tolist()
        return [PieceEntry.model_validate_json(self.descriptions[at : at + length]) for at, length in places]


def _write_table(file: BinaryIO, rows: np.ndarray) -> TableEntry:
    data = rows.tobytes()
    entry = TableEntry(position=file.tell(), count=len(rows), checksum=zlib.crc32(data))
    file.write(data)
    return entry


def _lines(items: Sequence[Any]) -> bytes:
    return "\n".join(map(json.dumps, items)).encode()


def _part_path(folder: Path, prefix: str, rank: int) -> Path:
    return folder / f"{prefix}part-{rank:05d}"


# Writing a checkpoint: each rank writes its own file, then one rename commits the whole folder atomically.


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

    shared_sets = find_unchanged(state, earlier, ranks)
    unwritten = state.frozen.difference(*shared_sets.values())
    new_id = identifier[:SET_ID_LENGTH]
    new_sets = {new_id: sorted(unwritten)} if unwritten else {}

    def write() -> None:
        _write_rank_file(staging, state.without(state.frozen), ranks.rank, identifier)
        if unwritten:
            _write_rank_file(staging, state.only(unwritten), ranks.rank, new_id, frozen_prefix(new_id))
        if earlier:
            link_sets(shared_sets, earlier, staging, ranks)

    def commit() -> None:
        if unwritten:
            _finish_frozen_set(staging, ranks.size, new_id)
        references = {
            "frozen": (shared_sets | new_sets) or None,
            "base": state.base,
            "adapter": state.adapter,
            "nf4": nf4_names(state.catalog) or None,
        }
        manifest = join_parts(staging, ranks.size, identifier).model_copy(update=references)
        (staging / MANIFEST_NAME).write_bytes(manifest.to_bytes())
        checkpoint = Checkpoint(staging)  # proves that the ranks' files are all here and make up every tensor
        if before_commit:
            before_commit(checkpoint)
        if keep:
            sync(staging / MANIFEST_NAME)
            sync(staging)
            _replace(staging, folder)

    _write_and_commit(write, commit, folder, staging, ranks)


def replace_frozen_set(folder: Path, old_id: str, tensors: CheckpointState, ranks: Ranks) -> None:
    """Collective. Give a checkpoint a new set of `tensors`, in place of one that it has. A crash leaves the old."""
    new_id, staging_name = ranks.broadcast([uuid.uuid4().hex[:SET_ID_LENGTH], staging_path(folder).name])
    staging = folder.with_name(staging_name)

    def write() -> None:
        _write_rank_file(staging, tensors, ranks.rank, new_id, frozen_prefix(new_id))

    def commit() -> None:
        _finish_frozen_set(staging, ranks.size, new_id)
        for path in outputs.checkpoint_files(staging):
            path.rename(folder / path.name)

        manifest = Manifest.read(folder)
        sets = dict(manifest.frozen or {})
        sets[new_id] = sets.pop(old_id)
        with atomic_file(folder / MANIFEST_NAME) as file:
            file.write(manifest.model_copy(update={"frozen": sets}).to_bytes())

        old = [path for path in outputs.checkpoint_files(folder) if path.name.startswith(frozen_prefix(old_id))]
        outputs.delete(old, within=folder)

    _write_and_commit(write, commit, folder, staging, ranks)


def remove_checkpoint(folder: Path) -> None:
    outputs.delete_checkpoint(folder)


def clean_up(parent: Path) -> None:
    """Undo what a killed writer left in `parent`."""
    for aside in outputs.checkpoint_folders(parent):
        if aside.suffix != _REPLACED:
            continue
        folder = aside.with_suffix("")
        if folder.exists():
            _delete_replaced(aside, folder)
        else:
            aside.rename(folder)
    outputs.delete_leftovers(parent)


def _write_and_commit(
    write: Callable[[], None], commit: Callable[[], None], folder: Path, staging: Path, ranks: Ranks
) -> None:
    """Collective. Run `write` on every rank, then `commit` on the first. If either fails anywhere, all ranks raise."""

    def attempt(action: Callable[[], None]) -> None:
        try:
            action()
        except (OSError, CheckpointError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            message = f"{folder}: rank {ranks.rank} could not save: {cause}. Earlier checkpoints are kept."
            raise TrainingError(message) from None

    try:
        ranks.together(lambda: attempt(write))
        ranks.on_first(lambda: attempt(commit))
    finally:
        if ranks.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _write_rank_file(folder: Path, state: CheckpointState, rank: int, identifier: str, prefix: str = "") -> None:
    """Write the rank's tensors, and its part of the manifest."""
    with suppress(FileExistsError):  # another node has made it, and this one's NFS cache still denies it
        folder.mkdir(parents=True, exist_ok=True)
    name = rank_file_name(rank)
    pieces: dict[str, Piece] = {}
    infos = {}
    for index, piece in enumerate(state.pieces):
        key = f"{piece.name}#{index}" if piece.name in pieces else piece.name  # a rank may have several of one tensor
        pieces[key] = piece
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
        _delete_replaced(aside, folder)


def _delete_replaced(old: Path, successor: Path) -> None:
    """Delete a checkpoint that was replaced, and move any files that the user kept in it to its successor."""
    outputs.delete_checkpoint(old)
    if old.is_dir():
        for path in list(old.iterdir()):
            path.rename(successor / path.name)
        old.rmdir()
