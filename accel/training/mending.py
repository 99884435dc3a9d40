"""Mending a checkpoint whose frozen weights are damaged.

Checkpoints share those files, so an earlier one is of no help. But the model that a resumed run has just built usually
holds the same frozen weights, from its pretrained files or its seed. If they have the checksums that the checkpoint
lists, they are written anew.
"""

import logging
import zlib
from pathlib import Path

import torch

from accel.checkpoint.manifest import Manifest
from accel.checkpoint.safetensors_file import bytes_of
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensor_files import TensorFiles
from accel.checkpoint.writer import replace_frozen_set
from accel.common.devices import HOST
from accel.common.errors import DamagedCheckpoint
from accel.common.ranks import Ranks
from accel.parallel.state.gathering import gather_state
from accel.parallel.wrapped_model import DdpWrappedModel

logger = logging.getLogger("accel.training.checkpointer")


def mend_frozen_weights(folder: Path, wrapped: DdpWrappedModel) -> bool:
    """Collective. Whether anything was mended. It changes the model's weights, so a checkpoint must be loaded next."""
    ranks = Ranks()
    sets = _open_sets(folder)
    if ranks.any(not sets):
        return False

    state = wrapped.checkpoint_state()
    is_mended = False
    for set_id, (files, names) in sets.items():
        if any(state.catalog.tensors.get(name) != files.tensors.catalog[name] for name in names):
            return False  # it is of another model
        tensors = state.only(set(names))
        own_lost = _read_what_is_sound(files, tensors)
        counts = ranks.sum([name in own_lost for name in names])
        lost = [name for name, count in zip(names, counts, strict=True) if count]
        if not lost and not ranks.any(_lacks_files(files, ranks)):
            continue
        if any(ranks.any(not _has_listed_checksums(files, tensors, name)) for name in lost):
            return False
        replace_frozen_set(folder, set_id, tensors, ranks)
        is_mended = True

    if is_mended:
        logger.warning(
            "The frozen weights of %s were damaged. The model as it was built has the same, so they are written anew.",
            folder,
        )
    return is_mended


def _open_sets(folder: Path) -> dict[str, tuple[TensorFiles, list[str]]]:
    """Each set, with the names that are read from it. None at all if a list of checksums is itself damaged."""
    if folder.is_symlink():  # what it points to is the user's
        return {}
    try:
        sets = Manifest.read(folder).frozen or {}
        return {set_id: (TensorFiles.of_frozen_set(folder, set_id, names), names) for set_id, names in sets.items()}
    except DamagedCheckpoint:
        return {}


def _read_what_is_sound(files: TensorFiles, tensors: CheckpointState) -> set[str]:
    """Fill this rank's pieces. Returns the tensors that are damaged, which keep their values where they are."""
    lost = set()
    for piece in tensors.pieces:
        try:
            files.tensors.read_into(piece.name, piece.region, piece.tensor)
        except DamagedCheckpoint:
            lost.add(piece.name)
    return lost


def _lacks_files(files: TensorFiles, ranks: Ranks) -> bool:
    try:
        files.check(ranks.rank, ranks.size)
    except DamagedCheckpoint:
        return True
    return False


def _has_listed_checksums(files: TensorFiles, tensors: CheckpointState, name: str) -> bool:
    """Collective. The tensor is put together, since the checksums are of the pieces of whatever layout wrote it."""
    gathered = gather_state(tensors.only({name})).tensors
    block = files.manifest.block_bytes
    try:
        entries = list(files.entries(name))
    except DamagedCheckpoint:
        return False
    for entry in entries:
        piece = torch.empty(entry.region.numel, dtype=gathered.catalog[name].dtype, device=HOST)
        gathered.read_into(name, entry.region, piece)
        data = bytes_of(piece)
        if [zlib.crc32(data[start : start + block]) for start in range(0, len(data), block)] != entry.checksums:
            return False
    return True
