"""Changing how each of a model's blocks runs, without changing any name."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel.common import devices
from accel.common.randomness import preserved_randomness, random_state, set_random_state
from accel.parallel.block_finding import find_blocks
from accel.parallel.dropout.places import as_now
from accel.parallel.microbatches import running, running_keys, tensors_in
from accel.parallel.options import TrainingOptions
from accel.parallel.state.buffers import BufferValues

__all__ = ["find_blocks", "recomputed", "transform_blocks"]


def transform_blocks(model: nn.Module, options: TrainingOptions) -> None:
    """Apply activation checkpointing and compilation to each block, or to the whole model if it has none."""
    for block in find_blocks(model) or [model]:
        if options.compile:
            block.forward = torch.compile(block.forward)
        if options.activation_checkpointing:
            block.forward = partial(recomputed, block, block.forward)


def recomputed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, keeping only its inputs. The backward pass runs it again, from the state of the first time."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    first_buffers = BufferValues(module)
    first_draws = random_state(devices.HOST)  # torch's checkpoint knows neither Python's generator nor NumPy's
    keys = running_keys()  # a device's backward pass has a thread of its own, which wouldn't see them
    arranged = as_now()
    is_repeat = False

    def run(marker: torch.Tensor, *args: Any) -> Any:
        nonlocal is_repeat
        if not is_repeat:
            is_repeat = True
            return forward(*args, **kwargs)
        latest_buffers = BufferValues(module)
        first_buffers.restore()
        try:
            with running(keys), arranged(), preserved_randomness(devices.HOST):
                set_random_state(devices.HOST, first_draws)
                return forward(*args, **kwargs)
        finally:
            latest_buffers.restore()  # running statistics should see each batch once

    # torch restores the generator and the autocast of the devices that it finds among the positional arguments alone.
    marker = torch.empty(0, device=_device_of(module, (args, kwargs)))
    return checkpoint(run, marker, *args, use_reentrant=False)


def _device_of(module: nn.Module, inputs: Any) -> torch.device:
    for tensor in chain(tensors_in(inputs), module.parameters(), module.buffers()):
        if tensor.device not in (devices.HOST, devices.META):
            return tensor.device
    return devices.HOST
