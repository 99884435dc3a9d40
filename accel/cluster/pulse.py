"""Telling, from another thread, whether a rank has been waiting for about the job's timeout.

A rank that waits for a device's collective raises nothing: NCCL's watchdog aborts it. That looks like any other crash,
but for what came before: the rank stood in one call for the whole timeout.
"""

import sys
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from accel.common.ranks import Ranks

_BEATS_IN_TIMEOUT = 16
_LONGEST_BEAT = 10.0
_SHORTEST_BEAT = 0.05
_WAITING_SHARE = 0.75
"""Of the timeout. The rest is room for two beats, and for a host that ran ahead of its device."""


def beat_seconds(timeout: float) -> float:
    return min(max(timeout / _BEATS_IN_TIMEOUT, _SHORTEST_BEAT), _LONGEST_BEAT)


def is_overdue(last_beat: float, timeout: float) -> bool:
    """Whether a process that was last heard then has stopped altogether, with all its threads."""
    return time.monotonic() - last_beat > timeout / 2


class Pulse:
    """Made on the thread that it observes."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread = threading.get_ident()
        self._group = Ranks().group or dist.group.WORLD
        self._place = self._current_place()
        self._last_beat = time.monotonic()
        self._seconds_in_place = 0.0

    def is_due(self) -> bool:
        return time.monotonic() - self._last_beat >= beat_seconds(self._timeout)

    def beat(self) -> bool:
        """Look at the thread. Returns whether it has stood in one place for most of the timeout."""
        now = time.monotonic()
        place = self._current_place()
        if place == self._place:
            # Time in which a scheduler had suspended the whole job is no waiting.
            self._seconds_in_place += min(now - self._last_beat, 4 * beat_seconds(self._timeout))
        else:
            self._seconds_in_place = 0.0
        self._place = place
        self._last_beat = now
        return self._seconds_in_place >= _WAITING_SHARE * self._timeout

    def _current_place(self) -> tuple[int, int, int]:
        """The instruction that runs, and the count of exchanges, which tells one step's wait from the next one's."""
        exchanges = 0
        with suppress(AttributeError, RuntimeError):  # a backend that doesn't count
            exchanges = self._group._get_sequence_number_for_group()  # type: ignore[union-attr]
        frame = sys._current_frames().get(self._thread)
        return id(frame.f_code if frame else None), frame.f_lasti if frame else 0, exchanges
