"""What FairScale's FSDP needs to run on the CPU, where it assumes CUDA streams and NCCL.

The stand-ins are visible to FairScale's own modules alone: `torch.cuda` and `torch.Tensor` stay as they are.
"""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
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


class _TorchWithoutStreams:
    def __init__(self) -> None:
        stream = _Stream(device=devices.HOST)
        self.cuda = SimpleNamespace(
            is_available=lambda: True,  # or FairScale leaves its table of streams empty, and then looks in it
            Stream=lambda: stream,
            current_stream=lambda: stream,
            stream=lambda stream: nullcontext(),
            synchronize=lambda: None,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class NoStreams(TorchFunctionMode):
    """Within this context, the tensor methods that only make sense on CUDA do nothing."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.record_stream, torch.Tensor.cuda):
            return args[0]
        return function(*args, **kwargs or {})


_MODULES: tuple[Any, Any] = (fully_sharded_data_parallel, reduce_scatter_bucketer)
_AS_SHIPPED = _MODULES[0].enable_nccl_base_collectives


def adapt_fairscale(device: torch.device) -> None:
    """Adapt FairScale to the CPU, or put it back as shipped for any other device."""
    is_host = devices.is_host(device)
    _MODULES[0].torch = _TorchWithoutStreams() if is_host else torch
    for module in _MODULES:  # Gloo refuses the two-dimensional reduce-scatter, so take the list-based collectives
        module.enable_nccl_base_collectives = _AS_SHIPPED and not is_host
