"""Settling which parts of packing a run has, the same on every rank."""

from typing import Any

import torch

from accel.common.ranks import Ranks
from accel.models.model import Model

_PARTS = ("joins_rows", "shares_prefixes", "chunks_head")


def agree_on_packing(model: Model, example: dict[str, Any], device: torch.device, portable_dropout: bool) -> None:
    """Collective. Each rank works out the whole deal of a step from the parts, so all must have the same."""
    model.settle_packing(example, device, portable_dropout)
    verdicts = Ranks().table([getattr(model.packed_parts, part) for part in _PARTS])  # (ranks, parts)
    for part, of_ranks in zip(_PARTS, verdicts.t(), strict=True):
        if of_ranks.any() and not of_ranks.all():
            model.limit_packing(part, f"it was found not to be exact on rank {int(of_ranks.argmin())}")
