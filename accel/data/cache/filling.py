"""Getting data files' rows from the cache, and dividing the tokenising of the missing files among the ranks.

Ranks that seem to share a cache work together. A small file goes to one rank; a large one is read by several, which
take its pieces in turn. No rank ever waits for a file to appear: it makes whatever it misses, so a wrong guess about
who shares a cache costs only time.
"""

import itertools
import logging
import math
import os
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from rich.markup import escape
from rich.progress import Progress, TaskProgressColumn, TimeRemainingColumn

from accel.common.data_warnings import repeat_warnings
from accel.common.errors import EXIT_FAILURE, AccelError, Preempted, error_for_status
from accel.common.logs import is_interactive, progress_bar
from accel.common.processes import is_asked_to_stop
from accel.common.ranks import Ranks
from accel.common.storage.cache import CacheError, cache_root
from accel.data.cache.entry import Cancelled, Entry, FileScan, Task, publishing
from accel.data.cache.rows import Preprocessor, Rows

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_STOP = 5
_REPORTS_OF_GRACE = 4  # short work is done by then, and its run stops in the ordinary way, with a checkpoint


# Long work that the ranks do in parallel, with one progress bar. If it fails on one rank, it ends on all.
#
# The work runs in a thread, while the ranks exchange their progress a few times a second. So none of them waits in a
# collective for longer than that, and the work may take longer than the job's timeout.


class DistributedMap:
    """Runs a function on each of `ranks`, or in this process alone if there are none. Every method is collective."""

    def __init__(self, ranks: Ranks | None, description: str) -> None:
        self._ranks = ranks if ranks and ranks.size > 1 else None
        self._description = description
        self.rank = self._ranks.rank if self._ranks else 0
        self.size = self._ranks.size if self._ranks else 1

    def gather(self, value: Any) -> list[Any]:
        return self._ranks.gather(value) if self._ranks else [value]

    def run(self, work: Callable[[Task], T]) -> T:
        """Run `work` in a thread, and return its result once all ranks are done. `work` must not communicate."""
        task = Task()
        results: list[T] = []
        errors: list[BaseException] = []

        def attempt() -> None:
            try:
                with suppress(Cancelled):
                    results.append(work(task))
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=attempt, name="accel-cache", daemon=True)
        thread.start()
        try:
            has_failed = self._watch(thread, task, errors)
        finally:
            task.is_cancelled = True
            thread.join(_SECONDS_TO_STOP)
        if has_failed:
            raise self._common_error(errors[0] if errors else None)
        return results[0]

    def _watch(self, thread: threading.Thread, task: Task, errors: list[BaseException]) -> bool:
        """Show progress until the work has ended on every rank. Return whether it failed on any."""
        with _Display(self._description) as display:
            for reports in itertools.count(1):
                thread.join(_SECONDS_BETWEEN_REPORTS)
                report = [thread.is_alive(), len(errors), task.done, task.total, is_asked_to_stop()]
                working, failed, done, total, signalled = self._ranks.sum(report) if self._ranks else report
                task.is_cancelled = failed > 0
                if total and self.rank == 0:
                    display.show(done / total)
                if not working:
                    break
                if signalled and reports > _REPORTS_OF_GRACE:
                    raise Preempted(f"{self._description}: stopped by a signal. What is done stays in the cache.")
        return bool(failed)

    def _common_error(self, error: BaseException | None) -> BaseException:
        report: list[Any] | None = None
        if isinstance(error, AccelError):
            report = [isinstance(error, CacheError), error.exit_status, str(error)]
        elif error:
            report = [False, EXIT_FAILURE, f"{self._description} failed on rank {self.rank}: {error!r}"]
        faults = {rank: fault for rank, fault in enumerate(self.gather(report)) if fault}
        rank = min(faults)
        is_of_cache, status, message = faults[rank]
        # A fault in the code keeps its traceback, whichever rank it is on.
        if error and (rank == self.rank or not isinstance(error, AccelError)):
            return error
        return CacheError(message) if is_of_cache else error_for_status(status, message)


class _Display(ExitStack):
    """A progress bar in a terminal, and elsewhere an occasional log line."""

    def __init__(self, description: str) -> None:
        super().__init__()
        self._description = description
        self._bar: Progress | None = None
        self._last_line = time.monotonic()

    def show(self, share: float) -> None:
        if not is_interactive():
            if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                logger.info("%s: %.0f%%", self._description, 100 * share)
            return
        if self._bar is None:
            self._bar = self.enter_context(progress_bar(TaskProgressColumn(), TimeRemainingColumn()))
            self._bar.add_task(escape(self._description), total=1)
        self._bar.update(self._bar.task_ids[0], completed=share)


# Filling the cache.


def cached_rows(
    preprocessor: Preprocessor, paths: Sequence[str], ranks: Ranks | None = None, most_uncached_bytes: float = math.inf
) -> list[Rows]:
    """Return the rows of each file, tokenising those that are not cached. With `ranks` it is collective.

    If the cache can't be written, the rows are kept in memory, unless the files have more than `most_uncached_bytes`.
    """
    mapper = DistributedMap(ranks, f"{preprocessor.activity} {_describe([os.path.basename(path) for path in paths])}")
    entries = mapper.run(lambda _: [Entry(preprocessor, path) for path in paths])
    if missing := [entry.source for entry in entries if not entry.exists()]:
        logger.info("%s %s into %s.", preprocessor.activity, _describe(missing), cache_root())
    if mapper.size > 1:
        _fill_together(entries, _cache_identity(), mapper)
        # Copies of one cache have one identity. What other nodes put into theirs is still lacking here.
        _fill_together(entries, f"{socket.gethostname()} {cache_root()}", mapper)

    all_rows = mapper.run(lambda task: _open_all(entries, task, most_uncached_bytes))
    for path, rows in zip(paths, all_rows, strict=True):
        repeat_warnings(path, rows.summary["remarks"])
    return all_rows


def divide(missing: Sequence[dict[str, int]]) -> dict[str, list[int]]:
    """Assign ranks to each missing entry. The first rank of each joins its pieces.

    `missing` has, for each rank, the names of the entries that it lacks, with the bytes of their data files.
    """
    sizes = {name: size for of_rank in missing for name, size in of_rank.items()}
    candidates = {name: [rank for rank, of_rank in enumerate(missing) if name in of_rank] for name in sizes}
    total = max(sum(sizes.values()), 1)
    loads: Counter[int] = Counter()
    workers = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        # Each worker parses the whole file, so use only enough to bring each one's part down to half a rank's share.
        count = max(math.ceil(2 * len(candidates[name]) * sizes[name] / total), 1)
        workers[name] = sorted(candidates[name], key=loads.__getitem__)[:count]
        for rank in workers[name]:
            loads[rank] += sizes[name] // len(workers[name]) + 1
    return workers


def _fill_together(entries: Sequence[Entry], cache_id: str, mapper: DistributedMap) -> None:
    missing = {entry.name: entry for entry in entries if not entry.exists()}
    sizes = {name: entry.size for name, entry in missing.items()}
    reports = mapper.gather([cache_id, sizes])
    if not any(their_sizes for _, their_sizes in reports):
        return
    workers = divide([their_sizes if their_cache == cache_id else {} for their_cache, their_sizes in reports])
    mine = [entry for name, entry in missing.items() if mapper.rank in workers[name]]
    to_join: list[tuple[Entry, FileScan]] = []

    def make_pieces(task: Task) -> None:
        task.expect(sum(entry.size for entry in mine))
        with suppress(CacheError):  # `_open_all` meets it again, and knows what to do
            for entry in mine:
                ranks = workers[entry.name]
                scan = entry.make_pieces(task, first=ranks.index(mapper.rank), stride=len(ranks))
                if len(ranks) == 1:
                    entry.join(scan, task)
                elif ranks[0] == mapper.rank:
                    to_join.append((entry, scan))

    def join(task: Task) -> None:
        with suppress(CacheError):
            for entry, scan in to_join:
                entry.join(scan, task)

    mapper.run(make_pieces)
    mapper.run(join)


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
    """Return an id that is the same for ranks that share a cache, wherever each has mounted it."""
    identity = uuid.uuid4().hex
    with suppress(OSError, CacheError):
        path = cache_root() / "tokens" / "identity"
        if not path.exists():
            with publishing(path) as staged:
                staged.write_text(identity)
        return path.read_bytes().hex()
    return identity


def _describe(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{len(paths):,} files"
