"""No step is lost, and every backend makes one process's update."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import accel
from accel.run.evaluate import evaluate
from accel.tools.verify import references
from tests.defaults.support import Regressor, figures, on, points, regression
from tests.experiment.tiny_runs import TEXTS, config_for
from tests.support import weights

FLOAT16 = {"use_amp": True, "amp_dtype": "float16"}


def test_float16_repeats_a_step_until_its_scale_fits():
    rows = [row | {"y": row["y"] + 20} for row in points()]
    wide = figures(regression("batch_norm", rows), "wide")
    assert figures(regression("batch_norm", rows, **FLOAT16), "half") == pytest.approx(wide, rel=0.02)
    assert weights(Path("half"))["norm.num_batches_tracked"] == 3


def test_a_gradient_that_no_scale_mends_stops_the_run(monkeypatch):
    forward = Regressor.forward

    def with_infinite_slope(self, x, y):
        return {"loss": forward(self, x, y)["loss"] + (self.outer.bias - self.outer.bias.detach()).sqrt().sum()}

    monkeypatch.setattr(Regressor, "forward", with_infinite_slope)
    with pytest.raises(accel.TrainingError, match=r"Step 1: .* at every loss scale"):
        accel.train(regression(**FLOAT16), "run")


def test_a_run_whose_steps_have_no_target_is_no_success(monkeypatch):
    monkeypatch.setattr(Regressor, "loss_weight", lambda self, batch: float((batch["y"] > 5).sum()))
    with pytest.raises(accel.TrainingError, match="nothing was trained"):
        accel.train(regression(rows=[*points(), {"x": [1, 2, 3.0], "y": 9.0}], max_steps=2), "run")


class Subclass(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@accel.Optimizer.register("subclass")
@dataclass(frozen=True, kw_only=True)
class SubclassSettings(accel.Optimizer):
    torch_class = Subclass
    lr: float = 0.05


@pytest.mark.parametrize("optimizer", ["subclass", {"type": "sgd", "lr": 0.05, "momentum": 0.9, "dampening": 0.5}])
def test_flat_shards_count_each_members_steps_and_resume_anywhere(optimizer):
    rows = [row | {"y": 9.0} if number in (13, 22, 29) else row for number, row in enumerate(points(32))]
    config = regression("seldom_used", rows, optimizer=optimizer)
    wanted = figures(config, "plain")
    for steps, layout in [(2, on("fairscale_fsdp")), (5, on("fairscale_fsdp", 1)), (6, {}), (8, on("fairscale_fsdp"))]:
        found = figures(config | layout, "run", {"trainer.max_steps": steps}, recover=True)
    assert found == pytest.approx(wanted, rel=1e-5)
    torch.testing.assert_close(weights(Path("run")), weights(Path("plain")))


class ByTensorSize(torch.optim.SGD):
    """Too large a size for the miniature on which optimizers are tried."""

    def step(self, closure=None):
        for parameter in self.param_groups[-1]["params"]:
            if parameter.grad is not None and parameter.numel() > 500:
                parameter.grad /= 10
        return super().step(closure)


@accel.Optimizer.register("by_tensor_size")
@dataclass(frozen=True, kw_only=True)
class ByTensorSizeSettings(accel.Optimizer):
    torch_class = ByTensorSize
    lr: float = 0.05


def test_verify_compares_the_updates():
    config = regression(optimizer="by_tensor_size") | {"model": {"type": "regressor", "width": 200}}
    plain = accel.verify(config)
    assert plain and len(plain.updates) == len(plain.gradients)
    flat = accel.verify(config | on("fairscale_fsdp", 1))
    assert not flat and [cause.kind for cause in flat.causes] == ["optimizer"]
    assert not any(each.is_too_large for each in flat.gradients)


def test_verify_compares_one_blocks_updates_of_a_large_model(monkeypatch, tmp_path):
    monkeypatch.setattr(references, "_MOST_BYTES_UPDATED", 0)
    model = {"type": "transformer_lm", "hidden_size": 32, "num_layers": 3, "num_heads": 2}
    config = config_for(tmp_path, model, {"type": "text", "sequence_length": 16}, [{"text": text} for text in TEXTS])
    clipped = accel.verify(config, {"trainer.optimizer": "adam", "trainer.grad_norm": 0.01})
    blocks = {number for each in clipped.updates for number in re.findall(r"\.(\d)\.", each.name)}
    assert clipped and blocks == {"0"}
    flat = accel.verify(config | on("fairscale_fsdp", 1), {"trainer.optimizer": "by_tensor_size"})
    assert [cause.kind for cause in flat.causes] == ["optimizer"]


@pytest.mark.parametrize(
    "trainer",
    [{"no_grad": ["inner", "encodr"]}, {"optimizer": {"type": "adam", "parameter_groups": [[["encodr"], {"lr": 0}]]}}],
)
def test_a_pattern_that_matches_nothing_is_refused(trainer):
    with pytest.raises(accel.ConfigurationError, match=r"'encodr' matches no parameter.*inner\.weight"):
        accel.train(regression(**trainer), "run")


def test_the_last_step_is_validated_and_may_be_the_best():
    config = regression(num_epochs=2, max_steps=5) | {"validation_data_path": "points.jsonl"}
    metrics = accel.train(config, "run")
    assert (metrics["best_step"], metrics["best_epoch"]) == (5, 1)
    assert metrics["best_validation_loss"] < json.loads(Path("run/metrics_epoch_0.json").read_text())["validation_loss"]
    assert evaluate("run", "points.jsonl")["loss"] == pytest.approx(metrics["best_validation_loss"])
