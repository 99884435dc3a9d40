"""`accel launch`: one torchrun agent on each node of an allocation.

pbsdsh passes on neither the environment, nor signals, nor exit statuses. So all three go through a private folder in
the working directory, which the nodes share; the same way then serves srun.
"""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from accel.cluster.allocation import Allocation, detect_allocation
from accel.cluster.signals import StopRequest, stop_requests
from accel.common.errors import EXIT_BAD_INPUT, EXIT_FAILURE, EXIT_PREEMPTED, ConfigurationError
from accel.common.processes import current_umask, die_with_parent, ignore_stop_signals

logger = logging.getLogger(__name__)

ORDERS = "orders.json"
STOP = "stop"
ABORT = "abort"

_SECONDS_TO_END = 15
"""After a node has failed, until the others are given up."""
_SECONDS_TO_END_UNAIDED = 5
"""After a node has failed, until the others' ranks are killed."""


@dataclass(frozen=True)
class Orders:
    """What each node's agent reads."""

    words: list[str]
    environment: dict[str, str]
    directory: str
    umask: int
    nodes: int
    processes: int | None
    address: str
    port: int
    job_id: str


def status_file(folder: Path, node: int) -> Path:
    return folder / f"status-{node}"


def worst(statuses: Sequence[int]) -> int:
    """The status that stands for several. Bad input explains any failure beside it."""
    if EXIT_BAD_INPUT in statuses:
        return EXIT_BAD_INPUT
    return EXIT_FAILURE if set(statuses) - {0, EXIT_PREEMPTED} else max(statuses, default=0)


def launch(words: list[str], processes: int | None, max_restarts: int, port: int | None) -> int:
    """Returns the job's exit status."""
    allocation = detect_allocation()
    if allocation is None:
        raise ConfigurationError(
            "`accel launch` runs inside a Slurm or PBS allocation, "
            "and neither SLURM_JOB_NODELIST nor PBS_NODEFILE is set. "
            "On one machine, use `accel train` with distributed.num_processes."
        )
    job_id = f"{allocation.scheduler}-{allocation.job_id or uuid.uuid4().hex}"
    with stop_requests() as request:
        for attempt in range(max_restarts + 1):
            orders = Orders(
                words=words,
                environment=dict(os.environ, ACCEL_RESTART_COUNT=str(attempt)),
                directory=os.getcwd(),
                umask=current_umask(),
                nodes=len(allocation.hosts),
                processes=processes,
                address=allocation.hosts[0],
                port=port or _free_port(),
                job_id=job_id,
            )
            logger.info("Starting on %d %s nodes, from %s.", orders.nodes, allocation.scheduler, orders.address)
            status = _attempt(allocation, orders, request)
            if status != EXIT_FAILURE or request.signal_number or attempt == max_restarts:
                break
            logger.warning(
                "The job failed. Restart %d of %d goes on from its last checkpoint.", attempt + 1, max_restarts
            )
    return status


def _free_port() -> int:
    """A batch script runs on the first node, so a port that is free here is free where the agents meet."""
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])


def _attempt(allocation: Allocation, orders: Orders, request: StopRequest) -> int:
    try:
        folder = Path(tempfile.mkdtemp(prefix=".accel-launch-", dir=orders.directory))  # only this user can enter it
    except OSError as error:
        raise ConfigurationError(
            f"{orders.directory}: {error.strerror}. Launch from a writable folder that the nodes share."
        ) from None
    starters: list[subprocess.Popen[bytes]] = []
    try:
        (folder / ORDERS).write_text(json.dumps(asdict(orders)))
        # Some sites' pbsdsh hand the command to a shell, so it holds none of the user's words.
        libraries = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ]
        agent = ["/usr/bin/env", *libraries, sys.executable, "-m", "accel.cluster.agent", str(folder)]
        for command in allocation.commands(agent):
            if not shutil.which(command[0]):
                raise ConfigurationError(f"`{command[0]}` is not on PATH, and it is needed to reach the other nodes.")
            starters.append(_start(command, allocation.environment()))
        return _wait(folder, orders.nodes, starters, request)
    finally:
        _end(folder, starters)
        shutil.rmtree(folder, ignore_errors=True)


def _start(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start srun or pbsdsh in the job's session, which is what PBS kills and suspends.

    It gets a process group of its own, since srun would take a signal to ours as an order to kill the step.
    """

    def prepare() -> None:
        ignore_stop_signals()  # PBS signals the whole session, and a starter's end would look like a lost node
        die_with_parent()

    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, process_group=0, preexec_fn=prepare)


def _end(folder: Path, starters: list[subprocess.Popen[bytes]]) -> None:
    """Have the agents kill what still runs, which ends their starters too. Kill the starters that this doesn't."""
    with suppress(OSError):
        (folder / ABORT).touch()
    deadline = time.monotonic() + _SECONDS_TO_END_UNAIDED
    for starter in starters:
        starter.terminate()
    for starter in starters:
        with suppress(subprocess.TimeoutExpired):
            starter.wait(max(0, deadline - time.monotonic()))
        starter.kill()
        starter.wait()


def _statuses(folder: Path, nodes: int) -> list[int | None]:
    present = set(os.listdir(folder))  # listing makes NFS look again
    files = [status_file(folder, node) for node in range(nodes)]
    return [int(file.read_text()) if file.name in present else None for file in files]


def _wait(folder: Path, nodes: int, starters: list[subprocess.Popen[bytes]], request: StopRequest) -> int:
    failed_at = None
    while any(starter.poll() is None for starter in starters):
        time.sleep(0.1)
        if request.signal_number:
            (folder / STOP).touch()
        # In this order, since an agent writes its status before it ends.
        has_ended = [starters[node % len(starters)].poll() is not None for node in range(nodes)]
        statuses = _statuses(folder, nodes)
        is_lost = any(ended and status is None for ended, status in zip(has_ended, statuses, strict=True))
        if is_lost or worst([status or 0 for status in statuses]) not in (0, EXIT_PREEMPTED):
            failed_at = failed_at or time.monotonic()
            if time.monotonic() - failed_at > _SECONDS_TO_END:
                break
            if time.monotonic() - failed_at > _SECONDS_TO_END_UNAIDED:
                (folder / ABORT).touch()
    final = _statuses(folder, nodes)
    if silent := [node for node, status in enumerate(final) if status is None]:
        logger.error("No exit status came from node %s. Did it fail, or can't it see %s?", silent, folder.parent)
    return worst([EXIT_FAILURE if status is None else status for status in final])
