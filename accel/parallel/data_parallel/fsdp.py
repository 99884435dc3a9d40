"""Sharding by torch's `fully_shard` (FSDP2), and the steps of a model that is sharded so."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from accel.common import devices
from accel.common.ranks import Ranks
from accel.common.torch_versions import allow_fsdp_to_finish_backward, fsdp_parameter_groups
from accel.costs.layouts import ParallelLayout
from accel.data.microbatches import tensors_in
from accel.parallel.data_parallel.collective_order import CollectiveOrder
from accel.parallel.data_parallel.units import keeps_float32
from accel.parallel.state.gradients import Usage
from accel.parallel.state.optimizers import FLAT_RANGES, Holding

_ADVICE_ON_ORDER = (
    "Call wrap_module only on parts that every batch runs, or set auto_wrap to false; or use the 'torch' backend."
)


def shard_unit(
    unit: nn.Module,
    parameters: Mapping[nn.Parameter, int],
    layout: ParallelLayout,
    device_mesh: DeviceMesh,
    gather_dtype: torch.dtype | None,
    is_root: bool,
    ignored: set[nn.Parameter],
) -> None:
    """Collective over the mesh. `parameters` are the unit's own, with the dimension along which each is sharded.

    They have their values. `ignored` are those within the module that belong to another unit.
    """
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
    from torch.distributed.tensor import Shard

    precision = MixedPrecisionPolicy()
    if gather_dtype:
        dtype = None if keeps_float32(unit) else gather_dtype
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    scalars = _lift_scalars(unit, parameters)
    fully_shard(
        unit,
        mesh=device_mesh,
        # The model's own parameters are needed again as soon as the backward pass starts.
        reshard_after_forward=not layout.keeps_gathered and not is_root,
        mp_policy=precision,
        shard_placement_fn=lambda parameter: Shard(parameters[parameter]),
        ignored_params=ignored or None,
        offload_policy=CPUOffloadPolicy(_can_pin()) if layout.is_offloaded else OffloadPolicy(),
    )
    if device_mesh.device_type != devices.HOST.type and devices.is_host(devices.collective_device()):
        # Gloo has a separate all-reduce for each kind of device, and a sum is the one that all of them have.
        unit.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]
    if scalars:
        unit.register_forward_pre_hook(partial(_show_as_scalars, scalars))


class Fsdp:
    """A sharded model's collectives. `ranks` are all that hold parts or replicas of the same layers."""

    def __init__(self, root: nn.Module, parameters: Mapping[str, nn.Parameter], ranks: Ranks) -> None:
        """Collective over the `ranks`."""
        from torch.distributed.fsdp import FSDPModule

        self.order_check = CollectiveOrder(root, ranks, _ADVICE_ON_ORDER)
        self.usage = Usage(parameters, ranks)
        self.has_unreduced = False
        self._root: Any = root
        self._units: list[Any] = [module for module in root.modules() if isinstance(module, FSDPModule)]
        self._parameters = parameters
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._is_alone = ranks.size == 1
        self._is_syncing = True
        self._is_filling = False

        root.register_forward_hook(self._after_forward)
        for group in self._groups():
            group.post_forward = partial(_post_forward, group, group.post_forward)
        if not self._is_alone:
            self._watch_units()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Collective. Around a step's passes: ranks send zeros for what they didn't use, and drop what none did."""
        with self.order_check.checking():
            if self._is_alone or self.has_unreduced or not self._is_syncing:
                yield
                return
            self._is_filling = True
            try:
                with self.usage.dropping_unused(self._parameters):
                    yield
            finally:
                self._is_filling = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Weights that stay gathered from a forward pass to its backward pass also stay for the step's next pass."""
        staying = [group for group in self._groups() if self._is_filling and not group._reshard_after_forward]
        for group in staying:
            group.reshard_after_backward = False
        try:
            yield
        finally:
            for group in staying:
                group.reshard_after_backward = True

    @contextmanager
    def syncing(self, is_syncing: bool) -> Iterator[None]:
        """Unless it is syncing, each rank holds whole gradients until `finish_reducing`."""
        before = self._is_syncing
        self._is_syncing = is_syncing
        self._root.set_requires_gradient_sync(is_syncing)
        try:
            yield
        finally:
            self._is_syncing = before
            self._root.set_requires_gradient_sync(before)

    def finish_reducing(self) -> None:
        """Collective."""
        if not self.has_unreduced:
            return
        # There is no public call for this; it is what torch's own pipeline stages do after their last microbatch.
        with self.syncing(True):
            state = self._root._get_fsdp_state()
            allow_fsdp_to_finish_backward(state)
            for unit in state._state_ctx.all_states:
                for group in fsdp_parameter_groups(unit):
                    group.post_backward()
            state._root_post_backward_final_callback()
        self.has_unreduced = False

    def reshard(self) -> None:
        """Free the gathered weights, which an update would leave stale."""
        for unit in self._units:
            unit.reshard()

    def _groups(self) -> list[Any]:
        return [group for unit in self._units for group in fsdp_parameter_groups(unit._get_fsdp_state())]

    def _watch_units(self) -> None:
        paths = {module: path for path, module in self._root.named_modules()}
        for unit in self._units:
            place = f"'{paths[unit]}'" if paths[unit] else "the model's own parameters"
            if unit is not self._root:
                unit.register_forward_pre_hook(partial(self.order_check.announce, place), prepend=True)
            for group in fsdp_parameter_groups(unit._get_fsdp_state()):
                group.post_backward = partial(self._reduce, group, group.post_backward, place)

    def _reduce(self, group: Any, post_backward: Callable[..., None], place: str, *arguments: Any) -> None:
        """FSDP joins the gradients that a unit has into one message, so every rank must have the same ones."""
        self.order_check.announce(f"the gradients of {place}")
        members = [member for member in group.fsdp_params if hasattr(member, "_unsharded_param")]
        gathered = {self._names[member.sharded_param]: member.unsharded_param for member in members}
        used = [name for name, parameter in gathered.items() if parameter.grad is not None]
        for name in used:
            self.usage.note(name)

        # At the end of the pass FSDP also comes here for the units that took no part in it.
        takes_part = bool(used) or group._training_state.name == "PRE_BACKWARD"
        if self._is_filling and takes_part:
            for parameter in gathered.values():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        post_backward(*arguments)

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self.has_unreduced = not self._is_syncing
        else:  # no backward pass will do it
            self.reshard()


def holding_like(sample: Any, device: torch.device) -> Holding:
    """Describe the optimizer's view: DTensors, whose operations see the whole parameter, unless offloaded."""
    from torch.distributed.tensor import distribute_tensor

    if sample.device.type != device.type:
        return FLAT_RANGES

    def part(number: int, tensor: torch.Tensor) -> torch.Tensor:
        return distribute_tensor(tensor, sample.device_mesh, sample.placements, src_data_rank=None)

    # torch's Muon computes in bfloat16, where another order of sums moves the update by some hundredths.
    return replace(FLAT_RANGES, part=part, tolerance=0.08)


def _post_forward(group: Any, post_forward: Callable[..., Any], *arguments: Any) -> Any:
    """Drop calls that the backward pass won't reach, such as a teacher's, from the list by which FSDP prefetches."""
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


def _lift_scalars(unit: nn.Module, parameters: Collection[nn.Parameter]) -> list[tuple[nn.Module, str]]:
    """Give 0-D parameters one dimension, since `fully_shard` refuses them. Returns their (module, name) pairs."""
    scalars = {parameter for parameter in parameters if parameter.dim() == 0}
    for parameter in scalars:
        parameter.data = parameter.data.view(1)
    return [(module, name) for module in unit.modules() for name, p in module._parameters.items() if p in scalars]


def _show_as_scalars(scalars: list[tuple[nn.Module, str]], unit: nn.Module, inputs: Any) -> None:
    for module, name in scalars:
        vars(module)[name] = module._parameters[name].view(())  # type: ignore[union-attr]
