"""Dealing one step's rows into microbatches, so that padding is least and the ranks finish together.

A microbatch costs its padded tokens plus a fixed overhead. Every rank works out the same deal from the lengths alone.
"""

import heapq
import itertools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

Deal = list[list[list[int]]]
"""For each rank its microbatches, each a list of indices into the step's rows."""

_LENGTH_THAT_DOUBLES_COST = 4096  # attention makes a token of a long row dearer


@dataclass(frozen=True)
class Dealer:
    ranks: int
    batch_size: int
    overhead: float = 32
    """What one more microbatch costs, in tokens."""
    lockstep: bool = False
    """Whether the ranks wait for each other in every microbatch, and not just at the end of the step."""
    balance: bool = True

    def deal(self, lengths: Sequence[int]) -> Deal:
        if not self.balance or min(lengths) == max(lengths):
            shares = _even_runs(list(range(len(lengths))), self.ranks)
            return [_even_runs(share, -(-len(share) // self.batch_size)) for share in shares]
        order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        prices = [_price(lengths[row]) for row in order]
        candidates = [self._in_rounds(prices)] if self.lockstep else self._independent(prices)
        best = min(
            candidates, key=lambda runs: self._time([[self._cost(prices, run) for run in rank] for rank in runs])
        )
        return [[order[run.start : run.stop] for run in rank] for rank in best]

    def predicted_cost(self, deal: Deal, lengths: Sequence[int]) -> float:
        """The step's time, in tokens."""
        return self._time(
            [[self.overhead + len(rows) * _price(max(lengths[r] for r in rows)) for rows in rank] for rank in deal]
        )

    def _time(self, costs: list[list[float]]) -> float:
        if self.lockstep:
            return sum(map(max, itertools.zip_longest(*costs, fillvalue=0.0)))
        return max(map(sum, costs))

    def _cost(self, prices: list[float], run: range) -> float:
        return self.overhead + len(run) * prices[run.start]

    def _cheapest_cuts(self, prices: list[float], rows: range, width: int = 1) -> tuple[list[range], list[float]]:
        """The cheapest cuts of sorted rows into runs, each shared by `width` ranks; and the cost from each row on."""
        starts = range(rows.start, rows.stop, width)
        remaining, sizes = [0.0] * (len(starts) + 1), [0] * len(starts)
        for index in reversed(range(len(starts))):
            price, ahead = prices[starts[index]], remaining[index + 1 : index + 1 + self.batch_size]
            costs = [size * price + rest for size, rest in enumerate(ahead, 1)]
            least = min(costs)
            remaining[index], sizes[index] = self.overhead + least, costs.index(least) + 1
        runs, index = [], 0
        while index < len(starts):
            runs.append(range(starts[index], min(starts[index] + sizes[index] * width, rows.stop)))
            index += sizes[index]
        return runs, remaining

    def _independent(self, prices: list[float]) -> list[list[list[range]]]:
        """Two deals: handing out the cheapest runs suits a few long rows, and cutting by rank similar lengths."""
        runs, remaining = self._cheapest_cuts(prices, range(len(prices)))
        spent = [remaining[0] - rest for rest in remaining]
        cuts = [0]
        for rank in range(1, self.ranks):
            goal = spent[cuts[-1]] + (spent[-1] - spent[cuts[-1]]) / (self.ranks - rank + 1)
            above = bisect_left(spent, goal, min(cuts[-1] + 1, len(prices)), len(prices))
            cuts.append(above - (above - 1 > cuts[-1] and goal - spent[above - 1] < spent[above] - goal))
        by_rank = [self._cheapest_cuts(prices, range(*ends))[0] for ends in itertools.pairwise([*cuts, len(prices)])]
        return [self._hand_out(prices, runs), by_rank]

    def _hand_out(self, prices: list[float], runs: list[range]) -> list[list[range]]:
        """The dearest run first, each to the rank that has least; a run that would overfill it is split."""
        fair = sum(self._cost(prices, run) for run in runs) / self.ranks + self.overhead
        waiting = [(-self._cost(prices, run), run.start, run.stop) for run in runs]
        heapq.heapify(waiting)
        loads, hands = [(0.0, rank) for rank in range(self.ranks)], list[list[range]]([] for _ in range(self.ranks))
        while waiting:
            (load, rank), run = heapq.heappop(loads), range(*heapq.heappop(waiting)[1:])
            fits = max(1, round((fair - load - self.overhead) / prices[run.start]))
            if self.ranks > 1 and (len(run) - fits) * prices[run.start] > self.overhead:
                run, rest = run[:fits], run[fits:]
                heapq.heappush(waiting, (-self._cost(prices, rest), rest.start, rest.stop))
            hands[rank].append(run)
            heapq.heappush(loads, (load + self._cost(prices, run), rank))
        return hands

    def _in_rounds(self, prices: list[float]) -> list[list[range]]:
        """Rounds of one microbatch for each rank. In each, shorter rows fill up to the time that the longest take."""
        planned, _ = self._cheapest_cuts(prices, range(len(prices)), self.ranks)
        hands, start = list[list[range]]([] for _ in range(self.ranks)), 0
        for round_ in planned:
            if start < round_.stop:
                budget = -(-(round_.stop - start) // self.ranks) * prices[start]
                for hand in hands:
                    if start < len(prices):
                        size = min(self.batch_size, int(budget / prices[start] + 1e-9), len(prices) - start)
                        hand.append(range(start, start + size))
                        start += size
        return hands


def _price(length: int) -> float:
    return max(length, 1) * (1 + length / _LENGTH_THAT_DOUBLES_COST)


def _even_runs(rows: list[int], count: int) -> list[list[int]]:
    cuts = [-(-len(rows) * index // count) for index in range(count + 1)] if count else []
    return [rows[start:stop] for start, stop in itertools.pairwise(cuts)]
