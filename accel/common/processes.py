"""What the operating system offers for keeping a job's processes together."""

import ctypes
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)
"""Ctrl-C, and the closing of the terminal."""

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, *TERMINAL_SIGNALS)
"""The signals that ask a run to save and exit."""

_PR_SET_PDEATHSIG = 1
_M_MMAP_THRESHOLD = -3
_C_LIBRARY = ctypes.CDLL(None)  # opened now, since a child that has just been forked may find the loader's lock taken


def die_with_parent() -> None:
    """Have Linux kill this process when the one that started it ends, however that ends."""
    if sys.platform == "linux":
        _C_LIBRARY.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def ignore_stop_signals() -> None:
    """For a process that is told to stop in another way. It holds for the programs that this one starts, too."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def is_asked_to_stop() -> bool:
    """Whether a stop signal has arrived. During a run the handler only notes it, for training to see between steps."""
    return bool(getattr(signal.getsignal(signal.SIGTERM), "signal_number", 0))


@contextmanager
def exiting_on_termination() -> Iterator[None]:
    """In the block, SIGTERM and SIGHUP end the process as an exception does, so that it cleans up after itself."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                undo.callback(signal.signal, number, signal.signal(number, leave))
        yield


def flush_output() -> None:
    """Write what is left of the output, if that can be done."""
    for stream in filter(None, [sys.stdout, sys.stderr]):
        with suppress(OSError, ValueError):
            stream.flush()


def exit_at_once(status: int) -> NoReturn:
    """Exit without waiting for anything."""
    flush_output()
    os._exit(status)


def current_umask() -> int:
    mask = os.umask(0o077)  # it can be read only by setting it
    os.umask(mask)
    return mask


def ancestors_commands() -> Iterator[list[str]]:
    """The command lines of this process's parent, of its parent, and so on, as far as Linux shows them."""
    pid = os.getppid()
    with suppress(OSError):
        while pid > 0:
            yield os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            pid = int(_status_fields(pid)[1])


def is_stopped(pid: int) -> bool:
    """Whether a signal such as SIGSTOP has suspended the process."""
    with suppress(OSError):
        return _status_fields(pid)[0] == b"T"
    return False


def _status_fields(pid: int) -> list[bytes]:
    """The state, the parent and so on. They follow the program's name, which may hold spaces and brackets."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def host_identity() -> str:
    """Return an id that two processes share only if they can reach each other by process id and local socket."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    return " ".join(parts)


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def return_freed_memory() -> None:
    """Have glibc give large blocks back when they are freed. Sharding frees many, and the holes would add a third."""
    with suppress(AttributeError):  # another C library
        _C_LIBRARY.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
