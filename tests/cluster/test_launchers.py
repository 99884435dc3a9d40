"""Real launchers, on rigs that make two nodes of this machine."""

import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

import accel
from tests.cluster.rigs import MPIRUN, RIGS, TORCHRUN, TRAIN, assert_ran, free_port, mpi, pbs, run, slurm, two_hosts
from tests.support import (
    ACCEL,
    assert_as_one_process,
    assert_same_bits,
    environment,
    logged,
    make_config,
    wait_for,
    write_config,
)

pytestmark = pytest.mark.slow


def test_torch_distributed_launch(tmp_path):
    write_config(tmp_path, "torch_fsdp", 1)
    output = run(
        tmp_path,
        sys.executable,
        "-m",
        "torch.distributed.launch",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
        "-m",
        "accel",
        *TRAIN,
    )
    assert "torchrun started 2 on this node, and its count wins" in output
    assert_ran(tmp_path, "torchrun", 2)


@slurm
@pytest.mark.parametrize(("tasks", "on_first"), [(2, 1), (4, 3)])
def test_srun_on_two_nodes(tmp_path, tasks, on_first):
    write_config(tmp_path, processes=None)
    output = run(tmp_path, RIGS / "slurm-sandbox", "srun", "-N2", f"-n{tasks}", *ACCEL, *TRAIN)
    assert f"on 2 nodes (0 of {on_first} on node01)" in output
    assert_ran(tmp_path, "srun", tasks)


@slurm
def test_srun_torchrun(tmp_path):
    write_config(tmp_path, "fairscale_fsdp", None)
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node01:29400", "--rdzv-id=1"]
    run(tmp_path, RIGS / "slurm-sandbox", "srun", "-N2", "-n2", *TORCHRUN, *meeting, "-m", "accel", *TRAIN)
    assert_ran(tmp_path, "torchrun", 2)


@slurm
def test_sbatch_job_is_signalled_requeued_and_ends_with_the_same_bits(tmp_path, cli, monkeypatch):
    accel.train(make_config(tmp_path, "torch_fsdp", 2), tmp_path / "whole")
    write_config(tmp_path, "torch_fsdp", None, callbacks=[{"type": "mishap", "what": "wait"}])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.sh").write_text(
        cli("job-script", "slurm", "config.json", "--nodes", 2, "-s", "run", "--include-package", "tests.support")[1]
    )
    steer = """job=$(sbatch --parsable --output=job.log job.sh)
        until [ -e run/mishap ]; do sleep 0.1; done
        scancel --batch --signal=USR1 "$job"
        while [ -n "$(squeue -h)" ]; do sleep 0.2; done
        cat job.log; scontrol show job "$job" """
    output = run(tmp_path, RIGS / "slurm-sandbox", "bash", "-c", steer)
    assert (
        "Restarts=1" in output and "ExitCode=0:0" in output and "Resumed from run/checkpoints/step-00000002" in output
    )
    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    assert_ran(tmp_path, "torchrun", 2)
    assert not list(tmp_path.glob(".accel-launch-*"))


def test_pbsdsh_carries_the_environment_and_restarts_a_failed_job(tmp_path):
    write_config(tmp_path, processes=None, callbacks=[{"type": "mishap", "what": "SIGKILL", "step": 6}])
    words = [*TRAIN, "-o", "{'trainer.num_epochs': std.extVar('EPOCHS')}"]
    output = run(tmp_path, *ACCEL, "launch", "--max-restarts", 1, "--", *words, EPOCHS="2", **pbs(tmp_path))
    assert (
        "rank 1 (on " in output
        and "Restart 1 of 1" in output
        and "Resumed from run/checkpoints/step-00000004" in output
    )
    assert_ran(tmp_path, "torchrun", 2)


def test_pbsdsh_gives_a_true_exit_status_and_bad_input_is_not_restarted(tmp_path):
    output = run(
        tmp_path,
        *ACCEL,
        "launch",
        "--max-restarts",
        3,
        "--",
        "job-script",
        "pbs",
        "${local_rank}$$.json",
        status=2,
        **pbs(tmp_path),
    )
    assert "${local_rank}$$.json: no such file" in output and "Restart" not in output


@mpi
@pytest.mark.parametrize("backend", ["torch", "mpi"])
def test_mpirun(tmp_path, backend):
    if backend == "mpi" and not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpi4py")
    write_config(tmp_path, backend, None)
    run(
        tmp_path,
        *MPIRUN,
        "-n",
        2,
        "--map-by",
        "ppr:2:node",
        "--bind-to",
        "none",
        *ACCEL,
        *TRAIN,
        "--include-package",
        "accel_mpi",
    )
    assert_ran(tmp_path, "openmpi", 2)


@two_hosts
def test_torchrun_across_two_hosts(tmp_path):
    write_config(tmp_path, processes=None)
    agent = (
        f'{shlex.join(TORCHRUN)} --nnodes=2 --nproc-per-node=$((2 - NODE_RANK)) --node-rank="$NODE_RANK" '
        '--master-addr="$MASTER_ADDR" -m accel "$@"'
    )
    run(tmp_path, RIGS / "two-hosts", "bash", "-c", agent, "-", *TRAIN)
    assert_ran(tmp_path, "torchrun", 3)


@two_hosts
def test_node_rank_across_two_hosts_and_a_folder_that_they_do_not_share(tmp_path):
    write_config(tmp_path, distributed={"num_nodes": 2})
    (tmp_path / ".accel_plugins").write_text("impatient")
    (tmp_path / "impatient.py").write_text("from accel.common import ranks\nranks.SECONDS_TO_SEE = 3")
    train = f'unset MASTER_PORT; {shlex.join([*ACCEL, *TRAIN])} --node-rank "$NODE_RANK"'
    output = run(tmp_path, RIGS / "two-hosts", "bash", "-c", f"{train} && {train} -s /dev/shm/run", status=2)
    assert "rank 1 (on host1) does not see what rank 0 (on host0) wrote" in output
    assert_ran(tmp_path, "none", 2)


def test_elastic_job_loses_a_node_and_finishes_on_the_other(tmp_path):
    write_config(
        tmp_path,
        "torch_fsdp",
        None,
        checkpointer={"save_every_num_batches": 1},
        callbacks=[{"type": "mishap", "what": "sleep", "step": 3}],
    )
    beats = "last_call_timeout=8,keep_alive_interval=1,keep_alive_max_attempt=3"
    meeting = [
        "--nnodes=1:2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--local-addr=127.0.0.1",
    ]

    def agent(is_host):
        command = [*TORCHRUN, *meeting, f"--rdzv-conf=is_host={is_host},{beats}", "-m", "accel", *TRAIN, "--recover"]
        return subprocess.Popen(command, cwd=tmp_path, env=environment())

    with agent(1) as survivor, agent(0) as doomed:
        try:
            wait_for((tmp_path / "run" / "mishap").exists)
            assert (
                json.loads((tmp_path / "run" / "checkpoints" / "step-00000002" / "manifest.json").read_text())[
                    "world_size"
                ]
                == 2
            )
            worker = next(
                int(pid.read_text()) for pid in tmp_path.glob("run/pid-*") if parent_of(pid.read_text()) == doomed.pid
            )
            doomed.kill()
            os.kill(worker, signal.SIGKILL)
            assert survivor.wait(150) == 0
        finally:
            survivor.terminate()
            doomed.terminate()
    assert_as_one_process(tmp_path / "run", world_size=1)
    assert len(logged(tmp_path / "run", "step")) == 8


def parent_of(pid):
    with open(f"/proc/{pid}/stat") as status:
        return int(status.read().rpartition(")")[2].split()[1])
