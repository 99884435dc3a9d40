"""`accel tune`: one rank's share of a distributed run on one device, timed to find the best gradient splits."""

import itertools
import logging
import statistics
import time
from dataclasses import replace
from functools import partial

import torch

from accel.cluster.job import choose_device
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.offline.rehearsal import Rehearsal
from accel.parallel.microbatches import to_device
from accel.parallel.torch_ddp import TorchDdpAccelerator
from accel.training.experiment import Config
from accel.tuning import bank
from accel.tuning.readiness import Gradient, trace_gradients
from accel.tuning.splits import best_splits, default_splits, finish_time

logger = logging.getLogger(__name__)

_WARM_UP_STEPS, _TIMED_STEPS = 2, 5


def tune(
    config: Config, world_size: int, force: bool = False, bandwidth: float | None = None, latency: float | None = None
) -> bank.SplitsEntry:
    experiment = config.parse()
    device = choose_device(experiment.cluster, 0, 1)
    with config.naming_errors():
        accelerator = experiment.build_accelerator(world_size, device=device)
    if not isinstance(accelerator, TorchDdpAccelerator):
        raise ConfigurationError(
            f"{config.name}: only the 'torch' backend all-reduces gradients in groups, "
            f"so '{experiment.accelerator.name}' "
            "has no splits to tune. A sharded backend reduces block by block; "
            "a pipeline is planned by `accel partition`."
        )
    if world_size < 2 or accelerator.find_unused_parameters:
        cause = "one process reduces nothing" if world_size < 2 else "DDP ignores splits under find_unused_parameters"
        raise ConfigurationError(f"{config.name}: there is nothing to tune: {cause}.")
    rehearsal = Rehearsal.build(config, world_size, allocate=True)
    model, options = rehearsal.model.to(device), rehearsal.options
    accelerator.configure(model, options)
    key = bank.bank_key(model, rehearsal.example, options.global_batch_size, options.amp_dtype, device, world_size)

    def trace(batch: dict) -> tuple[list[Gradient], float]:
        start = time.perf_counter()
        with torch.autocast(device.type, options.amp_dtype, enabled=options.amp_dtype is not None):
            gradients = trace_gradients(model, (), to_device(batch, device))
        return gradients, time.perf_counter() - start - gradients[-1].ready

    order, _ = trace(rehearsal.example)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if unused := trainable - {gradient.name for gradient in order}:
        raise ConfigurationError(
            f"{config.name}: no gradient reaches {min(unused)}. Freeze it with trainer.no_grad first."
        )
    if not force and (entry := bank.read_splits(key, order)):
        logger.info("The bank has this entry already. Pass --force to tune again.")
        return entry
    # Only a step's last microbatch overlaps with communication.
    rehearsal.loader.distribute(0, world_size)
    steps = itertools.islice(rehearsal.loader.steps(), _WARM_UP_STEPS + _TIMED_STEPS)
    batches = [step.batches[-1] for step in steps if step.batches and model.loss_weight(step.batches[-1])]
    cycled = itertools.cycle(batches or [rehearsal.example])
    rehearsal.loader.close()
    threads = torch.get_num_threads()
    torch.set_num_threads(devices.thread_share(min(experiment.cluster.num_processes or world_size, world_size)))
    try:
        traces = [trace(next(cycled)) for _ in range(_WARM_UP_STEPS + _TIMED_STEPS)][_WARM_UP_STEPS:]
    finally:
        torch.set_num_threads(threads)
    times = [{gradient.name: gradient.ready for gradient in gradients} for gradients, _ in traces]
    gradients = [replace(g, ready=statistics.median(ready.get(g.name, g.ready) for ready in times)) for g in order]
    link = bank.choose_link(device, world_size, bandwidth, latency)
    splits = best_splits(gradients, partial(link.all_reduce_seconds, world_size=world_size))
    forward = statistics.median(seconds for _, seconds in traces)
    entry = bank.SplitsEntry(key=key, split_indices=splits, gradients=gradients, link=link, forward_seconds=forward)
    bank.store(key.path, entry)
    return entry


def describe_entry(entry: bank.SplitsEntry) -> str:
    width = max(len(gradient.name) for gradient in entry.gradients)
    lines = [f"index  {'gradient':<{width}}  {'kB':>10}  ready (ms)"]
    for index, gradient in enumerate(entry.gradients):
        mark = "  <- all-reduce" * (index in entry.split_indices)
        lines.append(
            f"{index:>5}  {gradient.name:<{width}}  {gradient.nbytes / 1e3:>10,.1f}  "
            f"{gradient.ready * 1e3:>10.2f}{mark}"
        )
    cost = partial(entry.link.all_reduce_seconds, world_size=entry.key.world_size)
    tuned, default = (
        finish_time(entry.gradients, s, cost) for s in (entry.split_indices, default_splits(entry.gradients))
    )
    return "\n".join(
        [
            *lines,
            f"Link: {entry.link}",
            f"Predicted backward pass with its all-reduces: {tuned * 1e3:.1f} ms; "
            f"{default * 1e3:.1f} ms with DDP's own buckets",
            f"split_indices: {entry.split_indices}",
            f"Bank entry: {entry.key.path}",
        ]
    )
