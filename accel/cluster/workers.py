"""Starting this node's ranks, and seeing that all of them end.

Workers are forked from a clean server process that has imported torch once, so many start as fast as one.
This module itself doesn't import torch, so the server can warm up while the command is still checking its config.
"""

import importlib
import logging
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.reduction
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from accel.cluster.layout import Layout
from accel.cluster.notebooks import FromNotebook
from accel.cluster.signals import SecondInterrupt, StopRequest, stop_requests
from accel.common.config.registrable import is_main_interactive, plugin_modules, registering_modules
from accel.common.errors import (
    EXIT_FAILURE,
    EXIT_PREEMPTED,
    AccelError,
    ConfigurationError,
    RankLost,
    TrainingError,
    error_for_status,
)
from accel.common.logs import configure_logging
from accel.common.processes import STOP_SIGNALS, TERMINAL_SIGNALS, exit_at_once
from accel.common.streams import tolerant_streams

Tell = Callable[[int, str, str], None]
"""Sends the supervisor the job's exit status, the reason, and the name of the error's class."""

SUSPICION = -1
"""Sent in place of a status: the reason applies only if a watchdog aborts the workers before they give another."""

_PRELOADED = ["accel.cluster.fork_server", "torch", "torch._dynamo", "accel.run.train"]
_SECONDS_TO_END = 6.0


def warm_up(*modules: str) -> None:
    """Start the fork server, if it isn't running. It also imports `modules`, none of which may start a device."""
    multiprocessing.set_forkserver_preload([*_PRELOADED, *modules])
    for helper in (multiprocessing.resource_tracker, multiprocessing.forkserver):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            helper.ensure_running()  # inherits the mask, and so outlives a signal to the whole process group
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run_workers(
    function: Callable[[Layout, Tell], Any], layouts: Sequence[Layout], time_limit: float | None = None
) -> list[Any]:
    """Call `function` in a new process for each layout and return the results, or raise why the job failed."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise ConfigurationError(
            "Each worker imports the script that registers your classes, and this one starts training again. "
            "Put that call under `if __name__ == '__main__':`."
        )
    warm_up()
    needs_main = "__main__" in registering_modules() or _is_from_main(function)
    is_sent_by_value = needs_main and is_main_interactive()
    if is_sent_by_value:
        function = FromNotebook(function)
    runs_script_again = needs_main and not is_sent_by_value

    context = multiprocessing.get_context("forkserver")
    workers: dict[Connection, tuple[Layout, BaseProcess]] = {}
    with stop_requests() as request:
        try:
            with nullcontext() if runs_script_again else _main_module_hidden():
                for layout in layouts:
                    ours, theirs = context.Pipe(duplex=False)
                    arguments = (_HeldSignals(), _InheritedState(), function, layout, theirs)
                    process = context.Process(target=_work, args=arguments)
                    process.start()
                    theirs.close()
                    workers[ours] = layout, process
            return _Supervisor(workers, request).wait(time_limit)
        finally:
            for connection, (_, started) in workers.items():
                started.kill()
                started.join()
                connection.close()


class _Supervisor:
    def __init__(self, workers: dict[Connection, tuple[Layout, BaseProcess]], request: StopRequest) -> None:
        self._workers = workers
        self._request = request
        self._open = set(workers)
        self._unsignalled: set[Connection] = set()
        self._results: dict[int, Any] = {}
        self._endings: list[AccelError] = []
        self._crashes: list[str] = []
        """Exceptions that no failure monitor has judged, as in start-up. A rank's death may have caused them."""
        self._suspicions: dict[int, str] = {}

    def wait(self, time_limit: float | None) -> list[Any]:
        deadline = time.monotonic() + (time_limit or float("inf"))
        processes = [process for _, process in self._workers.values()]
        while time.monotonic() < deadline:
            running = [process.sentinel for process in processes if process.exitcode is None]
            if not running:
                break
            wait([*self._open, *running], timeout=0.1)
            self._receive()
            self._pass_on_stop()
            statuses = [process.exitcode for process in processes] + [error.exit_status for error in self._endings]
            if any(status not in (None, 0, EXIT_PREEMPTED) for status in statuses):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_END)
        self._receive()
        if len(self._results) == len(processes):
            return [self._results[rank] for rank in sorted(self._results)]
        raise self._cause(time_limit)

    def _pass_on_stop(self) -> None:
        """A worker ignores Ctrl-C and a hang-up if the command that started the fork server did, but never SIGUSR1."""
        number = self._request.signal_number
        while number and self._unsignalled:
            _, process = self._workers[self._unsignalled.pop()]
            assert process.pid is not None
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)
                if number in TERMINAL_SIGNALS:
                    os.kill(process.pid, signal.SIGUSR1)

    def _receive(self) -> None:
        for connection in list(self._open):
            rank = self._workers[connection][0].rank
            try:
                while connection.poll():
                    kind, content = connection.recv()
                    if kind == "ready":
                        self._unsignalled.add(connection)
                    elif kind == "result":
                        self._results[rank] = content
                    elif kind == "crash":
                        self._crashes.append(content)
                    elif content[0] == SUSPICION:
                        self._suspicions[rank] = content[1]
                    else:
                        self._endings.append(error_for_status(*content))
            except (EOFError, OSError):
                self._open.remove(connection)

    def _cause(self, time_limit: float | None) -> AccelError:
        message = str(self._endings[0]) if self._endings else ""
        said_to_have_died = message.partition(" died ")[0] if " died " in message else ""
        for layout, process in self._workers.values():
            code = process.exitcode or 0
            if code == -signal.SIGABRT and not message and self._suspicions.get(layout.rank):
                return RankLost(self._suspicions[layout.rank])
            is_blamed = f"rank {layout.rank} " in said_to_have_died
            is_unexplained = not message and (code < 0 or not self._crashes)
            if code and (is_blamed or is_unexplained):  # only a parent can tell how a process died
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                hint = " (out of memory?)" if code == -signal.SIGKILL else ""
                return RankLost(f"rank {layout.rank} {how}{hint}.")
        silence = f"did not finish within {time_limit} s" if time_limit else "ended without a result"
        return next(iter(self._endings), TrainingError(next(iter(self._crashes), f"The workers {silence}.")))


class _Descriptor:
    """A file descriptor that reaches the worker as a copy."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (multiprocessing.reduction.DupFd(self.number),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


class _HeldSignals:
    """Blocks the stop signals in the worker that unpickles it. The arguments after it may take seconds to import."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_BLOCK, STOP_SIGNALS)


class _InheritedState:
    """The process state that a worker would inherit if it were forked from this process, not from the server."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.outputs: dict[int, Any] = {number: _Descriptor(number) for number in (1, 2)}
        self.modules = [name for name in (*plugin_modules(), *registering_modules()) if name != "__main__"]
        loggers = logging.root.manager.loggerDict.items()
        self.levels = {name: log.level for name, log in loggers if isinstance(log, logging.Logger) and log.level}

    def apply(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        for number, duplicate in self.outputs.items():
            os.dup2(duplicate, number)
            os.close(duplicate)
        for name, level in self.levels.items():
            logging.getLogger(name).setLevel(level)
        configure_logging()
        for name in self.modules:
            with suppress(ModuleNotFoundError):  # made at run time; if the config needs it, validation says so
                importlib.import_module(name)


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """multiprocessing runs the user's script again in each worker, if it finds one."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _is_from_main(value: Any) -> bool:
    """Whether the user's script defines it, or something that it has been bound to."""
    if isinstance(value, partial):
        return any(map(_is_from_main, [value.func, *value.args, *value.keywords.values()]))
    return getattr(value, "__module__", None) == "__main__"


def _work(
    signal_mask: set[signal.Signals],
    inherited: _InheritedState,
    function: Callable[[Layout, Tell], Any],
    layout: Layout,
    pipe: Connection,
) -> None:
    lock = threading.Lock()

    def send(kind: str, content: Any = None) -> None:
        # The pipe's own pickler would send a tensor as shared memory, which ends with this process.
        message = pickle.dumps((kind, content))
        with lock, suppress(BrokenPipeError):  # the supervisor has left, and this process is about to follow
            pipe.send_bytes(message)

    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    status = 0
    # One Ctrl-C comes twice, from the terminal and from the supervisor. Only the supervisor can count them.
    with stop_requests(SecondInterrupt.IGNORE), tolerant_streams():
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        send("ready")
        try:
            inherited.apply()
            send("result", function(layout, lambda *ending: send("ending", ending)))
        except AccelError as error:
            status = error.exit_status
            send("ending", (status, str(error), type(error).__name__))
        except BaseException as error:
            sys.excepthook(*sys.exc_info())
            status = EXIT_FAILURE
            send("crash", f"rank {layout.rank} failed with {type(error).__name__}: {error}")
        exit_at_once(status)  # an orderly exit would wait for threads that may be stuck in a collective


def _exit_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os._exit(EXIT_FAILURE)
