"""The process groups of a pipeline's rank. Neighbouring ranks form one pipeline, and its replicas follow."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from accel.common import devices
from accel.common.ranks import Ranks
from accel.parallel.groups import subgroup
from accel.parallel.state import gradients


@dataclass(frozen=True)
class Group:
    """The same ranks twice: for tensors, and for agreeing on the host without a wait for the device."""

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


class PipelineGroups:
    def __init__(self, world_size: int, num_stages: int, ties: Sequence[tuple[int, ...]]) -> None:
        """Collective. Each of `ties` is some stages that have a weight in common."""
        firsts = range(0, world_size, num_stages)
        self.pipeline = Group.among([range(first, first + num_stages) for first in firsts])
        self.replicas = Group.among([range(stage, world_size, num_stages) for stage in range(num_stages)])

        self.ties: dict[tuple[int, ...], Group] = {}
        """Of the ties that this rank's stage is in."""
        for stages in ties:
            if group := Group.among([[first + stage for stage in stages] for first in firsts]):
                self.ties[stages] = group
