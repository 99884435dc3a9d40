"""The losses and metrics of a Hugging Face model, and the batches that it refuses."""

import statistics

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import accel
from accel.data.collation import collate
from accel.models.huggingface.model import HuggingfaceModel
from tests.models.tiny_folders import BY_NAME, saved, word_pieces
from tests.support import logged, write_rows


def test_padding_is_left_out_of_the_balance_of_experts_and_that_out_of_the_perplexity(tmp_path):
    architecture = BY_NAME["mixtral-causal_lm"]
    architecture.save(tmp_path)
    batch = collate(architecture.rows())
    labels = batch["labels"]
    expected = architecture.load(tmp_path)(batch["tokens"], (labels != -100).long(), labels=labels, shift_labels=labels)
    model = HuggingfaceModel(str(tmp_path), "causal_lm")
    output = model(**batch)
    torch.testing.assert_close(output["loss"], expected.loss)
    perplexity = (expected.loss - 0.5 * expected.aux_loss).exp().item()
    assert model.summarize({name: count.item() for name, count in output["counts"].items()}) == {
        "perplexity": pytest.approx(perplexity, rel=1e-5)
    }


def test_unshifted_labels_are_refused_but_not_a_text_of_one_repeated_token(tmp_path):
    model = HuggingfaceModel(saved(tmp_path, "gpt2", "causal_lm"), "causal_lm")
    with pytest.raises(accel.ConfigurationError, match="would teach the model to copy"):
        model.loss_weight(collate([{"tokens": [5, 6, 7], "labels": [-100, 6, 7]}]))
    assert model.loss_weight(collate([{"tokens": [token] * token, "labels": [token] * token} for token in (3, 5)])) == 8


def test_target_without_positions_is_refused(tmp_path):
    model = HuggingfaceModel(saved(tmp_path, "bart", "seq2seq"), "seq2seq")
    with pytest.raises(accel.ConfigurationError, match="target_length to 64"):
        model.loss_weight(collate([{"tokens": [5], "labels": [6] * 65}]))


@pytest.mark.parametrize("kind", ["huggingface", "text_classifier"])
def test_regression_reports_squared_error_and_correlation(tmp_path, kind):
    name = saved(tmp_path, "bert", "regression", word_pieces())
    texts = ["good", "the film was bad", "new york", "far far paris", "of the films"]
    scores = [2001.5, 1999, 2003.25, 2000, 2002]
    reader = {"type": "labelled_text", "sequence_length": 16, "tokenizer": {"type": "huggingface", "model_name": name}}
    options = {"model_name": name, "dropout": 0} if kind == "huggingface" else {"hidden_size": 8, "num_layers": 1}
    section = {"type": kind, "task": "regression", **options}
    rows = [{"text": text, "label": score} for text, score in zip(texts, scores, strict=True)]
    config = {
        "dataset_reader": reader,
        "train_data_path": write_rows(tmp_path / "rows.jsonl", rows),
        "model": section,
        "data_loader": {"global_batch_size": 5, "batch_size": 2},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0}, "num_epochs": 1},
    }
    metrics = accel.train(config, tmp_path / "run")

    if kind == "huggingface":
        model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    else:
        fitted = accel.DatasetReader.from_config(reader | {"real_labels": True})
        model = accel.Model.from_config(section, dataset_reader=fitted)
        model.load_state_dict(load_file(tmp_path / "run" / "best.safetensors"))
    encoded = [word_pieces()(text, return_tensors="pt") for text in texts]
    predicted = [model(row["input_ids"], row["attention_mask"])["logits"].item() for row in encoded]
    error = statistics.fmean((guess - score) ** 2 for guess, score in zip(predicted, scores, strict=True))
    assert [*logged(tmp_path / "run", "loss"), metrics["training_mean_squared_error"]] == pytest.approx([error] * 2)
    assert metrics["training_pearson"] == pytest.approx(statistics.correlation(predicted, scores), abs=1e-4)
