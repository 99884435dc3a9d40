"""Which source of a mix each place in a run takes its example from.

Two sources are interleaved as a straight line is drawn on a grid: of the first n places, one gets n times its share,
rounded. More sources are paired into a tree, always the two lightest first, and each fork interleaves its two sides.
So any place can be worked out without those before it. In any stretch, a source's count is less than 1 away from its
share of the stretch if there are two sources, and less than 4 however many there are.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class _Fork:
    left: "_Fork | int"
    right: "_Fork | int"
    left_share: Fraction

    def on_left(self, places: int) -> int:
        """How many of the first `places` go to the left."""
        share = self.left_share
        return (2 * places * share.numerator + share.denominator) // (2 * share.denominator)


class Shares:
    def __init__(self, weights: Sequence[float]) -> None:
        self._count = len(weights)
        # As written, so that 0.8 and 0.2 give the same order as 4 and 1. The middle number breaks ties.
        trees: list[tuple[Fraction, int, _Fork | int]] = [
            (Fraction(str(weight)), source, source) for source, weight in enumerate(weights)
        ]
        heapq.heapify(trees)
        while len(trees) > 1:
            light, number, right = heapq.heappop(trees)
            heavy, _, left = heapq.heappop(trees)
            heapq.heappush(trees, (light + heavy, number, _Fork(left, right, heavy / (light + heavy))))
        self._root = trees[0][2]

    def source_at(self, place: int) -> int:
        node = self._root
        while isinstance(node, _Fork):
            before = node.on_left(place)
            if node.on_left(place + 1) > before:
                node = node.left
                place = before
            else:
                node = node.right
                place -= before
        return node

    def taken_before(self, place: int) -> list[int]:
        """How many examples each source has given by then."""
        counts = [0] * self._count
        pending = [(self._root, place)]
        while pending:
            node, places = pending.pop()
            if isinstance(node, _Fork):
                on_left = node.on_left(places)
                pending += [(node.left, on_left), (node.right, places - on_left)]
            else:
                counts[node] = places
        return counts
