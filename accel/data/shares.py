"""Which source of a weighted mix each position of a run is taken from.

The run's examples are numbered straight through its epochs, and `Shares` assigns each position to a source. A source
cycles through its examples, reshuffled each time, independently of the epochs. So a large source with a small weight
is all seen in the end, and the proportions hold across the end of an epoch too.

Two sources are interleaved as in Bresenham's line algorithm: of the first n positions, one gets n times its share,
rounded. More sources are paired into a Huffman tree, the two lightest first, and each fork interleaves its two sides.
So any position can be computed without those before it. In any range of positions, a source's count is less than 1
away from its share if there are two sources, and less than 4 however many there are.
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
        """Return how many of the first `places` go to the left."""
        share = self.left_share
        return (2 * places * share.numerator + share.denominator) // (2 * share.denominator)


class Shares:
    """Assigns each position of a mix to a source, in proportion to the weights."""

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
        """Return how many examples each source has supplied before position `place`."""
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
