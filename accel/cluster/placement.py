"""The `distributed` section of a config, and the device and communication backend that it gives a rank."""

import json
import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
from pydantic import Field, PositiveFloat, PositiveInt

from accel.cluster.rendezvous import Member
from accel.common import devices
from accel.common.config.registrable import Configurable
from accel.common.errors import ConfigurationError, TrainingError, some_of

# The `distributed` section of a config.


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(Configurable):
    """How many processes there are, on which devices, and how they find each other."""

    key_aliases = {"dist_timeout": "timeout", "master_port": "primary_port", "master_address": "primary_address"}

    num_processes: PositiveInt | None = None
    """Processes on each node; a launcher's count wins. Unset: one for each of `cuda_devices`, or else one."""
    num_nodes: PositiveInt = 1
    """Without a launcher, run the command on each node, with `--node-rank`."""
    device: str = "auto"
    """A device type. `auto` takes the machine's accelerators if it has any."""
    cuda_devices: Annotated[list[Annotated[int, Field(ge=-1)]], Field(min_length=1)] | None = None
    """The device index of each process on a node; -1 is the CPU."""
    backend: str = "auto"
    """torch's communication backend. `auto` is torch's default for the device."""
    timeout: Annotated[PositiveFloat, Field(le=10**7)] = 1800
    """Seconds that a rank waits for the others, at start-up and in each collective."""
    primary_address: str | None = None
    """The host of rank 0. Unset: what the launcher says."""
    primary_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port at which ranks meet. Unset: a free one."""

    @property
    def processes_per_node(self) -> int:
        return self.num_processes or len(self.cuda_devices or [0])


# Which device each rank takes, and whether ranks may share one.
#
# A launcher can show each rank other devices, so equal indices prove nothing and neither do different ones. Each rank
# chooses by itself; then the ranks compare what their devices really are, before the backend would fail on it.


_MASKS = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
_SHARING_BACKENDS = (devices.HOST_BACKEND, "mpi")
_SECONDS_TO_READ_REFUSAL = 5


def choose_device(
    settings: ClusterSettings, local_rank: int = 0, local_size: int = 1, is_launched: bool = False
) -> torch.device:
    """Choose the device for this process, one of `local_size` on its node.

    An outside launcher may have shown each process its own devices; workers that we start all see the same ones.
    """
    if settings.cuda_devices is not None:
        return _listed_device(settings, settings.cuda_devices, local_rank, local_size)
    available = devices.accelerator_type()
    if settings.device == devices.HOST.type or (settings.device == "auto" and available is None):
        return devices.HOST
    if settings.device not in ("auto", available):
        choices = ", ".join(filter(None, ["auto", devices.HOST.type, available]))
        raise ConfigurationError(
            f"distributed.device: '{settings.device}' is not available here. Choose from: {choices}."
        )
    count = devices.device_count()
    may_see_others = is_launched and bool(_masks())
    if local_size > count and not may_see_others and settings.backend not in _SHARING_BACKENDS:
        raise ConfigurationError(
            f"{local_size} processes on this node need a device each, but it has {count} of type {available}. "
            f"Start fewer, set distributed.backend to '{devices.HOST_BACKEND}', over which ranks can share a device, "
            f"or set distributed.device to '{devices.HOST.type}'."
        )
    return devices.device_at(local_rank % count)


def _listed_device(settings: ClusterSettings, indices: list[int], local_rank: int, local_size: int) -> torch.device:
    if len(set(indices)) > 1 and min(indices) < 0:
        raise ConfigurationError("distributed.cuda_devices: mixes the CPU (-1) with GPUs.")
    needs_own = max(indices) >= 0 and settings.backend not in _SHARING_BACKENDS
    if needs_own and local_size > len(indices):
        raise ConfigurationError(
            f"distributed.cuda_devices: lists {len(indices)} devices for {local_size} processes on a node. "
            f"List one for each, or set distributed.backend to '{devices.HOST_BACKEND}', over which ranks can share."
        )
    device = devices.device_at(indices[local_rank % len(indices)])
    if settings.device not in ("auto", device.type):
        raise ConfigurationError(f"distributed.cuda_devices: contradicts distributed.device, '{settings.device}'.")
    return device


def choose_backend(settings: ClusterSettings, device: torch.device) -> str:
    backend = devices.default_backend(device) if settings.backend == "auto" else settings.backend
    devices.check_backend(backend, device)
    return backend


def place_ranks(
    store: dist.Store,
    members: list[Member],
    rank: int,
    settings: ClusterSettings,
    local_rank: int,
    local_size: int,
    is_launched: bool,
) -> tuple[torch.device, str]:
    """Collective, over the store. Choose this rank's device and backend. If any rank refuses, all raise."""
    try:
        device = choose_device(settings, local_rank, local_size, is_launched)
        backend = choose_backend(settings, device)
    except ConfigurationError as error:
        if len(members) == 1:
            raise
        choice = {"refusal": f"{error} (rank {rank}, on {members[rank].host})"}
    else:
        devices.activate(device)
        choice = {"backend": backend, "type": device.type, "identity": _identity(device)}
    try:
        store.set(f"device/{rank}", json.dumps(choice))
        choices = [json.loads(text) for text in store.multi_get([f"device/{other}" for other in range(len(members))])]
    except dist.DistError:
        raise TrainingError(f"Rank {rank} lost another rank while they chose their devices.") from None
    if refusal := _refusal(choices, members):
        _wait_for_readers(store, len(members))
        raise ConfigurationError(refusal)
    return device, backend


def _refusal(choices: list[dict[str, str]], members: list[Member]) -> str | None:
    for choice in choices:
        if "refusal" in choice:
            return choice["refusal"]
    for rank, choice in enumerate(choices):
        if choice["backend"] != choices[0]["backend"]:
            return (
                f"distributed.device: rank 0 (on {members[0].host}) found {choices[0]['type']}, and rank {rank} "
                f"(on {members[rank].host}) found {choice['type']}. Give every rank a device of the same type, "
                f"or set distributed.device to '{devices.HOST.type}'."
            )
    backend = choices[0]["backend"]
    if backend in _SHARING_BACKENDS or choices[0]["type"] == devices.HOST.type:
        return None
    users = defaultdict(list)
    for rank, choice in enumerate(choices):
        users[members[rank].host, choice["identity"]].append(rank)
    for (host, _), ranks in users.items():
        if len(ranks) > 1:
            return (
                f"Ranks {some_of(ranks)} (on {host}) have the same device, and {backend} needs one for each rank. "
                "Start one process for each device, and see that distributed.cuda_devices or a mask such as "
                f"{_MASKS[0]} doesn't give two the same; or set distributed.backend to '{devices.HOST_BACKEND}', "
                "over which ranks can share a device."
            )
    return None


def _wait_for_readers(store: dist.Store, world_size: int) -> None:
    """The store may end with rank 0, and a rank that hasn't read the refusal would then report a lost connection."""
    deadline = time.monotonic() + _SECONDS_TO_READ_REFUSAL
    with suppress(dist.DistError):
        readers = store.add("device/readers", 1)
        while readers < world_size and time.monotonic() < deadline:
            time.sleep(0.02)
            readers = store.add("device/readers", 0)


def _masks() -> list[str]:
    return [os.environ[name] for name in _MASKS if name in os.environ]


def _identity(device: torch.device) -> str:
    """Return an id that is equal for two processes of one host that use the same device, by whatever index."""
    if devices.is_host(device):
        return ""
    name = str(device.index)
    for mask in _masks():  # a mask picks from what the next one has left
        entries = [entry.strip() for entry in mask.split(",")]
        if name.isdecimal() and int(name) < len(entries):
            name = entries[int(name)]
    if name.startswith("MIG-"):  # a slice of a GPU, which may report the properties of the whole
        return name
    with suppress(AttributeError):
        properties = torch.get_device_module(device).get_device_properties(device)
        return f"{properties.uuid} {getattr(properties, 'pci_bus_id', '')} {getattr(properties, 'pci_device_id', '')}"
    # The device doesn't say which it is. A scheduler's control groups can each have a device 0 of their own.
    with suppress(OSError):
        name += Path("/proc/self/cgroup").read_text()
    return name
