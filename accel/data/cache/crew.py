"""Long work that the ranks do side by side, with one progress bar, and which ends on all if it fails on one.

The work runs in a thread, while the ranks exchange how far they are a few times a second. So none of them waits in a
collective for longer than that, and the work may take longer than the job's timeout.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from rich.markup import escape
from rich.progress import Progress, TaskProgressColumn, TimeRemainingColumn

from accel.common.cache import CacheError
from accel.common.errors import EXIT_FAILURE, AccelError, error_for_status
from accel.common.ranks import Ranks
from accel.common.terminal import is_interactive, progress_bar

logger = logging.getLogger("accel.data.token_cache")

T = TypeVar("T")

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_STOP = 5


class _CalledOff(Exception):
    pass


class Task:
    """How far one rank's work is, in bytes."""

    def __init__(self) -> None:
        self.total = 0
        self.done = 0
        self.is_called_off = False

    def expect(self, size: int) -> None:
        self.total += size

    def advance(self, size: int) -> None:
        """This is also where the work ends if it has been called off, so call it when nothing would be lost."""
        self.done += size
        if self.is_called_off:
            raise _CalledOff


class Crew:
    """The ranks that work together; without any, this process alone. Every method is collective."""

    def __init__(self, ranks: Ranks | None, description: str) -> None:
        self._ranks = ranks if ranks and ranks.size > 1 else None
        self._description = description
        self.rank = self._ranks.rank if self._ranks else 0
        self.size = self._ranks.size if self._ranks else 1

    def gather(self, value: Any) -> list[Any]:
        return self._ranks.gather(value) if self._ranks else [value]

    def run(self, work: Callable[[Task], T]) -> T:
        """`work` must not communicate."""
        task = Task()
        results: list[T] = []
        errors: list[BaseException] = []

        def attempt() -> None:
            try:
                with suppress(_CalledOff):
                    results.append(work(task))
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=attempt, name="accel-cache", daemon=True)
        thread.start()
        try:
            has_failed = self._watch(thread, task, errors)
        finally:
            task.is_called_off = True
            thread.join(_SECONDS_TO_STOP)
        if has_failed:
            raise self._common_error(errors[0] if errors else None)
        return results[0]

    def _watch(self, thread: threading.Thread, task: Task, errors: list[BaseException]) -> bool:
        """Until the work has ended on every rank. Returns whether it failed on any."""
        with _Display(self._description) as display:
            while True:
                thread.join(_SECONDS_BETWEEN_REPORTS)
                report = [thread.is_alive(), len(errors), task.done, task.total]
                working, failed, done, total = self._ranks.sum(report) if self._ranks else report
                task.is_called_off = failed > 0
                if total and self.rank == 0:
                    display.show(done / total)
                if not working:
                    return failed > 0

    def _common_error(self, error: BaseException | None) -> BaseException:
        report: list[Any] | None = None
        if isinstance(error, AccelError):
            report = [isinstance(error, CacheError), error.exit_status, str(error)]
        elif error:
            report = [False, EXIT_FAILURE, f"{self._description} failed on rank {self.rank}: {error!r}"]
        faults = {rank: fault for rank, fault in enumerate(self.gather(report)) if fault}
        rank = min(faults)
        is_of_cache, status, message = faults[rank]
        # A fault in the code keeps its traceback, whichever rank it is on.
        if error and (rank == self.rank or not isinstance(error, AccelError)):
            return error
        return CacheError(message) if is_of_cache else error_for_status(status, message)


class _Display(ExitStack):
    """A bar in a terminal, and elsewhere a line now and then."""

    def __init__(self, description: str) -> None:
        super().__init__()
        self._description = description
        self._bar: Progress | None = None
        self._last_line = time.monotonic()

    def show(self, share: float) -> None:
        if not is_interactive():
            if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                logger.info("%s: %.0f%%", self._description, 100 * share)
            return
        if self._bar is None:
            self._bar = self.enter_context(progress_bar(TaskProgressColumn(), TimeRemainingColumn()))
            self._bar.add_task(escape(self._description), total=1)
        self._bar.update(self._bar.task_ids[0], completed=share)
