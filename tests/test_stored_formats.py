"""Samples of each released format version. They are never regenerated: a later release must still open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import accel
from accel.common.devices import HOST
from accel.costs import bank
from accel.migrations.runs import read_run
from accel.planning.deployment import Deployment
from accel.run.recovery import without_overruled
from accel.testing.task import Reference
from accel.training.run_folder import RunFolder
from tests.support import ROOT, ROWS, assert_as_one_process, logged, make_config, write_rows

V1 = ROOT / "tests" / "fixtures" / "v1"


def test_run_of_version_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    write_rows(tmp_path / "train.jsonl", ROWS)
    config = json.loads((run / "config.json").read_text())
    accel.train(config, run, {"trainer.max_steps": None, "distributed": {"device": "cpu"}}, recover=True)
    assert_as_one_process(run)


def test_run_of_version_1_draws_the_masks_that_it_would_have(tmp_path, monkeypatch):
    """`expected.json` is how the first release went on with it, on the CPU."""
    pytest.importorskip("transformers")
    monkeypatch.chdir(shutil.copytree(V1 / "with-dropout", tmp_path / "sample"))
    run = Path("run")
    config = json.loads((run / "config.json").read_text())
    for last_step in (3, 5):  # the second resume reads the record that the first has written
        accel.train(config, run, {"trainer.max_steps": last_step, "distributed.device": "cpu"}, recover=True)
    expected = json.loads(Path("expected.json").read_text())
    for key in ("loss", "grad_norm"):
        assert logged(run, key) == pytest.approx([line[key] for line in expected], rel=1e-5)


def test_record_of_version_3_loads():
    record = RunFolder(V1.parent / "v3").read_record()
    assert (record.global_batch_size, record.decisions) == (4, {"max_tokens": 3145728})


@pytest.mark.parametrize(("sample", "is_first"), [("v1/run", True), ("v2", True), ("v3", False)])
def test_a_migration_writes_out_the_settings_that_a_run_had(sample, is_first):
    model = {"type": "huggingface", "model_name": "base", "task": "preference"}
    config = {"dataset_reader": "text", "train_data_path": "absent.txt", "model": model}
    pins = read_run(RunFolder(V1.parent / sample), config, HOST).pins
    assert pins["model.dropout"] == "own"
    assert {pins.get("model.packing"), pins.get("trainer.whole_step_statistics")} == {False if is_first else None}
    assert "model.packing" not in without_overruled(pins, config | {"model": model | {"packing": True}})


def test_a_record_of_a_later_release_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(accel.ConfigurationError, match="Upgrade accel"):
        read_run(RunFolder(tmp_path), {}, HOST)


def test_shards_of_version_1_consolidate():
    joined = accel.DdpWrappedModel.consolidate_sharded_state(list(V1.glob("shard-*.pt")))
    torch.testing.assert_close(joined, Reference().model.state_dict())


@pytest.mark.parametrize(
    ("sample", "processes", "cut"), [("v1", 2, "blocks.0"), ("v2", 4, "blocks.1"), ("v4", 2, None)]
)
def test_a_stored_deployment_is_shown_and_trains(tmp_path, capsys, sample, processes, cut):
    path = V1.parent / sample / "deployment.json"
    assert Deployment.read(path).split_points == (f"{cut}.down.weight" if cut else "blocks.1",)
    accel.show_deployment(path, 16)
    assert f"TiedModel on {processes} ranks" in capsys.readouterr().out
    accel.train(make_config(tmp_path, {"type": "pipeline", "load_deployment": str(path)}, processes), tmp_path / "run")
    assert_as_one_process(tmp_path / "run")


def test_bank_of_version_1_loads():
    assert bank.read_entry(bank.SplitsEntry, V1 / "splits.json").split_indices[-1] == 25
    assert bank.read_entry(bank.LinkEntry, V1 / "link.json").link.bandwidth > 0
