"""The pipelines that `auto` may choose from."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from accel.costs.layouts import Layout, Price, Timetable
from accel.parallel.blocks import find_blocks
from accel.parallel.offers import Offer, Offered, Prospect, Unfit
from accel.parallel.pipeline.plan.schedules import (
    TYPICAL_SECONDS,
    ChunkSeconds,
    Schedule,
    chunks_per_rank,
    idle_seconds,
    in_flight,
    is_zero_bubble,
    open_schedules,
    put_off,
)

_EXTRA_WORK_OF_A_SPLIT = 0.01
"""As a share of the backward pass: each linear layer's runs in Python."""


class PipelineOffer(Offer):
    def options_at(self, price: Price, recompute: bool, memory_limit: float) -> dict[str, Any]:
        """The price holds for these cuts and microbatches, so the pipeline's own search is left no choice."""
        settled = {"recompute": recompute, "split_points": list(price.cuts), "num_microbatches": price.microbatches}
        return {**self.options, **settled, "memory_limit_gb": memory_limit / 2**30}


def offer_pipelines(prospect: Prospect) -> Iterator[Offered]:
    if prospect.world_size == 1:
        yield Unfit("one process has no stages")
        return
    if getattr(prospect.model, "has_step_loss", False):
        yield Unfit("it can't compute a loss over the whole step")
        return
    blocks = find_blocks(prospect.model)
    trainable_share = _trainable_share(prospect)
    can_defer = not prospect.options.compile and trainable_share > 0.5

    for stages in prospect.divisors[1:]:
        if stages > len(blocks):
            yield Unfit(f"{stages} stages need as many blocks, and the model has {len(blocks)}")
            return
        replicas = prospect.world_size // stages
        can_divide = replicas > 1 and prospect.options.optimizer_states > 0
        for schedule in open_schedules(can_defer):
            if stages * chunks_per_rank(schedule, stages) > len(blocks):
                continue
            timetable = _timetable(schedule, stages, trainable_share)
            for shard_optimizer in (False, True) if can_divide else (False,):
                layout = Layout(stages=stages, replicas=replicas, shard_optimizer=shard_optimizer, timetable=timetable)
                options = {"num_stages": stages, "schedule": schedule}
                yield PipelineOffer(layout, options | ({"shard_optimizer": True} if shard_optimizer else {}))


def _trainable_share(prospect: Prospect) -> float:
    """Only a weight that trains has a product to put off."""
    sizes = [(weight.numel(), weight.requires_grad) for weight in prospect.model.parameters()]
    return sum(size for size, trains in sizes if trains) / max(sum(size for size, _ in sizes), 1)


def _timetable(schedule: Schedule, stages: int, trainable_share: float) -> Timetable:
    forward, backward, weights = TYPICAL_SECONDS
    chunk = ChunkSeconds(forward, backward, weights * trainable_share)
    return Timetable(
        name=schedule,
        chunks_per_rank=chunks_per_rank(schedule, stages),
        bubble=idle_seconds(schedule, stages, stages, chunk) / idle_seconds("1f1b", stages, stages, TYPICAL_SECONDS),
        extra_work=_EXTRA_WORK_OF_A_SPLIT if is_zero_bubble(schedule) else 0.0,
        in_flight=partial(_microbatches_held, schedule),
        put_off=partial(put_off, schedule),
    )


def _microbatches_held(schedule: Schedule, stages: int, count: int, chunk: int) -> int:
    """A transformer sets aside about as much for the weights' task as it keeps for the backward pass."""
    return min(count, in_flight(schedule, stages, count, chunk) + put_off(schedule, stages, count, chunk))
