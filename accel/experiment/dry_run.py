"""`accel train --dry-run`: the plan of a run, and its memory on each backend."""

import math

import torch
from torch.utils._pytree import tree_map_only

from accel.common import devices
from accel.common.errors import AccelError
from accel.costs.memory import ModelSize
from accel.costs.passes import with_activation_bytes
from accel.experiment.config import Config
from accel.experiment.rehearsal import Rehearsal
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.blocks import find_blocks, transform_blocks
from accel.parallel.options import TrainingOptions


def describe_plan(config: Config, world_size: int, nodes: int) -> str:
    """The text of `accel train --dry-run`."""
    plan = Rehearsal.build(config, world_size, allocate=False, nodes=nodes)
    trainer = plan.experiment.trainer
    epoch_steps = plan.loader.steps_per_epoch
    total_steps = trainer.total_steps(epoch_steps)
    if trainer.learning_rate_scheduler:  # it checks its options against the run's length
        with config.naming_errors():
            trainer.learning_rate_scheduler.build().attach(trainer.optimizer.build([]), total_steps)

    step_rows = plan.loader.settings.global_batch_size or 1
    rank_rows = math.ceil(step_rows / world_size)
    microbatch_rows = min(plan.loader.settings.batch_size or 1, rank_rows)
    microbatches = math.ceil(rank_rows / microbatch_rows)

    lines = [
        f"Ranks    {world_size} on {nodes} node{'s' * (nodes > 1)}, backend '{plan.experiment.accelerator.name}'",
        f"Device   {plan.target}",
        f"Data     {_describe_data(plan, step_rows)}",
        f"Batch    {step_rows} rows a step: up to {rank_rows} for each rank, "
        f"in {microbatches} or more microbatches of up to {microbatch_rows}",
        f"Steps    {epoch_steps or 'an unknown number'} an epoch, {total_steps or 'an unknown number'} in all",
        f"Model    {_describe_model(plan)}",
        *_describe_memory(plan, microbatch_rows),
    ]
    return "\n".join(lines)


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


def _describe_memory(plan: Rehearsal, microbatch_rows: int) -> list[str]:
    size = _measure(plan, microbatch_rows)
    heading = "Memory   estimated for each rank, above an idle process"
    lines = [heading if size.activations else f"{heading}, without activations"]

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

        needed = backend.estimate_memory(size, plan.options)
        line = f"  {name:<16}{needed / 2**20:>10,.0f} MB"
        if is_chosen:
            line += "  (chosen)"
        if needed > available:
            line += "  (more than a rank has)"
        lines.append(line)
    return lines


def _measure(plan: Rehearsal, microbatch_rows: int) -> ModelSize:
    blocks = find_blocks(plan.model)

    # The example may have fewer rows than a microbatch, but it has the longest.
    example_rows = plan.loader.sample_size(plan.world_size)
    activations = _activation_bytes(plan) * microbatch_rows // example_rows
    return ModelSize.of(plan.model, blocks, activations)


def _activation_bytes(plan: Rehearsal) -> int:
    """What a forward pass over the example keeps for the backward pass; 0 if it can't run without real values."""
    transform_blocks(plan.model, TrainingOptions(activation_checkpointing=plan.options.activation_checkpointing))
    batch = plan.example
    if not plan.is_allocated:
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(devices.META), batch)

    try:
        _, full_precision = with_activation_bytes(lambda: plan.model(**batch), plan.model.parameters())
    except (RuntimeError, NotImplementedError):
        if plan.is_allocated:
            raise
        return 0
    return full_precision // 2 if plan.options.amp_dtype else full_precision
