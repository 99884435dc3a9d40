"""Frozen weights that are stored in half precision or in NF4, and compute as if they were float32.

Only storage and communication are downcast. Each layer upcasts its weights when it is called, so activations keep the
dtype that they would have had, and every backend gives the same results.

Autograd would save each upcast matrix until the backward pass, which is the float32 copy of the model all over again.
Linear layers therefore use a custom operator that saves the stored matrix, and upcasts it again in the backward pass.
It is an operator, and not an autograd function, so that a compiled graph takes it as one node. Experts run
their own code, under hooks that save the stored weights.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import register_flop_formula

from accel.checkpoint.quantized import packing
from accel.checkpoint.tensors import Catalog, TensorInfo, is_shape_only, plain_name, read_whole, shape_only
from accel.common import devices, nf4
from accel.transforms.patching import replace_forward

_default: ContextVar[str | None] = ContextVar("frozen_dtype", default=None)


def default_frozen_dtype(device: torch.device) -> str:
    """Return the `frozen_dtype` for a model that is being built and leaves it unset."""
    return _default.get() or ("auto" if devices.is_gpu(device) else "float32")


@contextmanager
def frozen_by_default(frozen_dtype: str) -> Iterator[None]:
    """Override the default `frozen_dtype`, so that a run keeps its first default on whichever device it resumes."""
    token = _default.set(frozen_dtype)
    try:
        yield
    finally:
        _default.reset(token)


def set_dtype(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Cast a parameter in place; `nf4.PACKED` quantizes it. One whose loading is deferred stays without values."""
    values = parameter.data
    if values.dtype == dtype:
        return
    info = TensorInfo(nf4.packed_shape(values.shape) if dtype == nf4.PACKED else tuple(values.shape), dtype)
    if values.is_meta:
        parameter.data = values.new_empty(info.shape, dtype=dtype)
    elif is_shape_only(values):
        parameter.data = shape_only(info.shape, dtype)
    elif dtype == nf4.PACKED:  # on the host, so that the codes are the same for every device
        flat = values.to(devices.HOST).reshape(-1)
        parameter.data = read_whole(info, packing(lambda start, stop: flat[start:stop])).to(values.device)
    else:
        parameter.data = values.to(dtype)


def hold_downcast(model: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype]) -> None:
    """Give these frozen parameters their dtypes, and have their layers upcast them in the forward pass."""
    for parameter, dtype in dtypes.items():
        set_dtype(parameter, dtype)
    for layer in model.modules():
        names = [name for name, parameter in layer._parameters.items() if parameter in dtypes]
        if names:
            layer.cast_names = tuple(names)  # type: ignore[assignment]
            replace_forward(layer, _upcasting_forward(layer, names))


def packed_names(model: nn.Module, catalog: Catalog) -> list[str]:
    """Return the names of the weights in NF4. `catalog` is the whole model's, since a shard has another shape."""
    layers = model.named_modules()
    names = [f"{path}.{key}".lstrip(".") for path, layer in layers for key in vars(layer).get("cast_names", ())]
    held = map(plain_name, names)
    return [name for name in held if name in catalog.tensors and nf4.is_packed(catalog[name])]


def upcast(weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a frozen weight in `dtype`, or else at least in float32."""
    if weight.dtype == nf4.PACKED:
        unpacked: torch.Tensor = nf4.unpack(weight, dtype or torch.float32)
        return unpacked
    return weight.to(dtype or torch.promote_types(weight.dtype, torch.float32))


def _upcasting_forward(layer: nn.Module, names: list[str]) -> Callable[..., Any]:
    forward = type(layer).forward
    if "weight" in names:
        if forward is nn.Linear.forward:
            return _linear
        if type(layer).__name__ == "Conv1D":  # GPT-2's linear layer
            return _transposed_linear
        if forward is nn.Embedding.forward:
            return _embedding
    return _with_upcast_weights


def _with_upcast_weights(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_with_weights(layer, None, *args, **kwargs)


def _linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if layer.weight.dtype == nf4.PACKED:
        return _project_packed(layer, inputs, is_transposed=False)
    return _project(inputs, layer.weight, layer.bias)


def _transposed_linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if layer.weight.dtype == nf4.PACKED:
        return _project_packed(layer, inputs, is_transposed=True)
    return _project(inputs, layer.weight.t(), layer.bias)


def _embedding(layer: Any, tokens: torch.Tensor) -> torch.Tensor:
    return nn.Embedding.forward(layer, tokens).float()


def call_with_weights(layer: Any, dtype: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    """Run the class's `forward` with the weights in the layer's `cast_names` in `dtype`, or else at least float32."""
    weights = {name: getattr(layer, name) for name in layer.cast_names}
    packed = [name for name, weight in weights.items() if weight.dtype == nf4.PACKED]
    cast = {name: upcast(weight, dtype) for name, weight in weights.items()}
    cast |= {name: cast[name].narrow(-1, *_columns_of(layer, weights[name])) for name in packed}
    stacks = [name for name, w in weights.items() if w.dim() == 3 and w.is_contiguous() and not w.requires_grad]
    widened = [name for name in weights if name in (*packed, *stacks) and cast[name].itemsize > weights[name].itemsize]
    copies = [(weights[name], cast[name]) for name in widened]
    for name, weight in cast.items():
        put_weight(layer, name, weight)
    try:
        if copies and torch.is_grad_enabled():
            return _call_saving_stored(layer, copies, args, kwargs)
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        for name, weight in weights.items():
            put_weight(layer, name, weight)


def put_weight(layer: Any, name: str, weight: torch.Tensor) -> None:
    """Set a weight in a way that `torch.compile` can trace. FairScale's views are attributes that hide parameters."""
    if name in layer.__dict__:
        object.__setattr__(layer, name, weight)
    else:
        layer._parameters[name] = weight


def _project(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if torch.is_autocast_enabled(inputs.device.type):  # it multiplies in a half type anyway
        return F.linear(inputs, weight, bias)
    product: torch.Tensor = _upcast_linear(inputs.float(), weight)
    return product if bias is None else product + bias


@torch.library.custom_op("accel::upcast_linear", mutates_args=())
def _upcast_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """From (..., in) and (out, in) to (..., out)."""
    return F.linear(inputs, weight.to(inputs.dtype)).contiguous()


@_upcast_linear.register_fake
def _upcast_linear_fake(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]))


def _keep_weight(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
    (weight,) = ctx.saved_tensors
    return _upcast_linear(gradient, weight.t()), None


_upcast_linear.register_autograd(_backward, setup_context=_keep_weight)


@register_flop_formula(torch.ops.accel.upcast_linear)
def _flops(inputs_shape: torch.Size, weight_shape: torch.Size, **unused: Any) -> int:
    return 2 * torch.Size(inputs_shape).numel() * weight_shape[0]


# Weights in NF4.


def _columns_of(layer: Any, packed: torch.Tensor) -> tuple[int, int]:
    """Return the first of the weight's columns that count, and their number. A rank's may begin within a block."""
    columns: tuple[int, int] = getattr(layer, "packed_columns", None) or (0, nf4.weight_shape(packed)[-1])
    return columns


def _project_packed(layer: Any, inputs: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    inputs = inputs.to(devices.autocast_dtype(inputs.device) or torch.float32)
    product: torch.Tensor = _packed_linear(inputs, layer.weight, *_columns_of(layer, layer.weight), is_transposed)
    return product if layer.bias is None else product + layer.bias.to(product.dtype)


@torch.library.custom_op("accel::packed_linear", mutates_args=())
def _packed_linear(
    inputs: torch.Tensor, packed: torch.Tensor, first: int, columns: int, is_transposed: bool
) -> torch.Tensor:
    """From (..., in) to (..., out). The weight's `columns` are `in`, or `out` if it is transposed."""
    weight = upcast(packed, inputs.dtype).narrow(1, first, columns)
    return F.linear(inputs, weight.t() if is_transposed else weight).contiguous()


@_packed_linear.register_fake
def _packed_linear_fake(
    inputs: torch.Tensor, packed: torch.Tensor, first: int, columns: int, is_transposed: bool
) -> torch.Tensor:
    return inputs.new_empty((*inputs.shape[:-1], columns if is_transposed else packed.shape[0]))


def _keep_packed(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, packed, ctx.first, ctx.columns, ctx.is_transposed = inputs
    ctx.save_for_backward(packed)


def _packed_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (packed,) = ctx.saved_tensors
    return _packed_linear(gradient, packed, ctx.first, ctx.columns, not ctx.is_transposed), None, None, None, None


_packed_linear.register_autograd(_packed_backward, setup_context=_keep_packed)


@register_flop_formula(torch.ops.accel.packed_linear)
def _packed_flops(inputs_shape: torch.Size, *unused: Any, out_shape: torch.Size, **others: Any) -> int:
    return 2 * torch.Size(inputs_shape).numel() * out_shape[-1]


# Layers with a forward pass of their own, such as a mixture's experts.


@torch.compiler.disable
def _call_saving_stored(
    layer: Any, weights: list[tuple[torch.Tensor, torch.Tensor]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the class's `forward`. `weights` are (stored, upcast), and autograd saves the first for the second."""
    with torch._C.DisableTorchFunction():  # a pipeline's stage would record the storages, and can't send them
        stored_by_storage = {copy.untyped_storage(): stored for stored, copy in weights}
    # Hooks don't nest, so those around the layer, such as a checkpoint's, are called from here.
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)

    def keep(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if (stored := stored_by_storage.get(tensor.untyped_storage())) is not None:
            view = (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            return partial(_upcast_view, stored, tensor.dtype, *view)
        return partial(outer[1], outer[0](tensor)) if outer else tensor.detach().detach

    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, operator.call):
            return type(layer).forward(layer, *args, **kwargs)
    finally:
        stored_by_storage.clear()  # the graph keeps its hooks


def _upcast_view(
    stored: torch.Tensor, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], offset: int
) -> torch.Tensor:
    """Return a view of the upcast weight. Only the rows that it covers are upcast, such as one expert's."""
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    columns = nf4.weight_shape(stored)[-1]
    rows = stored.flatten(0, -2)[offset // columns : last // columns + 1]
    return upcast(rows, dtype).as_strided(shape, stride, offset % columns)
