"""Sparing DDP the broadcast of frozen weights that every rank has read from the same file."""

from collections.abc import Container

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accel.common.ranks import Ranks

_INTEGERS = {2: torch.int16, 4: torch.int32}


def leave_out_equal(model: nn.Module, pretrained: Container[int]) -> None:
    """Collective. `pretrained` has the ids of those parameters. One that a rank has changed since is still sent."""
    ranks = Ranks()
    if ranks.size == 1:
        return
    sums = {
        name: _sum_of_bits(parameter)
        for name, parameter in model.named_parameters()
        if id(parameter) in pretrained and not parameter.requires_grad and parameter.element_size() in _INTEGERS
    }
    everyones = ranks.gather(sums)
    equal = [name for name in sums if all(theirs.get(name) == sums[name] for theirs in everyones)]
    if equal:
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*ignored, *equal])


def _sum_of_bits(parameter: nn.Parameter) -> int:
    """Unlike a sum of the values, it loses nothing to rounding."""
    bits = parameter.detach().flatten().view(_INTEGERS[parameter.element_size()])
    # The sum widens its input first, so it takes a part at a time.
    return int(sum(part.sum() for part in bits.split(1 << 22)))
