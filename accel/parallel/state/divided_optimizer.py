"""Dividing an optimizer's state among ranks that hold the same parameters (ZeRO-1).

Each rank updates some whole parameters with an optimizer of its own, and sends the others the new values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from accel.parallel.state.optimizer_trial import OptimizerFactory
from accel.parallel.state.shards import Shard


def divide_optimizer(
    optimizer: torch.optim.Optimizer,
    factory: OptimizerFactory,
    shards: Sequence[Shard],
    introduce: Callable[[torch.optim.Optimizer], None],
    group: dist.ProcessGroup | None = None,
) -> torch.optim.Optimizer:
    """Collective over `group`. An optimizer in the place of this one, which `factory` made and which hasn't stepped.

    `introduce` is given this rank's own optimizer, whose parameters no other rank of the group updates.
    """
    from torch.distributed.optim import ZeroRedundancyOptimizer

    names = {id(shard.holder): shard.name for shard in shards}

    def build_local(groups: list[dict[str, Any]], **defaults: Any) -> torch.optim.Optimizer:
        own = [(names[id(parameter)], parameter) for options in groups for parameter in options["params"]]
        local_optimizer = factory(own)
        introduce(local_optimizer)
        return local_optimizer

    if not any(options["params"] for options in optimizer.param_groups):  # torch's class needs one
        return build_local([])
    return ZeroRedundancyOptimizer(optimizer.param_groups, build_local, group, **optimizer.defaults)  # type: ignore[arg-type]


def local_part(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that has this rank's state, with the groups' present options. An undivided one is its own."""
    own = getattr(optimizer, "optim", optimizer)
    # ZeRO passes the groups' options, such as the rate, to its local optimizer only in a step.
    for group, current in zip(own.param_groups, optimizer.param_groups, strict=True):
        group.update({key: value for key, value in current.items() if key != "params"})
    return own
