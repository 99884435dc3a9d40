"""Microbatches in the making, and evening them out.

Evening out is a local search. The dearest group of piles gives a row to one of the cheapest, or swaps one with it,
whichever leaves the dearer of the two cheapest. What a row adds to a pile depends only on its two neighbours there, so
a try takes a few look-ups. The search is bounded by a count and never by the clock: all ranks must end up alike.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from accel.data.row_tree import RowTree

T = TypeVar("T")

_CLOSE_ENOUGH = 0.002
"""Of the dearest group's cost. The prices are no more exact than that."""
_MOST_TRIES = 160
_PARTNERS_TRIED = 3
_ROWS_TRIED = 16
_EXCHANGES_CHECKED = 3


@dataclass(frozen=True)
class Room:
    """What a microbatch may hold, and what it costs to have one."""

    rows: int
    tokens: float
    overhead: float

    def holds(self, rows: int, tokens: int) -> bool:
        """A row that is too long goes alone."""
        return rows <= 1 or (rows <= self.rows and tokens <= self.tokens)


class Pile:
    """The rows of one microbatch, by their places in the tree."""

    def __init__(self, tree: RowTree, room: Room, rows: Iterable[int] = ()) -> None:
        self._tree = tree
        self._room = room
        self.rows: list[int] = []
        self.tokens = 0
        self.cost = 0.0
        """With the overhead, if it has a row."""
        for row in rows:
            self.add(row)

    @property
    def fits(self) -> bool:
        return self._room.holds(len(self.rows), self.tokens)

    def part_of(self, row: int) -> tuple[int, float]:
        """The tokens and the cost that a row adds to the others here, without the overhead."""
        tree = self._tree
        rows = self.rows
        before = bisect_left(rows, row)
        after = before + 1 if before < len(rows) and rows[before] == row else before
        shared = tree.shared(rows[before - 1], row) if before else 0
        if after < len(rows):
            shared = max(shared, tree.shared(row, rows[after]))
        return tree.tokens[row] - shared, tree.costs[row] - tree.saving(shared)

    def add(self, row: int) -> None:
        tokens, cost = self.part_of(row)
        self.tokens += tokens
        self.cost += cost if self.rows else cost + self._room.overhead
        insort(self.rows, row)

    def remove(self, row: int) -> None:
        tokens, cost = self.part_of(row)
        self.rows.remove(row)
        self.tokens -= tokens
        self.cost = self.cost - cost if self.rows else 0.0


Group = list[Pile]
"""Piles whose costs add up: a rank's, or a single one."""


def cost_of(group: Group) -> float:
    return sum(pile.cost for pile in group)


def even_out(groups: Sequence[Group], room: Room, only_dearest: bool) -> None:
    """Unless `only_dearest` matters, the search goes on with the next group when the dearest can't be helped."""
    loads = {index: cost_of(group) for index, group in enumerate(groups)}
    tries = 0
    while len(loads) > 1 and tries < _MOST_TRIES:
        *others, dearest = sorted(loads, key=loads.__getitem__)
        partners = [index for index in others[:_PARTNERS_TRIED] if loads[index] < loads[dearest] * (1 - _CLOSE_ENOUGH)]
        if not partners:
            return
        for partner in partners:
            tries += 1
            if _exchange(groups[dearest], groups[partner], room):
                loads[dearest] = cost_of(groups[dearest])
                loads[partner] = cost_of(groups[partner])
                break
        else:
            if only_dearest:
                return
            del loads[dearest]


@dataclass(frozen=True)
class _Offer:
    """A row that may leave its pile, with what it then takes away. Without a row, it offers only the room."""

    pile: Pile
    row: int | None
    tokens: int = 0
    cost: float = 0.0


def _exchange(dear: Group, cheap: Group, room: Room) -> bool:
    """Whether a move or a swap was found, and made, after which both cost less than the dear one did."""
    before = cost_of(dear)
    for given, taken in _best_exchanges(dear, cheap, room):
        _trade(given.pile, given.row, taken.pile, taken.row)
        # The estimate took each row to find the other still there, which matters if they share a prefix.
        if given.pile.fits and taken.pile.fits and max(cost_of(dear), cost_of(cheap)) < before * (1 - 1e-9):
            return True
        _trade(given.pile, taken.row, taken.pile, given.row)
    return False


def _best_exchanges(dear: Group, cheap: Group, room: Room) -> list[tuple[_Offer, _Offer]]:
    dear_load = cost_of(dear)
    cheap_load = cost_of(cheap)
    with_room = sorted((pile for pile in cheap if len(pile.rows) < room.rows), key=lambda pile: pile.tokens)
    givens = _offers(dear)
    takens = [*_offers(cheap), *(_Offer(pile, None) for pile in with_room[:_PARTNERS_TRIED])]
    in_dear = _parts(takens, givens)
    in_cheap = _parts(givens, takens)

    found = []
    for given in givens:
        for taken in takens:
            tokens_back, cost_back = in_dear[taken.row, given.pile]
            tokens_over, cost_over = in_cheap[given.row, taken.pile]
            dear_after = dear_load - given.cost + cost_back
            cheap_after = cheap_load - taken.cost + cost_over
            moved = taken.row is None
            if moved and len(given.pile.rows) == 1:
                dear_after -= room.overhead
            if not taken.pile.rows:
                cheap_after += room.overhead
            if (
                dear_after < dear_load
                and cheap_after < dear_load
                and room.holds(len(given.pile.rows) - moved, given.pile.tokens - given.tokens + tokens_back)
                and room.holds(len(taken.pile.rows) + moved, taken.pile.tokens - taken.tokens + tokens_over)
            ):
                found.append((max(dear_after, cheap_after), given, taken))
    found.sort(key=lambda entry: entry[0])
    return [(given, taken) for _, given, taken in found[:_EXCHANGES_CHECKED]]


def _offers(group: Group) -> list[_Offer]:
    """Of many rows, some of every size."""
    places = _spread([(pile, row) for pile in group for row in pile.rows], 4 * _ROWS_TRIED)
    offers = [_Offer(pile, row, *pile.part_of(row)) for pile, row in places]
    return _spread(sorted(offers, key=lambda offer: offer.cost), _ROWS_TRIED)


def _parts(coming: list[_Offer], hosts: list[_Offer]) -> dict[tuple[int | None, Pile], tuple[int, float]]:
    """What each row would add to each pile."""
    piles = dict.fromkeys(host.pile for host in hosts)
    rows = dict.fromkeys(offer.row for offer in coming)
    return {(row, pile): (0, 0.0) if row is None else pile.part_of(row) for row in rows for pile in piles}


def _trade(first: Pile, first_row: int | None, second: Pile, second_row: int | None) -> None:
    for source, row, destination in (first, first_row, second), (second, second_row, first):
        if row is not None:
            source.remove(row)
            destination.add(row)


def _spread(items: list[T], most: int) -> list[T]:
    return items[:: math.ceil(len(items) / most) or 1]
