"""What the manuals of Slurm, PBS and MPICH say that a job meets."""

import os
import signal
import stat
import subprocess
import sys
from contextlib import suppress

import pytest

from accel.common.processes import is_stopped
from tests.cluster.rigs import MPIEXEC, RIGS, TRAIN, assert_ran, mpich, pbs, processes_in, run, slurm
from tests.support import ACCEL, checkpoints, environment, is_running, wait_for, write_config

pytestmark = pytest.mark.slow

SHOW_GPUS = """
import subprocess
from accel.cluster.allocation import detect_allocation

allocation = detect_allocation()
show = ["sh", "-c", "echo $SLURMD_NODENAME=$CUDA_VISIBLE_DEVICES"]
lines = []
for command in allocation.commands(show):
    lines += subprocess.check_output(command, env=allocation.environment(), text=True, timeout=20).split()
print("GPUs:", *sorted(lines))
"""


@slurm
def test_each_nodes_agent_gets_all_its_gpus_beside_another_step(tmp_path):
    both = "node01=0,1 node02=0,1"
    requests = {
        "--ntasks=4 --gpus-per-task=1": both,
        "--gpus=4 --ntasks-per-gpu=1": both,
        "--ntasks=3 --gpus-per-task=1": "node01=0,1 node02=0",
        "--ntasks=4 --gpus-per-node=2 --gpus-per-task=1": both,
        "--ntasks-per-node=2 --gres=gpu:2 --gpu-bind=single:1": both,
        "--gres=gpu:1 --exclusive": "node01=0 node02=0",
        "--ntasks=2": "node01= node02=",
    }
    (tmp_path / "show.py").write_text(SHOW_GPUS)
    (tmp_path / "job.sh").write_text(
        "#!/bin/bash\n"
        "srun sh -c 'touch busy-$SLURM_JOB_ID; until [ -e done-$SLURM_JOB_ID ]; do sleep 0.1; done' &\n"
        "until [ -e busy-$SLURM_JOB_ID ]; do sleep 0.1; done\n"
        f"{sys.executable} show.py\n"
        "touch done-$SLURM_JOB_ID; wait\n"
    )
    steer = [f"sbatch --quiet --nodes=2 {options} --output=%j.log job.sh" for options in requests]
    steer.append('while [ -n "$(squeue -h)" ]; do sleep 0.2; done')
    run(tmp_path, RIGS / "slurm-sandbox", "bash", "-ec", "\n".join(steer))
    for job, (options, wanted) in enumerate(requests.items(), 1):
        assert f"GPUs: {wanted}\n" in (tmp_path / f"{job}.log").read_text(), options


def signal_sessions(sessions, number):
    """As PBS signals a job."""
    for pid in processes_in(sessions):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def test_pbs_reaches_every_rank_through_the_jobs_sessions(tmp_path):
    write_config(tmp_path, processes=None, callbacks=[{"type": "mishap", "what": "wait"}])
    options = {"cwd": tmp_path, "env": environment(**pbs(tmp_path)), "start_new_session": True, "umask": 0o027}
    with subprocess.Popen([*ACCEL, "launch", "--", *TRAIN], **options) as job:
        sessions = {job.pid}
        try:
            wait_for((tmp_path / "run" / "mishap").exists, 200)
            lines = [line.split() for line in (tmp_path / "nodes.sessions").read_text().splitlines()]
            sessions |= {int(task) for _, task in lines}
            assert {int(starter) for starter, _ in lines} == {job.pid}
            ranks = [int(path.read_text()) for path in tmp_path.glob("run/pid-*")]
            assert len(ranks) == 2

            signal_sessions(sessions, signal.SIGSTOP)
            wait_for(lambda: all(map(is_stopped, ranks)), 10)
            signal_sessions(sessions, signal.SIGCONT)

            signal_sessions(sessions, signal.SIGTERM)
            assert job.wait(100) == 75
        finally:
            signal_sessions(sessions, signal.SIGKILL)
    assert checkpoints(tmp_path / "run") == ["step-00000002"]
    assert not any(map(is_running, ranks))
    assert stat.S_IMODE((tmp_path / "run" / "steps.jsonl").stat().st_mode) == 0o640


def test_launch_starts_a_rank_for_each_device_that_a_plugin_brings(tmp_path):
    variables = pbs(tmp_path) | {"ACCEL_SIMULATED_DEVICES": "2"}
    (tmp_path / "nodes").write_text("localhost\n")
    words = ["doctor", "--include-package", "accel.testing.simulated_device"]
    output = run(tmp_path, *ACCEL, "launch", "--", *words, **variables)
    assert "world size  2, over simccl" in output and "local rank 1 of 2, sim:1" in output


@mpich
def test_mpich_stops_on_a_signal_and_goes_on(tmp_path):
    write_config(tmp_path, processes=None, callbacks=[{"type": "mishap", "what": "wait"}])
    command = [MPIEXEC, "-n", "2", *ACCEL, *TRAIN, "--recover"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdin=subprocess.DEVNULL) as job:
        try:
            wait_for((tmp_path / "run" / "mishap").exists, 200)
            job.send_signal(signal.SIGTERM)
            assert job.wait(100) == 75
        finally:
            job.kill()
    assert checkpoints(tmp_path / "run") == ["step-00000002"]
    run(tmp_path, *command)
    assert_ran(tmp_path, "mpich", 2)


CROSSED = """
import os, time
from pathlib import Path
from accel.cluster.layout import detect_layout
from accel.cluster.rendezvous import meet

launch = os.environ["LAUNCH"]
layout = detect_layout()
Path(f"{launch}{layout.rank}").write_text(str(os.getpid()))
# The first launch's rank 0 and the second's rank 1 are alone for a while.
if (launch, layout.rank) in (("a", 1), ("b", 0)):
    while not (Path("a0").exists() and Path("b1").exists()):
        time.sleep(0.1)
    time.sleep(2)
store, members = meet(layout, 60)
assert [str(member.pid) for member in members] == [Path(f"{launch}{rank}").read_text() for rank in (0, 1)]
time.sleep(2 if layout.rank == 0 else 0)  # the store must outlast the other rank's reading
"""


@mpich
def test_two_mpiexec_in_one_job_keep_their_own_ranks(tmp_path):
    (tmp_path / "crossed.py").write_text(CROSSED)
    mpiexec = f"{MPIEXEC} -n 2 {sys.executable} crossed.py </dev/null"
    run(tmp_path, "bash", "-ec", f"LAUNCH=a {mpiexec} & LAUNCH=b {mpiexec}; wait $!", PBS_JOBID="7.pbs")
