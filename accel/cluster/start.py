"""Running a function as every rank of a job, whoever starts the processes."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch.distributed as dist

from accel.cluster.allocation import detect_allocation
from accel.cluster.faults import watched
from accel.cluster.job import Job, joined
from accel.cluster.layout import LOOPBACK, Layout, detect_layout
from accel.cluster.placement import choose_backend, choose_device
from accel.cluster.referee import Verdict
from accel.cluster.rendezvous import serve_store
from accel.cluster.settings import ClusterSettings
from accel.cluster.signals import stop_requests
from accel.cluster.workers import SUSPICION, Tell, run_workers
from accel.common.errors import ConfigurationError, Preempted
from accel.common.logs import FILE_ONLY, quieten_console, run_log
from accel.common.plugins import import_plugins

logger = logging.getLogger(__name__)

T = TypeVar("T")


def run_job(
    function: Callable[[Job], T],
    settings: ClusterSettings,
    node_rank: int = 0,
    job_id: str = "",
    time_limit: float | None = None,
) -> list[T]:
    """Call `function` on each rank that this command stands for, and return their results.

    Under a launcher, that is this process. Otherwise it starts this node's workers, unless one process is all there is.
    `job_id` must be the same on all nodes.
    """
    import_plugins()  # one may bring the device, or the launcher
    layout = detect_layout()
    if layout or dist.is_initialized():
        return [_run_rank(function, settings, layout or Layout())]
    layouts = _own_layouts(settings, node_rank, job_id)
    choose_backend(settings, choose_device(settings, 0, len(layouts)))  # refuse now what each worker would
    if layouts[0].world_size == 1 and time_limit is None:
        return [_run_rank(function, settings, layouts[0])]
    if settings.backend == "mpi":
        raise ConfigurationError("distributed.backend: 'mpi' needs its ranks to be started by mpirun or srun.")
    if settings.num_nodes == 1:
        store = serve_store(LOOPBACK, settings.primary_port, settings.timeout)
        layouts = [replace(layout, port=store.port, store_is_served=True) for layout in layouts]
    return run_workers(partial(_run_rank, function, settings), layouts, time_limit)


def _own_layouts(settings: ClusterSettings, node_rank: int, job_id: str) -> list[Layout]:
    if not 0 <= node_rank < settings.num_nodes:
        raise ConfigurationError(f"--node-rank is {node_rank}, but distributed.num_nodes is {settings.num_nodes}.")
    count = settings.processes_per_node
    allocation = detect_allocation()
    address = LOOPBACK
    port = ""
    if settings.num_nodes > 1:
        address = os.environ.get("MASTER_ADDR") or (allocation.hosts[0] if allocation else LOOPBACK)
        port = os.environ.get("MASTER_PORT", "")
    first = Layout(
        world_size=count * settings.num_nodes,
        local_size=count,
        address=address,
        port=int(port) if port.isdecimal() else None,
        job_id=f"{allocation.job_id if allocation else ''}/{job_id}",
        restart_count=allocation.restart_count if allocation else 0,
    )
    return [replace(first, rank=node_rank * count + index, local_rank=index) for index in range(count)]


def _run_rank(function: Callable[[Job], T], settings: ClusterSettings, layout: Layout, tell: Tell | None = None) -> T:
    def announce(verdict: Verdict) -> None:
        logger.error("%s", verdict.message, extra=FILE_ONLY if tell else None)
        if tell:
            tell(verdict.status, verdict.message)

    suspect = partial(tell, SUSPICION) if tell else None
    if layout.rank > 0:
        quieten_console()
    try:
        with stop_requests(), run_log(), joined(layout, settings) as job, watched(job, announce, suspect):
            return function(job)
    except Preempted as error:
        if layout.world_size > 1 and not tell:
            if layout.rank == 0:
                logger.info("%s", error)
            error.announced = True  # the command then exits without waiting for the backend's threads
        raise
