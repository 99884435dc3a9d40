"""What `accel launch` runs on each node: torchrun's agent, in the batch script's environment."""

import json
import logging
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from accel.cluster.launch import ABORT, ORDERS, STOP, Orders, status_file, worst
from accel.cluster.signals import StopRequest, stop_requests
from accel.common.errors import EXIT_FAILURE
from accel.common.files import atomic_file
from accel.common.processes import STOP_SIGNALS, usable_cores

_OF_THE_NODE = re.compile(
    r"SLURM|PBS_(NODENUM|TASKNUM|VNODENUM|MOMPORT|JOBCOOKIE)|HOSTNAME$|TMPDIR$|.*_VISIBLE_DEVICES$"
)


def main(folder: Path, node: int) -> int:
    orders = Orders(**json.loads((folder / ORDERS).read_text()))
    os.chdir(orders.directory)
    own = {name: value for name, value in os.environ.items() if _OF_THE_NODE.match(name)}
    os.environ.clear()
    os.environ.update(orders.environment | own)
    status = EXIT_FAILURE
    try:
        with stop_requests() as request:
            status = _run_agent(folder, orders, node, request)
    finally:
        with atomic_file(status_file(folder, node)) as file:
            file.write(b"%d" % status)
    return status


def _run_agent(folder: Path, orders: Orders, node: int, request: StopRequest) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from accel.common import devices

    processes = orders.processes or max(devices.device_count(), 1)
    # PBS sets this to the node's cores, which every rank would then try to use.
    if "PBS_JOBID" in os.environ and os.environ.get("OMP_NUM_THREADS") == os.environ.get("NCPUS"):
        os.environ["OMP_NUM_THREADS"] = str(max(1, int(os.environ.get("NCPUS") or len(usable_cores())) // processes))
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
        signals_to_handle="SIGINT",
        shutdown_timeout=10,
    )
    threading.Thread(target=_relay, args=(folder, node, request), daemon=True).start()
    # The ranks start with the stop signals ignored, so one that comes while Python starts doesn't kill them.
    wrapper = f'trap "" {" ".join(s.name[3:] for s in STOP_SIGNALS)}; echo $$ >>"$0"; exec "$@"'
    words = ["-c", wrapper, str(folder / f"pids-{node}"), sys.executable, "-u", "-m", "accel", *orders.words]
    try:
        elastic_launch(config, "/bin/sh")(*(word.replace("$", "$$") for word in words))  # torch fills in `${...}`
    except ChildFailedError as error:
        return worst([failure.exitcode for failure in error.failures.values()])
    return 0


def _relay(folder: Path, node: int, request: StopRequest) -> None:
    """Pass a stop on, again and again since a rank may not be listening yet. End the ranks if the launcher is gone."""
    pids: list[int] = []
    while True:
        time.sleep(0.25)
        names = os.listdir(folder) if folder.is_dir() else [ABORT]
        with suppress(OSError):
            pids = list(map(int, (folder / f"pids-{node}").read_text().split()))
        for pid in pids if ABORT in names or STOP in names or request.signal_number else []:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if ABORT in names else signal.SIGUSR1)
        if ABORT in names:
            time.sleep(2)
            os._exit(EXIT_FAILURE)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(os.environ.get(sys.argv[2], sys.argv[2]))))
