"""`accel train --dry-run`: the plan of a run, with what `auto` would choose, or else its memory on each backend."""

import math
from dataclasses import replace

from accel.common import devices
from accel.common.errors import AccelError
from accel.costs.capacity import free_memory
from accel.costs.counts import count_pass
from accel.costs.memory import ModelSize
from accel.experiment.config import Config
from accel.experiment.prediction import predict_ranking
from accel.experiment.rehearsal import Rehearsal
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.auto.accelerator import AutoAccelerator
from accel.parallel.auto.ranking import Ranking, describe_bytes
from accel.parallel.blocks import find_blocks
from accel.training.steps import find_example
from accel.training.token_limit import tokens_that_fit, training_need


def describe_plan(
    config: Config, world_size: int, nodes: int, bandwidth: float | None = None, latency: float | None = None
) -> str:
    """The text of `accel train --dry-run`."""
    plan = Rehearsal.build(config, world_size, allocate=False, nodes=nodes)
    trainer = plan.experiment.trainer
    epoch_steps = plan.loader.steps_per_epoch
    total_steps = trainer.total_steps(epoch_steps)
    if trainer.learning_rate_scheduler:  # it checks its options against the run's length
        with config.naming_errors():
            trainer.learning_rate_scheduler.build().attach(trainer.optimizer.build([]), total_steps)

    step_rows = plan.loader.settings.global_batch_size or 1
    if ranking := predict_ranking(config, plan, bandwidth, latency):
        division = ""
        ending = _describe_ranking(ranking)
    else:
        plan = _with_token_limit(plan)
        rank_rows = math.ceil(step_rows / world_size)
        division = _describe_division(plan, rank_rows)
        ending = _describe_memory(plan, _longest_rows(plan, rank_rows))

    lines = [
        f"Ranks    {world_size} on {nodes} node{'s' * (nodes > 1)}, backend '{plan.experiment.accelerator.name}'",
        f"Device   {plan.target}",
        f"Data     {_describe_data(plan, step_rows)}",
        f"Batch    {step_rows} rows a step{division}",
        f"Steps    {epoch_steps or 'an unknown number'} an epoch, {total_steps or 'an unknown number'} in all",
        f"Model    {_describe_model(plan)}",
        *ending,
    ]
    return "\n".join(lines)


def _with_token_limit(plan: Rehearsal) -> Rehearsal:
    """As the trainer would set it, if the device's memory is known."""
    loader = plan.loader
    target = plan.target
    if not loader.goes_by_memory or target.missing:
        return plan
    accelerator = plan.experiment.build_accelerator(plan.world_size, device=target.device)
    need = training_need(plan.model, accelerator, plan.options)
    memory = free_memory(target.device, target.sharing_ranks)
    loader.max_tokens = tokens_that_fit(plan.model, loader, plan.options, need, memory, devices.is_host(target.device))
    return replace(plan, example=find_example(plan.model, loader, plan.world_size))


def _longest_rows(plan: Rehearsal, rank_rows: int) -> int:
    """How many rows of the longest length a microbatch may have."""
    loader = plan.loader
    rows = min(loader.settings.batch_size or 1, rank_rows)
    return min(rows, max(loader.max_tokens // loader.longest_length(), 1)) if loader.max_tokens else rows


def _describe_division(plan: Rehearsal, rank_rows: int) -> str:
    rows = min(plan.loader.settings.batch_size or 1, rank_rows)
    text = f": up to {rank_rows} for each rank, in {math.ceil(rank_rows / rows)} or more microbatches of up to {rows}"
    return f"{text} rows and {plan.loader.max_tokens:,} tokens" if plan.loader.max_tokens else text


def _describe_data(plan: Rehearsal, step_rows: int) -> str:
    experiment = plan.experiment
    size = plan.loader.order.size
    parts = [f"{size:,} training examples" if size else "a stream of training examples"]

    paths = {
        "validation": experiment.validation_data_path,
        "test": experiment.test_data_path if experiment.evaluate_on_test else None,
    }
    for purpose, path in paths.items():
        if path:
            size = experiment.evaluation_loader(plan.loader.reader, path, plan.world_size, step_rows).order.size
            parts.append(f"{size:,} for {purpose}" if size else f"a stream for {purpose}")
    return ", ".join(parts)


def _describe_model(plan: Rehearsal) -> str:
    total = sum(parameter.numel() for parameter in plan.model.parameters())
    trainable = sum(parameter.numel() for parameter in plan.model.parameters() if parameter.requires_grad)
    allocation = "" if plan.is_allocated else " (not allocated)"
    return f"{type(plan.model).__name__}: {total:,} parameters, {trainable:,} trainable{allocation}"


def _describe_ranking(ranking: Ranking) -> list[str]:
    within = f", within {describe_bytes(ranking.memory_limit)} a rank" if ranking.memory_limit else ""
    lines = [f"Layouts  as predicted{within}", *(f"  {line}" for line in ranking.lines())]
    return lines if ranking.fitting else [*lines, f"The run would be refused: {ranking.explain_failure()}"]


def _describe_memory(plan: Rehearsal, microbatch_rows: int) -> list[str]:
    size, is_guess = _measure(plan, microbatch_rows)
    heading = "Memory   estimated for each rank, above an idle process"
    lines = [f"{heading}, with a rough guess for the activations" if is_guess else heading]

    device = plan.target.device
    available = plan.target.memory or math.inf
    for name in DdpAccelerator.list_available():
        is_chosen = name == plan.experiment.accelerator.name
        try:
            if is_chosen:
                backend = plan.experiment.build_accelerator(plan.world_size, device=device)
            else:
                backend = DdpAccelerator.from_config(name, world_size=plan.world_size, cuda_device=device)
        except (AccelError, ImportError):  # a plugin that needs options, or a launcher
            continue
        if isinstance(backend, AutoAccelerator):
            continue

        needed = backend.estimate_memory(size, plan.options)
        line = f"  {name:<16}{needed / 2**20:>10,.0f} MB"
        if is_chosen:
            line += "  (chosen)"
        if needed > available:
            line += "  (more than a rank has)"
        lines.append(line)
    return lines


def _measure(plan: Rehearsal, microbatch_rows: int) -> tuple[ModelSize, bool]:
    """With whether the activations are a guess."""
    model = plan.model
    options = plan.options
    blocks = find_blocks(model)
    is_on_host = devices.is_host(plan.target.device) and not plan.target.missing
    counts = count_pass(model, plan.example, blocks, options.amp_dtype, is_on_host)

    # The example may have fewer rows than a microbatch, but it has the longest.
    scale = microbatch_rows / plan.loader.sample_size(plan.world_size)
    activations = counts.layers.in_use(options.activation_checkpointing).max() * scale
    return ModelSize.of(model, blocks, int(activations)), counts.obstacle is not None
