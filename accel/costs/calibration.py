"""A short measurement of the device and the network, a second or two in all."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from accel.common import devices
from accel.common.processes import host_identity
from accel.common.ranks import Ranks
from accel.costs.link import DEFAULT_LINK, Link
from accel.costs.network import KINDS, Kind, Links, Network, hops_and_share
from accel.costs.rates import Rates
from accel.costs.timing import Laps

_REPEATS = 5
_SMALLEST_MESSAGE_BYTES = 4 << 10
_LONG_ENOUGH_SECONDS = 0.02
"""A message that takes this long shows the bandwidth, and a larger one would only keep the user waiting."""


def measure_rates(device: torch.device, amp_dtype: torch.dtype | None) -> Rates:
    """On this process's threads. No random number is drawn."""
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
    """Collective. All measure at once, since they share memory and caches, and get the rates of the slowest."""
    ranks = Ranks()
    ranks.barrier()
    everyone = [Rates(**fields) for fields in ranks.gather(asdict(measure_rates(device, amp_dtype)))]
    return min(everyone, key=lambda rates: rates.flops)


def measure_network(device: torch.device) -> Network:
    """Collective."""
    ranks = Ranks()
    if ranks.size == 1:
        return Network.of_link(DEFAULT_LINK, 1, is_only_host=True, is_accelerator=not devices.is_host(device))
    hosts: dict[str, list[int]] = {}
    for rank, identity in enumerate(ranks.gather(host_identity())):
        hosts.setdefault(identity, []).append(rank)
    ranks_per_host = min(map(len, hosts.values()))

    between = _measure_links(device, None)
    within = between
    if len(hosts) > 1 and ranks_per_host > 1:
        group, _ = dist.new_subgroups_by_enumeration(list(hosts.values()))
        within = _measure_links(device, group)
        dist.destroy_process_group(group)
    network = Network(ranks_per_host=ranks_per_host, within=within, between=between)
    return Network.model_validate(ranks.broadcast(network.model_dump(mode="json")))


# The device.


def _time(work: Callable[[], object], device: torch.device) -> float:
    work()
    laps = Laps(device)
    for _ in range(_REPEATS):
        with laps.timing():
            work()
    return max(min(laps.seconds()), 1e-9)  # whatever else runs can only add to it


def _time_products(device: torch.device, dtype: torch.dtype | None, size: int) -> float:
    """Of the three that a linear layer has, forward and backward."""
    left, right = torch.full((2, size, size), 0.01, dtype=dtype, device=device)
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
    """With the Python of a module around it, and its node in the backward pass."""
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


def _measure_links(device: torch.device, group: dist.ProcessGroup | None) -> Links:
    return {kind: _measure_link(kind, device, group) for kind in KINDS}


def _measure_link(kind: Kind, device: torch.device, group: dist.ProcessGroup | None) -> Link:
    """The line through a small message and a large one."""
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
    """On the job's slowest rank, so that all go on alike. The quickest call may have found its message waiting."""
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
    times = []
    for _ in range(_REPEATS + 1):
        start = time.perf_counter()
        collectives[kind]()
        devices.synchronize(device)
        times.append(time.perf_counter() - start)
    return float(Ranks().table([sorted(times)[1]]).max())
