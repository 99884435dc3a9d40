"""Cutting attention over a tree of spans into tiles: a run of queries against a run of keys.

A span's keys are seen by the span itself and by all that descends from it, and those tokens are one run. A causal mask
that starts at the top left corner lets every query past the span's end see all of it. So where nothing else limits the
reach, one tile for each span does, with no mask in memory and no key copied.

Otherwise queries go a block at a time, against the keys of each span on their path that the block can reach.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tree import NO_PARENT

_QUERIES_IN_A_BLOCK = 128


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: slice
    is_first: bool
    """Whether no earlier tile has any of these queries."""
    is_causal: bool = False
    """Whether the n-th query sees only the first n keys."""
    count: int = 1
    """The queries and the keys are those of this many equal spans, which don't see each other."""
    positions: tuple[range, range] | None = None
    """Of the queries and the keys, if the reach must mask some pairs."""


@dataclass(frozen=True)
class Plan:
    tiles: list[Tile]
    reach: Reach


@lru_cache(maxsize=16)  # every layer asks for the same, forward and backward
def plan(bounds: tuple[int, ...], parents: tuple[int, ...], reach: Reach, in_blocks: bool) -> Plan:
    """`in_blocks` keeps the tiles small, for attention that holds a tile's scores in memory."""
    rows: list[range] = []  # the positions of each span's tokens
    for span in range(len(bounds) - 1):
        start = 0 if parents[span] == NO_PARENT else rows[parents[span]].stop
        rows.append(range(start, start + bounds[span + 1] - bounds[span]))
    reach = reach.within(max(row.stop for row in rows))
    if in_blocks or reach.is_local:
        return Plan(_blocks(bounds, parents, rows, reach), reach)
    return Plan(_whole_spans(bounds, parents, reach.is_causal), reach)


def _whole_spans(bounds: tuple[int, ...], parents: tuple[int, ...], is_causal: bool) -> list[Tile]:
    ends = list(bounds[1:])  # of each span's descendants
    for span in reversed(range(len(ends))):
        if parents[span] != NO_PARENT:
            ends[parents[span]] = max(ends[parents[span]], ends[span])

    tiles: list[Tile] = []
    for span, end in enumerate(ends):
        start = bounds[span]
        tile = Tile(slice(start, end), slice(start, bounds[span + 1]), parents[span] == NO_PARENT, is_causal)
        if tiles and _are_alike(tiles[-1], tile):
            both = slice(tiles[-1].keys.start, end)
            tiles[-1] = replace(tile, queries=both, keys=both, count=tiles[-1].count + 1)
        else:
            tiles.append(tile)
    return tiles


def _are_alike(first: Tile, second: Tile) -> bool:
    are_leaves = first.queries == first.keys and second.queries == second.keys
    first_length = (first.keys.stop - first.keys.start) // first.count
    return are_leaves and first.is_first == second.is_first and first_length == second.keys.stop - second.keys.start


def _blocks(bounds: tuple[int, ...], parents: tuple[int, ...], rows: list[range], reach: Reach) -> list[Tile]:
    def tokens(span: int, positions: range) -> slice:
        start = bounds[span] + positions.start - rows[span].start
        return slice(start, start + len(positions))

    tiles: list[Tile] = []
    for span, row in enumerate(rows):
        for offset in range(0, len(row), _QUERIES_IN_A_BLOCK):
            block = row[offset : offset + _QUERIES_IN_A_BLOCK]
            of_first = reach.keys_of(block[0], row.stop)
            of_last = reach.keys_of(block[-1], row.stop)
            source = span
            while source != NO_PARENT and rows[source].stop > of_first.start:
                keys = range(max(rows[source].start, of_first.start), min(rows[source].stop, of_last.stop))
                all_see_all = of_last.start <= keys.start and keys.stop <= of_first.stop
                positions = None if all_see_all else (block, keys)
                tiles.append(Tile(tokens(span, block), tokens(source, keys), source == span, positions=positions))
                source = parents[source]
    return tiles
