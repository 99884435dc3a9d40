"""The task `embedding`, against transformers and sentence-transformers used directly."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import accel
from accel.commands import main
from accel.common.errors import ConfigurationError
from accel.models.huggingface.tasks.embedding import Embedding
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from tests.experiment.tiny_runs import TEXTS, huggingface_config, read_records, write_records
from tests.support import ROOT, logged, placement, weights

PAIRS = [
    {"source": source, "target": " ".join(source.split()[:0:-1]) + " a" * (n % 5)} for n, source in enumerate(TEXTS)
]


def embedding_config(folder, model_type="bert", reader=None, **model):
    reader = {"type": "text_pairs", **(reader or {})}
    stored_as = {"bert": "masked_lm", "t5": "seq2seq"}.get(model_type, "causal_lm")
    config = huggingface_config(folder, model_type, stored_as, reader, PAIRS, **model)
    config["model"]["task"] = "embedding"
    config["data_loader"] = {"global_batch_size": 12, "batch_size": 5}
    config["trainer"] |= {"max_steps": 1}
    return config


def vectors(model, tokenizer, texts):
    """Each text alone, and so without padding."""
    rows = [torch.tensor([tokenizer(text)["input_ids"]]) for text in texts]
    return F.normalize(torch.cat([model(input_ids=row).last_hidden_state.mean(1) for row in rows]))


def assert_first_step_is_plain_contrast(folder, metrics, temperature=0.05):
    model = hf.AutoModel.from_pretrained(folder / "base")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "base")
    sources, targets = (vectors(model, tokenizer, [pair[side] for pair in PAIRS]) for side in ("source", "target"))
    scores = sources @ targets.T / temperature
    loss = F.cross_entropy(scores, torch.arange(len(PAIRS)))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.02).step()

    assert logged(folder / "run", "loss") == pytest.approx([loss.item()], rel=1e-5)
    found = weights(folder / "run")
    for name, weight in model.named_parameters():
        if not name.startswith("pooler."):
            torch.testing.assert_close(found[f"pretrained.{name}"], weight.detach(), atol=1e-5, rtol=1e-5)
    ranks = [row.argsort(descending=True).tolist().index(number) + 1 for number, row in enumerate(scores)]
    assert metrics["training_accuracy"] == pytest.approx(ranks.count(1) / len(ranks))
    assert metrics["training_mrr"] == pytest.approx(sum(1 / rank for rank in ranks) / len(ranks))


@pytest.mark.parametrize(("packing", "temperature"), [(False, None), (True, 0.2)])
def test_each_source_is_held_against_all_targets_of_its_step(tmp_path, packing, temperature):
    metrics = accel.train(embedding_config(tmp_path, packing=packing, temperature=temperature), tmp_path / "run")
    assert_first_step_is_plain_contrast(tmp_path, metrics, temperature or 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "backend"), [("bert", "fairscale_fsdp"), ("llama", {"type": "mesh", "tensor_parallel": 2})]
)
def test_on_two_ranks(tmp_path, model_type, backend):
    config = embedding_config(tmp_path, model_type)
    config["distributed"] = {"num_processes": 2, "ddp_accelerator": backend, **placement(2)}
    assert_first_step_is_plain_contrast(tmp_path, accel.train(config, tmp_path / "run"))


class Features(accel.TrainerCallback):
    seen = None

    def on_batch(self, trainer, batch_outputs, **kwargs):
        Features.seen = batch_outputs[0]["features"]


accel.TrainerCallback.register("embedding_features")(Features)


def test_the_sides_have_their_own_masks_which_no_layout_changes(tmp_path):
    config = embedding_config(tmp_path, dropout=0.3)
    config["train_data_path"] = write_records(tmp_path / "same.jsonl", [{"source": t, "target": t} for t in TEXTS])
    config["trainer"]["callbacks"] = ["embedding_features"]
    accel.train(config, tmp_path / "small")
    assert (Features.seen["source"] - Features.seen["target"]).norm(dim=1).min() > 0.01
    accel.train(config | {"data_loader": {"global_batch_size": 12, "balance": False}}, tmp_path / "large")
    torch.testing.assert_close(weights(tmp_path / "small"), weights(tmp_path / "large"), atol=1e-5, rtol=1e-5)


def predicted(folder, texts):
    data = write_records(folder / "sources.jsonl", [{"source": text} for text in texts])
    assert main(["predict", str(folder / "run"), data, "--output", str(folder / "vectors.jsonl")]) == 0
    return torch.tensor([line["prediction"] for line in read_records(folder / "vectors.jsonl")])


def encoded(folder, texts, *flags):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    export = folder / f"export{len(flags)}"
    assert main(["consolidate", str(folder / "run"), "--output", str(export), *flags]) == 0
    return sentence_transformers.SentenceTransformer(str(export), device="cpu").encode(texts, convert_to_tensor=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "reader", "model"),
    [("bert", {"source_prefix": "user "}, {"lora": {"r": 2}}), ("t5", {}, {}), ("llama", {}, {})],
)
def test_sentence_transformers_gives_the_predicted_vectors(tmp_path, model_type, reader, model):
    config = embedding_config(tmp_path, model_type, reader, **model)
    config["trainer"] |= {"max_steps": 2}
    accel.train(config, tmp_path / "run")
    assert logged(tmp_path / "run", "loss")[0] != logged(tmp_path / "run", "loss")[1]
    texts = [*TEXTS[:4], "good " * 50]  # the last is cut off
    torch.testing.assert_close(encoded(tmp_path, texts), predicted(tmp_path, texts), atol=1e-5, rtol=0)
    if model:
        torch.testing.assert_close(encoded(tmp_path, texts, "--adapter"), predicted(tmp_path, texts), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("turn", "accuracy", "mrr"), [(0, 0, 0.5), (3e-7, 0, 0.5), (1e-3, 0.5, 0.75)])
def test_targets_that_differ_by_rounding_tie(turn, accuracy, mrr):
    """Copies of a target get such vectors in microbatches of other shapes."""
    angles = torch.tensor([1, 1 + turn])
    features = {"source": torch.tensor([[1.0, 0], [1, 0]]), "target": torch.stack([angles.cos(), angles.sin()], 1)}
    task = Embedding()
    counts = {name: float(count) for name, count in task.step_loss(features)["counts"].items()}
    assert task.summarize(counts) == {"accuracy": accuracy, "mrr": mrr}


def test_a_reader_for_validation_embeds_too(tmp_path):
    config = embedding_config(tmp_path)
    config |= {"validation_data_path": config["train_data_path"], "validation_dataset_reader": config["dataset_reader"]}
    config["trainer"] |= {"optimizer": {"type": "sgd", "lr": 0}, "validation_metric": "+mrr"}
    metrics = accel.train(config, tmp_path / "run")
    assert metrics["validation_loss"] == pytest.approx(metrics["training_loss"], rel=1e-5)


@pytest.mark.slow
def test_the_dry_run_needs_no_weights(tmp_path):
    assert "not allocated" in describe_plan(Config.load(embedding_config(tmp_path)), 2, 1)


def test_a_temperature_is_refused_by_a_task_without_one():
    with pytest.raises(ConfigurationError, match=r"`temperature` is for the task .*'embedding'.*, not 'causal_lm'"):
        accel.Model.by_name("huggingface")("unread", "causal_lm", temperature=0.1)


@pytest.mark.pretrained
def test_the_recipe_learns_and_its_export_is_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    metrics = accel.train("configs/huggingface/embedding.jsonnet", tmp_path / "run", {"distributed": placement(2)})
    losses = logged(tmp_path / "run", "loss")
    assert losses[-1] < losses[0], json.dumps(metrics)
    texts = ["Why does it blink?", "How much fits in the jug when it is filled to the top?"]
    torch.testing.assert_close(encoded(tmp_path, texts), predicted(tmp_path, texts), atol=1e-5, rtol=0)
