"""Batch normalisation over the rows of several ranks, on any device.

Each rank sums over its own values, and the sums are added up in float64: the values and their squares in the forward
pass, and in the backward pass the two sums by which a value's gradient depends on all the others.
"""

from collections.abc import Callable
from typing import Any

import torch

AddUp = Callable[[torch.Tensor], torch.Tensor]
"""Sums a tensor over the ranks."""


def step_moments(values: torch.Tensor, is_counted: bool, add_up: AddUp) -> tuple[torch.Tensor, ...]:
    """The mean, the biased variance and the count, each (channels,) in float64. `values` are (rows, channels, ...)."""
    count = values.numel() // values.shape[1] if is_counted else 0
    sums = values.new_zeros(3, values.shape[1], dtype=torch.float64)
    if count:
        variance, mean = (moment.double() for moment in torch.var_mean(_wide(values), _axes(values), correction=0))
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * count
    counts, total, squares = add_up(sums)
    counts = counts.clamp(min=1)  # a filler may be left alone with a layer
    mean = total / counts
    return mean, (squares / counts - mean.square()).clamp(min=0), counts


class Normalized(torch.autograd.Function):
    """By the step's moments, whose own dependence on the values is part of the gradient."""

    @staticmethod
    def forward(
        context: Any,
        values: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        moments: tuple[torch.Tensor, ...],
        eps: float,
        is_counted: bool,
        add_up: AddUp,
    ) -> torch.Tensor:
        wide = _wide(values)
        mean, variance, counts = moments
        mean = _along_channels(mean, wide)
        scale = _along_channels((variance + eps).rsqrt(), wide)
        context.save_for_backward(values, weight, mean, scale, counts)
        context.is_counted = is_counted
        context.add_up = add_up

        result = (wide - mean) * scale
        if weight is not None:
            result *= _along_channels(weight, wide)
        if bias is not None:
            result += _along_channels(bias, wide)
        return result.to(values.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, weight, mean, scale, counts = context.saved_tensors
        gradient = _wide(gradient)
        normalized = (_wide(values) - mean) * scale
        of_bias = gradient.sum(_axes(values))  # (channels,)
        of_weight = (gradient * normalized).sum(_axes(values))

        of_values = None
        if context.needs_input_grad[0]:
            means = context.add_up(torch.stack([of_bias, of_weight]).double()) / counts  # (2, channels)
            through_mean, through_variance = (_along_channels(part, gradient) for part in means)
            # A filler's values are no part of the moments.
            if context.is_counted:
                gradient = gradient - through_mean - normalized * through_variance
            of_values = gradient * (scale if weight is None else scale * _along_channels(weight, gradient))

        _, needs_weight, needs_bias, *_ = context.needs_input_grad
        return of_values, of_weight if needs_weight else None, of_bias if needs_bias else None, None, None, None, None


def _axes(values: torch.Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _wide(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _along_channels(vector: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return vector.to(values.dtype).view(-1, *[1] * (values.dim() - 2))
