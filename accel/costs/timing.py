"""Timing work on the host or on a device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from accel.common import devices


class Laps:
    """The durations of some pieces of work.

    A device is timed by events in its own queue. Waiting for it around each piece would add the wait and the time to
    launch the first kernel, which for a small layer is more than the layer's own.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[Any, Any]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = self._mark()
        yield
        self._marks.append((start, self._mark()))

    def seconds(self) -> list[float]:
        """Waits for the work to end."""
        if devices.is_host(self._device):
            return [end - start for start, end in self._marks]
        devices.synchronize(self._device)
        return [start.elapsed_time(end) / 1000 for start, end in self._marks]

    def _mark(self) -> Any:
        if devices.is_host(self._device):
            return time.perf_counter()
        module = torch.get_device_module(self._device)
        event = module.Event(enable_timing=True)
        event.record(module.current_stream(self._device))
        return event
