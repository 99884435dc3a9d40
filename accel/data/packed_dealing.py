"""Dealing rows that the model joins. Padding has no price, and each microbatch that has a prefix pays for it once.

No one way of starting suits all data, so there are three, each over the rows in the order of their stems:

- the cheapest runs, which are cut where neighbours have least in common;
- runs of equal cost, which repeat each prefix as seldom as an even deal can;
- whole branches of the tree, the dearest first, each onto the cheapest pile, which suits rows that share little.

Each is then evened out by moving and swapping rows (`piles`), and the quickest wins.
"""

import heapq
import itertools
import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass

from accel.common.arithmetic import ceil_div
from accel.costs.microbatches import PLAIN_OVERHEAD
from accel.costs.packing import Packing
from accel.data.collation import Batch
from accel.data.dealing import Deal
from accel.data.piles import Group, Pile, Room, cost_of, even_out
from accel.data.row_tree import RowTree, rows_of, texts_of

_MOST_ROWS_TO_TRY_ALL = 128
"""With more, only the best start is evened out."""
_HALVINGS = 12
_PILES_TRIED = 8


@dataclass(frozen=True)
class PackedDealer:
    ranks: int
    batch_size: int
    overhead: float = PLAIN_OVERHEAD
    """What one more microbatch costs, in tokens."""
    lockstep: bool = False
    """Whether the ranks wait for each other in every microbatch, and not just at the end of the step."""
    max_tokens: int | None = None
    least_microbatches: int = 1
    """For each rank, as far as the rows go. A pipeline needs several, and is quickest when they are equal."""

    def deal(self, tree: RowTree) -> Deal:
        return [[[tree.order[row] for row in pile.rows] for pile in hand if pile.rows] for hand in self._best(tree)]

    @property
    def _room(self) -> Room:
        return Room(self.batch_size, self.max_tokens or math.inf, self.overhead)

    @property
    def _goes_by_rounds(self) -> bool:
        """Whether each round of microbatches takes as long as its dearest."""
        return self.lockstep or self.least_microbatches > 1

    def _best(self, tree: RowTree) -> list[Group]:
        starts = self._starts(tree)
        if len(tree) > _MOST_ROWS_TO_TRY_ALL:
            starts = [min(starts, key=lambda piles: self._time(self._hands(piles)))]
        return min((self._evened_out(tree, piles) for piles in starts), key=self._time)

    def _starts(self, tree: RowTree) -> list[list[Pile]]:
        room = self._room
        runs = _Runs(tree, room)
        cheapest = [Pile(tree, room, run) for run in runs.cheapest()]
        if self.ranks == 1 and not self._goes_by_rounds:
            return [cheapest]

        # Runs leave gaps, so piles that are filled freely may do with fewer rounds.
        fewest = max(ceil_div(len(tree), room.rows), math.ceil(runs.tokens / room.tokens))
        enough = len(runs.within(math.inf))
        low, high = (max(ceil_div(count, self.ranks), self.least_microbatches) for count in (fewest, enough))
        starts = [
            self._whole_rounds(tree, [Pile(tree, room, run) for run in runs.equal(high * self.ranks)], high),
            *(self._by_branches(tree, runs, rounds) for rounds in sorted({min(low, high), high})),
        ]
        if len(cheapest) >= self.ranks * self.least_microbatches:
            starts.append(self._whole_rounds(tree, cheapest))
        return starts

    def _by_branches(self, tree: RowTree, runs: "_Runs", rounds: int) -> list[Pile]:
        room = self._room
        piles = [Pile(tree, room) for _ in range(rounds * self.ranks)]
        by_cost = [(0.0, index) for index in range(len(piles))]
        for branch in sorted(runs.branches(len(piles)), key=runs.cost, reverse=True):
            tried: list[int] = []
            is_placed = False
            while by_cost and not is_placed and len(tried) < _PILES_TRIED:
                tried.append(heapq.heappop(by_cost)[1])
                is_placed = _add_if_it_fits(piles[tried[-1]], branch)
            if not is_placed:
                tried.append(len(piles))
                piles.append(Pile(tree, room, branch))
            for index in tried:
                if len(piles[index].rows) < room.rows:
                    heapq.heappush(by_cost, (piles[index].cost, index))
        return self._whole_rounds(tree, piles)

    def _whole_rounds(self, tree: RowTree, piles: list[Pile], rounds: int = 1) -> list[Pile]:
        """With empty piles for the ranks that would be idle."""
        count = max(rounds, ceil_div(len(piles), self.ranks)) * self.ranks
        return piles + [Pile(tree, self._room) for _ in range(count - len(piles))]

    def _evened_out(self, tree: RowTree, piles: list[Pile]) -> list[Group]:
        if self._goes_by_rounds:
            even_out([[pile] for pile in piles], self._room, only_dearest=len(piles) == self.ranks)
            return self._hands(piles)
        # A rank may open one more microbatch, if that pays.
        hands = [[*hand, Pile(tree, self._room)] for hand in self._hands(piles)]
        even_out(hands, self._room, only_dearest=True)
        return hands

    def _hands(self, piles: list[Pile]) -> list[Group]:
        hands: list[Group] = [[] for _ in range(self.ranks)]
        dearest_first = sorted((pile for pile in piles if pile.rows), key=lambda pile: pile.cost, reverse=True)
        loads = [(0, 0.0, rank) for rank in range(self.ranks)]
        for pile in dearest_first:
            _, load, rank = heapq.heappop(loads)
            hands[rank].append(pile)
            next_round = len(hands[rank]) if self._goes_by_rounds else 0
            heapq.heappush(loads, (next_round, load + pile.cost, rank))
        return hands

    def _time(self, hands: list[Group]) -> float:
        if not self._goes_by_rounds:
            return max(map(cost_of, hands))
        costs = [[pile.cost for pile in hand] for hand in hands]
        rounds = list(map(max, itertools.zip_longest(*costs, fillvalue=0.0)))
        # While a pipeline fills and drains, its stages wait for about as many more, each as slow as the slowest.
        return sum(rounds) + (self.least_microbatches - 1) * max(rounds, default=0.0)


def split_batch(batch: Batch, parts: int, packing: Packing, head_share: float = 0.0) -> list[list[int]]:
    """The rows of a padded batch in that many microbatches of equal cost when packed, as far as the rows go."""
    rows = [texts_of(row) for row in rows_of(batch)]
    tree = RowTree.of_texts(rows, packing, head_share) if all(rows) else RowTree.of_lengths([1] * len(rows))
    (hand,) = PackedDealer(1, len(rows), least_microbatches=parts).deal(tree)
    return hand


def _add_if_it_fits(pile: Pile, rows: range) -> bool:
    for row in rows:
        pile.add(row)
    if pile.fits:
        return True
    for row in rows:
        pile.remove(row)
    return False


class _Runs:
    """Ways to cut the sorted rows into runs of neighbours. A run pays for the prefix of its first row in full."""

    def __init__(self, tree: RowTree, room: Room) -> None:
        self._links = tree.links
        self._overhead = room.overhead
        self._savings = [tree.saving(link) for link in tree.links]
        added_costs = (cost - saving for cost, saving in zip(tree.costs, self._savings, strict=True))
        added_tokens = (tokens - link for tokens, link in zip(tree.tokens, tree.links, strict=True))
        self._spent = [0.0, *itertools.accumulate(added_costs)]
        counted = [0, *itertools.accumulate(added_tokens)]
        self.tokens = counted[-1]
        """Of all rows in one pass."""
        self._reach = []
        """The farthest stop of a run that starts at each row."""
        for start, link in enumerate(tree.links):
            affordable = bisect_right(counted, counted[start] - link + room.tokens) - 1
            self._reach.append(max(start + 1, min(start + room.rows, affordable)))

    def cost(self, run: range) -> float:
        return self._spent[run.stop] - self._spent[run.start] + self._savings[run.start]

    def cheapest(self) -> list[range]:
        """Each cut costs the overhead, and the prefix that it parts."""
        count = len(self._links)
        remaining = [0.0] * (count + 1)
        best_stop = [count] * count
        stops = deque([count])  # those that may yet be best: the farthest, which is also the cheapest, comes first
        for start in reversed(range(count)):
            while stops[0] > self._reach[start]:
                stops.popleft()
            best_stop[start] = stops[0]
            remaining[start] = self._overhead + self._savings[start] + remaining[stops[0]]
            while stops and remaining[stops[-1]] > remaining[start]:
                stops.pop()
            stops.append(start)

        runs = []
        start = 0
        while start < count:
            runs.append(range(start, best_stop[start]))
            start = best_stop[start]
        return runs

    def within(self, bound: float) -> list[range]:
        """The fewest runs of which none costs more than `bound`, unless it is one row."""
        runs = []
        start = 0
        while start < len(self._links):
            affordable = bisect_right(self._spent, self._spent[start] - self._savings[start] + bound) - 1
            stop = max(start + 1, min(affordable, self._reach[start]))
            runs.append(range(start, stop))
            start = stop
        return runs

    def equal(self, most: int) -> list[range]:
        """At most that many, which must be enough, with the dearest as cheap as can be."""
        best = self.within(math.inf)
        low = self._spent[-1] / most
        high = max(map(self.cost, best))
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            runs = self.within(middle)
            if len(runs) <= most:
                best = runs
                high = middle
            else:
                low = middle
        return best

    def branches(self, piles: int) -> list[range]:
        """The largest branches of the tree that fit a microbatch, and a fair share of that many."""
        trunk = min(self._savings[1:], default=0.0)  # every pile pays for it
        fair_share = trunk + (self._spent[-1] - trunk) / piles
        found = []
        pending = [range(len(self._links))]
        while pending:
            run = pending.pop()
            if len(run) == 1 or (run.stop <= self._reach[run.start] and self.cost(run) <= fair_share):
                found.append(run)
                continue
            weakest = min(self._links[run.start + 1 : run.stop])
            cuts = [run.start, *(row for row in run[1:] if self._links[row] == weakest), run.stop]
            pending += itertools.starmap(range, itertools.pairwise(cuts))
        return found
