"""What `metrics.json` says: the progress of the run, and its use of memory and arithmetic."""

from typing import Any

import torch

from accel.common import devices
from accel.common.ranks import Ranks
from accel.costs.flops import Arithmetic, peak_flops
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.progress import Progress


def run_metrics(progress: Progress, arithmetic: Arithmetic, wrapped: DdpWrappedModel, backend: str) -> dict[str, Any]:
    """Collective. All of `metrics.json`."""
    return {
        **progress.metrics(),
        **flops_metrics(progress, arithmetic, wrapped),
        "world_size": Ranks().size,
        "accelerator": backend,
        **memory_metrics(wrapped.device),
    }


def memory_metrics(device: torch.device) -> dict[str, float]:
    """Collective. Each rank's peak, under AllenNLP's keys."""
    places = {"worker": devices.HOST}
    if not devices.is_host(device):
        places["gpu"] = device
    metrics = {}
    for kind, place in places.items():
        for rank, (size,) in enumerate(Ranks().table([devices.peak_memory(place)]).tolist()):
            metrics[f"peak_{kind}_{rank}_memory_MB"] = size / 2**20
            metrics[f"training_{kind}_{rank}_memory_MB"] = size / 2**20
    return metrics


def flops_metrics(progress: Progress, arithmetic: Arithmetic, wrapped: DdpWrappedModel) -> dict[str, float | None]:
    """Over all ranks. Padding counts for nothing, nor does what packing leaves out. Peaks are for half precision."""
    if not progress.training_seconds:
        return {"flops_per_second": None, "peak_flops_share": None}
    computed_share = 1 - progress.skipped_tokens / max(progress.tokens, 1)
    with_whole_head = arithmetic.flops(progress.tokens, progress.rows) * computed_share
    achieved = (with_whole_head - progress.headless_tokens * arithmetic.in_head) / progress.training_seconds
    peak = peak_flops(devices.device_name(wrapped.device)) if wrapped.options.amp_dtype else None
    share = achieved / (peak * wrapped.world_size) if peak else None
    return {"flops_per_second": achieved, "peak_flops_share": share}
