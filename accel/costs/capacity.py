"""How much memory a rank may plan on."""

import socket
from collections import Counter

import torch
import torch.distributed as dist

from accel.common import devices
from accel.common.ranks import Ranks

_USABLE_SHARE = 0.85
"""The rest is for the runtime, the kernels' workspaces and fragmentation."""


def usable_memory(device: torch.device, sharing_ranks: int) -> float:
    """In bytes, for each of the ranks that are on one device."""
    return devices.total_memory(device) * _USABLE_SHARE / sharing_ranks


def least_usable_memory(device: torch.device) -> float:
    """Collective. Of the rank that has least: devices differ, and ranks may share one."""
    everyone = Ranks().gather([f"{socket.gethostname()}/{_identity(device)}", usable_memory(device, 1)])
    sharing = Counter(place for place, _ in everyone)
    return min(memory / sharing[place] for place, memory in everyone)


def _identity(device: torch.device) -> str:
    """Equal for the ranks of one node that share a device."""
    if devices.is_host(device) or not dist.is_initialized():
        return device.type
    if not devices.is_host(devices.collective_device()):  # a device's own backend lets no two ranks share
        return f"rank {dist.get_rank()}"
    # A launcher may show each rank a different device under the same index.
    properties = torch.get_device_module(device).get_device_properties(device)
    return str(getattr(properties, "uuid", device))
