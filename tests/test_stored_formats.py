"""Samples of each released format version. They are never regenerated: a later release must still open them."""

import json
import shutil

import torch

import accel
from accel.costs import bank
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.testing.task import Reference
from tests.support import ROOT, ROWS, assert_as_one_process, write_rows

V1 = ROOT / "tests" / "fixtures" / "v1"


def test_run_of_version_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    write_rows(tmp_path / "train.jsonl", ROWS)
    config = json.loads((run / "config.json").read_text())
    accel.train(config, run, {"trainer.max_steps": None, "distributed": {"device": "cpu"}}, recover=True)
    assert_as_one_process(run)


def test_shards_of_version_1_consolidate():
    joined = accel.DdpWrappedModel.consolidate_sharded_state(list(V1.glob("shard-*.pt")))
    torch.testing.assert_close(joined, Reference().model.state_dict())


def test_deployment_of_version_1_loads():
    assert [len(chunk.parameters) > 0 for chunk in Deployment.read(V1 / "deployment.json").chunks] == [True, True]


def test_bank_of_version_1_loads():
    assert bank.read_entry(bank.SplitsEntry, V1 / "splits.json").split_indices[-1] == 25
    assert bank.read_entry(bank.LinkEntry, V1 / "link.json").link.bandwidth > 0
