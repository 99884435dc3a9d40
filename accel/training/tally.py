"""Sums of loss and counts, from which exact metrics follow."""

from dataclasses import dataclass, field
from typing import Any

import torch

from accel.common.ranks import Ranks
from accel.models.model import Model
from accel.parallel.microbatches import add_counts


@dataclass
class Tally:
    """`loss` and `weight` are totals over all ranks; `counts` are this rank's until they are asked for."""

    loss: float = 0.0
    weight: float = 0.0
    counts: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.weight if self.weight else None

    def add(self, loss: float | None, weight: float, counts: dict[str, torch.Tensor]) -> None:
        self.loss += (loss or 0.0) * weight
        self.weight += weight
        add_counts(self.counts, counts)

    def metrics(self, model: Model) -> dict[str, Any]:
        """Collective."""
        counts = self.state_dict()["counts"]
        summary = model.summarize(counts) if counts else {}
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in summary.items()}
        return {"loss": self.mean_loss, **plain}

    def state_dict(self) -> dict[str, Any]:
        """Collective."""
        totals: dict[str, torch.Tensor] = {}
        for counts in Ranks().gather({name: count.tolist() for name, count in self.counts.items()}):
            add_counts(totals, counts)
        return {
            "loss": self.loss,
            "weight": self.weight,
            "counts": {name: total.tolist() for name, total in totals.items()},
        }

    @staticmethod
    def restored(state: dict[str, Any]) -> "Tally":
        tally = Tally(state["loss"], state["weight"])
        add_counts(tally.counts, state["counts"] if Ranks().rank == 0 else {})
        return tally
