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


class _Moment:
    """When a device gets to this point of its queue. Waiting for it here would stall the work that is being timed."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = None
        if not devices.is_host(device):
            self._event = torch.get_device_module(device).Event(enable_timing=True)
            self._event.record()

    def since(self, earlier: "_Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


def trace_gradients(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Gradient]:
    """Run one forward and backward pass, and list the gradients in the order that they came.

    `.grad` is left as it was.
    """
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    before = {name: parameter.grad for name, parameter in parameters.items()}
    arrivals: dict[str, _Moment] = {}

    def arrive(name: str, parameter: torch.Tensor) -> None:
        arrivals[name] = _Moment(parameter.device)
        parameter.grad = None

    hooks = [
        parameter.register_post_accumulate_grad_hook(partial(arrive, name)) for name, parameter in parameters.items()
    ]
    try:
        model.zero_grad()
        output = model(*args, **kwargs)
        leaves = tree_leaves(output["loss"] if isinstance(output, Mapping) and "loss" in output else output)
        losses = [leaf.sum() for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        start = _Moment(losses[0].device if losses else devices.HOST)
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
