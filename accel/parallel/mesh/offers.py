"""The meshes that fit a job, for `auto` to choose among."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from accel.common.errors import ConfigurationError
from accel.costs.layouts import Layout
from accel.parallel.mesh.plan import TensorPlan
from accel.parallel.offers import Offer, Offered, Prospect, Unfit


def offer_meshes(prospect: Prospect) -> Iterator[Offered]:
    """A mesh that splits neither layers nor rows is `torch_fsdp`'s to offer."""
    if prospect.world_size == 1:
        return
    model: Any = prospect.model
    try:
        plan = TensorPlan(model)
    except ConfigurationError:
        plan = None
        yield Unfit("the model has no plan for tensor_parallel that can be used")
    fitting = plan.sizes_that_fit() if plan else [1]
    tensor_sizes = [size for size in prospect.divisors if size in fitting]
    if plan and tensor_sizes == [1]:
        yield Unfit("no tensor_parallel divides both the ranks and the model's heads and features")

    cut_layers = [style.module for style in plan.styles.values() if style.cuts] if plan else []
    splits_embedding = any(isinstance(layer, nn.Embedding) for layer in cut_layers)
    splits_head = plan is not None and any(name.endswith("head") for name in plan.styles)
    for tensor in tensor_sizes:
        for context in _context_sizes(prospect, tensor):
            if tensor * context == 1:
                continue
            data_ranks = prospect.world_size // (tensor * context)
            for shards in prospect.shard_counts(data_ranks) or [data_ranks]:
                layout = Layout(
                    replicas=data_ranks // shards,
                    shards=shards,
                    context=context,
                    tensor=tensor,
                    gathers_units=True,
                    splits_states=True,
                    splits_head=splits_head,
                    splits_embedding=splits_embedding,
                )
                options = {"tensor_parallel": tensor, "context_parallel": context}
                yield Offer(layout, options | ({"shard_size": shards} if shards < data_ranks else {}))


def _context_sizes(prospect: Prospect, tensor: int) -> list[int]:
    """Around attention, the ranks of a row divide the heads that tensor parallelism leaves them."""
    model: Any = prospect.model
    counts: dict[str, int] = getattr(model, "tensor_parallel_counts", dict)()
    heads = counts.get("attention heads")
    if heads is None or not hasattr(model, "split_tokens"):
        return [1]
    sizes = [size for size in prospect.divisors if prospect.world_size % (size * tensor) == 0]
    return [size for size in sizes if size == 1 or heads % (size * tensor) == 0]
