"""The shard that a sharded model's `state_dict()` returns, and putting a set of saved ones together."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from accel.checkpoint.regions import Region
from accel.checkpoint.tensors import Catalog, Piece, StoredPiece, TensorInfo, TensorSource, dtype_name, dtype_named
from accel.checkpoint.torch_file import TorchFile
from accel.common.errors import CheckpointError, some_of
from accel.common.files import parse_record

SHARD_KEY = "_accel_shard"
FORMAT_VERSION = 1
_MOST_RANKS = 1 << 20
"""A damaged file may claim any number."""


class ShardInfo(BaseModel):
    """Stands under `SHARD_KEY`, beside the rank's part of each tensor under the tensor's own name."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    rank: int
    world_size: int
    save_id: str
    """The same for the shards of one model at one moment."""
    tensors: dict[str, tuple[tuple[int, ...], str]]
    ties: dict[str, str]
    regions: dict[str, Region]
    owned: list[str]
    """The tensors for which this rank's copy is the one that counts."""

    @staticmethod
    def within(state: Mapping[str, Any], origin: str) -> "ShardInfo":
        return parse_record(ShardInfo, state[SHARD_KEY], Path(origin), "shard", FORMAT_VERSION)

    @property
    def catalog(self) -> Catalog:
        tensors = {name: TensorInfo(shape, dtype_named(dtype)) for name, (shape, dtype) in self.tensors.items()}
        return Catalog(tensors, self.ties)


def pack_shard(
    catalog: Catalog, pieces: Sequence[Piece], owned: list[str], rank: int, world_size: int, save_id: str
) -> dict[str, Any]:
    info = ShardInfo(
        rank=rank,
        world_size=world_size,
        save_id=save_id,
        tensors={name: (tensor.shape, dtype_name(tensor.dtype)) for name, tensor in catalog.tensors.items()},
        ties=catalog.ties,
        regions={piece.name: piece.region for piece in pieces},
        owned=owned,
    )
    state: dict[str, Any] = {piece.name: piece.tensor for piece in pieces}
    state |= {alias: state[name] for alias, name in catalog.ties.items() if name in state}
    return state | {SHARD_KEY: info.model_dump(mode="json")}


def is_shard(content: Any) -> bool:
    return isinstance(content, Mapping) and SHARD_KEY in content


def join_shards(files: Sequence[TorchFile]) -> TensorSource:
    infos = [ShardInfo.within(file.content, str(file.path)) for file in files]
    check_one_save(files, [(info.save_id, info.world_size) for info in infos], "another run or another step")
    check_ranks(files, [info.rank for info in infos], infos[0].world_size)
    pieces: dict[str, list[StoredPiece]] = {}
    for file, info in zip(files, infos, strict=True):
        for name in info.owned:
            if name not in file.content or file.content[name].numel() != info.regions[name].numel:
                raise CheckpointError(f"{file.path}: lacks its part of '{name}'.")
            pieces.setdefault(name, []).append(file.piece(info.regions[name], file.content[name]))
    return TensorSource(str(files[0].path.parent), infos[0].catalog, pieces).check_complete()


def check_one_save(files: Sequence[TorchFile], marks: Sequence[Any], elsewhere: str) -> None:
    """Name a file whose mark is not the one that most files have."""
    if marks.count(marks[0]) == len(marks):  # spares the usual case a comparison of every pair
        return
    usual = max(marks, key=marks.count)
    for file, mark in zip(files, marks, strict=True):
        if mark != usual:
            other = files[marks.index(usual)].path
            raise CheckpointError(f"{file.path}: does not belong with {other}: it is from {elsewhere}.")


def check_ranks(files: Sequence[TorchFile], ranks: Sequence[int], world_size: int) -> None:
    seen: dict[int, Path] = {}
    for file, rank in zip(files, ranks, strict=True):
        if rank in seen:
            raise CheckpointError(f"{file.path}: rank {rank}'s shard is given twice; the other is {seen[rank]}.")
        seen[rank] = file.path
    if missing := [rank for rank in range(min(world_size, _MOST_RANKS)) if rank not in seen]:
        raise CheckpointError(
            f"{files[0].path.parent}: the shard of rank {some_of(missing)} is missing: "
            f"{len(files)} of {world_size} files were given."
        )
