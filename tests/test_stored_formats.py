"""Samples of each released format version. They are never regenerated: a later release must still open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import accel
from accel.costs import bank
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.testing.task import Reference
from accel.training.run_folder import RunFolder
from tests.support import ROOT, ROWS, assert_as_one_process, logged, write_rows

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
    assert (record.global_batch_size, record.keeps_first_defaults) == (4, False)


def test_shards_of_version_1_consolidate():
    joined = accel.DdpWrappedModel.consolidate_sharded_state(list(V1.glob("shard-*.pt")))
    torch.testing.assert_close(joined, Reference().model.state_dict())


def test_deployment_of_version_1_loads():
    assert [len(chunk.parameters) > 0 for chunk in Deployment.read(V1 / "deployment.json").chunks] == [True, True]


def test_bank_of_version_1_loads():
    assert bank.read_entry(bank.SplitsEntry, V1 / "splits.json").split_indices[-1] == 25
    assert bank.read_entry(bank.LinkEntry, V1 / "link.json").link.bandwidth > 0
