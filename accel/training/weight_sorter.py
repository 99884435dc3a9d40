"""Deciding, at each save, which weights need not be written: those of the base, and those that are frozen."""

import logging
import zlib
from dataclasses import replace
from enum import IntEnum

from torch import nn

from accel.checkpoint.base import BaseRecord
from accel.checkpoint.frozen_sets import holds_piece
from accel.checkpoint.manifest import MODEL
from accel.checkpoint.regions import Region
from accel.checkpoint.safetensors_file import bytes_of
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import Piece, TensorSource
from accel.common.errors import CheckpointError
from accel.common.ranks import Ranks
from accel.models.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel

logger = logging.getLogger("accel.training.checkpointer")


class _Home(IntEnum):
    """Where a tensor is kept. If ranks differ about one, the highest holds."""

    BASE = 0
    FROZEN_SET = 1
    RANK_FILE = 2


class WeightSorter:
    """A tensor is left to the base only while it equals the base's, so a callback may unfreeze or change any."""

    def __init__(self, model: Model, wrapped: DdpWrappedModel) -> None:
        """Collective."""
        self._wrapped = wrapped
        self._ranks = Ranks()
        # A buffer that is made later may be known to some ranks only, and goes into a rank's file.
        self._names: list[str] = self._ranks.broadcast(sorted(wrapped.catalog().tensors))
        self._adapter = model.describe_adapter()
        self._verdicts: dict[tuple[str, Region], tuple[int, bool]] = {}
        """For each piece that was compared with the base: its checksum then, and whether it was the same."""

        self._base: BaseRecord | None = None
        if base := model.describe_base():
            self._base = self._ranks.together(lambda: BaseRecord.of(base, wrapped.catalog()))
            self._check_ranks_agree(self._base)

    def sort(self, state: CheckpointState) -> tuple[CheckpointState, BaseRecord | None]:
        """Collective. The state with its frozen tensors marked, and which of the model's tensors the base has.

        Only an adapter's checkpoint leaves those out. Any other, such as one with a frozen reference, stands alone.
        """
        names = self._names
        own_homes = self._own_homes(state)
        table = self._ranks.table([own_homes.get(name, _Home.BASE) for name in names])  # (ranks, tensors)
        homes = dict(zip(names, table.amax(0).tolist(), strict=True))

        in_base = {name for name in self._base.tensors if homes.get(name) == _Home.BASE} if self._base else set()
        base = self._base.only(in_base) if self._base and in_base else None
        frozen = {name for name in names if homes[name] == _Home.FROZEN_SET}
        if base and self._adapter:
            state = replace(state.without({MODEL + name for name in base.catalog().names()}), base=base)
        else:
            frozen |= in_base
        return replace(state, frozen=frozenset(MODEL + name for name in frozen), adapter=self._adapter), base

    def _own_homes(self, state: CheckpointState) -> dict[str, _Home]:
        """For the tensors of which this rank holds a part."""
        shards = self._wrapped.shards()
        untrained = {shard.name for shard in shards if not shard.holder.requires_grad}
        as_in_base = self._same_as_base(state, untrained)

        homes = {}
        for shard in shards:
            if shard.name in as_in_base:
                homes[shard.name] = _Home.BASE
            elif shard.name in untrained and isinstance(shard.holder, nn.Parameter):
                homes[shard.name] = _Home.FROZEN_SET
            else:
                homes[shard.name] = _Home.RANK_FILE
        return homes

    def _same_as_base(self, state: CheckpointState, names: set[str]) -> set[str]:
        """Of the `names`, those that the base has, and of which this rank has no piece that differs."""
        if self._base is None:
            return set()
        same = names.intersection(self._base.tensors)
        try:
            self._base.find_files("")
            source = self._base.open("").renamed(lambda name: MODEL + name)
            for piece in state.pieces:
                name = piece.name.removeprefix(MODEL)
                if piece.name != name and name in same and not self._is_in(source, piece, state):
                    same.remove(name)
        except CheckpointError:
            logger.warning(
                "The base model, %s, has changed or gone since this run began, so its weights are saved too.",
                self._base.place,
            )
            return set()
        return same

    def _is_in(self, base: TensorSource, piece: Piece, state: CheckpointState) -> bool:
        """The base's files are read only for a piece that has changed since they last were."""
        key = (piece.name, piece.region)
        checksum = zlib.crc32(bytes_of(piece.tensor))
        if key not in self._verdicts or self._verdicts[key][0] != checksum:
            self._verdicts[key] = (checksum, holds_piece(base, piece, state.catalog[piece.name]))
        return self._verdicts[key][1]

    def _check_ranks_agree(self, base: BaseRecord) -> None:
        """Each node may have a copy of its own, and a checkpoint can name only one."""
        files = self._ranks.gather(base.files)
        if others := [rank for rank, theirs in enumerate(files) if theirs != files[0]]:
            raise CheckpointError(
                f"{base.place}: rank {others[0]} has other files of this model than rank 0. "
                "Give every node the same copy."
            )
