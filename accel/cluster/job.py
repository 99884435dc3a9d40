"""Joining the process group, under any launcher or none."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from accel.cluster.allocation import detect_allocation
from accel.cluster.layout import LOOPBACK, Layout, detect_layout
from accel.cluster.placement import ClusterSettings, choose_device, place_ranks
from accel.cluster.rendezvous import Member, meet
from accel.cluster.restarts import Attempt
from accel.common import devices
from accel.common.errors import Preempted
from accel.common.ranks import Ranks, open_host_group

logger = logging.getLogger(__name__)

_SECONDS_TO_LEAVE = 10


@dataclass(frozen=True, kw_only=True)
class Job:
    """A process group that has been joined, as one of its ranks sees it."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    device: torch.device
    backend: str
    address: str
    timeout: float
    members: list[Member]
    job_id: str = ""
    restart_count: int = 0
    attempt: Attempt = Attempt()  # noqa: RUF009

    @property
    def ranks_sharing_cores(self) -> int:
        me = self.members[self.rank]
        return sum((other.host, other.cores) == (me.host, me.cores) for other in self.members)

    def describe(self) -> str:
        nodes = len({member.host for member in self.members})
        return (
            f"Launcher: {self.launcher}. Rank {self.rank} of {self.world_size} on {nodes} node{'s' * (nodes > 1)} "
            f"({self.local_rank} of {self.local_size} on {self.members[self.rank].host}), "
            f"device {self.device}, backend {self.backend}, rank 0 at {self.address}."
        )


_current: Job | None = None


def current_job() -> Job | None:
    """Return the job from `init_distributed`, as long as its process group exists."""
    return _current if dist.is_initialized() else None


def init_distributed(**settings: Any) -> Job:
    """Join the process group under any launcher, or none. Takes the keys of a config's `distributed` section."""
    if job := current_job():
        return job
    checked = ClusterSettings.from_config(settings)
    job = join(detect_layout() or Layout(), checked)
    torch.set_num_threads(devices.thread_share(job.ranks_sharing_cores))
    return job


def join(layout: Layout, settings: ClusterSettings) -> Job:
    global _current
    if not layout.store_is_served:  # where the launcher holds the store, no other place will do
        layout = replace(
            layout, address=settings.primary_address or layout.address, port=settings.primary_port or layout.port
        )
    if dist.is_initialized():  # by the user's own script
        store = None
        members = [Member(**member) for member in Ranks().gather(vars(Member.this_process()))]
        layout = replace(layout, rank=dist.get_rank(), world_size=dist.get_world_size())
    else:
        store, members = meet(layout, settings.timeout)
    neighbours = [rank for rank, member in enumerate(members) if member.host == members[layout.rank].host]
    local_rank = neighbours.index(layout.rank) if layout.local_rank is None else layout.local_rank
    local_size = layout.local_size or len(neighbours)
    timeout = timedelta(seconds=settings.timeout)
    if store is None:
        device = choose_device(replace(settings, backend=str(dist.get_backend())), local_rank, local_size, True)
        devices.activate(device)
    else:
        is_launched = layout.launcher != "none"
        device, backend = place_ranks(store, members, layout.rank, settings, local_rank, local_size, is_launched)
        if len(members) > 1 and sys.platform == "linux" and len({member.host_identity for member in members}) == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # whatever the machine's own name resolves to
        rendezvous = {} if backend == "mpi" else {"store": store, "rank": layout.rank, "world_size": layout.world_size}
        dist.init_process_group(backend, timeout=timeout, **rendezvous)  # type: ignore[arg-type]
    open_host_group(timeout)
    _current = Job(
        launcher=layout.launcher,
        rank=layout.rank,
        world_size=layout.world_size,
        local_rank=local_rank,
        local_size=local_size,
        device=device,
        backend=str(dist.get_backend()),
        address=layout.address or (members[0].host if len(neighbours) < len(members) else LOOPBACK),
        timeout=settings.timeout,
        members=members,
        job_id=layout.job_id,
        restart_count=layout.restart_count,
        attempt=layout.attempt,
    )
    logger.info("%s", _current.describe())
    _warn_of_surprises(_current, settings)
    return _current


@contextmanager
def joined(layout: Layout, settings: ClusterSettings) -> Iterator[Job]:
    """Join for the length of the block, or use the group that the caller has joined."""
    is_ours = not dist.is_initialized()
    job = replace(current_job() or join(layout, settings), attempt=layout.attempt)
    threads = torch.get_num_threads()
    if is_ours:
        torch.set_num_threads(devices.thread_share(job.ranks_sharing_cores))
    are_all_leaving = job.world_size == 1  # a group with a dead member can't be left
    try:
        yield job
        are_all_leaving = True
    except Preempted:
        are_all_leaving = True
        raise
    finally:
        torch.set_num_threads(threads)
        if is_ours and are_all_leaving:
            _leave_group(job)


def _leave_group(job: Job) -> None:
    """Destroy the process group, with a time limit: NCCL's teardown waits for ranks that may have been killed."""

    def leave() -> None:
        devices.activate(job.device)  # each thread has a current device of its own
        dist.destroy_process_group()

    if job.world_size == 1:
        leave()
        return
    thread = threading.Thread(target=leave, name="accel-teardown", daemon=True)
    thread.start()
    thread.join(min(job.timeout, _SECONDS_TO_LEAVE))
    if thread.is_alive():
        logger.warning("The process group did not close in time, and is left to end with the process.")


def _warn_of_surprises(job: Job, settings: ClusterSettings) -> None:
    if job.launcher == "none":
        allocation = detect_allocation()
        if allocation and len(allocation.hosts) > settings.num_nodes:
            logger.warning(
                "The %s allocation has %d nodes, and this run uses only %d. To use all, start it with `accel launch`.",
                *(allocation.scheduler, len(allocation.hosts), settings.num_nodes),
            )
    elif settings.num_processes not in (None, job.local_size, job.world_size):
        logger.warning(
            "distributed.num_processes is %d, but %s started %d on this node, and its count wins.",
            *(settings.num_processes, job.launcher, job.local_size),
        )
