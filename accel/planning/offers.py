"""How a backend describes its candidate layouts to the `auto` planner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from accel.costs.layouts import CostEstimate, Layout
from accel.costs.pricing import CostContext, RankCosts
from accel.costs.stage_pricing import StageCosts
from accel.parallel.options import TrainingOptions


@dataclass(frozen=True, kw_only=True)
class Prospect:
    """The planner's input: a job with no backend yet. Its ranks may not exist, so no collective may be run for it."""

    model: nn.Module
    """Unsharded and with its adapters, but usually on the meta device. It must not be run or changed."""
    world_size: int
    ranks_per_host: int
    is_on_host: bool
    """Whether the ranks compute on CPUs."""
    options: TrainingOptions

    @property
    def divisors(self) -> list[int]:
        """The divisors of `world_size`, ascending from 1."""
        return [count for count in range(1, self.world_size + 1) if self.world_size % count == 0]

    def shard_counts(self, ranks: int) -> list[int]:
        """Return the shard group sizes worth trying: all `ranks`, or divisors that fill whole hosts or fit in one."""
        per_host = self.ranks_per_host
        counts = [count for count in range(2, ranks + 1) if ranks % count == 0]
        return [count for count in reversed(counts) if count == ranks or count % per_host == 0 or per_host % count == 0]


@dataclass(frozen=True)
class Offer:
    """A candidate for the planner: a layout, and the keys of the backend's config section that give it.

    `auto` estimates its time and memory for each microbatch size, with and without activation checkpointing.
    """

    layout: Layout
    options: Mapping[str, Any] = field(default_factory=dict)

    def price(self, situation: CostContext) -> CostEstimate | None:
        """Estimate time and memory; `None` if it can't run so. Override it if `Layout` describes the backend poorly."""
        if self.layout.is_pipeline:
            return StageCosts(self.layout, situation).estimate()
        return RankCosts(self.layout, situation).estimate()

    def options_at(self, price: CostEstimate, recompute: bool, memory_limit: float) -> dict[str, Any]:
        """Return the config section's keys, as JSON, once the offer is chosen. `memory_limit` is in bytes."""
        return dict(self.options)


@dataclass(frozen=True)
class Unfit:
    """A rejection: why the backend, or some of its layouts, can't take the job, as a clause for the log."""

    reason: str


Offered = Offer | Unfit
