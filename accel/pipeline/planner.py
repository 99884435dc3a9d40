"""From a model and an example batch to a deployment."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from accel.common.errors import ConfigurationError, did_you_mean
from accel.pipeline.capture import Capture, FlatBatch, module_path
from accel.pipeline.deployment import Chunk, Deployment
from accel.pipeline.graph import CutGraph, Layer
from accel.pipeline.profiling import LayerCost, Profiler
from accel.pipeline.search import Costs, Plan, Problem, Weight, candidates, describe, search

logger = logging.getLogger("accel.pipeline")

_MOST_PROFILED_ROWS = 8


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    amp_dtype: torch.dtype | None
    optimizer_states: int
    bandwidth: float
    latency: float


def cut_graph(model: nn.Module, batch: FlatBatch, device: torch.device, amp_dtype: torch.dtype | None) -> CutGraph:
    saved = {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in module._buffers.keys() - module._non_persistent_buffers_set
    }
    return CutGraph(Capture(model, batch, device, amp_dtype), dict(model.named_parameters()), saved)


def count_rows(batch: Mapping[str, Any]) -> int | None:
    """The size of the first dimension, if every tensor agrees on it. Only then can a batch be cut by rows."""
    sizes = {len(leaf) for leaf in pytree.tree_leaves(batch) if torch.is_tensor(leaf) and leaf.dim()}
    return sizes.pop() if len(sizes) == 1 else None


def take_rows(batch: Mapping[str, Any], rows: slice | list[int]) -> dict[str, Any]:
    count = count_rows(batch)
    indices = range(count or 0)[rows] if isinstance(rows, slice) else rows

    def take(value: Any) -> Any:
        if torch.is_tensor(value):
            return value[rows] if value.dim() else value
        return [value[index] for index in indices] if is_per_row(value) else value

    def is_per_row(value: Any) -> bool:
        return (
            isinstance(value, list) and len(value) == count and not any(map(torch.is_tensor, pytree.tree_leaves(value)))
        )

    return dict(pytree.tree_map(take, dict(batch), is_leaf=is_per_row))


def plan_deployment(
    model: nn.Module,
    example: Mapping[str, Any],
    graph_for: Callable[[FlatBatch], CutGraph],
    problem: Problem,
    hardware: Hardware,
    split_points: Sequence[str] | None = None,
    measure: bool = True,
) -> Deployment:
    """`graph_for` captures the model for a batch, or returns an earlier capture that holds for it."""
    graph = graph_for(FlatBatch.of(example))
    layers = graph.layers()
    logger.info("Captured %d operations, which can be cut into up to %d parts.", len(graph.nodes), len(layers))
    if split_points is not None:
        problem = replace(problem, cuts=_cuts_before(split_points, layers, model))
    profiler = Profiler(graph, layers, model, hardware.device, hardware.amp_dtype)
    profiles: dict[int, list[LayerCost]] = {}
    sizes = [candidate.rows for candidate in candidates(problem, len(layers))]
    for rows, batch in _profile_batches(example, graph, sizes):
        logger.info("%s each part on %d rows.", "Profiling" if measure else "Estimating", rows)
        profiles[rows] = profiler.measure(batch) if measure else profiler.estimate(batch)
    parameters = dict(model.named_parameters())
    used = [[name for name in graph.state_in(layer.start, layer.stop) if name in parameters] for layer in layers]
    uses: dict[str, list[int]] = {}
    for index, names in enumerate(used):
        for name in names:
            uses.setdefault(name, []).append(index)
    used[-1] += [name for name in parameters if name not in uses]  # someone has to keep them
    weights = [
        Weight(p.nbytes, p.requires_grad, tuple(uses.get(name, [len(layers) - 1]))) for name, p in parameters.items()
    ]
    update = profiler.update_seconds_per_byte(hardware.optimizer_states, measure)
    costs = Costs(profiles, weights, hardware.optimizer_states, update, hardware.bandwidth, hardware.latency)
    plan = search(costs, problem)
    starts = ", ".join(layers[start].module or layers[start].anchor[0] for start in plan.bounds[1:-1]) or "nothing"
    logger.info("Chose %s, cut before %s: %.4g s a step.", describe(plan.candidate), starts, plan.seconds)
    return Deployment(
        model=type(model).__name__,
        parameter_shapes=parameter_shapes(model),
        world_size=problem.world_size,
        num_stages=plan.candidate.num_stages,
        schedule=problem.schedule,
        num_microbatches=plan.candidate.num_microbatches,
        microbatch_rows=plan.candidate.rows,
        recompute=plan.candidate.recompute,
        predicted_seconds=plan.seconds,
        is_measured=measure,
        chunks=_describe_chunks(plan, costs, graph, layers, used, parameters),
    )


def parameter_shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}


def _profile_batches(example: Mapping[str, Any], graph: CutGraph, sizes: list[int]) -> list[tuple[int, FlatBatch]]:
    """The smallest and the largest microbatch in question, as far as the captured graph holds for them."""
    count = count_rows(example)
    wanted = sorted({min(max(size, 2), _MOST_PROFILED_ROWS) for size in (min(sizes), max(sizes))}) if count else []
    batches = [(size, FlatBatch.of(take_rows(example, [row % (count or 1) for row in range(size)]))) for size in wanted]
    usable = [(size, batch) for size, batch in batches if graph.capture.bind(batch) is not None]
    return usable or [(count or max(sizes), FlatBatch.of(example))]


def _cuts_before(names: Sequence[str], layers: list[Layer], model: nn.Module) -> tuple[int, ...]:
    modules, cuts = [name for name, _ in model.named_modules(remove_duplicate=False)], []
    for name in names:
        if name not in modules:
            raise ConfigurationError(f"split_points: the model has no module '{name}'.{did_you_mean(name, modules)}")
        cut = next((index for index, layer in enumerate(layers) if f"{layer.module}.".startswith(f"{name}.")), 0)
        if not cut or cut in cuts:
            raise ConfigurationError(
                f"split_points: no stage can start at '{name}'. Name a module that has parameters, is not the first "
                "to run, and is not at the same place as another split point."
            )
        cuts.append(cut)
    return tuple(sorted(cuts))


def _describe_chunks(
    plan: Plan,
    costs: Costs,
    graph: CutGraph,
    layers: list[Layer],
    used: list[list[str]],
    parameters: Mapping[str, nn.Parameter],
) -> list[Chunk]:
    chunks, table = [], costs.at(plan.candidate.rows)
    for start, stop in zip(plan.bounds, plan.bounds[1:], strict=False):
        names = list(dict.fromkeys(name for names in used[start:stop] for name in names))
        span = graph.nodes[layers[start].start : layers[stop - 1].stop]
        nodes = [node for node in span if node in graph.pinned and node.op != "output"]
        forward, backward, activations, _ = table[:, start:stop].sum(1)
        copies = {name: 1 + parameters[name].requires_grad * (1 + costs.optimizer_states) for name in names}
        chunk = Chunk(
            starts_at=layers[start].anchor,
            modules=list(dict.fromkeys(layer.module for layer in layers[start:stop])),
            operations=[
                f"{module_path(node)}: {getattr(node.target, '__name__', node.name).partition('.')[0]}"
                for node in nodes
            ],
            parameters=names,
            parameter_count=sum(parameters[name].numel() for name in names),
            state_bytes=sum(parameters[name].nbytes * count for name, count in copies.items()),
            activation_bytes=activations,
            input_bytes=table[3, start],
            forward_seconds=forward,
            backward_seconds=backward,
        )
        chunks.append(chunk)
    return chunks
