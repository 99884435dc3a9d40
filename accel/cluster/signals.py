"""Turning the stop signals into a request that training reads between steps.

SIGTERM, SIGUSR1, Ctrl-C and a closed terminal all ask for the same. Only a second Ctrl-C means "now".
"""

import enum
import os
import signal
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from accel.common.processes import STOP_SIGNALS, TERMINAL_SIGNALS

EXIT_INTERRUPTED = 128 + signal.SIGINT

_STDOUT = 1
_STDERR = 2
_SHOW_CURSOR = "\x1b[?25h"
_ECHO_SECONDS = 0.05
"""Repeats within this time count as one Ctrl-C: a wrapper such as `timeout` forwards the terminal's signal."""

_wakeup_pipes: set[int] = set()


class SecondInterrupt(enum.Enum):
    """What a second Ctrl-C does."""

    RAISE = enum.auto()
    """`KeyboardInterrupt`, for a process that is the caller's, such as a notebook's."""
    EXIT = enum.auto()
    """The process ends, even if its main thread is inside a collective."""
    IGNORE = enum.auto()
    """Nothing, for a process that another one ends."""


class StopRequest:
    def __init__(self, second_interrupt: SecondInterrupt = SecondInterrupt.RAISE) -> None:
        self.signal_number = 0
        """The signal that arrived; 0 until one does."""
        self.interrupted_at: float | None = None
        """When the first Ctrl-C came."""
        self._second_interrupt = second_interrupt
        self._has_raised = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.signal_number = number
        if number == signal.SIGHUP:
            _let_go_of_terminal()
        if number == signal.SIGINT and self._second_interrupt is not SecondInterrupt.IGNORE:
            self._count_interrupt()

    def _count_interrupt(self) -> None:
        if self.interrupted_at is None:
            self.interrupted_at = time.monotonic()
            _tell_terminal("\nStopping. Training saves a checkpoint first; Ctrl-C again leaves at once.\n")
            return
        is_echo = time.monotonic() - self.interrupted_at < _ECHO_SECONDS
        if self._second_interrupt is SecondInterrupt.RAISE and not is_echo and not self._has_raised:
            self._has_raised = True  # a third would break into the cleaning up
            raise KeyboardInterrupt


@contextmanager
def stop_requests(second_interrupt: SecondInterrupt = SecondInterrupt.RAISE) -> Iterator[StopRequest]:
    """Catch the stop signals during the block. Nested blocks share the request of the outermost."""
    outer = signal.getsignal(signal.SIGTERM)
    if isinstance(outer, StopRequest):
        yield outer
        return
    request = StopRequest(second_interrupt)
    if threading.current_thread() is not threading.main_thread():  # only that one may catch signals
        yield request
        return
    # `nohup`, and a script's `&`, ask that the terminal be ignored.
    unwanted = [number for number in TERMINAL_SIGNALS if signal.getsignal(number) == signal.SIG_IGN]
    before = {number: signal.signal(number, request) for number in STOP_SIGNALS if number not in unwanted}
    for number in before:
        signal.siginterrupt(number, False)  # a library's blocking call goes on, rather than fail
    with ExitStack() as stack:
        if second_interrupt is SecondInterrupt.EXIT:
            stack.enter_context(_exit_on_second_interrupt())
        try:
            yield request
        finally:
            if second_interrupt is SecondInterrupt.EXIT and request.interrupted_at is not None:
                before[signal.SIGINT] = signal.SIG_DFL  # on the way out, Python's own handler would show a traceback
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def _exit_on_second_interrupt() -> Iterator[None]:
    """Python runs a handler only when the main thread is back in Python, but writes each signal to a pipe at once."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    _wakeup_pipes.add(writer)
    threading.Thread(target=_count_interrupts, args=(reader,), name="accel-interrupts", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        _wakeup_pipes.remove(writer)
        os.close(writer)


def _leave_wakeup_pipe() -> None:
    """A forked child gets each Ctrl-C too, and would write it to the same pipe."""
    if _wakeup_pipes:
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_wakeup_pipe)


def _count_interrupts(reader: int) -> None:
    first = None
    with open(reader, "rb", buffering=0) as signals:
        while number := signals.read(1):
            if number[0] != signal.SIGINT:
                continue
            first = first or time.monotonic()
            if time.monotonic() - first >= _ECHO_SECONDS:
                _tell_terminal(f"{_SHOW_CURSOR}\nInterrupted.\n")  # a progress bar hides the cursor
                os._exit(EXIT_INTERRUPTED)


def _tell_terminal(text: str) -> None:
    """Write only from the foreground process. This bypasses `sys.stderr`, which the signal may have interrupted."""
    with suppress(OSError):
        if os.tcgetpgrp(_STDERR) == os.getpgrp():
            os.write(_STDERR, text.encode())


def _let_go_of_terminal() -> None:
    """Redirect terminal output to /dev/null: writes to a closed terminal fail, which could cost the checkpoint."""
    for descriptor in (_STDOUT, _STDERR):
        with suppress(OSError):
            if stat.S_ISCHR(os.fstat(descriptor).st_mode):  # `isatty` is false for one that has closed
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor)
