"""Starting a job's ranks again: after a pass has run out of memory, or after a rank has been lost.

A rank that fails in the middle of a pass leaves the others in collectives that can't be completed or undone. So all
ranks end, and new ones resume the run. Each command of a job learns the same root cause from the failure monitor, and
so decides alike, with no agreement of its own.
"""

import gc
import json
import os
import signal
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import NoReturn, TypeVar

from accel.cluster.signals import stop_requests
from accel.common.errors import AccelError, PassTooLarge, RankLost
from accel.common.processes import STOP_SIGNALS, flush_output, is_asked_to_stop

T = TypeVar("T")

_VARIABLE = "ACCEL_ATTEMPT"
"""Carries the `Attempt` across an `exec`."""


@dataclass(frozen=True)
class Attempt:
    """One start of a command's ranks."""

    command_id: str = ""
    """Random, and the same for all attempts of a command."""
    losses: int = 0
    """How many of the restarts so far were for a lost rank."""
    cause: str = ""
    """How the attempt before this one ended; empty for the first."""
    notice: str = ""
    """The line that tells the log of this restart."""

    def after(self, error: AccelError, max_restarts: int) -> "Attempt | None":
        """Return the attempt that follows `error`, or `None` if the job is to end."""
        if is_asked_to_stop():
            return None
        # Each restart for memory learns something, so their number needs no limit unless the lesson gets lost.
        if isinstance(error, PassTooLarge) and str(error) != self.cause:
            return replace(self, cause=str(error), notice=f"Restarting, since {error}")
        if isinstance(error, RankLost) and self.losses < max_restarts:
            notice = f"Restart {self.losses + 1} of {max_restarts}: {error}"
            return replace(self, losses=self.losses + 1, cause=str(error), notice=notice)
        return None


def with_restarts(start: Callable[[Attempt], T], max_restarts: int) -> T:
    """Call `start`, and again after each failure that a restart can heal."""
    with stop_requests():  # a signal counts between two attempts too
        attempt = _first_attempt()
        while True:
            try:
                return start(attempt)
            except AccelError as error:
                if (following := attempt.after(error, max_restarts)) is None:
                    raise
            attempt = following
            gc.collect()  # the model, if it was in this process


def _first_attempt() -> Attempt:
    if (inherited := os.environ.pop(_VARIABLE, None)) is None:
        return Attempt(uuid.uuid4().hex)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return Attempt(**json.loads(inherited))


class LaunchedCommand:
    """The `accel` command as a launcher's rank. It restarts by `exec`, so the launcher sees one process throughout."""

    def __init__(self) -> None:
        """Create it before joining the process group."""
        self._launchers_descriptors = _open_descriptors()
        self._restarting = threading.Lock()

    @staticmethod
    def obstacle() -> str:
        """Return why this process can't be restarted, or an empty string if it can."""
        is_command = os.path.basename(sys.argv[0]) == "accel" or sys.argv[0].endswith("/accel/__main__.py")
        if not is_command:
            return "your script may not be safe to run twice"
        return "MPI can't be initialised twice" if uses_mpi() else ""

    def restart(self, attempt: Attempt) -> NoReturn:
        """Replace this process, from any thread."""
        with self._restarting:
            flush_output()
            # Gloo's and NCCL's sockets would stay open, and a rank that waits on one would not learn of the failure.
            for descriptor in _open_descriptors() - self._launchers_descriptors:
                with suppress(OSError):
                    os.set_inheritable(descriptor, False)
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # one stays pending until there is a handler again
            environment = os.environ | {_VARIABLE: json.dumps(asdict(attempt))}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def uses_mpi() -> bool:
    return "mpi4py.MPI" in sys.modules


def _open_descriptors() -> set[int]:
    """The listing has a descriptor of its own, which is closed by the time that it returns."""
    return {descriptor for descriptor in map(int, os.listdir("/dev/fd")) if os.path.exists(f"/dev/fd/{descriptor}")}
