"""Running a function as every rank of a job, whoever starts the processes."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeVar

import torch.distributed as dist

from accel.cluster.allocation import detect_allocation
from accel.cluster.faults import RootCause, watched
from accel.cluster.job import Job, joined
from accel.cluster.layout import LOOPBACK, Layout, detect_layout
from accel.cluster.placement import ClusterSettings, choose_backend, choose_device
from accel.cluster.rendezvous import serve_store
from accel.cluster.restarts import Attempt, LaunchedCommand, uses_mpi, with_restarts
from accel.cluster.signals import stop_requests
from accel.cluster.workers import SUSPICION, Tell, run_workers
from accel.common.config.registrable import import_plugins
from accel.common.errors import AccelError, ConfigurationError, PassTooLarge, Preempted, TrainingError
from accel.common.logs import FILE_ONLY, quieten_console, run_log
from accel.common.processes import exit_at_once

logger = logging.getLogger(__name__)

T = TypeVar("T")


def run_job(
    function: Callable[[Job], T],
    settings: ClusterSettings,
    node_rank: int = 0,
    job_id: str = "",
    time_limit: float | None = None,
    max_restarts: int | None = None,
    in_workers: bool = False,
) -> list[T]:
    """Call `function` on each rank that this command stands for, and return their results.

    Under a launcher, that is this process. Otherwise it starts this node's workers, unless one process is all there is.
    `job_id` must be the same on all nodes. With `max_restarts`, `function` must be able to resume: it is called again
    after every `PassTooLarge`, and that many times after a rank is lost. With `in_workers`, even a single rank runs in
    a worker, so that the caller outlives its crash.
    """
    import_plugins()  # one may bring the device, or the launcher
    layout = detect_layout()
    if max_restarts and (dist.is_initialized() or settings.backend == "mpi" or (layout and uses_mpi())):
        raise ConfigurationError(
            "--max-restarts trains in workers that can be replaced, but this process has joined the other ranks "
            "itself, by MPI or in your script. Leave it out, and have the launcher run the job again with --recover."
        )
    # Only a worker can be replaced when it dies.
    needs_workers = in_workers or bool(max_restarts)
    if layout or dist.is_initialized():
        layouts = [layout or Layout()]
    else:
        layouts = _own_layouts(settings, node_rank, job_id)
        choose_backend(settings, choose_device(settings, 0, len(layouts)))  # refuse now what each worker would
        needs_workers |= layouts[0].world_size > 1 or time_limit is not None
        if needs_workers and settings.backend == "mpi":
            raise ConfigurationError("distributed.backend: 'mpi' needs its ranks to be started by mpirun or srun.")
        if needs_workers and settings.num_nodes == 1:
            store = serve_store(LOOPBACK, settings.primary_port, settings.timeout)
            layouts = [replace(layout, port=store.port, store_is_served=True) for layout in layouts]

    def start(attempt: Attempt) -> list[T]:
        own = [replace(layout, attempt=attempt) for layout in layouts]
        if needs_workers:
            return run_workers(partial(_run_worker, function, settings), own, time_limit)
        return [_run_here(function, settings, own[0])]

    if max_restarts is None or (dist.is_initialized() and dist.get_world_size() > 1):
        return start(Attempt())
    return with_restarts(start, max_restarts)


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


def _run_worker(function: Callable[[Job], T], settings: ClusterSettings, layout: Layout, tell: Tell) -> T:
    """Run a rank whose supervisor shows how the job ended, and restarts it."""

    def announce(root_cause: RootCause) -> None:
        logger.error("%s", root_cause.message, extra=FILE_ONLY)
        tell(root_cause.status, root_cause.message, root_cause.kind)

    def leave(error: AccelError) -> NoReturn:
        tell(error.exit_status, str(error), type(error).__name__)
        exit_at_once(error.exit_status)

    def suspect(message: str) -> None:
        tell(SUSPICION, message, "")

    return _run_rank(function, settings, layout, partial(watched, announce=announce, leave=leave, suspect=suspect))


def _run_here(function: Callable[[Job], T], settings: ClusterSettings, layout: Layout) -> T:
    """Run a rank in this process: the only one, or one of a launcher's or of the caller's own process group."""
    command = LaunchedCommand()
    is_restartable = bool(layout.attempt.command_id)

    def next_attempt(error: AccelError) -> Attempt | None:
        return layout.attempt.after(error, 0) if is_restartable and not command.obstacle() else None

    def announce(root_cause: RootCause) -> None:
        error = root_cause.as_error()
        logger.error("%s", error, extra=FILE_ONLY if next_attempt(error) else None)
        if isinstance(error, PassTooLarge) and command.obstacle():
            logger.error("Resume the run with --recover. It can't restart itself, since %s.", command.obstacle())

    def restart_if_due(error: AccelError) -> None:
        if attempt := next_attempt(error):
            command.restart(attempt)

    def leave(error: AccelError) -> NoReturn:
        restart_if_due(error)
        exit_at_once(error.exit_status)

    try:
        return _run_rank(function, settings, layout, partial(watched, announce=announce, leave=leave))
    except Preempted as error:
        if layout.world_size > 1:
            if layout.rank == 0:
                logger.info("%s", error)
            error.announced = True  # the command then exits without waiting for the backend's threads
        raise
    except PassTooLarge as error:
        if layout.world_size == 1:  # with no other rank to wait for, this process can simply begin again
            raise
        restart_if_due(error)
        final = TrainingError(str(error))
        final.announced = error.announced
        raise final from None


def _run_rank(
    function: Callable[[Job], T],
    settings: ClusterSettings,
    layout: Layout,
    watching: Callable[[Job], AbstractContextManager[None]],
) -> T:
    if layout.rank > 0:
        quieten_console()
    with stop_requests(), run_log():
        if layout.attempt.notice:
            logger.warning("%s", layout.attempt.notice)
        with joined(layout, settings) as job, watching(job):
            return function(job)
