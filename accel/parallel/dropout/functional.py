"""torch's forms of dropout, each with its own signature, on masks from `noise_for`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from accel.common import devices
from accel.parallel.dropout.noise import noise_for
from accel.parallel.dropout.passes import Pass, current

# SELU's limit for low inputs is minus this.
_SATURATION = 1.7580993408473766


def pass_for(rate: float, *tensors: torch.Tensor | None) -> Pass | None:
    """The running pass, if a mask at this rate on these tensors is for it to draw, and not for torch."""
    forward = current.forward
    if forward is None or not 0 < rate < 1:
        return None
    if torch.compiler.is_compiling():
        return forward
    # An autograd function may run its code again in its backward pass, and count on torch's generator for that.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_function or not all(tensor is None or _is_plain(tensor) for tensor in tensors):
        forward.plan.uses_generator = True
        forward.plan.warn([forward.scopes[-1].running_module()])
        return None
    return forward


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not hasattr(tensor, "placements")


def dropped(
    forward: Pass,
    tensor: torch.Tensor,
    shape: list[int],
    rate: float,
    inplace: bool = False,
    is_attention: bool = False,
) -> torch.Tensor:
    scale = 1 / (1 - rate)
    if devices.is_host(tensor.device):
        noise = noise_for(forward, tensor, shape, rate, scale, tensor.dtype, is_attention)
        return tensor.mul_(noise) if inplace else tensor * noise
    # As in torch's own kernel for a device, the backward pass keeps a byte for each element.
    mask = noise_for(forward, tensor, shape, rate, 1.0, torch.bool, is_attention)
    return tensor.mul_(mask).mul_(scale) if inplace else tensor * mask * scale


def _alpha_dropped(forward: Pass, tensor: torch.Tensor, shape: list[int], rate: float, inplace: bool) -> torch.Tensor:
    """What is dropped saturates, and the whole is scaled and shifted back to its mean and variance."""
    scale = ((1 - rate) * (1 + rate * _SATURATION**2)) ** -0.5
    mask = noise_for(forward, tensor, shape, rate, 1.0, tensor.dtype)
    shift = (mask - 1 + rate) * (_SATURATION * scale)
    return tensor.mul_(mask * scale).add_(shift) if inplace else tensor * (mask * scale) + shift


def _mask_shape(tensor: torch.Tensor, spread: str) -> list[int] | None:
    """`None` for a tensor that torch refuses."""
    shape = list(tensor.shape)
    if spread == "elements":
        return shape
    if len(shape) not in {"1d": (2, 3), "3d": (4, 5)}.get(spread, range(2, 65)):
        return None
    is_unbatched = (spread, len(shape)) in (("1d", 2), ("3d", 4))
    drawn = 1 if is_unbatched else 2
    return shape[:drawn] + [1] * (len(shape) - drawn)


def _functional(
    spread: str,
    is_alpha: bool,
    input: torch.Tensor,
    p: float = 0.5,
    training: bool | None = None,
    inplace: bool = False,
) -> torch.Tensor | None:
    is_training = not is_alpha if training is None else training  # as the defaults of torch's functions are
    shape = _mask_shape(input, spread) if is_training and not input.is_nested else None
    forward = None if shape is None else pass_for(p, input)
    if forward is None or shape is None:
        return None
    if is_alpha:
        return _alpha_dropped(forward, input, shape, p, inplace)
    return dropped(forward, input, shape, p, inplace)


def _builtin(
    spread: str, is_alpha: bool, inplace: bool, input: torch.Tensor, p: float, train: bool
) -> torch.Tensor | None:
    return _functional(spread, is_alpha, input, p, train, inplace)


def _native(input: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor] | None:
    forward = None if train is False else pass_for(p, input)
    if forward is None:
        return None
    mask = noise_for(forward, input, list(input.shape), p, 1.0, torch.bool)
    return input * mask / (1 - p), mask


DROPOUTS: dict[Any, Callable[..., Any]] = {
    F.dropout: partial(_functional, "elements", False),
    F.dropout1d: partial(_functional, "1d", False),
    F.dropout2d: partial(_functional, "channels", False),
    F.dropout3d: partial(_functional, "3d", False),
    F.alpha_dropout: partial(_functional, "elements", True),
    F.feature_alpha_dropout: partial(_functional, "channels", True),
    torch.dropout: partial(_builtin, "elements", False, False),
    torch.dropout_: partial(_builtin, "elements", False, True),
    torch.feature_dropout: partial(_builtin, "channels", False, False),
    torch.feature_dropout_: partial(_builtin, "channels", False, True),
    torch.alpha_dropout: partial(_builtin, "elements", True, False),
    torch.alpha_dropout_: partial(_builtin, "elements", True, True),
    torch.feature_alpha_dropout: partial(_builtin, "channels", True, False),
    torch.feature_alpha_dropout_: partial(_builtin, "channels", True, True),
    torch.native_dropout: _native,
}
"""What stands in for each of torch's functions. It returns `None` to leave a call to torch."""
