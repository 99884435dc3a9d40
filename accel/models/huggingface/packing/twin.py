"""A copy of a model that computes as it does, with random weights that take next to no memory or time.

Whether packing is exact depends on a model's code and not on its weights. Those may be unread, sharded or absent, and
may hide a difference, as an adapter that starts at zero does. The twin's are the same on every rank.

A large matrix of the twin is a view of one short vector, and a product with it goes through a few of its rows and
columns. That is as good a function of each token as any, and is as quick for the largest model as for a small one.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel.common import devices
from accel.common.randomness import preserved_randomness
from accel.models import frozen
from accel.models.huggingface import configuration
from accel.models.huggingface.head import Head
from accel.models.huggingface.loading import quietly

_MOST_DENSE_ELEMENTS = 2**16
_RANK = 16


def make_twin(model: Any, head: Head | None, seed: int) -> Any:
    """In evaluation mode. Run it under `running_twin`."""
    generator = torch.Generator().manual_seed(seed)
    copies: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        copies[id(parameter)] = nn.Parameter(_stand_in(name, parameter.shape, generator), requires_grad=False)
    for name, buffer in model.named_buffers():
        copies[id(buffer)] = _copy_of_buffer(name, buffer, generator)
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and id(value) not in copies:  # a table, or state from an earlier pass
                copies[id(value)] = _copy_of_buffer(name, value.detach(), generator)
    twin = copy.deepcopy(model, copies).eval()

    for module in twin.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, partial) and forward.func.__module__ == frozen.__name__:
            del module.forward  # the twin's weights are all float32
    for _, part in configuration.parts(twin.config):
        part._experts_implementation = "eager"  # the others multiply by all experts' weights at once
    if head is not None:
        _narrow(twin.get_submodule(head.layer), generator)
    return twin


@contextmanager
def running_twin() -> Iterator[None]:
    """On the host and in full float32, whatever the run has asked for, and with no effect on its random numbers."""
    with ExitStack() as contexts:
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            contexts.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        contexts.enter_context(preserved_randomness(devices.HOST))
        contexts.enter_context(torch.autocast(devices.HOST.type, enabled=False))
        with devices.HOST, torch.no_grad(), quietly(), _ThinProducts():
            yield


def _stand_in(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    if len(shape) < 2:
        return 0.3 * torch.randn(shape, generator=generator) + name.endswith("weight")
    spread = max(shape[-1], 1) ** -0.5
    if shape.numel() <= _MOST_DENSE_ELEMENTS:
        return spread * torch.randn(shape, generator=generator)
    return (spread * torch.randn(sum(shape), generator=generator)).as_strided(shape, [1] * len(shape))


def _copy_of_buffer(name: str, buffer: Tensor, generator: torch.Generator) -> Tensor:
    if not buffer.is_meta:
        return buffer.to(devices.HOST, copy=True)
    if buffer.is_floating_point():
        return torch.rand(buffer.shape, generator=generator)
    if name.endswith("position_ids"):
        return torch.arange(buffer.shape[-1]).expand(buffer.shape)
    return torch.zeros(buffer.shape, dtype=buffer.dtype)


def _narrow(output_layer: Any, generator: torch.Generator) -> None:
    """The chunked head multiplies by the weight itself, so here the layer reads only a few of the features."""
    width = output_layer.weight.shape[1]
    kept = min(width, _RANK)
    for name, layer in output_layer.named_modules():
        if isinstance(layer, nn.Linear) and "lora_B" not in name:
            weight = torch.randn(layer.weight.shape[0], kept, generator=generator) / math.sqrt(kept)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    output_layer.register_forward_pre_hook(lambda module, args: (args[0][..., :kept], *args[1:]))


class _ThinProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and function is F.linear and _is_view_of_vector(args[1]):
            return _thin_product(*args)
        if not kwargs and function is torch.addmm and _is_view_of_vector(args[2]):  # GPT-2's linear layer
            return _thin_product(args[1], args[2].t(), args[0])
        return function(*args, **kwargs or {})


def _is_view_of_vector(weight: Tensor) -> bool:
    return weight.stride() == (1, 1) and min(weight.shape) > _RANK


def _thin_product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    few = F.linear(inputs, weight[:_RANK].contiguous()) * math.sqrt(weight.shape[1] / _RANK)
    return F.linear(few, weight[:, :_RANK].contiguous(), bias)
