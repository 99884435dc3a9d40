"""The device's memory. A device storage points into a CPU storage, which it keeps alive as its attribute `host`."""

from typing import Any

import torch

from accel.common.devices import HOST

NAME = "sim"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def as_device(host: torch.Tensor) -> torch.Tensor:
    """A device tensor over the same memory."""
    empty = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return point_at(empty, host)


def as_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same memory."""
    storage: Any = tensor.untyped_storage()
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError(f"A {NAME} tensor of shape {list(tensor.shape)} is used, but its storage has been freed.")
    memory = storage.host if tensor.numel() else torch.UntypedStorage(0)
    return _set_storage(torch.empty(0, dtype=tensor.dtype, device=HOST), memory, like=tensor)


def point_at(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Give a device tensor the memory and the layout of a CPU tensor."""
    return _set_storage(tensor, _device_storage(host.untyped_storage()), like=host)


def resize_storage(storage: Any, nbytes: int) -> Any:
    """Stands in for `UntypedStorage.resize_`, which a backend written in Python can't otherwise supply."""
    if storage.device.type != NAME:
        return torch._C.StorageBase.resize_(storage, nbytes)  # type: ignore[attr-defined]
    host = torch.UntypedStorage(nbytes)
    kept = min(nbytes, storage.nbytes())
    host[:kept].copy_(storage.host[:kept])
    # One side of a swap must be empty.
    storage._swap_data_ptr_(_device_storage(torch.UntypedStorage(0)))
    storage._swap_data_ptr_(_device_storage(host))
    storage.host = host
    return storage


def install() -> None:
    torch.serialization.register_package(0, lambda storage: None, _load_storage)
    torch.UntypedStorage.resize_ = resize_storage  # type: ignore[assignment, method-assign]


def _device_storage(host: Any) -> Any:
    storage: Any = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host
    return storage


def _load_storage(host: Any, location: str) -> Any:
    """For `torch.load`, which would otherwise ask for an allocator that the device lacks."""
    return _device_storage(host) if location.startswith(NAME) else None


def _set_storage(tensor: torch.Tensor, storage: Any, like: torch.Tensor) -> torch.Tensor:
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return set_.redispatch(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())
