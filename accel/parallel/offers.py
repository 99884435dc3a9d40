"""How a backend tells `auto` what it can do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from accel.costs.layouts import Layout, Price
from accel.costs.pricing import Situation, price_without_stages
from accel.costs.stage_pricing import price_with_stages
from accel.parallel.options import TrainingOptions


@dataclass(frozen=True, kw_only=True)
class Prospect:
    """A job that has no backend yet. Its ranks may not exist, so nothing collective may be done for it."""

    model: nn.Module
    """Whole and adapted, but as a rule on the meta device. It must not be run or changed."""
    world_size: int
    ranks_per_host: int
    is_on_host: bool
    """Whether the ranks compute on CPUs."""
    options: TrainingOptions

    @property
    def divisors(self) -> list[int]:
        """Of the number of ranks, rising from 1."""
        return [count for count in range(1, self.world_size + 1) if self.world_size % count == 0]

    def shard_counts(self, ranks: int) -> list[int]:
        """Among how many of these ranks it may pay to shard: all, or fewer that fill whole hosts or lie within one."""
        per_host = self.ranks_per_host
        counts = [count for count in range(2, ranks + 1) if ranks % count == 0]
        return [count for count in reversed(counts) if count == ranks or count % per_host == 0 or per_host % count == 0]


@dataclass(frozen=True)
class Offer:
    """A layout, and the keys of the backend's config section that give it.

    `auto` prices it for each size of microbatch, with and without recomputation.
    """

    layout: Layout
    options: Mapping[str, Any] = field(default_factory=dict)

    def price(self, situation: Situation) -> Price | None:
        """`None` if it can't run so. A backend that a `Layout` doesn't describe well may correct the price here."""
        if self.layout.stages > 1:
            return price_with_stages(self.layout, situation)
        return price_without_stages(self.layout, situation)

    def options_at(self, price: Price, recompute: bool, memory_limit: float) -> dict[str, Any]:
        """The section's keys once the offer is taken, as JSON. The limit is in bytes."""
        return dict(self.options)


@dataclass(frozen=True)
class Unfit:
    """Why the backend, or some of its layouts, can't take the job: a clause for the log."""

    reason: str


Offered = Offer | Unfit
