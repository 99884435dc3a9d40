"""Published models, from a file to an export, against transformers used directly."""

import json
import re
import shutil

import pytest
import torch
import transformers as hf
from safetensors import safe_open

import accel
from tests.support import DEVICE, logged, need_devices, write_rows

pytestmark = [pytest.mark.pretrained, pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def first_step(folder, name, task, reader, rows, backend="torch", processes=1, **model):
    """One step over all the rows, which changes nothing. Gives its loss and the norm of its gradient."""
    need_devices(processes)
    config = {
        "dataset_reader": reader | {"tokenizer": {"type": "huggingface", "model_name": name}},
        "train_data_path": write_rows(folder / "train.jsonl", rows),
        "model": {"type": "huggingface", "model_name": name, "task": task, "dropout": 0, **model},
        "data_loader": {"global_batch_size": len(rows)},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0}, "num_epochs": 1, "checkpointer": None},
        "distributed": {"num_processes": processes, "ddp_accelerator": backend, "device": DEVICE},
    }
    accel.train(config, folder / "run")
    return [logged(folder / "run", key)[0] for key in ("loss", "grad_norm")]


def loss_and_norm(model, **batch):
    loss = model(**batch).loss
    loss.backward()
    squares = sum(weight.grad.double().square().sum() for weight in model.parameters() if weight.grad is not None)
    return pytest.approx([loss.item(), squares.sqrt().item()], rel=1e-4)


def assert_export_is_the_model(folder, cli, model):
    assert cli("consolidate", folder / "run" / "best.safetensors", "--output", folder / "export")[0] == 0
    exported = type(model).from_pretrained(folder / "export")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
    model.save_pretrained(folder / "direct")
    ours, theirs = (set(safe_open(folder / name / "model.safetensors", "pt").keys()) for name in ("export", "direct"))
    assert ours == theirs


def test_smollm_in_bfloat16_sharded(tmp_path, cli):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The tide turns twice a day.", "Boats wait."]
    reader = {"type": "text", "mode": "paragraphs"}
    found = first_step(tmp_path, name, "causal_lm", reader, [{"text": text} for text in texts], "torch_fsdp", 2)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    batch = tokenizer([tokenizer.eos_token + text + tokenizer.eos_token for text in texts], padding=True)
    batch = batch.convert_to_tensors("pt")
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert found == loss_and_norm(model, **batch, labels=labels)
    assert_export_is_the_model(tmp_path, cli, model)


def test_t5_translates_at_a_revision_whose_commit_is_recorded(tmp_path, cli):
    name = "google-t5/t5-small"
    pairs = {"The door is open.": "Die Tür ist offen.", "Good morning.": "Guten Morgen."}
    prefix = "translate English to German: "
    rows = [{"source": source, "target": target} for source, target in pairs.items()]
    reader = {"type": "text_pairs", "source_prefix": prefix}
    found = first_step(tmp_path, name, "seq2seq", reader, rows, revision="main")
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    sources = [prefix + source for source in pairs]
    batch = tokenizer(sources, text_target=list(pairs.values()), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    assert found == loss_and_norm(model, **batch)
    assert_export_is_the_model(tmp_path, cli, model)
    origin = json.loads((tmp_path / "run" / "huggingface" / "origin.json").read_text())
    assert re.fullmatch("[0-9a-f]{40}", origin["commit"])


def test_sentiment_head_goes_on_with_its_own_classes(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = [{"text": "Not bad, in parts.", "label": "positive"}, {"text": "It is a film.", "label": "negative"}]
    found = first_step(tmp_path, name, "sequence_classification", {"type": "labelled_text"}, rows)
    batch = hf.AutoTokenizer.from_pretrained(name)([row["text"] for row in rows], padding=True, return_tensors="pt")
    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    labels = torch.tensor([model.config.label2id[row["label"].upper()] for row in rows])
    assert found == loss_and_norm(model, **batch, labels=labels)


def test_roberta_tags_words_as_they_stand_in_a_text(tmp_path, cli):
    name = "FacebookAI/roberta-base"
    words = ["Ships", "leave", "Lisbon", "daily"]
    rows = [{"words": words, "tags": ["O", "O", "B-LOC", "O"]}]
    found = first_step(tmp_path, name, "token_classification", {"type": "tagged_words"}, rows)
    assert cli("consolidate", tmp_path / "run" / "best.safetensors", "--output", tmp_path / "export")[0] == 0
    batch = hf.AutoTokenizer.from_pretrained(tmp_path / "export")(words, is_split_into_words=True, return_tensors="pt")
    assert batch["input_ids"][0].tolist() == hf.AutoTokenizer.from_pretrained(name)(" " + " ".join(words))["input_ids"]
    # The head is new, so the model to compare with is the export.
    model = hf.AutoModelForTokenClassification.from_pretrained(tmp_path / "export")
    labels = torch.full_like(batch["input_ids"], -100)
    for word, tag in enumerate(rows[0]["tags"]):
        labels[0, batch.word_to_tokens(word).start] = model.config.label2id[tag]
    assert found == loss_and_norm(model, **batch, labels=labels)
