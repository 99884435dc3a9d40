"""Turning SIGTERM and SIGUSR1 into a request that training reads between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from accel.common.processes import STOP_SIGNALS


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        """Of the signal that came; 0 until one does."""

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.signal_number = number


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Catch the stop signals during the block. Nested blocks share one request."""
    outer = signal.getsignal(STOP_SIGNALS[0])
    if isinstance(outer, StopRequest) or threading.current_thread() is not threading.main_thread():
        yield outer if isinstance(outer, StopRequest) else StopRequest()
        return
    request = StopRequest()
    before = {number: signal.signal(number, request) for number in STOP_SIGNALS}
    for number in STOP_SIGNALS:
        signal.siginterrupt(number, False)  # a library's blocking call goes on, rather than fail
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
