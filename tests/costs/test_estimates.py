"""A job has one figure for its memory, wherever it is shown."""

import json
import re

import pytest
import torch

import accel
from accel.costs.memory import ModelSize
from accel.run.auto_backend import predict_ranking
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from accel.run.planned_run import PlannedRun
from accel.testing.task import build_model

MB = 2**20


def config_for(backend, mode="packed", **changes):
    config = {
        "dataset_reader": {"type": "text", "sequence_length": 128, "max_instances": 64, "mode": mode},
        "train_data_path": "pydoc:validation",
        "model": {"type": "transformer_lm", "hidden_size": 256, "num_layers": 4},
        "data_loader": {"global_batch_size": 8},
        "trainer": {"optimizer": "adamw", "max_steps": 1},
        "distributed": {"device": "cpu", "num_processes": 2, "ddp_accelerator": backend},
    }
    return Config.load(config, changes)


def dry_run_figure(config):
    return int(re.search(r"([\d,]+) MB  \(chosen\)", describe_plan(config, 2, 1))[1].replace(",", ""))


@pytest.mark.parametrize("mode", ["packed", "paragraphs"])
def test_auto_and_the_dry_run_of_each_candidate_agree(mode):
    config = config_for("auto", mode)
    ranking = predict_ranking(config, PlannedRun.build(config, 2, allocate=False))
    best_of_each = {candidate.backend: candidate for candidate in reversed(ranking.candidates)}
    assert best_of_each.keys() >= {"torch", "torch_fsdp", "fairscale_fsdp", "mesh", "pipeline"}
    for name, candidate in best_of_each.items():
        assert dry_run_figure(Config.load(config.data, candidate.overrides())) == round(candidate.memory / MB), name


def test_a_pipeline_has_one_figure_in_its_dry_run_its_plan_and_its_run(tmp_path, cli):
    config = config_for({"type": "pipeline", "schedule": "1f1b", "num_microbatches": 4, "split_points": ["blocks.2"]})
    (path := tmp_path / "config.json").write_text(json.dumps(config.data))
    assert cli("partition", path, "--world-size", 2, "--output", tmp_path / "plan.json")[0] == 0
    accel.train(path, tmp_path / "run")
    shown = [json.loads(cli("show-deployment", tmp_path / name, 8, "--json")[1]) for name in ("plan.json", "run")]
    assert [round(each["memory_bytes"] / MB) for each in shown] == [dry_run_figure(config)] * 2


def test_a_whole_model_takes_what_a_step_of_adam_leaves():
    model = build_model()
    model.blocks.requires_grad_(False).bfloat16()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trained)
    sum(weight.sum() for weight in trained).backward()
    optimizer.step()

    tensors = [*model.parameters(), *(weight.grad for weight in trained)]
    tensors += [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    estimate = accel.DdpAccelerator().estimate_memory(ModelSize.of(model, [], activations=0), accel.TrainingOptions())
    assert estimate == sum(tensor.nbytes for tensor in tensors)


@accel.DdpAccelerator.register("estimates_its_own")
class OwnEstimate(accel.DdpAccelerator):
    def estimate_memory(self, size, options):
        return 777 * MB


def test_a_backend_that_estimates_its_own_memory_is_believed():
    assert dry_run_figure(config_for("estimates_its_own")) == 777
