"""The page of recipes is run on real pretrained models, and each must have learnt what the page says."""

import json

import pytest
import transformers

from tests.support import ROOT, logged
from tests.test_manual import RECIPES, run_page


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_readme_shows_the_recipe_as_it_is():
    body = (ROOT / "configs" / "recipes" / "chat_lora.jsonnet").read_text().partition("\n")[2]
    assert body in (ROOT / "README.md").read_text()


@pytest.mark.pretrained
@pytest.mark.timeout(1800)
def test_recipes(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run_page(RECIPES, tmp_path, monkeypatch, cli)
    runs = tmp_path / "runs"

    chats = [record["messages"] for record in lines(ROOT / "configs" / "data" / "chats.jsonl")]
    answers = [line["prediction"] for line in lines(tmp_path / "answers.jsonl")]
    assert json.loads((runs / "lora" / "metrics.json").read_text())["accelerator"] == "pipeline"
    assert sum(answer == chat[-1]["content"] for answer, chat in zip(answers, chats, strict=True)) >= 12, answers

    exported = transformers.pipeline("text-generation", tmp_path / "quillomat")
    reply = exported(chats[0][:-1], do_sample=False, max_new_tokens=30)[0]["generated_text"][-1]
    assert reply["content"] == answers[0]

    assert logged(runs / "chat", "loss")[-1] < logged(runs / "chat", "loss")[0]
    assert json.loads((runs / "dpo" / "metrics.json").read_text())["training_reward_margin"] > 0
    assert [line["step"] for line in lines(runs / "pretraining" / "validations.jsonl")] == [2, 4]
