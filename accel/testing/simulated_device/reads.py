"""Counting the times that the host reads the device, at each of which a real one would have to empty its queue."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))

_open_logs: dict[int, list[str]] = {}


@contextmanager
def counting_reads() -> Iterator[list[str]]:
    """Gives a list that gets the `file:line` of each read during the block, on any thread."""
    places: list[str] = []
    _open_logs[id(places)] = places
    try:
        yield places
    finally:
        del _open_logs[id(places)]


def note_read() -> None:
    if not _open_logs:
        return
    callers = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_NOT_CALLERS)]
    place = f"{callers[-1].filename}:{callers[-1].lineno}" if callers else "torch's own thread"
    for places in _open_logs.values():
        places.append(place)
