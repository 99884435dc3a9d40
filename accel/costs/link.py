"""What it costs to send data between ranks."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat

from accel.common import devices
from accel.common.ranks import Ranks

_CALIBRATION_BYTES = (16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20)


class Link(BaseModel):
    """A ring all-reduce over n ranks takes 2(n - 1) hops, each of `latency` plus 1/n of the data at `bandwidth`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    bandwidth: PositiveFloat
    """Bytes a second, in each direction."""
    latency: NonNegativeFloat
    """Seconds."""
    source: str

    def send_seconds(self, nbytes: Any) -> Any:
        """From one rank to another. `nbytes` is a number or an array, here and below."""
        return self.latency + nbytes / self.bandwidth

    def all_reduce_seconds(self, nbytes: Any, world_size: int) -> Any:
        return _ring_hops(world_size) * self.send_seconds(nbytes / world_size)

    def __str__(self) -> str:
        gbit = f"{self.bandwidth * 8e-9:.3g}"
        return f"{float(gbit):,g} Gbit/s, {self.latency * 1e6:.0f} us ({self.source})"


DEFAULT_LINK = Link(bandwidth=10e9 / 8, latency=100e-6, source="the default")


def time_all_reduce(
    all_reduce: Callable[[torch.Tensor], object], nbytes: int, device: torch.device, repeats: int = 7
) -> float:
    """Collective. The median, in seconds, on the slowest rank. Calls follow each other closely, as buckets do."""
    ranks = Ranks()
    tensor = torch.zeros(nbytes // 4, device=device)
    times = []
    ranks.barrier()
    for _ in range(repeats + 1):
        start = time.perf_counter()
        all_reduce(tensor)
        devices.synchronize(device)
        times.append(time.perf_counter() - start)
    return float(ranks.table([statistics.median(times[1:])]).max())


def calibrate(device: torch.device, quick: bool = False) -> Link:
    """Collective. Fit a link to timed all-reduces of several sizes."""
    size = Ranks().size
    messages = _CALIBRATION_BYTES[:3] if quick else _CALIBRATION_BYTES
    seconds = np.array([time_all_reduce(torch.distributed.all_reduce, nbytes, device) for nbytes in messages])

    # Weighted, or the largest message would decide the latency too.
    slope, intercept = np.polyfit(messages, seconds, 1, w=seconds**-0.5)
    hops = _ring_hops(size)

    # A shaped link lets small messages through in a burst, which would fit a negative latency.
    latency = max(intercept, seconds[0] / 2) / hops
    bandwidth = hops / size / max(slope, 1e-15)
    return Link(bandwidth=bandwidth, latency=latency, source=f"calibrated on {size} ranks")


def _ring_hops(world_size: int) -> int:
    return 2 * (world_size - 1)
