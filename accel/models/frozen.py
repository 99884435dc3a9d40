"""Frozen weights that are held in a half type, and compute as if they were float32.

Only storage and communication get narrower. Each layer widens its weights when it is called, so activations keep the
type that they would have had, and every backend gives the same results.

Autograd would keep each widened matrix until the backward pass, which is the float32 copy of the model all over again.
Linear layers therefore multiply through an operator that keeps the narrow matrix, and widens it once more on the way
back. It is an operator, and not an autograd function, so that a captured or compiled graph keeps its gradient.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import register_flop_formula


def narrow(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """A parameter that a backend has left unread is one element in the shape of many, and stays so."""
    values = parameter.data
    if values.numel() > 1 and not any(values.stride()):
        parameter.data = values.new_zeros((), dtype=dtype).expand(values.shape)
    else:
        parameter.data = values.to(dtype)


def hold_narrow(model: nn.Module, parameters: Collection[nn.Parameter], dtype: torch.dtype) -> None:
    """Give these frozen parameters the type, and have their layers widen them in the forward pass."""
    chosen = set(parameters)
    for parameter in chosen:
        narrow(parameter, dtype)
    for layer in model.modules():
        names = [name for name, parameter in layer._parameters.items() if parameter in chosen]
        if names:
            layer.forward = _widening_forward(layer, names)


def _widening_forward(layer: nn.Module, names: list[str]) -> Callable[..., Any]:
    """It takes the place of `forward`, since hooks would not run again when a block is recomputed."""
    forward = type(layer).forward
    if "weight" in names:
        if forward is nn.Linear.forward:
            return partial(_linear, layer)
        if type(layer).__name__ == "Conv1D":  # GPT-2's linear layer
            return partial(_transposed_linear, layer)
        if forward is nn.Embedding.forward:
            return partial(_embedding, layer)
    return partial(_with_wide_weights, layer, names)


def _linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return _project(inputs, layer.weight, layer.bias)


def _transposed_linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return _project(inputs, layer.weight.t(), layer.bias)


def _embedding(layer: Any, tokens: torch.Tensor) -> torch.Tensor:
    return nn.Embedding.forward(layer, tokens).float()


def _with_wide_weights(layer: nn.Module, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    # An instance's own attribute hides a parameter of that name. FairScale keeps its views there too.
    attributes = vars(layer)
    hidden = {name: attributes[name] for name in names if name in attributes}
    attributes.update({name: getattr(layer, name).float() for name in names})
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        for name in names:
            del attributes[name]
        attributes.update(hidden)


def _project(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if torch.is_autocast_enabled(inputs.device.type):  # it multiplies in a half type anyway
        return F.linear(inputs, weight, bias)
    product: torch.Tensor = _widened_linear(inputs.float(), weight)
    return product if bias is None else product + bias


@torch.library.custom_op("accel::widened_linear", mutates_args=())
def _widened_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """From (..., in) and (out, in) to (..., out)."""
    return F.linear(inputs, weight.to(inputs.dtype)).contiguous()


@_widened_linear.register_fake
def _outline(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]))


def _keep_weight(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
    (weight,) = ctx.saved_tensors
    return _widened_linear(gradient, weight.t()), None


_widened_linear.register_autograd(_backward, setup_context=_keep_weight)


@register_flop_formula(torch.ops.accel.widened_linear)
def _flops(inputs_shape: torch.Size, weight_shape: torch.Size, **unused: Any) -> int:
    return 2 * torch.Size(inputs_shape).numel() * weight_shape[0]
