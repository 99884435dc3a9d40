"""A run's time breakdown and profiler, and the throughput, memory and MFU figures of `metrics.json`."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from accel.common import devices
from accel.common.flops import FlopsPerToken, peak_flops
from accel.common.ranks import Ranks
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.progress import Progress
from accel.training.settings import ProfileSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")

PARTS = ("data", "compute", "communication", "optimizer", "checkpoint", "validation", "other")
"""Those of every run. One that samples also has `generation` and `reward`."""


# Timing and profiling.


class Stopwatch:
    """Adds each moment to exactly one part of `seconds`: the outermost that is open."""

    def __init__(self) -> None:
        self.start({})

    def start(self, seconds: dict[str, float]) -> None:
        """Go on from these totals, and keep them up to date."""
        self.seconds = seconds
        seconds.update({part: seconds.get(part, 0.0) for part in PARTS})
        self._part = "other"
        self._since = time.perf_counter()
        self._lap_start = self._since

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        if self._part != "other":
            yield
            return
        self._switch(part)
        try:
            with torch.profiler.record_function(f"accel.{part}"):
                yield
        finally:
            self._switch("other")

    @contextmanager
    def computing(self, wrapped: DdpWrappedModel) -> Iterator[None]:
        """On the CPU, the time in which this thread did not run was spent waiting for other ranks.

        An accelerator waits on its own streams, out of the host's sight, so there that time stays under compute.
        """
        is_outermost = self._part == "other"
        wall_before = time.perf_counter()
        busy_before = time.thread_time()
        sending_before = wrapped.communication_seconds
        with self("compute"):
            yield
        if is_outermost and wrapped.world_size > 1 and devices.is_host(wrapped.device):
            wall = time.perf_counter() - wall_before
            busy = time.thread_time() - busy_before
            sending = wrapped.communication_seconds - sending_before
            moved = min(max(wall - busy, 0.0) + sending, self.seconds["compute"])
            self.seconds["compute"] -= moved
            self.seconds["communication"] += moved

    def iterate(self, items: Iterable[T], part: str) -> Iterator[T]:
        iterator = iter(items)
        while True:
            with self(part):
                item = next(iterator, None)
            if item is None:
                return
            yield item

    def lap(self) -> float:
        """Return the seconds since the last call."""
        start = self._lap_start
        self._lap_start = time.perf_counter()
        return self._lap_start - start

    def report(self, padding_share: float) -> str:
        total = sum(self.seconds.values()) or 1.0
        shares = ", ".join(f"{part} {seconds / total:.0%}" for part, seconds in self.seconds.items())
        return f"Time: {shares}. Padding: {padding_share:.0%} of tokens."

    def _switch(self, part: str) -> None:
        now = time.perf_counter()
        self.seconds[self._part] = self.seconds.get(self._part, 0.0) + now - self._since
        self._part = part
        self._since = now


class StepProfiler:
    """Records some steps with the torch profiler, into a trace that Perfetto and Chrome open."""

    def __init__(self, settings: ProfileSettings | bool, path: Path) -> None:
        chosen = ProfileSettings() if isinstance(settings, bool) else settings
        self._steps = range(chosen.skip_steps, chosen.skip_steps + chosen.num_steps) if settings else range(0)
        self._path = path
        self._seen = 0
        self._profiler: Any = None

    def before_step(self) -> None:
        if self._seen not in self._steps:
            self.close()
        elif self._profiler is None:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        self._seen += 1

    def close(self) -> None:
        if self._profiler:
            profiler = self._profiler
            self._profiler = None
            profiler.stop()
            self._path.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(self._path))
            logger.info("Wrote a profile to %s.", self._path)


# The figures of `metrics.json`.


def run_metrics(
    progress: Progress, flops_per_token: FlopsPerToken, wrapped: DdpWrappedModel, backend: str
) -> dict[str, Any]:
    """Collective. Return the content of `metrics.json`."""
    return {
        **progress.metrics(),
        **_flops_metrics(progress, flops_per_token, wrapped),
        "world_size": Ranks().size,
        "accelerator": backend,
        **_memory_metrics(wrapped.device),
    }


def _memory_metrics(device: torch.device) -> dict[str, float]:
    """Collective. Return each rank's peak memory in MiB, under AllenNLP's keys."""
    places = {"worker": devices.HOST}
    if not devices.is_host(device):
        places["gpu"] = device
    metrics = {}
    for kind, place in places.items():
        for rank, (size,) in enumerate(Ranks().table([devices.peak_memory(place)]).tolist()):
            metrics[f"peak_{kind}_{rank}_memory_MB"] = size / 2**20
            metrics[f"training_{kind}_{rank}_memory_MB"] = size / 2**20
    return metrics


def _flops_metrics(
    progress: Progress, flops_per_token: FlopsPerToken, wrapped: DdpWrappedModel
) -> dict[str, float | None]:
    """Return FLOP/s over all ranks, and MFU against the half-precision peak. Padding and skipped tokens don't count."""
    if not progress.training_seconds:
        return {"flops_per_second": None, "peak_flops_share": None}
    computed_share = 1 - progress.skipped_tokens / max(progress.tokens, 1)
    with_whole_head = flops_per_token.flops(progress.tokens, progress.rows) * computed_share
    achieved = (with_whole_head - progress.headless_tokens * flops_per_token.in_head) / progress.training_seconds
    peak = peak_flops(devices.device_name(wrapped.device)) if wrapped.options.amp_dtype else None
    share = achieved / (peak * wrapped.world_size) if peak else None
    return {"flops_per_second": achieved, "peak_flops_share": share}
