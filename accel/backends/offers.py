"""The layouts that `torch`, `torch_fsdp`, `mesh` and `pipeline` offer to `auto`."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from accel.common.errors import ConfigurationError
from accel.costs.layouts import CostEstimate, Layout, ParallelLayout
from accel.costs.schedules import chunks_per_rank, open_schedules
from accel.parallel.expert.split import sizes_that_fit
from accel.parallel.tensor.plan import TensorPlan
from accel.planning.offers import Offer, Offered, Prospect, Unfit
from accel.transforms.experts import find_experts
from accel.transforms.patching import find_blocks


def describe(layout: ParallelLayout, model: nn.Module) -> Layout:
    """Add what the cost model needs to know of the model's plan for tensor parallelism."""
    if layout.tensor == 1:
        return Layout(**asdict(layout))
    styles = TensorPlan(model, [layer.path for layer in find_experts(model) if layout.experts > 1]).styles
    splits_embedding = any(style.cuts and isinstance(style.module, nn.Embedding) for style in styles.values())
    splits_head = any(name.endswith("head") for name in styles)
    return Layout(**asdict(layout), splits_head=splits_head, splits_embedding=splits_embedding)


def replicas(prospect: Prospect) -> Iterator[Offered]:
    layout = Layout(replicas=prospect.world_size, shares_memory=prospect.is_on_host)
    yield Offer(layout)
    if prospect.world_size > 1 and prospect.options.optimizer_states:
        yield Offer(replace(layout, shard_optimizer=True), {"shard_optimizer": True})


def shards(prospect: Prospect) -> Iterator[Offered]:
    for count in prospect.shard_counts(prospect.world_size):
        layout = Layout(replicas=prospect.world_size // count, shards=count, gathers_units=True)
        options = {"shard_size": count} if layout.replicas > 1 else {}
        yield Offer(layout, options)
        yield Offer(replace(layout, keeps_gathered=True), options | {"reshard_after_forward": False})


class _StagesOffer(Offer):
    def options_at(self, price: CostEstimate, recompute: bool, memory_limit: float) -> dict[str, Any]:
        """The estimate holds for these cuts and microbatches, so the backend's own search is left no choice."""
        options = {**self.options, "split_points": list(price.cuts), "num_microbatches": price.microbatches}
        if self.layout.gathers_units:
            return options
        return options | {"recompute": recompute, "memory_limit_gb": memory_limit / 2**30}


def pipelines(prospect: Prospect) -> Iterator[Offered]:
    if prospect.world_size == 1:
        yield Unfit("one process has no stages")
    blocks = len(find_blocks(prospect.model))
    sizes = [(weight.numel(), weight.requires_grad) for weight in prospect.model.parameters()]
    mostly_trains = 2 * sum(size for size, trains in sizes if trains) > sum(size for size, _ in sizes)

    for stages in prospect.divisors[1:]:
        if stages > blocks:
            yield Unfit(f"{stages} stages need as many blocks, and the model has {blocks}")
            return
        copies = prospect.world_size // stages
        schedules = open_schedules(can_defer=mostly_trains and not prospect.options.compile)
        sharding = (False, True) if copies > 1 and prospect.options.optimizer_states else (False,)
        for schedule, shard_optimizer in itertools.product(schedules, sharding):
            if stages * chunks_per_rank(schedule, stages) <= blocks:
                layout = Layout(stages=stages, replicas=copies, shard_optimizer=shard_optimizer, schedule=schedule)
                options = {"num_stages": stages, "schedule": schedule}
                yield _StagesOffer(layout, options | ({"shard_optimizer": True} if shard_optimizer else {}))


def meshes(prospect: Prospect) -> Iterator[Offered]:
    """A mesh with only shards, or only stages, is `torch_fsdp`'s or `pipeline`'s to offer."""
    if prospect.world_size == 1:
        return
    try:
        tensor_sizes = [size for size in prospect.divisors if size in TensorPlan(prospect.model).sizes_that_fit()]
        if tensor_sizes == [1]:
            yield Unfit("no tensor_parallel divides both the ranks and the model's heads and features")
    except ConfigurationError:
        tensor_sizes = [1]
        yield Unfit("the model has no plan for tensor_parallel that can be used")

    try:
        expert_sizes = {tensor: sizes_that_fit(prospect.model, tensor) for tensor in tensor_sizes}
    except ConfigurationError:
        expert_sizes = {tensor: [] for tensor in tensor_sizes}
        yield Unfit("the model's experts are held in a way that expert_parallel can't divide")

    for tensor in tensor_sizes:
        for offer in _meshes_without_experts(prospect, tensor):
            layout = offer.layout
            if layout.stages * layout.context * tensor > 1:
                yield offer
            sizes = [size for size in expert_sizes[tensor] if layout.shards % size == 0]
            # Of the sizes that lie within a host, the largest has least to gather.
            in_host = [size for size in sizes if size * layout.ranks_a_block <= prospect.ranks_per_host]
            for size in sizes[max(len(in_host) - 1, 0) :]:
                yield type(offer)(replace(layout, experts=size), {**offer.options, "expert_parallel": size})


def _meshes_without_experts(prospect: Prospect, tensor: int) -> Iterator[Offer]:
    split = describe(ParallelLayout(tensor=tensor, gathers_units=True, splits_states=True), prospect.model)
    for context in _context_sizes(prospect, tensor):
        data_ranks = prospect.world_size // (tensor * context)
        options = {"tensor_parallel": tensor, "context_parallel": context}
        for count in prospect.shard_counts(data_ranks) or [data_ranks]:
            layout = replace(split, replicas=data_ranks // count, shards=count, context=context)
            yield Offer(layout, options | ({"shard_size": count} if count < data_ranks else {}))

    # Stages beside shards pay where the links between hosts are the slow ones.
    hosts = prospect.world_size // prospect.ranks_per_host
    for stages in prospect.divisors[1:]:
        data_ranks, left_over = divmod(prospect.world_size // stages, tensor)
        has_blocks = stages <= len(find_blocks(prospect.model))
        if hosts % stages == 0 and has_blocks and not left_over and data_ranks * tensor > 1:
            staged = {"tensor_parallel": tensor, "pipeline_parallel": stages, "schedule": "1f1b"}
            yield _StagesOffer(replace(split, shards=data_ranks, stages=stages), staged)


def _context_sizes(prospect: Prospect, tensor: int) -> list[int]:
    """Return the context-parallel sizes that divide the attention heads that tensor parallelism leaves a rank."""
    model: Any = prospect.model
    counts: dict[str, int] = getattr(model, "tensor_parallel_counts", dict)()
    heads = counts.get("attention heads")
    if heads is None or not hasattr(model, "split_tokens"):
        return [1]
    sizes = [size for size in prospect.divisors if prospect.world_size % (size * tensor) == 0]
    return [size for size in sizes if size == 1 or heads % (size * tensor) == 0]
