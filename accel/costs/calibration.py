"""A short measurement of the device and the network, a second or two in all."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from accel.common import devices
from accel.common.flops import Rates
from accel.common.processes import host_identity
from accel.common.ranks import Ranks
from accel.costs.network import DEFAULT_LINK, KINDS, Kind, Link, Network, hops_and_share
from accel.costs.pricing import Hardware
from accel.kernels.host_products import fast_products

_REPEATS = 5
_SMALLEST_MESSAGE_BYTES = 4 << 10
_CALIBRATION_BYTES = (16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20)
_LONG_ENOUGH_SECONDS = 0.02
"""A message that takes this long shows the bandwidth, and a larger one would only keep the user waiting."""


# Timers.
#
# A device is timed by events in its own stream. Synchronizing around each piece of work would add the wait and the time
# to launch the first kernel, which for a small layer is more than the layer's own.


class Moment:
    """A timestamp: now on the host, or the time at which a device's stream reaches this point."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if not devices.is_host(device):
            module = torch.get_device_module(device)
            self._event = module.Event(enable_timing=True)
            self._event.record(module.current_stream(device))
        self._seconds = time.perf_counter()

    def since(self, earlier: "Moment") -> float:
        """Return the seconds since `earlier`. Waits until the device has got here."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


# Measurements.


_measured: WeakKeyDictionary[dist.ProcessGroup, dict[Any, Hardware]] = WeakKeyDictionary()
"""By process group: a program may wrap many models in one job."""


def measure_hardware(device: torch.device, amp_dtype: torch.dtype | None) -> Hardware:
    """Collective. Measure the rates and the network, once for each job."""
    known = _measured.setdefault(dist.group.WORLD, {}) if dist.group.WORLD else {}
    if (device, amp_dtype) not in known:
        known[device, amp_dtype] = Hardware(measure_rates_together(device, amp_dtype), measure_network(device))
    return known[device, amp_dtype]


def measure_rates(device: torch.device, amp_dtype: torch.dtype | None) -> Rates:
    """Measure the device's rates with this process's thread count. No random number is drawn."""
    is_accelerator = not devices.is_host(device)
    # Large enough to keep the device busy, and no larger: a simulated one is as slow as a core.
    scale = 1
    while (seconds := _time_products(device, amp_dtype, 256 * scale)) < 2e-3 and scale < 32:
        scale *= 2
    flops = 3 * 2 * (256 * scale) ** 3 / seconds
    return Rates(
        flops=flops,
        bytes_per_second=_memory_rate(device, elements=min(scale, 8) ** 2 << 20 if is_accelerator else 1 << 21),
        attention_share=min(_attention_rate(device, amp_dtype, 128 * scale) / flops, 1.0),
        operation_seconds=_operation_seconds(device),
        is_accelerator=is_accelerator,
    )


def measure_rates_together(device: torch.device, amp_dtype: torch.dtype | None) -> Rates:
    """Collective. Measure on all ranks at once, since they share memory and caches. Return the slowest's rates."""
    ranks = Ranks()
    ranks.barrier()
    everyone = [Rates(**fields) for fields in ranks.gather(asdict(measure_rates(device, amp_dtype)))]
    return min(everyone, key=lambda rates: rates.flops)


def measure_network(device: torch.device) -> Network:
    """Collective. Time each kind of collective, between hosts and within one."""
    ranks = Ranks()
    if ranks.size == 1:
        return Network.of_link(DEFAULT_LINK, 1, is_only_host=True, is_accelerator=not devices.is_host(device))
    hosts: dict[str, list[int]] = {}
    for rank, identity in enumerate(ranks.gather(host_identity())):
        hosts.setdefault(identity, []).append(rank)
    ranks_per_host = min(map(len, hosts.values()))

    between = {kind: _measure_link(kind, device, None) for kind in KINDS}
    within = between
    if len(hosts) > 1 and ranks_per_host > 1:
        group, _ = dist.new_subgroups_by_enumeration(list(hosts.values()))
        within = {kind: _measure_link(kind, device, group) for kind in KINDS}
        dist.destroy_process_group(group)
    network = Network(ranks_per_host=ranks_per_host, within=within, between=between)
    return Network.model_validate(ranks.broadcast(network.model_dump(mode="json")))


def calibrate(device: torch.device) -> Link:
    """Collective. Fit a link to all-reduces of several sizes, timed as DDP's gradient buckets would meet them."""
    size = Ranks().size
    seconds = np.array([time_all_reduce(nbytes, device) for nbytes in _CALIBRATION_BYTES])

    # Weighted, or the largest message would decide the latency too.
    slope, intercept = np.polyfit(_CALIBRATION_BYTES, seconds, 1, w=seconds**-0.5)
    hops, share = hops_and_share("all_reduce", size)

    # A shaped link lets small messages through in a burst, which would fit a negative latency.
    latency = max(intercept, seconds[0] / 2) / hops
    return Link(bandwidth=share / max(slope, 1e-15), latency=latency, source=f"calibrated on {size} ranks")


def time_all_reduce(nbytes: int, device: torch.device) -> float:
    """Collective. Return the slowest rank's median seconds, after a call to warm up."""
    ranks = Ranks()
    tensor = torch.zeros(nbytes // 4, device=device)
    ranks.barrier()
    times = _time_calls(lambda: dist.all_reduce(tensor), device, count=8)
    return float(ranks.table([statistics.median(times[1:])]).max())


# The device.


def _time(work: Callable[[], object], device: torch.device) -> float:
    work()
    moments = [Moment(device)]
    for _ in range(_REPEATS):
        work()
        moments.append(Moment(device))
    return max(min(end.since(start) for start, end in pairwise(moments)), 1e-9)  # whatever else runs only adds to it


def _time_products(device: torch.device, dtype: torch.dtype | None, size: int) -> float:
    """Time the three matrix products of a linear layer's forward and backward passes, in seconds."""
    left, right = torch.full((2, size, size), 0.01, dtype=dtype, device=device)
    with fast_products(device):
        return _time(lambda: (left @ right.T, left @ right, left.T @ right), device)


def _memory_rate(device: torch.device, elements: int) -> float:
    left, right = torch.ones(2, elements, device=device)
    return 3 * left.nbytes / _time(lambda: left + right, device)


def _attention_rate(device: torch.device, dtype: torch.dtype | None, length: int) -> float:
    heads = torch.full((1, max(4, length // 128), length, 64), 0.01, dtype=dtype, device=device, requires_grad=True)

    def attend() -> None:
        with torch.enable_grad():
            torch.autograd.grad(F.scaled_dot_product_attention(heads, heads, heads), heads, heads.detach())

    return 2 * 7 * heads.numel() * length / _time(attend, device)  # two products forward, and five backward


def _operation_seconds(device: torch.device) -> float:
    """Measure the overhead of one operation, including a module's Python code and its autograd node."""
    activation = torch.nn.Tanh()
    start = torch.zeros(8, device=device, requires_grad=True)
    count = 50

    def chain() -> None:
        with torch.enable_grad():
            value = start
            for _ in range(count):
                value = activation(value)
            torch.autograd.grad(value, start, start.detach())

    # In a real model each operation finds the caches cold, and takes about twice as long.
    return 2 * _time(chain, device) / (2 * count)


# The network.


def _measure_link(kind: Kind, device: torch.device, group: dist.ProcessGroup | None) -> Link:
    """Fit latency and bandwidth to the times of a small message and a large one."""
    size = dist.get_world_size(group)
    is_through_host = devices.is_host(devices.collective_device(group))
    place = devices.HOST if is_through_host else device
    timed = partial(_time_collective, kind, place, group)

    least = timed(_SMALLEST_MESSAGE_BYTES)
    nbytes = 1 << 20  # a shaped link lets less than this through in a burst
    while (seconds := timed(nbytes)) < _LONG_ENOUGH_SECONDS and nbytes < (4 << 20 if is_through_host else 256 << 20):
        nbytes *= 4

    hops, share = hops_and_share(kind, size)
    sending = max(seconds - least, seconds / 4)  # on a busy machine the small one may take longer
    return Link(bandwidth=nbytes * share / sending, latency=least / hops, source="measured")


def _time_collective(kind: Kind, device: torch.device, group: dist.ProcessGroup | None, nbytes: int) -> float:
    """Time a collective on the slowest rank, so that all agree. The fastest call is dropped: it may not have waited."""
    size = dist.get_world_size(group)
    part = torch.zeros(max(nbytes // 4 // size, 1), device=device)
    whole = part.repeat(size)
    collectives: dict[Kind, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "gather": lambda: dist.all_gather(list(whole.view(size, -1)), part, group=group),
        "scatter": lambda: dist.reduce_scatter(part, list(whole.view(size, -1)), group=group),
        "exchange": lambda: dist.all_to_all_single(torch.empty_like(whole), whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, group=group, group_src=0),
    }
    times = _time_calls(collectives[kind], device, _REPEATS + 1)
    return float(Ranks().table([sorted(times)[1]]).max())


def _time_calls(collective: Callable[[], object], device: torch.device, count: int) -> list[float]:
    """Return the seconds of `count` calls that run back to back."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        collective()
        devices.synchronize(device)
        times.append(time.perf_counter() - start)
    return times
