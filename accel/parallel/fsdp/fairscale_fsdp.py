"""The `fairscale_fsdp` backend: FairScale's FullyShardedDataParallel."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.regions import even_share
from accel.checkpoint.tensors import dtype_name, plain_name
from accel.common.errors import ConfigurationError
from accel.costs.layouts import Layout
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.fsdp.flat_members import FlatMembers
from accel.parallel.fsdp.route import RoutedWrappedModel
from accel.parallel.fsdp.sharding import ShardingAccelerator, autocast_forward, keeps_float32
from accel.parallel.microbatches import Microbatch
from accel.parallel.offers import Offer, Offered, Prospect
from accel.parallel.state.optimizer_trial import OptimizerFactory
from accel.parallel.state.shards import ModelOutline, Shard, flat_shards
from accel.parallel.state.stash import retire
from accel.parallel.wrapped_model import ShardedModuleMixin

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
        self.reshard_after_forward = reshard_after_forward
        self.flatten_parameters = flatten_parameters
        self.allows_skipped_layers = self.world_size == 1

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
        from accel.parallel.fsdp.fairscale_cpu import adapt_fairscale

        adapt_fairscale(self.device)
        units = self.start_sharding(model)
        outline = ModelOutline(model)
        # In reverse, so that a tied parameter ends up with the first of its names.
        names = {parameter: name for name, parameter in reversed(outline.parameters.items())}
        for parameter, name in names.items():
            _check_type(name, parameter)
        if self.gather_dtype:
            autocast_forward(model, self.device, self.gather_dtype)

        places = {child: (parent, key) for parent in model.modules() for key, child in parent.named_children()}
        # A flat unit's gradient is one message already, so FairScale's bucket would only hold another copy of it.
        are_all_flat = all(self._should_flatten(parameters) for _, parameters in units)
        bucket_mb = 0 if are_all_flat else _BUCKET_MB

        shards: list[Shard] = []
        for module, parameters in units:
            members = [(names[parameter], parameter.numel()) for parameter in parameters]
            flatten = self._should_flatten(parameters)
            self.stash.restore(parameters)
            unit = self._wrap_unit(module, flatten, bucket_mb)

            # What each of the unit's own parameters holds: all the members, or one.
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
        self.stash.fill(wrapped)
        return model, wrapped

    def _should_flatten(self, parameters: list[nn.Parameter]) -> bool:
        if self.options.has_parameter_groups:
            obstacle = "parameter_groups"
        elif len({parameter.requires_grad for parameter in parameters}) > 1:
            obstacle = "frozen parameters"
        elif len({parameter.dtype for parameter in parameters}) > 1:
            obstacle = "their types"
        else:
            return bool(self.flatten_parameters)
        if self.flatten_parameters is True:
            raise ConfigurationError(
                f"distributed.ddp_accelerator.flatten_parameters: true would merge parameters that {obstacle} "
                "must keep apart. Set it to 'auto'."
            )
        return False

    def _wrap_unit(self, module: nn.Module, flatten: bool, bucket_mb: int) -> Any:
        from accel.parallel.fsdp.fairscale_unit import FairScaleUnit

        dtype = None if keeps_float32(module) else self.gather_dtype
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
    is_frozen_in_half = parameter.dtype in (torch.bfloat16, torch.float16) and not parameter.requires_grad
    if parameter.dtype != torch.float32 and not is_frozen_in_half:
        raise ConfigurationError(
            f"fairscale_fsdp takes float32 parameters only, and frozen ones in half precision; '{name}' is "
            f"{dtype_name(parameter.dtype)}. Cast it, or use the 'torch_fsdp' backend."
        )


class FairScaleFsdpWrappedModel(RoutedWrappedModel):
    model: Any
    advice_on_routes = "Use the 'torch' backend, or 'torch_fsdp' if what is skipped lies within a block."

    def __init__(
        self,
        model: nn.Module,
        outline: ModelOutline,
        local_rank: int | None,
        world_size: int | None,
        shards: Sequence[Shard],
    ) -> None:
        super().__init__(model, outline, local_rank, world_size)
        self._shards = list(shards)
        self._flat_members = FlatMembers([])
        for path, unit in model.named_modules():
            if isinstance(unit, ShardedModuleMixin):
                place = f"'{plain_name(path)}'" if path else "the model"
                unit.before_turn = partial(self._take_turn, place)  # type: ignore[attr-defined]

    def parameter_shards(self) -> list[Shard]:
        return self._shards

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
        self._flat_members.spare_unused(optimizer)
        return optimizer

    def _backward(self, loss: torch.Tensor, microbatch: Microbatch) -> None:
        with self._flat_members.usage.counting(not microbatch.is_filler):
            loss.backward()

    def _take_turn(self, place: str, turn: str) -> None:
        self.route.take(f"{turn} of {place}")

    def _watch_views(self, members: list[Shard], module: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():
            for shard, view in zip(members, vars(module)["_unflattened_param_views"], strict=True):
                view.register_hook(partial(self._note_gradient, shard.name))

    def _note_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._flat_members.usage.note(name)
