"""Validation by steps, the schedule that goes with it, and the trackers."""

import json
import os
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file

import accel
from accel.testing.task import Reference, make_rows
from tests.support import ROWS, assert_as_one_process, logged, make_config, write_rows

HELD_OUT = make_rows(7, seed=1)
STEPS = [ROWS[start : start + 7] for start in range(0, len(ROWS), 7)] * 2


def validated_config(folder, *args, **trainer):
    config = make_config(folder, *args, **{"validate_every_num_batches": 3} | trainer)
    return config | {"validation_data_path": write_rows(folder / "validation.jsonl", HELD_OUT)}


def validations(run):
    return [json.loads(line) for line in (run / "validations.jsonl").read_text().splitlines()]


def plain_loop():
    """After each step, the validation metrics and the weights."""
    reference = Reference()
    for rows in STEPS:
        reference.step(rows)
        yield reference.metrics(HELD_OUT), {name: t.clone() for name, t in reference.model.state_dict().items()}


@accel.TrainerCallback.register("signal_after_step_3")
class SignalAfterStep3(accel.TrainerCallback):
    only_reports = True

    def on_batch(self, trainer, is_training, **kwargs):
        if not is_training and trainer.progress.step == 3:
            os.kill(os.getpid(), signal.SIGUSR1)


def test_validations_by_step_are_one_processs_across_a_signal_and_a_change_of_backend(tmp_path):
    run, wanted = tmp_path / "run", dict(enumerate(plain_loop(), 1))
    with pytest.raises(accel.Preempted, match="step 3"):
        accel.train(validated_config(tmp_path, callbacks=["signal_after_step_3"]), run)
    metrics = accel.train(validated_config(tmp_path, "torch_fsdp", 2), run, recover=True)
    assert_as_one_process(run)
    assert validations(run) == [pytest.approx({"step": step, **wanted[step][0]}, abs=1e-5) for step in (3, 6, 8)]
    best = min((3, 6, 8), key=lambda step: wanted[step][0]["loss"])
    assert metrics["best_step"] == best
    assert metrics["validation_loss"] == pytest.approx(wanted[8][0]["loss"], abs=1e-5)
    for name, tensor in load_file(run / "best.safetensors").items():
        torch.testing.assert_close(tensor, wanted[best][1][name], atol=1e-5, rtol=1e-5)


def test_patience_and_plateaus_go_by_those_validations(tmp_path):
    never_better = {"validation_metric": "+rows", "validate_every_num_batches": 2, "num_epochs": 9}
    plateau = {"type": "reduce_on_plateau", "patience": 0, "factor": 0.5}
    config = validated_config(tmp_path, patience=2, learning_rate_scheduler=plateau, **never_better)
    metrics = accel.train(config, tmp_path / "run")
    assert (metrics["steps"], metrics["best_step"]) == (6, 2)
    assert logged(tmp_path / "run", "lr") == pytest.approx([0.2] * 4 + [0.1] * 2)


def test_validating_by_step_needs_data(tmp_path):
    with pytest.raises(accel.ConfigurationError, match="validate_every_num_batches: needs a validation_data_path"):
        accel.train(make_config(tmp_path, validate_every_num_batches=2), tmp_path / "run")
    assert not (tmp_path / "run").exists()  # so --force has deleted nothing either


def test_warmup_stable_decay_is_that_of_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    ours = accel.LearningRateScheduler.from_config({"type": "warmup_stable_decay", "warmup_steps": 3, "decay_steps": 5})
    ours.attach(optimizer, total_steps=20)
    theirs = transformers.get_wsd_schedule(optimizer, 3, 5, num_training_steps=20, decay_type="linear")
    assert [ours.rate(1, step) for step in range(1, 21)] == pytest.approx(list(map(theirs.lr_lambdas[0], range(1, 21))))
    with pytest.raises(accel.ConfigurationError, match="more than the run's 7 steps"):
        ours.attach(optimizer, total_steps=7)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in (quiet | homes | {"DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def train_in_two_parts(folder, callback):
    config = validated_config(folder, callbacks=[callback])
    accel.train(config, folder / "run", {"trainer.max_steps": 4})
    accel.train(config, folder / "run", recover=True)
    assert_as_one_process(folder / "run")
    return folder / "run"


@pytest.mark.slow
def test_mlflow_goes_on_in_the_same_run(tmp_path, offline):
    from mlflow import MlflowClient

    run = train_in_two_parts(tmp_path, {"type": "mlflow", "experiment": "trial"})
    client = MlflowClient((run / "mlflow").as_uri())
    (tracked,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert tracked.info.status == "FINISHED" and tracked.data.params["model.type"] == "tied"

    def curve(name):
        return sorted((point.step, point.value) for point in client.get_metric_history(tracked.info.run_id, name))

    assert curve("train/loss") == list(enumerate(logged(run, "loss"), 1))
    scores = dict(curve("validation/f1"))
    assert list(scores) == [3, 4, 6, 8]  # the last step of each part is validated too
    assert all(scores[line["step"]] == line["f1"] for line in validations(run))


def wandb_records(path):
    """Its log is in LevelDB's format: after a header, blocks of 32 kB that hold records or parts of them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 32768) and room < 7:
            place += room
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        parts += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(parts)
            parts = b""


@pytest.mark.slow
def test_wandb_goes_on_in_the_same_run(tmp_path, offline):
    import wandb

    run = train_in_two_parts(tmp_path, {"type": "wandb", "project": "trial"})
    wandb.teardown()
    records = [record for log in sorted(run.glob("wandb/offline-*/*.wandb")) for record in wandb_records(log)]
    starts = [record.run for record in records if record.HasField("run")]
    assert len({(start.run_id, start.project) for start in starts}) == 1 and starts[0].project == "trial"
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    curve = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert curve == list(enumerate(logged(run, "loss"), 1))
    assert [row["step"] for row in rows if "validation/loss" in row] == [3, 4, 6, 8]


def test_validations_may_take_a_part_but_the_test_takes_all(tmp_path, cli):
    config = validated_config(tmp_path, num_epochs=1)
    halves = [write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in (("a", HELD_OUT[:1]), ("b", HELD_OUT[1:]))]
    config["validation_data_loader"] = {"global_batch_size": 2, "batches_per_epoch": 1}
    config |= {"test_data_path": [{"path": path, "weight": 1} for path in halves], "evaluate_on_test": True}
    metrics = accel.train(config, tmp_path / "run")
    wanted = list(plain_loop())[metrics["best_step"] - 1][0]
    assert (metrics["validation_rows"], metrics["test_rows"]) == (2, 7)
    assert metrics["test_loss"] == pytest.approx(wanted["loss"], abs=1e-5)
    assert json.loads(cli("evaluate", tmp_path / "run", config["validation_data_path"])[1])["rows"] == 7


@accel.TrainerCallback.register("signal_at_the_end")
class SignalAtTheEnd(accel.TrainerCallback):
    def on_end(self, *args, **kwargs):
        os.kill(os.getpid(), signal.SIGUSR1)


def test_a_signal_in_the_test_does_not_save_the_best_weights_as_the_last(tmp_path):
    config = validated_config(tmp_path, checkpointer=None, callbacks=["signal_at_the_end"])
    config |= {"test_data_path": config["validation_data_path"], "evaluate_on_test": True}
    with pytest.raises(accel.Preempted, match="after training had ended"):
        accel.train(config, tmp_path / "run")
    assert list(tmp_path.glob("run/checkpoints/step-*")) == []
