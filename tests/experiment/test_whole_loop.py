"""The manual's page on experiments is run on a real model, and what it says of the results must hold."""

import json

import pytest

from tests.support import logged
from tests.test_manual import EXPERIMENTS, run_page


@pytest.mark.pretrained
@pytest.mark.timeout(900)
def test_score_sweep_fork_and_export(tmp_path, monkeypatch, cli):
    from huggingface_hub import ModelCard

    run_page(EXPERIMENTS, tmp_path, monkeypatch, cli)
    base, table, record, forked = (
        json.loads((tmp_path / name).read_text())
        for name in ("base.json", "runs/rates/sweep.json", "runs/longer/run.json", "runs/longer/metrics.json")
    )
    better, worse = (setting["metrics"]["best_validation_support_mrr"]["mean"] for setting in table["settings"])
    assert forked["best_validation_support_mrr"] > better > worse > base["mrr"]

    best = tmp_path / table["best"]["folder"]
    assert record["fork"]["run"].endswith(best.name) and forked["steps"] == 6
    assert logged(tmp_path / "runs" / "longer", "loss")[:3] == logged(best, "loss")

    card = ModelCard.load(tmp_path / "support-search" / "README.md")
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores["support_mrr"] == pytest.approx(forked["best_validation_support_mrr"])
    assert card.data.base_model == "sentence-transformers/all-MiniLM-L6-v2" and str(tmp_path) not in card.content
