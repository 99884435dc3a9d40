"""Finding the first module whose output differs between two passes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from accel.checkpoint.tensors import plain_name
from accel.common import devices
from accel.parallel.microbatches import tensors_in
from accel.parallel.state.gradients import local


@dataclass(frozen=True)
class Glimpse:
    """Of a module's output, which has its rows along the first axis or the second."""

    shape: tuple[int, ...]
    edges: list[torch.Tensor]
    """For each of those axes, the slice at its first index."""


Glimpses = dict[str, Glimpse]
"""By the modules' names, in the order in which they ended."""

Pairs = list[tuple[torch.Tensor, torch.Tensor]]


@contextmanager
def watching(model: nn.Module) -> Iterator[Glimpses]:
    """Of each part's first call."""
    glimpses: Glimpses = {}

    @torch.compiler.disable
    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensor = next((each for each in tensors_in(output) if each.is_floating_point() and each.numel()), None)
        if name not in glimpses and tensor is not None and tensor.layout == torch.strided and not tensor.is_nested:
            values = local(tensor.detach())
            edges = [values.narrow(axis, 0, 1) for axis in range(min(values.dim(), 2))] or [values]
            copies = [edge.to(devices.HOST, torch.float32, copy=True) for edge in edges]
            glimpses[name] = Glimpse(tuple(values.shape), copies)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_hook(partial(note, plain_name(name))))
        yield glimpses


def first_to_differ(
    before: Glimpses, after: Glimpses, comparable: Callable[[Glimpse, Glimpse], Pairs], tolerance: float
) -> str | None:
    for name, glimpse in before.items():
        for first, second in comparable(glimpse, after[name]) if name in after else []:
            size = max(float(first.norm()), float(second.norm()))
            if float((first - second).norm()) > tolerance * size:
                return name
    return None


def as_they_are(first: Glimpse, second: Glimpse) -> Pairs:
    """For two passes over one batch."""
    return list(zip(first.edges, second.edges, strict=True)) if first.shape == second.shape else []


def first_row(first: Glimpse, second: Glimpse) -> Pairs:
    """For a batch, and the same with more rows. A loss for each row, or a table of rows by rows, is left out."""
    if len(first.shape) != len(second.shape) or len(first.shape) < 2:
        return []
    grown = [axis for axis, (one, other) in enumerate(zip(first.shape, second.shape, strict=True)) if one != other]
    return [(first.edges[grown[0]], second.edges[grown[0]])] if grown in ([0], [1]) else []


def common_part(first: Glimpse, second: Glimpse) -> Pairs:
    """For a batch, and the same with more padding."""
    if len(first.shape) != len(second.shape):
        return []
    common = tuple(slice(size) for size in map(min, first.edges[0].shape, second.edges[0].shape))
    return [(first.edges[0][common], second.edges[0][common])]
