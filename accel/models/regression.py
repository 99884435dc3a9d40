"""Mean squared error and Pearson's correlation, from sums that can be added over batches and ranks."""

import math
from typing import Any

import torch
import torch.nn.functional as F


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
