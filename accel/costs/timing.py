"""Timing work on the host or on a device.

A device is timed by events in its own queue. Waiting for it around each piece of work would add the wait and the time
to launch the first kernel, which for a small layer is more than the layer's own.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from accel.common import devices


class Moment:
    """Now, or on a device, when it gets to this point of its queue."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if not devices.is_host(device):
            module = torch.get_device_module(device)
            self._event = module.Event(enable_timing=True)
            self._event.record(module.current_stream(device))
        self._seconds = time.perf_counter()

    def since(self, earlier: "Moment") -> float:
        """In seconds. Waits until the device has got here."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


class Laps:
    """The durations of some pieces of work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._laps: list[tuple[Moment, Moment]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = Moment(self._device)
        yield
        self._laps.append((start, Moment(self._device)))

    def seconds(self) -> list[float]:
        """Waits for the work to end."""
        return [end.since(start) for start, end in self._laps]
