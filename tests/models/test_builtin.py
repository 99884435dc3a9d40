import json

import pytest
import torch

import accel
from accel.models.metrics import class_counts, class_metrics
from tests.support import DEVICE, ROOT, logged

CONFIGS = ROOT / "configs"


def test_language_model_learns_and_padding_changes_nothing(tmp_path):
    overrides = {
        "model.hidden_size": 32,
        "dataset_reader.mode": "paragraphs",
        "dataset_reader.sequence_length": 40,
        "trainer.max_steps": 12,
        "trainer.optimizer": {"type": "sgd", "lr": 0.5},
    }
    overrides |= {
        "validation_data_path": None,
        "trainer.learning_rate_scheduler": None,
        "distributed": {"device": DEVICE},
    }
    for name, balance in ("dealt", True), ("plain", False):
        accel.train(CONFIGS / "demo.jsonnet", tmp_path / name, overrides | {"data_loader.balance": balance})
    losses = logged(tmp_path / "dealt", "loss")
    assert losses == pytest.approx(logged(tmp_path / "plain", "loss"), abs=1e-4) and losses[-1] < 0.8 * losses[0]


def test_classifier_learns_a_csv_and_keeps_its_labels_for_evaluation(tmp_path, cli):
    rows = [f"{'xyz'[n % 3] * (3 + n % 5)},{['red', 'green', 'blue'][n % 3]}" for n in range(30)]
    (tmp_path / "train.csv").write_text("\n".join(["text,label", *rows]))
    (tmp_path / "test.jsonl").write_text('{"text": "xxxx", "label": "red"}')
    config = {
        "dataset_reader": "labelled_text",
        "train_data_path": tmp_path / "train.csv",
        "model": {"type": "text_classifier", "hidden_size": 16, "num_layers": 1},
        "data_loader": {"batch_size": 10, "shuffle": True},
        "trainer": {"optimizer": {"lr": 0.02}, "num_epochs": 6},
        "distributed": {"device": DEVICE},
    }
    assert accel.train(config, tmp_path / "run")["training_f1"] == 1
    assert (
        json.loads(cli("evaluate", tmp_path / "run", tmp_path / "test.jsonl", "--device", DEVICE)[1])["accuracy"] == 1
    )


def test_class_metrics_are_macro_means():
    logits, labels = torch.eye(4)[[0, 0, 1, 1, 2]], torch.tensor([0, 1, 1, 1, -100])
    metrics = class_metrics({name: count.tolist() for name, count in class_counts(logits, labels).items()})
    assert metrics == pytest.approx({"accuracy": 3 / 4, "precision": 3 / 4, "recall": 5 / 6, "f1": (2 / 3 + 4 / 5) / 2})
