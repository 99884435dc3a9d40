"""Dealing one step's rows into microbatches, so that padding is least and the ranks finish together.

A microbatch costs its padded tokens plus a fixed overhead. The rows are sorted from the longest down, so a microbatch
is a run of neighbours, and its first row sets the price of all. Every rank works out the same deal from the lengths.
"""

import heapq
import itertools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from accel.common.arithmetic import ceil_div
from accel.costs.microbatches import PLAIN_OVERHEAD, rounded_length, row_cost
from accel.data.cuts import cheapest_cuts

Deal = list[list[list[int]]]
"""For each rank its microbatches, each a list of indices into the step's rows."""

_Hands = list[list[range]]
"""For each rank its microbatches, each a run of the sorted rows."""

_BUNDLES_PER_RANK = 8


@dataclass(frozen=True)
class Dealer:
    ranks: int
    batch_size: int
    overhead: float = PLAIN_OVERHEAD
    """What one more microbatch costs, in tokens."""
    lockstep: bool = False
    """Whether the ranks wait for each other in every microbatch, and not just at the end of the step."""
    balance: bool = True
    repeat_shapes: bool = False
    """Whether lengths are rounded up, and rows dealt in bundles, so that a run sees few shapes."""
    max_tokens: int | None = None
    """In a microbatch, with its padding. A longer row goes alone."""

    def deal(self, lengths: Sequence[int]) -> Deal:
        is_uniform = min(lengths) == max(lengths)  # then nothing is rounded
        if not self.balance or is_uniform:
            most = self._most_rows(lengths[0]) if is_uniform else self.batch_size
            shares = _even_runs(list(range(len(lengths))), self.ranks)
            return [_even_runs(share, ceil_div(len(share), most)) for share in shares]
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        most_of = {length: self._most_rows(self._padded(length)) for length in set(lengths)}
        bundle = self._bundle_size(len(lengths), min(most_of.values()))
        price_of = {length: bundle * self._row_cost(length) for length in set(lengths)}
        prices = [price_of[lengths[row]] for row in order[::bundle]]
        hands = self._best_hands(prices, [most_of[lengths[row]] // bundle for row in order[::bundle]])
        return [[order[run.start * bundle : run.stop * bundle] for run in hand] for hand in hands]

    def predicted_cost(self, deal: Deal, lengths: Sequence[int]) -> float:
        """The step's time, in tokens."""

        def cost(rows: list[int]) -> float:
            return self.overhead + len(rows) * self._row_cost(max(lengths[row] for row in rows))

        return self._time([[cost(rows) for rows in hand] for hand in deal])

    def _padded(self, length: int) -> int:
        return rounded_length(length) if self.repeat_shapes else length

    def _row_cost(self, length: int) -> float:
        return row_cost(self._padded(length))

    def _most_rows(self, length: int) -> int:
        if self.max_tokens is None:
            return self.batch_size
        return min(self.batch_size, max(self.max_tokens // max(length, 1), 1))

    def _bundle_size(self, rows: int, most_of_longest: int) -> int:
        """A power of two that leaves each rank enough bundles to even out with, and wastes none of `batch_size`."""
        size = 1
        while self.repeat_shapes and 2 * size * _BUNDLES_PER_RANK * self.ranks <= rows:
            if self.batch_size % (2 * size) and self.batch_size < rows:
                break
            if 2 * size > most_of_longest:
                break
            size *= 2
        return size

    def _best_hands(self, prices: list[float], most: list[int]) -> _Hands:
        """`most` is the size of the largest microbatch that may start at each row."""
        if self.lockstep:
            return self._in_rounds(prices, most)
        cuts = cheapest_cuts(prices, self.overhead, most)
        if self.ranks == 1:
            return [cuts.runs]

        def time(hands: _Hands) -> float:
            return self._time([[self._cost(prices, run) for run in hand] for hand in hands])

        # Handing out the cheapest runs suits a few long rows, and a stretch for each rank suits similar lengths.
        return min(self._hand_out(prices, cuts.runs), self._in_stretches(prices, most, cuts.remaining), key=time)

    def _time(self, costs: list[list[float]]) -> float:
        if self.lockstep:
            return sum(map(max, itertools.zip_longest(*costs, fillvalue=0.0)))
        return max(map(sum, costs))

    def _cost(self, prices: list[float], run: range) -> float:
        return self.overhead + len(run) * prices[run.start]

    def _hand_out(self, prices: list[float], runs: list[range]) -> _Hands:
        """The dearest run first, each to the rank that has least; a run that would overfill it is split."""
        fair_load = sum(self._cost(prices, run) for run in runs) / self.ranks + self.overhead
        waiting = [(-self._cost(prices, run), run.start, run.stop) for run in runs]
        heapq.heapify(waiting)
        loads = [(0.0, rank) for rank in range(self.ranks)]
        hands: _Hands = [[] for _ in range(self.ranks)]
        while waiting:
            load, rank = heapq.heappop(loads)
            _, start, stop = heapq.heappop(waiting)
            run = range(start, stop)
            fitting = max(1, round((fair_load - load - self.overhead) / prices[start]))
            is_worth_splitting = (len(run) - fitting) * prices[start] > self.overhead
            if is_worth_splitting:
                rest = run[fitting:]
                heapq.heappush(waiting, (-self._cost(prices, rest), rest.start, rest.stop))
                run = run[:fitting]
            hands[rank].append(run)
            heapq.heappush(loads, (load + self._cost(prices, run), rank))
        return hands

    def _in_stretches(self, prices: list[float], most: list[int], remaining: list[float]) -> _Hands:
        """Each rank gets a stretch of the sorted rows that costs an equal part of what is left, and cuts it alone."""
        spent = [remaining[0] - rest for rest in remaining]
        hands: _Hands = []
        start = 0
        for ranks_left in range(self.ranks, 0, -1):
            goal = spent[start] + (spent[-1] - spent[start]) / ranks_left
            stop = _nearest(spent, goal, after=start) if ranks_left > 1 else len(prices)
            runs = cheapest_cuts(prices[start:stop], self.overhead, most[start:stop]).runs
            hands.append([range(start + run.start, start + run.stop) for run in runs])
            start = stop
        return hands

    def _in_rounds(self, prices: list[float], most: list[int]) -> _Hands:
        """Rounds of one microbatch for each rank. In each, shorter rows fill up to the time that the longest take."""
        # A round is planned as a run of layers, each of one row for every rank.
        rounds = cheapest_cuts(prices[:: self.ranks], self.overhead, most[:: self.ranks]).runs
        hands: _Hands = [[] for _ in range(self.ranks)]
        start = 0
        for layers in rounds:
            planned_stop = min(layers.stop * self.ranks, len(prices))
            if start >= planned_stop:  # earlier rounds have taken its rows
                continue
            budget = ceil_div(planned_stop - start, self.ranks) * prices[start]
            for hand in hands:
                if start < len(prices):
                    affordable = int(budget / prices[start] + 1e-9)
                    size = min(most[start], affordable, len(prices) - start)
                    hand.append(range(start, start + size))
                    start += size
        return hands


def _nearest(rising: list[float], goal: float, after: int) -> int:
    """The index whose value is nearest to `goal`, of those past `after` if there are any."""
    last = len(rising) - 1
    above = bisect_left(rising, goal, min(after + 1, last), last)
    is_below_nearer = above - 1 > after and goal - rising[above - 1] < rising[above] - goal
    return above - 1 if is_below_nearer else above


def _even_runs(rows: list[int], count: int) -> list[list[int]]:
    cuts = [ceil_div(len(rows) * index, count) for index in range(count + 1)] if count else []
    return [rows[start:stop] for start, stop in itertools.pairwise(cuts)]
