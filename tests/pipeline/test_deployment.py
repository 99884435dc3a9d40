import json
import re

import pytest

import accel
from accel.common import devices
from accel.testing.task import Reference
from tests.support import ROWS, assert_as_one_process, write_config


@pytest.mark.parametrize("flag", ["--estimate", "--no-estimate"])
def test_partition_plans_alone_and_shows_the_plan(tmp_path, cli, flag):
    backend = {"type": "pipeline", "num_stages": 2, "num_microbatches": 4, "schedule": "1f1b"}
    config = write_config(tmp_path, backend, loader={"global_batch_size": 16})
    status, out, log = cli("partition", config, "--world-size", 4, "--output", tmp_path / "plan.json", flag)
    assert (
        status == 0
        and "accel.parallel.pipeline" in log
        and "Stage 1, on ranks 1, 3" in out
        and "Timeline" in out
        and "blocks.0." in out
    )
    shown = json.loads(cli("show-deployment", tmp_path / "plan.json", 13, "--json")[1])
    assert shown["microbatch_sizes"] == [[2, 2, 2, 1], [2, 2, 1, 1]] and shown["is_measured"] == (
        flag == "--no-estimate"
    )
    assert all("embed.weight" in stage["parameters"] and stage["memory_bytes"] > 0 for stage in shown["stages"])
    assert re.search(r"A rank needs up to [1-9]\d* kB", cli("show-deployment", tmp_path / "plan.json", 13)[1])


@pytest.mark.slow
def test_deployment_is_saved_then_loaded_without_a_search_and_refused_where_it_does_not_fit(tmp_path, cli, capfd):
    backend = {"type": "pipeline", "deployment_file": str(tmp_path / "plan.json")}
    config = write_config(tmp_path, backend, 2, max_steps=1)
    assert "Chose" in cli("train", config, "-s", tmp_path / "first")[2]
    status, _, log = cli("train", config, "-s", tmp_path / "run", "-o", '{"trainer.optimizer.lr": 0.1}')
    assert status == 0 and "Loaded the deployment" in log and "Chose" not in log
    assert_as_one_process(
        tmp_path / "run", Reference({"lr": 0.1, "momentum": 0.9, "weight_decay": 0.03}).train(ROWS[:7], 7)
    )
    accel.show_deployment(tmp_path / "run", 8)
    assert "TiedModel on 2 ranks" in capfd.readouterr().out
    status, _, err = cli(
        "train", config, "-s", tmp_path / "cut", "-o", 'distributed.ddp_accelerator.split_points=["head"]'
    )
    assert status == 2 and "has split_points" in err
    plan = json.loads((tmp_path / "plan.json").read_text())
    plan["parameter_shapes"] |= {"head.bias": [3], "other": [1]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    status, _, err = cli("train", config, "-s", tmp_path / "bad", "-o", '{"distributed.num_processes": 1}')
    assert status == 2 and "for 2 processes, not 1; the model lacks other; head.bias is [3] there and [19] here" in err
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"format_version": 4}))
    assert "Upgrade accel" in cli("show-deployment", tmp_path / "plan.json", 4)[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit_gb": 1e-7}, "the smallest needs"),
        ({"split_points": ["block.1"]}, "Did you mean 'blocks.1'"),
        ({"split_points": ["embed"]}, "no stage can start at 'embed'"),
        ({"split_points": ["blocks.1", "blocks.2"]}, "2 are given, but 2 processes need 1"),
        ({"load_deployment": True}, "need a deployment_file"),
    ],
)
def test_impossible_plan_is_explained(tmp_path, cli, options, message):
    status, _, err = cli(
        "partition",
        write_config(tmp_path, {"type": "pipeline", **options}),
        "--world-size",
        2,
        "--output",
        tmp_path / "plan.json",
    )
    assert status == 2 and message in err and not (tmp_path / "plan.json").exists()


def test_partition_plans_the_stages_that_a_mesh_asks_for(tmp_path, cli):
    config = write_config(tmp_path, {"type": "mesh", "pipeline_parallel": 2, "split_points": ["blocks.1"]})
    assert cli("partition", config, "--world-size", 4, "--output", tmp_path / "plan.json", "--estimate")[0] == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert [chunk["starts_at"] for chunk in plan["chunks"]] == [None, "blocks.1"]


def test_a_device_that_is_not_here_is_never_planned_with_the_hosts_memory(tmp_path, cli):
    def config(**options):
        return write_config(tmp_path, {"type": "pipeline", **options}, 2, distributed={"device": "xpu"})

    arguments = ["--world-size", 2, "--output", tmp_path / "plan.json"]
    status, _, err = cli("partition", config(), *arguments)
    assert status == 2 and "distributed.device is 'xpu'" in err and "memory_limit_gb" in err
    status, out, _ = cli("partition", config(memory_limit_gb=40), *arguments)
    assert status == 0 and "from estimated costs" in out
    status, out, _ = cli("train", config(), "-s", tmp_path / "run", "--dry-run")
    assert status == 0 and "its memory is unknown" in out


def test_ranks_on_the_host_share_its_memory(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(devices, "total_memory", lambda device: 2**10)
    config = write_config(tmp_path, "pipeline", 2, distributed={"device": "cpu"})
    _, _, err = cli("partition", config, "--world-size", 2, "--output", tmp_path / "plan.json", "--estimate")
    assert f"No pipeline fits in {0.85 * 2**9 / 2**30:.3g} GB" in err
    assert "(chosen)  (more than a rank has)" in cli("train", config, "-s", tmp_path / "run", "--dry-run")[1]


def test_planning_prices_the_real_microbatch_without_running_one(tmp_path, cli):
    """With one microbatch a step, ten thousand times the rows take about that many times the memory."""
    activations = []
    for rows in (8, 80_000):
        backend = {"type": "pipeline", "num_microbatches": 1, "split_points": ["blocks.1"], "memory_limit_gb": 100}
        config = write_config(
            tmp_path, backend, loader={"global_batch_size": rows, "batch_size": rows}, rows=ROWS[:1] * rows
        )
        cli("partition", config, "--world-size", 2, "--output", tmp_path / "plan.json")
        plan = json.loads((tmp_path / "plan.json").read_text())
        assert plan["microbatch_rows"] == rows
        activations.append(plan["chunks"][0]["activation_bytes"])
    assert activations[1] == pytest.approx(10_000 * activations[0], rel=0.01)
