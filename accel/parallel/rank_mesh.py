"""How a backend arranges its ranks, and the process groups along each axis.

The ranks fill a grid of five axes in row-major order. Neighbours differ along the last axes, which need the fastest
links. Ranks that differ in replica or shard get different rows of a step. Those that differ only in stage, context or
tensor work on the same rows.

Expert parallelism adds no ranks. It sees the axis of the shards as two, `expert_shards` and `experts`. The second comes
after the stages, since its ranks send each other tokens in every layer.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from accel.cluster.job import current_job
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.costs.layouts import ParallelLayout
from accel.parallel.state import gradients

Axis = Literal["replicas", "shards", "stages", "context", "tensor", "expert_shards", "experts"]
AXES: tuple[Axis, ...] = ("replicas", "shards", "stages", "context", "tensor")
DATA_AXES: tuple[Axis, ...] = ("replicas", "shards")
_GRID: tuple[Axis, ...] = ("replicas", "expert_shards", "stages", "experts", "context", "tensor")


def _finest(axes: Iterable[Axis]) -> list[Axis]:
    parts: dict[Axis, list[Axis]] = {"shards": ["expert_shards", "experts"]}
    return [part for axis in axes for part in parts.get(axis, [axis])]


# Process subgroups. A backend gets those along its axes from its `RankMesh`.


def subgroup(members: Sequence[Sequence[int]], backend: str | None = None) -> dist.ProcessGroup | None:
    """Collective. Make a group of each list of ranks, with the job's timeout, and return this rank's."""
    job = current_job()
    timeout = timedelta(seconds=job.timeout) if job else None
    mine = None
    for ranks in members:
        group = dist.new_group(list(ranks), timeout, backend)
        if dist.get_rank() in ranks:
            mine = group
    return mine


@dataclass(frozen=True)
class Group:
    """Two process groups of the same ranks: one for device tensors, and one on the host, which needs no device sync."""

    device: dist.ProcessGroup
    host: dist.ProcessGroup

    @staticmethod
    def among(members: Sequence[Sequence[int]]) -> "Group | None":
        """Collective. Make a group of each list of ranks, and return this rank's; `None` if it is alone or in none."""
        if len(members[0]) == 1:
            return None
        device_group = subgroup(members)
        host_group = device_group
        if not devices.is_host(devices.collective_device()):
            host_group = subgroup(members, devices.HOST_BACKEND)
        return Group(device_group, host_group) if device_group and host_group else None

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.host)

    def average_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        gradients.all_reduce_gradients(parameters, self.device, host_group=self.host)

    def sum_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        gradients.all_reduce_gradients(parameters, self.device, divisor=1, host_group=self.host)


# The mesh.


@dataclass(frozen=True, kw_only=True)
class RankMesh:
    """The length of each axis, and this process's rank. Several axes given together count as one flattened axis."""

    rank: int = 0
    replicas: int = 1
    """Copies of the model. Ranks that differ only in this hold the same elements."""
    shards: int = 1
    """Ranks that each keep a part of every parameter, and all-gather it to compute (FSDP)."""
    stages: int = 1
    """Ranks that each run some of the layers (pipeline parallelism)."""
    context: int = 1
    """Ranks that each compute a part of every row (context parallelism)."""
    tensor: int = 1
    """Ranks that each compute a part of every layer (tensor parallelism)."""
    experts: int = 1
    """Of the `shards`, how many neighbours each hold other experts of a mixture (expert parallelism)."""
    own_numbering: tuple[int, int] | None = None
    """The data-parallel rank and size of a backend whose arrangement the axes don't describe."""

    @staticmethod
    def of(layout: ParallelLayout, rank: int) -> "RankMesh":
        return RankMesh(rank=rank, experts=layout.experts, **{axis: getattr(layout, axis) for axis in AXES})

    def __post_init__(self) -> None:
        lengths = {axis: self.count(axis) for axis in AXES}
        if min(lengths.values()) < 1 or not 0 <= self.rank < self.size:
            raise ConfigurationError(f"A mesh of {lengths} has no rank {self.rank}. Its lengths multiply to its size.")
        if self.experts < 1 or self.shards % self.experts:
            raise ConfigurationError(f"A mesh's experts ({self.experts}) must divide its shards ({self.shards}).")

    @property
    def expert_shards(self) -> int:
        """Of the `shards`, how many hold the same experts, and shard those."""
        return self.shards // self.experts

    @property
    def size(self) -> int:
        return self.count(*AXES)

    def count(self, *axes: Axis) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, *axes: Axis) -> int:
        """Return this rank's coordinate along the axes."""
        index = 0
        for axis in _finest(axes):
            stride = self.count(*_GRID[_GRID.index(axis) + 1 :])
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
        """Return the same mesh with this data-parallel rank and size, by which rows are assigned to ranks."""
        numbering = (data_parallel_rank, data_parallel_size)
        if numbering == (self.data_parallel_rank, self.data_parallel_size):
            return self
        return replace(self, own_numbering=numbering)

    # Groups.

    def members(self, *axes: Axis) -> list[list[int]]:
        """Return all ranks, in lists of those that differ only along the axes."""
        places = [_GRID.index(axis) for axis in _finest(axes)]
        others = [place for place in range(len(_GRID)) if place not in places]
        return self._grid().permute(*others, *places).reshape(-1, self.count(*axes)).tolist()

    def process_group(self, *axes: Axis) -> dist.ProcessGroup:
        """Collective. Return the process group of the ranks that differ from this one only along the axes."""
        is_everyone = self.count(*axes) == dist.get_world_size()
        group = dist.group.WORLD if is_everyone else subgroup(self.members(*axes))
        assert group is not None
        return group

    def group(self, *axes: Axis, among: Sequence[int] | None = None) -> Group | None:
        """Collective. Make a `Group` along the axes, of only the indices `among` if given; `None` if alone or out."""
        members = self.members(*axes)
        if among is not None:
            members = [[ranks[place] for place in among] for ranks in members]
        return Group.among(members)

    def device_mesh(self, device: torch.device, *axes: Axis | tuple[Axis, ...]) -> DeviceMesh:
        """Collective. Make the `DeviceMesh` that contains this rank, with a dimension for each of the axes.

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
        return torch.arange(self.size, device=devices.HOST).view([self.count(axis) for axis in _GRID])
