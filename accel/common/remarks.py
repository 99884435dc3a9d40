"""What is said about a data file while it is read, kept so that it can be said again when a cache stands in for it."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from accel.common.notices import tell_once


class Remark(NamedTuple):
    logger_name: str
    message: str
    level: int


_collections: dict[object, tuple[str, list[Remark]]] = {}


def remark(logger: logging.Logger, path: str | os.PathLike[str], message: str, level: int = logging.WARNING) -> None:
    said = Remark(logger.name, message, level)
    for watched, remarks in list(_collections.values()):
        if watched == os.fspath(path) and said not in remarks:
            remarks.append(said)
    tell_once(logger, path, message, level)


@contextmanager
def collecting_remarks(path: str) -> Iterator[list[Remark]]:
    key = object()
    _collections[key] = (path, [])
    try:
        yield _collections[key][1]
    finally:
        del _collections[key]


def repeat_remarks(path: str, remarks: Iterable[tuple[str, str, int]]) -> None:
    for logger_name, message, level in remarks:
        tell_once(logging.getLogger(logger_name), path, message, level)
