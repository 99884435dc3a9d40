"""Ending the whole job, with the cause, when one rank raises, dies or freezes.

Every rank keeps a connection to a referee on rank 0, apart from the process group. A rank that fails reports there;
one that dies is seen by its connection closing. The referee's verdict comes back on the same connection. If rank 0
itself is lost, each rank works the verdict out from the last that it heard.
"""

import logging
import os
import re
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from accel.cluster import referee
from accel.cluster.job import Job
from accel.cluster.pulse import Pulse, beat_seconds, is_overdue
from accel.cluster.referee import WAIT_FOR_REPORTS, Outlook, Referee, Verdict, name_ranks
from accel.common.errors import EXIT_FAILURE, AccelError, Preempted, error_for_status
from accel.common.processes import exit_at_once, is_stopped
from accel.common.ranks import Ranks

logger = logging.getLogger(__name__)

_SYMPTOM = re.compile(r"gloo[/\\]|\bNCCL\b|\bHCCL\b|Connection (closed|reset) by peer|pair closure|Timed out waiting")
_WAIT_FOR_MAIN_THREAD = 2.0


@contextmanager
def watched(
    job: Job, announce: Callable[[Verdict], None], suspect: Callable[[str], None] | None = None
) -> Iterator[None]:
    """Collective. If the block fails on any rank, `announce` is called once and every rank raises or exits.

    A watchdog may leave no rank alive that could announce. `suspect` is told beforehand what the verdict would then
    be, and is given an empty text if the job goes on after all.
    """
    if job.world_size == 1:
        yield
        return
    watch = _Watch(job, announce, suspect)
    try:
        yield
    except Preempted:
        watch.finish({"done": True})
        raise
    except BaseException as error:
        watch.finish(_report(job, error))
        raise
    watch.finish({"done": True})


def _report(job: Job, error: BaseException) -> dict[str, Any]:
    if isinstance(error, AccelError):
        return {"status": error.exit_status, "message": str(error)}
    if isinstance(error, KeyboardInterrupt):
        return {"status": EXIT_FAILURE, "message": f"{name_ranks(job, [job.rank])} was interrupted."}
    summary = traceback.format_exception_only(error)[0].strip()[:2000]
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _SYMPTOM.search(str(error))):
        return {"symptom": summary}
    logger.error("Rank %d failed:", job.rank, exc_info=error)
    return {"status": EXIT_FAILURE, "message": f"{name_ranks(job, [job.rank])} failed with {summary}"}


class _Watch:
    """One rank's end."""

    def __init__(self, job: Job, announce: Callable[[Verdict], None], suspect: Callable[[str], None] | None) -> None:
        self._job = job
        self._announce = announce
        self._suspect = suspect
        self._verdict = Verdict(EXIT_FAILURE, f"{name_ranks(job, [0])} stopped responding.", (0,))
        self._outlook = Outlook()
        self._decided = threading.Event()
        self._main_thread_knows = threading.Event()
        self._sending = threading.Lock()
        self._referee = Referee(job, announce) if job.rank == 0 else None
        port, token = Ranks().broadcast(self._referee and [self._referee.port, self._referee.token])
        self._connection = socket.create_connection((job.address, port), timeout=job.timeout)
        self._connection.settimeout(beat_seconds(job.timeout) / 4)
        self._send({"token": token, "rank": job.rank})
        threading.Thread(target=self._listen, args=(Pulse(job.timeout),), name="accel-watch", daemon=True).start()

    def finish(self, report: dict[str, Any]) -> None:
        """Wait until all ranks are done, and raise if the job failed."""
        self._main_thread_knows.set()
        self._send(report)
        if not self._decided.wait(self._job.timeout + 5 if "done" in report else WAIT_FOR_REPORTS + 3):
            if "status" in report:
                self._verdict = Verdict(report["status"], report["message"], (0,))
            self._announce(self._verdict)
            self._end_frozen_neighbours()
        if self._verdict.status:
            error = error_for_status(self._verdict.status, self._verdict.message)
            error.announced = True
            raise error from None

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending:
            referee.send(self._connection, message)

    def _listen(self, pulse: Pulse) -> None:
        with self._connection:
            verdict = self._await_verdict(pulse)
        self._verdict = verdict or self._verdict_without_referee()
        if verdict is None:
            self._announce(self._verdict)
        self._end_frozen_neighbours()
        self._decided.set()
        if self._verdict.status and not self._main_thread_knows.wait(_WAIT_FOR_MAIN_THREAD):
            exit_at_once(self._verdict.status)  # the main thread is in a collective that will never return

    def _await_verdict(self, pulse: Pulse) -> Verdict | None:
        """Send beats until the verdict comes. `None` if the connection closes first."""
        pending = bytearray()
        last_heard = time.monotonic()
        while True:
            if pulse.is_due() and not self._main_thread_knows.is_set():
                is_waiting = pulse.beat()
                self._send({"is_waiting": is_waiting})
                if is_waiting and is_overdue(last_heard, self._job.timeout):
                    self._adopt(Outlook(suspects=(0,)))
            try:
                data = self._connection.recv(referee.MAX_MESSAGE_BYTES)
            except TimeoutError as error:
                if error.errno is None:  # the beat's own time limit, and not the network's
                    continue
                return None
            except OSError:
                return None
            if not data:
                return None
            last_heard = time.monotonic()
            pending += data
            for message in referee.take_messages(pending):
                if verdict := message.get("verdict"):
                    return Verdict(verdict["status"], verdict["message"], tuple(verdict["lost"]))
                outlook = message["outlook"]
                self._adopt(Outlook(outlook["is_referee_waiting"], tuple(outlook["suspects"])))

    def _adopt(self, outlook: Outlook) -> None:
        """Name the suspects now: a launcher would name only the rank that the watchdog aborts first."""
        job = self._job
        suspects = outlook.suspects
        is_news = suspects != self._outlook.suspects
        self._outlook = outlook
        if not is_news:
            return
        if suspects:
            # Of the other ranks, only errors reach the console.
            level = logging.ERROR if 0 in suspects and job.rank == 1 else logging.WARNING
            text = "%s seems frozen: it gives no sign of life, and the timeout of %g s is near."
            logger.log(level, text, name_ranks(job, suspects), job.timeout)
        if self._suspect:
            self._suspect(referee.froze(job, suspects, referee.aborted(job.rank)).message if suspects else "")

    def _verdict_without_referee(self) -> Verdict:
        job = self._job
        if not self._outlook.is_referee_waiting:
            return referee.died(job, 0)
        if self._outlook.suspects:
            return referee.froze(job, self._outlook.suspects, referee.aborted(0))
        # The ranks that waited with rank 0 are aborted too, or raise. One that does neither is what they waited for.
        time.sleep(WAIT_FOR_REPORTS)
        if not self._main_thread_knows.is_set():
            return referee.froze(job, [job.rank], referee.aborted(0))
        time.sleep(1)  # so that the frozen rank, which knows more, speaks first
        message = f"{name_ranks(job, [0])} ended after it had waited for about the timeout of {job.timeout:g} s."
        return Verdict(EXIT_FAILURE, message, (0,))

    def _end_frozen_neighbours(self) -> None:
        """A stopped process can't exit by itself, and not every launcher would kill it."""
        me = self._job.members[self._job.rank]
        for member in (self._job.members[rank] for rank in self._verdict.lost):
            with suppress(OSError):
                if member.host_identity == me.host_identity and member.pid != me.pid and is_stopped(member.pid):
                    os.kill(member.pid, signal.SIGKILL)
