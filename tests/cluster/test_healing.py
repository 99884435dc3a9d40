"""Runs of several processes that restart themselves. `python -m tests.soak` has more of them."""

import json

import pytest

import accel
from tests import soak
from tests.cluster.rigs import TORCHRUN, TRAIN, assert_ran, free_port, run
from tests.fragile import fragile_config, struck
from tests.support import assert_as_one_process, checkpoints, logged


def mishap(what, **options):
    return [{"type": "mishap", "what": what, **options}]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 3])
def test_random_kills_and_memory_faults_change_nothing(tmp_path, seed):
    soak.heal(tmp_path / "healed", seed, soak.train_unbroken(tmp_path / "unbroken"))


def test_one_rank_out_of_memory_amid_collectives_restarts_all_by_default(tmp_path):
    fault = {"what": "device", "rank": 1, "when": "backward", "step": 6, "skip": 1}
    accel.train(fragile_config(tmp_path, [fault], "torch_fsdp", 2), tmp_path / "run")
    assert_as_one_process(tmp_path / "run")
    log = (tmp_path / "run" / "out.log").read_text()
    assert "Restarting, since rank 1 ran out of memory in step 7" in log and "checkpoints/step-00000004" in log
    assert checkpoints(tmp_path / "run") == ["step-00000006", "step-00000008"]  # in case step 7 had failed again


def test_a_restart_resumes_its_own_run_even_under_force_and_only_so_often(tmp_path, cli):
    kills = [{"what": "kill", "step": step} for step in (1, 5)]
    config = tmp_path / "config.json"
    config.write_text(json.dumps(fragile_config(tmp_path, kills)))
    status, _, err = cli("train", config, "-s", tmp_path / "run", "--force", "--max-restarts", 1)
    assert status == 1 and err.count("Restart 1 of 1: rank 0 was killed by SIGKILL") == 1
    (tmp_path / "fault-1").unlink()
    assert cli("train", config, "-s", tmp_path / "run", "--force", "--max-restarts", 1)[0] == 0
    assert_as_one_process(tmp_path / "run")
    log = (tmp_path / "run" / "out.log").read_text()
    assert log.count("Launcher:") == 2 and "Resumed from" in log


@pytest.mark.parametrize(("what", "error"), [("raise", accel.TrainingError), ("SIGTERM", accel.Preempted)])
def test_neither_the_users_error_nor_a_stop_signal_is_restarted(tmp_path, what, error):
    with pytest.raises(error):  # a second try would succeed
        accel.train(fragile_config(tmp_path, [], "torch", 2, callbacks=mishap(what)), tmp_path / "run", max_restarts=3)
    assert logged(tmp_path / "run", "step") == [1, 2]


@pytest.mark.slow
def test_torchruns_ranks_restart_in_their_own_processes(tmp_path):
    fault = {"what": "allocator", "rank": 1, "when": "forward", "step": 5, "skip": 1}
    (tmp_path / "config.json").write_text(json.dumps(fragile_config(tmp_path, [fault], "pipeline", None)))
    torchrun = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"]
    output = run(tmp_path, *torchrun, "-m", "accel", *TRAIN, "--include-package", "tests.fragile")
    assert struck(tmp_path) == ["allocator"] and output.count("ran out of memory in step") == 1
    assert_ran(tmp_path, "torchrun", 2)
