"""Carrying a `ParallelLayout` out on a model: the second half of its preparation, after `training/prepare.py`.

The order is: probe and cut into stages; within each stage, compile and recompute; tensor, context and expert
parallelism; FSDP; and last, each rank reads its own part of the weights.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from accel.checkpoint.tensors import plain_name
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.costs.layouts import ParallelLayout
from accel.costs.schedules import is_zero_bubble
from accel.parallel.blocks import compile_and_recompute, transform_blocks
from accel.parallel.context import ContextSplit
from accel.parallel.data_parallel.fsdp import Fsdp, shard_unit
from accel.parallel.data_parallel.units import Sharding, autocast_forward, copy_views, with_parameters
from accel.parallel.expert.split import OWNERSHIP, ExpertSplit
from accel.parallel.options import TrainingOptions
from accel.parallel.ownership import Ownership
from accel.parallel.pipeline.replay import absent_weight
from accel.parallel.pipeline.stage import Stage, cut_into_stages, units_of_work
from accel.parallel.pipeline.weight_gradients import allow_deferral
from accel.parallel.rank_mesh import Axis, RankMesh
from accel.parallel.state.deferred_init import retire
from accel.parallel.state.shards import ModelOutline
from accel.parallel.tensor.split import TensorSplit
from accel.transforms.experts import expert_weights
from accel.transforms.patching import find_blocks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """Tensor, context and expert parallelism. Until they are started, the model runs whole."""

    tensor: TensorSplit | None
    context: ContextSplit | None
    experts: ExpertSplit | None

    @staticmethod
    def of(model: nn.Module, layout: ParallelLayout) -> "Splits":
        """Refuses sizes that don't fit the model. Doesn't communicate."""
        experts = ExpertSplit(model, layout.experts, layout.tensor) if layout.experts > 1 else None
        expert_paths = [layer.path for layer in experts.layers] if experts else []
        tensor = TensorSplit(model, layout.tensor, layout.splits_states, expert_paths) if layout.tensor > 1 else None
        context = ContextSplit(model, layout.context, layout.tensor) if layout.context > 1 else None
        return Splits(tensor, context, experts)

    def ownership_of(self, parameter: nn.Parameter) -> Ownership:
        if self.experts is not None and parameter in self.experts.weights:
            return OWNERSHIP
        if self.tensor is not None and parameter in self.tensor.plan.cuts:
            return Ownership(cut_among=("tensor",), cut_dimension=self.tensor.plan.cuts[parameter])
        return Ownership()

    def cut(self, parameter: nn.Parameter) -> nn.Parameter:
        """Leave the model with the part of a parameter that this rank computes with, and return that."""
        if self.experts is not None:
            self.experts.cut(parameter)
        return parameter if self.tensor is None else self.tensor.cut(parameter)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Turn all off, for a model that has its whole weights back: nothing communicates."""
        with ExitStack() as contexts:
            for split in (self.tensor, self.context, self.experts):
                if split is not None:
                    contexts.enter_context(split.suspended())
            yield


@dataclass(frozen=True)
class Parts:
    """This rank's part of a model, and what runs it along each axis."""

    layout: ParallelLayout
    mesh: RankMesh
    parameters: dict[str, nn.Parameter]
    """Those that it holds a part of, each under its first name."""
    ownership: dict[str, Ownership]
    """Of each of the model's parameters, within a stage that holds it."""
    splits: Splits
    stage: Stage | None
    fsdp: Fsdp | None
    same_layers: Ranks | None
    """The ranks that run the same layers as this one, if there are others."""


def parallelize(
    model: nn.Module,
    layout: ParallelLayout,
    splits: Splits,
    sharding: Sharding,
    options: TrainingOptions,
    example: dict[str, Any] | None,
) -> Parts:
    """Collective. A pipeline needs the `example`, and its split points. The caller then reads the deferred weights."""
    mesh = RankMesh.of(layout, Ranks().rank)
    units = sharding.choose_units(model, options, example) if layout.gathers_units else []
    stage = None
    if layout.is_pipeline:
        assert example is not None
        _check_split_points(model, layout)
        stage = Stage(model, cut_into_stages(model, layout, example, sharding.device), layout, mesh, sharding.device)
        compile_and_recompute(*units_of_work(model, stage.placement), options)
        _prepare_schedule(model, stage, layout)
    else:
        transform_blocks(model, options)

    names = {parameter: name for name, parameter in model.named_parameters()}
    held = {parameter for parameter, name in names.items() if stage is None or stage.holds(name)}
    ownership = {parameter: splits.ownership_of(parameter) for parameter in names}
    for weight in expert_weights(model):
        ownership[weight] = ownership[weight].for_experts(weight.shape, mesh)
    if splits.experts is not None:  # they become units of their own, which leave their adapters to the one around them
        of_experts = {module for layer in splits.experts.layers for module in layer.module.modules()}
        units = [unit for unit in units if unit not in of_experts]
    if stage is not None:  # a unit is gathered by one stage, for one call
        holders = stage.placement.holders
        units = [unit for unit in units if len({tuple(holders[names[each]]) for each in unit.parameters()}) == 1]
    for unit in [*units, model] if layout.gathers_units and stage is None else units:
        copy_views(unit)
    if dtype := sharding.gather_dtype(options):
        autocast_forward(model, sharding.device, dtype)

    root = model if stage is None else stage.root
    # Nothing changes a chunk's results in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPChunks\) returned a view")
    sharder = _Sharder(layout, mesh, splits, sharding, options) if layout.gathers_units else None
    by_unit = with_parameters(units, root)
    same_layers = _same_layers(mesh)
    with stage.hiding_hooks() if stage else nullcontext():
        with _without_others(model, held, sharding):
            for unit, its in by_unit:  # only one is whole at a time
                own = {}
                for parameter in its:
                    sharding.deferred.restore([parameter], keep=parameter in held)
                    if parameter in held:
                        own[splits.cut(parameter)] = ownership[parameter]
                if sharder is not None and (own or unit is root):
                    sharder.shard(unit, own, is_root=unit is root)
                    retire(parameter for parameter in its if parameter in held)
        now = ModelOutline(model).parameters
        parameters = {plain_name(name): now[plain_name(name)] for each, name in names.items() if each in held}
        fsdp = Fsdp(root, parameters, same_layers or Ranks()) if layout.gathers_units else None
    if stage is not None and fsdp is None:
        stage.weights = list(parameters.values())
    by_name = {plain_name(name): ownership[parameter] for parameter, name in names.items()}
    return Parts(layout, mesh, parameters, by_name, splits, stage, fsdp, same_layers)


def _check_split_points(model: nn.Module, layout: ParallelLayout) -> None:
    blocks = set(find_blocks(model)) if layout.ranks_a_block > 1 else set()
    for path in (path for path, module in model.named_modules() if module in blocks):
        for point in (point for point in layout.split_points or () if point.startswith(f"{path}.")):
            raise ConfigurationError(
                f"split_points: '{point}' lies within a block, which tensor_parallel, context_parallel and "
                f"expert_parallel need whole. Cut before '{path}'."
            )


def _prepare_schedule(model: nn.Module, stage: Stage, layout: ParallelLayout) -> None:
    if not is_zero_bubble(layout.schedule) or layout.stages == 1:
        return
    if layout.gathers_units:
        logger.warning("FSDP reduces each gradient within its backward pass, so '%s' defers none.", layout.schedule)
    else:
        allow_deferral(map(model.get_submodule, stage.placement.closed))


class _Sharder:
    """Makes FSDP's units, from parameters that have been cut."""

    def __init__(
        self, layout: ParallelLayout, mesh: RankMesh, splits: Splits, sharding: Sharding, options: TrainingOptions
    ) -> None:
        """Collective. Starts the splits."""
        device = sharding.device
        self._shard_unit = partial(shard_unit, layout=layout, gather_dtype=sharding.gather_dtype(options))
        self._expert_layers = splits.experts.layers if splits.experts else []

        replicas: tuple[Axis, ...] = ("replicas",) if mesh.replicas > 1 else ()
        tensor: tuple[Axis, ...] = ("tensor",) if splits.tensor else ()
        self._device_mesh = mesh.device_mesh(device, *replicas, Ownership().sharded_among, *tensor)
        if splits.context is not None:
            splits.context.start(mesh, device)
        if splits.tensor is not None:
            splits.tensor.start(self._device_mesh["tensor"])
            self._device_mesh = self._device_mesh[(*replicas, "shards")]
        if splits.experts is not None:
            splits.experts.start(mesh, options.compile)
            self._experts_mesh = mesh.device_mesh(device, *replicas, OWNERSHIP.sharded_among)

    def shard(self, unit: Any, own: dict[nn.Parameter, Ownership], is_root: bool) -> None:
        """Collective. Other ranks shard the experts than the rest of the module, so they make units within it."""
        dimensions = {parameter: ownership.shard_dimension for parameter, ownership in own.items()}
        layers = [layer for layer in self._expert_layers if not own.keys().isdisjoint(layer.weights)]
        of_experts = {weight for layer in layers for weight in layer.weights}
        # The outer unit comes first: it would not look for adapters within a module that is a unit already.
        self._shard_unit(unit, dimensions, device_mesh=self._device_mesh, is_root=is_root, ignored=of_experts)
        for layer in layers:
            adapters = set(layer.module.parameters()) - of_experts
            self._shard_unit(layer.module, dimensions, device_mesh=self._experts_mesh, is_root=False, ignored=adapters)
        if len(layers) == 1:  # the experts are then all-gathered while attention runs
            unit.set_modules_to_forward_prefetch([layers[0].module])


def _same_layers(mesh: RankMesh) -> Ranks | None:
    if mesh.stages == 1:
        return Ranks() if mesh.size > 1 else None
    group = mesh.group("replicas", "shards", "context", "tensor")
    return group.ranks if group else None


@contextmanager
def _without_others(model: nn.Module, held: set[nn.Parameter], sharding: Sharding) -> Iterator[None]:
    """Hide other stages' weights from FSDP. Afterwards the model has placeholders in their places."""
    tables = [module._parameters for module in model.modules()]
    places = [
        (table, key, each) for table in tables for key, each in table.items() if not (each is None or each in held)
    ]
    absent = {each: absent_weight(each.shape, each.dtype, sharding.device, each.requires_grad) for _, _, each in places}
    for table, key, _ in places:
        table[key] = None
    yield
    for table, key, parameter in places:
        table[key] = absent[parameter]
    retire(absent)
