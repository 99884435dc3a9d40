"""Accuracy, precision, recall and F1, from counts that can be summed over batches and ranks."""

from statistics import fmean
from typing import Any

import torch

from accel.data.collation import IGNORED_LABEL


def class_counts(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    """For each class, how often it was predicted, was the label, and was both."""
    classes = torch.arange(logits.shape[-1], device=logits.device)
    actual = labels.reshape(-1, 1) == classes  # (targets, classes)
    predicted = (logits.argmax(-1).reshape(-1, 1) == classes) & (labels.reshape(-1, 1) != IGNORED_LABEL)
    return {"predicted": predicted.sum(0), "actual": actual.sum(0), "correct": (predicted & actual).sum(0)}


def class_metrics(counts: dict[str, Any]) -> dict[str, float]:
    """Precision, recall and F1 are means over the classes that occur or were predicted."""
    rows = zip(counts["correct"], counts["predicted"], counts["actual"], strict=True)
    seen = [(correct, predicted, actual) for correct, predicted, actual in rows if predicted + actual] or [(0, 1, 1)]
    return {
        "accuracy": sum(counts["correct"]) / max(sum(counts["actual"]), 1),
        "precision": fmean(correct / max(predicted, 1) for correct, predicted, _ in seen),
        "recall": fmean(correct / max(actual, 1) for correct, _, actual in seen),
        "f1": fmean(2 * correct / (predicted + actual) for correct, predicted, actual in seen),
    }
