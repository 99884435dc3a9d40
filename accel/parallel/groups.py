"""Process groups within the job's."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from accel.cluster.job import current_job


def subgroup(members: Sequence[Sequence[int]], backend: str | None = None) -> dist.ProcessGroup | None:
    """Collective. Make a group of each list of ranks, with the job's timeout, and return this rank's."""
    job = current_job()
    mine = None
    for ranks in members:
        group = dist.new_group(list(ranks), timedelta(seconds=job.timeout) if job else None, backend)
        mine = group if dist.get_rank() in ranks else mine
    return mine


def grid_groups(grid: Sequence[Sequence[int]]) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """Collective. This rank's row and column of a grid of all ranks."""
    row = subgroup(grid)
    column = subgroup(list(zip(*grid, strict=True)))
    assert row is not None and column is not None
    return row, column
