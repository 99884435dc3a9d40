"""`accel launch`: one torchrun agent on each node of an allocation. Run as a program, this module is that agent.

pbsdsh passes on neither the environment, nor signals, nor exit statuses. So all three go through a private folder in
the working directory, which the nodes share; the same way then serves srun.
"""

import argparse
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from accel.cluster.allocation import Allocation, detect_allocation
from accel.cluster.signals import SecondInterrupt, StopRequest, stop_requests
from accel.common.config.registrable import import_plugins
from accel.common.errors import EXIT_BAD_INPUT, EXIT_FAILURE, EXIT_PREEMPTED, ConfigurationError
from accel.common.processes import current_umask, die_with_parent, ignore_stop_signals, usable_cores
from accel.common.storage.files import atomic_file
from accel.common.streams import tolerant_streams

logger = logging.getLogger(__name__)

_SETTINGS = "settings.json"
_STOP = "stop"
_ABORT = "abort"

_SECONDS_TO_END = 15
"""Seconds from a node's failure until the launcher stops waiting for the others."""
_SECONDS_TO_END_UNAIDED = 5
"""Seconds from a node's failure until the other nodes' ranks are killed."""


@dataclass(frozen=True)
class _LaunchSettings:
    """The launch settings that each node's agent reads."""

    words: list[str]
    environment: dict[str, str]
    directory: str
    umask: int
    nodes: int
    processes: int | None
    address: str
    port: int
    job_id: str


def _status_file(folder: Path, node: int) -> Path:
    return folder / f"status-{node}"


def _worst_status(statuses: Sequence[int]) -> int:
    """Combine exit statuses into one. Bad input wins, since it explains any other failure."""
    if EXIT_BAD_INPUT in statuses:
        return EXIT_BAD_INPUT
    return EXIT_FAILURE if set(statuses) - {0, EXIT_PREEMPTED} else max(statuses, default=0)


# The launcher, in the batch script.


def launch(words: list[str], processes: int | None, max_restarts: int, port: int | None) -> int:
    """Run `accel` with the arguments `words` on every node, and return the job's exit status."""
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
            settings = _LaunchSettings(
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
            logger.info("Starting on %d %s nodes, from %s.", settings.nodes, allocation.scheduler, settings.address)
            status = _attempt(allocation, settings, request)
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


def _attempt(allocation: Allocation, settings: _LaunchSettings, request: StopRequest) -> int:
    try:
        folder = Path(tempfile.mkdtemp(prefix=".accel-launch-", dir=settings.directory))  # only this user can enter it
    except OSError as error:
        raise ConfigurationError(
            f"{settings.directory}: {error.strerror}. Launch from a writable folder that the nodes share."
        ) from None
    starters: list[subprocess.Popen[bytes]] = []
    try:
        (folder / _SETTINGS).write_text(json.dumps(asdict(settings)))
        # Some sites' pbsdsh hand the command to a shell, so it holds none of the user's words.
        libraries = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ]
        agent = ["/usr/bin/env", *libraries, sys.executable, "-m", __name__, str(folder)]
        for command in allocation.commands(agent):
            if not shutil.which(command[0]):
                raise ConfigurationError(f"`{command[0]}` is not on PATH, and it is needed to reach the other nodes.")
            starters.append(_start(command, allocation.environment(), subprocess.DEVNULL))
        return _wait(folder, settings.nodes, starters, request)
    finally:
        _end(folder, starters)
        shutil.rmtree(folder, ignore_errors=True)


def _start(command: Sequence[str], environment: dict[str, str], stdin: int | None = None) -> subprocess.Popen[bytes]:
    """Start srun, pbsdsh or a rank in the job's session, which is what PBS kills, suspends and bills.

    It gets a process group of its own: srun would take a signal to ours as an order to kill the step, and torch's agent
    signals a rank by its group.
    """

    def prepare() -> None:
        # PBS signals the whole session. That must kill neither pbsdsh, nor a rank whose Python is still starting.
        ignore_stop_signals()
        die_with_parent()

    return subprocess.Popen(command, stdin=stdin, env=environment, process_group=0, preexec_fn=prepare)


def _end(folder: Path, starters: list[subprocess.Popen[bytes]]) -> None:
    """Have the agents kill their ranks, which ends srun or pbsdsh too. Kill any of those that remain."""
    with suppress(OSError):
        (folder / _ABORT).touch()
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
    files = [_status_file(folder, node) for node in range(nodes)]
    return [int(file.read_text()) if file.name in present else None for file in files]


def _wait(folder: Path, nodes: int, starters: list[subprocess.Popen[bytes]], request: StopRequest) -> int:
    failed_at = None
    while any(starter.poll() is None for starter in starters):
        time.sleep(0.1)
        if request.signal_number:
            (folder / _STOP).touch()
        # In this order, since an agent writes its status before it ends.
        has_ended = [starters[node % len(starters)].poll() is not None for node in range(nodes)]
        statuses = _statuses(folder, nodes)
        is_lost = any(ended and status is None for ended, status in zip(has_ended, statuses, strict=True))
        if is_lost or _worst_status([status or 0 for status in statuses]) not in (0, EXIT_PREEMPTED):
            failed_at = failed_at or time.monotonic()
            if time.monotonic() - failed_at > _SECONDS_TO_END:
                break
            if time.monotonic() - failed_at > _SECONDS_TO_END_UNAIDED:
                (folder / _ABORT).touch()
    final = _statuses(folder, nodes)
    if silent := [node for node, status in enumerate(final) if status is None]:
        logger.error("No exit status came from node %s. Did it fail, or can't it see %s?", silent, folder.parent)
    return _worst_status([EXIT_FAILURE if status is None else status for status in final])


# The agent, on each node. It takes on the batch script's environment, and starts the node's ranks.


_OF_THE_NODE = re.compile(
    r"SLURM|PBS_(NODENUM|TASKNUM|VNODENUM|MOMPORT|JOBCOOKIE)|HOSTNAME$|TMPDIR$|.*_VISIBLE_DEVICES$"
)
_SECONDS_FOR_RANKS_TO_END = 10


def _agent_main(folder: Path, node: int) -> int:
    settings = _LaunchSettings(**json.loads((folder / _SETTINGS).read_text()))
    os.chdir(settings.directory)
    os.umask(settings.umask)  # PBS gives a task the job's, 077 by default, whatever the script has set since
    own = {name: value for name, value in os.environ.items() if _OF_THE_NODE.match(name)}
    os.environ.clear()
    os.environ.update(settings.environment | own)
    status = EXIT_FAILURE
    try:
        with stop_requests(SecondInterrupt.IGNORE) as request, tolerant_streams():
            status = _run_agent(folder, settings, node, request)
    finally:
        with atomic_file(_status_file(folder, node)) as file:
            file.write(b"%d" % status)
    return status


def _run_agent(folder: Path, settings: _LaunchSettings, node: int, request: StopRequest) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from accel.common.torch_versions import elastic_agent_options

    processes = settings.processes or max(_count_devices(settings.words), 1)
    # PBS sets this to the node's cores, which every rank would then try to use.
    if "PBS_JOBID" in os.environ and os.environ.get("OMP_NUM_THREADS") == os.environ.get("NCPUS"):
        cores = int(os.environ.get("NCPUS") or len(usable_cores()))
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores // processes))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks say what went wrong
    config = LaunchConfig(
        min_nodes=settings.nodes,
        max_nodes=settings.nodes,
        nproc_per_node=processes,
        run_id=settings.job_id,
        rdzv_backend="static",
        rdzv_endpoint=f"{settings.address}:{settings.port}",
        rdzv_configs={"rank": node},
        max_restarts=0,  # `accel launch` restarts, since it must not after bad input or a stop signal
        signals_to_handle="SIGQUIT",  # it kills the ranks on those that it handles
        **elastic_agent_options(_SECONDS_FOR_RANKS_TO_END),
    )
    ranks = _take_over_starting()
    threading.Thread(target=_relay, args=(folder, ranks, request), daemon=True).start()
    words = [word.replace("$", "$$") for word in settings.words]  # torch fills in `${...}`
    try:
        elastic_launch(config, sys.executable)("-u", "-m", "accel", *words)
    except ChildFailedError as error:
        return _worst_status([failure.exitcode for failure in error.failures.values()])
    return 0


def _count_devices(words: list[str]) -> int:
    """Count the devices that the ranks will see, after importing plugins, which may add a device type."""
    from accel.common import devices

    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--include-package", action="append", default=[])
    with suppress(Exception):  # the ranks meet the same fault, and report it properly
        import_plugins(parser.parse_known_args(words)[0].include_package)
    return devices.device_count()


def _take_over_starting() -> list[subprocess.Popen[bytes]]:
    """Have torch's agent start the ranks in this session, not in new ones. Return the list that they are added to."""
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    ranks: list[subprocess.Popen[bytes]] = []

    def start(handler: Any, words: tuple[str, ...], environment: dict[str, str]) -> subprocess.Popen[bytes]:
        ranks.append(_start(words, environment))
        return ranks[-1]

    SubprocessHandler._popen = start  # type: ignore[method-assign, assignment]
    return ranks


def _relay(folder: Path, ranks: list[subprocess.Popen[bytes]], request: StopRequest) -> None:
    """Forward stop requests, repeatedly since a rank may not be listening yet. Kill the ranks on an abort."""
    while True:
        time.sleep(0.25)
        try:
            names = os.listdir(folder)
        except OSError:
            names = [] if os.path.isdir(folder) else [_ABORT]
        if _ABORT in names:
            break
        if _STOP in names or request.signal_number:
            for rank in ranks:
                rank.send_signal(signal.SIGUSR1)
    for rank in ranks:
        rank.kill()
    time.sleep(2)
    os._exit(EXIT_FAILURE)


if __name__ == "__main__":
    node = os.environ.get(sys.argv[2], sys.argv[2])  # a number, or the variable that holds it
    sys.exit(_agent_main(Path(sys.argv[1]), int(node)))
