"""Failure detection: ending the whole job, with the root cause, when one rank raises, dies or hangs.

Every rank keeps a connection to a failure monitor on rank 0, outside the process group. A rank that fails reports
there; one that dies is detected by its connection closing. The monitor sends the root cause back on the same
connection. If rank 0 itself is lost, each rank infers the root cause from the last status that it received.
"""

import json
import logging
import os
import re
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import torch.distributed as dist

from accel.cluster.job import Job
from accel.cluster.rendezvous import listen
from accel.common.errors import EXIT_FAILURE, AccelError, Preempted, RankLost, error_for_status, some_of
from accel.common.processes import is_stopped
from accel.common.ranks import Ranks

logger = logging.getLogger(__name__)

_BEATS_IN_TIMEOUT = 16
_LONGEST_BEAT = 10.0
_SHORTEST_BEAT = 0.05
_WAITING_SHARE = 0.75
"""The share of the timeout that counts as a stall. The rest allows for two heartbeats and for device lag."""

WAIT_FOR_REPORTS = 2.0
MAX_MESSAGE_BYTES = 1 << 16

_SYMPTOM = re.compile(r"gloo[/\\]|\bNCCL\b|\bHCCL\b|Connection (closed|reset) by peer|pair closure|Timed out waiting")
_WAIT_FOR_MAIN_THREAD = 2.0


# Stall detection.
#
# A rank that waits for a device's collective raises nothing: NCCL's watchdog aborts it. That looks like any other
# crash, except that the rank was stuck in one call for the whole timeout, which another thread can observe.


def beat_seconds(timeout: float) -> float:
    return min(max(timeout / _BEATS_IN_TIMEOUT, _SHORTEST_BEAT), _LONGEST_BEAT)


def is_overdue(last_beat: float, timeout: float) -> bool:
    """Return whether a process whose last heartbeat came at `last_beat` has stopped, with all its threads."""
    return time.monotonic() - last_beat > timeout / 2


class StallDetector:
    """Detects a thread that has waited for about the timeout. Create it on the thread to observe."""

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
        """Sample the thread, and return whether it has been stuck in one place for most of the timeout."""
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
        """Return the current instruction, and the count of collectives, which tells successive waits apart."""
        exchanges = 0
        with suppress(AttributeError, RuntimeError):  # a backend that doesn't count
            exchanges = self._group._get_sequence_number_for_group()  # type: ignore[union-attr]
        frame = sys._current_frames().get(self._thread)
        return id(frame.f_code if frame else None), frame.f_lasti if frame else 0, exchanges


# The failure monitor: a thread on rank 0 that listens to every rank, and decides how the job ended.
#
# A rank sends lines of JSON: its token, then heartbeats, and last a report. The first error, or the first connection
# that closes without a report, decides at once. Failed collectives are only symptoms, and so is the death of a rank
# that had waited for about the timeout, since a watchdog does that. If only symptoms arrive, the ranks that report
# nothing are the hung ones.
#
# Rank 0 may be among those that the watchdog aborts. So the monitor keeps sending its current view, a `JobHealth`.


@dataclass(frozen=True)
class RootCause:
    """How the job ended."""

    status: int
    message: str
    lost: tuple[int, ...] = ()
    """The ranks that died or froze."""
    kind: str = RankLost.__name__
    """The class of the error that a rank reported, if one did."""

    def as_error(self) -> AccelError:
        error = error_for_status(self.status, self.message, self.kind)
        error.announced = True
        return error


@dataclass(frozen=True)
class JobHealth:
    """The failure monitor's view of a job that is still running."""

    is_rank_0_waiting: bool = False
    suspects: tuple[int, ...] = ()
    """The ranks whose heartbeats have stopped, while another has waited for most of the timeout."""


def name_ranks(job: Job, ranks: Sequence[int]) -> str:
    return some_of(f"rank {rank} (on {job.members[rank].host})" for rank in ranks)


def died(job: Job, rank: int) -> RootCause:
    message = f"{name_ranks(job, [rank])} died without a word: it crashed, or was killed (out of memory?)."
    return RootCause(EXIT_FAILURE, message, (rank,))


def froze(job: Job, ranks: Sequence[int], symptom: str) -> RootCause:
    message = f"{name_ranks(job, ranks)} froze: the others waited for the timeout of {job.timeout:g} s, and {symptom}"
    return RootCause(EXIT_FAILURE, message, tuple(ranks))


def aborted(rank: int) -> str:
    """Describe the symptom of a rank that died while waiting."""
    return f"rank {rank} was then aborted, as NCCL's watchdog does."


def send(connection: socket.socket, message: dict[str, Any]) -> None:
    with suppress(OSError):
        connection.sendall(json.dumps(message).encode() + b"\n")


def take_messages(pending: bytearray) -> list[dict[str, Any]]:
    """Remove the complete lines from the receive buffer, and parse them."""
    *lines, rest = pending.split(b"\n")
    pending[:] = rest
    return [json.loads(line) for line in lines]


class FailureMonitor:
    def __init__(self, job: Job, announce: Callable[[RootCause], None]) -> None:
        self._job = job
        self._announce = announce
        self._listener = listen(job.address)
        self.port = self._listener.getsockname()[1]
        self.token = uuid.uuid4().hex
        self._ranks: dict[socket.socket, int] = {}
        self._reports: dict[int, dict[str, Any]] = {}
        self._last_beats = dict.fromkeys(range(job.world_size), time.monotonic())
        self._waiting: set[int] = set()
        self._health = JobHealth()
        self._health_sent_at = time.monotonic()
        self._first_symptom_at: float | None = None
        threading.Thread(target=self._run, name="accel-failure-monitor", daemon=True).start()

    def _run(self) -> None:
        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while (root_cause := self._decide()) is None:
                self._share_health()
                for key, _ in selector.select(timeout=0.1 if self._reports else beat_seconds(self._job.timeout)):
                    if key.fileobj is self._listener:
                        selector.register(self._listener.accept()[0], selectors.EVENT_READ, bytearray())
                    elif not self._receive(key.fileobj, key.data):  # type: ignore[arg-type]
                        selector.unregister(key.fileobj)
        if root_cause.status:
            self._announce(root_cause)  # first: a launcher may kill this rank as soon as another exits
        for connection in sorted(self._ranks, key=lambda connection: -self._ranks[connection]):
            send(connection, {"root_cause": asdict(root_cause)})
            connection.close()

    def _receive(self, connection: socket.socket, pending: bytearray) -> bool:
        """Process the data that has arrived. Return false if the connection is finished."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            data = connection.recv(MAX_MESSAGE_BYTES)
            pending += data
            for message in take_messages(pending):
                if connection in self._ranks:
                    self._note(self._ranks[connection], message)
                elif message["token"] == self.token:
                    self._ranks[connection] = message["rank"]
            if data and (connection in self._ranks or len(pending) < MAX_MESSAGE_BYTES):
                return True
        if connection in self._ranks:
            rank = self._ranks[connection]
            self._reports.setdefault(rank, {"aborted" if rank in self._waiting else "died": True})
        return False

    def _note(self, rank: int, message: dict[str, Any]) -> None:
        if "is_waiting" not in message:
            self._reports[rank] = message
            return
        self._last_beats[rank] = time.monotonic()
        if message["is_waiting"]:
            self._waiting.add(rank)
        else:
            self._waiting.discard(rank)

    def _silent(self) -> list[int]:
        return [rank for rank in range(self._job.world_size) if rank not in self._reports]

    def _stopped(self) -> list[int]:
        return [rank for rank in self._silent() if is_overdue(self._last_beats[rank], self._job.timeout)]

    def _share_health(self) -> None:
        """Send the status at each change, and once a heartbeat so that the ranks know that the monitor is alive."""
        health = JobHealth(0 in self._waiting, tuple(self._stopped()) if self._waiting else ())
        if health == self._health and time.monotonic() - self._health_sent_at < beat_seconds(self._job.timeout):
            return
        self._health = health
        self._health_sent_at = time.monotonic()
        for connection in self._ranks:
            send(connection, {"health": asdict(health)})

    def _decide(self) -> RootCause | None:
        symptoms = []
        for rank, report in self._reports.items():
            if "status" in report:
                return RootCause(**report)
            if "died" in report:
                return died(self._job, rank)
            if "symptom" in report:
                symptoms.append(f"rank {rank} got {report['symptom']}")
            if "aborted" in report:
                symptoms.append(aborted(rank))
        if symptoms:
            return self._diagnose(symptoms[0])
        return RootCause(0, "") if len(self._reports) == self._job.world_size else None

    def _diagnose(self, symptom: str) -> RootCause | None:
        """Infer the root cause from symptoms alone, once the ranks that can report have had time to."""
        silent = self._silent()
        if not silent:
            # No rank is frozen. If one died and the others only noticed that, its death is the cause after all.
            dead = [rank for rank, report in self._reports.items() if "aborted" in report]
            if len(dead) == 1:
                return died(self._job, dead[0])
            return RootCause(EXIT_FAILURE, f"Communication between the ranks failed: {symptom}")
        self._first_symptom_at = self._first_symptom_at or time.monotonic()
        if time.monotonic() - self._first_symptom_at < WAIT_FOR_REPORTS:
            return None
        return froze(self._job, self._stopped() or silent, symptom)


# Each rank's client of the monitor.


@contextmanager
def watched(
    job: Job,
    announce: Callable[[RootCause], None],
    leave: Callable[[AccelError], NoReturn],
    suspect: Callable[[str], None] | None = None,
) -> Iterator[None]:
    """Collective. If the block fails on any rank, `announce` is called once, and every rank raises the same error.

    A rank that is stuck in a collective can't, so another of its threads calls `leave` with the error.

    A watchdog may leave no rank alive to announce. So `suspect` is called beforehand with the likely root cause, and
    with an empty string if the job recovers.
    """
    if job.world_size == 1:
        yield
        return
    watch = _Watch(job, announce, leave, suspect)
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
    kind = type(error).__name__
    if isinstance(error, AccelError):
        return {"status": error.exit_status, "message": str(error), "kind": kind}
    if isinstance(error, KeyboardInterrupt):
        return {"status": EXIT_FAILURE, "message": f"{name_ranks(job, [job.rank])} was interrupted.", "kind": kind}
    summary = traceback.format_exception_only(error)[0].strip()[:2000]
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _SYMPTOM.search(str(error))):
        return {"symptom": summary}
    logger.error("Rank %d failed:", job.rank, exc_info=error)
    return {"status": EXIT_FAILURE, "message": f"{name_ranks(job, [job.rank])} failed with {summary}", "kind": kind}


class _Watch:
    """One rank's connection to the failure monitor."""

    def __init__(
        self,
        job: Job,
        announce: Callable[[RootCause], None],
        leave: Callable[[AccelError], NoReturn],
        suspect: Callable[[str], None] | None,
    ) -> None:
        self._job = job
        self._announce = announce
        self._leave = leave
        self._suspect = suspect
        self._root_cause = RootCause(EXIT_FAILURE, f"{name_ranks(job, [0])} stopped responding.", (0,))
        self._health = JobHealth()
        self._decided = threading.Event()
        self._main_thread_knows = threading.Event()
        self._sending = threading.Lock()
        self._monitor = FailureMonitor(job, announce) if job.rank == 0 else None
        port, token = Ranks().broadcast(self._monitor and [self._monitor.port, self._monitor.token])
        self._connection = socket.create_connection((job.address, port), timeout=job.timeout)
        self._connection.settimeout(beat_seconds(job.timeout) / 4)
        self._send({"token": token, "rank": job.rank})
        threading.Thread(
            target=self._listen, args=(StallDetector(job.timeout),), name="accel-watch", daemon=True
        ).start()

    def finish(self, report: dict[str, Any]) -> None:
        """Wait until all ranks are done, and raise if the job failed."""
        self._main_thread_knows.set()
        self._send(report)
        if not self._decided.wait(self._job.timeout + 5 if "done" in report else WAIT_FOR_REPORTS + 3):
            if "status" in report:
                self._root_cause = RootCause(**report, lost=(0,))
            self._announce(self._root_cause)
            self._end_frozen_neighbours()
        if self._root_cause.status:
            raise self._root_cause.as_error() from None

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending:
            send(self._connection, message)

    def _listen(self, stall_detector: StallDetector) -> None:
        with self._connection:
            root_cause = self._await_root_cause(stall_detector)
        self._root_cause = root_cause or self._root_cause_without_monitor()
        if root_cause is None:
            self._announce(self._root_cause)
        self._end_frozen_neighbours()
        self._decided.set()
        if self._root_cause.status and not self._main_thread_knows.wait(_WAIT_FOR_MAIN_THREAD):
            self._leave(self._root_cause.as_error())  # the main thread is in a collective that will never return

    def _await_root_cause(self, stall_detector: StallDetector) -> RootCause | None:
        """Send heartbeats until the root cause arrives. Return `None` if the connection closes first."""
        pending = bytearray()
        last_heard = time.monotonic()
        while True:
            if stall_detector.is_due() and not self._main_thread_knows.is_set():
                is_waiting = stall_detector.beat()
                self._send({"is_waiting": is_waiting})
                if is_waiting and is_overdue(last_heard, self._job.timeout):
                    self._update_health(JobHealth(suspects=(0,)))
            try:
                data = self._connection.recv(MAX_MESSAGE_BYTES)
            except TimeoutError as error:
                if error.errno is None:  # the socket's own timeout, not the network's
                    continue
                return None
            except OSError:
                return None
            if not data:
                return None
            last_heard = time.monotonic()
            pending += data
            for message in take_messages(pending):
                if root_cause := message.get("root_cause"):
                    return RootCause(**root_cause | {"lost": tuple(root_cause["lost"])})
                health = message["health"]
                self._update_health(JobHealth(health["is_rank_0_waiting"], tuple(health["suspects"])))

    def _update_health(self, health: JobHealth) -> None:
        """Store the status, and name suspects now: a launcher would name only the rank that is aborted first."""
        job = self._job
        suspects = health.suspects
        is_news = suspects != self._health.suspects
        self._health = health
        if not is_news:
            return
        if suspects:
            # Of the other ranks, only errors reach the console.
            level = logging.ERROR if 0 in suspects and job.rank == 1 else logging.WARNING
            text = "%s seems frozen: it gives no sign of life, and the timeout of %g s is near."
            logger.log(level, text, name_ranks(job, suspects), job.timeout)
        if self._suspect:
            self._suspect(froze(job, suspects, aborted(job.rank)).message if suspects else "")

    def _root_cause_without_monitor(self) -> RootCause:
        job = self._job
        if not self._health.is_rank_0_waiting:
            return died(job, 0)
        if self._health.suspects:
            return froze(job, self._health.suspects, aborted(0))
        # The ranks that waited with rank 0 are aborted too, or raise. One that does neither is what they waited for.
        time.sleep(WAIT_FOR_REPORTS)
        if not self._main_thread_knows.is_set():
            return froze(job, [job.rank], aborted(0))
        time.sleep(1)  # so that the frozen rank, which knows more, speaks first
        message = f"{name_ranks(job, [0])} ended after it had waited for about the timeout of {job.timeout:g} s."
        return RootCause(EXIT_FAILURE, message, (0,))

    def _end_frozen_neighbours(self) -> None:
        """A stopped process can't exit by itself, and not every launcher would kill it."""
        me = self._job.members[self._job.rank]
        for member in (self._job.members[rank] for rank in self._root_cause.lost):
            with suppress(OSError):
                if member.host_identity == me.host_identity and member.pid != me.pid and is_stopped(member.pid):
                    os.kill(member.pid, signal.SIGKILL)
