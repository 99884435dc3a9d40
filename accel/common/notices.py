"""Messages about an input file, given once however often the file is read."""

import logging
import os
from contextlib import suppress

_given: set[tuple[str, int]] = set()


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
