"""Deferring the products that give linear layers' weights their gradients (dW), for zero-bubble schedules.

They are about half of a backward pass, and no other stage waits for them. torch's own split walks each microbatch's
autograd graph in Python, and keeps all activations until both halves have run. Here a linear layer's backward pass sets
its two factors aside, and everything else is freed as usual.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.common import devices
from accel.transforms.patching import Forward, Patch, is_patched, patch_forward


class WeightGradients:
    """Those of one microbatch in one chunk. The backward pass fills it, and `finish` empties it."""

    collecting: ClassVar["WeightGradients | None"] = None
    """Not a context variable: a device's backward pass has a thread of its own."""

    def __init__(self) -> None:
        self.factors: list[tuple[Tensor, Tensor, Tensor]] = []
        """A weight, whose gradient is `left.T @ right`, and those two. Both have a row for each token."""

    @contextmanager
    def deferring(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Put this around a backward pass."""
        WeightGradients.collecting = self
        try:
            yield
        finally:
            WeightGradients.collecting = None
        # Autograd may have made a factor a weight's `grad`, to which the next pass adds.
        storages = {factor.untyped_storage() for _, *factors in self.factors for factor in factors}
        for weight in weights:
            if weight.grad is not None and not weight.grad.is_sparse and weight.grad.untyped_storage() in storages:
                weight.grad = weight.grad.clone()

    @torch.no_grad()
    def finish(self) -> None:
        while self.factors:
            weight, left, right = self.factors.pop()
            gradient = weight.grad
            with torch.autocast(weight.device.type, enabled=False):  # a hand-written loop's may be open
                if gradient is not None and gradient.dtype == left.dtype and not gradient.is_sparse:
                    gradient.addmm_(left.T, right)
                else:
                    torch.autograd.backward(weight, (left.T @ right).to(weight.dtype))


def allow_deferral(modules: Iterable[nn.Module]) -> None:
    """Patch the plain linear layers within these modules, and GPT-2's, whose weights are (inputs, outputs)."""
    for layer in dict.fromkeys(layer for module in modules for layer in module.modules()):
        is_transposed = type(layer).__name__ == "Conv1D"
        is_linear = is_transposed or type(layer).forward is nn.Linear.forward
        if is_linear and "weight" in layer._parameters and not is_patched(layer, below=Patch.WEIGHT_GRADIENTS):
            patch_forward(layer, Patch.WEIGHT_GRADIENTS, partial(partial, _linear, layer, is_transposed))


def _linear(layer: Any, is_transposed: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    weight = layer.weight
    # A hook on a weight expects its gradient within the backward pass.
    has_hooks = weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None)
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and len(args) == 1
    if has_hooks or not (is_plain and weight.requires_grad and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    matrix = _autocast(weight.T if is_transposed else weight)  # (outputs, inputs)
    return _Linear.apply(_autocast(args[0]), matrix, _autocast(layer.bias), [weight, is_transposed])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Tensor, bias: Tensor | None, origin: list[Any]) -> Tensor:
        context.save_for_backward(inputs, matrix)  # and not as attributes, which recomputation couldn't drop
        context.origin = origin
        return F.linear(inputs, matrix, bias).detach()  # torch would forbid changing a view in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrix = context.saved_tensors
        needs_inputs, _, needs_bias, _ = context.needs_input_grad
        tokens = inputs.shape[:-1].numel()
        left = gradient.reshape(tokens, matrix.shape[0])
        right = inputs.reshape(tokens, matrix.shape[1])

        for_matrix = None
        if (deferred := WeightGradients.collecting) is None:
            for_matrix = left.T @ right
        else:
            weight, is_transposed = context.origin
            deferred.factors.append((weight, right.detach(), left) if is_transposed else (weight, left, right.detach()))
        for_inputs = (left @ matrix).view(inputs.shape) if needs_inputs else None
        return for_inputs, for_matrix, left.sum(0) if needs_bias else None, None


def _autocast(tensor: Any) -> Any:
    """Cast as a product would. The backward pass needs the factors in that type."""
    dtype = None if tensor is None or tensor.dtype == torch.float64 else devices.autocast_dtype(tensor.device)
    return tensor if dtype is None else tensor.to(dtype)
