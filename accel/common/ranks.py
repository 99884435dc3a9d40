"""Small collectives by which ranks agree. Values travel as numbers or JSON, never as pickles."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from accel.common import devices
from accel.common.errors import AccelError, ConfigurationError, error_for_status

T = TypeVar("T")

_host_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()
"""For a job whose default group sends only device tensors (NCCL), a Gloo group of the same ranks."""

SECONDS_TO_SEE = 70.0
_POLL_SECONDS = 0.5


def open_host_group(timeout: timedelta) -> None:
    """Create a CPU group for `Ranks`, so that its collectives don't wait for the devices' queues. Collective."""
    job_group = dist.group.WORLD
    assert job_group is not None
    if dist.get_world_size() > 1 and not devices.is_host(devices.collective_device()):
        _host_groups[job_group] = dist.new_group(backend=devices.HOST_BACKEND, timeout=timeout)


class Ranks:
    """A process group, or this process alone if there is none. Every method is collective."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        joined = dist.is_initialized()
        if group is None and dist.group.WORLD is not None:
            group = _host_groups.get(dist.group.WORLD)
        self.group = group
        self.rank = dist.get_rank(group) if joined else 0
        self.size = dist.get_world_size(group) if joined else 1
        self._device = devices.collective_device(group) if joined else devices.HOST

    def table(self, numbers: Sequence[float]) -> torch.Tensor:
        """All-gather every rank's numbers, as float64 of shape (ranks, len(numbers))."""
        mine = torch.tensor(numbers, dtype=torch.float64)
        return self._gather(mine)

    def sum(self, numbers: Sequence[float]) -> list[float]:
        return self.table(numbers).sum(0).tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def barrier(self) -> None:
        self.sum([0])

    def gather(self, value: Any) -> list[Any]:
        """All-gather every rank's JSON value."""
        data = json.dumps(value).encode()
        lengths = [int(length) for length in self.table([len(data)])[:, 0]]
        rows = self._gather(torch.frombuffer(bytearray(data.ljust(max(lengths))), dtype=torch.uint8))
        return [json.loads(row.numpy().tobytes()) for row in rows]

    def gather_flat(self, values: torch.Tensor) -> list[torch.Tensor]:
        """All-gather every rank's tensor of one dimension. They have one dtype, and any lengths."""
        lengths = [int(length) for length in self.table([len(values)])[:, 0]]
        rows = self._gather(torch.cat([values, values.new_zeros(max(1, *lengths) - len(values))]))
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def broadcast(self, value: Any) -> Any:
        """Return the first rank's JSON value on every rank."""
        data = json.dumps(value if self.rank == 0 else None).encode()
        if self.size == 1:
            return json.loads(data)
        length = int(self.table([len(data)])[0, 0])
        buffer = torch.frombuffer(bytearray(data.ljust(length)[:length]), dtype=torch.uint8).to(self._device)
        dist.broadcast(buffer, group=self.group, group_src=0)
        return json.loads(buffer.to(devices.HOST).numpy().tobytes())

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank. All get its JSON result, or raise its `AccelError`."""
        return self.broadcast(self.together(action if self.rank == 0 else lambda: None))

    def together(self, action: Callable[[], T]) -> T:
        """Run `action`, which must not communicate. If it raises an `AccelError` on any rank, it does on all."""
        try:
            result = action()
        except AccelError as error:
            self.gather([error.exit_status, str(error)])
            raise
        for fault in filter(None, self.gather(None)):
            raise error_for_status(*fault)
        return result

    def _gather(self, mine: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return mine[None]
        rows = torch.empty(self.size, len(mine), dtype=mine.dtype, device=self._device)
        dist.all_gather(list(rows), mine.to(self._device), group=self.group)
        return rows.to(devices.HOST)


# Seeing what another node has just written.
#
# An NFS client remembers that a name was absent until its folder's cached attributes expire, which by default takes up
# to a minute (`lookupcache` and `acdirmax` in nfs(5)). So a folder that all nodes share can look unshared for that
# long.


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
            time.sleep(_POLL_SECONDS)
            _look_again(path)
            is_seen = sees_it()


def _look_again(path: Path) -> None:
    """Opening a folder usually makes the client ask the server about it. Any folder on the way may be the stale one."""
    for parent in reversed(path.absolute().parents):
        with suppress(OSError), os.scandir(parent) as entries:
            next(entries, None)
