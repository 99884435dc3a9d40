"""Getting the rows of data files from the cache, and dividing the work on those that it lacks among the ranks.

Ranks that seem to share a cache form a team. Small files are dealt whole; a large one is read by several ranks, which
take its pieces in turn. No rank ever waits for a file: whoever misses something makes it, so a wrong guess about who
shares a cache costs only time.
"""

import logging
import math
import os
import socket
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from accel.common.cache import CacheError, cache_folder, cache_root, publish
from accel.common.files import staging_path
from accel.common.ranks import Ranks
from accel.common.remarks import repeat_remarks
from accel.data.cache.crew import Crew, Task
from accel.data.cache.entry import Entry, Outline
from accel.data.cache.recipe import Recipe
from accel.data.cache.rows import Rows

logger = logging.getLogger("accel.data.token_cache")


@dataclass(frozen=True)
class Lack:
    """What one rank's cache lacks."""

    team: str
    sizes: dict[str, int]
    """Of the data files, by the names of their entries."""


def cached_rows(
    recipe: Recipe, paths: Sequence[str], ranks: Ranks | None = None, most_uncached_bytes: float = math.inf
) -> list[Rows]:
    """The rows of each file. With `ranks` it is collective.

    If the cache can't be written, they are kept in memory, unless the files have more than `most_uncached_bytes`.
    """
    crew = Crew(ranks, f"{recipe.activity} {_describe([os.path.basename(path) for path in paths])}")
    entries = crew.run(lambda _: [Entry(recipe, path) for path in paths])
    if missing := [entry.source for entry in entries if not entry.exists()]:
        logger.info("%s %s into %s.", recipe.activity, _describe(missing), cache_root())
    if crew.size > 1:
        _fill_together(entries, _cache_identity(), crew)
        # Copies of one cache have one identity. What other nodes put into theirs is still lacking here.
        _fill_together(entries, f"{socket.gethostname()} {cache_root()}", crew)

    all_rows = crew.run(lambda task: _open_all(entries, task, most_uncached_bytes))
    for path, rows in zip(paths, all_rows, strict=True):
        repeat_remarks(path, rows.summary["remarks"])
    return all_rows


def divide(lacks: Sequence[Lack], team: str) -> dict[str, list[int]]:
    """The ranks that work on each entry that the team lacks. The first of them joins the pieces."""
    sizes: dict[str, int] = {}
    candidates: dict[str, list[int]] = {}
    for rank, lack in enumerate(lacks):
        if lack.team == team:
            sizes |= lack.sizes
            for name in lack.sizes:
                candidates.setdefault(name, []).append(rank)

    total = max(sum(sizes.values()), 1)
    loads: Counter[int] = Counter()
    workers = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        # Each worker parses the whole file, so it gets no more than bring their parts down to half a rank's share.
        count = max(math.ceil(2 * len(candidates[name]) * sizes[name] / total), 1)
        workers[name] = sorted(candidates[name], key=loads.__getitem__)[:count]
        for rank in workers[name]:
            loads[rank] += sizes[name] // len(workers[name]) + 1
    return workers


def _fill_together(entries: Sequence[Entry], team: str, crew: Crew) -> None:
    missing = {entry.name: entry for entry in entries if not entry.exists()}
    sizes = {name: entry.size for name, entry in missing.items()}
    lacks = [Lack(*report) for report in crew.gather([team, sizes])]
    if not any(lack.sizes for lack in lacks):
        return
    workers = divide(lacks, team)
    mine = [entry for name, entry in missing.items() if crew.rank in workers[name]]
    to_join: list[tuple[Entry, Outline]] = []

    def make_pieces(task: Task) -> None:
        task.expect(sum(entry.size for entry in mine))
        with suppress(CacheError):  # `_open_all` meets it again, and knows what to do
            for entry in mine:
                ranks = workers[entry.name]
                outline = entry.make_pieces(task, first=ranks.index(crew.rank), stride=len(ranks))
                if len(ranks) == 1:
                    entry.join(outline, task)
                elif ranks[0] == crew.rank:
                    to_join.append((entry, outline))

    def join(task: Task) -> None:
        with suppress(CacheError):
            for entry, outline in to_join:
                entry.join(outline, task)

    crew.run(make_pieces)
    crew.run(join)


def _open_all(entries: Sequence[Entry], task: Task, most_uncached_bytes: float) -> list[Rows]:
    found = {entry: rows for entry in entries if (rows := entry.open())}
    missing = [entry for entry in entries if entry not in found]
    task.expect(sum(entry.size for entry in missing))
    try:
        for entry in missing:
            found[entry] = entry.build(task)
    except CacheError as error:
        left = [entry for entry in missing if entry not in found]
        if sum(entry.size for entry in left) > most_uncached_bytes:
            raise
        logger.warning("%s This run keeps what it makes of %s in memory.", error, _describe([e.source for e in left]))
        found |= {entry: entry.build_in_memory(task) for entry in left}
    return [found[entry] for entry in entries]


def _cache_identity() -> str:
    """The same for ranks that share a cache, wherever each has mounted it."""
    identity = uuid.uuid4().hex
    with suppress(OSError, CacheError):
        path = cache_folder("tokens") / "identity"
        if not path.exists():
            staged = staging_path(path)
            staged.write_text(identity)
            publish(staged, path)
            staged.unlink(missing_ok=True)
        return path.read_bytes().hex()
    return identity


def _describe(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{len(paths):,} files"
