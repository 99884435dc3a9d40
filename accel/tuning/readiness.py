"""When, in a backward pass, each gradient is ready."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.common import devices


@dataclass(frozen=True)
class Gradient:
    name: str
    nbytes: int
    ready: float
    """Seconds after the backward pass began."""


def trace_gradients(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Gradient]:
    """Run one forward and backward pass, and list the gradients in the order that they came.

    `.grad` is left as it was.
    """
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    before = {name: parameter.grad for name, parameter in parameters.items()}
    arrivals: dict[str, float] = {}

    def arrive(name: str, parameter: torch.Tensor) -> None:
        devices.synchronize(parameter.device)
        arrivals[name], parameter.grad = time.perf_counter(), None

    hooks = [
        parameter.register_post_accumulate_grad_hook(partial(arrive, name)) for name, parameter in parameters.items()
    ]
    try:
        model.zero_grad()
        output = model(*args, **kwargs)
        leaves = tree_leaves(output["loss"] if isinstance(output, Mapping) and "loss" in output else output)
        losses = [leaf.sum() for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        for loss in losses[:1]:
            devices.synchronize(loss.device)
        start = time.perf_counter()
        if losses:
            with torch.autocast(losses[0].device.type, enabled=False):
                torch.autograd.backward(losses)
    finally:
        torch.clear_autocast_cache()
        for hook in hooks:
            hook.remove()
        for name, parameter in parameters.items():
            parameter.grad = before[name]
    return [Gradient(name, parameters[name].nbytes, moment - start) for name, moment in arrivals.items()]
