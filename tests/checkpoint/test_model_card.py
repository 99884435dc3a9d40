"""The README of an export, as the hub's own library and a Markdown parser read it."""

import json
import shutil
from pathlib import Path
from typing import get_args

import pytest
import transformers as hf
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import accel
from accel.common.config.blueprint import options_of
from accel.models.huggingface.model import HuggingfaceModel
from accel.run.model_card import _TASKS
from tests.defaults.support import CHATS, LEARNING, PAIRS, Regressor, chat_loss, on, regression, save_base, tuning
from tests.support import write_rows

COMMIT = "c0ffee" * 6


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def export(cli):
    def run(*words, output="out"):
        assert cli("consolidate", *words, "--output", output)[0] == 0
        return ModelCard.load(Path(output, "README.md"))

    return run


def scores(card, split="validation"):
    results = card.data.eval_results or []
    return {result.metric_type: result.metric_value for result in results if result.dataset_split == split}


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize("layout", [{}, on("torch_fsdp")], ids=["torch", "torch_fsdp"])
def test_the_scores_are_those_of_the_exported_weights(tmp_path, export, layout):
    save_base()
    checkpointer = {"save_every_num_batches": 1, "keep_most_recent_by_count": None}
    options = {"validation_metric": "+loss", "checkpointer": checkpointer, "optimizer": {"type": "sgd", "lr": 0.1}}
    config = tuning("causal_lm", CHATS, max_steps=5, **options) | layout | {"data_loader": {"global_batch_size": 2}}
    config |= dict.fromkeys(["validation_data_path", "test_data_path"], "causal_lm.jsonl") | {"evaluate_on_test": True}
    assert accel.train(config, "run")["best_step"] == 2

    for words in ["run"], ["run", "--last"], ["run/checkpoints/step-00000004"]:
        card = export(*words)
        loss = chat_loss(hf.AutoModelForCausalLM.from_pretrained("out")).item()
        assert scores(card)["loss"] == pytest.approx(loss, rel=1e-5)
        assert scores(card, "test").get("loss") == (pytest.approx(loss, rel=1e-5) if words == ["run"] else None)
    card = export("run/checkpoints/step-00000003")
    assert not scores(card) and "were not scored" in card.text
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")
    assert card.data.base_model is None and "`base` (a local folder)" in card.text
    assert "| `trainer.optimizer.lr` | `0.1` |" in card.text and "`causal_lm.jsonl`" in card.text
    assert str(tmp_path) not in card.content


def test_the_card_of_a_forked_adapter_names_its_base_and_its_parent(tmp_path, export):
    save_base()
    config = tuning("causal_lm", CHATS, model={"lora": {"r": 2}}, **LEARNING)
    accel.train(config, tmp_path / "first", {"trainer.max_steps": 1})
    accel.train(config, "run", {"trainer.optimizer.lr": 0.05}, fork_from=tmp_path / "first")
    shutil.rmtree("first")
    # As a run records a model and data from the hub.
    edit("run/huggingface/origin.json", model_name="owner/model", commit=COMMIT)
    edit("run/config.json", model=config["model"] | {"model_name": "owner/model"})
    edit("run/config.json", train_data_path="hf://datasets/owner/chats/train.jsonl")

    card = export("run", "--adapter")
    assert (card.data.library_name, card.data.base_model, card.data.datasets) == (
        "peft",
        "owner/model",
        ["owner/chats"],
    )
    assert card.data["base_model_relation"] == "adapter" and "lora" in card.data.tags and COMMIT in card.text
    assert "forked from the run `first` at step 1" in card.text and "| `0.3` | `0.05` |" in card.text
    assert str(tmp_path) not in card.content
    assert export("run", output="merged").data["base_model_relation"] == "finetune"


def test_an_embedding_model_is_tagged_for_sentence_transformers(export):
    save_base("bert", hf.AutoModel)
    accel.train(tuning("embedding", PAIRS), "run")
    card = export("run")
    assert (card.data.library_name, card.data.pipeline_tag) == ("sentence-transformers", "sentence-similarity")


def test_every_task_has_its_tags():
    assert {"embedding"} < set(get_args(options_of(HuggingfaceModel)["task"].annotation)) <= _TASKS.keys()


@accel.Model.register("confiding")
class Confiding(Regressor):
    def __init__(self, settings: dict):
        super().__init__()

    def forward(self, x, y):
        names = ["a|b`c\n---\n<img src=x>", "score_/home/SECRET/judge"]
        return super().forward(x, y) | {"counts": dict.fromkeys(names, 1)}


def test_a_card_holds_no_secret_or_path_and_text_stays_text(tmp_path, export):
    settings = {"service": "SECRET", "home": "~/SECRET", "/SECRET/key": 1, "pin": 4711, "depth": 3}
    config = regression() | {"model": {"type": "confiding", "settings": settings}}
    name = "[a](b) <b>`c`|*d*: ü😀\n---\n# e"
    config["validation_data_path"] = write_rows(tmp_path / f"{name}.jsonl", [{"x": [1.0, 2.0, 3.0], "y": 1.0}])
    accel.train(config, tmp_path / "SECRET" / name)
    urls = [
        "https://me:SECRET@SECRET.invalid/SECRET/a.jsonl?ticket=SECRET/SECRET#SECRET",
        "https://me:SECRET@SECRET.invalid",
        "hf_" + "SECRET" * 6 + ".jsonl",
    ]
    edit(tmp_path / "SECRET" / name / "config.json", train_data_path=urls)

    card = export(tmp_path / "SECRET" / name)
    assert not [text for text in ("SECRET", "4711", str(tmp_path)) if text in card.content]
    assert "random weights" not in card.text  # which nobody knows of a user's model
    assert "`a.jsonl`" in card.text and "| `model.settings.depth` | `3` |" in card.text
    shown = name.replace("\n", r"\n")
    assert card.data.model_name == shown and card.data.eval_results[0].dataset_name == f"{shown}.jsonl"
    assert len(scores(card)) == 3

    blocks = MarkdownIt("commonmark").enable("table").parse(card.text)
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert {shown, f"{shown}.jsonl"} <= {span.content for span in spans}
    assert sum(block.type == "heading_open" for block in blocks) == 4


def test_an_edited_card_is_kept(export, cli):
    accel.train(regression(), "run")
    export("run")
    accel.train(regression(num_epochs=2), "run", recover=True)
    assert "for 6 steps" in export("run").text
    Path("out/README.md").write_text("Mine.")
    for _ in range(2):
        status, _, log = cli("consolidate", "run", "--output", "out")
        assert status == 0 and "README.accel.md" in log
    assert Path("out/README.md").read_text() == "Mine." and "for 6 steps" in Path("out/README.accel.md").read_text()
    Path("out/README.md").unlink()
    assert "for 6 steps" in export("run").text and not Path("out/README.accel.md").exists()
