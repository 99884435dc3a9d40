"""FairScale's FullyShardedDataParallel, with fixes for the cases in which it would not match one process."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from fairscale.internal.parallel import chunk_and_pad
from fairscale.nn.data_parallel.fully_sharded_data_parallel import (
    FullyShardedDataParallel,
    TrainingState,
    free_storage_,
)
from torch import nn

from accel.backends.fairscale_cpu import NoStreams
from accel.common import devices
from accel.data.microbatches import tensors_in
from accel.parallel.wrapped_model import ShardedModuleMixin
from accel.transforms.module_state import overridden

warnings.filterwarnings(
    "ignore", message="TypedStorage is deprecated|.*`torch.distributed._.*_base` is", module="fairscale|torch"
)


@dataclass
class _Call:
    """Arguments that FairScale can't see into: it would cast them to float16 even when computing in bfloat16."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _unpack_call(module: nn.Module, args: tuple[_Call], kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    (call,) = args
    return call.args, call.kwargs


class FairScaleUnit(FullyShardedDataParallel, ShardedModuleMixin):
    training_state: Any
    mixed_precision: bool
    compute_dtype: torch.dtype
    _is_past_type_check = False

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        self._has_unreduced = False
        self.before_collective: Callable[[str], None] = lambda collective: None
        """Called with a description of each all-gather and gradient reduction, before it begins."""
        self._hooks: list[Any] = []
        self._calls_awaiting_backward = 0
        self.module.register_forward_pre_hook(_unpack_call, with_kwargs=True)
        self.get_original_module().register_forward_pre_hook(self._list_views, prepend=True)
        self.get_original_module().register_forward_hook(self._unlist_views, always_call=True)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A unit takes its module's place in the model, whose code may ask `isinstance` of it."""
        is_built = "_hooks" in vars(self)
        return type(self.get_original_module() if is_built else self)

    def get_original_module(self) -> nn.Module:
        return self.module.module

    def units(self) -> Iterator["FairScaleUnit"]:
        return (module for module in self.modules() if isinstance(module, FairScaleUnit))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training_state in (TrainingState.BACKWARD_PRE, TrainingState.BACKWARD_POST) and _is_in_backward():
            self._rebuild_full_params()  # the model's own activation checkpointing runs the unit again
            return self.module(_Call(args, kwargs))
        # torch.compile refuses a gathered parameter whose gradient has the size of a shard.
        reduced = [(p, p.grad) for p in self.params if p.grad is not None and not self._has_unreduced]
        for parameter, _ in reduced:
            parameter.grad = None
        try:
            output = super().forward(_Call(args, kwargs))
        finally:  # checkpointing ends its second pass with an exception
            self.training_state = TrainingState.IDLE
            self._use_fp32_param_shard()
            for parameter, gradient in reduced:
                parameter.grad = gradient
        if not torch.is_grad_enabled():  # no backward pass will free the gathered weights, and they would go stale
            self._release()
        elif any(tensor.requires_grad for tensor in tensors_in(output)):
            self._free_frozen_after_backward((args, kwargs))
        return output

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with NoStreams():  # FairScale moves the norm to CUDA, though it is on the compute device already
            return super().clip_grad_norm_(*args, **kwargs)

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        """Collective. Reduce the whole gradients that backward passes under `no_sync` have left."""
        if not self._has_unreduced:
            return
        for parameter in self.params:
            if parameter._is_sharded and parameter.grad is not None:
                chunks = chunk_and_pad(parameter.grad.float(), self.world_size)
                shard = torch.empty_like(chunks[0])
                dist.reduce_scatter(shard, chunks, group=self.process_group)
                parameter.grad = shard.div_(self.world_size)
            if (earlier := vars(parameter).pop("_saved_grad_shard", None)) is not None:
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)
        self._has_unreduced = False

    # Frozen parameters, which may be in half precision or NF4.

    @property
    def params(self) -> list[Any]:
        """Empty at first: FairScale's constructor refuses all but float32 parameters, just before it shards them."""
        return self._own_parameters if self._is_past_type_check else []

    @params.setter
    def params(self, parameters: list[Any]) -> None:
        self._own_parameters = parameters

    def _shard_parameters_(self) -> None:
        self._is_past_type_check = True
        # It asserts that each is a float, and then only cuts it.
        as_floats = overridden({(p, "is_floating_point"): lambda: True for p in self.params})
        with self._gathering_as_is(self.compute_dtype), as_floats:
            super()._shard_parameters_()

    def _init_param_attributes(self, p: Any) -> None:
        """FairScale takes every shard for float32, and gathers all of a unit's in one type."""
        if p.dtype == torch.float32 or hasattr(p, "_fp32_shard"):
            super()._init_param_attributes(p)
            return
        dtype = self.compute_dtype if self.mixed_precision and p.is_floating_point() else p.dtype
        with self._gathering_as_is(dtype):
            super()._init_param_attributes(p)
        if self.mixed_precision:  # what the shard is cast into before each gather
            p._fp16_shard = torch.zeros_like(p.data, dtype=dtype)
            free_storage_(p._fp16_shard)

    @contextmanager
    def _gathering_as_is(self, dtype: torch.dtype) -> Iterator[None]:
        was_mixed = self.mixed_precision
        compute_dtype = self.compute_dtype
        self.mixed_precision = False
        self.compute_dtype = dtype
        try:
            yield
        finally:
            self.mixed_precision = was_mixed
            self.compute_dtype = compute_dtype

    def _free_frozen_after_backward(self, inputs: Any) -> None:
        """FairScale frees a weight when its gradient comes, so the frozen ones of all units would pile up."""
        if not self.reshard_after_forward or all(parameter.requires_grad for parameter in self.params):
            return
        self._calls_awaiting_backward += 1
        # A leaf's gradient may come before the rest of the unit is done. Without an input to go by, the weights stay.
        computed = [tensor for tensor in tensors_in(inputs) if tensor.grad_fn is not None]
        if computed:
            self._hooks.append(torch.autograd.graph.register_multi_grad_hook(computed, self._after_backward_of_call))

    def _after_backward_of_call(self, gradients: Any) -> None:
        self._calls_awaiting_backward -= 1
        if self._calls_awaiting_backward == 0:
            frozen = [parameter for parameter in self.params if not parameter.requires_grad]
            self._use_fp32_param_shard(frozen)
            self._free_full_params(frozen)

    def _use_full_params(self) -> None:
        """Gather again if needed. FairScale assumes that they are still gathered, but a `no_grad` call frees them."""
        self._rebuild_full_params()

    # Flat parameters.

    def _flattened(self) -> list[tuple[nn.Module, str]]:
        """Return where the members of the flat parameter were: each as its module, and its name there."""
        if not self.flatten_parameters or not self.module._param_infos:
            return []
        first_uses = [(module, name) for _, module, name in self.module._param_infos]
        tied_uses = [(module, name) for _, _, module, name, _, _ in self.module._shared_param_infos]
        return first_uses + tied_uses

    def _list_views(self, *unused: Any) -> None:
        """Flattening takes parameters off their modules, so a forward pass would find `parameters()` empty."""
        for module, name in self._flattened():
            module._parameters[name] = vars(module)[name]

    def _unlist_views(self, *unused: Any) -> None:
        for module, name in self._flattened():
            module._parameters.pop(name, None)

    # The backward pass.

    def _register_pre_backward_hooks(self, outputs: Any) -> Any:
        """FairScale doesn't look into dataclasses."""
        super()._register_pre_backward_hooks(list(tensors_in(outputs)))
        return outputs

    def _prep_grads_for_backward(self) -> None:
        """FairScale tells a reduced gradient from a whole one by its shape, which fails for a single element."""
        for parameter in self.params:
            if parameter._is_sharded and parameter.grad is not None and not self._has_unreduced:
                parameter._saved_grad_shard = parameter.grad.data
                parameter.grad = None

    def _wait_for_post_backward(self) -> None:
        self.before_collective("the end of the backward pass")
        units = list(self.units())
        for unit in units:  # FairScale takes it for an error if none of a unit's parameters was used
            is_trainable = any(parameter.requires_grad for parameter in unit.params)
            unit.training_state = TrainingState.BACKWARD_POST if is_trainable else TrainingState.BACKWARD_PRE
            if unit is not self:
                unit._lazy_init()  # it may not have run at all
        self._use_fp32_param_shard()
        with self._on_this_device():
            super()._wait_for_post_backward()
        for unit in units:
            unit._has_unreduced = not self._require_backward_grad_sync
            unit._release()
            unit._calls_awaiting_backward = 0
            while unit._hooks:
                unit._hooks.pop().remove()

    def _register_post_backward_hooks(self) -> None:
        """FairScale adds a hook in every forward pass and never removes one, so steps would get ever slower."""
        super()._register_post_backward_hooks()
        if torch.is_grad_enabled():
            self._hooks += [parameter._shard_bwd_hook[1] for parameter in self.params if parameter.requires_grad]

    # Gathering and freeing.

    def _release(self) -> None:
        self._use_fp32_param_shard()
        self._free_full_params()

    def _on_this_device(self) -> AbstractContextManager[Any]:
        return NoStreams() if devices.is_host(self.compute_device) else nullcontext()

    def _rebuild_full_params(self, force_full_precision: bool = False) -> Any:
        if not self.has_full_params:
            self.before_collective("the weights")
        return super()._rebuild_full_params(force_full_precision)

    def _post_backward_hook(self, param: nn.Parameter, *unused: Any) -> None:
        if param.grad is not None:
            number = next(number for number, other in enumerate(self.params) if other is param)
            self.before_collective(f"gradient {number}")
        with self._on_this_device():
            super()._post_backward_hook(param, *unused)

    def _free_full_params(self, params: Any = None) -> None:
        with self._on_this_device():
            super()._free_full_params(params)

    def _free_fp16_param_shard(self, params: Any = None) -> None:
        with self._on_this_device():
            super()._free_fp16_param_shard(params)


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
