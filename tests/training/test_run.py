import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import accel
from accel.testing.task import Reference, TiedModel, build_model, make_rows
from tests.support import (
    DEVICE,
    ROOT,
    ROWS,
    assert_as_one_process,
    checkpoints,
    logged,
    make_config,
    weights,
    write_config,
    write_rows,
)


@accel.Model.register("broken")
class Broken(TiedModel):
    def __init__(self, how: str):
        super().__init__()
        self.how, self.passes = how, 0

    def forward(self, tokens, labels):
        output = super().forward(tokens, labels)
        self.passes += 1
        if self.how == "bug":
            raise KeyError("the user's own")
        if self.how == "no loss":
            return {}
        if self.passes == 6:  # passes at start-up leave no count behind
            output["loss"] = output["loss"] + (torch.nan if self.how == "loss" else (self.head.bias.sum() * 0).sqrt())
        return output


def test_run_folder_has_its_files_and_evaluate_agrees(tmp_path, cli):
    validation = write_rows(tmp_path / "dev.jsonl", make_rows(7, seed=1))
    config = make_config(
        tmp_path,
        processes=2,
        profile={"skip_steps": 1, "num_steps": 1},
        callbacks=[{"type": "tensorboard", "summary_interval": 2}],
    )
    config |= {"validation_data_path": validation, "test_data_path": validation, "evaluate_on_test": True}
    metrics, run = accel.train(config, tmp_path / "run"), tmp_path / "run"
    assert (
        metrics == json.loads((run / "metrics.json").read_text())
        and json.loads((run / "config.json").read_text()) == config
    )
    assert (metrics["steps"], metrics["epoch"], metrics["world_size"], metrics["accelerator"]) == (8, 1, 2, "torch")
    assert (
        metrics["peak_worker_1_memory_MB"] > 0
        and metrics["compute_seconds"] > 0
        and 0 <= metrics["padding_share"] < 0.3
    )
    assert {"out.log", "out_worker1.log", "metrics_epoch_0.json", "best.safetensors"} <= set(os.listdir(run))
    log = (run / "out.log").read_text()
    assert "Launcher: none. Rank 0 of 2" in log.splitlines()[0] and re.search(
        r"step 8/8  loss \S+  \S+ tokens/s  \S+ left", log
    )
    assert "accel.compute" in (run / "profile" / "rank-1.json").read_text()
    curve = EventAccumulator(str(run / "log" / "train")).Reload().Scalars("batch_loss")
    assert [point.value for point in curve] == pytest.approx(logged(run, "loss")[1::2])
    status, out, _ = cli("evaluate", run, validation, "--output", tmp_path / "new" / "m.json", "--device", DEVICE)
    assert status == 0 and json.loads(out) == json.loads((tmp_path / "new" / "m.json").read_text())
    assert (
        json.loads(out)["loss"] == pytest.approx(metrics["best_validation_loss"]) == pytest.approx(metrics["test_loss"])
    )


def test_best_weights_are_the_best_epochs_and_a_mid_epoch_stop_uses_no_patience(tmp_path):
    def config(**trainer):
        scheduler = {"type": "exponential", "gamma": 0.5}
        base = make_config(
            tmp_path, validation_metric="+rows", patience=2, num_epochs=9, learning_rate_scheduler=scheduler, **trainer
        )
        return base | {"validation_data_path": base["train_data_path"]}

    for last in (2, 6, 7, None):
        metrics = accel.train(
            config(max_steps=last, checkpointer={"save_completed_epochs": False}), tmp_path / "run", recover=True
        )
        assert "validation_loss" in metrics and (tmp_path / "run" / "best.safetensors").exists()
    assert (metrics["steps"], metrics["best_epoch"]) == (12, 0) and logged(tmp_path / "run", "lr") == [0.2] * 4 + [
        0.1
    ] * 4 + [0.05] * 4
    torch.testing.assert_close(
        load_file(tmp_path / "run" / "best.safetensors"), Reference().train(ROWS, 7).model.state_dict()
    )


def test_allennlps_batch_arithmetic_is_kept_when_the_process_count_changes(tmp_path):
    def config(devices, **trainer):
        made = make_config(tmp_path, loader={"global_batch_size": None}, num_gradient_accumulation_steps=2, **trainer)
        return made | {"distributed": {"cuda_devices": devices}}

    accel.train(config([-1, -1], max_steps=2), tmp_path / "run")
    accel.train(config([-1]), tmp_path / "run", {"data_loader.batch_size": 3}, recover=True)
    assert_as_one_process(tmp_path / "run", Reference().train(ROWS, 8, epochs=2))


def test_folders_are_never_harmed(tmp_path, cli):
    config, run = write_config(tmp_path), tmp_path / "run"
    assert cli("train", config, "-s", run, "-r")[0] == 0
    for words, message in [
        (["-s", run], "already holds a run"),
        (["-s", run, "-r", "-f"], "only one"),
        (["-s", tmp_path, "-f"], "is not an accel run"),
        (["-s", config], "is not a folder"),
        (["-s", config / "below"], "can't be written"),
        (
            ["-s", run, "-r", "-o", "{'trainer.optimizer.lr': 1, random_seed: 1}"],
            "random_seed (5 to 1), trainer.optimizer.lr (0.2 to 1)",
        ),
        (["-s", run, "-r", "-o", "{'data_loader.global_batch_size': 8}"], "global_batch_size (7 to 8)"),
        (["-s", run, "-f", "-o", "{train_data_path: 'absent'}"], "train_data_path: absent: no such file"),
        (
            ["-s", run, "-f", "-o", "{model: {type: 'transformer_lm', num_heads: 5}}"],
            "model: hidden_size (256) must be a multiple",
        ),
        (["-s", run, "-f", "-o", "{'distributed.device': 'tpu'}"], "'tpu' is not available"),
        (["-s", run, "-f", "-o", "{'distributed.backend': 'mpi'}"], "plugins/mpi"),
        (["-s", run, "-f", "-o", "{'distributed.backend': 'pigeon'}"], "'pigeon' is not available"),
        (["-s", run, "-f", "-o", f"{{'trainer.initial_weights': '{run}'}}"], "in the folder that --force deletes"),
        (["-s", run, "-f", "--node-rank", 1], "num_nodes is 1"),
        (["-s", run, "-f", "--log-level", "loud"], "'loud' is not one of"),
    ]:
        status, _, err = cli("train", config, *words)
        assert status == 2 and message in err and "Traceback" not in err
    assert_as_one_process(run)
    write_rows(tmp_path / "train.jsonl", ROWS[:9])
    assert "has 9 examples, but had 23" in cli("train", config, "-s", run, "-r")[2]
    assert cli("train", config, "-s", run, "-f")[0] == 0 and logged(run, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(("how", "message"), [("loss", "the loss is NaN"), ("gradient", "the gradient is NaN")])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, cli, how, message):
    config = write_config(
        tmp_path,
        loader={"batch_size": 7, "balance": False},
        model={"type": "broken", "how": how},
        checkpointer={"save_every_num_batches": 1},
    )
    status, _, err = cli("train", config, "-s", tmp_path / "run")
    assert status == 1 and f"Step 6: {message}" in err and checkpoints(tmp_path / "run")[-1] == "step-00000005"
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


def test_the_users_own_error_keeps_its_traceback_and_bad_input_in_workers_is_one_message(tmp_path, cli):
    with pytest.raises(KeyError, match="the user's own"):
        cli("train", write_config(tmp_path, model={"type": "broken", "how": "bug"}), "-s", tmp_path / "run")
    status, _, err = cli(
        "train",
        write_config(tmp_path, processes=2, model={"type": "broken", "how": "no loss"}),
        "-s",
        tmp_path / "run",
        "-f",
    )
    assert status == 2 and err.count("forward must return a dict") == 1 and "Traceback" not in err


def test_misspelt_validation_metric_is_refused_before_the_first_step(tmp_path):
    config = make_config(tmp_path, validation_metric="+f2")
    config["validation_data_path"] = config["train_data_path"]
    with pytest.raises(accel.ConfigurationError, match=r"no metric 'f2'\. It has: loss, f1, rows"):
        accel.train(config, tmp_path / "run")
    assert not (tmp_path / "run" / "steps.jsonl").exists()
    accel.train(config, tmp_path / "run", {"trainer.validation_metric": "+f1"}, recover=True)
    assert_as_one_process(tmp_path / "run")
    with pytest.raises(accel.ConfigurationError, match=r"no metric 'f3'"):
        accel.train(config, tmp_path / "run", {"trainer.validation_metric": "+f3"}, recover=True)


def test_initial_weights_report_odd_keys(tmp_path, cli):
    reference = Reference()
    reference.model.load_state_dict(
        state := build_model(seed=8).state_dict() | {"head.bias": reference.model.head.bias.detach()}
    )
    save_file(
        {k: v for k, v in state.items() if not k.startswith("head.")} | {"stray": torch.ones(1)},
        path := tmp_path / "w.safetensors",
    )
    status, _, log = cli(
        "train", write_config(tmp_path, "torch_fsdp", 2, initial_weights=str(path)), "-s", tmp_path / "run"
    )
    assert status == 0 and "left as initialised: head.bias." in log and "ignored: stray." in log
    assert_as_one_process(tmp_path / "run", reference.train(ROWS, 7, epochs=2))
    path.unlink()
    more = write_config(tmp_path, initial_weights=str(path), num_epochs=3)
    assert cli("train", more, "-s", tmp_path / "run", "--recover")[0] == 0
    assert_as_one_process(tmp_path / "run", reference.train(ROWS, 7))
    save_file({"stray": torch.ones(1)}, path)
    assert (
        "none of the model's tensors"
        in cli("train", write_config(tmp_path, initial_weights=str(path)), "-s", tmp_path / "other")[2]
    )


@accel.TrainerCallback.register("counting")
class Counting(accel.TrainerCallback):
    calls = ()

    def on_batch(self, trainer, epoch, is_training, **kwargs):
        self.calls += ((epoch, trainer.model.epoch, is_training),)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]

    def on_end(self, trainer, **kwargs):
        type(self).last = self.calls


def test_callbacks_keep_their_state_and_may_skip_validation(tmp_path):
    callbacks = ["track_epoch_callback", {"type": "should_validate_callback", "validation_start": 5}, "counting"]
    for last, more in (3, []), (None, ["console_logger"]):
        config = make_config(tmp_path, callbacks=more + callbacks, max_steps=last)
        accel.train(
            config | {"validation_data_path": write_rows(tmp_path / "dev", ROWS[:2])}, tmp_path / "run", recover=True
        )
    assert Counting.last == ((0, 0, True),) * 4 + ((1, 1, True),) * 4 + ((1, 1, False),)


def test_progress_bar_on_a_terminal(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("accel.training.callbacks.base.is_interactive", lambda: True)
    monkeypatch.setattr("accel.common.logs.is_interactive", lambda: True)
    assert re.search(r"epoch 1 ━+ step 8/8  loss", cli("train", write_config(tmp_path), "-s", tmp_path / "run")[2])


def test_dry_run_prints_the_plan_and_writes_nothing(tmp_path, cli):
    overrides = "{'model.hidden_size': 8192, 'model.num_layers': 80, 'distributed.num_processes': 8}"
    status, out, _ = cli(
        "train", ROOT / "configs" / "demo.jsonnet", "-s", tmp_path / "run", "--dry-run", "-o", overrides
    )
    sizes = {name: float(size.replace(",", "")) for name, size in re.findall(r"  (\w+) +([\d,]+) MB", out)}
    assert (
        status == 0
        and "16 rows a step: up to 2 for each rank" in out
        and "(not allocated)" in out
        and not os.listdir(tmp_path)
    )
    assert sizes["torch"] > 64e9 * 16 / 2**20 > 5 * sizes["torch_fsdp"]


@pytest.mark.parametrize(
    ("kind", "wanted"), [([], "fairscale_fsdp"), (["optimizer"], "lr=required"), (["trainer"], "max_steps = null")]
)
def test_list(cli, kind, wanted):
    assert wanted in cli("list", *kind)[1] and "Did you mean 'models'" in cli("list", "modles")[2]
