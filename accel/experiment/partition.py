"""`accel partition`: a deployment, without the cluster."""

import logging

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.costs.bank import choose_link
from accel.costs.capacity import usable_memory
from accel.experiment.config import Config
from accel.experiment.rehearsal import Rehearsal
from accel.parallel.pipeline.accelerator import PipelineAccelerator
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.program import Program

logger = logging.getLogger("accel.pipeline")

_MOST_PROFILED_PARAMETERS = 10**9


def partition(
    config: Config,
    world_size: int,
    estimate: bool | None = None,
    bandwidth: float | None = None,
    latency: float | None = None,
) -> tuple[Deployment, int]:
    """The deployment and the global batch.

    The model is never allocated: profiling needs one layer's weights at a time.
    """
    rehearsal = Rehearsal.build(config, world_size, allocate=False)
    model = rehearsal.model
    target = rehearsal.target
    devices.activate(target.device)

    accelerator = rehearsal.experiment.build_accelerator(world_size, device=target.device)
    if not isinstance(accelerator, PipelineAccelerator):
        limit = getattr(accelerator, "memory_limit_gb", None)  # as `auto` has
        accelerator = PipelineAccelerator(memory_limit_gb=limit, world_size=world_size, cuda_device=target.device)
    accelerator.configure(model, rehearsal.options)

    if target.missing and (not accelerator.memory_limit_gb or estimate is False):
        raise ConfigurationError(
            f"{config.name}: {target.missing}, but this machine has no such device to measure. Run the command on "
            "one that has; or give the device's memory as the pipeline's memory_limit_gb, and pass --estimate."
        )
    if estimate is None:
        is_large = sum(parameter.numel() for parameter in model.parameters()) > _MOST_PROFILED_PARAMETERS
        estimate = is_large or target.missing is not None
    logger.info("The device is %s.", target)

    program = Program(model, target.device)
    program.follow(rehearsal.options.amp_dtype)
    deployment = accelerator.plan(
        model,
        rehearsal.example,
        program,
        link=choose_link(target.device, world_size, bandwidth, latency),
        rank_memory=usable_memory(target.device, target.sharing_ranks),
        measure=not estimate,
        for_accelerator=target.missing is not None,
    )
    return deployment, rehearsal.options.global_batch_size or 1
