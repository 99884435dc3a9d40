"""The `torch_fsdp` backend: torch's `fully_shard` (FSDP2)."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from accel.checkpoint.regions import FlatRange, even_share
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.torch_versions import allow_fsdp_to_finish_backward, fsdp_parameter_groups
from accel.costs.layouts import Layout
from accel.costs.memory import ModelSize, rank_bytes
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.fsdp.route import RoutedWrappedModel
from accel.parallel.fsdp.sharding import ShardingAccelerator, autocast_forward, keeps_float32
from accel.parallel.microbatches import Microbatch, StepResult, tensors_in
from accel.parallel.offers import Offer, Offered, Prospect
from accel.parallel.options import TrainingOptions
from accel.parallel.rank_mesh import Axis, RankMesh
from accel.parallel.state.optimizer_trial import FLAT_RANGES, Holding
from accel.parallel.state.shards import ModelOutline, Shard
from accel.parallel.state.stash import retire
from accel.parallel.state.usage import Usage


@DdpAccelerator.register("torch_fsdp")
class TorchFsdpAccelerator(ShardingAccelerator):
    """torch's `fully_shard`: parameters, gradients and optimizer state are cut along their first dimension.

    With `shard_size`, each group of that many ranks holds one copy of the model (hybrid sharding). `cpu_offload` keeps
    the shards in main memory, and runs the optimizer there.
    """

    def __init__(
        self,
        *,
        mixed_precision: bool = False,
        reshard_after_forward: bool = True,
        shard_size: PositiveInt | None = None,
        cpu_offload: bool = False,
        auto_wrap: bool = True,
        example_batch: dict[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        placement = {"local_rank": local_rank, "world_size": world_size, "cuda_device": cuda_device}
        super().__init__(mixed_precision=mixed_precision, auto_wrap=auto_wrap, example_batch=example_batch, **placement)
        self.reshard_after_forward = reshard_after_forward
        self.cpu_offload = cpu_offload
        self.shard_size = shard_size or self.world_size
        if self.world_size % self.shard_size:
            raise ConfigurationError(
                f"shard_size ({shard_size}) must divide the number of processes ({self.world_size})."
            )

    @property
    def shard_count(self) -> int:
        return self.shard_size

    @property
    def is_offloading(self) -> bool:
        """On the CPU the shards are in main memory as it is."""
        return self.cpu_offload and not devices.is_host(self.device)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        for shards in prospect.shard_counts(prospect.world_size):
            replicas = prospect.world_size // shards
            options = {"shard_size": shards} if replicas > 1 else {}
            yield Offer(Layout(replicas=replicas, shards=shards, gathers_units=True), options)
            layout = Layout(replicas=replicas, shards=shards, gathers_units=True, keeps_gathered=True)
            yield Offer(layout, options | {"reshard_after_forward": False})

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        return rank_bytes(size, options.optimizer_states, shards=self.shard_size, is_offloaded=self.is_offloading)

    def wrap_model(self, model: M) -> tuple[M, "TorchFsdpWrappedModel"]:
        units = self.start_sharding(model)
        outline = ModelOutline(model)
        mesh = RankMesh(rank=self.rank, replicas=self.world_size // self.shard_size, shards=self.shard_size)
        axes: tuple[Axis, ...] = ("replicas", "shards") if mesh.replicas > 1 else ("shards",)
        self.shard_units(model, units, mesh.device_mesh(self.device, *axes))
        wrapped = TorchFsdpWrappedModel(model, outline, self.local_rank, mesh, self.device)
        wrapped.options = self.options
        self.stash.fill(wrapped)
        return model, wrapped

    def shard_units(
        self,
        model: nn.Module,
        units: list[tuple[nn.Module, list[nn.Parameter]]],
        device_mesh: DeviceMesh,
        cut: Callable[[list[nn.Parameter]], None] | None = None,
    ) -> None:
        """Collective. One unit at a time is whole. `cut` may replace its parameters before they are sharded."""
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        for unit, parameters in units:
            self.stash.restore(parameters)
            if cut:
                cut(parameters)
            scalars = _lift_scalars(unit, parameters)
            fully_shard(
                unit,
                mesh=device_mesh,
                # The model's own parameters are needed again as soon as the backward pass starts.
                reshard_after_forward=self.reshard_after_forward and unit is not model,
                mp_policy=self._precision_of(unit),
                offload_policy=CPUOffloadPolicy(_can_pin()) if self.is_offloading else OffloadPolicy(),
            )
            if not devices.is_host(self.device) and devices.is_host(devices.collective_device()):
                # Gloo has a separate all-reduce for each kind of device, and a sum is the one that all of them have.
                unit.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]
            if scalars:
                unit.register_forward_pre_hook(partial(_show_as_scalars, scalars))
            retire(parameters)
        if self.gather_dtype:
            autocast_forward(model, self.device, self.gather_dtype)

    def _precision_of(self, unit: nn.Module) -> Any:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        if not self.gather_dtype:
            return MixedPrecisionPolicy()
        dtype = None if keeps_float32(unit) else self.gather_dtype
        return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


class TorchFsdpWrappedModel(RoutedWrappedModel):
    advice_on_routes = (
        "Call wrap_module only on parts that every batch runs, or set auto_wrap to false; or use the 'torch' backend."
    )

    def __init__(
        self,
        model: nn.Module,
        outline: ModelOutline,
        local_rank: int | None,
        mesh: RankMesh,
        device: torch.device,
    ) -> None:
        from torch.distributed.fsdp import FSDPModule

        super().__init__(model, outline, local_rank, mesh.size)
        self._mesh = mesh
        self._device = device
        self._units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._is_syncing = True
        self._has_unreduced = False

        sharded = ModelOutline(model).parameters
        self._shards = [self._shard_of(name, sharded[name]) for name in outline.catalog().tensors if name in sharded]
        model.register_forward_hook(self._after_forward)

        self._parameters = {shard.name: shard.holder for shard in self._shards}
        self._names = {shard.holder: shard.name for shard in self._shards}
        self._usage = Usage(self._parameters)
        self._is_filling = False
        for unit in self._units:
            for group in fsdp_parameter_groups(unit._get_fsdp_state()):
                group.post_forward = partial(_post_forward, group, group.post_forward)
        if self.world_size > 1:
            self._watch_units()

    def arrange_ranks(self) -> RankMesh:
        return self._mesh

    @property
    def device(self) -> torch.device:
        """Offloaded parameters are not where the model runs."""
        return self._device

    def parameter_shards(self) -> list[Shard]:
        return self._shards

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        if self.world_size == 1 or self._has_unreduced or not self._is_syncing:
            return super().forward_backward(microbatches, scaler)
        self._is_filling = True
        try:
            with self._usage.dropping_unused(self._parameters):
                return super().forward_backward(microbatches, scaler)
        finally:
            self._is_filling = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Weights that stay gathered from a forward pass to its backward pass also stay for the step's next pass."""
        groups = [group for unit in self._units for group in fsdp_parameter_groups(unit._get_fsdp_state())]
        staying = [group for group in groups if self._is_filling and not group._reshard_after_forward]
        for group in staying:
            group.reshard_after_backward = False
        try:
            yield
        finally:
            for group in staying:
                group.reshard_after_backward = True

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Each rank holds whole gradients until they are reduced."""
        before = self._is_syncing
        self._is_syncing = False
        self._units[0].set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self._is_syncing = before
            self._units[0].set_requires_gradient_sync(before)

    def allreduce_grads(self) -> None:
        if not self._has_unreduced:
            return
        # There is no public call for this; it is what torch's own pipeline stages do after their last microbatch.
        self._units[0].set_requires_gradient_sync(True)
        state = self._units[0]._get_fsdp_state()
        allow_fsdp_to_finish_backward(state)
        for unit in state._state_ctx.all_states:
            for group in fsdp_parameter_groups(unit):
                group.post_backward()
        state._root_post_backward_final_callback()
        self._units[0].set_requires_gradient_sync(self._is_syncing)
        self._has_unreduced = False

    def _shard_of(self, name: str, parameter: nn.Parameter) -> Shard:
        rows = even_share(parameter.shape[0], self._mesh.index("shards"), self._mesh.shards)
        row_size = math.prod(parameter.shape[1:])
        region = FlatRange(rows.start * row_size, rows.stop * row_size)
        return Shard(name, parameter, region, owned=self._mesh.is_first_replica)

    def _backward(self, loss: torch.Tensor, microbatch: Microbatch) -> None:
        with self._usage.counting(not microbatch.is_filler):
            loss.backward()

    def _holding(self, trainable: Sequence[Shard]) -> Holding | None:
        """The optimizer gets DTensors, whose operations see the whole parameter; but not those of offloaded ones."""
        from torch.distributed.tensor import distribute_tensor

        sample: Any = trainable[0].holder
        if sample.device.type != self.device.type:
            return FLAT_RANGES

        def part(number: int, tensor: torch.Tensor) -> torch.Tensor:
            return distribute_tensor(tensor, sample.device_mesh, sample.placements, src_data_rank=None)

        # torch's Muon computes in bfloat16, where another order of sums moves the update by some hundredths.
        return replace(FLAT_RANGES, part=part, tolerance=0.08)

    def _watch_units(self) -> None:
        paths = {module: path for path, module in self.model.named_modules()}
        for unit in self._units:
            place = f"'{paths[unit]}'" if paths[unit] else "the model's own parameters"
            if unit is not self.model:
                unit.register_forward_pre_hook(partial(self.route.take, place), prepend=True)
            for group in fsdp_parameter_groups(unit._get_fsdp_state()):
                group.post_backward = partial(self._reduce, group, group.post_backward, place)

    def _reduce(self, group: Any, post_backward: Callable[..., None], place: str, *arguments: Any) -> None:
        """FSDP joins the gradients that a unit has into one message, so every rank must have the same ones."""
        self.route.take(f"the gradients of {place}")
        members = [member for member in group.fsdp_params if hasattr(member, "_unsharded_param")]
        gathered = {self._names[member.sharded_param]: member.unsharded_param for member in members}
        used = [name for name, parameter in gathered.items() if parameter.grad is not None]
        for name in used:
            self._usage.note(name)

        # At the end of the pass FSDP also comes here for the units that took no part in it.
        takes_part = bool(used) or group._training_state.name == "PRE_BACKWARD"
        if self._is_filling and takes_part:
            for parameter in gathered.values():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        post_backward(*arguments)

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self._has_unreduced = not self._is_syncing
        else:  # no backward pass will free the gathered weights, and they would go stale
            for unit in self._units:
                unit.reshard()


def _post_forward(group: Any, post_forward: Callable[..., Any], *arguments: Any) -> Any:
    """The backward pass gathers ahead, by the list of all calls. Leave out those it won't reach, as a teacher's."""
    calls = group.comm_ctx.post_forward_order
    count = len(calls)
    output = post_forward(*arguments)
    if len(calls) > count and not any(tensor.requires_grad for tensor in tensors_in(output)):
        calls.pop()
        group._post_forward_indices.pop()
    return output


def _can_pin() -> bool:
    """Where memory never counts as pinned, FSDP pins a second copy for the optimizer, and gathers from the first."""
    try:
        return torch.zeros(1).pin_memory().is_pinned()
    except RuntimeError:  # the device has no allocator for it
        return False


def _lift_scalars(unit: nn.Module, parameters: list[nn.Parameter]) -> list[tuple[nn.Module, str]]:
    """`fully_shard` refuses a parameter of no dimensions, so it gets one. Returns where they stand."""
    scalars = {parameter for parameter in parameters if parameter.dim() == 0}
    for parameter in scalars:
        parameter.data = parameter.data.view(1)
    return [(module, name) for module in unit.modules() for name, p in module._parameters.items() if p in scalars]


def _show_as_scalars(scalars: list[tuple[nn.Module, str]], unit: nn.Module, inputs: Any) -> None:
    for module, name in scalars:
        vars(module)[name] = module._parameters[name].view(())  # type: ignore[union-attr]
