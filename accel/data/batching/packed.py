"""Load balancing for packed sequences: assigning a step's rows to ranks and microbatches.

Packed microbatches have no padding, so only real tokens count, and a microbatch computes a shared prefix once. No one
heuristic suits all data, so there are three initial solutions, each over the rows sorted by prefix:

- the cheapest runs of consecutive rows, which are cut where neighbours share the shortest prefix;
- runs of equal cost, which repeat each prefix as seldom as an even partition can;
- whole branches of the prefix tree, costliest first, each into the cheapest bin, which suits rows that share little.

Each is then improved by a local search that moves and swaps rows (`rebalance`), and the fastest wins.
"""

import heapq
import itertools
import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from accel.common.arithmetic import ceil_div
from accel.data.batching.costs import PLAIN_OVERHEAD, Packing
from accel.data.batching.padded import Partition, follow_stops
from accel.data.batching.prefix_tree import PrefixTree, rows_of, texts_of
from accel.data.collation import Batch

T = TypeVar("T")

_TOLERANCE = 0.002
"""Groups within this fraction of the costliest group count as balanced. The cost estimates are no more exact."""
_MOST_TRIES = 160
_PARTNERS_TRIED = 3
_ROWS_TRIED = 16
_EXCHANGES_CHECKED = 3

_MOST_ROWS_TO_TRY_ALL = 128
"""With more rows, only the best initial solution is rebalanced."""
_BISECTION_STEPS = 12
_BINS_TRIED = 8


# Bins, and the local search that balances them.
#
# The costliest group of bins moves a row to one of the cheapest groups, or swaps one with it, whichever minimises the
# larger of the two costs. A row's marginal cost in a bin depends only on its two neighbours there, so a try takes a few
# look-ups. The search is bounded by a count and never by the clock, because all ranks must reach the same result.


@dataclass(frozen=True)
class Capacity:
    """The limits of one microbatch, and its fixed overhead in tokens."""

    rows: int
    tokens: float
    overhead: float

    def holds(self, rows: int, tokens: int) -> bool:
        """Return whether that many rows and tokens fit. A single row always does, however long."""
        return rows <= 1 or (rows <= self.rows and tokens <= self.tokens)


class Bin:
    """A microbatch that is being filled. Its rows are indices into the prefix tree's sorted order."""

    def __init__(self, tree: PrefixTree, capacity: Capacity, rows: Iterable[int] = ()) -> None:
        self._tree = tree
        self._capacity = capacity
        self.rows: list[int] = []
        self.tokens = 0
        self.cost = 0.0
        """In tokens, including the overhead unless the bin is empty."""
        for row in rows:
            self.add(row)

    @property
    def fits(self) -> bool:
        return self._capacity.holds(len(self.rows), self.tokens)

    def marginal_cost(self, row: int) -> tuple[int, float]:
        """Return the tokens and the cost that `row` adds to the bin's other rows, without the overhead."""
        tree = self._tree
        rows = self.rows
        before = bisect_left(rows, row)
        after = before + 1 if before < len(rows) and rows[before] == row else before
        shared = tree.shared(rows[before - 1], row) if before else 0
        if after < len(rows):
            shared = max(shared, tree.shared(row, rows[after]))
        return tree.tokens[row] - shared, tree.costs[row] - tree.saving(shared)

    def add(self, row: int) -> None:
        tokens, cost = self.marginal_cost(row)
        self.tokens += tokens
        self.cost += cost if self.rows else cost + self._capacity.overhead
        insort(self.rows, row)

    def remove(self, row: int) -> None:
        tokens, cost = self.marginal_cost(row)
        self.rows.remove(row)
        self.tokens -= tokens
        self.cost = self.cost - cost if self.rows else 0.0


Group = list[Bin]
"""Bins whose costs add up: all of one rank's, or a single bin."""


def cost_of(group: Group) -> float:
    return sum(bin_.cost for bin_ in group)


def rebalance(groups: Sequence[Group], capacity: Capacity, only_costliest: bool) -> None:
    """Move and swap rows between the groups, in place, to lower the highest cost.

    When the costliest group can't be improved, stop if `only_costliest`, and otherwise go on with the next costliest.
    """
    loads = {index: cost_of(group) for index, group in enumerate(groups)}
    tries = 0
    while len(loads) > 1 and tries < _MOST_TRIES:
        *others, costliest = sorted(loads, key=loads.__getitem__)
        partners = [index for index in others[:_PARTNERS_TRIED] if loads[index] < loads[costliest] * (1 - _TOLERANCE)]
        if not partners:
            return
        for partner in partners:
            tries += 1
            if _exchange(groups[costliest], groups[partner], capacity):
                loads[costliest] = cost_of(groups[costliest])
                loads[partner] = cost_of(groups[partner])
                break
        else:
            if only_costliest:
                return
            del loads[costliest]


@dataclass(frozen=True)
class _Candidate:
    """A row that may leave its bin, with its marginal tokens and cost. If `row` is None, a free slot in the bin."""

    bin_: Bin
    row: int | None
    tokens: int = 0
    cost: float = 0.0


def _exchange(costly: Group, cheap: Group, capacity: Capacity) -> bool:
    """Make a move or a swap after which both groups cost less than `costly` did. Return whether one was found."""
    before = cost_of(costly)
    for given, taken in _best_exchanges(costly, cheap, capacity):
        _trade(given.bin_, given.row, taken.bin_, taken.row)
        # The estimate assumed that the other row stays in the bin, which matters if the two share a prefix.
        if given.bin_.fits and taken.bin_.fits and max(cost_of(costly), cost_of(cheap)) < before * (1 - 1e-9):
            return True
        _trade(given.bin_, taken.row, taken.bin_, given.row)
    return False


def _best_exchanges(costly: Group, cheap: Group, capacity: Capacity) -> list[tuple[_Candidate, _Candidate]]:
    costly_load = cost_of(costly)
    cheap_load = cost_of(cheap)
    not_full = sorted((bin_ for bin_ in cheap if len(bin_.rows) < capacity.rows), key=lambda bin_: bin_.tokens)
    givens = _candidates(costly)
    takens = [*_candidates(cheap), *(_Candidate(bin_, None) for bin_ in not_full[:_PARTNERS_TRIED])]
    in_costly = _marginal_costs(takens, givens)
    in_cheap = _marginal_costs(givens, takens)

    found = []
    for given in givens:
        for taken in takens:
            tokens_back, cost_back = in_costly[taken.row, given.bin_]
            tokens_over, cost_over = in_cheap[given.row, taken.bin_]
            costly_after = costly_load - given.cost + cost_back
            cheap_after = cheap_load - taken.cost + cost_over
            moved = taken.row is None
            if moved and len(given.bin_.rows) == 1:
                costly_after -= capacity.overhead
            if not taken.bin_.rows:
                cheap_after += capacity.overhead
            if (
                costly_after < costly_load
                and cheap_after < costly_load
                and capacity.holds(len(given.bin_.rows) - moved, given.bin_.tokens - given.tokens + tokens_back)
                and capacity.holds(len(taken.bin_.rows) + moved, taken.bin_.tokens - taken.tokens + tokens_over)
            ):
                found.append((max(costly_after, cheap_after), given, taken))
    found.sort(key=lambda entry: entry[0])
    return [(given, taken) for _, given, taken in found[:_EXCHANGES_CHECKED]]


def _candidates(group: Group) -> list[_Candidate]:
    """Return up to `_ROWS_TRIED` of the group's rows, spread evenly from the cheapest to the costliest."""
    places = _subsample([(bin_, row) for bin_ in group for row in bin_.rows], 4 * _ROWS_TRIED)
    candidates = [_Candidate(bin_, row, *bin_.marginal_cost(row)) for bin_, row in places]
    return _subsample(sorted(candidates, key=lambda candidate: candidate.cost), _ROWS_TRIED)


def _marginal_costs(
    coming: list[_Candidate], hosts: list[_Candidate]
) -> dict[tuple[int | None, Bin], tuple[int, float]]:
    """Return the tokens and the cost that each row of `coming` would add to each bin of `hosts`."""
    bins = dict.fromkeys(host.bin_ for host in hosts)
    rows = dict.fromkeys(candidate.row for candidate in coming)
    return {(row, bin_): (0, 0.0) if row is None else bin_.marginal_cost(row) for row in rows for bin_ in bins}


def _trade(first: Bin, first_row: int | None, second: Bin, second_row: int | None) -> None:
    for source, row, destination in (first, first_row, second), (second, second_row, first):
        if row is not None:
            source.remove(row)
            destination.add(row)


def _subsample(items: list[T], most: int) -> list[T]:
    return items[:: math.ceil(len(items) / most) or 1]


# The partitioner and its initial solutions.


@dataclass(frozen=True)
class PackedPartitioner:
    ranks: int
    batch_size: int
    overhead: float = PLAIN_OVERHEAD
    """What one more microbatch costs, in tokens."""
    lockstep: bool = False
    """Whether the ranks wait for each other in every microbatch, and not just at the end of the step."""
    max_tokens: int | None = None
    least_microbatches: int = 1
    """Per rank, if there are enough rows. A pipeline needs several, and is fastest when their costs are equal."""

    def partition(self, tree: PrefixTree) -> Partition:
        starts = self._initial_solutions(tree)
        if len(tree) > _MOST_ROWS_TO_TRY_ALL:
            starts = [min(starts, key=lambda bins: self._time(self._assign_to_ranks(bins)))]
        best = min((self._rebalanced(tree, bins) for bins in starts), key=self._time)
        return [[[tree.order[row] for row in bin_.rows] for bin_ in rank_batch if bin_.rows] for rank_batch in best]

    @property
    def _capacity(self) -> Capacity:
        return Capacity(self.batch_size, self.max_tokens or math.inf, self.overhead)

    @property
    def _goes_by_rounds(self) -> bool:
        """Whether time is counted in rounds of one microbatch per rank, each as slow as its costliest microbatch."""
        return self.lockstep or self.least_microbatches > 1

    def _initial_solutions(self, tree: PrefixTree) -> list[list[Bin]]:
        capacity = self._capacity
        runs = _Runs(tree, capacity)
        cheapest = [Bin(tree, capacity, run) for run in runs.cheapest()]
        if self.ranks == 1 and not self._goes_by_rounds:
            return [cheapest]

        # Runs of consecutive rows leave capacity unused, so bins that are filled freely may need fewer rounds.
        fewest = max(ceil_div(len(tree), capacity.rows), math.ceil(runs.tokens / capacity.tokens))
        enough = len(runs.within(math.inf))
        low, high = (max(ceil_div(count, self.ranks), self.least_microbatches) for count in (fewest, enough))
        starts = [
            self._whole_rounds(tree, [Bin(tree, capacity, run) for run in runs.equal(high * self.ranks)], high),
            *(self._by_branches(tree, runs, rounds) for rounds in sorted({min(low, high), high})),
        ]
        if len(cheapest) >= self.ranks * self.least_microbatches:
            starts.append(self._whole_rounds(tree, cheapest))
        return starts

    def _by_branches(self, tree: PrefixTree, runs: "_Runs", rounds: int) -> list[Bin]:
        capacity = self._capacity
        bins = [Bin(tree, capacity) for _ in range(rounds * self.ranks)]
        by_cost = [(0.0, index) for index in range(len(bins))]
        for branch in sorted(runs.branches(len(bins)), key=runs.cost, reverse=True):
            tried: list[int] = []
            is_placed = False
            while by_cost and not is_placed and len(tried) < _BINS_TRIED:
                tried.append(heapq.heappop(by_cost)[1])
                is_placed = _add_if_it_fits(bins[tried[-1]], branch)
            if not is_placed:
                tried.append(len(bins))
                bins.append(Bin(tree, capacity, branch))
            for index in tried:
                if len(bins[index].rows) < capacity.rows:
                    heapq.heappush(by_cost, (bins[index].cost, index))
        return self._whole_rounds(tree, bins)

    def _whole_rounds(self, tree: PrefixTree, bins: list[Bin], rounds: int = 1) -> list[Bin]:
        """Add empty bins until every rank has equally many, and at least `rounds`."""
        count = max(rounds, ceil_div(len(bins), self.ranks)) * self.ranks
        return bins + [Bin(tree, self._capacity) for _ in range(count - len(bins))]

    def _rebalanced(self, tree: PrefixTree, bins: list[Bin]) -> list[Group]:
        if self._goes_by_rounds:
            rebalance([[bin_] for bin_ in bins], self._capacity, only_costliest=len(bins) == self.ranks)
            return self._assign_to_ranks(bins)
        # A rank may open one more microbatch, if that pays.
        rank_batches = [[*rank_batch, Bin(tree, self._capacity)] for rank_batch in self._assign_to_ranks(bins)]
        rebalance(rank_batches, self._capacity, only_costliest=True)
        return rank_batches

    def _assign_to_ranks(self, bins: list[Bin]) -> list[Group]:
        rank_batches: list[Group] = [[] for _ in range(self.ranks)]
        costliest_first = sorted((bin_ for bin_ in bins if bin_.rows), key=lambda bin_: bin_.cost, reverse=True)
        loads = [(0, 0.0, rank) for rank in range(self.ranks)]
        for bin_ in costliest_first:
            _, load, rank = heapq.heappop(loads)
            rank_batches[rank].append(bin_)
            next_round = len(rank_batches[rank]) if self._goes_by_rounds else 0
            heapq.heappush(loads, (next_round, load + bin_.cost, rank))
        return rank_batches

    def _time(self, rank_batches: list[Group]) -> float:
        if not self._goes_by_rounds:
            return max(map(cost_of, rank_batches))
        costs = [[bin_.cost for bin_ in rank_batch] for rank_batch in rank_batches]
        rounds = list(map(max, itertools.zip_longest(*costs, fillvalue=0.0)))
        # The pipeline bubble adds about `least_microbatches - 1` rounds, each as slow as the slowest.
        return sum(rounds) + (self.least_microbatches - 1) * max(rounds, default=0.0)


def split_batch(batch: Batch, parts: int, packing: Packing, head_share: float = 0.0) -> list[list[int]]:
    """Split a padded batch into `parts` lists of row indices of equal packed cost, or fewer if rows are too few."""
    rows = [texts_of(row) for row in rows_of(batch)]
    tree = PrefixTree.of_texts(rows, packing, head_share) if all(rows) else PrefixTree.of_lengths([1] * len(rows))
    (rank_batch,) = PackedPartitioner(1, len(rows), least_microbatches=parts).partition(tree)
    return rank_batch


def _add_if_it_fits(bin_: Bin, rows: range) -> bool:
    for row in rows:
        bin_.add(row)
    if bin_.fits:
        return True
    for row in rows:
        bin_.remove(row)
    return False


class _Runs:
    """Ways to cut the sorted rows into runs of consecutive rows. A run computes its first row's prefix in full."""

    def __init__(self, tree: PrefixTree, capacity: Capacity) -> None:
        self._lcps = tree.lcps
        self._overhead = capacity.overhead
        self._savings = [tree.saving(lcp) for lcp in tree.lcps]
        added_costs = (cost - saving for cost, saving in zip(tree.costs, self._savings, strict=True))
        added_tokens = (tokens - lcp for tokens, lcp in zip(tree.tokens, tree.lcps, strict=True))
        self._spent = [0.0, *itertools.accumulate(added_costs)]
        counted = [0, *itertools.accumulate(added_tokens)]
        self.tokens = counted[-1]
        """The tokens computed if all rows were in one microbatch."""
        self._max_stops = []
        """For each row, the largest `stop` of a run that starts there and fits the capacity."""
        for start, lcp in enumerate(tree.lcps):
            affordable = bisect_right(counted, counted[start] - lcp + capacity.tokens) - 1
            self._max_stops.append(max(start + 1, min(start + capacity.rows, affordable)))

    def cost(self, run: range) -> float:
        return self._spent[run.stop] - self._spent[run.start] + self._savings[run.start]

    def cheapest(self) -> list[range]:
        """Return the runs of least total cost. Each cut costs the overhead, plus recomputing the prefix it splits."""
        count = len(self._lcps)
        remaining = [0.0] * (count + 1)
        best_stop = [count] * count
        stops = deque([count])  # those that may yet be best: the farthest, which is also the cheapest, comes first
        for start in reversed(range(count)):
            while stops[0] > self._max_stops[start]:
                stops.popleft()
            best_stop[start] = stops[0]
            remaining[start] = self._overhead + self._savings[start] + remaining[stops[0]]
            while stops and remaining[stops[-1]] > remaining[start]:
                stops.pop()
            stops.append(start)
        return follow_stops(best_stop)

    def within(self, bound: float) -> list[range]:
        """Return the fewest runs such that each costs at most `bound` or is a single row."""
        runs = []
        start = 0
        while start < len(self._lcps):
            affordable = bisect_right(self._spent, self._spent[start] - self._savings[start] + bound) - 1
            stop = max(start + 1, min(affordable, self._max_stops[start]))
            runs.append(range(start, stop))
            start = stop
        return runs

    def equal(self, most: int) -> list[range]:
        """Return at most `most` runs, minimising the highest cost by bisection. `most` runs must be able to fit."""
        best = self.within(math.inf)
        low = self._spent[-1] / most
        high = max(map(self.cost, best))
        for _ in range(_BISECTION_STEPS):
            middle = math.sqrt(low * high)
            runs = self.within(middle)
            if len(runs) <= most:
                best = runs
                high = middle
            else:
                low = middle
        return best

    def branches(self, bins: int) -> list[range]:
        """Return the largest subtrees that fit a microbatch and cost at most a fair share of `bins` microbatches."""
        trunk = min(self._savings[1:], default=0.0)  # the prefix of all rows, which every bin computes
        fair_share = trunk + (self._spent[-1] - trunk) / bins
        found = []
        pending = [range(len(self._lcps))]
        while pending:
            run = pending.pop()
            if len(run) == 1 or (run.stop <= self._max_stops[run.start] and self.cost(run) <= fair_share):
                found.append(run)
                continue
            shortest_lcp = min(self._lcps[run.start + 1 : run.stop])
            cuts = [run.start, *(row for row in run[1:] if self._lcps[row] == shortest_lcp), run.stop]
            pending += itertools.starmap(range, itertools.pairwise(cuts))
        return found
