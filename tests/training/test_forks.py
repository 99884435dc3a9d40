"""`train --from`, and the changes that `--recover` takes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import accel
from accel.data.mixing import make_order
from accel.data.order import Bookmark, Offsets, Position
from accel.data.settings import LoaderSettings
from accel.data.sources.corpus import Corpus
from accel.testing.task import Reference, RowsReader, build_model, make_rows
from tests.defaults.support import CHATS, LEARNING, PREFERENCES, figures, regression, save_base, tuning
from tests.groups import RankGroup
from tests.rl import repeat
from tests.support import (
    ROOT,
    ROWS,
    TWO_RANK_LAYOUTS,
    assert_as_one_process,
    assert_same_bits,
    checkpoints,
    flip_bit,
    logged,
    make_config,
    weights,
    write_rows,
)

on_two = RankGroup(2)
STEPS = [ROWS[start : start + 7] for start in range(0, 23, 7)] * 3
DEV = make_rows(6, seed=9)
FROZEN = ["blocks.1.up"]
EVERY_STEP = {"save_every_num_batches": 1, "keep_most_recent_by_count": None}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path(folder).rglob("*")}


def plain_loop(steps, rates=None):
    reference = Reference()
    for rows, rate in zip(steps, rates or [None] * len(steps), strict=True):
        reference.step(rows, rate)
    return reference


def fork(config, changes=None, source="parent", folder="fork", **options):
    return accel.train(config, folder, changes, fork_from=source, **options)


# The weights, the optimizer and the schedule.


@on_two.tests({name: {"backend": backend} for name, backend in TWO_RANK_LAYOUTS.items()})
def test_a_fork_on_any_backend_is_a_plain_loop_that_changes_its_optimizer(job, folder, backend):
    """The fork has another rate, schedule and decay, one more group, and trains a layer that was frozen."""
    (data := folder / f"data-{job.rank}").mkdir()
    config = make_config(data, "torch_fsdp", 2, optimizer={"type": "adamw", "lr": 0.01}, no_grad=FROZEN, max_steps=3)
    accel.train(config, folder / "parent")
    groups = [[["bias"], {"weight_decay": 0}]]
    changes = {
        "distributed.ddp_accelerator": backend,
        "trainer.optimizer": {"type": "adamw", "lr": 0.03, "weight_decay": 0.5, "parameter_groups": groups},
        "trainer.learning_rate_scheduler": {"type": "linear_with_warmup", "warmup_ratio": 0.25},
        "trainer.no_grad": None,
        "trainer.max_steps": None,
    }
    fork(config, changes, folder / "parent", folder / "fork")

    reference = Reference({"lr": 0.01}, adam=True, frozen=FROZEN, undecayed=["bias"])
    undecayed, decayed = reference.optimizer.param_groups
    undecayed["weight_decay"] = 0.01
    for step, rows in enumerate(STEPS[:8], 1):
        if step == 4:
            undecayed["weight_decay"], decayed["weight_decay"] = 0, 0.5
            reference.model.requires_grad_(True)
        reference.step(rows, 0.03 * (8 - step) / 6 if step > 3 else None)
    assert logged(folder / "fork", "loss") == pytest.approx(reference.losses, abs=1e-5)
    # Adam turns the rounding of a gradient near zero into a part of the rate.
    torch.testing.assert_close(weights(folder / "fork"), reference.model.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_fork_leaves_its_parent_alone_and_outlives_it(tmp_path, cli):
    config = make_config(tmp_path, checkpointer=EVERY_STEP)
    config["validation_data_path"] = config["train_data_path"]
    Path("config.json").write_text(json.dumps(config))
    accel.train(config, "parent")
    before = contents("parent")
    words = ["train", "config.json", "-s", "fork", "--from", "parent/checkpoints/step-00000005", "--recover"]
    words += ["-o", "trainer.optimizer.lr=0.9", "-o", "trainer.num_epochs=3"]
    status, out, _ = cli(*words, "--dry-run")
    assert status == 0 and "at step 5, with trainer.optimizer.lr (0.2 to 0.9)" in out and not Path("fork").exists()
    assert cli(*words, "-o", "trainer.max_steps=6")[0] == 0
    assert contents("parent") == before
    origin = json.loads(Path("fork/run.json").read_text())["fork"]
    assert (origin["run"], origin["step"]) == (str(tmp_path / "parent"), 5)
    assert origin["changes"] == {"trainer.optimizer.lr": [0.2, 0.9]}

    shutil.rmtree("parent")
    assert cli(*words, "-o", "trainer.max_steps=9")[0] == 0
    assert_as_one_process(Path("fork"), plain_loop(STEPS[:9], [0.2] * 5 + [0.9] * 4))


def test_a_fork_has_its_own_best_weights_even_if_they_are_worse(tmp_path):
    config = make_config(tmp_path) | {"validation_data_path": write_rows(tmp_path / "dev.jsonl", ROWS)}
    first = accel.train(config, "parent")
    second = fork(config, {"trainer.optimizer.lr": 3, "trainer.num_epochs": 3})
    reference = plain_loop(STEPS, [0.2] * 8 + [3] * 4)
    assert second["best_step"] == 12 and second["best_validation_loss"] > first["best_validation_loss"]
    assert second["best_validation_loss"] == pytest.approx(reference.metrics(ROWS)["loss"], rel=1e-3)
    assert sorted(path.name for path in Path("fork").glob("metrics_epoch_*")) == [
        f"metrics_epoch_{epoch}.json" for epoch in range(3)
    ]


def test_an_unchanged_fork_is_a_resume_bit_for_bit(tmp_path):
    schedule = {"type": "reduce_on_plateau", "patience": 0, "threshold": 0.9}
    options = {"model": {"dropout": 0.3}, "loader": {"shuffle": True}, "portable_dropout": False}
    config = make_config(tmp_path, learning_rate_scheduler=schedule, num_epochs=4, **options)
    config["validation_data_path"] = config["train_data_path"]
    accel.train(config, "whole")
    accel.train(config, "parent", {"trainer.max_steps": 9})
    fork(config)
    assert_same_bits(Path("fork"), Path("whole"))
    assert len(set(logged(Path("fork"), "lr"))) == 3


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"trainer.optimizer.lr": 0.4}, [0.2, 0.1]),
        ({"trainer.learning_rate_scheduler.gamma": 0.1}, [0.02, 0.002]),
        ({"trainer.learning_rate_scheduler": None}, [0.2, 0.2]),
        ({"trainer.optimizer.weight_decay": 0}, [0.1, 0.05]),
    ],
)
def test_a_schedule_by_epochs_counts_from_the_parents_start(tmp_path, changes, rates):
    config = make_config(tmp_path, learning_rate_scheduler={"type": "exponential", "gamma": 0.5}, num_epochs=3)
    accel.train(config, "parent", {"trainer.num_epochs": 1})
    fork(config, changes)
    assert logged(Path("fork"), "lr")[4::4] == pytest.approx(rates)


@pytest.mark.parametrize("optimizer", [{"type": "adamw", "lr": 0.01, "amsgrad": True}, {"type": "sgd", "lr": 0.1}])
def test_an_optimizer_with_other_state_starts_without_any(tmp_path, caplog, optimizer):
    config = make_config(tmp_path, optimizer={"type": "adamw", "lr": 0.01})
    accel.train(config, "parent", {"trainer.num_epochs": 1})
    fork(config, {"trainer.optimizer": optimizer})
    assert "starts with none" in caplog.text
    reference = Reference({key: optimizer[key] for key in optimizer if key != "type"}, adam="amsgrad" in optimizer)
    reference.optimizer.param_groups[0]["weight_decay"] = 0
    reference.model.load_state_dict(weights("parent"))
    assert logged(Path("fork"), "loss")[4:] == pytest.approx(reference.train(ROWS, 7).losses, abs=1e-5)


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["whole", "lora"])
def test_a_fork_keeps_the_reference_model_and_the_files_of_its_parent(lora):
    save_base()
    accel.train(tuning("causal_lm", CHATS, model={"lora": lora}, **LEARNING), "first")
    config = tuning("preference", PREFERENCES, model={"lora": lora}, initial_weights="first", **LEARNING)
    wanted = figures(config, "whole")
    accel.train(config, "parent", {"trainer.max_steps": 1})
    shutil.rmtree("first")
    if not lora:
        shutil.rmtree("base")
    fork(config, {"trainer.max_steps": 2, "trainer.initial_weights": None})
    if lora:
        with pytest.raises(accel.ConfigurationError, match=r"lora\.alpha` is .* there and 3 here"):
            fork(config, {"model.lora.alpha": 3}, folder="other")
    shutil.rmtree("parent")
    assert figures(config, "fork", {"trainer.initial_weights": None}, recover=True) == wanted


def test_a_fork_of_grpo_goes_on_within_the_steps_that_share_their_samples(tmp_path):
    base = repeat.save_base(tmp_path / "base")
    schedule = {"trainer.learning_rate_scheduler": {"type": "linear_with_warmup", "warmup_steps": 0}}
    config = repeat.make_config(base, tmp_path, {"num_iterations": 2})
    accel.train(config, "whole", schedule | {"trainer.checkpointer": EVERY_STEP})
    fork(config, schedule, "whole/checkpoints/step-00000003")
    assert_same_bits(Path("fork"), Path("whole"))


def test_a_fork_may_have_another_teacher():
    teachers = [save_base(rms_norm_eps=eps) and shutil.copytree("base", f"teacher-{eps}") for eps in (0.5, 0.1)]
    save_base()
    config = tuning("causal_lm", CHATS, model={"task": "distillation", "teacher": teachers[0]})
    accel.train(config, "parent")
    other = {"model.teacher": teachers[1], "trainer.max_steps": 2}
    fork(config, other)
    accel.train(config, "fork", other | {"trainer.max_steps": 3}, recover=True)
    accel.train(config, "alone", other)  # at a rate of 0, so all steps under one teacher have the same loss
    first, *rest = logged(Path("fork"), "loss")
    assert rest == pytest.approx(logged(Path("alone"), "loss")) and first != pytest.approx(rest[0])


def test_a_run_of_version_1_can_be_forked(tmp_path):
    parent = ROOT / "tests" / "fixtures" / "v1" / "run"
    write_rows(tmp_path / "train.jsonl", ROWS)
    fork(parent / "config.json", {"trainer.max_steps": None, "distributed": {"device": "cpu"}}, parent)
    assert_as_one_process(Path("fork"))


# Restarts.


@accel.TrainerCallback.register("tracked")
class Tracked(accel.TrainerCallback):
    """Has an id that a checkpoint keeps, as a tracker's is."""

    only_reports = True
    run_id = None

    def on_start(self, trainer, **kwargs):
        self.run_id = self.run_id or self.serialization_dir
        Path(self.serialization_dir, "id").write_text(self.run_id)

    def state_dict(self):
        return {"id": self.run_id}

    def load_state_dict(self, state_dict):
        self.run_id = state_dict["id"]


def test_a_fork_heals_from_a_lost_rank_and_is_a_run_of_its_own_to_a_tracker(tmp_path):
    config = make_config(tmp_path, callbacks=["tracked"])
    accel.train(config, "parent", {"trainer.max_steps": 2})
    mishap = {"type": "mishap", "what": "SIGKILL", "step": 3, "rank": 0}
    changes = {"trainer.optimizer.lr": 0.05, "trainer.callbacks": ["tracked", mishap]}
    fork(config, changes, tmp_path / "parent", tmp_path / "fork", max_restarts=1)
    assert Path("fork/mishap").exists() and Path("fork/id").read_text().endswith("fork")
    assert_as_one_process(Path("fork"), plain_loop(STEPS[:8], [0.2] * 2 + [0.05] * 6))


def test_a_fork_without_a_checkpoint_begins_where_it_first_did(tmp_path):
    config = make_config(tmp_path)
    accel.train(config, "parent", {"trainer.max_steps": 2})
    changes = {"trainer.optimizer.lr": 0.05, "trainer.checkpointer": None}
    fork(config, changes | {"trainer.max_steps": 3})
    accel.train(config, "parent", {"trainer.max_steps": 3}, recover=True)
    fork(config, changes, recover=True)
    assert logged(Path("fork"), "lr") == [0.2] * 2 + [0.05] * 6


# The place in the data.


def test_another_batch_size_goes_on_with_the_next_example_and_the_schedule_ends_with_the_run(tmp_path):
    config = make_config(tmp_path)
    accel.train(config, "parent", {"trainer.max_steps": 2})
    schedule = {"type": "linear_with_warmup", "warmup_steps": 0}
    changes = {"data_loader.global_batch_size": 5, "trainer.learning_rate_scheduler": schedule}
    fork(config, changes | {"trainer.checkpointer": EVERY_STEP})
    for name in checkpoints(Path("fork"))[2:]:
        shutil.rmtree(Path("fork/checkpoints", name))
    accel.train(config, "fork", changes, recover=True)
    steps = [*STEPS[:2], ROWS[14:19], ROWS[19:], *(ROWS[start : start + 5] for start in range(0, 23, 5))]
    rates = [0.2, 0.2, *(0.2 * (9 - step) / 9 for step in range(3, 10))]
    assert_as_one_process(Path("fork"), plain_loop(steps, rates))


def test_a_new_source_begins_at_its_top_and_an_old_one_goes_on(tmp_path):
    config = make_config(tmp_path, loader={"global_batch_size": 4})
    accel.train(config, "parent", {"trainer.max_steps": 2})
    new = write_rows(tmp_path / "new.jsonl", DEV)
    mix = [{"path": new, "weight": 1}, {"path": config["train_data_path"], "weight": 1}]
    fork(config, {"train_data_path": mix, "trainer.max_steps": 4})
    steps = [ROWS[:4], ROWS[4:8], ROWS[8:10] + DEV[:2], ROWS[10:12] + DEV[2:4]]
    assert_as_one_process(Path("fork"), plain_loop(steps))

    fork(config, {"train_data_path": new, "trainer.max_steps": 5}, "fork", "grandchild")
    assert_as_one_process(Path("grandchild"), plain_loop([*steps, DEV[4:]]))
    fork(config, {"train_data_path": new, "trainer.max_steps": 3}, folder="other")
    assert_as_one_process(Path("other"), plain_loop([*steps[:2], DEV[:4]]))


class Numbered(RowsReader):
    """A source's name is the number of its examples."""

    def read(self, path):
        return ({"tokens": [int(path), number]} for number in range(int(path)))


def order_of(mix, step_size, streaming):
    corpus = Corpus("data", [[name] for name in mix], list(mix.values()) if len(mix) > 1 else [])
    settings = LoaderSettings(global_batch_size=step_size, shuffle=True, streaming=streaming, shuffle_buffer=4)
    return make_order(lambda files: None if streaming else Numbered().load(files[0]), Numbered(), corpus, settings, 3)


@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from(["5", "8", "13"]), st.integers(1, 4), min_size=1),
            st.integers(1, 6),
            st.integers(1, 7),
        ),
        min_size=2,
        max_size=4,
    ),
    st.booleans(),
)
def test_through_any_forks_each_pass_of_a_source_has_each_example_once(generations, streaming):
    seen, places = {}, {}
    bookmark = Bookmark(0, 0, [])
    for mix, step_size, steps in generations:
        seen = {name: seen.get(name, []) for name in mix}  # a source that is left out begins anew if it comes back
        order = order_of(mix, step_size, streaming)
        sources = [places.get(name) for name in mix]
        position = order.go_on_from(Bookmark(bookmark.cycle, bookmark.examples, sources, bookmark.place_in_mix))
        for rows, _ in zip(order.rows_from(position), range(steps), strict=False):
            for row in range(len(rows.lengths)):
                name, number = map(int, rows.instance(row)["tokens"])
                seen[str(name)].append(number)
            position = rows.following
        for name, numbers in seen.items():
            passes = [numbers[start : start + int(name)] for start in range(0, len(numbers), int(name))]
            assert all(len(set(each)) == len(each) for each in passes)
        weights_ = list(mix.values()) if len(mix) > 1 else []
        bookmark = Bookmark.of(position, order.offsets, weights_, order.size, step_size, drop_last=False)
        places = dict(zip(mix, bookmark.sources, strict=True))


def test_a_mix_keeps_its_sequence_under_another_batch_size():
    def examples(order, position, steps):
        found = zip(order.rows_from(position), range(steps), strict=False)
        return [list(map(int, rows.instance(row)["tokens"])) for rows, _ in found for row in range(len(rows.lengths))]

    mix = {"5": 3, "13": 1}
    parent, child = order_of(mix, 4, False), order_of(mix, 5, False)
    position = child.go_on_from(Bookmark.of(Position(0, 3), Offsets(), [3, 1], 18, 4, drop_last=False))
    rest = examples(child, position, 8)
    assert rest == examples(parent, Position(0, 3), 20)[: len(rest)]


# Bad input.


def test_a_fork_that_cannot_be_is_refused_and_nothing_is_lost():
    config = regression()
    accel.train(config, "parent")
    accel.train(config, "other")
    more = {"trainer.num_epochs": 2}
    fork(config, more)
    shutil.copytree("parent/checkpoints/step-00000003", "loose")
    shutil.copytree("parent", "damaged")
    Path("damaged/checkpoints/step-00000003/rank-00000.safetensors").write_bytes(b"")
    shutil.copytree("parent", "flipped")
    flip_bit(Path("flipped/checkpoints/step-00000003/rank-00000.safetensors"))
    shutil.copytree("parent", "bare", ignore=shutil.ignore_patterns("checkpoints"))
    Path("link").symlink_to("parent")
    Path("notes").mkdir()
    Path("notes/todo.txt").touch()
    before = {name: contents(name) for name in ("parent", "other", "fork", "notes")}

    for changes, source, folder, options, message in [
        (more, "parent", "parent", {"force": True}, "part of the run that --from names"),
        (more, "parent", "parent", {"recover": True}, "no fork"),
        (more, "parent/checkpoints/step-00000003", "link", {"force": True}, "part of the run"),
        (more, "parent", "parent/inner", {}, "part of the run"),
        (more, "absent", "new", {}, "--from absent"),
        (more, "", "new", {}, "is empty"),
        (more, "notes", "new", {}, "neither the folder of an accel run"),
        (more, "parent/best.safetensors", "new", {}, "initial_weights"),
        (more, "loose", "new", {}, "lacks the run.json"),
        (more, "bare", "new", {}, "has no checkpoint"),
        (more, "damaged", "other", {"force": True}, "truncated.*another checkpoint"),
        (more, "flipped", "other", {"force": True}, "is corrupt"),
        (more, "parent", "notes", {"force": True}, "is not an accel run"),
        (more, "other", "fork", {"recover": True}, "is a fork of"),
        ({}, "parent", "other", {"force": True}, r"trainer\.num_epochs: leaves nothing to train"),
        (more | {"model.width": 7}, "parent", "other", {"force": True}, r"'inner.weight' has shape \[6, 3\] there"),
        (more | {"model.habit": "batch_norm"}, "parent", "other", {"force": True}, "it has no 'norm.weight'"),
        (more | {"model": "tied"}, "parent", "other", {"force": True}, "keeps its parent's model"),
        (more | {"trainer.initial_weights": "fork"}, "parent", "other", {"force": True}, "changes trainer.initial_w"),
    ]:
        with pytest.raises(accel.ConfigurationError, match=message):
            fork(config, changes, source, folder, **options)
    for name, files in before.items():
        now = contents(name)
        assert now.keys() == files.keys()
        assert all(now[path] == files[path] for path in now if path.is_file() and path.name != ".lock")


# --recover.


def test_recover_takes_what_leaves_the_training_as_it_is(tmp_path):
    schedule = {"type": "constant_with_warmup", "num_warmup_steps": 1}
    config = make_config(tmp_path, learning_rate_scheduler=schedule)
    accel.train(config, "run", {"trainer.max_steps": 3})
    dev = write_rows(tmp_path / "dev.jsonl", DEV)
    changes = {
        "train_data_path": shutil.move(config["train_data_path"], "moved.jsonl"),
        "validation_data_path": {"a": dev, "b": "moved.jsonl"},
        "test_data_path": dev,
        "evaluate_on_test": True,
        "data_loader.shuffle": False,
        "trainer.optimizer.dampening": 0,
        "trainer.learning_rate_scheduler": {"type": "constant_with_warmup", "warmup_steps": 1},
        "trainer.validation_metric": "+a_f1",
        "trainer.validate_every_num_batches": 2,
        "trainer.patience": 9,
        "trainer.grad_norm": True,
        "trainer.callbacks": ["should_validate_callback", "tracked"],
    }
    assert "test_loss" in accel.train(config, "run", changes, recover=True)
    assert_as_one_process(Path("run"))
    for change in {"trainer.optimizer.lr": 0.1}, {"data_loader.shuffle": True}, {"train_data_path": dev}:
        with pytest.raises(accel.ConfigurationError, match=rf"changes {next(iter(change))} \(.*--from run"):
            accel.train(config, "run", changes | change, recover=True)
    with pytest.raises(accel.ConfigurationError, match="set `only_reports = True` in its class"):
        accel.train(config, "run", changes | {"trainer.callbacks": ["track_epoch_callback"]}, recover=True)


def test_recover_keeps_the_validation_that_a_schedule_follows(tmp_path):
    config = make_config(tmp_path, learning_rate_scheduler="reduce_on_plateau", max_steps=4)
    config["validation_data_path"] = config["train_data_path"]
    accel.train(config, "run")
    with pytest.raises(accel.ConfigurationError, match=r"follows the validation.*--from"):
        accel.train(config, "run", {"trainer.validation_metric": "+f1"}, recover=True)


@on_two.tests({name: {"backend": name} for name in ("torch", "torch_fsdp")})
def test_a_changed_validation_scores_the_best_weights_again(job, folder, backend):
    (data := folder / f"data-{job.rank}").mkdir()
    run = folder / "run"
    config = make_config(data, backend, 2, validation_metric="+loss")
    config["validation_data_path"] = config["train_data_path"]
    assert accel.train(config, run)["best_step"] == 4
    early, late = (plain_loop(STEPS[:count]).metrics(DEV)["loss"] for count in (4, 8))
    assert late < early

    config["validation_data_path"] = write_rows(data / "dev.jsonl", DEV)
    metrics = accel.train(config, run, recover=True)
    assert (metrics["best_step"], metrics["best_validation_loss"]) == (4, pytest.approx(early, abs=1e-5))
    assert metrics["validation_loss"] == pytest.approx(late, abs=1e-5)
    metrics = accel.train(config, run, {"trainer.validation_metric": "-loss"}, recover=True)
    assert (metrics["best_step"], metrics["best_validation_loss"]) == (8, pytest.approx(late, abs=1e-5))

    # Without validation the last weights are the best, and those that a validation chose are kept.
    config["validation_data_path"] = None
    assert "best_validation_loss" not in accel.train(config, run, {"trainer.num_epochs": 3}, recover=True)
    assert_as_one_process(run, plain_loop(STEPS))
    (kept,) = run.glob("best.kept-*")
    for path, count in (kept, 8), (run / "best.safetensors", 12):
        (model := build_model()).load_state_dict(load_file(path))
        torch.testing.assert_close(
            model.state_dict(), plain_loop(STEPS[:count]).model.state_dict(), atol=1e-5, rtol=1e-5
        )
