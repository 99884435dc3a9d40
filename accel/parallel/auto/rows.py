"""The lengths of a job's rows, and the microbatches that they make under any layout."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from accel.common.arithmetic import ceil_div
from accel.costs.microbatches import rounded_length
from accel.costs.packing import Packing, rounded_total
from accel.costs.workload import Load
from accel.data.dealing import Dealer
from accel.data.hands import Hands
from accel.data.loader import DataLoader
from accel.data.order import Position, Rows

_MOST_SAMPLED_STEPS = 8
_MOST_SAMPLED_ROWS = 2048
_ROWS_SEARCHED_FOR_PREFIXES = 32

_Microbatch = tuple[float, float]
"""Its tokens, and its pairs of a token and one that it may attend to."""


@dataclass(frozen=True)
class Sizing:
    """The loader's two limits on a microbatch."""

    batch_size: int | None = None
    max_tokens: int | None = None


@dataclass(frozen=True)
class Dealing:
    """What a layout changes about a deal."""

    ranks: int
    sizing: Sizing
    overhead: float
    lockstep: bool


@dataclass(frozen=True, eq=False)
class RowSample:
    steps: list[list[int]]
    """The lengths of the rows of the run's first steps."""
    step_rows: int
    longest: int
    """Of all the data, as far as that is known."""
    packing: Packing = field(default_factory=Packing)
    shared_prefix: float = 0.0
    """The tokens that a row, on average, need not compute when it joins others."""
    balance: bool = True
    rounds_lengths: bool = False

    @staticmethod
    def of(loader: DataLoader, packing: Packing, is_on_host: bool) -> "RowSample":
        step_rows = loader.settings.global_batch_size or 1
        count = max(min(_MOST_SAMPLED_STEPS, _MOST_SAMPLED_ROWS // step_rows), 1)
        steps = list(itertools.islice(loader.order.cycle(Position()), count))
        # An epoch's last step may be short.
        lengths = [list(step.lengths) for step in steps if len(step.lengths) == len(steps[0].lengths)]
        return RowSample(
            steps=lengths,
            step_rows=step_rows,
            longest=max(loader.longest_length(), *map(max, lengths)),
            packing=packing,
            shared_prefix=_shared_prefix(loader, steps[0], packing),
            balance=loader.settings.balance,
            rounds_lengths=not is_on_host and loader.settings.balance,
        )

    @property
    def is_uniform(self) -> bool:
        return all(min(step) == self.longest for step in self.steps)

    def share(self, ranks: int) -> int:
        """The rows of a step for each of that many ranks."""
        return ceil_div(min(self.step_rows, len(self.steps[0])), ranks)

    def sizings(self, ranks: int, by_rows: bool) -> Iterator[Sizing]:
        """From one row to a rank's whole share, each with about half as many microbatches as the one before."""
        share = self.share(ranks)
        counts = {*(2**power for power in range(share.bit_length())), 3, share}
        rows = sorted({ceil_div(share, count) for count in counts})
        if by_rows or self.is_uniform:
            return (Sizing(batch_size=size) for size in rows)
        return (Sizing(max_tokens=size * self._padded_longest) for size in rows)

    def load(self, dealing: Dealing) -> Load:
        deals = [self._deal(lengths, dealing) for lengths in self.steps]
        most = max(len(hand) for deal in deals for hand in deal)
        table = np.zeros((2, len(deals), dealing.ranks, most))
        for step, deal in enumerate(deals):
            for rank, hand in enumerate(deal):
                table[:, step, rank, : len(hand)] = np.array(hand).reshape(-1, 2).T

        # Memory is planned for the worst step that the data could make, and not for the worst that was sampled.
        sizing = dealing.sizing
        share = self.share(dealing.ranks)
        most_tokens = min(sizing.batch_size or share, share) * self._padded_longest
        if sizing.max_tokens:
            most_tokens = min(most_tokens, max(sizing.max_tokens, self._padded_longest))
        # Padded rows of unlike lengths are parted to save padding, and joined ones only to keep to a limit.
        takes_all = sizing.batch_size is None and most_tokens >= share * self.longest
        stays_whole = self.is_uniform or (self.packing.joins_rows and takes_all)
        return Load(table[0], table[1], most_tokens, can_accumulate=most > 1 or not stays_whole)

    @property
    def _padded_longest(self) -> int:
        return rounded_total(self.longest) if self.packing.joins_rows and self.rounds_lengths else self.longest

    def _deal(self, lengths: list[int], dealing: Dealing) -> list[list[_Microbatch]]:
        """For each rank, its microbatches."""
        if self.packing.joins_rows:
            return self._deal_joined(lengths, dealing)
        dealer = Dealer(
            dealing.ranks,
            dealing.sizing.batch_size or self.step_rows,
            overhead=dealing.overhead,
            lockstep=dealing.lockstep,
            balance=self.balance,
            repeat_shapes=self.rounds_lengths,
            max_tokens=dealing.sizing.max_tokens,
        )

        def padded(rows: list[int]) -> _Microbatch:
            length = max(lengths[row] for row in rows)
            if self.rounds_lengths:
                length = min(rounded_length(length), self.longest)
            return len(rows) * length, len(rows) * length**2

        return [list(map(padded, hand)) for hand in dealer.deal(lengths)]

    def _deal_joined(self, lengths: list[int], dealing: Dealing) -> list[list[_Microbatch]]:
        """Into the fewest even piles that keep to the limits. The loader's own search would take too long here."""
        sizing = dealing.sizing
        share = ceil_div(len(lengths), dealing.ranks)
        limit = max(sizing.max_tokens or sum(lengths), max(lengths))
        own_tokens = sum(lengths) - self.shared_prefix * len(lengths)
        rounds = max(ceil_div(share, sizing.batch_size or share), int(own_tokens / dealing.ranks / limit))
        while True:
            piles = list(map(self._joined, _even_piles(lengths, rounds * dealing.ranks)))
            if rounds >= share or max(tokens for tokens, _ in piles) <= limit:
                return [piles[rank :: dealing.ranks] for rank in range(dealing.ranks)]
            rounds = min(rounds + 1 + rounds // 8, share)

    def _joined(self, lengths: list[int]) -> _Microbatch:
        tokens = max(sum(lengths) - self.shared_prefix * (len(lengths) - 1), max(lengths))
        return tokens, sum(length**2 for length in lengths) * tokens / max(sum(lengths), 1)


def _even_piles(lengths: Sequence[int], count: int) -> list[list[int]]:
    """The longest row first, each onto the smallest pile."""
    piles: list[list[int]] = [[] for _ in range(min(count, len(lengths)))]
    sizes = [(0, index) for index in range(len(piles))]
    for length in sorted(lengths, reverse=True):
        size, index = heapq.heappop(sizes)
        piles[index].append(length)
        heapq.heappush(sizes, (size + max(length, 1), index))
    return piles


def _shared_prefix(loader: DataLoader, step: Rows, packing: Packing) -> float:
    count = min(len(step.lengths), _ROWS_SEARCHED_FOR_PREFIXES)
    if not packing.shares_prefixes or count < 2:
        return 0.0
    hands = Hands(Dealer(1, count), loader.reader, packing)
    joined = hands.tokens([step.instance(row) for row in range(count)])
    return max(sum(step.lengths[:count]) - joined, 0) / (count - 1)
