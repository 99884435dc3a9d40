"""Cutting a batch of the built-in readers down to a size at which a comparison at start-up costs nothing."""

from typing import Any

import torch

from accel.data.collation import IGNORED_LABEL

_ROWS = 2
_LENGTH = 48


def shortened(batch: dict[str, Any]) -> dict[str, Any]:
    """A few tokens of a few rows, with targets among them if the batch has any."""
    if not batch or not all(isinstance(value, torch.Tensor) and value.dim() for value in batch.values()):
        return batch
    labels = batch.get("labels")
    rows: torch.Tensor | slice = slice(_ROWS)
    if labels is not None and labels.dim() == 2:
        rows = (labels == IGNORED_LABEL).all(1).long().argsort(stable=True)[:_ROWS]
    short = {name: value[rows] for name, value in batch.items()}

    # The two sides of a pair are texts of their own.
    for side in ("", "chosen_", "rejected_"):
        if (tokens := short.get(f"{side}tokens")) is not None and tokens.dim() == 2:
            fields = [f"{side}{name}" for name in ("tokens", "labels", "mask", "token_types")]
            alike = {name: short[name] for name in fields if name in short and short[name].shape == tokens.shape}
            places = _window(tokens, alike.get(f"{side}labels"))
            short |= {name: value.gather(1, places) for name, value in alike.items()}
    return short


def _window(tokens: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
    """For each row, the places around its first target: (rows, _LENGTH at most)."""
    rows, length = tokens.shape
    width = min(length, _LENGTH)
    starts = tokens.new_zeros(rows, dtype=torch.long)
    if labels is not None:
        first_targets = (labels != IGNORED_LABEL).long().argmax(1)
        starts = (first_targets - width // 2).clamp(0, length - width)
    return starts[:, None] + torch.arange(width, device=tokens.device)
