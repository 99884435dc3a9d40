"""`accel doctor`: what a job sees, and whether its ranks can talk."""

import platform

import torch
import torch.distributed as dist

from accel import __version__
from accel.cluster.allocation import detect_allocation
from accel.cluster.job import Job
from accel.common import devices
from accel.common.errors import ConfigurationError, TrainingError, some_of
from accel.common.ranks import Ranks
from accel.costs import bank
from accel.costs.calibration import calibrate, measure_network, measure_rates_together, time_all_reduce
from accel.costs.network import Link


def examine(should_calibrate: bool, job: Job) -> str:
    """Collective. Return the report on rank 0, and an empty string elsewhere."""
    if should_calibrate and job.world_size == 1:
        raise ConfigurationError(
            "--calibrate measures the link between ranks: start it under a launcher, or with --num-processes."
        )
    ranks = Ranks()
    lines = [
        f"software    accel {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        f"launcher    {job.launcher}",
        f"allocation  {_describe_allocation()}",
        f"world size  {job.world_size}, over {job.backend}, rank 0 at {job.address}",
    ]
    for rank, text in enumerate(ranks.gather(_describe_rank(job))):
        lines.append(f"rank {rank:<6} {text}")
    _check_sum(job)
    small = time_all_reduce(4, job.device)
    large = time_all_reduce(16 << 20, job.device)
    lines.append(f"all-reduce  correct; {small * 1e3:.2f} ms for 4 bytes, {large * 1e3:.1f} ms for 16 MB")
    if should_calibrate:
        link = calibrate(job.device)
        path = bank.link_path(job.device, job.world_size)
        ranks.on_first(lambda: bank.store(path, bank.LinkEntry(link=link)))
        lines.append(f"link        {link}, kept in {path}")
        lines.append(_calibrate_hardware(job, link))
    return "\n".join(lines) if job.rank == 0 else ""


def _calibrate_hardware(job: Job, link: Link) -> str:
    """Collective. Measure and store compute and network rates, for predictions made away from the cluster."""
    rates = measure_rates_together(job.device, None)
    entry = bank.HardwareEntry(
        rates=rates,
        # A CPU can always be measured later, and may be slow to emulate half precision.
        half_precision_rates=measure_rates_together(job.device, torch.bfloat16) if rates.is_accelerator else rates,
        link=link,
        network=measure_network(job.device),
        world_size=job.world_size,
    )
    path = bank.hardware_path(rates.is_accelerator)
    Ranks().on_first(lambda: bank.store(path, entry))
    return f"device      {rates} in float32, kept in {path}"


def _describe_allocation() -> str:
    allocation = detect_allocation()
    if allocation is None:
        return "none"
    return f"{allocation.scheduler} job {allocation.job_id}: {some_of(allocation.hosts)}"


def _describe_rank(job: Job) -> str:
    return (
        f"{job.members[job.rank].host}, local rank {job.local_rank} of {job.local_size}, "
        f"{job.device} ({devices.device_name(job.device)}), {torch.get_num_threads()} threads"
    )


def _check_sum(job: Job) -> None:
    total = torch.tensor([job.rank + 1.0], device=job.device)
    dist.all_reduce(total)
    if total.item() != job.world_size * (job.world_size + 1) / 2:
        raise TrainingError(f"An all-reduce over {job.backend} gave the wrong sum, {total.item()}, on rank {job.rank}.")
