"""Seeing what another node has just written.

An NFS client remembers that a name was absent until its folder's cached attributes expire, which by default takes up
to a minute (`lookupcache` and `acdirmax` in nfs(5)). So a folder that all nodes share can look unshared for that long.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks

SECONDS_TO_SEE = 70.0
_SECONDS_BETWEEN_LOOKS = 0.5


def wait_until_all_see(ranks: Ranks, path: Path, is_right: Callable[[], bool] = lambda: True) -> list[int]:
    """Collective. Wait until every rank sees `path`, and `is_right`. Returns the ranks that never did.

    The ranks agree after each look, so the wait may be longer than the job's timeout.
    """
    deadline = time.monotonic() + SECONDS_TO_SEE

    def sees_it() -> bool:
        with suppress(OSError, ConfigurationError):
            return path.exists() and is_right()
        return False

    is_seen = sees_it()
    while True:
        reports = ranks.table([is_seen, time.monotonic() > deadline]).tolist()  # (ranks, 2)
        blind = [rank for rank, (seen, _) in enumerate(reports) if not seen]
        if not blind or any(is_late for _, is_late in reports):
            return blind
        if not is_seen:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            _look_again(path)
            is_seen = sees_it()


def _look_again(path: Path) -> None:
    """Opening a folder usually makes the client ask the server about it. Any folder on the way may be the stale one."""
    for parent in reversed(path.absolute().parents):
        with suppress(OSError), os.scandir(parent) as entries:
            next(entries, None)
