"""One data file in the cache: finding its rows, making its pieces, and joining them."""

import hashlib
import io
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from accel.common.cache import CacheError, cache_root, publish, taking_turns, writing_cache
from accel.common.errors import DataError
from accel.common.files import is_staging_name, staging_path, sync
from accel.common.remarks import Remark, collecting_remarks
from accel.common.text_files import bytes_read
from accel.data.cache.crew import Task
from accel.data.cache.pieces import Run, cut_into_runs, piece_bytes, read_piece, remove_piece, write_piece
from accel.data.cache.recipe import Piece, Recipe, Start
from accel.data.cache.rows import MappedRows, Rows, write_rows

_LAYOUT_VERSION = 2
_MOST_DIGESTED_BYTES = 1 << 16
_SECONDS_TO_BE_ABANDONED = 3600


@dataclass(frozen=True)
class Outline:
    """What a pass through a file has found."""

    pieces: list[tuple[str, Start]]
    """The digest of each, and its place."""
    remarks: list[Remark]


class _PieceLost(Exception):
    """Another rank should have made it, but has another cache after all; or it is damaged."""


class Entry:
    def __init__(self, recipe: Recipe, source: str) -> None:
        self.source = source
        self._recipe = recipe
        try:
            status = os.stat(source)
            # A small file can be written twice within one tick of the clock.
            is_small = status.st_size <= _MOST_DIGESTED_BYTES and os.path.isfile(source)
            content = Path(source).read_bytes() if is_small else b""
        except OSError as error:
            raise DataError(f"{source}: can't be read: {error.strerror}.") from None
        self.size = status.st_size
        family = _digest(_LAYOUT_VERSION, os.path.realpath(source), recipe.piece_key, recipe.entry_key)
        version = _digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns, content)
        self.name = f"{family}/{version}"
        self._path = cache_root() / "tokens" / f"{self.name}.rows"

    def exists(self) -> bool:
        with suppress(OSError):
            # Unlike asking for the name, listing its folder shows what another node has just written to NFS.
            return self._path.name in os.listdir(self._path.parent)
        return False

    def open(self) -> Rows | None:
        """None unless it is whole. This needs no lock, so a read-only cache serves."""
        with suppress(OSError, ValueError):
            return MappedRows(self._path)
        return None

    def build(self, task: Task) -> Rows:
        """Do all that is left to do, unless another job is doing it."""
        self._make_folder()
        with taking_turns(self._path.with_name("lock")):
            if rows := self.open():
                return rows
            self.join(self.make_pieces(task), task)
            with writing_cache(self._path):
                return MappedRows(self._path)

    def build_in_memory(self, task: Task) -> Rows:
        content = io.BytesIO()
        with collecting_remarks(self.source) as remarks:
            pieces = (
                (self._start(run), read_piece(run.digest) or self._recipe.make(run.records)) for run in self._runs(task)
            )
            self._write(content, pieces, Outline([], remarks))
        return Rows(content.getvalue())

    def make_pieces(self, task: Task, first: int = 0, stride: int = 1) -> Outline:
        """Of `stride` ranks that work on the file, each makes every `stride`-th piece."""
        self._make_folder()  # which shows a read-only cache before any work is done for it
        pieces = []
        with collecting_remarks(self.source) as remarks:
            for number, run in enumerate(self._runs(task)):
                pieces.append((run.digest, self._start(run)))
                if number % stride == first and read_piece(run.digest) is None:
                    write_piece(run.digest, self._recipe.make(run.records))
        return Outline(pieces, remarks)

    def join(self, outline: Outline, task: Task) -> None:
        with suppress(_PieceLost):
            return self._join(outline, task)
        task.expect(self.size)
        try:
            self._join(self.make_pieces(task), task)
        except _PieceLost:
            raise CacheError(
                f"{cache_root()}: the cache loses what is written to it. Set ACCEL_CACHE_DIR to another folder."
            ) from None

    def _make_folder(self) -> None:
        with writing_cache(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)

    def _runs(self, task: Task) -> Iterator[Run]:
        records = self._recipe.records(self.source)
        counted = 0
        for run in cut_into_runs(records, piece_bytes(self.size), self._recipe.piece_key):
            yield run
            position = min(max(bytes_read(self.source), counted), self.size)
            task.advance(position - counted)
            counted = position
        task.advance(self.size - counted)

    def _start(self, run: Run) -> Start:
        first = run.records[0]
        return Start(first.place.removeprefix(f"{self.source}: "), first.line)

    def _join(self, outline: Outline, task: Task) -> None:
        def stored_pieces() -> Iterator[tuple[Start, Piece]]:
            for digest, start in outline.pieces:
                task.advance(0)
                piece = read_piece(digest)
                if piece is None:
                    raise _PieceLost
                yield start, piece

        staged = staging_path(self._path)
        try:
            with writing_cache(self._path):
                with open(staged, "wb") as file:
                    self._write(file, stored_pieces(), outline)
                sync(staged)
                if self.exists() and self.open() is None:
                    self._path.unlink(missing_ok=True)
                publish(staged, self._path)
        finally:
            with suppress(OSError):
                staged.unlink()
        self._remove_stale(outline)

    def _write(self, file: BinaryIO, pieces: Iterator[tuple[Start, Piece]], outline: Outline) -> None:
        findings: dict[str, Any] = {}
        summary = {
            "findings": findings,
            "remarks": outline.remarks,
            "pieces": [digest for digest, _ in outline.pieces],
            "host": socket.gethostname(),
            "source_bytes": self.size,
        }
        write_rows(file, self._recipe.join(self.source, pieces, findings), self._recipe.dtype, summary)

    def _remove_stale(self, outline: Outline) -> None:
        """The rows and pieces of earlier versions of the file, and what a killed run left half written."""
        in_use = {digest for digest, _ in outline.pieces}
        for path in self._path.parent.iterdir():
            with suppress(OSError, ValueError):
                if is_staging_name(path.name) and time.time() - path.stat().st_mtime > _SECONDS_TO_BE_ABANDONED:
                    path.unlink()
                if path.suffix != ".rows" or path == self._path:
                    continue
                earlier = MappedRows(path).summary
                # Another node may have a copy of its own at the same path, and be using that one's rows.
                if earlier["host"] == socket.gethostname() or earlier["source_bytes"] != self.size:
                    path.unlink()
                    for digest in set(earlier["pieces"]) - in_use:
                        remove_piece(digest)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
