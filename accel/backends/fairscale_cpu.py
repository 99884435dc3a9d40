"""Shims that let FairScale's FSDP run on any device, the CPU included, though it names CUDA and assumes NCCL.

The shims are visible to FairScale's own modules alone: `torch.cuda` and `torch.Tensor` stay as they are.
"""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from fairscale.internal import reduce_scatter_bucketer
from fairscale.nn.data_parallel import fully_sharded_data_parallel
from torch.overrides import TorchFunctionMode

from accel.common import devices


class _Stream(torch.Stream):
    """Work on the CPU is done when its call returns, so there is nothing to wait for."""

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


def _host_streams() -> SimpleNamespace:
    stream = _Stream(device=devices.HOST)
    return SimpleNamespace(
        is_available=lambda: True,  # or FairScale leaves its table of streams empty, and then looks in it
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=lambda stream: nullcontext(),
        synchronize=lambda: None,
    )


class _TorchOn:
    """The module `torch`, in which `cuda` is the module of the given device."""

    def __init__(self, device: torch.device) -> None:
        self.cuda = _host_streams() if devices.is_host(device) else torch.get_device_module(device)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class NoStreams(TorchFunctionMode):
    """Within this context, the tensor methods that only make sense on a device do nothing."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.record_stream, torch.Tensor.cuda):
            return args[0]
        return function(*args, **kwargs or {})


_MODULES: tuple[Any, Any] = (fully_sharded_data_parallel, reduce_scatter_bucketer)
_AS_SHIPPED = _MODULES[0].enable_nccl_base_collectives


def adapt_fairscale(device: torch.device) -> None:
    """Have FairScale use this device's streams, and collectives that the job's backend has."""
    _MODULES[0].torch = _TorchOn(device)

    # Gloo refuses the two-dimensional reduce-scatter, of a GPU's tensors too. It has the one that takes a list.
    is_through_host = devices.is_host(devices.collective_device() if dist.is_initialized() else device)
    for module in _MODULES:
        module.enable_nccl_base_collectives = _AS_SHIPPED and not is_through_host
