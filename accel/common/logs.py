"""What the library shows: its log, on the first rank's console and in a file for each, and progress bars."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, ProgressColumn, TimeRemainingColumn

from accel.common.credentials import without_secrets_in
from accel.common.errors import ConfigurationError
from accel.common.streams import say

# Where the library's log goes: the console on the first rank, and a file for each.


_LIBRARY = logging.getLogger("accel")
FILE_ONLY = {"file_only": True}
"""As a record's `extra`, keeps it off the console."""


class _FileFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_secrets_in(super().format(record))


class _Console(logging.Handler):
    """Looks up standard error for each record, since a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            say(label + self.format(record))


_CONSOLE = _Console()


def configure_logging(levels: Iterable[str] = ()) -> None:
    """Log to the console, unless the program has handlers of its own. Each of `levels` is `[LOGGER=]LEVEL`."""
    if _LIBRARY.level == logging.NOTSET:
        _LIBRARY.setLevel(logging.INFO)
    if not logging.getLogger().handlers:
        logging.getLogger().addHandler(_CONSOLE)
    for setting in levels:
        name, _, level = setting.rpartition("=")
        if level.upper() not in logging.getLevelNamesMapping():
            raise ConfigurationError(f"--log-level: '{level}' is not one of debug, info, warning, error, critical.")
        logging.getLogger(name or "accel").setLevel(level.upper())


def quieten_console() -> None:
    """Show only errors on the console. For all ranks but the first, whose log they would only repeat."""
    _CONSOLE.setLevel(logging.ERROR)


@contextmanager
def silenced(level: int = logging.WARNING) -> Iterator[None]:
    """Drop the block's records up to that level, from every logger."""
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def run_log() -> Iterator[None]:
    """Hold the block's records until `write_run_log` says where they go: a run starts before its folder exists."""
    logging.getLogger().addHandler(log := _RunLog(capacity=1, flushOnClose=False))
    try:
        yield
    finally:
        logging.getLogger().removeHandler(log)
        if log.target:
            with suppress(OSError):  # the handler has said so
                log.target.close()
        log.close()


def write_run_log(path: Path) -> None:
    for log in logging.getLogger().handlers:
        if isinstance(log, _RunLog):
            log.setTarget(_LogFile(path))
            log.flush()


class _RunLog(MemoryHandler):
    pass


class _LogFile(logging.FileHandler):
    """If the file can't be written, says so once, and goes on trying."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace", delay=True)
        self.setFormatter(_FileFormat("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._has_failed = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # from opening the file, which the base class doesn't guard
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            say(f"warning: {self.baseFilename}: can't be written: {error.strerror}. The run goes on without it.")


# Progress bars.


Advance = Callable[[int], None]
"""Advances a progress bar by the number of bytes just read or written."""


def is_interactive() -> bool:
    """Whether a person is watching standard error. FILE_FRIENDLY_LOGGING, as in AllenNLP, says that none is."""
    wants_lines = os.environ.get("FILE_FRIENDLY_LOGGING", "").lower() in ("1", "true")
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return is_terminal and os.environ.get("TERM") != "dumb" and not wants_lines


def progress_bar(*columns: str | ProgressColumn) -> Progress:
    options = {"console": Console(stderr=True), "refresh_per_second": 4, "disable": not is_interactive()}
    return Progress("{task.description}", BarColumn(bar_width=24), *columns, **options)  # type: ignore[arg-type]


@contextmanager
def byte_progress(description: str) -> Iterator[Callable[[int], Advance]]:
    """Yield a function that starts a bar: it takes the total number of bytes, and returns the bar's `Advance`."""
    with progress_bar(DownloadColumn(), TimeRemainingColumn()) as bar:

        def start(total: int) -> Advance:
            task = bar.add_task(description, total=total)
            return lambda size: bar.advance(task, size)

        yield start
