"""The `torch` backend: DistributedDataParallel, tuned."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from accel.checkpoint.state import CheckpointState, StateReader
from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.common.ranks import Ranks
from accel.common.torch_versions import ddp_options_to_leave_buffers
from accel.costs.bank import bank_key, look_up
from accel.costs.layouts import Layout
from accel.costs.memory import ModelSize, rank_bytes
from accel.costs.readiness import Gradient, trace_gradients
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.ddp.frozen import leave_out_equal
from accel.parallel.ddp.shared_memory import SharedMemoryReducer
from accel.parallel.ddp.splits import bucket_sizes, check_split_indices
from accel.parallel.microbatches import Microbatch, StepResult, as_packed, to_device
from accel.parallel.offers import Offer, Offered, Prospect
from accel.parallel.options import TrainingOptions
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state import gradients, optimizer_state
from accel.parallel.state.divided_optimizer import divide_optimizer, local_part
from accel.parallel.state.optimizer_trial import SOME_PARAMETERS, Holding, OptimizerFactory
from accel.parallel.state.shards import Shard
from accel.parallel.state.usage import Usage
from accel.parallel.wrapped_model import DdpWrappedModel

logger = logging.getLogger("accel.parallel.torch_ddp")


@DdpAccelerator.register("torch")
class TorchDdpAccelerator(DdpAccelerator):
    """DistributedDataParallel: every rank holds the whole model, and gradients are averaged.

    `find_unused_parameters` is needed only in a hand-written loop, and only if the first batch uses a parameter that
    a later one doesn't. `shard_optimizer` divides the optimizer's state among the ranks (ZeRO-1). `split_indices`
    gives the last gradient of each all-reduce, counted from 0 in the order that they become ready.
    """

    def __init__(
        self,
        *,
        find_unused_parameters: bool = False,
        shard_optimizer: bool = False,
        split_indices: list[int] | None = None,
        shared_memory: bool = True,
        bucket_cap_mb: float | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        super().__init__(local_rank=local_rank, world_size=world_size, cuda_device=cuda_device)
        self.find_unused_parameters = find_unused_parameters
        self.shard_optimizer = shard_optimizer
        self.shared_memory = shared_memory
        self.bucket_cap_mb = bucket_cap_mb
        self.split_indices: list[int] | None = None
        self._is_settled = False
        self._pretrained: set[int] = set()
        if bucket_cap_mb is not None and bucket_cap_mb <= 0:
            raise ConfigurationError(f"bucket_cap_mb must be above 0, not {bucket_cap_mb}.")
        if split_indices is not None:
            self.set_split_strategy_by_idx(split_indices)

    def set_split_strategy_by_idx(self, indices: Sequence[int]) -> None:
        """Set `split_indices` before the first forward pass. Gradients past the last form one more group."""
        if self.find_unused_parameters or self.bucket_cap_mb:
            other = "bucket_cap_mb" if self.bucket_cap_mb else "find_unused_parameters, under which DDP ignores them"
            raise ConfigurationError(f"split_indices can't be combined with {other}.")
        if self._is_settled:
            raise ConfigurationError("The gradient splits must be set before the model's first forward pass.")
        self.split_indices = check_split_indices(indices)

    def adopt_pretrained(self, module: M) -> M:
        self._pretrained.update(map(id, module.parameters()))
        return super().adopt_pretrained(module)

    def wrap_model(self, model: M) -> tuple[M, "TorchDdpWrappedModel"]:
        self._is_settled = False
        return model, TorchDdpWrappedModel(model.to(self.device), self)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        replicas = prospect.world_size
        yield Offer(Layout(replicas=replicas, shares_memory=prospect.is_on_host))
        if replicas > 1 and prospect.options.optimizer_states:
            layout = Layout(replicas=replicas, shares_memory=prospect.is_on_host, shard_optimizer=True)
            yield Offer(layout, {"shard_optimizer": True})

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        optimizer_shards = self.world_size if self.shard_optimizer else 1
        return rank_bytes(size, options.optimizer_states, optimizer_shards=optimizer_shards)


class LateBucketsDataParallel(DistributedDataParallel):
    """DDP that decides on its buckets and its communication hook at the first training pass, when it has a batch."""

    def __init__(self, module: nn.Module, settle: Callable[..., None], **options: Any) -> None:
        options = {"gradient_as_bucket_view": True, **ddp_options_to_leave_buffers(), **options}
        super().__init__(module, **options)
        self._options = options
        self._settle = settle
        self.requested_hook: Callable[[], None] | None = None
        self.is_settled = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_settled and torch.is_grad_enabled():
            self._settle(args, kwargs)
        return super().forward(*args, **kwargs)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        self._request(lambda: DistributedDataParallel.register_comm_hook(self, state, hook))

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self._request(lambda: DistributedDataParallel._register_builtin_comm_hook(self, comm_hook_type))

    def _request(self, register: Callable[[], None]) -> None:
        if self.requested_hook:
            raise RuntimeError("DDP takes one communication hook. Register yours before the first forward pass.")
        if self.is_settled:
            register()
        self.requested_hook = register

    def finish(self, **changes: Any) -> None:
        """Collective. Build the reducer again with other options, if any, and register the hook."""
        if changes:
            kept = {key: value for key, value in vars(self).items() if _survives_rebuilding(key)}
            self._remove_autograd_hooks()
            DistributedDataParallel.__init__(self, self.module, **self._options | changes, init_sync=False)
            vars(self).update(kept)
        self.is_settled = True
        if self.requested_hook:
            self.requested_hook()


def _survives_rebuilding(attribute: str) -> bool:
    """The user's hooks, whether a `no_sync` is open, and the mode."""
    return "forward" in attribute or "backward" in attribute or attribute == "training"


class TorchDdpWrappedModel(DdpWrappedModel):
    def __init__(self, model: nn.Module, accelerator: TorchDdpAccelerator) -> None:
        super().__init__(model, accelerator.local_rank, accelerator.world_size)
        self.options = accelerator.options
        self._accelerator = accelerator
        # Only the last microbatch of a step communicates, unless a layer does.
        self.lockstep = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._reducer: SharedMemoryReducer | None = None
        self._trainable: dict[str, nn.Parameter] = {}
        self._usage = Usage([])
        self._reached: set[str] = set()
        self._has_own_backward = False
        if torch.distributed.is_initialized() and any(parameter.requires_grad for parameter in model.parameters()):
            gradients.broadcast_from_first(model.buffers())  # not every release of DDP does
            leave_out_equal(model, accelerator._pretrained)
            self.model = LateBucketsDataParallel(
                model,
                self._settle,
                device_ids=None if devices.is_host(accelerator.device) else [accelerator.device],
                find_unused_parameters=accelerator.find_unused_parameters,
                bucket_cap_mb=accelerator.bucket_cap_mb,
            )

    @property
    def communication_seconds(self) -> float:  # type: ignore[override]
        return self._reducer.busy_seconds if self._reducer else 0.0

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        if not self._is_reducing:
            return super().forward_backward(microbatches, scaler)
        with self._usage.dropping_unused(self._trainable):
            return super().forward_backward(microbatches, scaler)

    def build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        optimizer = super().build_optimizer(factory)
        if not self._accelerator.shard_optimizer or self.world_size == 1:
            return optimizer
        # An empty mesh, since no other rank updates this one's parameters.
        return divide_optimizer(optimizer, factory, self.shards(), lambda own: self._introduce(own, RankMesh()))

    def save_optimizer(self, state: CheckpointState, optimizer: torch.optim.Optimizer) -> None:
        own = local_part(optimizer)
        optimizer_state.save_optimizer(state, own, self.shards(), self.catalog(), is_own=own is not optimizer)

    def load_optimizer(self, saved: StateReader, optimizer: torch.optim.Optimizer) -> None:
        optimizer_state.load_group_options(saved, optimizer)
        super().load_optimizer(saved, getattr(optimizer, "optim", optimizer))

    @property
    def _is_reducing(self) -> bool:
        """Whether a backward pass now sends its gradients, and the parameters that it reaches are known."""
        return bool(self._trainable) and bool(self.model.require_backward_grad_sync)

    def _holding(self, trainable: Sequence[Shard]) -> Holding | None:
        is_divided = self._accelerator.shard_optimizer and self.world_size > 1
        return SOME_PARAMETERS if is_divided else super()._holding(trainable)

    def _settle_on(self, example_batch: dict[str, Any]) -> None:
        ddp = self.model
        if not isinstance(ddp, LateBucketsDataParallel):
            return
        self._has_own_backward = self.options.is_for_trainer
        if not ddp.is_settled:
            with self.autocast():
                self._settle((), as_packed(self.module, example_batch), padded=example_batch)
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

    def _settle(self, args: tuple[Any, ...], kwargs: dict[str, Any], padded: dict[str, Any] | None = None) -> None:
        """Collective. Watch one backward pass, and set DDP up for what it shows.

        The bank knows a batch by its shapes before packing, which are those of `padded`.
        """
        ddp = self.model
        assert isinstance(ddp, LateBucketsDataParallel)
        is_searching = self._accelerator.find_unused_parameters
        changes = {} if is_searching else self._reducer_options(args, kwargs, padded or kwargs)

        wants_sharing = self._accelerator.shared_memory and devices.is_host(self.device) and self.world_size > 1
        if wants_sharing and not ddp.requested_hook and (reducer := SharedMemoryReducer.connect()):
            ddp.register_comm_hook(reducer, SharedMemoryReducer.hook)
            self._reducer = reducer
        ddp.finish(**changes)
        self._accelerator._is_settled = True

    def _reducer_options(self, args: tuple[Any, ...], kwargs: dict[str, Any], padded: dict[str, Any]) -> dict[str, Any]:
        """Collective."""
        with self.leaving_no_trace():
            order = trace_gradients(self.module, *to_device((args, kwargs), self.device))
        ready = {gradient.name for gradient in order}
        unused_here = [name for name, p in self.module.named_parameters() if p.requires_grad and name not in ready]
        unused: list[str] = next(filter(None, Ranks().gather(unused_here)), [])

        if not unused:
            splits = self._choose_splits(order, padded)
            if splits is None:
                return {}
            return {"bucket_cap_mb_list": [size / 2**20 for size in bucket_sizes(order, splits)]}
        if self._accelerator.split_indices is not None:
            raise ConfigurationError(
                f"split_indices needs every parameter to get a gradient; freeze {some_of(unused)}."
            )
        logger.info("No gradient of the first batch reaches %s.", some_of(unused))
        # `_backward` needs neither DDP's search of the graph nor its read of the device.
        return {} if self._has_own_backward else {"find_unused_parameters": True}

    def _choose_splits(self, order: list[Gradient], batch: dict[str, Any]) -> list[int] | None:
        """The user's; or those that this run has used before; or the bank's."""
        if self._accelerator.split_indices is not None:
            logger.info("Gradient splits, as given: %s.", self._accelerator.split_indices)
            return check_split_indices(self._accelerator.split_indices, len(order))
        if self.world_size == 1 or self._accelerator.bucket_cap_mb:
            return None
        if "split_indices" not in self.options.decisions:
            key = bank_key(
                self.module, batch, self.options.global_batch_size, self.options.amp_dtype, self.device, self.world_size
            )
            self.options.decisions["split_indices"] = Ranks().on_first(lambda: look_up(key, order))
        elif self.options.decisions["split_indices"] is not None:
            logger.info("Gradient splits, as when this run began: %s.", self.options.decisions["split_indices"])
        return self.options.decisions["split_indices"]
