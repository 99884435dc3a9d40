"""The device that a config asks for, seen from the machine that plans the run. That may be a login node with none."""

import math
from dataclasses import dataclass

import torch

from accel.cluster.placement import choose_device
from accel.cluster.settings import ClusterSettings
from accel.common import devices


@dataclass(frozen=True)
class Target:
    device: torch.device
    """Where to work here: the run's device, or else the host."""
    missing: str | None = None
    """What the config asks for, in words, if this machine lacks it."""
    sharing_ranks: int = 1
    """How many ranks are on one such device."""
    ranks_per_node: int = 1

    @staticmethod
    def of(cluster: ClusterSettings, ranks_per_node: int) -> "Target":
        if cluster.device not in ("auto", devices.HOST.type, devices.accelerator_type()):
            return Target(
                devices.HOST, missing=f"distributed.device is '{cluster.device}'", ranks_per_node=ranks_per_node
            )
        indices = cluster.cuda_devices or []
        if indices and min(indices) >= devices.device_count() and cluster.device != devices.HOST.type:
            return Target(devices.HOST, missing=f"distributed.cuda_devices is {indices}", ranks_per_node=ranks_per_node)

        device = choose_device(cluster)
        if devices.is_host(device):
            sharing_ranks = ranks_per_node
        elif cluster.backend == devices.HOST_BACKEND:  # which lets ranks share a device
            sharing_ranks = math.ceil(ranks_per_node / (len(set(indices)) or devices.device_count()))
        else:
            sharing_ranks = 1
        return Target(device, sharing_ranks=sharing_ranks, ranks_per_node=ranks_per_node)

    @property
    def memory(self) -> float | None:
        """Each rank's bytes, if they are known."""
        return None if self.missing else devices.total_memory(self.device) / self.sharing_ranks

    def __str__(self) -> str:
        if self.memory is None:
            return f"not on this machine ({self.missing}), so its memory is unknown"
        return f"{self.device.type} ({devices.device_name(self.device)}), {self.memory / 2**30:,.1f} GB for each rank"
