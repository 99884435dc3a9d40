"""Sparse gradients, held as dense ones.

NCCL, shards and most optimizers take only dense gradients, and a dense one has the same values. All that is lost is
which rows a step has touched. Those are taken to be the rows whose gradient is not all zero, which, unlike torch's list
of indices, doesn't depend on how the batch was padded or partitioned.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.tensors import Catalog, FlatRange, plain_name
from accel.parallel.state.shards import Shard

TouchFinder = Callable[[torch.Tensor], torch.Tensor]
"""From this rank's part of a gradient, a mask of the elements to update, which broadcasts to its shape."""


def use_dense_gradients(model: nn.Module) -> set[str]:
    """Have the model's embedding layers give dense gradients, and return the names of the weights that this changes."""
    weights = set()
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            module.sparse = False
            weights.add(module._parameters.get("weight"))
    return {plain_name(name) for name, parameter in model.named_parameters() if parameter in weights}


def make_dense(parameter: torch.Tensor) -> None:
    """Make the gradient dense. A hook for a parameter whose sparse gradient comes from a function, not a layer."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()


def touch_finders(shards: Sequence[Shard], catalog: Catalog, sparse: Container[str]) -> dict[torch.Tensor, TouchFinder]:
    """Return a `TouchFinder` for each holder with a part of a sparse parameter. That of a flat holder is collective."""
    members: dict[torch.Tensor, list[Shard]] = defaultdict(list)
    for shard in shards:
        if shard.name in sparse:
            members[shard.holder].append(shard)
    finders: dict[torch.Tensor, TouchFinder] = {}
    for holder, held in members.items():
        has_whole_rows = holder.dim() == len(catalog[held[0].name].shape)
        finders[holder] = touched_rows if has_whole_rows else partial(_touched_in_flat, held, catalog)
    return finders


def touched_rows(gradient: torch.Tensor) -> torch.Tensor:
    is_nonzero = gradient != 0  # (rows, ...)
    return is_nonzero.any(tuple(range(1, gradient.dim())), keepdim=True) if gradient.dim() > 1 else is_nonzero


def _touched_in_flat(shards: Sequence[Shard], catalog: Catalog, gradient: torch.Tensor) -> torch.Tensor:
    """Collective. Mask the elements of touched rows in a flat range, which may begin or end in the middle of a row."""
    mask = torch.ones_like(gradient, dtype=torch.bool)
    for shard in shards:
        region = shard.region
        assert isinstance(region, FlatRange)
        rows = catalog[shard.name].shape[0]
        width = catalog[shard.name].numel // rows
        own_rows = slice(region.start // width, math.ceil(region.stop / width))
        own_elements = slice(region.start % width, region.start % width + region.numel)

        is_nonzero = mask.new_zeros(own_rows.stop - own_rows.start, width)  # (own rows, width)
        is_nonzero.view(-1)[own_elements] = shard.view(gradient) != 0
        is_touched = mask.new_zeros(rows, dtype=torch.uint8)  # (rows,)
        is_touched[own_rows] = is_nonzero.any(1)
        dist.all_reduce(is_touched, dist.ReduceOp.MAX)

        shard.view(mask).copy_(is_touched[own_rows, None].expand(-1, width).reshape(-1)[own_elements])
    return mask
