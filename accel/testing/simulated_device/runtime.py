"""The device's runtime: its memory, and `torch.sim`, the counterpart of `torch.cuda`."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from accel.common.devices import HOST

NAME = "sim"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
GENERATOR = torch.Generator()
TOTAL_MEMORY = 16 << 30

_DEVICE_NAME = "Simulated device"


def install() -> None:
    _setup_privateuseone_for_python_backend(NAME, _module())
    # What only a backend written in C++ can give torch.
    torch.accelerator.synchronize = _synchronize
    torch.accelerator.memory_stats = _no_statistics
    torch.accelerator.memory.memory_stats = _no_statistics
    torch.serialization.register_package(0, lambda storage: None, _load_storage)
    torch.UntypedStorage.resize_ = resize_storage  # type: ignore[assignment, method-assign]
    torch.UntypedStorage.clone = _clone_storage  # type: ignore[method-assign]


# Memory. A device storage points into a CPU storage, which it keeps alive as its attribute `host`.


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def as_device(host: torch.Tensor) -> torch.Tensor:
    """Return a device tensor over the same memory."""
    empty = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return point_at(empty, host)


def as_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor over the same memory."""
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


def _clone_storage(storage: Any, on_host: Any = torch.UntypedStorage.clone) -> Any:
    """For `deepcopy`, which would otherwise ask for an allocator that the device lacks, and crash."""
    return _device_storage(on_host(storage.host)) if storage.device.type == NAME else on_host(storage)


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


# Counting the times that the host reads the device, at each of which a real one would have to empty its queue.


_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))

_open_logs: dict[int, list[str]] = {}


@contextmanager
def counting_reads() -> Iterator[list[str]]:
    """Yield a list that gets the `file:line` of each read during the block, on any thread."""
    places: list[str] = []
    _open_logs[id(places)] = places
    try:
        yield places
    finally:
        del _open_logs[id(places)]


def note_read() -> None:
    if not _open_logs:
        return
    callers = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_NOT_CALLERS)]
    place = f"{callers[-1].filename}:{callers[-1].lineno}" if callers else "torch's own thread"
    for places in _open_logs.values():
        places.append(place)


# The module `torch.sim`.


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _synchronize(*args: Any, **kwargs: Any) -> None:
    note_read()


class Event:
    wait = _nothing
    synchronize = _synchronize

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds."""
        return (end.seconds - self.seconds) * 1e3


class Stream(torch.Stream):
    wait_stream = wait_event = __enter__ = __exit__ = _nothing  # type: ignore[assignment]
    synchronize = _synchronize

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stream":
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[call-overload]
        return super().__new__(cls, 0, 0, device_type)

    def record_event(self, event: Any = None) -> Any:
        return event or Event()


def _no_statistics(*args: Any, **kwargs: Any) -> Any:
    return {}


def _properties(device: Any = None) -> SimpleNamespace:
    index = getattr(device, "index", device) or 0
    return SimpleNamespace(name=_DEVICE_NAME, total_memory=TOTAL_MEMORY, uuid=f"{NAME}-{index}")


def _module() -> SimpleNamespace:
    return SimpleNamespace(
        _initialized=True,  # torch.utils.checkpoint keeps the generator's state only if this is set
        _is_in_bad_fork=lambda: False,
        is_initialized=lambda: True,
        is_available=lambda: True,
        device_count=lambda: int(os.environ.get("ACCEL_SIMULATED_DEVICES", 8)),
        current_device=lambda: 0,
        set_device=_nothing,
        device=lambda device: nullcontext(),
        get_device_name=lambda device=None: _DEVICE_NAME,
        get_device_properties=_properties,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        default_stream=Stream,
        stream=lambda stream: nullcontext(),
        set_stream=_nothing,
        synchronize=_synchronize,
        empty_cache=_nothing,
        manual_seed=GENERATOR.manual_seed,
        manual_seed_all=GENERATOR.manual_seed,
        get_rng_state=lambda device=None: GENERATOR.get_state(),
        set_rng_state=lambda state, device=None: GENERATOR.set_state(state),
    )
