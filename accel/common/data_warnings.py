"""Warnings about a data file: each is given once, and kept so that a cached file gives it again."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import NamedTuple

logger = logging.getLogger(__name__)

_given: set[tuple[str, int]] = set()

_SHOWN_CHARACTERS = 50


# Logging a message once, however often the file is read.


def tell_once(logger: logging.Logger, path: str | os.PathLike[str], message: str, level: int = logging.WARNING) -> None:
    """Log `message` after the file's name, unless this process has said the same of the file as it now is."""
    text = f"{path}: {message}"
    changed = 0
    with suppress(OSError):
        changed = os.stat(path).st_mtime_ns
    if (text, changed) not in _given:
        _given.add((text, changed))
        logger.log(level, "%s", text)


def counted(number: int, noun: str) -> str:
    """Such as '1 line' or '2,000 lines'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


# Recording a file's warnings, so that they can be repeated when it is loaded from the cache.


class DataWarning(NamedTuple):
    logger_name: str
    message: str
    level: int


_collections: dict[object, tuple[str, list[DataWarning]]] = {}


def warn_about_file(
    logger: logging.Logger, path: str | os.PathLike[str], message: str, level: int = logging.WARNING
) -> None:
    warning = DataWarning(logger.name, message, level)
    for watched, warnings in list(_collections.values()):
        if watched == os.fspath(path) and warning not in warnings:
            warnings.append(warning)
    tell_once(logger, path, message, level)


@contextmanager
def collecting_warnings(path: str) -> Iterator[list[DataWarning]]:
    key = object()
    _collections[key] = (path, [])
    try:
        yield _collections[key][1]
    finally:
        del _collections[key]


def repeat_warnings(path: str, warnings: Iterable[tuple[str, str, int]]) -> None:
    for logger_name, message, level in warnings:
        tell_once(logging.getLogger(logger_name), path, message, level)


# Warnings about lines that are skipped or may be misread. A reader goes on past them, but never in silence.


class LineWarnings:
    """Gives one warning for each kind when the block ends, with how many there were and where the first is."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, what: str, line: int, text: str = "") -> None:
        """`what` has `{}` where the count of lines goes."""
        self._counts[what] += 1
        if what not in self._firsts:
            shown = text.strip()[:_SHOWN_CHARACTERS]
            self._firsts[what] = f"line {line}: {shown!r}" if shown else f"line {line}"

    def __enter__(self) -> "LineWarnings":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A reader that has had enough closes the generator. After an error, that is the one thing to say.
        if kind is None or kind is GeneratorExit:
            for what, count in self._counts.items():
                first = self._firsts[what] if count == 1 else f"the first is {self._firsts[what]}"
                warn_about_file(logger, self._path, f"{what.format(counted(count, 'line'))} ({first}).")
