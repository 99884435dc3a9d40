"""`accel tune`: timing one rank's share of a run on one device, to find the best DDP gradient bucket boundaries."""

import itertools
import json
import logging
import statistics
import time
from dataclasses import replace
from typing import Any

import torch

from accel.backends.auto import AutoAccelerator
from accel.backends.layouts import TorchDdpAccelerator
from accel.cluster.placement import choose_device
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.flops import FlopsPerToken
from accel.costs import bank
from accel.costs.splits import Gradient, best_splits, default_splits, finish_time, trace_gradients
from accel.data.batching.costs import PLAIN_OVERHEAD, overhead_on
from accel.data.microbatches import to_device
from accel.run.auto_backend import predict_ranking
from accel.run.config import Config
from accel.run.planned_run import PlannedRun

logger = logging.getLogger(__name__)

_WARM_UP_STEPS = 2
_TIMED_STEPS = 5


def tune(
    config: Config, world_size: int, force: bool = False, bandwidth: float | None = None, latency: float | None = None
) -> bank.SplitsEntry:
    device = choose_device(config.parse().cluster)
    devices.activate(device)
    config = _as_auto_would_run(config, world_size, bandwidth, latency)
    accelerator = _tunable_accelerator(config, world_size, device)

    planned = PlannedRun.build(config, world_size, allocate=True)
    model = planned.model.to(device)
    options = planned.options
    accelerator.configure(model, options)

    order, _ = _trace(planned, planned.example)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if unused := trainable - {gradient.name for gradient in order}:
        raise ConfigurationError(
            f"{config.name}: no gradient reaches {min(unused)}. Freeze it with trainer.no_grad first."
        )

    key = bank.bank_key(model, planned.example, options.global_batch_size, options.amp_dtype, device, world_size)
    if not force and (entry := bank.read_splits(key, order)):
        logger.info("The bank has this entry already. Pass --force to tune again.")
        return entry

    gradients, forward_seconds = _time_steps(planned, order)
    link = bank.choose_link(device, world_size, bandwidth, latency)
    splits = best_splits(gradients, link, world_size)
    entry = bank.SplitsEntry(
        key=key, split_indices=splits, gradients=gradients, link=link, forward_seconds=forward_seconds
    )
    bank.store(key.path, entry)
    return entry


def describe_entry(entry: bank.SplitsEntry) -> str:
    width = max(len(gradient.name) for gradient in entry.gradients)
    lines = [f"index  {'gradient':<{width}}  {'kB':>10}  ready (ms)"]
    for index, gradient in enumerate(entry.gradients):
        line = f"{index:>5}  {gradient.name:<{width}}  {gradient.nbytes / 1e3:>10,.1f}  {gradient.ready * 1e3:>10.2f}"
        lines.append(f"{line}  <- all-reduce" if index in entry.split_indices else line)

    world_size = entry.key.world_size
    tuned = finish_time(entry.gradients, entry.split_indices, entry.link, world_size)
    default = finish_time(entry.gradients, default_splits(entry.gradients), entry.link, world_size)
    lines += [
        f"Link: {entry.link}",
        f"Predicted backward pass with its all-reduces: {tuned * 1e3:.1f} ms; "
        f"{default * 1e3:.1f} ms with DDP's own buckets",
        f"split_indices: {entry.split_indices}",
        f"Bank entry: {entry.key.path}",
    ]
    return "\n".join(lines)


def _as_auto_would_run(config: Config, world_size: int, bandwidth: float | None, latency: float | None) -> Config:
    """Apply `auto`'s predicted choice to the config, since tuned splits hold for one microbatch size only."""
    if config.parse().accelerator.constructor is not AutoAccelerator:
        return config
    ranking = predict_ranking(config, PlannedRun.build(config, world_size, allocate=False), bandwidth, latency)
    assert ranking is not None
    if not ranking.fitting:
        raise ConfigurationError(f"{config.name}: {ranking.explain_failure()}")
    choice = ranking.candidates[0]
    logger.info("'auto' is predicted to choose %s: %s", choice.name, json.dumps(choice.overrides()))
    return replace(Config.load(config.data, choice.overrides()), name=f"{config.name} (as 'auto' would run it)")


def _tunable_accelerator(config: Config, world_size: int, device: torch.device) -> TorchDdpAccelerator:
    experiment = config.parse()
    with config.naming_errors():
        accelerator = experiment.build_accelerator(world_size, device=device)

    if not isinstance(accelerator, TorchDdpAccelerator):
        raise ConfigurationError(
            f"{config.name}: only the 'torch' backend all-reduces gradients in groups, so "
            f"'{experiment.accelerator.name}' has no splits to tune. A sharded backend reduces block by block; "
            "a pipeline is planned by `accel partition`."
        )
    if world_size < 2:
        raise ConfigurationError(f"{config.name}: there is nothing to tune: one process reduces nothing.")
    if accelerator.settings.find_unused_parameters:
        raise ConfigurationError(
            f"{config.name}: there is nothing to tune: DDP ignores splits under find_unused_parameters."
        )
    return accelerator


def _time_steps(planned: PlannedRun, order: list[Gradient]) -> tuple[list[Gradient], float]:
    """Return the gradients with their median ready times, and the forward pass's median seconds."""
    count = _WARM_UP_STEPS + _TIMED_STEPS
    batches = itertools.islice(itertools.cycle(_last_microbatches(planned, count)), count)

    with planned.target.share_of_cores():
        traces = [_trace(planned, batch) for batch in batches][_WARM_UP_STEPS:]

    ready_by_step = [{gradient.name: gradient.ready for gradient in gradients} for gradients, _ in traces]
    medians = []
    for gradient in order:
        times = [ready.get(gradient.name, gradient.ready) for ready in ready_by_step]
        medians.append(replace(gradient, ready=statistics.median(times)))
    return medians, statistics.median(seconds for _, seconds in traces)


def _last_microbatches(planned: PlannedRun, count: int) -> list[dict[str, Any]]:
    """Return the last microbatch of each of rank 0's first steps. Only that one overlaps with communication."""
    loader = planned.loader
    device = planned.target.device

    # Partition the batches as the trainer does.
    flops_per_token = FlopsPerToken.of(planned.model)
    loader.distribute(
        0,
        planned.world_size,
        repeat_shapes=not devices.is_host(device),
        overhead=overhead_on(device, PLAIN_OVERHEAD, flops_per_token, planned.options.amp_dtype),
        packing=planned.model.packed_parts,
        head_share=flops_per_token.head_share,
    )

    lasts = [step.batches[-1] for step in itertools.islice(loader.steps(), count) if step.batches]
    loader.close()
    return [batch for batch in lasts if planned.model.loss_weight(batch)] or [planned.example]


def _trace(planned: PlannedRun, batch: dict[str, Any]) -> tuple[list[Gradient], float]:
    """Return the gradients of one pass with their ready times, and the seconds of its forward pass."""
    device = planned.target.device
    amp_dtype = planned.options.amp_dtype
    inputs = to_device(planned.model.pack_microbatch(batch), device)
    start = time.perf_counter()
    with torch.autocast(device.type, amp_dtype, enabled=amp_dtype is not None):
        gradients = trace_gradients(planned.model, (), inputs)
    backward_seconds = gradients[-1].ready
    return gradients, time.perf_counter() - start - backward_seconds
