"""How much memory a rank may plan on."""

import socket
from collections import Counter

import torch

from accel.common import devices
from accel.common.ranks import Ranks

_USABLE_SHARE = 0.85
"""The rest is for the runtime, the kernels' workspaces and fragmentation."""


def usable_memory(device: torch.device, sharing_ranks: int) -> float:
    """In bytes, for each of the ranks that are on one device."""
    return devices.total_memory(device) * _USABLE_SHARE / sharing_ranks


def least_usable_memory(device: torch.device) -> float:
    """Collective. Of the rank that has least: devices differ, and ranks may share one."""
    identity = str(device)
    if not devices.is_host(device):  # a launcher may show each rank a different device as its first
        properties = torch.get_device_module(device).get_device_properties(device)
        identity = str(getattr(properties, "uuid", identity))

    everyone = Ranks().gather([f"{socket.gethostname()}/{identity}", usable_memory(device, 1)])
    sharing = Counter(place for place, _ in everyone)
    return min(memory / sharing[place] for place, memory in everyone)
