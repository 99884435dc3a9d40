"""Frozen weights, which a run writes once.

They are not in a checkpoint's rank files, but in *sets* beside them: each has rank files and a manifest of its own,
under names that start with `frozen-<id>-`. The next checkpoint takes a set over by hard links, so each folder stands
alone, and deleting one costs the others nothing.

Nothing is taken on trust. Before a tensor is taken over, the ranks read it back and compare it with what they hold,
whatever layout wrote it. One that differs, be it through a callback or through damage on the disk, goes into a new set.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from accel.checkpoint.manifest import MANIFEST_NAME, PIECES_NAME, Manifest
from accel.checkpoint.regions import Region, as_flat_range
from accel.checkpoint.safetensors_file import bytes_of
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensor_files import TensorFiles
from accel.checkpoint.tensors import CHUNK_BYTES, Piece, TensorInfo, TensorSource, cut_range
from accel.common.devices import HOST
from accel.common.errors import ConfigurationError, DamagedCheckpoint
from accel.common.files import sync
from accel.common.ranks import Ranks

Sets = dict[str, list[str]]
"""By a set's id, the tensors that a checkpoint reads from it."""


def find_unchanged(state: CheckpointState, earlier: Path | None, ranks: Ranks) -> Sets:
    """Collective. Those of the state's frozen tensors that the `earlier` checkpoint holds, sound and the same."""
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


def take_over(sets: Sets, earlier: Path, folder: Path, ranks: Ranks) -> None:
    """Put this rank's share of the sets' files into `folder`."""
    for set_id, names in sets.items():
        files = TensorFiles.of_frozen_set(earlier, set_id, names)
        for name in list(files.manifest.files)[ranks.rank :: ranks.size]:
            _link(files.path_of(name), folder)
        if ranks.rank == 0:
            # These are copied. With its own list of checksums, a checkpoint can be mended when shared data is damaged.
            for path in filter(Path.exists, map(files.path_of, (MANIFEST_NAME, PIECES_NAME))):
                _copy(path, folder)


def holds_piece(source: TensorSource, piece: Piece, info: TensorInfo) -> bool:
    """Whether `source` has the very bits of the piece, which is of a tensor as `info` describes it."""
    if piece.name not in source.catalog or source.catalog[piece.name] != info:
        return False
    for region, held in _in_chunks(piece, info):
        stored = torch.empty(region.numel, dtype=info.dtype, device=HOST)
        source.read_into(piece.name, region, stored)
        if bytes_of(stored).tobytes() != bytes_of(held.to(info.dtype)).tobytes():
            return False
    return True


def _unchanged_here(state: CheckpointState, earlier: Path, ranks: Ranks) -> Sets:
    """As far as this rank's pieces show."""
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
