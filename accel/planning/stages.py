"""Planning a pipeline: searching its layouts, and writing the best one down as a deployment."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from accel.common.arithmetic import ceil_div
from accel.common.errors import ConfigurationError, did_you_mean
from accel.costs.layouts import Layout
from accel.costs.pricing import Hardware
from accel.costs.schedules import TYPICAL_SECONDS, chunks_per_rank
from accel.costs.stage_pricing import StageCosts
from accel.parallel.options import TrainingOptions
from accel.planning.deployment import Chunk, Deployment
from accel.planning.offers import Offer
from accel.planning.search import Estimate, Search
from accel.planning.survey import Pins, Sizing, Survey
from accel.transforms.patching import find_blocks, has_parameters, is_callable


def best_pipeline(
    model: nn.Module,
    options: TrainingOptions,
    layouts: Sequence[Layout],
    recompute: bool | None,
    hardware: Hardware,
    memory_limit: float | None,
) -> tuple[Estimate, Survey]:
    """Return the fastest of the layouts that fits, with its cuts and microbatches; or if none does, the smallest."""
    first = layouts[0]
    pins = Pins(Sizing(options.batch_size, options.max_tokens), recompute)
    is_on_host = not hardware.rates.is_accelerator
    fewest_chunks = min(layout.stages * chunks_per_rank(layout.schedule, layout.stages) for layout in layouts)
    may_cut_blocks = not first.split_points and first.ranks_a_block == 1
    for is_fine in (False, True):
        layers = _layers_for(model, first.split_points or (), is_fine)
        is_last_try = is_fine or not may_cut_blocks
        if is_last_try or len(layers) >= fewest_chunks:  # too few blocks are not worth a trace
            survey = Survey.of(model, options, pins, is_on_host, layouts[-1].data_ranks, layers)
            parts = 1 + sum(map(bool, survey.workload.first.starts))
            if is_last_try or parts >= fewest_chunks:
                break
    search = Search(survey, hardware, first.size, memory_limit, reserve=1.0)
    estimates = [estimate for layout in layouts for estimate in search.estimates(Offer(layout))]
    if not estimates:
        raise ConfigurationError(
            f"The model can be cut into at most {parts} parts, too few for these stages on {first.size} processes. "
            "Ask for fewer stages."
        )
    return min(estimates, key=lambda estimate: estimate.order), survey


def _layers_for(model: nn.Module, split_points: Sequence[str], is_fine: bool) -> list[nn.Module]:
    """Return the modules before which a cut may fall: the blocks, or the smallest layers that have weights."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for point in split_points:
        if point not in modules and point not in dict(model.named_parameters(remove_duplicate=False)):
            raise ConfigurationError(
                f"split_points: the model has no module '{point}'.{did_you_mean(point, list(modules))}"
            )
    blocks = set(find_blocks(model))
    named = {modules[point] for point in split_points if point in modules}

    def layers_in(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            inner = set(child.modules()) - {child}
            is_whole = (child in blocks and not is_fine) or (child in named and blocks.isdisjoint(inner))
            is_smallest = is_fine and has_parameters(child) and not any(map(has_parameters, inner))
            if is_callable(child) and named.isdisjoint(inner) and (is_whole or is_smallest):
                yield child
            else:
                yield from layers_in(child)

    return list(dict.fromkeys(layers_in(model)))


def as_deployment(estimate: Estimate, survey: Survey, is_measured: bool) -> Deployment:
    layout = estimate.offer.layout
    costs = StageCosts(replace(layout, split_points=estimate.cost.cuts), estimate.situation)
    bounds = costs.smallest_bounds()
    assert bounds is not None
    counted = survey.workload.first
    forward, backward = costs.layer_seconds
    deferred_share = costs.deferred_share * TYPICAL_SECONDS.weights / TYPICAL_SECONDS.backward
    weights = dict(survey.model.named_parameters())

    chunks = []
    for start, stop in itertools.pairwise(bounds):
        names = [
            name for name, weight in weights.items() if any(start <= each < stop for each in counted.users[weight])
        ]
        names.sort(key=lambda name: min(layer for layer in counted.users[weights[name]] if layer >= start))
        chunk = Chunk(
            starts_at=counted.starts[start],
            modules=list(dict.fromkeys(name.rpartition(".")[0] for name in names)),
            parameters=names,
            parameter_count=sum(weights[name].numel() for name in names),
            state_bytes=costs.state_bytes[start, stop],
            activation_bytes=costs.activation_bytes[start, stop],
            working_bytes=costs.working_bytes[start, stop],
            input_bytes=costs.crossing_bytes[start],
            forward_seconds=forward[start:stop].sum(),
            backward_seconds=backward[start:stop].sum(),
            deferred_seconds=backward[start:stop].sum() * deferred_share,
            deferred_bytes=costs.deferred_bytes[start, stop],
        )
        chunks.append(chunk)

    return Deployment(
        model=type(survey.model).__name__,
        parameter_shapes=parameter_shapes(survey.model),
        world_size=layout.size,
        num_stages=layout.stages,
        schedule=layout.schedule,
        num_microbatches=costs.count,
        microbatch_rows=ceil_div(survey.rows.share(layout.data_ranks), costs.count),
        recompute=estimate.situation.recompute,
        shard_optimizer=layout.shard_optimizer,
        ranks_a_layer=layout.context * layout.tensor,
        laps=counted.laps,
        predicted_seconds=estimate.cost.seconds,
        is_measured=is_measured,
        chunks=chunks,
    )


def parameter_shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}
