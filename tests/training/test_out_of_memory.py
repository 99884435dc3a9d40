"""Running out of memory in one process. `tests/cluster/test_healing.py` has several."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import accel
from accel.testing.task import Reference, build_model, make_rows
from accel.training import checkpointer
from tests.fragile import fragile_config, struck
from tests.soak import assert_ends_alike, noisy_config, train_unbroken
from tests.support import ROWS, assert_as_one_process, make_config


def log_of(run):
    return (run / "out.log").read_text()


def limits_of(run):
    return json.loads((run / "run.json").read_text())["decisions"]["out_of_memory"]["max_tokens"]


@pytest.mark.parametrize(
    ("what", "when", "workers"), [("device", "forward", 0), ("allocator", "backward", 1), ("python", "validation", 0)]
)
def test_one_process_splits_the_pass_and_goes_on_in_place(tmp_path, what, when, workers):
    run = tmp_path / "run"
    fault = {"what": what, "when": when, "step": 1, "above": 30}
    metrics = accel.train(fragile_config(tmp_path, [fault], loader={"num_workers": workers}), run)
    reference = Reference().train(ROWS, 7, epochs=2)
    assert_as_one_process(run, reference)
    validation = {name: metrics[f"validation_{name}"] for name in ("loss", "f1", "rows")}
    assert validation == pytest.approx(reference.metrics(ROWS), abs=1e-5)

    ((phase, limit),) = limits_of(run).items()
    assert phase == ("validation" if when == "validation" else "training") and limit >= 15
    assert log_of(run).count("Repeating a step, since rank 0 ran out of memory") == len(struck(tmp_path)) > 0
    assert "Restart" not in log_of(run)


def test_a_repeated_step_draws_the_same_masks(tmp_path):
    faults = [{"what": "device", "step": step, "skip": skip} for step, skip in [(1, 1), (5, 4)]]
    accel.train(noisy_config(tmp_path, faults), tmp_path / "run")
    assert len(struck(tmp_path)) == 2
    assert_ends_alike(tmp_path / "run", train_unbroken(tmp_path / "unbroken"))


@pytest.mark.parametrize(("backend", "step"), [("torch", 0), ("torch_fsdp", 5)])
def test_one_process_starts_again_after_a_trial_pass_or_within_a_wrapper(tmp_path, backend, step):
    run = tmp_path / "run"
    fault = {"what": "device", "when": "backward", "step": step, "above": 30}
    accel.train(fragile_config(tmp_path, [fault], backend), run)
    assert_as_one_process(run)
    assert f"Restarting, since rank 0 ran out of memory in {'step 6' if step else 'start-up'}" in log_of(run)


def test_a_resume_keeps_the_limit_unless_the_config_sizes_the_passes_anew(tmp_path):
    run = tmp_path / "run"
    config = fragile_config(tmp_path, [{"what": "device", "when": "backward", "step": 1, "above": 30}])
    accel.train(config, run)
    failures = len(struck(tmp_path))
    accel.train(config, run, {"trainer.num_epochs": 3}, recover=True)
    assert len(struck(tmp_path)) == failures
    assert f"keep to {limits_of(run)['training']} tokens, since larger ones ran out of memory" in log_of(run)
    accel.train(config, run, {"trainer.num_epochs": 4, "data_loader.max_tokens": 1000}, recover=True)
    assert len(struck(tmp_path)) > failures
    assert_as_one_process(run, Reference().train(ROWS, 7, epochs=4))


def test_batch_norm_is_tried_again_as_it_was_and_never_split(tmp_path):
    rows = make_rows(14, lengths=[6] * 14)
    options = {"model": {"batch_norm": True}, "rows": rows}
    accel.train(fragile_config(tmp_path, [{"what": "device", "step": 1, "skip": 4}], **options), tmp_path / "run")
    assert struck(tmp_path) == ["device"]
    assert_as_one_process(tmp_path / "run", Reference(build=lambda: build_model(batch_norm=True)).train(rows, 7, 2))

    config = fragile_config(tmp_path, [{"what": "device", "step": 1, "above": 30}], **options)
    with pytest.raises(accel.ConfigurationError, match=r"can't be split, since .* takes batch statistics"):
        accel.train(config, tmp_path / "other")


@pytest.mark.parametrize("step", [0, 1], ids=["at start-up", "in a step"])
def test_a_row_that_does_not_fit_alone_is_named(tmp_path, step):
    rows = make_rows(23, lengths=[40 if index == 17 else 5 + index % 4 for index in range(23)])
    config = fragile_config(tmp_path, [{"what": "device", "step": step, "above": 30}], rows=rows)
    with pytest.raises(accel.ConfigurationError, match=r"train\.jsonl: example 18: .* 1 row and 40 tokens"):
        accel.train(config, tmp_path / "run")


@accel.Model.register("fragile_classifier")
class Classifier(accel.Model):
    def __init__(self):
        super().__init__()
        self.scores = nn.Embedding(300, 2)

    def forward(self, tokens, mask, labels):
        if tokens.shape[1] > 50 and not self.training:
            raise MemoryError
        return {"loss": nn.functional.cross_entropy((self.scores(tokens) * mask[..., None]).sum(1), labels)}


def test_the_line_of_a_record_is_found_among_several_files(tmp_path):
    def write(name, lengths):
        lines = [json.dumps({"text": "a" * length, "label": "xy"[length % 2]}) if length else "" for length in lengths]
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return str(tmp_path / name)

    config = make_config(tmp_path, loader={"shuffle": True}) | {
        "dataset_reader": "labelled_text",
        "model": "fragile_classifier",
        "train_data_path": write("train.jsonl", range(1, 9)),
        "validation_data_path": [write("a.jsonl", range(1, 9)), write("b.jsonl", [3, 0, 0, 4, 60, 5])],
    }
    with pytest.raises(accel.ConfigurationError, match=re.escape("b.jsonl: line 5: this row does not fit")):
        accel.train(config, tmp_path / "run")


def test_the_optimizer_is_not_run_twice(tmp_path, monkeypatch):
    calls = []

    def step(optimizer):
        calls.append(optimizer)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.SGD, "step", step)
    with pytest.raises(torch.OutOfMemoryError):
        accel.train(make_config(tmp_path), tmp_path / "run")
    assert calls.count(calls[-1]) == 1  # others are the trials at start-up


@accel.TrainerCallback.register("stop_after_epoch")
class StopAfterEpoch(accel.TrainerCallback):
    def on_epoch(self, trainer, epoch, **kwargs):
        if epoch == 0:
            trainer.request_stop()


def test_a_restart_ends_where_a_callback_had_stopped_the_run(tmp_path):
    fault = {"what": "device", "when": "validation", "step": 4}
    config = fragile_config(tmp_path, [fault], "torch_fsdp", callbacks=["stop_after_epoch"])
    config |= {"test_data_path": config.pop("validation_data_path"), "evaluate_on_test": True}
    assert accel.train(config, tmp_path / "run")["test_rows"] == 23 and struck(tmp_path)
    assert_as_one_process(tmp_path / "run", Reference().train(ROWS, 7))
    accel.train(config, tmp_path / "run", recover=True)
    assert_as_one_process(tmp_path / "run")


class Clock:
    """Each step, of training or of validation, takes seven minutes."""

    now = 0.0


@accel.TrainerCallback.register("slow_steps")
class SlowSteps(accel.TrainerCallback):
    """Notes how long ago the oldest step began that no checkpoint holds."""

    ages = []

    def on_start(self, trainer, **kwargs):
        self.starts = []

    def on_batch(self, trainer, is_training, **kwargs):
        self.starts += [Clock.now] * is_training
        Clock.now += 420
        saved = [int(path.name[5:]) for path in trainer.folder.checkpoints.glob("step-*")]
        self.ages += [Clock.now - start for start in self.starts[max(saved, default=0) :][:1]]


def test_by_default_no_training_is_unsaved_for_more_than_half_an_hour(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: Clock.now))
    loader = {"global_batch_size": 2}
    accel.train(fragile_config(tmp_path, [], loader=loader, callbacks=["slow_steps"], max_steps=22), tmp_path / "run")
    assert max(SlowSteps.ages) == 4 * 420

    config = fragile_config(tmp_path, [], loader=loader, callbacks=["slow_steps"], checkpointer=None, max_steps=22)
    accel.train(config, tmp_path / "unsaved")
    assert not list(tmp_path.glob("unsaved/checkpoints/*"))
