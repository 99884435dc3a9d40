"""Where the library's log goes: the console on the first rank, and a file for each."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from accel.common.errors import ConfigurationError
from accel.common.streams import say

_LIBRARY = logging.getLogger("accel")
_FILE_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
FILE_ONLY = {"file_only": True}
"""As a record's `extra`, keeps it off the console."""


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
    """For all ranks but the first, which would only repeat it."""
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
        self.setFormatter(_FILE_FORMAT)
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
