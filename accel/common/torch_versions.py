"""What differs between the releases of torch that accel supports, from 2.11 on.

Each function looks for the feature, and not at the version's number, so that vendors' builds and nightlies work too.
"""

import inspect
from functools import cache
from types import SimpleNamespace
from typing import Any


def elastic_agent_options(shutdown_timeout: int) -> dict[str, Any]:
    """Keywords for `LaunchConfig`. In 2.11 the agent gives its ranks a fixed 30 seconds to end."""
    from torch.distributed.launcher.api import LaunchConfig

    if _takes(LaunchConfig, "shutdown_timeout"):
        return {"shutdown_timeout": shutdown_timeout}
    return {}


def ddp_options_to_leave_buffers() -> dict[str, Any]:
    """Keywords with which DDP's forward pass sends no buffers. In 2.11 its constructor then sends none either."""
    from torch.nn.parallel import DistributedDataParallel

    if _takes(DistributedDataParallel, "forward_sync_buffers"):
        return {"forward_sync_buffers": False}
    return {"broadcast_buffers": False}


def fsdp_parameter_groups(state: Any) -> list[Any]:
    """The groups of parameters that one `FSDPState` gathers. In 2.11 it has one at most."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def allow_fsdp_to_finish_backward(root_state: Any) -> None:
    """Newer releases mark a backward pass as one that its caller will finish, and then refuse the usual ending."""
    context = root_state._state_ctx
    if hasattr(context, "manual_backward_finalization_active"):
        context.manual_backward_finalization_active = False


@cache
def let_fsdp_shard_integers() -> None:
    """In 2.11 FSDP asks for the gradient of every new shard, and casts every parameter for mixed precision."""
    from torch import nn
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    module: Any = _fsdp_param
    init_dtypes = module.FSDPParam.init_dtype_attrs
    if "is_floating_point" in init_dtypes.__code__.co_names:
        return

    def make_parameter(data: Any, requires_grad: bool = True) -> nn.Parameter:
        return nn.Parameter(data, requires_grad and data.is_floating_point())

    def init_dtypes_of_floats(self: Any, policy: Any) -> None:
        init_dtypes(self, policy)
        if not self.orig_dtype.is_floating_point:
            self.param_dtype = None

    module.nn = SimpleNamespace(**vars(nn) | {"Parameter": make_parameter})
    module.FSDPParam.init_dtype_attrs = init_dtypes_of_floats


def _takes(cls: type, argument: str) -> bool:
    return argument in inspect.signature(cls).parameters
