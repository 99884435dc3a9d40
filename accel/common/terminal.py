"""Progress bars."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, ProgressColumn, TimeRemainingColumn


def is_interactive() -> bool:
    """Whether a person is watching standard error. FILE_FRIENDLY_LOGGING, as in AllenNLP, says that none is."""
    wants_lines = os.environ.get("FILE_FRIENDLY_LOGGING", "").lower() in ("1", "true")
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return is_terminal and os.environ.get("TERM") != "dumb" and not wants_lines


def progress_bar(*columns: str | ProgressColumn) -> Progress:
    options = {"console": Console(stderr=True), "refresh_per_second": 4, "disable": not is_interactive()}
    return Progress("{task.description}", BarColumn(bar_width=24), *columns, **options)  # type: ignore[arg-type]


@contextmanager
def byte_progress(description: str) -> Iterator[Callable[[int], Callable[[int], None]]]:
    """Gives a function that takes the total, and returns one that advances the bar."""
    with progress_bar(DownloadColumn(), TimeRemainingColumn()) as bar:

        def start(total: int) -> Callable[[int], None]:
            task = bar.add_task(description, total=total)
            return lambda size: bar.advance(task, size)

        yield start
