"""Finding a model's repeated blocks, and changing how each runs without changing any name."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel.parallel.options import TrainingOptions


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that stand in a list with others of their class, and have parameters."""
    return list(dict.fromkeys(_blocks_in(model)))


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    classes = Counter(map(type, module.children()))
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        if is_list and is_callable and classes[type(child)] > 1 and any(True for _ in child.parameters()):
            yield child
        else:
            yield from _blocks_in(child)


def transform_blocks(model: nn.Module, options: TrainingOptions) -> None:
    """Apply activation checkpointing and compilation to each block, or to the whole model if it has none."""
    for block in find_blocks(model) or [model]:
        if options.compile:
            block.forward = torch.compile(block.forward)
        if options.activation_checkpointing:
            block.forward = partial(recomputed, block, block.forward)


def recomputed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, keeping only its inputs; the backward pass runs it again."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    is_repeat = False

    def run(*args: Any) -> Any:
        nonlocal is_repeat
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()] if is_repeat else []
        is_repeat = True
        try:
            return forward(*args, **kwargs)
        finally:
            for buffer, before in buffers:  # running statistics should see each batch once
                buffer.data.copy_(before)

    return checkpoint(run, *args, use_reentrant=False)
