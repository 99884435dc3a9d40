"""A short run draws the same samples, and trains alike, on every layout."""

import random
from pathlib import Path

import pytest
import torch

import accel
from tests.rl import repeat
from tests.rl.repeat import RECORDS, make_config, sampled_steps
from tests.support import TWO_RANK_LAYOUTS, checkpoints, logged, weights

OPTIONS = {"rewards": {"repeats": 1, "noisy": 0.1}, "beta": 0.5, "temperature": 0.8, "num_iterations": 2}


@accel.reward("noisy")
def noisy(completions, calls):
    with open(calls[0], "a") as file:
        file.write("called\n")
    return [random.random() + torch.rand(()).item() for _ in completions]


@accel.reward("fragile")
def fragile(completions, breaks):
    return [1 / (not each) for each in breaks]


def config_in(base, folder, backend=None, processes=1):
    records = [record | {"calls": str(folder / "calls")} for record in RECORDS[:7]]  # the last step has one prompt
    config = make_config(base, folder, OPTIONS, {"shuffle": True}, backend, processes, records)
    return config | {"validation_data_path": config["train_data_path"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return repeat.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, accel.train(config_in(base, folder), folder / "run")


def assert_as_alone(folder, metrics, alone):
    other, its_metrics = alone
    assert sampled_steps(folder / "run") == sampled_steps(other / "run")
    for key in ("loss", "grad_norm", "reward", "entropy", "kl"):
        assert logged(folder / "run", key) == pytest.approx(logged(other / "run", key), abs=1e-5)
    for key in ("validation_reward", "validation_loss", "training_reward"):
        assert metrics[key] == pytest.approx(its_metrics[key], abs=1e-5)
    torch.testing.assert_close(weights(folder / "run"), weights(other / "run"))


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[] if name == "mesh" else [pytest.mark.slow]) for name in TWO_RANK_LAYOUTS]
)
def test_a_layout_trains_as_one_process_and_calls_a_reward_as_often(base, tmp_path, alone, layout):
    metrics = accel.train(config_in(base, tmp_path, TWO_RANK_LAYOUTS[layout], 2), tmp_path / "run")
    assert_as_alone(tmp_path, metrics, alone)
    assert (tmp_path / "calls").read_text() == (alone[0] / "calls").read_text()


@pytest.mark.slow
def test_a_run_goes_on_with_its_samples_on_other_layouts(base, tmp_path, alone):
    for layout, steps in [("torch_fsdp", 1), ("pipeline", 4), ("mesh", None)]:
        config = config_in(base, tmp_path, TWO_RANK_LAYOUTS[layout], 2)
        metrics = accel.train(config, tmp_path / "run", {"trainer.max_steps": steps}, recover=True)
    other = alone[0]
    assert sampled_steps(tmp_path / "run") == sampled_steps(other / "run")
    assert metrics["validation_reward"] == pytest.approx(alone[1]["validation_reward"])
    torch.testing.assert_close(weights(tmp_path / "run"), weights(other / "run"))


@pytest.mark.slow
def test_verify_gives_its_reference_the_layouts_samples(base, tmp_path):
    verification = accel.verify(config_in(base, tmp_path, "torch_fsdp", 2))
    assert verification and verification.steps == 3
    assert Path(tmp_path / "calls").read_text().count("called") == 6  # two steps of prompts, on one side


def test_a_reward_that_fails_on_one_rank_ends_all(base, tmp_path):
    records = [record | {"breaks": number == 4} for number, record in enumerate(RECORDS)]
    saving = {"checkpointer": {"save_every_num_batches": 1, "asynchronous": True}}
    config = make_config(base, tmp_path, {"rewards": {"fragile": 1}}, None, "torch_fsdp", 2, records, **saving)
    with pytest.raises(accel.TrainingError, match=r"prompts.jsonl: line 5: .* 'fragile' raised ZeroDivisionError"):
        accel.train(config, tmp_path / "run")
    assert checkpoints(tmp_path / "run") == ["step-00000001"] and weights(tmp_path / "run")
