"""The frozen weights of a run's checkpoints: writing each once, and repairing a damaged copy."""

import logging
import zlib
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import torch
from torch import nn

from accel.checkpoint.base import BaseRecord
from accel.checkpoint.manifest import MODEL, Manifest
from accel.checkpoint.quantized import marked_as_nf4
from accel.checkpoint.reader import TensorFiles
from accel.checkpoint.safetensors_file import bytes_of
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import Piece, Region, TensorSource
from accel.checkpoint.writer import holds_piece, replace_frozen_set
from accel.common import nf4
from accel.common.devices import HOST
from accel.common.errors import CheckpointError, ConfigurationError, DamagedCheckpoint
from accel.common.ranks import Ranks
from accel.model import Model
from accel.parallel.state.shards import gather_state
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.transforms.frozen import packed_names

logger = logging.getLogger(__name__)


# Choosing, at each save, the weights that need not be rewritten: the base model's, and frozen ones.


class _Storage(IntEnum):
    """Where a tensor is stored. If ranks disagree about one, the highest value wins."""

    BASE = 0
    FROZEN_SET = 1
    RANK_FILE = 2


class WeightSorter:
    """Chooses where each tensor is stored. One counts as the base's only while equal, so callbacks may change any."""

    def __init__(self, model: Model, wrapped: DdpWrappedModel) -> None:
        """Collective."""
        self._wrapped = wrapped
        self._ranks = Ranks()
        # A buffer that is made later may be known to some ranks only, and goes into a rank's file.
        self._names: list[str] = self._ranks.broadcast(sorted(wrapped.catalog().tensors))
        self._unsaved = {MODEL + name for name in wrapped.catalog().names() if name.startswith(model.unsaved_prefixes)}
        self._names = [name for name in self._names if MODEL + name not in self._unsaved]
        self._adapter = model.describe_adapter()
        self._nf4_names = [MODEL + name for name in packed_names(model, wrapped.catalog())]
        self._base_matches: dict[tuple[str, Region, bool], tuple[int, bool]] = {}
        """For each piece that was compared with the base: its checksum then, and whether it was the same."""

        self._base: BaseRecord | None = None
        if base := model.describe_base():
            self._base = self._ranks.together(lambda: BaseRecord.of(base, wrapped.catalog()))
            self._check_ranks_agree(self._base)

    def sort(self, state: CheckpointState) -> tuple[CheckpointState, BaseRecord | None]:
        """Collective. Return the state with its frozen tensors marked, and the record of those equal to the base's.

        Only an adapter's checkpoint omits those. Any other, such as one with a frozen reference, is self-contained.
        """
        names = self._names
        state = replace(state, catalog=marked_as_nf4(state.catalog, self._nf4_names, "The model"))
        state = state.without(self._unsaved)
        own_storage = self._own_storage(state)
        table = self._ranks.table([own_storage.get(name, _Storage.BASE) for name in names])  # (ranks, tensors)
        storage = dict(zip(names, table.amax(0).tolist(), strict=True))

        unlike_base = [name for name in names if storage[name] == _Storage.FROZEN_SET]
        storage |= dict.fromkeys(self._find_rounded(state, unlike_base), _Storage.BASE)

        in_base = {name for name in self._base.tensors if storage.get(name) == _Storage.BASE} if self._base else set()
        base = self._base.only(in_base) if self._base and in_base else None
        frozen = {name for name in names if storage[name] == _Storage.FROZEN_SET}
        if base and self._adapter:
            state = replace(state.without({MODEL + name for name in base.catalog().names()}), base=base)
        else:
            frozen |= in_base
        return replace(state, frozen=frozenset(MODEL + name for name in frozen), adapter=self._adapter), base

    def _own_storage(self, state: CheckpointState) -> dict[str, _Storage]:
        """Return the storage of each tensor of which this rank holds a shard."""
        shards = self._wrapped.shards()
        untrained = {shard.name for shard in shards if not shard.holder.requires_grad}
        as_in_base: set[str] = set()
        if self._base:
            try:
                as_in_base = self._same_as_base(self._base, state, untrained)
            except CheckpointError:
                logger.warning(
                    "The base model, %s, has changed or gone since this run began, so its weights are saved too.",
                    self._base.place,
                )

        storage = {}
        for shard in shards:
            if shard.name in as_in_base:
                storage[shard.name] = _Storage.BASE
            elif shard.name in untrained and isinstance(shard.holder, nn.Parameter):
                storage[shard.name] = _Storage.FROZEN_SET
            else:
                storage[shard.name] = _Storage.RANK_FILE
        return storage

    def _find_rounded(self, state: CheckpointState, names: list[str]) -> list[str]:
        """Collective. Record which of these are the base's rounded to NF4, as after a run in NF4 goes on without it."""
        if self._base is None:
            return []
        known = self._base.tensors
        names = [name for name in names if name in known and nf4.can_pack(known[name].shape) and not known[name].is_nf4]
        if not names:
            return []
        same: set[str] = set()
        with suppress(ConfigurationError):  # the base is gone, or bitsandbytes is not installed
            same = self._same_as_base(self._base.rounded(names), state, set(names))
        objections = self._ranks.sum([name not in same for name in names])
        rounded = [name for name, count in zip(names, objections, strict=True) if not count]
        self._base = self._base.rounded(rounded)
        return rounded

    def _same_as_base(self, base: BaseRecord, state: CheckpointState, names: set[str]) -> set[str]:
        """Return the `names` that the base has, and of which no piece on this rank differs from the base's."""
        same = names.intersection(base.tensors)
        base.find_files("")
        source = base.open("").renamed(lambda name: MODEL + name)
        for piece in state.pieces:
            name = piece.name.removeprefix(MODEL)
            if piece.name == name or name not in same:
                continue
            if not self._equals_base(source, piece, state, base.tensors[name].is_nf4):
                same.remove(name)
        return same

    def _equals_base(self, base: TensorSource, piece: Piece, state: CheckpointState, is_nf4: bool) -> bool:
        """Return whether the piece equals the base's. Rereads the base's files only if the piece's checksum changed."""
        key = (piece.name, piece.region, is_nf4)
        checksum = zlib.crc32(bytes_of(piece.tensor))
        if key not in self._base_matches or self._base_matches[key][0] != checksum:
            self._base_matches[key] = (checksum, holds_piece(base, piece, state.catalog[piece.name]))
        return self._base_matches[key][1]

    def _check_ranks_agree(self, base: BaseRecord) -> None:
        """Check that all ranks have the same base files: each node may have a copy, but a checkpoint names one."""
        files = self._ranks.gather(base.files)
        if others := [rank for rank, theirs in enumerate(files) if theirs != files[0]]:
            raise CheckpointError(
                f"{base.place}: rank {others[0]} has other files of this model than rank 0. "
                "Give every node the same copy."
            )


# Repairing a checkpoint whose frozen weights are damaged.
#
# Checkpoints share those files, so an earlier one is of no help. But the model that a resumed run has just built
# usually holds the same frozen weights, from its pretrained files or its seed. If they have the checksums that the
# checkpoint lists, they are written anew.


def repair_frozen_weights(folder: Path, wrapped: DdpWrappedModel) -> bool:
    """Collective. Return whether anything was repaired. Overwrites the model's weights, so load a checkpoint next."""
    ranks = Ranks()
    sets = _open_sets(folder)
    if ranks.any(not sets):
        return False

    state = wrapped.checkpoint_state()
    is_repaired = False
    for set_id, (files, names) in sets.items():
        if any(state.catalog.tensors.get(name) != files.tensors.catalog[name] for name in names):
            return False  # it is of another model
        tensors = state.only(set(names))
        own_lost = _read_intact_pieces(files, tensors)
        counts = ranks.sum([name in own_lost for name in names])
        lost = [name for name, count in zip(names, counts, strict=True) if count]
        if not lost and not ranks.any(_lacks_files(files, ranks)):
            continue
        if any(ranks.any(not _has_listed_checksums(files, tensors, name)) for name in lost):
            return False
        replace_frozen_set(folder, set_id, tensors, ranks)
        is_repaired = True

    if is_repaired:
        logger.warning(
            "The frozen weights of %s were damaged. The model as it was built has the same, so they are written anew.",
            folder,
        )
    return is_repaired


def _open_sets(folder: Path) -> dict[str, tuple[TensorFiles, list[str]]]:
    """Return each frozen set's files and tensor names; nothing at all if a list of checksums is itself damaged."""
    if folder.is_symlink():  # what it points to is the user's
        return {}
    try:
        sets = Manifest.read(folder).frozen or {}
        return {set_id: (TensorFiles.of_frozen_set(folder, set_id, names), names) for set_id, names in sets.items()}
    except DamagedCheckpoint:
        return {}


def _read_intact_pieces(files: TensorFiles, tensors: CheckpointState) -> set[str]:
    """Read this rank's pieces in place. Returns the damaged tensors' names; damaged pieces keep their values."""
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
    """Collective. Check a tensor's checksums. It is gathered, since they cover the saving layout's pieces."""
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
