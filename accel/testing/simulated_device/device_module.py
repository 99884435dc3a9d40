"""`torch.sim`, the counterpart of `torch.cuda`."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from accel.testing.simulated_device.memory import NAME
from accel.testing.simulated_device.reads import note_read

GENERATOR = torch.Generator()
TOTAL_MEMORY = 16 << 30

_DEVICE_NAME = "Simulated device"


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


def install() -> None:
    _setup_privateuseone_for_python_backend(NAME, _module())
    # What only a backend written in C++ can give torch.
    torch.accelerator.synchronize = _synchronize
    torch.accelerator.memory_stats = _no_statistics
    torch.accelerator.memory.memory_stats = _no_statistics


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
