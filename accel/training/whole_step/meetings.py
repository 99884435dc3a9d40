"""How ranks make sure that all have come to the same place before they exchange anything there.

A model may skip a layer for some batches, or call it once for each token. A rank that entered that layer's collective
alone would wait for ever. So the ranks first name their places, on the host and in a group of their own. If the names
differ, all of them see it, and none meets again.

A rank that has gone another way may be waiting in one of the backend's collectives, and so name nothing. The others
then lose patience and go on, which frees it. Since a rank that was merely slow may arrive just after that, a second
round says whether everyone has stayed.
"""

import zlib
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from accel.cluster.job import current_job
from accel.parallel.groups import Group

_MOST_PATIENCE_SECONDS = 120


class Meetings:
    def __init__(self, peers: Group, numbers: int) -> None:
        """Each rank brings this many numbers to every meeting."""
        job = current_job()
        self.patience = min(job.timeout / 2, _MOST_PATIENCE_SECONDS) if job else _MOST_PATIENCE_SECONDS
        """In seconds. It ends before the collective in which another rank may be waiting times out."""
        self.have_parted = False
        self._group = peers.host
        self._numbers = numbers

    def meet(self, place: str, numbers: Sequence[int] = ()) -> torch.Tensor | None:
        """Every rank's numbers, as (ranks, numbers); or `None` if the ranks have parted, now or earlier."""
        if self.have_parted:
            return None
        own = torch.tensor([zlib.crc32(place.encode()), *(numbers or [0] * self._numbers)])
        table = own.new_empty(self._group.size(), len(own))
        has_stayed = self._finishes_in_time(dist.all_gather(list(table), own, self._group, async_op=True))

        all_have_stayed = torch.tensor([int(has_stayed)])
        second_round = dist.all_reduce(all_have_stayed, dist.ReduceOp.MIN, self._group, async_op=True)
        if has_stayed:
            second_round.wait()
        self.have_parted = not (has_stayed and all_have_stayed.item() and (table[:, 0] == own[0]).all())
        return None if self.have_parted else table[:, 1:]

    def _finishes_in_time(self, work: dist.Work) -> bool:
        try:
            work.wait(timedelta(seconds=self.patience))
        except RuntimeError:
            if not work.is_completed():
                return False
            work.wait()  # it has failed, which this raises; or it has finished just now
        return True
