"""Replicas of a whole model: DistributedDataParallel, tuned."""

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.common.ranks import Ranks
from accel.common.torch_versions import ddp_options_to_leave_buffers
from accel.costs.bank import bank_key, look_up
from accel.costs.layouts import ParallelLayout
from accel.costs.splits import Gradient, bucket_sizes, check_split_indices, trace_gradients
from accel.data.microbatches import Microbatch, StepResult, as_packed, to_device
from accel.parallel.data_parallel.shared_memory import SharedMemoryReducer
from accel.parallel.state import gradients
from accel.parallel.state.gradients import Usage
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.transforms.module_state import attributes_kept

logger = logging.getLogger(__name__)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


# Skipping DDP's initial broadcast of frozen weights that every rank has read from the same file.


def leave_out_equal(model: nn.Module, pretrained: Container[int]) -> None:
    """Collective. Have DDP ignore those frozen `pretrained` parameters (ids) whose checksums agree on all ranks."""
    ranks = Ranks()
    if ranks.size == 1:
        return
    sums = {
        name: _sum_of_bits(parameter)
        for name, parameter in model.named_parameters()
        if id(parameter) in pretrained and not parameter.requires_grad and parameter.element_size() in _INTEGERS
    }
    everyones = ranks.gather(sums)
    equal = [name for name in sums if all(theirs.get(name) == sums[name] for theirs in everyones)]
    if equal:
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*ignored, *equal])


def _sum_of_bits(parameter: nn.Parameter) -> int:
    """Return a checksum. Unlike a sum of the values, it loses nothing to rounding."""
    bits = parameter.detach().flatten().view(_INTEGERS[parameter.element_size()])
    # The sum upcasts its input first, so it takes a part at a time.
    return int(sum(part.sum() for part in bits.split(1 << 22)))


# The wrapper.


@dataclass
class DdpSettings:
    """The options of the `torch` backend, and what it has been handed while the model was being built."""

    find_unused_parameters: bool
    bucket_cap_mb: float | None
    split_indices: list[int] | None = None
    pretrained: set[int] = field(default_factory=set)
    """The ids of the parameters that every rank has read from the same file."""
    has_buckets: bool = False
    """Whether the buckets are laid out, so that `split_indices` can no longer change."""


class _WithoutTimings:
    """DDP's logger without its timings, which wait on eight device events in the first ten steps and each hundredth."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_logger"), name)

    def set_runtime_stats_and_log(self) -> None:
        pass


class LateBucketsDataParallel(DistributedDataParallel):
    """DDP that decides on its buckets and its communication hook at the first training pass, when it has a batch."""

    logger: Any

    def __init__(self, module: nn.Module, configure_ddp: Callable[..., None], **options: Any) -> None:
        options = {"gradient_as_bucket_view": True, **ddp_options_to_leave_buffers(), **options}
        super().__init__(module, **options)
        self.logger = _WithoutTimings(self.logger)
        self._options = options
        self._configure_ddp = configure_ddp
        self.requested_hook: Callable[[], None] | None = None
        self.is_configured = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_configured and torch.is_grad_enabled():
            self._configure_ddp(args, kwargs)
        return super().forward(*args, **kwargs)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        self._request(lambda: DistributedDataParallel.register_comm_hook(self, state, hook))

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self._request(lambda: DistributedDataParallel._register_builtin_comm_hook(self, comm_hook_type))

    def _request(self, register: Callable[[], None]) -> None:
        if self.requested_hook:
            raise RuntimeError("DDP takes one communication hook. Register yours before the first forward pass.")
        if self.is_configured:
            register()
        self.requested_hook = register

    def finish(self, **changes: Any) -> None:
        """Collective. Build the reducer again with other options, if any, and register the hook."""
        if changes:
            kept = {key: value for key, value in vars(self).items() if _survives_rebuilding(key)}
            self._remove_autograd_hooks()
            DistributedDataParallel.__init__(self, self.module, **self._options | changes, init_sync=False)
            vars(self).update(kept)
            self.logger = _WithoutTimings(self.logger)
        self.is_configured = True
        if self.requested_hook:
            self.requested_hook()


def _survives_rebuilding(attribute: str) -> bool:
    """Whether to keep an attribute across DDP's `__init__`: the user's hooks, the `no_sync` flag and the mode."""
    return "forward" in attribute or "backward" in attribute or attribute == "training"


class ReplicatedModel(DdpWrappedModel):
    """A model that each rank holds whole."""

    def __init__(
        self, model: nn.Module, layout: ParallelLayout, settings: DdpSettings, device: torch.device, local_rank: int
    ) -> None:
        super().__init__(model.to(device), local_rank, layout.size)
        self._layout = layout
        self._settings = settings
        if layout.shard_optimizer and layout.size > 1:
            self._zero_group = torch.distributed.group.WORLD
        # Only the last microbatch of a step communicates, unless a layer does.
        self.lockstep = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._reducer: SharedMemoryReducer | None = None
        self._trainable: dict[str, nn.Parameter] = {}
        self._usage = Usage([])
        self._reached: set[str] = set()
        self._bucket_views: dict[nn.Parameter, torch.Tensor] = {}
        self._has_own_backward = False
        if torch.distributed.is_initialized() and any(parameter.requires_grad for parameter in model.parameters()):
            gradients.broadcast_from_first(model.buffers())  # not every release of DDP does
            leave_out_equal(model, settings.pretrained)
            self.model = LateBucketsDataParallel(
                model,
                self._configure_ddp,
                device_ids=None if devices.is_host(device) else [device],
                find_unused_parameters=settings.find_unused_parameters,
                bucket_cap_mb=settings.bucket_cap_mb,
            )

    @property
    def communication_seconds(self) -> float:  # type: ignore[override]
        return self._reducer.busy_seconds if self._reducer else 0.0

    def prepare(self, example_batch: dict[str, Any]) -> None:
        super().prepare(example_batch)
        if self._bucket_views and not self.model.requested_hook:  # a hook may count the passes
            with self.leaving_no_trace(), attributes_kept(self.module):  # this pass has DDP's final buckets
                self.forward_backward([Microbatch.filler(example_batch)])

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        if not self._is_reducing:
            return super().forward_backward(microbatches, scaler)
        with self._usage.dropping_unused(self._trainable):
            if len(microbatches) > 1:
                self._accumulate_in_buckets()
            self._bucket_views = {}  # DDP may be about to replace its buckets
            result = super().forward_backward(microbatches, scaler)
            if not devices.is_host(self.device):
                self._bucket_views = {p: p.grad for p in self._trainable.values() if p.grad is not None}
        return result

    @property
    def _is_reducing(self) -> bool:
        """Whether a backward pass now sends its gradients, and the parameters that it reaches are known."""
        return bool(self._trainable) and bool(self.model.require_backward_grad_sync)

    def _accumulate_in_buckets(self) -> None:
        """Point `.grad` at DDP's buckets. Otherwise gradient accumulation would hold a second copy beside them."""
        views = {parameter: view for parameter, view in self._bucket_views.items() if parameter.grad is None}
        if views:
            torch._foreach_zero_(list(views.values()))
        for parameter, view in views.items():
            parameter.grad = view

    def _configure_for(self, example_batch: dict[str, Any]) -> None:
        ddp = self.model
        if not isinstance(ddp, LateBucketsDataParallel):
            return
        self._has_own_backward = self.options.is_for_trainer
        if not ddp.is_configured:
            with self.autocast():
                self._configure_ddp((), as_packed(self.module, example_batch), padded=example_batch)
            if self.world_size == 1 and not ddp.requested_hook:  # nothing to reduce, so nothing to copy
                ddp._remove_autograd_hooks()
                self.model = self.module
        if self.model is ddp and not self._trainable:
            self._trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
            self._usage = Usage(self._trainable)
            for name, parameter in self._trainable.items():
                parameter.register_hook(unserializable_hook(partial(self._note_gradient, name)))

    def _note_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        self._reached.add(name)
        if gradient is not None:
            self._usage.note(name)

    def _backward(self, loss: torch.Tensor, microbatch: Microbatch) -> None:
        self._reached.clear()
        with self._usage.counting(not microbatch.is_filler):
            loss.backward()
        if not self._is_reducing or self.model.find_unused_parameters:
            return

        # DDP sends nothing past a bucket that lacks a gradient, and the other ranks would wait for ever.
        skipped = [p for name, p in self._trainable.items() if name not in self._reached and p.requires_grad]
        if skipped:
            with self._usage.counting(False):
                torch.autograd.backward(skipped, [torch.zeros_like(parameter) for parameter in skipped])

    def _configure_ddp(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], padded: dict[str, Any] | None = None
    ) -> None:
        """Collective. Trace one backward pass, and configure DDP's buckets and communication hook from it.

        The bank of tuned splits identifies a batch by its shapes before packing, which are those of `padded`.
        """
        ddp = self.model
        assert isinstance(ddp, LateBucketsDataParallel)
        is_searching = self._settings.find_unused_parameters
        changes = {} if is_searching else self._reducer_options(args, kwargs, padded or kwargs)

        wants_sharing = self._layout.shares_memory and self.world_size > 1
        if wants_sharing and not ddp.requested_hook and (reducer := SharedMemoryReducer.connect()):
            ddp.register_comm_hook(reducer, SharedMemoryReducer.hook)
            self._reducer = reducer
        ddp.finish(**changes)
        self._settings.has_buckets = True

    def _reducer_options(self, args: tuple[Any, ...], kwargs: dict[str, Any], padded: dict[str, Any]) -> dict[str, Any]:
        """Collective."""
        with self.leaving_no_trace(), attributes_kept(self.module):
            order = trace_gradients(self.module, *to_device((args, kwargs), self.device))
        ready = {gradient.name for gradient in order}
        unused_here = [name for name, p in self.module.named_parameters() if p.requires_grad and name not in ready]
        unused: list[str] = next(filter(None, Ranks().gather(unused_here)), [])

        if not unused:
            splits = self._choose_splits(order, padded)
            if splits is None:
                return {}
            return {"bucket_cap_mb_list": [size / 2**20 for size in bucket_sizes(order, splits)]}
        if self._settings.split_indices is not None:
            raise ConfigurationError(
                f"split_indices needs every parameter to get a gradient; freeze {some_of(unused)}."
            )
        logger.info("No gradient of the first batch reaches %s.", some_of(unused))
        # `_backward` needs neither DDP's search of the graph nor its read of the device.
        return {} if self._has_own_backward else {"find_unused_parameters": True}

    def _choose_splits(self, order: list[Gradient], batch: dict[str, Any]) -> list[int] | None:
        """Return the user's split points; or those that this run has used before; or the tuned ones from the bank."""
        if self._settings.split_indices is not None:
            logger.info("Gradient splits, as given: %s.", self._settings.split_indices)
            return check_split_indices(self._settings.split_indices, len(order))
        if self.world_size == 1 or self._settings.bucket_cap_mb:
            return None
        if "split_indices" not in self.options.decisions:
            key = bank_key(
                self.module, batch, self.options.global_batch_size, self.options.amp_dtype, self.device, self.world_size
            )
            self.options.decisions["split_indices"] = Ranks().on_first(lambda: look_up(key, order))
        elif self.options.decisions["split_indices"] is not None:
            logger.info("Gradient splits, as when this run began: %s.", self.options.decisions["split_indices"])
        return self.options.decisions["split_indices"]
