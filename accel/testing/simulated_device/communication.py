"""The two ways in which the device's tensors travel: `simccl`, which plays NCCL, and Gloo as it treats CUDA's."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common.devices import HOST, HOST_BACKEND
from accel.testing.simulated_device.runtime import NAME, as_host, is_on_device

BACKEND = "simccl"

_MESSAGES = ("send", "recv")
# NCCL looks only at the number of elements in these, while Gloo compares shapes.
_SHAPELESS = ("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
    *("allgather", "allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
    *_SHAPELESS,
)

_libraries: list[torch.library.Library] = []  # kernels stay registered only while their library lives


class SimulatedGroup(dist.ProcessGroup):
    """Takes only device tensors, as NCCL does, and gives their memory to Gloo."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        kinds = dist.ProcessGroup.BackendType
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        # This gives the group its device type and its name.
        self._register_backend(torch.device(NAME), kinds.CUSTOM, self._gloo)
        self._set_default_backend(kinds.CUSTOM)
        self._on_host = dist.ProcessGroup(store, rank, size)
        self._on_host._register_backend(HOST, kinds.GLOO, self._gloo)
        self._on_host._set_default_backend(kinds.GLOO)

    def getBackendName(self) -> str:
        return BACKEND

    def barrier(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self._gloo.barrier()  # type: ignore[attr-defined]

    def forward_to_gloo(self, name: str, *args: Any, **kwargs: Any) -> dist.Work:
        if any(isinstance(leaf, torch.Tensor) and not is_on_device(leaf) for leaf in tree_leaves(args)):
            raise RuntimeError(f"No backend type associated with device type cpu: {BACKEND} can't {name} it.")
        on_host = tree_map_only(torch.Tensor, as_host, args)
        if name in _SHAPELESS:
            on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.view(-1), on_host)
        work = getattr(self._on_host, name)(*on_host, **kwargs)
        if name in _MESSAGES:  # waiting here could deadlock an exchange
            return work
        if work is not None:
            work.wait()
        return _finished_work(tree_leaves(args[0]))


def install() -> None:
    for name in (*_COLLECTIVES, *_MESSAGES):
        if hasattr(dist.ProcessGroup, name):
            setattr(SimulatedGroup, name, _forwarding(name))
    dist.Backend.register_backend(BACKEND, SimulatedGroup, devices=[NAME])
    _teach_gloo()


def _forwarding(name: str) -> Callable[..., dist.Work]:
    return lambda group, *args, **kwargs: group.forward_to_gloo(name, *args, **kwargs)


def _finished_work(tensors: list[torch.Tensor]) -> dist.Work:
    """DDP reads its buckets from the future, so they must be the device's tensors."""
    result: torch.futures.Future[Any] = torch.futures.Future()
    result.set_result(tensors)
    return _create_work_from_future(result)


def _teach_gloo() -> None:
    """A group that is written in C++ sends each call through the dispatcher, where the device can take it over."""
    dist.Backend.backend_capability[HOST_BACKEND].append(NAME)
    library = torch.library.Library("c10d", "IMPL")
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    names = [name.removeprefix("c10d::") for name in registered if name.startswith("c10d::")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch's own kernels are replaced
        for name in names:
            library.impl(name, partial(_through_gloo, name), "PrivateUse1")
    _libraries.append(library)


def _through_gloo(name: str, *args: Any, **kwargs: Any) -> Any:
    if name.startswith(_MESSAGES):
        raise RuntimeError(f"Gloo can't {name.rstrip('_')} a {NAME} tensor: it would read it as main memory.")
    result = getattr(torch.ops.c10d, name)(*tree_map_only(is_on_device, as_host, args), **kwargs)
    if result is None:
        return None
    has_tensors = isinstance(result, tuple)
    work = dist.Work.unbox(result[-1] if has_tensors else result)
    if work is not None:
        work.wait()
    finished = _finished_work(tree_leaves(args[0])).boxed()
    return (args[0], finished) if has_tensors else finished
