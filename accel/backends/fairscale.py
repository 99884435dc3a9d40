"""The `fairscale_fsdp` backend: FairScale's FullyShardedDataParallel."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from accel.backends.accelerator import DdpAccelerator, M, ShardingAccelerator
from accel.checkpoint.manifest import OPTIMIZER
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import dtype_name, even_share, plain_name
from accel.common import nf4
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.costs.layouts import Layout
from accel.data.microbatches import Microbatch, StepResult
from accel.parallel.data_parallel.collective_order import CollectiveOrder
from accel.parallel.data_parallel.units import autocast_forward, copy_views, keeps_float32, with_parameters
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.state import optimizer_state
from accel.parallel.state.deferred_init import retire
from accel.parallel.state.gradients import Usage
from accel.parallel.state.optimizer_state import is_elementwise
from accel.parallel.state.optimizers import OptimizerFactory
from accel.parallel.state.shards import ModelOutline, Shard, flat_shards
from accel.parallel.wrapped_model import ShardedModuleMixin, T
from accel.planning.offers import Offer, Offered, Prospect

# Updating the members of a flat parameter as one process updates separate parameters.
#
# One process gives an unused parameter no gradient, and the optimizer skips it. Inside a flat parameter it has a
# gradient of zero, so decay and momentum would move it. Its values and its optimizer state are therefore put back after
# the step.
#
# From then on it has taken fewer steps than the flat parameter, which matters to Adam's bias correction. So whenever it
# is used, the optimizer also updates a copy of it, with the member's own count, and that result is taken.


class FlatMembers:
    def __init__(self, members: Sequence[Shard]) -> None:
        self._members = {shard.name: shard for shard in members}
        self.usage = Usage(self._members)
        self._own_counts: dict[str, dict[str, Any] | None] = {}
        """For each member that has missed a step, its non-elementwise state (like `step`); `None` if it took none.
        """
        self._copies: dict[str, tuple[nn.Parameter, dict[str, Any]]] = {}
        """During a step, the weights and the optimizer state of those members."""
        self._depth = 0

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Hook into the optimizer's step, which becomes collective."""
        if self._members:
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)

    def state_of(self, optimizer: torch.optim.Optimizer, shard: Shard) -> dict[str, Any]:
        """Return the optimizer's state of the shard's flat parameter, with the member's own counts."""
        flat = optimizer.state.get(shard.holder, {})
        own = self._own_counts.get(shard.name, {})
        return {} if own is None else flat | own

    def load_counts(self, optimizer: torch.optim.Optimizer, saved: dict[str, dict[str, Any] | None]) -> None:
        """Load the members' own counts, after the optimizer's state. A member without state has `None` in `saved`."""
        self._own_counts = {}
        for name, shard in self._members.items():
            flat = optimizer.state.get(shard.holder)
            own = saved[name]
            if flat and (own is None or any(bool(flat[key] != value) for key, value in own.items())):
                self._own_counts[name] = own and {key: _like(flat[key], value) for key, value in own.items()}

    def _before_step(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        self._depth += 1
        if self._depth > 1:  # a subclass's `step` has called its parent's, which has the hooks too
            return
        unused_names = set(self.usage.unused())
        for name, shard in self._members.items():
            if shard.holder.grad is None or (name not in unused_names and name not in self._own_counts):
                continue
            state = {
                key: shard.view(value).clone() if is_elementwise(key, value, shard.holder) else deepcopy(value)
                for key, value in self.state_of(optimizer, shard).items()
            }
            copy = nn.Parameter(shard.view().clone())
            self._copies[name] = copy, state
            if name not in unused_names:
                copy.grad = shard.view(shard.holder.grad).clone()
                optimizer.state[copy] = state
                _group_of(optimizer, shard.holder)["params"].append(copy)

    def _after_step(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        self._depth -= 1
        if self._depth or not self._copies:
            return
        for name, (copy, before) in self._copies.items():
            shard = self._members[name]
            state = optimizer.state.pop(copy, before)
            shard.view().copy_(copy.detach())
            for key, flat in optimizer.state.get(shard.holder, {}).items():
                if is_elementwise(key, flat, shard.holder) and key in state:
                    shard.view(flat).copy_(state[key])
            counts = {key: value for key, value in state.items() if not is_elementwise(key, value, copy)}
            self._own_counts[name] = counts if state else None
            if not optimizer.state.get(shard.holder):  # plain SGD has no state that a missed step changes
                del self._own_counts[name]
        copies = {copy for copy, _ in self._copies.values()}
        for group in optimizer.param_groups:
            group["params"][:] = [parameter for parameter in group["params"] if parameter not in copies]
        self._copies = {}


def _group_of(optimizer: torch.optim.Optimizer, holder: torch.Tensor) -> dict[str, Any]:
    return next(group for group in optimizer.param_groups if any(each is holder for each in group["params"]))


def _like(model: Any, value: Any) -> Any:
    return value.to(model.device) if torch.is_tensor(value) else value


# The `fairscale_fsdp` backend: FairScale's FullyShardedDataParallel.


_BUCKET_MB = 25


@DdpAccelerator.register("fairscale_fsdp")
class FairScaleFsdpAccelerator(ShardingAccelerator):
    """FairScale's FSDP: parameters, gradients and optimizer state are cut into flat ranges.

    `flatten_parameters` joins each unit's parameters into one, which takes fewer collectives. `auto` does so unless
    parameter groups, freezing or their types need them apart.
    """

    def __init__(
        self,
        *,
        mixed_precision: bool = False,
        reshard_after_forward: bool = True,
        flatten_parameters: bool | Literal["auto"] = "auto",
        auto_wrap: bool = True,
        example_batch: dict[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        placement = {"local_rank": local_rank, "world_size": world_size, "cuda_device": cuda_device}
        super().__init__(mixed_precision=mixed_precision, auto_wrap=auto_wrap, example_batch=example_batch, **placement)
        self.sharding.allows_skipped_layers = self.allows_skipped_layers = self.world_size == 1
        self.reshard_after_forward = reshard_after_forward
        self.flatten_parameters = flatten_parameters

    def describe_layout(self, model: nn.Module) -> Layout:
        keeps_gathered = not self.reshard_after_forward
        return Layout(shards=self.world_size, gathers_units=True, is_flat=True, keeps_gathered=keeps_gathered)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        shards = prospect.world_size
        all_train = all(parameter.requires_grad for parameter in prospect.model.parameters())
        is_flat = all_train and not prospect.options.has_parameter_groups
        # Parameters that are kept apart take a collective each, so torch_fsdp does the same work with fewer.
        if shards > 1 and is_flat:
            yield Offer(Layout(shards=shards, gathers_units=True, is_flat=True))
            layout = Layout(shards=shards, gathers_units=True, is_flat=True, keeps_gathered=True)
            yield Offer(layout, {"reshard_after_forward": False})

    def wrap_model(self, model: M) -> tuple[M, "FairScaleFsdpWrappedModel"]:
        from accel.backends.fairscale_cpu import adapt_fairscale

        adapt_fairscale(self.device)
        self.options = self.sharding.start(model, self.options)
        units = with_parameters(self.sharding.choose_units(model, self.options, self.example), model)
        for module, _ in units:
            copy_views(module)
        outline = ModelOutline(model)
        # In reverse, so that a tied parameter ends up with the first of its names.
        names = {parameter: name for name, parameter in reversed(outline.parameters.items())}
        for parameter, name in names.items():
            _check_type(name, parameter)
        if dtype := self.sharding.gather_dtype(self.options):
            autocast_forward(model, self.device, dtype)

        places = {child: (parent, key) for parent in model.modules() for key, child in parent.named_children()}
        # A flat unit's gradient is one message already, so FairScale's bucket would only hold another copy of it.
        are_all_flat = all(self._should_flatten(parameters) for _, parameters in units)
        bucket_mb = 0 if are_all_flat else _BUCKET_MB

        shards: list[Shard] = []
        for module, parameters in units:
            members = [(names[parameter], parameter.numel()) for parameter in parameters]
            flatten = self._should_flatten(parameters)
            self.sharding.deferred.restore(parameters)
            unit = self._wrap_unit(module, flatten, bucket_mb)

            # The original parameters that each of the unit's own holds: all of them if it is flat, or else one.
            contents = [members] if flatten and members else [[member] for member in members]
            for holder, held in zip(unit.params, contents, strict=True):
                share = even_share(sum(numel for _, numel in held), self.rank, self.world_size)
                shards += flat_shards(holder, held, share)
            if flatten:
                retire(parameters)
            if module is not model:
                setattr(*places[module], unit)

        # The model itself was the last unit.
        wrapped = FairScaleFsdpWrappedModel(unit, outline, self.local_rank, self.world_size, shards)
        wrapped.options = self.options
        self.sharding.deferred.fill(wrapped)
        return model, wrapped

    def _should_flatten(self, parameters: list[nn.Parameter]) -> bool:
        if self.options.has_parameter_groups:
            reason = "parameter_groups"
        elif len({parameter.requires_grad for parameter in parameters}) > 1:
            reason = "frozen parameters"
        elif len({parameter.dtype for parameter in parameters}) > 1:
            reason = "their types"
        else:
            return bool(self.flatten_parameters)
        if self.flatten_parameters is True:
            raise ConfigurationError(
                f"distributed.ddp_accelerator.flatten_parameters: true would merge parameters that {reason} "
                "must keep apart. Set it to 'auto'."
            )
        return False

    def _wrap_unit(self, module: nn.Module, flatten: bool, bucket_mb: int) -> Any:
        from accel.backends.fairscale_unit import FairScaleUnit

        dtype = None if keeps_float32(module) else self.sharding.gather_dtype(self.options)
        return FairScaleUnit(
            module,
            process_group=dist.group.WORLD,
            process_group_reduce_scatter=dist.group.WORLD,
            reshard_after_forward=self.reshard_after_forward,
            flatten_parameters=flatten,
            bucket_cap_mb=bucket_mb,
            mixed_precision=dtype is not None,
            fp32_reduce_scatter=dtype is not None,
            compute_dtype=dtype,
            buffer_dtype=torch.float32,
            compute_device=self.device,
        )


def _check_type(name: str, parameter: nn.Parameter) -> None:
    is_downcast = parameter.dtype in (torch.bfloat16, torch.float16, nf4.PACKED) and not parameter.requires_grad
    if parameter.dtype != torch.float32 and not is_downcast:
        raise ConfigurationError(
            f"fairscale_fsdp takes float32 parameters only, and frozen ones in half precision or NF4; '{name}' is "
            f"{dtype_name(parameter.dtype)}. Cast it, or use the 'torch_fsdp' backend."
        )


class FairScaleFsdpWrappedModel(ShardedWrappedModel):
    model: Any

    def __init__(
        self,
        model: nn.Module,
        outline: ModelOutline,
        local_rank: int | None,
        world_size: int | None,
        shards: Sequence[Shard],
    ) -> None:
        super().__init__(model, outline, local_rank, world_size)
        advice = "Use the 'torch' backend, or 'torch_fsdp' if what is skipped lies within a block."
        self.order_check = CollectiveOrder(model, Ranks(), advice)
        self._shards = list(shards)
        self._flat_members = FlatMembers([])
        for path, unit in model.named_modules():
            if isinstance(unit, ShardedModuleMixin):
                place = f"'{plain_name(path)}'" if path else "the model"
                unit.before_collective = partial(self._announce, place)  # type: ignore[attr-defined]

    def parameter_shards(self) -> list[Shard]:
        return self._shards

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        with self.order_check.checking():
            return super().forward_backward(microbatches, scaler)

    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        with self.order_check.checking():
            return super().evaluate(microbatches)

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        with self.order_check.checking():
            return super().call_module(function)

    def allreduce_grads(self) -> None:
        for unit in self.model.units():
            unit.reduce_gradients()

    def prepare(self, example_batch: dict[str, Any]) -> None:
        """From now on, note which members of the flat parameters get a gradient."""
        watched: list[Shard] = []
        for unit in self.model.units():
            for flat in filter(lambda parameter: parameter.requires_grad, unit.module.flat_params):
                members = [shard for shard in self._shards if shard.holder is flat]
                unit.get_original_module().register_forward_pre_hook(partial(self._watch_views, members))
                watched += members
        self._flat_members = FlatMembers(watched)

    def build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        optimizer = super().build_optimizer(factory)
        self._flat_members.follow(optimizer)
        return optimizer

    def save_optimizer(self, state: CheckpointState, optimizer: torch.optim.Optimizer) -> None:
        state_of = partial(self._flat_members.state_of, optimizer)
        optimizer_state.save_optimizer(state, optimizer, self.shards(), self.catalog(), state_of=state_of)

    def load_optimizer(self, saved: StateReader, optimizer: torch.optim.Optimizer) -> None:
        super().load_optimizer(saved, optimizer)
        with_moments = {name.rpartition("/")[0] for name in saved.tensors.under(OPTIMIZER).catalog.tensors}
        names = [shard.name for shard in self._shards]
        counts = {name: saved.value(OPTIMIZER + name, {} if name in with_moments else None) for name in names}
        self._flat_members.load_counts(optimizer, counts)

    def _backward(self, loss: torch.Tensor, microbatch: Microbatch) -> None:
        with self._flat_members.usage.counting(not microbatch.is_filler):
            loss.backward()

    def _announce(self, place: str, collective: str) -> None:
        self.order_check.announce(f"{collective} of {place}")

    def _watch_views(self, members: list[Shard], module: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():
            for shard, view in zip(members, vars(module)["_unflattened_param_views"], strict=True):
                view.register_hook(partial(self._note_gradient, shard.name))

    def _note_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._flat_members.usage.note(name)
