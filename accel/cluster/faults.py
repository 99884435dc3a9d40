"""Ending the whole job, with the cause, when one rank raises, dies or freezes.

Every rank keeps a connection to a referee on rank 0, apart from the process group. A rank that fails reports there;
one that dies is seen by its connection closing. Failed collectives are only symptoms: if they are all that is
reported, the ranks that reported nothing are the frozen ones.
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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist

from accel.cluster.job import Job
from accel.cluster.rendezvous import listen
from accel.common.errors import EXIT_FAILURE, AccelError, Preempted, error_for_status, some_of
from accel.common.ranks import Ranks

logger = logging.getLogger(__name__)

_SYMPTOM = re.compile(r"gloo[/\\]|\bNCCL\b|\bHCCL\b|Connection (closed|reset) by peer|pair closure|Timed out waiting")
_WAIT_FOR_REPORTS = 2.0
_WAIT_FOR_MAIN_THREAD = 2.0
_MAX_MESSAGE_BYTES = 1 << 16


@dataclass(frozen=True)
class Verdict:
    """How the job ended."""

    status: int
    message: str
    lost: tuple[int, ...] = ()
    """The ranks that died or froze."""


@contextmanager
def watched(job: Job, announce: Callable[[Verdict], None]) -> Iterator[None]:
    """Collective. If the block fails on any rank, `announce` is called once and every rank raises or exits."""
    if job.world_size == 1:
        yield
        return
    watch = _Watch(job, announce)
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
    summary = traceback.format_exception_only(error)[0].strip()[:2000]
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _SYMPTOM.search(str(error))):
        return {"symptom": summary}
    logger.error("Rank %d failed:", job.rank, exc_info=error)
    return {"status": EXIT_FAILURE, "message": f"{_name(job, [job.rank])} failed with {summary}"}


def _name(job: Job, ranks: list[int]) -> str:
    return some_of(f"rank {rank} (on {job.members[rank].host})" for rank in ranks)


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    with suppress(OSError):
        connection.sendall(json.dumps(message).encode() + b"\n")


class _Watch:
    """One rank's end."""

    def __init__(self, job: Job, announce: Callable[[Verdict], None]) -> None:
        self._job, self._announce = job, announce
        self._verdict = Verdict(EXIT_FAILURE, f"{_name(job, [0])} stopped responding.", (0,))
        self._decided, self._main_thread_knows = threading.Event(), threading.Event()
        referee = _Referee(job, announce) if job.rank == 0 else None
        port, token = Ranks().broadcast(referee and [referee.port, referee.token])
        self._connection = socket.create_connection((job.address, port), timeout=job.timeout)
        self._connection.settimeout(None)
        _send(self._connection, {"token": token, "rank": job.rank})
        threading.Thread(target=self._listen, name="accel-watch", daemon=True).start()

    def finish(self, report: dict[str, Any]) -> None:
        """Wait until all ranks are done, and raise if the job failed."""
        self._main_thread_knows.set()
        _send(self._connection, report)
        if not self._decided.wait(self._job.timeout + 5 if "done" in report else _WAIT_FOR_REPORTS + 3):
            if "status" in report:
                self._verdict = Verdict(report["status"], report["message"], (0,))
            self._announce(self._verdict)
            self._end_frozen_neighbours()
        if self._verdict.status:
            error = error_for_status(self._verdict.status, self._verdict.message)
            error.announced = True
            raise error from None

    def _listen(self) -> None:
        line = b""
        with suppress(OSError), self._connection, self._connection.makefile("rb") as lines:
            line = lines.readline()
        if line.endswith(b"\n"):
            self._verdict = Verdict(**json.loads(line))
        else:
            self._verdict = Verdict(EXIT_FAILURE, f"{_name(self._job, [0])} died without a word.", (0,))
            self._announce(self._verdict)
        self._end_frozen_neighbours()
        self._decided.set()
        if self._verdict.status and not self._main_thread_knows.wait(_WAIT_FOR_MAIN_THREAD):
            sys.stdout.flush()
            os._exit(self._verdict.status)  # the main thread is in a collective that will never return

    def _end_frozen_neighbours(self) -> None:
        """A stopped process can't exit by itself, and not every launcher would kill it."""
        me = self._job.members[self._job.rank]
        for member in (self._job.members[rank] for rank in self._verdict.lost):
            with suppress(OSError):
                if member.host_identity == me.host_identity and member.pid != me.pid and _is_stopped(member.pid):
                    os.kill(member.pid, signal.SIGKILL)


def _is_stopped(pid: int) -> bool:
    with open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] == "T"


class _Referee:
    """A thread on rank 0 that hears every rank, and decides."""

    def __init__(self, job: Job, announce: Callable[[Verdict], None]) -> None:
        self._job, self._announce = job, announce
        self._listener = listen(job.address)
        self.port, self.token = self._listener.getsockname()[1], uuid.uuid4().hex
        self._ranks: dict[socket.socket, int] = {}
        self._reports: dict[int, dict[str, Any]] = {}
        self._first_symptom: tuple[float, str] | None = None
        threading.Thread(target=self._run, name="accel-referee", daemon=True).start()

    def _run(self) -> None:
        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while (verdict := self._decide()) is None:
                for key, _ in selector.select(timeout=0.1 if self._reports else None):
                    if key.fileobj is self._listener:
                        selector.register(self._listener.accept()[0], selectors.EVENT_READ, bytearray())
                    elif not self._hear(key.fileobj, key.data):  # type: ignore[arg-type]
                        selector.unregister(key.fileobj)
        if verdict.status:
            self._announce(verdict)  # first: a launcher may kill this rank as soon as another exits
        for connection in sorted(self._ranks, key=lambda connection: -self._ranks[connection]):
            _send(connection, asdict(verdict))
            connection.close()

    def _hear(self, connection: socket.socket, pending: bytearray) -> bool:
        """Take what has arrived; false if nothing more will."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            pending += (data := connection.recv(_MAX_MESSAGE_BYTES))
            *lines, rest = pending.split(b"\n")
            pending[:] = rest
            for message in map(json.loads, lines):
                if connection in self._ranks:
                    self._reports[self._ranks[connection]] = message
                elif message["token"] == self.token:
                    self._ranks[connection] = message["rank"]
            if data and (connection in self._ranks or len(pending) < _MAX_MESSAGE_BYTES):
                return True
        if connection in self._ranks:
            self._reports.setdefault(self._ranks[connection], {"died": True})
        return False

    def _decide(self) -> Verdict | None:
        job, reports = self._job, self._reports
        for rank, report in reports.items():
            if "status" in report:
                return Verdict(report["status"], report["message"])
            if "died" in report:
                message = f"{_name(job, [rank])} died without a word: it crashed, or was killed (out of memory?)."
                return Verdict(EXIT_FAILURE, message, (rank,))
            if "symptom" in report and not self._first_symptom:
                self._first_symptom = time.monotonic(), f"rank {rank} got {report['symptom']}"
        silent = [rank for rank in range(job.world_size) if rank not in reports]
        if not self._first_symptom:
            return None if silent else Verdict(0, "")
        since, symptom = self._first_symptom
        if not silent:
            return Verdict(EXIT_FAILURE, f"Communication between the ranks failed: {symptom}")
        if time.monotonic() - since < _WAIT_FOR_REPORTS:
            return None
        message = f"{_name(job, silent)} froze: the others waited for the timeout of {job.timeout:g} s, and {symptom}"
        return Verdict(EXIT_FAILURE, message, tuple(silent))
