"""What `accel launch` runs on each node: torchrun's agent, in the batch script's environment."""

import argparse
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.cluster.launch import ABORT, ORDERS, STOP, Orders, status_file, worst
from accel.cluster.signals import SecondInterrupt, StopRequest, stop_requests
from accel.common.errors import EXIT_FAILURE
from accel.common.files import atomic_file
from accel.common.plugins import import_plugins
from accel.common.processes import die_with_parent, ignore_stop_signals, usable_cores
from accel.common.streams import tolerant_streams

_OF_THE_NODE = re.compile(
    r"SLURM|PBS_(NODENUM|TASKNUM|VNODENUM|MOMPORT|JOBCOOKIE)|HOSTNAME$|TMPDIR$|.*_VISIBLE_DEVICES$"
)
_SECONDS_TO_END = 10


def main(folder: Path, node: int) -> int:
    orders = Orders(**json.loads((folder / ORDERS).read_text()))
    os.chdir(orders.directory)
    os.umask(orders.umask)  # PBS gives a task the job's, 077 by default, whatever the script has set since
    own = {name: value for name, value in os.environ.items() if _OF_THE_NODE.match(name)}
    os.environ.clear()
    os.environ.update(orders.environment | own)
    status = EXIT_FAILURE
    try:
        with stop_requests(SecondInterrupt.IGNORE) as request, tolerant_streams():
            status = _run_agent(folder, orders, node, request)
    finally:
        with atomic_file(status_file(folder, node)) as file:
            file.write(b"%d" % status)
    return status


def _run_agent(folder: Path, orders: Orders, node: int, request: StopRequest) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from accel.common.torch_versions import elastic_agent_options

    processes = orders.processes or max(_count_devices(orders.words), 1)
    # PBS sets this to the node's cores, which every rank would then try to use.
    if "PBS_JOBID" in os.environ and os.environ.get("OMP_NUM_THREADS") == os.environ.get("NCPUS"):
        cores = int(os.environ.get("NCPUS") or len(usable_cores()))
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores // processes))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks say what went wrong
    config = LaunchConfig(
        min_nodes=orders.nodes,
        max_nodes=orders.nodes,
        nproc_per_node=processes,
        run_id=orders.job_id,
        rdzv_backend="static",
        rdzv_endpoint=f"{orders.address}:{orders.port}",
        rdzv_configs={"rank": node},
        max_restarts=0,  # `accel launch` restarts, since it must not after bad input or a stop signal
        signals_to_handle="SIGQUIT",  # it kills the ranks on those that it handles
        **elastic_agent_options(_SECONDS_TO_END),
    )
    ranks = _take_over_starting()
    threading.Thread(target=_relay, args=(folder, ranks, request), daemon=True).start()
    words = [word.replace("$", "$$") for word in orders.words]  # torch fills in `${...}`
    try:
        elastic_launch(config, sys.executable)("-u", "-m", "accel", *words)
    except ChildFailedError as error:
        return worst([failure.exitcode for failure in error.failures.values()])
    return 0


def _count_devices(words: list[str]) -> int:
    """Of those that the ranks will see, which a plugin may bring."""
    from accel.common import devices

    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--include-package", action="append", default=[])
    with suppress(Exception):  # the ranks meet the same fault, and report it properly
        import_plugins(parser.parse_known_args(words)[0].include_package)
    return devices.device_count()


def _take_over_starting() -> list[subprocess.Popen[bytes]]:
    """Have torch's agent start the ranks in this session. Returns the list to which each will be added.

    torch gives each a session of its own, but PBS kills, suspends and bills a task by its session.
    """
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    ranks: list[subprocess.Popen[bytes]] = []

    def prepare() -> None:
        ignore_stop_signals()  # so that one that comes while Python starts doesn't kill the rank
        die_with_parent()

    def start(handler: Any, words: tuple[str, ...], environment: dict[str, str]) -> subprocess.Popen[bytes]:
        # A process group of its own, since that is what torch signals.
        ranks.append(subprocess.Popen(words, env=environment, process_group=0, preexec_fn=prepare))
        return ranks[-1]

    SubprocessHandler._popen = start  # type: ignore[method-assign, assignment]
    return ranks


def _relay(folder: Path, ranks: list[subprocess.Popen[bytes]], request: StopRequest) -> None:
    """Pass a stop on, again and again since a rank may not be listening yet. End the ranks if the launcher is gone."""
    while True:
        time.sleep(0.25)
        try:
            names = os.listdir(folder)
        except OSError:
            names = [] if os.path.isdir(folder) else [ABORT]
        if ABORT in names:
            break
        if STOP in names or request.signal_number:
            for rank in ranks:
                rank.send_signal(signal.SIGUSR1)
    for rank in ranks:
        rank.kill()
    time.sleep(2)
    os._exit(EXIT_FAILURE)


if __name__ == "__main__":
    node = os.environ.get(sys.argv[2], sys.argv[2])  # a number, or the variable that holds it
    sys.exit(main(Path(sys.argv[1]), int(node)))
