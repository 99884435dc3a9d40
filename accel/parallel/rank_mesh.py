"""How a backend arranges its ranks.

The ranks fill a grid of five axes in order, as the elements of a tensor do. Neighbours differ along the last axes,
which need the fastest links. Ranks that differ in replica or shard get different rows of a step. Those that differ only
in stage, context or tensor work on the same rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, get_args

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.parallel.groups import Group, subgroup

Axis = Literal["replicas", "shards", "stages", "context", "tensor"]
AXES: tuple[Axis, ...] = get_args(Axis)
DATA_AXES: tuple[Axis, ...] = ("replicas", "shards")


@dataclass(frozen=True, kw_only=True)
class RankMesh:
    """The length of each axis, and the rank that is looking. Several axes given together count as one."""

    rank: int = 0
    replicas: int = 1
    """Copies of the model. Ranks that differ only in this hold the same elements."""
    shards: int = 1
    """Ranks that each keep a part of every parameter, and gather it to compute."""
    stages: int = 1
    """Ranks that each run some of the layers."""
    context: int = 1
    """Ranks that each compute a part of every row."""
    tensor: int = 1
    """Ranks that each compute a part of every layer."""
    own_numbering: tuple[int, int] | None = None
    """The data-parallel rank and size of a backend whose arrangement the axes don't describe."""

    def __post_init__(self) -> None:
        lengths = {axis: self.count(axis) for axis in AXES}
        if min(lengths.values()) < 1 or not 0 <= self.rank < self.size:
            raise ConfigurationError(f"A mesh of {lengths} has no rank {self.rank}. Its lengths multiply to its size.")

    @property
    def size(self) -> int:
        return self.count(*AXES)

    def count(self, *axes: Axis) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, *axes: Axis) -> int:
        """This rank's place along the axes."""
        index = 0
        for axis in axes:
            stride = self.count(*AXES[AXES.index(axis) + 1 :])
            index = index * self.count(axis) + self.rank // stride % self.count(axis)
        return index

    # Rows and ownership.

    @property
    def data_parallel_rank(self) -> int:
        """Ranks of the same number are given the same rows."""
        return self.own_numbering[0] if self.own_numbering else self.index(*DATA_AXES)

    @property
    def data_parallel_size(self) -> int:
        return self.own_numbering[1] if self.own_numbering else self.count(*DATA_AXES)

    @property
    def ranks_with_same_rows(self) -> int:
        return self.size // self.data_parallel_size

    @property
    def is_first_replica(self) -> bool:
        """Its ranks own the shards: they save them, and count them in the gradient's norm."""
        return self.index("replicas") == 0

    def numbered(self, data_parallel_rank: int, data_parallel_size: int) -> "RankMesh":
        """The same mesh, which deals rows by these numbers."""
        numbering = (data_parallel_rank, data_parallel_size)
        if numbering == (self.data_parallel_rank, self.data_parallel_size):
            return self
        return replace(self, own_numbering=numbering)

    # Groups.

    def members(self, *axes: Axis) -> list[list[int]]:
        """All ranks, in lists of those that differ only along the axes."""
        places = [AXES.index(axis) for axis in axes]
        others = [place for place in range(len(AXES)) if place not in places]
        return self._grid().permute(*others, *places).reshape(-1, self.count(*axes)).tolist()

    def process_group(self, *axes: Axis) -> dist.ProcessGroup:
        """Collective. The ranks that differ from this one only along the axes, as a group of torch's."""
        is_everyone = self.count(*axes) == dist.get_world_size()
        group = dist.group.WORLD if is_everyone else subgroup(self.members(*axes))
        assert group is not None
        return group

    def group(self, *axes: Axis, among: Sequence[int] | None = None) -> Group | None:
        """Collective. A new group of the same ranks, or of those at the places `among`; `None` if alone or left out."""
        members = self.members(*axes)
        if among is not None:
            members = [[ranks[place] for place in among] for ranks in members]
        return Group.among(members)

    def device_mesh(self, device: torch.device, *axes: Axis | tuple[Axis, ...]) -> DeviceMesh:
        """Collective. torch's mesh through this rank, with a dimension for each of the axes.

        Axes in a tuple make one dimension, which has the name of the first.
        """
        dimensions = [(axis,) if isinstance(axis, str) else axis for axis in axes]
        names = tuple(dimension[0] for dimension in dimensions)
        groups = [self.process_group(*dimension) for dimension in dimensions]
        if len(groups) == 1:
            return DeviceMesh.from_group(groups[0], device.type, mesh_dim_names=names)
        own = next(ranks for ranks in self.members(*chain(*dimensions)) if self.rank in ranks)
        grid = torch.tensor(own, device=devices.HOST).view([self.count(*dimension) for dimension in dimensions])
        return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=names)

    def _grid(self) -> torch.Tensor:
        return torch.arange(self.size, device=devices.HOST).view([self.count(axis) for axis in AXES])
