"""Dividing a large step among pools of ranks, so that no rank has to read all of its rows.

To know what rows share and where their targets are, a rank must read them. Among a thousand rows there is enough to
deal well, so a larger step is first divided by its lengths alone. Each pool then deals its own part.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from accel.common.arithmetic import ceil_div

ROWS_IN_POOL = 1024
_BLOCKS_IN_POOL = 32


@dataclass(frozen=True)
class Pool:
    ranks: range
    rows: Sequence[int]


def pool_of(rank: int, ranks: int, lengths: Sequence[int]) -> Pool:
    """Pools get rows in proportion to their ranks, and about so tokens. Neighbours in the step mostly stay together."""
    count = min(ranks, ceil_div(len(lengths), ROWS_IN_POOL))
    if count == 1:
        return Pool(range(ranks), range(len(lengths)))
    members = [range(ranks * pool // count, ranks * (pool + 1) // count) for pool in range(count)]
    # Exactly so, or a step of `batch_size` rows for each rank would need one more microbatch in some pool.
    room = [len(lengths) * each.stop // ranks - len(lengths) * each.start // ranks for each in members]

    size = ceil_div(len(lengths), count * _BLOCKS_IN_POOL)
    blocks = [range(start, min(start + size, len(lengths))) for start in range(0, len(lengths), size)]
    blocks.sort(key=lambda block: sum(lengths[block.start : block.stop]), reverse=True)

    own = next(pool for pool, each in enumerate(members) if rank in each)
    rows: list[int] = []
    loads = [(0.0, pool) for pool in range(count)]
    for block in blocks:
        while block:
            load, pool = heapq.heappop(loads)
            taken = block[: room[pool]]
            block = block[len(taken) :]
            room[pool] -= len(taken)
            if pool == own:
                rows += taken
            if room[pool]:
                heapq.heappush(loads, (load + sum(lengths[taken.start : taken.stop]) / len(members[pool]), pool))
    return Pool(members[own], sorted(rows))
