"""The thread on rank 0 that hears every rank, and decides how the job ended.

A rank sends lines of JSON: its token, then a beat now and then, and last a report. The first error, or the first
connection that closes without a report, decides at once. Failed collectives are only symptoms, and so is the death of
a rank that had waited for about the timeout, since a watchdog does that. If symptoms are all that comes, the ranks
that report nothing are the frozen ones.

Rank 0 may be among those that the watchdog aborts. So the referee keeps sending what it knows so far, its outlook.
"""

import json
import selectors
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from accel.cluster.job import Job
from accel.cluster.pulse import beat_seconds, is_overdue
from accel.cluster.rendezvous import listen
from accel.common.errors import EXIT_FAILURE, some_of

WAIT_FOR_REPORTS = 2.0
MAX_MESSAGE_BYTES = 1 << 16


@dataclass(frozen=True)
class Verdict:
    """How the job ended."""

    status: int
    message: str
    lost: tuple[int, ...] = ()
    """The ranks that died or froze."""


@dataclass(frozen=True)
class Outlook:
    """What the referee knows of a job that still runs."""

    is_referee_waiting: bool = False
    suspects: tuple[int, ...] = ()
    """The ranks whose beats have stopped, while another has waited for most of the timeout."""


def name_ranks(job: Job, ranks: Sequence[int]) -> str:
    return some_of(f"rank {rank} (on {job.members[rank].host})" for rank in ranks)


def died(job: Job, rank: int) -> Verdict:
    message = f"{name_ranks(job, [rank])} died without a word: it crashed, or was killed (out of memory?)."
    return Verdict(EXIT_FAILURE, message, (rank,))


def froze(job: Job, ranks: Sequence[int], symptom: str) -> Verdict:
    message = f"{name_ranks(job, ranks)} froze: the others waited for the timeout of {job.timeout:g} s, and {symptom}"
    return Verdict(EXIT_FAILURE, message, tuple(ranks))


def aborted(rank: int) -> str:
    """The symptom of a rank that died waiting."""
    return f"rank {rank} was then aborted, as NCCL's watchdog does."


def send(connection: socket.socket, message: dict[str, Any]) -> None:
    with suppress(OSError):
        connection.sendall(json.dumps(message).encode() + b"\n")


def take_messages(pending: bytearray) -> list[dict[str, Any]]:
    """Remove the complete lines from what has arrived."""
    *lines, rest = pending.split(b"\n")
    pending[:] = rest
    return [json.loads(line) for line in lines]


class Referee:
    def __init__(self, job: Job, announce: Callable[[Verdict], None]) -> None:
        self._job = job
        self._announce = announce
        self._listener = listen(job.address)
        self.port = self._listener.getsockname()[1]
        self.token = uuid.uuid4().hex
        self._ranks: dict[socket.socket, int] = {}
        self._reports: dict[int, dict[str, Any]] = {}
        self._last_beats = dict.fromkeys(range(job.world_size), time.monotonic())
        self._waiting: set[int] = set()
        self._outlook = Outlook()
        self._outlook_sent_at = time.monotonic()
        self._first_symptom_at: float | None = None
        threading.Thread(target=self._run, name="accel-referee", daemon=True).start()

    def _run(self) -> None:
        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while (verdict := self._decide()) is None:
                self._share_outlook()
                for key, _ in selector.select(timeout=0.1 if self._reports else beat_seconds(self._job.timeout)):
                    if key.fileobj is self._listener:
                        selector.register(self._listener.accept()[0], selectors.EVENT_READ, bytearray())
                    elif not self._hear(key.fileobj, key.data):  # type: ignore[arg-type]
                        selector.unregister(key.fileobj)
        if verdict.status:
            self._announce(verdict)  # first: a launcher may kill this rank as soon as another exits
        for connection in sorted(self._ranks, key=lambda connection: -self._ranks[connection]):
            send(connection, {"verdict": asdict(verdict)})
            connection.close()

    def _hear(self, connection: socket.socket, pending: bytearray) -> bool:
        """Take what has arrived; false if nothing more will."""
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

    def _share_outlook(self) -> None:
        """At each change, and once a beat, by which the ranks know that the referee lives."""
        outlook = Outlook(0 in self._waiting, tuple(self._stopped()) if self._waiting else ())
        if outlook == self._outlook and time.monotonic() - self._outlook_sent_at < beat_seconds(self._job.timeout):
            return
        self._outlook = outlook
        self._outlook_sent_at = time.monotonic()
        for connection in self._ranks:
            send(connection, {"outlook": asdict(outlook)})

    def _decide(self) -> Verdict | None:
        symptoms = []
        for rank, report in self._reports.items():
            if "status" in report:
                return Verdict(report["status"], report["message"])
            if "died" in report:
                return died(self._job, rank)
            if "symptom" in report:
                symptoms.append(f"rank {rank} got {report['symptom']}")
            if "aborted" in report:
                symptoms.append(aborted(rank))
        if symptoms:
            return self._weigh(symptoms[0])
        return Verdict(0, "") if len(self._reports) == self._job.world_size else None

    def _weigh(self, symptom: str) -> Verdict | None:
        """The verdict when only symptoms have come, once the ranks that can report have had the time to."""
        silent = self._silent()
        if not silent:
            # No rank is frozen. If one died and the others only noticed that, its death is the cause after all.
            dead = [rank for rank, report in self._reports.items() if "aborted" in report]
            if len(dead) == 1:
                return died(self._job, dead[0])
            return Verdict(EXIT_FAILURE, f"Communication between the ranks failed: {symptom}")
        self._first_symptom_at = self._first_symptom_at or time.monotonic()
        if time.monotonic() - self._first_symptom_at < WAIT_FOR_REPORTS:
            return None
        return froze(self._job, self._stopped() or silent, symptom)
