"""`accel train --dry-run`: the plan of a run, and its memory on each backend."""

import torch
from torch.utils._pytree import tree_map_only

from accel.common import devices
from accel.common.errors import AccelError
from accel.offline.rehearsal import Rehearsal
from accel.parallel.accelerator import DdpAccelerator, ModelSize
from accel.parallel.blocks import find_blocks, transform_blocks
from accel.parallel.options import TrainingOptions
from accel.training.experiment import Config


def describe_plan(config: Config, world_size: int, nodes: int) -> str:
    """The text of `accel train --dry-run`."""
    plan = Rehearsal.build(config, world_size, allocate=False)
    experiment, loader, trainer = plan.experiment, plan.loader, plan.experiment.trainer
    rows, most = loader.settings.global_batch_size or 1, loader.settings.batch_size or 1
    share, total = -(-rows // world_size), trainer.total_steps(loader.steps_per_epoch)
    data = [f"{loader.order.size:,} training examples" if loader.order.size else "a stream of training examples"]
    for name, path in ("validation", experiment.validation_data_path), ("test", experiment.test_data_path):
        if path and (name != "test" or experiment.evaluate_on_test):
            count = experiment.evaluation_loader(loader.reader, path, world_size, rows).order.size
            data.append(f"{count:,} for {name}" if count else f"a stream for {name}")
    if trainer.learning_rate_scheduler:
        with config.naming_errors():
            trainer.learning_rate_scheduler.build().attach(trainer.optimizer.build([]), total)
    size, parameters = _measure(plan), list(plan.model.parameters())
    allocation = "" if plan.is_allocated else " (not allocated)"
    lines = [
        f"Ranks    {world_size} on {nodes} node{'s' * (nodes > 1)}, backend '{experiment.accelerator.name}'",
        f"Data     {', '.join(data)}",
        f"Batch    {rows} rows a step: up to {share} for each rank, "
        f"in {-(-share // most)} or more microbatches of up to {most}",
        f"Steps    {loader.steps_per_epoch or 'an unknown number'} an epoch, {total or 'an unknown number'} in all",
        f"Model    {type(plan.model).__name__}: {sum(p.numel() for p in parameters):,} parameters, "
        f"{sum(p.numel() for p in parameters if p.requires_grad):,} trainable{allocation}",
        "Memory   estimated for each rank, above an idle process" + ", without activations" * (not size.activations),
    ]
    for name in DdpAccelerator.list_available():
        is_chosen = name == experiment.accelerator.name
        try:
            if is_chosen:
                backend = experiment.build_accelerator(world_size)
            else:
                backend = DdpAccelerator.from_config(name, world_size=world_size)
        except (AccelError, ImportError):  # a plugin that needs options, or a launcher
            continue
        megabytes = backend.estimate_memory(size, plan.options) / 2**20
        lines.append(f"  {name:<16}{megabytes:>10,.0f} MB" + ("  (chosen)" if is_chosen else ""))
    return "\n".join(lines)


def _measure(plan: Rehearsal) -> ModelSize:
    parameters = list(plan.model.parameters())
    blocks = [sum(parameter.nbytes for parameter in block.parameters()) for block in find_blocks(plan.model)]
    total = sum(parameter.nbytes for parameter in parameters)
    trainable = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    return ModelSize(total, trainable, max(total - sum(blocks), 0) + max(blocks, default=0), _activation_bytes(plan))


def _activation_bytes(plan: Rehearsal) -> int:
    """What a forward pass over the example keeps for the backward pass; 0 if it can't run without real values."""
    transform_blocks(plan.model, TrainingOptions(activation_checkpointing=plan.options.activation_checkpointing))
    batch = (
        plan.example if plan.is_allocated else tree_map_only(torch.Tensor, lambda t: t.to(devices.META), plan.example)
    )
    weights = {parameter.untyped_storage() for parameter in plan.model.parameters()}
    kept: set[torch.UntypedStorage] = set()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept.add(tensor.untyped_storage())
        return tensor

    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            plan.model(**batch)
    except (RuntimeError, NotImplementedError):
        if plan.is_allocated:
            raise
        return 0
    return sum(storage.nbytes() for storage in kept - weights) // (2 if plan.options.amp_dtype else 1)
