"""When, in a backward pass, each gradient is ready."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.common import devices
from accel.costs.timing import Moment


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
    arrivals: dict[str, Moment] = {}

    def arrive(name: str, parameter: torch.Tensor) -> None:
        arrivals[name] = Moment(parameter.device)
        parameter.grad = None

    hooks = [
        parameter.register_post_accumulate_grad_hook(partial(arrive, name)) for name, parameter in parameters.items()
    ]
    try:
        model.zero_grad()
        losses = _losses_in(model(*args, **kwargs))
        start = Moment(losses[0].device if losses else devices.HOST)
        if losses:
            with torch.autocast(losses[0].device.type, enabled=False):
                torch.autograd.backward(losses)
    finally:
        torch.clear_autocast_cache()
        for hook in hooks:
            hook.remove()
        for name, parameter in parameters.items():
            parameter.grad = before[name]
    return [Gradient(name, parameters[name].nbytes, moment.since(start)) for name, moment in arrivals.items()]


def _losses_in(output: Any) -> list[torch.Tensor]:
    """A hand-written loop may compute its loss outside the model; all that it returns then stands for one."""
    if isinstance(output, Mapping) and "loss" in output:
        output = output["loss"]
    return [leaf.sum() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
