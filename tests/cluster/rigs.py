"""What the tests of real launchers share."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, assert_as_one_process, environment, is_running

RIGS = ROOT / "tests" / "rigs"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TRAIN = ["train", "config.json", "-s", "run", "--include-package", "tests.support"]
MPIEXEC = str(ROOT / ".mpich" / "bin" / "mpiexec.hydra")  # from .ci/install-mpich
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"]


def needs(*programs, root=False):
    missing = [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")]
    missing += ["root"] * (root and os.geteuid() != 0)
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


slurm = needs("slurmctld", "slurmd", "srun", "ip", root=True)
two_hosts = needs("ip", "unshare", root=True)
mpi = needs("mpirun")
mpich = needs(MPIEXEC)


def run(folder, *command, status=0, **variables):
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == status, done.stdout[-4000:]
    return done.stdout


def assert_ran(folder, launcher, world_size):
    assert f"Launcher: {launcher}." in (folder / "run" / "out.log").read_text().splitlines()[0]
    assert_as_one_process(folder / "run", world_size=world_size)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def pbs(folder):
    (folder / "nodes").write_text("localhost\nlocalhost\n127.0.0.1\n127.0.0.1\n")
    return {"PBS_NODEFILE": str(folder / "nodes"), "PBS_JOBID": "7.pbs", "PATH": f"{RIGS}:{os.environ['PATH']}"}


def processes_in(sessions):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        pid = int(entry.name)
        try:
            if os.getsid(pid) in sessions and is_running(pid):
                found.append(pid)
        except OSError:
            continue
    return found
