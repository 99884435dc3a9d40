"""Only what accel wrote is deleted or overwritten, and a resume is the same training."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import accel
from accel.checkpoint.sources import Adaptation
from accel.checkpoint.state import StateReader
from accel.checkpoint.tensors import TensorSource
from accel.common.storage import outputs
from accel.common.storage.files import sample_digest
from accel.run import takeover
from accel.testing.task import Reference, TiedModel, make_rows
from accel.training.best_weights import BestScore, offer_best
from accel.training.run_folder import ASIDE_NAME, RunFolder
from tests.support import ROOT, ROWS, assert_as_one_process, checkpoints, logged, make_config, write_config, write_rows


@accel.Model.register("with_files")
class WithFiles(TiedModel):
    def __init__(self, file_name: str):
        super().__init__()
        self.file_name = file_name

    def save_files(self, serialization_dir):
        (serialization_dir / "extras").mkdir(exist_ok=True)
        (serialization_dir / "extras" / self.file_name).write_text("the model's")


def put(folder, *names):
    """Files of the user's own, each of which holds its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def are_kept(folder, *names):
    return all((folder / name).read_text() == name for name in names)


def snapshot(folder):
    return {path: path.read_bytes() for path in outputs.files_under(folder) if path.name != ".lock"}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    accel.train(make_config(folder), folder / "run")
    return folder / "run"


@pytest.fixture
def run(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "run")


# --force, --recover and pruning.


def test_force_deletes_the_run_and_leaves_the_rest(tmp_path, cli):
    run = tmp_path / "run"
    reports = {"profile": {"skip_steps": 0, "num_steps": 1}, "callbacks": ["tensorboard"]}
    accel.train(make_config(tmp_path, model={"type": "with_files", "file_name": "old"}, **reports), run)
    theirs = ["notes.md", "a.partial", ".notes.partial", "log/mine", "extras/mine", "checkpoints/step-00000008/score"]
    put(run, *theirs)
    config = write_config(tmp_path, model={"type": "with_files", "file_name": "new"}, max_steps=1)
    status, _, log = cli("train", config, "-s", run, "--force")
    assert status == 0 and "notes.md" in log
    assert are_kept(run, *theirs)
    assert {path.relative_to(run).as_posix() for path in snapshot(run)} - set(theirs) == {
        *("run.json", "config.json", "out.log", "steps.jsonl", "metrics.json", "best.safetensors", "extras/new"),
        *("checkpoints/step-00000001/manifest.json", "checkpoints/step-00000001/rank-00000.safetensors"),
    }


@pytest.mark.parametrize(("flag", "processes"), [("force", 1), ("force", 2), ("recover", 1)])
def test_a_start_that_fails_its_last_checks_leaves_the_run_as_it_was(tmp_path, run, flag, processes):
    put(run, "notes.md", "wandb/old/log", "checkpoints/step-00000008/score")
    (run / "checkpoints").rename(tmp_path / "other-disk")
    (run / "checkpoints").symlink_to(tmp_path / "other-disk")

    def files():
        found = snapshot(run) | snapshot(tmp_path / "other-disk")
        return {path: content for path, content in found.items() if flag == "force" or path.suffix != ".log"}

    before = files()
    config = json.loads((run / "config.json").read_text())
    config["validation_data_path"] = write_rows(tmp_path / "dev.jsonl", ROWS)
    changes = {"trainer.validation_metric": "+misspelt", "distributed.num_processes": processes}
    with pytest.raises(accel.ConfigurationError, match="no metric 'misspelt'"):
        accel.train(config, run, changes, **{flag: True})
    assert files() == before and not list(tmp_path.rglob(ASIDE_NAME))


def test_a_start_that_is_killed_costs_no_run(tmp_path, run, monkeypatch):
    before = snapshot(run)
    config = make_config(tmp_path, max_steps=1)
    with monkeypatch.context() as killed:  # twice in the checks, with no chance to tidy up
        killed.setattr(takeover, "undo", lambda *args, **kwargs: None)
        killed.setattr(accel.GradientDescentTrainer, "_check_validation_metric", lambda self: 1 / 0)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                accel.train(config, run, force=True)
    other = shutil.copytree(run, tmp_path / "other")
    with pytest.raises(accel.ConfigurationError, match="already holds a run"):
        accel.train(config, run)
    assert snapshot(run) == before

    accel.train(config, other, recover=True)
    assert checkpoints(other) == ["step-00000001"] and not list(tmp_path.rglob(ASIDE_NAME))


def test_force_clears_a_run_of_version_1(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "v1" / "run", tmp_path / "run")
    put(run, "huggingface/tokenizer.json", "huggingface/README.md")
    accel.train(make_config(tmp_path), run, force=True)
    assert os.listdir(run / "huggingface") == ["README.md"]
    assert checkpoints(run) == ["step-00000004", "step-00000008"]
    assert_as_one_process(run)


def holding(number):
    return StateReader(TensorSource.of_state_dict({"model/w": torch.tensor(number)}, ""), {})


def test_record_of_version_2_loads():
    record = RunFolder(ROOT / "tests" / "fixtures" / "v2").read_record()
    assert record.data["train_data_path"].examples == len(ROWS)
    assert record.model_files == ["extras/vocabulary"]


def test_force_follows_no_link_to_another_runs_checkpoint(tmp_path, run):
    other = shutil.copytree(run, tmp_path / "other")
    before = snapshot(other)
    (run / "checkpoints" / "step-00000099").symlink_to(other / "checkpoints" / "step-00000008")
    (run / "steps.jsonl").unlink()
    (run / "steps.jsonl").symlink_to(other / "steps.jsonl")
    accel.train(make_config(tmp_path, max_steps=2), run, force=True)
    assert logged(run, "step") == [1, 2]
    assert snapshot(other) == before


@pytest.mark.parametrize("source", ["{run}/best.safetensors", "file://{run}/checkpoints/step-00000004", "{link}"])
def test_force_refuses_to_delete_an_input(tmp_path, run, source):
    (tmp_path / "link").symlink_to(run / "best.safetensors")
    before = snapshot(run)
    config = make_config(tmp_path, initial_weights=source.format(run=run, link=tmp_path / "link"))
    with pytest.raises(accel.ConfigurationError, match=r"trainer\.initial_weights: .* that --force deletes"):
        accel.train(config, run, force=True)
    assert snapshot(run) == before


def test_recover_without_the_config_changes_nothing(tmp_path, run):
    (run / "config.json").unlink()
    before = snapshot(run)
    with pytest.raises(accel.ConfigurationError, match=r"has no config\.json"):
        accel.train(make_config(tmp_path), run, recover=True)
    assert snapshot(run) == before


def test_recover_and_pruning_leave_the_users_files(tmp_path):
    run = tmp_path / "run"
    checkpointer = {"save_every_num_batches": 1, "keep_most_recent_by_count": 1}
    accel.train(make_config(tmp_path, checkpointer=checkpointer, max_steps=2), run)
    theirs = ["checkpoints/step-00000002/notes", "checkpoints/step-00000005/notes", "checkpoints/step-900/notes"]
    theirs += ["draft.replaced/a", "checkpoints/draft.replaced", ".download.partial"]
    put(run, *theirs)
    accel.train(make_config(tmp_path, checkpointer=checkpointer), run, recover=True)
    assert are_kept(run, *theirs)
    assert [path.parent.name for path in run.glob("checkpoints/*/manifest.json")] == ["step-00000008"]
    assert_as_one_process(run)


# The best weights.


@pytest.mark.parametrize(
    ("held", "offered", "is_replaced"),
    [
        (BestScore(8, -1.0), BestScore(4, -2.0), False),
        (BestScore(4, -1.0), BestScore(8, -2.0), False),
        (BestScore(8, -2.0), BestScore(4, -1.0), True),
        (BestScore(4, float("-inf")), BestScore(8, -9.0), True),
        (BestScore(4, -1.0), BestScore(8, None), False),
        (BestScore(2, None), BestScore(4, -9.0), True),
        (BestScore(8, None), BestScore(4, None), False),
        (BestScore(4, None), BestScore(8, None), True),
    ],
)
def test_best_weights_give_way_only_to_better(run, held, offered, is_replaced):
    folder = RunFolder(run)
    folder.best.unlink()
    for number, standing in enumerate([held, offered]):
        offer_best(folder, holding(number), standing, Adaptation())
    assert load_file(folder.best)["w"] == is_replaced


def test_best_weights_of_unknown_standing_are_kept_under_another_name(run):
    save_file({"w": torch.tensor(0)}, run / "best.safetensors")  # as version 1 wrote them
    offer_best(RunFolder(run), holding(1), BestScore(4, 0.0), Adaptation())
    (kept,) = run.glob("best.kept-*.safetensors")
    assert (load_file(kept)["w"], load_file(run / "best.safetensors")["w"]) == (0, 1)


def test_repeated_epochs_do_not_replace_the_best_weights(tmp_path, caplog):
    config = make_config(tmp_path, checkpointer=None)
    config["validation_data_path"] = config["train_data_path"]
    assert accel.train(config, tmp_path / "run")["best_epoch"] == 1
    accel.train(config, tmp_path / "run", {"trainer.num_epochs": 1}, recover=True)
    assert "keeps the weights of step 8" in caplog.text
    wanted = Reference().train(ROWS, 7, epochs=2).model.state_dict()
    torch.testing.assert_close(load_file(tmp_path / "run" / "best.safetensors"), wanted)


# Changed data.


@pytest.mark.parametrize("name", ["train.jsonl", "dev.jsonl"])
def test_resume_notices_changed_content(tmp_path, cli, name):
    config = make_config(tmp_path, max_steps=5) | {"validation_data_path": write_rows(tmp_path / "dev.jsonl", ROWS)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = ["train", tmp_path / "config.json", "-s", tmp_path / "run", "--recover"]
    assert cli(*words)[0] == 0
    write_rows(path := tmp_path / name, ROWS)
    status, _, log = cli(*words)
    assert status == 0 and "has changed" not in log

    stamps = path.stat()
    write_rows(path, ROWS[::-1])
    os.utime(path, ns=(stamps.st_atime_ns, stamps.st_mtime_ns))
    status, _, log = cli(*words)
    assert status == 2 and f"{name}: its content has changed" in log
    status, _, log = cli(*words, "--allow-changed-data")
    assert status == 0 and f"{name}: its content has changed" in log
    assert cli(*words)[0] == 0


def test_validation_data_may_change_until_it_has_judged_an_epoch(tmp_path):
    config = make_config(tmp_path) | {"validation_data_path": write_rows(tmp_path / "dev.jsonl", ROWS)}
    accel.train(config, tmp_path / "run", {"trainer.max_steps": 2})
    write_rows(tmp_path / "dev.jsonl", make_rows(5, seed=3))
    accel.train(config, tmp_path / "run", recover=True)
    assert_as_one_process(tmp_path / "run")


def test_a_readme_beside_the_data_is_no_change_of_it(tmp_path):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data" / "rows.jsonl", ROWS)
    config = make_config(tmp_path) | {"train_data_path": str(tmp_path / "data")}
    accel.train(config, tmp_path / "run", {"trainer.max_steps": 2})
    (tmp_path / "data" / "README.md").write_text("Rows of tokens.")
    accel.train(config, tmp_path / "run", recover=True)
    assert_as_one_process(tmp_path / "run")


def test_a_sampled_digest_sees_both_ends_and_the_size(tmp_path):
    digests = set()
    for content in (b"a" * 99, b"b" + b"a" * 98, b"a" * 98 + b"b", b"a" * 100):
        (tmp_path / "file").write_bytes(content)
        digests.add(sample_digest(tmp_path / "file", most_bytes=10))
    assert len(digests) == 4


# --output.


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "folder"])
def test_consolidate_replaces_its_own_output_but_never_its_source(tmp_path, cli, run, name):
    output = tmp_path / name
    for dtype in ("bf16", "fp32"):
        assert cli("consolidate", run, "--output", output, "--dtype", dtype)[0] == 0
    assert json.loads(cli("inspect", output, "--json")[1])["tensors"]["head.bias"]["dtype"] == "float32"
    before = snapshot(tmp_path)
    for source in (output, *output.glob("*.safetensors")):
        status, _, err = cli("consolidate", source, "--output", output, "--dtype", "bf16")
        assert status == 2 and "one of the sources" in err
    assert snapshot(tmp_path) == before


def test_no_command_writes_over_what_it_did_not_write(tmp_path, cli, run):
    config = write_config(tmp_path, "pipeline")
    data = tmp_path / "train.jsonl"
    save_file({"w": torch.ones(1)}, tmp_path / "mine.safetensors")
    torch.save({"w": torch.ones(1)}, tmp_path / "mine.pt")
    (tmp_path / "mine.json").write_text('{"loss": 1.5}')
    (tmp_path / "link.pt").symlink_to("mine.pt")
    put(tmp_path, "model/model.safetensors.index.json", "model/model.safetensors")
    os.mkfifo(tmp_path / "pipe")
    files = [tmp_path / name for name in ("mine.safetensors", "mine.pt", "link.pt", "model", "mine.json", "pipe")]
    files += [config, data, run, run / "metrics.json", run / "best.safetensors"]
    files += run.glob("checkpoints/step-00000008/*")

    def contents():
        return {path: path.read_bytes() for path in outputs.files_under(tmp_path) if path.is_file()}

    before = contents()
    for words in (["consolidate", run], ["evaluate", run, data], ["partition", config, "--world-size", 2]):
        for output in files:
            status, _, err = cli(*words, "--output", output)
            assert status == 2 and f"{output}: " in err
    assert contents() == before
    assert (tmp_path / "pipe").is_fifo()


def test_evaluate_replaces_its_own_output_until_the_user_edits_it(tmp_path, cli, run):
    output = tmp_path / "scores.json"
    output.touch()
    for count in (3, 5):
        data = write_rows(tmp_path / "test.jsonl", ROWS[:count])
        assert cli("evaluate", run, data, "--output", output)[0] == 0
        assert json.loads(output.read_text())["rows"] == count
    output.write_text(output.read_text().replace("loss", "my loss"))
    assert cli("evaluate", run, data, "--output", output)[0] == 2


def test_an_earlier_deployment_may_be_replaced_through_a_link(tmp_path):
    shutil.copy(ROOT / "tests" / "fixtures" / "v1" / "deployment.json", tmp_path / "plan.json")
    (tmp_path / "latest.json").symlink_to("plan.json")
    assert outputs.claim(tmp_path / "latest.json", outputs.DEPLOYMENT) == (tmp_path / "plan.json").resolve()


def test_export_keeps_what_the_user_has_added_or_changed(tmp_path, cli, run):
    export = tmp_path / "export"
    theirs = ["model-quantized.safetensors", "README.md", "optimizer.safetensors"]
    assert cli("consolidate", run, "--output", export)[0] == 0
    put(export, *theirs)
    assert cli("consolidate", run, "--output", export)[0] == 0
    status, _, err = cli("consolidate", run, "--output", export, "--optimizer")
    assert status == 2 and "would replace optimizer.safetensors" in err
    put(export, "model.safetensors")
    status, _, err = cli("consolidate", run, "--output", export)
    assert status == 2 and "would replace model.safetensors" in err
    assert are_kept(export, *theirs, "model.safetensors")


def test_the_bank_makes_way_without_deleting(tmp_path):
    shutil.copy(ROOT / "tests" / "fixtures" / "v1" / "link.json", tmp_path / "entry.json")
    put(tmp_path, "link-cpu-2.json")
    for name in ("entry.json", "link-cpu-2.json"):
        outputs.make_way(tmp_path / name, outputs.BANK_ENTRY)
    (kept,) = tmp_path.glob("link-cpu-2.kept-*.json")
    assert kept.read_text() == "link-cpu-2.json"
    assert sorted(os.listdir(tmp_path)) == ["entry.json", kept.name]
