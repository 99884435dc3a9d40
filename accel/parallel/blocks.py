"""Activation checkpointing and compilation of a model's blocks, without changing any parameter's name."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel.common import compilation, devices
from accel.common.randomness import preserved_randomness, random_state, set_random_state
from accel.data.microbatches import running, running_keys, tensors_in
from accel.parallel.dropout.places import as_now, current_places
from accel.parallel.options import TrainingOptions
from accel.transforms.module_state import BufferValues
from accel.transforms.patching import Patch, find_blocks, patch_forward


def transform_blocks(model: nn.Module, options: TrainingOptions) -> None:
    """Apply activation checkpointing and compilation to each block, or to the whole model if it has none."""
    blocks = find_blocks(model) or [model]
    compile_and_recompute(blocks, blocks, options)


def compile_and_recompute(
    to_compile: Iterable[nn.Module], to_recompute: Iterable[nn.Module], options: TrainingOptions
) -> None:
    """Apply either only if the options ask for it."""
    for module in to_compile if options.compile else ():
        patch_forward(module, Patch.COMPILE, partial(_compiled_block, module, options=options))
    for module in to_recompute if options.activation_checkpointing else ():
        patch_forward(module, Patch.RECOMPUTE, partial(partial, recomputed, module))


def _compiled_block(block: nn.Module, forward: Callable[..., Any], options: TrainingOptions) -> Callable[..., Any]:
    graphs = compilation.compiled(forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        if any(hasattr(argument, "get_seq_length") for argument in (*args, *kwargs.values())):
            return forward(*args, **kwargs)  # in generation, transformers' cache would make each layer a graph
        inputs = list(tensors_in((args, kwargs, current_places())))
        for tensor in inputs:
            _mark_rows_and_length(tensor)
        # Microbatches on a device were sized for compiled blocks, which save fewer activations than eager ones.
        is_tight = options.max_tokens and any(not devices.is_host(tensor.device) for tensor in inputs)
        if compilation.has_failed() and is_tight and not options.activation_checkpointing:
            return recomputed(block, graphs, *args, **kwargs)
        return graphs(*args, **kwargs)

    return run


def _mark_rows_and_length(tensor: torch.Tensor) -> None:
    """Mark the batch and sequence dimensions as dynamic. Otherwise torch recompiles when it sees a size change."""
    if type(tensor) is not torch.Tensor or tensor.dim() > 3:
        return
    is_states = tensor.is_floating_point() and tensor.dim() > 1  # whose last dimension is the features
    varying = range(tensor.dim() - is_states)
    torch._dynamo.maybe_mark_dynamic(tensor, [dimension for dimension in varying if tensor.shape[dimension] > 1])


def recomputed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with activation checkpointing. The recomputation starts from the same buffers and RNG state."""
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


# Hooks for saved tensors that keep a tensor's memory, and not the object.


def pack_saved(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    kept = tensor.detach()
    return kept, kept._version


def unpack_saved(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    kept, version = saved
    if kept._version != version:  # under hooks, autograd doesn't look
        raise RuntimeError(
            f"A tensor of shape {tuple(kept.shape)} that is needed for gradient computation has been modified "
            "by an inplace operation."
        )
    return kept
