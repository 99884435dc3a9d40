"""Load balancing for padded batches: assigning a step's rows so that padding is least and the ranks finish together.

A microbatch costs its padded tokens plus a fixed overhead. The rows are sorted longest first, so a microbatch is a run
of consecutive rows, all padded to its first. Every rank computes the same partition from the lengths.
"""

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from accel.common.arithmetic import ceil_div
from accel.data.batching.costs import PLAIN_OVERHEAD, rounded_length, row_cost

Partition = list[list[list[int]]]
"""For each rank its microbatches, each a list of indices into the step's rows."""

_RankRuns = list[list[range]]
"""For each rank its microbatches, each a run of the sorted rows."""

_BUCKETS_PER_RANK = 8


# Cutting rows, sorted costliest first, into microbatches of least total cost, by dynamic programming.
#
# A run of rows costs a fixed overhead plus its size times the cost of its first row, to which the others are padded. So
# the least cost from row `start` on is the minimum, over each `stop` that the size limit allows, of
#
#     overhead + (stop - start) * row_costs[start] + remaining[stop].
#
# From the last row to the first, costs only rise and the largest allowed stop only falls, so once a nearer stop beats a
# farther one it does for good. The stops that can still win are kept in a queue, each with the row at which it takes
# over from the one before. Every stop enters and leaves once, so the time is O(n log n).


@dataclass(frozen=True)
class CheapestCuts:
    runs: list[range]
    remaining: list[float]
    """The least cost from each row on, with a last entry of 0."""


def cheapest_cuts(row_costs: Sequence[float], overhead: float, most_rows: Sequence[int]) -> CheapestCuts:
    """Cut rows whose `row_costs` are in descending order into the runs of least total cost.

    `most_rows` is the limit on the size of a run that starts at each row. It must not decrease.
    """
    count = len(row_costs)
    max_stops = [start + size for start, size in enumerate(most_rows)]
    negated = [-each for each in row_costs]  # bisect needs them rising
    remaining = [0.0] * (count + 1)
    best_stop = [count] * count
    # Each stop with the row from which on, going down, it is the best. The farthest stop is first.
    candidates = deque([(count, count)])
    for start in reversed(range(count)):
        while len(candidates) > 1 and candidates[1][1] >= start:
            candidates.popleft()
        stop = best_stop[start] = candidates[0][0]
        cost = remaining[start] = overhead + (stop - start) * row_costs[start] + remaining[stop]

        # This row is now a stop for those before it.
        takes_over = start - 1
        while candidates:
            rival, rival_takes_over = candidates[-1]
            break_even_cost = (cost - remaining[rival]) / (rival - start)
            last_costlier_row = bisect_right(negated, -break_even_cost, 0, start) - 1
            last_row_too_far = bisect_left(max_stops, rival) - 1
            takes_over = last_costlier_row if last_costlier_row > last_row_too_far else last_row_too_far
            if takes_over < rival_takes_over:
                break
            candidates.pop()
        if takes_over >= 0:
            candidates.append((start, takes_over))
    return CheapestCuts(follow_stops(best_stop), remaining)


def follow_stops(best_stop: list[int]) -> list[range]:
    """Return the runs from row 0 on, given the stop of a run that starts at each row."""
    runs = []
    start = 0
    while start < len(best_stop):
        runs.append(range(start, best_stop[start]))
        start = best_stop[start]
    return runs


# Assigning microbatches to ranks.


@dataclass(frozen=True)
class BatchPartitioner:
    ranks: int
    batch_size: int
    overhead: float = PLAIN_OVERHEAD
    """What one more microbatch costs, in tokens."""
    lockstep: bool = False
    """Whether the ranks wait for each other in every microbatch, and not just at the end of the step."""
    balance: bool = True
    repeat_shapes: bool = False
    """Whether lengths are rounded up and rows assigned in buckets of one size, so that few tensor shapes occur."""
    max_tokens: int | None = None
    """The limit for a microbatch, padding included. A longer row gets a microbatch of its own."""

    def partition(self, lengths: Sequence[int]) -> Partition:
        is_uniform = min(lengths) == max(lengths)  # then nothing is rounded
        if not self.balance or is_uniform:
            most = self._most_rows(lengths[0]) if is_uniform else self.batch_size
            shares = _even_runs(list(range(len(lengths))), self.ranks)
            return [_even_runs(share, ceil_div(len(share), most)) for share in shares]
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        most_by_length = {length: self._most_rows(self._padded(length)) for length in set(lengths)}
        bucket = self._bucket_size(len(lengths), min(most_by_length.values()))
        cost_by_length = {length: bucket * row_cost(self._padded(length)) for length in set(lengths)}
        row_costs = [cost_by_length[lengths[row]] for row in order[::bucket]]
        rank_batches = self._best_partition(
            row_costs, [most_by_length[lengths[row]] // bucket for row in order[::bucket]]
        )
        return [[order[run.start * bucket : run.stop * bucket] for run in rank_batch] for rank_batch in rank_batches]

    def _padded(self, length: int) -> int:
        return rounded_length(length) if self.repeat_shapes else length

    def _most_rows(self, length: int) -> int:
        if self.max_tokens is None:
            return self.batch_size
        return min(self.batch_size, max(self.max_tokens // max(length, 1), 1))

    def _bucket_size(self, rows: int, most_of_longest: int) -> int:
        """Return how many rows are assigned as a unit.

        It is a power of two that leaves each rank enough buckets to balance with, and wastes none of `batch_size`.
        """
        size = 1
        while self.repeat_shapes and 2 * size * _BUCKETS_PER_RANK * self.ranks <= rows:
            if self.batch_size % (2 * size) and self.batch_size < rows:
                break
            if 2 * size > most_of_longest:
                break
            size *= 2
        return size

    def _best_partition(self, row_costs: list[float], most: list[int]) -> _RankRuns:
        """Return each rank's runs. `most` is the size of the largest microbatch that may start at each row."""
        if self.lockstep:
            return self._assign_in_rounds(row_costs, most)
        cuts = cheapest_cuts(row_costs, self.overhead, most)
        if self.ranks == 1:
            return [cuts.runs]

        def time(rank_batches: _RankRuns) -> float:
            return max(sum(self._cost(row_costs, run) for run in rank_batch) for rank_batch in rank_batches)

        # Greedy assignment suits a few long rows, and a contiguous range for each rank suits similar lengths.
        return min(
            self._assign_greedily(row_costs, cuts.runs),
            self._assign_contiguously(row_costs, most, cuts.remaining),
            key=time,
        )

    def _cost(self, row_costs: list[float], run: range) -> float:
        return self.overhead + len(run) * row_costs[run.start]

    def _assign_greedily(self, row_costs: list[float], runs: list[range]) -> _RankRuns:
        """Give each run, costliest first, to the least loaded rank. Split a run that would overload the rank."""
        fair_load = sum(self._cost(row_costs, run) for run in runs) / self.ranks + self.overhead
        waiting = [(-self._cost(row_costs, run), run.start, run.stop) for run in runs]
        heapq.heapify(waiting)
        loads = [(0.0, rank) for rank in range(self.ranks)]
        rank_batches: _RankRuns = [[] for _ in range(self.ranks)]
        while waiting:
            load, rank = heapq.heappop(loads)
            _, start, stop = heapq.heappop(waiting)
            run = range(start, stop)
            fitting = max(1, round((fair_load - load - self.overhead) / row_costs[start]))
            is_worth_splitting = (len(run) - fitting) * row_costs[start] > self.overhead
            if is_worth_splitting:
                rest = run[fitting:]
                heapq.heappush(waiting, (-self._cost(row_costs, rest), rest.start, rest.stop))
                run = run[:fitting]
            rank_batches[rank].append(run)
            heapq.heappush(loads, (load + self._cost(row_costs, run), rank))
        return rank_batches

    def _assign_contiguously(self, row_costs: list[float], most: list[int], remaining: list[float]) -> _RankRuns:
        """Give each rank a range of the sorted rows with an equal share of the remaining cost, and cut each range."""
        spent = [remaining[0] - rest for rest in remaining]
        rank_batches: _RankRuns = []
        start = 0
        for ranks_left in range(self.ranks, 0, -1):
            goal = spent[start] + (spent[-1] - spent[start]) / ranks_left
            stop = _nearest(spent, goal, after=start) if ranks_left > 1 else len(row_costs)
            runs = cheapest_cuts(row_costs[start:stop], self.overhead, most[start:stop]).runs
            rank_batches.append([range(start + run.start, start + run.stop) for run in runs])
            start = stop
        return rank_batches

    def _assign_in_rounds(self, row_costs: list[float], most: list[int]) -> _RankRuns:
        """Plan rounds of one microbatch per rank. In each, shorter rows fill up the time that the longest take."""
        # A round is planned as a run of layers, each of one row for every rank.
        rounds = cheapest_cuts(row_costs[:: self.ranks], self.overhead, most[:: self.ranks]).runs
        rank_batches: _RankRuns = [[] for _ in range(self.ranks)]
        start = 0
        for layers in rounds:
            planned_stop = min(layers.stop * self.ranks, len(row_costs))
            if start >= planned_stop:  # earlier rounds have taken its rows
                continue
            budget = ceil_div(planned_stop - start, self.ranks) * row_costs[start]
            for rank_batch in rank_batches:
                if start < len(row_costs):
                    affordable = int(budget / row_costs[start] + 1e-9)
                    size = min(most[start], affordable, len(row_costs) - start)
                    rank_batch.append(range(start, start + size))
                    start += size
        return rank_batches


def _nearest(rising: list[float], goal: float, after: int) -> int:
    """Return the index whose value is nearest to `goal`, among those past `after` if there are any."""
    last = len(rising) - 1
    above = bisect_left(rising, goal, min(after + 1, last), last)
    is_below_nearer = above - 1 > after and goal - rising[above - 1] < rising[above] - goal
    return above - 1 if is_below_nearer else above


def _even_runs(rows: list[int], count: int) -> list[list[int]]:
    cuts = [ceil_div(len(rows) * index, count) for index in range(count + 1)] if count else []
    return [rows[start:stop] for start, stop in itertools.pairwise(cuts)]
