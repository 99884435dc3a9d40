"""Which beginnings a set of texts has in common.

Sorted as in a dictionary, texts that begin alike are neighbours. The *link* of a text is how many tokens it shares with
the one before it, and what any two texts share is the least link between them. So the links describe the whole tree of
prefixes, and computing each prefix once saves exactly their sum.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from accel.costs.packing import SHORTEST_SHARED_PREFIX


def sorted_links(texts: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """The indices of the texts in sorted order, and the link of each in that order. The first's is 0."""
    keys = [text.astype(np.int32).tobytes() for text in texts]  # any order of the tokens will do
    order = sorted(range(len(texts)), key=keys.__getitem__)
    links = [common_length(texts[before], texts[index]) for before, index in itertools.pairwise(order)]
    return order, [0, *links][: len(texts)]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    if not length or first[0] != second[0]:
        return 0
    differs = first[:length] != second[:length]
    place = int(differs.argmax())
    return place if differs[place] else length


def worthwhile_links(links: Sequence[int], shortest: int = SHORTEST_SHARED_PREFIX) -> list[int]:
    """The links without the forks that lie less than `shortest` past the last fork that is kept, or past the start."""
    # A fork's parent is the deeper of the nearest shallower links on its two sides.
    on_left = _nearest_shallower(links, range(len(links)))
    on_right = _nearest_shallower(links, range(len(links) - 1, -1, -1))
    kept = [0] * len(links)
    for index in sorted(range(len(links)), key=links.__getitem__):
        parents = [kept[other] for other in (on_left[index], on_right[index]) if other is not None]
        above = max(parents, default=0)
        kept[index] = links[index] if links[index] - above >= shortest else above
    return kept


def _nearest_shallower(links: Sequence[int], direction: range) -> list[int | None]:
    nearest: list[int | None] = [None] * len(links)
    rising: list[int] = []
    for index in direction:
        while rising and links[rising[-1]] >= links[index]:
            rising.pop()
        nearest[index] = rising[-1] if rising else None
        rising.append(index)
    return nearest
