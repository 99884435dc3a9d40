"""Process groups within the job's. A backend gets those along its axes from its `RankMesh`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from accel.cluster.job import current_job
from accel.common import devices
from accel.common.ranks import Ranks
from accel.parallel.state import gradients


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
