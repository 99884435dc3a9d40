import os
import signal
import subprocess
import time
from itertools import cycle

import pytest

import accel
from accel.cluster.layout import Layout
from accel.cluster.rendezvous import meet
from tests.support import (
    ACCEL,
    BACKENDS,
    assert_as_one_process,
    assert_same_bits,
    checkpoints,
    environment,
    is_running,
    make_config,
    wait_for,
    write_config,
)

NOISY = {"loader": {"shuffle": True}, "model": {"dropout": 0.2}, "optimizer": "adam"}


def mishap(what, **options):
    return [{"type": "mishap", "what": what, **options}]


def pids(run):
    return [int(path.read_text()) for path in run.glob("pid-*")]


@pytest.mark.parametrize(
    ("backend", "what", "rank", "message"),
    [
        ("torch", "raise", 1, r"rank 1 \(on \S+\) failed with ZeroDivisionError: the user's own fault"),
        ("pipeline", "raise", 0, "rank 0 .* failed with ZeroDivisionError"),
        ("fairscale_fsdp", "SIGKILL", 2, "rank 2 was killed by SIGKILL"),
        ("torch_fsdp", "SIGKILL", 0, "rank 0 was killed by SIGKILL"),
        ("torch_fsdp", "sleep", 1, "rank 1 .* froze"),
        ("torch", "SIGSTOP", 2, "rank 2 .* froze"),
        ("torch", "SIGSTOP", 0, "rank 0 .* stopped responding"),
    ],
)
@pytest.mark.slow
def test_a_fault_on_one_rank_ends_all_with_its_cause(tmp_path, capfd, backend, what, rank, message):
    timeout = 60 if what in ("raise", "SIGKILL") else 4
    with pytest.raises(accel.TrainingError, match=message):
        accel.train(
            make_config(tmp_path, backend, 3, distributed={"timeout": timeout}, callbacks=mishap(what, rank=rank)),
            tmp_path / "run",
        )
    assert (
        timeout == 4 or time.time() - float((tmp_path / "run" / "mishap").read_text()) < 10
    )  # far short of the timeout
    assert len(pids(tmp_path / "run")) == 3 and not any(map(is_running, pids(tmp_path / "run")))
    assert capfd.readouterr().err.count("Traceback") == (what == "raise")


@pytest.mark.parametrize(
    ("backend", "what", "step"), list(zip(BACKENDS, cycle(["SIGTERM", "SIGUSR1"]), cycle([2, 4, 5, 3])))
)
@pytest.mark.slow
def test_a_signal_to_one_rank_saves_once_and_resumes_exactly(tmp_path, cli, backend, what, step):
    if backend == "pipeline":  # the undisturbed run must not plan for itself
        backend = {"type": backend, "deployment_file": str(tmp_path / "plan.json")}
    accel.train(make_config(tmp_path, backend, 2, **NOISY), tmp_path / "whole")
    config = write_config(
        tmp_path, backend, 2, callbacks=mishap(what, step=step), checkpointer={"save_completed_epochs": False}, **NOISY
    )
    assert cli("train", config, "-s", tmp_path / "run")[0] == 75 and checkpoints(tmp_path / "run") == [
        f"step-{step:08d}"
    ]
    assert cli("train", config, "-s", tmp_path / "run", "-r")[0] == 0
    assert_same_bits(tmp_path / "run", tmp_path / "whole")


@accel.TrainerCallback.register("signal_in_validation")
class SignalInValidation(accel.TrainerCallback):
    only_reports = True

    def on_batch(self, trainer, is_training, **kwargs):
        if not is_training:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_cuts_validation_short_and_the_resumed_run_repeats_it(tmp_path):
    config = make_config(tmp_path)
    config["validation_data_path"] = config["train_data_path"]
    with pytest.raises(accel.Preempted, match="at step 4"):
        accel.train(config, tmp_path / "run", {"trainer.callbacks": ["signal_in_validation"]})
    assert not (tmp_path / "run" / "metrics_epoch_0.json").exists()
    assert accel.train(config, tmp_path / "run", recover=True)["validation_rows"] == 23
    assert (tmp_path / "run" / "metrics_epoch_0.json").exists()
    assert_as_one_process(tmp_path / "run")


@pytest.mark.parametrize(
    ("target", "number", "status"),
    [("group", signal.SIGTERM, 75), ("command", signal.SIGUSR1, 75), ("command", signal.SIGKILL, -9)],
)
@pytest.mark.slow
def test_signals_from_outside_and_the_folders_lock(tmp_path, cli, target, number, status):
    config, run = (
        write_config(tmp_path, "torch", 2, loader={"num_workers": 1}, callbacks=mishap("wait")),
        tmp_path / "run",
    )
    command = [*ACCEL, "train", config, "-s", run, "--include-package", "tests.support"]
    with subprocess.Popen(command, env=environment(), start_new_session=True) as job:
        try:
            wait_for((run / "mishap").exists)
            if number == signal.SIGKILL:
                refusal = cli("train", config, "-s", run, "-f")
                assert refusal[0] == 2 and "is in use by another job" in refusal[2]
            (os.killpg if target == "group" else os.kill)(job.pid, number)
            assert job.wait(60) == status
        finally:
            job.kill()
    session = lambda: [pid for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))) if in_session(pid, job.pid)]  # noqa: E731
    wait_for(lambda: not session(), 10)
    assert cli("train", config, "-s", run, "-r")[0] == 0  # the lock ended with its job
    assert_as_one_process(run)


def in_session(pid, session):
    try:
        return os.getsid(pid) == session and is_running(pid)
    except OSError:
        return False


def test_start_up_that_times_out_lists_the_absent(tmp_path, cli):
    config = write_config(tmp_path, "torch", 2, distributed={"num_nodes": 2, "timeout": 2})
    status, _, err = cli("train", config, "-s", tmp_path / "run")
    assert status == 1 and "ranks 2, 3 of 4 never came" in err
    with pytest.raises(accel.TrainingError, match="rank 0 never came"):
        meet(Layout(rank=1, world_size=2, address="127.0.0.1", job_id=str(tmp_path)), timeout=0.3)
