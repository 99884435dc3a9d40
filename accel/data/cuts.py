"""The cheapest way to cut rows, sorted from the dearest down, into microbatches.

A run of rows costs a fixed overhead plus its size times the price of its first row, to which the others are padded. So
the least cost from row `start` on is the minimum, over each `stop` within reach, of

    overhead + (stop - start) * prices[start] + remaining[stop].

Going through the rows from the last to the first, prices only rise and the reach only moves up, so once a nearer stop
beats a farther one it does for good. The stops that can still win are kept in a queue, each with the row at which it
takes over from the one before. Every stop enters and leaves once, so the time is that of sorting the rows.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cuts:
    runs: list[range]
    remaining: list[float]
    """The least cost from each row on, with a last entry of 0."""


def cheapest_cuts(prices: Sequence[float], overhead: float, most_rows: int | Sequence[int]) -> Cuts:
    """`most_rows` may be given for each row that a run starts with, and must then not fall."""
    count = len(prices)
    sizes = [most_rows] * count if isinstance(most_rows, int) else most_rows
    reach = [start + size for start, size in enumerate(sizes)]
    negated = [-price for price in prices]  # bisect needs them rising
    remaining = [0.0] * (count + 1)
    best_stop = [count] * count
    # Each stop with the row from which on, going down, it is the best. The farthest stop is first.
    candidates = deque([(count, count)])
    for start in reversed(range(count)):
        while len(candidates) > 1 and candidates[1][1] >= start:
            candidates.popleft()
        stop = best_stop[start] = candidates[0][0]
        cost = remaining[start] = overhead + (stop - start) * prices[start] + remaining[stop]

        # This row is now a stop for those before it.
        takes_over = start - 1
        while candidates:
            rival, rival_takes_over = candidates[-1]
            break_even_price = (cost - remaining[rival]) / (rival - start)
            last_dearer_row = bisect_right(negated, -break_even_price, 0, start) - 1
            last_row_out_of_reach = bisect_left(reach, rival) - 1
            takes_over = last_dearer_row if last_dearer_row > last_row_out_of_reach else last_row_out_of_reach
            if takes_over < rival_takes_over:
                break
            candidates.pop()
        if takes_over >= 0:
            candidates.append((start, takes_over))
    return Cuts(_follow(best_stop), remaining)


def _follow(best_stop: list[int]) -> list[range]:
    runs = []
    start = 0
    while start < len(best_stop):
        runs.append(range(start, best_stop[start]))
        start = best_stop[start]
    return runs
