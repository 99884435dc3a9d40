"""`accel partition`: a deployment, without the cluster."""

from accel.cluster.job import choose_device
from accel.offline.rehearsal import Rehearsal
from accel.parallel.pipeline import PipelineAccelerator
from accel.pipeline.deployment import Deployment
from accel.pipeline.program import Program
from accel.training.experiment import Config
from accel.tuning.bank import choose_link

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
    model, device = rehearsal.model, choose_device(rehearsal.experiment.cluster, 0, 1)
    accelerator = rehearsal.experiment.build_accelerator(world_size, device=device)
    if not isinstance(accelerator, PipelineAccelerator):
        accelerator = PipelineAccelerator(world_size=world_size, cuda_device=device)
    accelerator.configure(model, rehearsal.options)
    if estimate is None:
        estimate = sum(parameter.numel() for parameter in model.parameters()) > _MOST_PROFILED_PARAMETERS
    program = Program(model, device)
    program.amp_dtype = rehearsal.options.amp_dtype
    link = choose_link(device, world_size, bandwidth, latency)
    deployment = accelerator.plan(model, rehearsal.example, program, link, measure=not estimate)
    return deployment, rehearsal.options.global_batch_size or 1
