"""The memory that a model's state takes, and the memory that a rank has available."""

import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from accel.common import devices
from accel.common.ranks import Ranks

USABLE_SHARE = 0.85
"""The rest is for the runtime, the kernels' workspaces and fragmentation."""
_USABLE_SHARE_OF_FREE = 0.92
"""Applies to free device memory, from which the runtime has already taken its part."""


@dataclass(frozen=True)
class ModelSize:
    """In bytes."""

    parameters: int
    trainable: int
    largest_unit: int
    """The largest block, plus whatever is in no block: what a sharding rank has gathered at one time."""
    activations: int
    """Saved for the backward pass of one microbatch."""

    @staticmethod
    def of(model: nn.Module, blocks: Iterable[nn.Module], activations: int) -> "ModelSize":
        """Measure an unsharded model, from its shapes alone."""
        total = sum(weight.nbytes for weight in model.parameters())
        trainable = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        by_block = [sum(weight.nbytes for weight in block.parameters()) for block in blocks]
        outside_blocks = max(total - sum(by_block), 0)
        return ModelSize(total, trainable, outside_blocks + max(by_block, default=0), activations)


def state_bytes(weights: int, trainable: int, optimizer_states: int) -> int:
    """Return the bytes of the weights, plus gradients and optimizer states for the trainable ones."""
    return weights + trainable * (1 + optimizer_states)


def describe_bytes(nbytes: float) -> str:
    """Format a size for people: '12 kB', '3.5 MB', '2,048 MB' or '80.0 GB'."""
    if nbytes < 1 << 20:
        return f"{nbytes / 2**10:,.0f} kB"
    return f"{nbytes / 2**30:,.1f} GB" if nbytes >= 10 * 2**30 else f"{nbytes / 2**20:,.{int(nbytes < 10 << 20)}f} MB"


# Available memory.


def usable_memory(device: torch.device, sharing_ranks: int) -> float:
    """Return the bytes available to each of the ranks that share a device."""
    return devices.total_memory(device) * USABLE_SHARE / sharing_ranks


def least_usable_memory(device: torch.device) -> float:
    """Collective. Return the minimum `usable_memory` over the ranks: devices differ, and ranks may share one."""
    return _least_share(device, partial(usable_memory, device))


def free_memory(device: torch.device, sharing_ranks: int, held: float = 0) -> float:
    """Like `usable_memory`, but counts only free memory, plus the `held` bytes that are part of the plan."""
    total = devices.total_memory(device)
    if devices.is_host(device):
        return min(total, _free_on_host(total)) * USABLE_SHARE / sharing_ranks + held
    free: float = total
    with suppress(AttributeError):  # not every type of device can tell
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        free = module.mem_get_info(device)[0] + (cached + held) * sharing_ranks
    # On a device that is otherwise idle the first is less, so a dry run and the run itself come to the same figure.
    return min(total * USABLE_SHARE, free * _USABLE_SHARE_OF_FREE) / sharing_ranks


def least_free_memory(device: torch.device, held: float = 0) -> float:
    """Collective. Return the `free_memory` of the rank that has least."""
    return _least_share(device, lambda sharing_ranks: free_memory(device, sharing_ranks, held))


def _free_on_host(total: int) -> int:
    """Return the free bytes of main memory, which include cached files. `total` may be a control group's limit."""
    free = total
    with suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    with suppress(OSError, IndexError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        taken = Path("/sys/fs/cgroup", group, "memory.stat").read_text().split("anon ")[1].split()[0]
        free = min(free, total - int(taken))
    return max(free, 0)


def _least_share(device: torch.device, share: Callable[[int], float]) -> float:
    """Return the minimum of `share` over the ranks. Each calls it with the number of ranks on its device."""
    ranks = Ranks()
    place = f"{socket.gethostname()}/{_identity(device)}"
    return float(min(ranks.gather(share(ranks.gather(place).count(place)))))


def _identity(device: torch.device) -> str:
    """Return a name that is equal for the ranks of one node that share a device."""
    if devices.is_host(device) or not dist.is_initialized():
        return device.type
    if not devices.is_host(devices.collective_device()):  # a device's own backend lets no two ranks share
        return f"rank {dist.get_rank()}"
    # A launcher may show each rank a different device under the same index.
    properties = torch.get_device_module(device).get_device_properties(device)
    return str(getattr(properties, "uuid", device))
