"""Accuracy, precision, recall and F1, from counts that can be summed over batches and ranks."""

from statistics import fmean
from typing import Any

import torch

from accel.data.collation import IGNORED_LABEL


def class_counts(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    """For each class, how often it was predicted, was the label, and was both."""
    classes = torch.arange(logits.shape[-1], device=logits.device)
    labels = labels.reshape(-1, 1)  # (targets, 1)
    predictions = logits.argmax(-1).reshape(-1, 1)
    actual = labels == classes  # (targets, classes)
    predicted = (predictions == classes) & (labels != IGNORED_LABEL)
    return {"predicted": predicted.sum(0), "actual": actual.sum(0), "correct": (predicted & actual).sum(0)}


def class_metrics(counts: dict[str, Any]) -> dict[str, float]:
    """Precision, recall and F1 are means over the classes that occur or were predicted."""
    precisions = []
    recalls = []
    f1_scores = []
    for correct, predicted, actual in zip(counts["correct"], counts["predicted"], counts["actual"], strict=True):
        if predicted or actual:
            precisions.append(correct / max(predicted, 1))
            recalls.append(correct / max(actual, 1))
            f1_scores.append(2 * correct / (predicted + actual))
    return {
        "accuracy": sum(counts["correct"]) / max(sum(counts["actual"]), 1),
        "precision": fmean(precisions or [0]),
        "recall": fmean(recalls or [0]),
        "f1": fmean(f1_scores or [0]),
    }
