"""How much memory a rank may plan on."""

import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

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
    return _least_share(device, usable_memory(device, 1))


def free_memory(device: torch.device, sharing_ranks: int) -> float:
    """As `usable_memory`, of what no process has taken yet."""
    free = devices.total_memory(device)
    if devices.is_host(device):
        free = min(free, _free_on_host(free))
    else:
        with suppress(AttributeError):  # not every type of device can tell
            free = torch.get_device_module(device).mem_get_info(device)[0]
    return free * _USABLE_SHARE / sharing_ranks


def least_free_memory(device: torch.device) -> float:
    """Collective. As `least_usable_memory`, of what no process has taken yet."""
    return _least_share(device, free_memory(device, 1))


def _free_on_host(total: int) -> int:
    """Cached files count as free, since they give way. `total` may be a control group's limit."""
    free = total
    with suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    with suppress(OSError, IndexError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        taken = Path("/sys/fs/cgroup", group, "memory.stat").read_text().split("anon ")[1].split()[0]
        free = min(free, total - int(taken))
    return max(free, 0)


def _least_share(device: torch.device, memory: float) -> float:
    everyone = Ranks().gather([f"{socket.gethostname()}/{_identity(device)}", memory])
    sharing = Counter(place for place, _ in everyone)
    return min(whole / sharing[place] for place, whole in everyone)


def _identity(device: torch.device) -> str:
    """Equal for the ranks of one node that share a device."""
    if devices.is_host(device) or not dist.is_initialized():
        return device.type
    if not devices.is_host(devices.collective_device()):  # a device's own backend lets no two ranks share
        return f"rank {dist.get_rank()}"
    # A launcher may show each rank a different device under the same index.
    properties = torch.get_device_module(device).get_device_properties(device)
    return str(getattr(properties, "uuid", device))
