"""Carrying gradients from one backward pass to another, and keeping a loss's NaN out of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node


class Intercepted(torch.autograd.Function):
    """Gives the step's feature, of which `own` is a part. `take` is given its gradient, and returns that of `own`."""

    @staticmethod
    def forward(
        context: Any, own: torch.Tensor, whole: torch.Tensor, take: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        context.take = take
        return whole.clone()  # `step_loss` may change it in place

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.take(gradient), None, None


class Injected(torch.autograd.Function):
    """Adds nothing to `loss`, but gives the tensors these gradients, whatever the loss is later multiplied by."""

    @staticmethod
    def forward(
        context: Any, loss: torch.Tensor, gradients: Sequence[torch.Tensor], *tensors: torch.Tensor
    ) -> torch.Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, None, *context.gradients


def silenced(loss: torch.Tensor, others: Iterable[torch.Tensor]) -> torch.Tensor:
    """Zero, in the place of a mean over no targets. The `others` are the tensors whose gradients do count.

    The backward pass still goes all through the loss, since the other ranks wait in the collectives on that way. It
    carries zeros, and where dividing them by no targets makes NaN of them, they are put right.
    """
    if loss.grad_fn is not None:
        shared = _nodes_behind(others)
        for node in _nodes_behind([loss], shared):
            if node.next_functions:  # a parameter's own node outlives this pass
                node.register_hook(_without_nan)
    return torch.where(torch.zeros_like(loss, dtype=torch.bool), loss, 0.0)


def parameters_behind(loss: torch.Tensor, features: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that the loss uses other than through the features."""
    ends = {feature.grad_fn for feature in features if feature.grad_fn is not None}
    leaves = [getattr(node, "variable", None) for node in _nodes_behind([loss], ends)]
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]


def _nodes_behind(tensors: Iterable[torch.Tensor], ends: Iterable[Node] = ()) -> list[Node]:
    seen = set(ends)
    found = []
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def _without_nan(gradients: tuple[torch.Tensor | None, ...], incoming: Any) -> tuple[torch.Tensor | None, ...]:
    return tuple(
        gradient if gradient is None or gradient.is_sparse else gradient.masked_fill(gradient.isnan(), 0)
        for gradient in gradients
    )
