"""From a model and an example batch to a deployment.

The example has a few rows, among them the longest. Each layer is priced on a small and a larger batch made of those
rows, and the search scales these prices to the microbatches that a step will really have. So planning costs the same
whatever the global batch is. Where the model joins its rows, a "row" is as many tokens as the longest one has.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from accel.common import devices
from accel.common.errors import ConfigurationError, did_you_mean
from accel.costs.bank import choose_rates
from accel.costs.layers import LayerCost, ModelCosts, Weight
from accel.costs.link import Link
from accel.costs.passes import time_memory
from accel.parallel.pipeline.graph.batches import FlatBatch, count_rows, row_size
from accel.parallel.pipeline.graph.capture import module_path
from accel.parallel.pipeline.graph.cuts import CutGraph, Layer
from accel.parallel.pipeline.graph.packing import longest_row, packed, packing_of, tokens_if_joined, with_rows
from accel.parallel.pipeline.graph.refusals import check_written_weights, written_weights
from accel.parallel.pipeline.plan.deployment import Chunk, Deployment
from accel.parallel.pipeline.plan.profiling import Profiler
from accel.parallel.pipeline.plan.search import Problem, candidates, search
from accel.parallel.pipeline.plan.tables import Plan, Tables

logger = logging.getLogger("accel.pipeline")

_MOST_PROFILED_TOKENS = 8192
"""Enough to keep a device busy, so that the time of a larger microbatch follows; and not enough to fill its memory."""
_MOST_PROFILED_ROWS_ON_HOST = 8


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    is_accelerator: bool
    """Whether the plan is for accelerators. `device` is the host all the same on a machine that has none."""
    amp_dtype: torch.dtype | None
    optimizer_states: int
    link: Link


@dataclass(frozen=True)
class Example:
    batch: Mapping[str, Any]
    """As it is padded. The graph takes it packed."""
    graph: CutGraph


def plan_deployment(
    model: nn.Module,
    example: Example,
    problem: Problem,
    hardware: Hardware,
    split_points: Sequence[str] | None = None,
    measure: bool = True,
) -> Deployment:
    graph = example.graph
    layers = graph.layers()
    logger.info("Captured %d operations, which can be cut into up to %d parts.", len(graph.nodes), len(layers))

    problem = replace(problem, can_split_batches=count_rows(example.batch) is not None)
    if split_points is not None:
        problem = replace(problem, cuts=_cuts_before(split_points, layers, model))
    if written_weights(graph):  # replicas would each change their own copy
        stages = problem.num_stages or problem.world_size
        check_written_weights(graph, problem.world_size, stages)
        problem = replace(problem, num_stages=stages)

    rates = choose_rates(hardware.is_accelerator, is_half_precision=hardware.amp_dtype is not None)
    profiler = Profiler(graph, layers, model, hardware.device, hardware.amp_dtype)
    microbatch_rows = [candidate.rows for candidate in candidates(problem, len(layers))]
    profiles: dict[float, list[LayerCost]] = {}
    deferrable_profiles: dict[float, list[LayerCost]] = {}
    for rows, batch in _batches_to_profile(model, example, microbatch_rows, hardware.device).items():
        logger.info("%s each part on %.4g rows.", "Profiling" if measure else "Estimating", rows)
        profiles[rows] = profiler.measure(batch) if measure else profiler.estimate(batch, rates)
        deferrable_profiles[rows] = profiler.deferrable(batch, profiles[rows])

    parameters = dict(model.named_parameters())
    names_by_layer = _parameters_by_layer(graph, layers, parameters)
    trainable_bytes = sum(weight.nbytes for weight in parameters.values() if weight.requires_grad)
    updated_on_a_rank = trainable_bytes // problem.world_size
    costs = ModelCosts(
        profiles=profiles,
        weights=_weights(names_by_layer, parameters),
        optimizer_states=hardware.optimizer_states,
        seconds_per_byte=time_memory(hardware.device, updated_on_a_rank) if measure else rates.seconds(nbytes=1),
        link=hardware.link,
    )
    deferrable = replace(costs, profiles=deferrable_profiles, weights=[])

    plan = search(costs, problem, deferrable)
    starts = [layers[start].module or layers[start].anchor[0] for start in plan.bounds[1:-1]]
    logger.info("Chose %s, cut before %s: %.4g s a step.", plan.candidate, ", ".join(starts) or "nothing", plan.seconds)

    return Deployment(
        model=type(model).__name__,
        parameter_shapes=parameter_shapes(model),
        world_size=problem.world_size,
        num_stages=plan.candidate.num_stages,
        schedule=plan.candidate.schedule,
        num_microbatches=plan.candidate.num_microbatches,
        microbatch_rows=plan.candidate.rows,
        recompute=plan.candidate.recompute,
        shard_optimizer=problem.shard_optimizer,
        predicted_seconds=plan.seconds,
        is_measured=measure,
        chunks=_describe_chunks(plan, costs, deferrable, graph, layers, names_by_layer, parameters),
    )


def parameter_shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}


def _batches_to_profile(
    model: nn.Module, example: Example, microbatch_rows: list[int], device: torch.device
) -> dict[float, FlatBatch]:
    """By their rows: near the smallest and the largest microbatch in question, if the graph holds for those."""
    packing = packing_of(model)

    def in_rows(batch: Mapping[str, Any], rows: int) -> float:
        return tokens_if_joined(batch, packing) / longest_row(example.batch, packing) or rows

    batches = {}
    if own_rows := count_rows(example.batch):
        most = _MOST_PROFILED_TOKENS // row_size(example.batch)
        if devices.is_host(device):
            most = min(most, _MOST_PROFILED_ROWS_ON_HOST)

        for wanted in (min(microbatch_rows), max(microbatch_rows)):
            rows = max(2, min(wanted, most))  # one row may need a graph of its own
            repeated = with_rows(example.batch, rows, packing)
            batch = packed(model, repeated)
            if example.graph.capture.bind(batch) is not None:
                batches[in_rows(repeated, rows)] = batch

    # Where rows can't be counted, the loader's batches are the microbatches, and the example stands for them.
    return batches or {in_rows(example.batch, own_rows or max(microbatch_rows)): packed(model, example.batch)}


def _cuts_before(names: Sequence[str], layers: list[Layer], model: nn.Module) -> tuple[int, ...]:
    """The number of the first layer in each of these modules."""
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    cuts = []
    for name in names:
        if name not in modules:
            raise ConfigurationError(f"split_points: the model has no module '{name}'.{did_you_mean(name, modules)}")
        inside = [index for index, layer in enumerate(layers) if f"{layer.module}.".startswith(f"{name}.")]
        if not inside or inside[0] == 0 or inside[0] in cuts:
            raise ConfigurationError(
                f"split_points: no stage can start at '{name}'. Name a module that has parameters, is not the first "
                "to run, is not at the same place as another split point, and does not lie between two uses of a "
                "buffer that the forward pass updates."
            )
        cuts.append(inside[0])
    return tuple(sorted(cuts))


def _parameters_by_layer(
    graph: CutGraph, layers: list[Layer], parameters: Mapping[str, nn.Parameter]
) -> list[list[str]]:
    by_layer = [[name for name in graph.state_in(layer.start, layer.stop) if name in parameters] for layer in layers]
    used = set(itertools.chain.from_iterable(by_layer))
    by_layer[-1] += [name for name in parameters if name not in used]  # someone has to keep them
    return by_layer


def _weights(names_by_layer: list[list[str]], parameters: Mapping[str, nn.Parameter]) -> list[Weight]:
    users = defaultdict(list)
    for layer, names in enumerate(names_by_layer):
        for name in names:
            users[name].append(layer)
    return [Weight(weight.nbytes, weight.requires_grad, tuple(users[name])) for name, weight in parameters.items()]


def _describe_chunks(
    plan: Plan,
    costs: ModelCosts,
    deferrable: ModelCosts,
    graph: CutGraph,
    layers: list[Layer],
    names_by_layer: list[list[str]],
    parameters: Mapping[str, nn.Parameter],
) -> list[Chunk]:
    layer_costs = costs.at(plan.candidate.rows)
    deferred = deferrable.at(plan.candidate.rows)
    state_bytes = Tables(costs, plan.candidate).state_bytes
    chunks = []
    for start, stop in itertools.pairwise(plan.bounds):
        names = list(dict.fromkeys(itertools.chain.from_iterable(names_by_layer[start:stop])))
        weights = [parameters[name] for name in names]

        nodes = graph.nodes[layers[start].start : layers[stop - 1].stop]
        operations = [_describe_node(node) for node in nodes if node in graph.pinned and node.op != "output"]

        chunk = Chunk(
            starts_at=layers[start].anchor,
            modules=list(dict.fromkeys(layer.module for layer in layers[start:stop])),
            operations=operations,
            parameters=names,
            parameter_count=sum(weight.numel() for weight in weights),
            state_bytes=state_bytes[start, stop],
            activation_bytes=layer_costs.activation_bytes[start:stop].sum(),
            input_bytes=layer_costs.input_bytes[start],
            forward_seconds=layer_costs.forward[start:stop].sum(),
            backward_seconds=layer_costs.backward[start:stop].sum(),
            deferred_seconds=deferred.backward[start:stop].sum(),
            deferred_bytes=deferred.activation_bytes[start:stop].sum(),
        )
        chunks.append(chunk)
    return chunks


def _describe_node(node: torch.fx.Node) -> str:
    """As 'blocks.0.up: linear'."""
    operation, _, _overload = getattr(node.target, "__name__", node.name).partition(".")
    return f"{module_path(node)}: {operation}"
