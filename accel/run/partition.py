"""`accel partition`: planning a pipeline deployment offline, without the cluster."""

import logging

from accel.backends.layouts import LayoutAccelerator, PipelineAccelerator
from accel.common.errors import ConfigurationError
from accel.costs.memory import usable_memory
from accel.planning.deployment import Deployment
from accel.run.config import Config
from accel.run.planned_run import PlannedRun

logger = logging.getLogger(__name__)


def partition(
    config: Config,
    world_size: int,
    estimate: bool | None = None,
    bandwidth: float | None = None,
    latency: float | None = None,
) -> tuple[Deployment, int]:
    """Return the pipeline deployment and the global batch size.

    The model is never allocated. With `estimate`, the device is not timed either.
    """
    planned = PlannedRun.build(config, world_size, allocate=False)
    model = planned.model
    target = planned.target

    accelerator = planned.accelerator
    if not (isinstance(accelerator, LayoutAccelerator) and accelerator.layout.is_pipeline):
        limit = getattr(accelerator, "memory_limit_gb", None)  # as `auto` has
        accelerator = PipelineAccelerator(memory_limit_gb=limit, world_size=world_size, cuda_device=target.device)
    accelerator.configure(model, planned.options)

    if target.missing and (not accelerator.memory_limit_gb or estimate is False):
        raise ConfigurationError(
            f"{config.name}: {target.missing}, but this machine has no such device to measure. Run the command on "
            "one that has; or give the device's memory as the pipeline's memory_limit_gb, and pass --estimate."
        )
    logger.info("The device is %s.", target)

    is_measured = not estimate and not target.missing
    hardware = planned.hardware(bandwidth, latency, is_measured)
    deployment = accelerator.plan(model, hardware, usable_memory(target.device, target.sharing_ranks), is_measured)
    return deployment, planned.options.global_batch_size or 1
