"""The device's kernels: each checks its arguments as CUDA would, and runs the CPU's kernel over the same memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common.devices import HOST
from accel.testing.simulated_device.runtime import (
    CPU_KERNEL,
    GENERATOR,
    NAME,
    as_device,
    as_host,
    is_on_device,
    note_read,
    point_at,
    resize_storage,
)

aten = torch.ops.aten

_AUTOCAST_TO_HALF = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"),
    *("conv1d", "conv2d", "scaled_dot_product_attention"),
)
_AUTOCAST_TO_FLOAT = ("layer_norm", "softmax.int", "log_softmax.int", "cross_entropy_loss", "nll_loss", "mse_loss")

# These return a Python value, or a tensor whose shape depends on the values.
_READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}

_libraries: list[torch.library.Library] = []  # kernels stay registered only while their library lives


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in _kernels().items():
        library.impl(name, kernel, "PrivateUse1")
    library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    for name in _AUTOCAST_TO_HALF + _AUTOCAST_TO_FLOAT:
        library.impl(name, partial(_autocast, _operator(name), name in _AUTOCAST_TO_HALF), "AutocastPrivateUse1")
    other_operations = torch.library.Library("_", "IMPL")
    other_operations.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend([library, other_operations])


def _kernels() -> dict[str, Callable[..., Any]]:
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name.removeprefix("aten::") for name in with_cpu_kernel if name.startswith("aten::")]
    kernels: dict[str, Callable[..., Any]] = {}
    for name in [*names, "convolution", "convolution_backward"]:
        op = _operator(name)
        is_layout_only = op.is_view or name.startswith(("set_.source", "is_set_to"))
        kernels[name] = partial(_run_in_place if is_layout_only else _run_on_host, op)
    return kernels | {
        "_copy_from": _copy_from,
        "_to_copy": _to_copy,
        "resize_": _resize,
        "record_stream": lambda tensor, stream: None,
        "_has_compatible_shallow_copy_type": _can_assign_data,
    }


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    _check_devices(op, args, kwargs)
    if _reads_values(op, args):
        note_read()
    # By the id of each CPU stand-in, the device tensor. The stand-in is kept too, so that its id isn't used again.
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def lower(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [lower(item) for item in value]
        if is_on_device(value):
            host = as_host(value)
            originals[id(host)] = value, host
            return host
        return HOST if isinstance(value, torch.device) else value

    def lift(host: torch.Tensor) -> torch.Tensor:
        if id(host) not in originals:
            return as_device(host)
        tensor = originals[id(host)][0]
        if host.shape != tensor.shape:  # an `out` argument that the kernel resized
            point_at(tensor, host)
        return tensor

    function = op.overloadpacket if _has_number_for_tensor(op, args) else op
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _drawing_from_device() if is_random else nullcontext():
        result = function(*lower(args), **{name: lower(value) for name, value in kwargs.items()})
    return tree_map_only(torch.Tensor, lift, result)


def _has_number_for_tensor(op: Any, args: tuple[Any, ...]) -> bool:
    """A tensor that torch made of a number reaches Python as the number, and needs the overload that takes one."""
    pairs = zip(op._schema.arguments, args, strict=False)
    return any(isinstance(value, Number) and str(argument.type) == "Tensor" for argument, value in pairs)


def _reads_values(op: Any, args: tuple[Any, ...]) -> bool:
    name = op._schema.name.removeprefix("aten::")
    if name == "index":
        return any(is_on_device(index) and index.dtype == torch.bool for index in tree_leaves(args[1]))
    return name in _READING


def _check_devices(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    schema = op._schema
    names = [argument.name for argument in schema.arguments]
    for name, value in (dict(zip(names, args, strict=False)) | kwargs).items():
        if name == "indices" and schema.name.startswith(("aten::index", "aten::_index_put")):
            continue
        for leaf in value if isinstance(value, list | tuple) else [value]:
            is_host_tensor = isinstance(leaf, torch.Tensor) and not is_on_device(leaf)
            if is_host_tensor and (leaf.dim() or name in _written_arguments(schema)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, "
                    f"but {op} got {NAME} tensors and '{name}' on {leaf.device}."
                )
            if isinstance(leaf, torch.Generator):
                raise RuntimeError(f"Expected a '{NAME}' generator for {op}, but found one on {leaf.device}.")


def _written_arguments(schema: Any) -> list[str]:
    return [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]


@contextmanager
def _drawing_from_device() -> Iterator[None]:
    """CPU kernels draw from the default generator, so lend it the device's state."""
    saved = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def _run_in_place(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For views and the like, whose CPU kernels touch sizes and strides but no data."""
    return op.redispatch(CPU_KERNEL, *args, **kwargs)


def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if is_on_device(source) and not is_on_device(target):
        note_read()
    host_source = as_host(source) if is_on_device(source) else source
    host_target = as_host(target) if is_on_device(target) else target
    host_target.copy_(host_source)
    return target


def _to_copy(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    """Always blocking: otherwise torch would ask for page-locked memory."""
    return aten._to_copy.default.redispatch(CPU_KERNEL, tensor, **options | {"non_blocking": False})


def _resize(tensor: torch.Tensor, size: list[int], **options: Any) -> torch.Tensor:
    if list(tensor.shape) == list(size) and options.get("memory_format") is None:
        return tensor
    needed = int(tensor.storage_offset() + torch.Size(size).numel()) * tensor.element_size()
    if needed > tensor.untyped_storage().nbytes():
        resize_storage(tensor.untyped_storage(), needed)
    return aten.resize_.default.redispatch(CPU_KERNEL, tensor, size, **options)


def _can_assign_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """`tensor.data = data` may move a dense tensor between the CPU and the device, as it may with CUDA."""
    return all(t.device.type in (NAME, HOST.type) and t.layout == torch.strided for t in (tensor, data))


def _autocast(op: Any, is_lowered: bool, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME) if is_lowered else torch.float32

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_eligible = is_on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    autocast_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
    with torch._C._ExcludeDispatchKeyGuard(autocast_key):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)
