"""Metrics of tokens, classes, entities and real numbers, from counts that can be summed over batches and ranks."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.data.collation import IGNORED_LABEL

_LARGEST_EXPONENT = 700
"""Not far above it, `math.exp` overflows."""


def perplexity(counts: dict[str, Any]) -> float:
    mean_nll = counts["surprisal"] / max(counts["targets"], 1)
    return math.exp(min(mean_nll, _LARGEST_EXPONENT))


# Classification: accuracy, precision, recall and F1.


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


# Entities: precision, recall and F1 over whole spans of tags such as B-PER and I-PER.


class EntityCounter(nn.Module):
    """Reads BIO, IOB1, BIOES and BILOU tags as CoNLL's scorer does: an inside tag with nothing to continue starts one.

    It uses tensor operations alone, so that the host never waits for a device.
    """

    kinds: torch.Tensor
    opens: torch.Tensor
    closes: torch.Tensor

    def __init__(self, tags: Sequence[str]) -> None:
        super().__init__()
        tags = [*tags, "O"]  # the last stands for places that have no word
        kinds = ["", *sorted({tag[2:] for tag in tags} - {""})]
        self.register_buffer("kinds", torch.tensor([kinds.index(tag[2:]) for tag in tags]), persistent=False)
        self.register_buffer("opens", torch.tensor([tag[0] in "BSU" for tag in tags]), persistent=False)
        self.register_buffer("closes", torch.tensor([tag[0] in "ELSU" for tag in tags]), persistent=False)

    @staticmethod
    def understands(tags: Sequence[str]) -> bool:
        return all(re.fullmatch(r"O|[BIESLU][-_].+", tag) for tag in tags)

    def forward(self, predictions: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        has_word = labels != IGNORED_LABEL
        predicted = self._entities(predictions, has_word)  # (rows, length + 1)
        actual = self._entities(labels, has_word)
        return {
            "predicted_entities": (predicted > 0).sum(),
            "actual_entities": (actual > 0).sum(),
            "correct_entities": ((actual > 0) & (predicted == actual)).sum(),
        }

    def _entities(self, tags: torch.Tensor, has_word: torch.Tensor) -> torch.Tensor:
        """Return, at each entity's last word, a number that encodes its first word and its kind; 0 elsewhere."""
        outside = self.kinds.shape[0] - 1
        # Words move together, from place 1. Place 0 stays outside, so rolling a row joins no entities.
        places = has_word.cumsum(1) * has_word
        tags = tags.masked_fill(~has_word, outside)
        blank = F.pad(torch.full_like(tags, outside), (1, 0), value=outside)  # (rows, length + 1)
        tags = blank.scatter(1, places, tags)

        kinds = self.kinds[tags]
        follows_an_end = self.closes[tags].roll(1, 1)
        changes_kind = kinds != kinds.roll(1, 1)
        is_first = self.opens[tags] | follows_an_end | changes_kind
        is_last = is_first.roll(-1, 1) & (kinds > 0)

        # At each word, the place where its entity began.
        positions = torch.arange(tags.shape[1], device=tags.device)
        first = (positions * is_first).cummax(1).values
        return (first * self.kinds.shape[0] + kinds) * is_last


def entity_metrics(counts: dict[str, Any]) -> dict[str, float]:
    """An entity is correct if its first word, its last word and its kind are."""
    correct = counts["correct_entities"]
    predicted = counts["predicted_entities"]
    actual = counts["actual_entities"]
    return {
        "entity_precision": correct / max(predicted, 1),
        "entity_recall": correct / max(actual, 1),
        "entity_f1": 2 * correct / max(predicted + actual, 1),
    }


# Regression: mean squared error and Pearson's correlation.


def squared_error(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The mean over rows. Both are (rows,)."""
    return F.mse_loss(scores.float(), labels.float().reshape(scores.shape))


def regression_counts(scores: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    # A variance is a small difference of large sums, which float32 would lose for labels such as years.
    scores = scores.detach().double()
    labels = labels.double().reshape(scores.shape)
    return {
        "rows": torch.ones_like(scores).sum(),
        "squared_errors": (scores - labels).square().sum(),
        "scores": scores.sum(),
        "labels": labels.sum(),
        "squared_scores": scores.square().sum(),
        "squared_labels": labels.square().sum(),
        "products": (scores * labels).sum(),
    }


def regression_metrics(counts: dict[str, Any]) -> dict[str, float]:
    """The correlation is 0 if the scores or the labels are all the same."""
    rows = max(counts["rows"], 1)
    covariation = counts["products"] - counts["scores"] * counts["labels"] / rows
    spread = math.sqrt(_variation(counts, "scores", rows) * _variation(counts, "labels", rows))
    correlation = covariation / spread if spread else 0.0
    return {
        "mean_squared_error": counts["squared_errors"] / rows,
        "pearson": max(-1.0, min(1.0, correlation)),  # rounding can take it past either end
    }


def _variation(counts: dict[str, Any], name: str, rows: float) -> float:
    """The sum of squared distances from the mean; 0 if it is no more than rounding."""
    squares = counts[f"squared_{name}"]
    variation = squares - counts[name] ** 2 / rows
    return variation if variation > 1e-13 * squares else 0.0
