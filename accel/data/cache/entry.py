"""One data file's cache entry: finding it, leasing it, and building it from separately tokenised pieces."""

import fcntl
import hashlib
import io
import json
import os
import socket
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
import safetensors.numpy

from accel.common.data_warnings import DataWarning, collecting_warnings
from accel.common.errors import DataError
from accel.common.storage.cache import CacheError, cache_root, publish, taking_turns, writing_cache
from accel.common.storage.files import is_staging_name, staging_path, sync
from accel.common.storage.text_files import bytes_read
from accel.data.cache.rows import MappedRows, Piece, Preprocessor, Rows, Start, write_rows
from accel.data.sources.records import Record

_SECONDS_TO_TRUST_WITHOUT_LOCKS = 30 * 24 * 3600

_own_leases: dict[tuple[Path, int], tuple[Path, TextIO]] = {}
"""This process's lease file, by lease folder and process id, since a forked child inherits this dict."""

# A small file must still have work for every rank, and a large one must not fill a disk with names.
_PIECE_BYTES_BY_FILE_BYTES = {1 << 18: 1 << 13, 1 << 24: 1 << 17, 1 << 30: 1 << 20}
_PIECE_BYTES_OF_LARGE_FILE = 1 << 21
_BYTES_FOR_BEING_A_RECORD = 64
_CHECKSUM_BYTES = 4

_LAYOUT_VERSION = 3
"""Raise it when an entry's layout changes, or the rules by which `accel.data.sources` makes records of a file."""
_MOST_DIGESTED_BYTES = 1 << 16
_SECONDS_TO_BE_ABANDONED = 3600


class Cancelled(Exception):
    pass


class Task:
    """The progress of one rank's work, in bytes."""

    def __init__(self) -> None:
        self.total = 0
        self.done = 0
        self.is_cancelled = False

    def expect(self, size: int) -> None:
        self.total += size

    def advance(self, size: int) -> None:
        """Record progress. This raises if the work was cancelled, so call it only where stopping loses nothing."""
        self.done += size
        if self.is_cancelled:
            raise Cancelled


@contextmanager
def publishing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file, which becomes the cache's `path` if the block succeeds. Raises `CacheError`."""
    staged = staging_path(path)
    try:
        with writing_cache(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            staged.touch(mode)
            yield staged
            publish(staged, path)
    finally:
        with suppress(OSError):
            staged.unlink()


# Leases, which keep other processes from deleting an entry that is in use.
#
# A process can't hold every entry of a large corpus open. It lists them in one file, on which it holds a lock for as
# long as it lives.


def lease(entry: str) -> None:
    """Keep the entry from being deleted by other processes while this one lives."""
    folder = cache_root() / "leases"
    with suppress(OSError):  # nobody deletes from a cache that can't be written
        if (folder, os.getpid()) not in _own_leases:
            folder.mkdir(parents=True, exist_ok=True)
            leased_by_others()  # which clears away the leases of those that have ended
            staged = folder / f".{uuid.uuid4().hex}"
            file = open(staged, "w", buffering=1)  # noqa: SIM115
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            _own_leases[folder, os.getpid()] = staged.rename(staged.with_name(staged.name[1:])), file
        _own_leases[folder, os.getpid()][1].write(f"{entry}\n")


def leased_by_others() -> set[str]:
    """Return the entries that other living processes have leased."""
    own = {path for path, _ in _own_leases.values()}
    entries: set[str] = set()
    for path in set((cache_root() / "leases").glob("[!.]*")) - own:
        with suppress(OSError), open(path) as file:
            if _has_ended(file):
                path.unlink()
            else:
                entries.update(file.read().split())
    return entries


def _has_ended(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return time.time() - os.fstat(file.fileno()).st_mtime > _SECONDS_TO_TRUST_WITHOUT_LOCKS
    return True


# Content-defined chunking, and the store of pieces (tokenised chunks), keyed by a digest of their records.
#
# Whether a chunk ends after a record depends on that record's own checksum. Boundaries at fixed counts would all move
# when a line is added or removed; these stay where they are, so the chunks around an edit keep their digests.


@dataclass(frozen=True)
class Chunk:
    """The consecutive records from which one piece is made."""

    digest: str
    records: list[Record]


def piece_bytes(file_bytes: int) -> int:
    fitting = (size for limit, size in _PIECE_BYTES_BY_FILE_BYTES.items() if file_bytes < limit)
    return next(fitting, _PIECE_BYTES_OF_LARGE_FILE)


def cut_into_chunks(records: Iterable[Record], usual_bytes: int, key: str) -> Iterator[Chunk]:
    """Yield chunks of about `usual_bytes`. Their digests also depend on `key`."""
    held: list[Record] = []
    digest = hashlib.sha256(key.encode())
    size = 0
    for record in records:
        held.append(record)
        content = repr(record.values).encode()
        digest.update(b"%d %d %b" % (record.line - held[0].line, len(content), content))
        weight = len(content) + _BYTES_FOR_BEING_A_RECORD
        size += weight

        is_boundary = zlib.crc32(content) * usual_bytes < weight << 32
        if (is_boundary and size >= usual_bytes // 4) or size >= 3 * usual_bytes:
            yield Chunk(digest.hexdigest()[:32], held)
            held = []
            digest = hashlib.sha256(key.encode())
            size = 0
    if held:
        yield Chunk(digest.hexdigest()[:32], held)


def read_piece(digest: str) -> Piece | None:
    """Return the stored piece, or None if it is missing or damaged."""
    try:
        content = _path(digest).read_bytes()
    except OSError:
        return None
    body = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(body):
        remove_piece(digest)
        return None
    arrays = safetensors.numpy.load(body)
    notes = json.loads(arrays.pop("notes").tobytes())
    return Piece(arrays, notes)


def write_piece(digest: str, piece: Piece, mode: int) -> None:
    """Store a piece, with a checksum in place of an fsync, which would cost more than making a small piece."""
    notes = np.frombuffer(json.dumps(piece.notes).encode(), dtype=np.uint8)
    body = safetensors.numpy.save(piece.arrays | {"notes": notes})
    with publishing(_path(digest), mode) as staged:
        staged.write_bytes(_checksum(body) + body)


def remove_piece(digest: str) -> None:
    with suppress(OSError):
        _path(digest).unlink()


def _path(digest: str) -> Path:
    return cache_root() / "pieces" / digest[:2] / digest


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)


# Cache entries.


@dataclass(frozen=True)
class FileScan:
    """The result of one pass through a file: its pieces, and the warnings about it."""

    pieces: list[tuple[str, Start]]
    """The digest of each piece, and where in the file it starts."""
    warnings: list[DataWarning]


class _PieceLost(Exception):
    """A piece is damaged, or the rank that should have made it turned out to write to another cache."""


class Entry:
    def __init__(self, preprocessor: Preprocessor, source: str) -> None:
        self.source = source
        self._preprocessor = preprocessor
        try:
            status = os.stat(source)
            # A small file can be written twice within one tick of the clock.
            is_small = status.st_size <= _MOST_DIGESTED_BYTES and os.path.isfile(source)
            content = Path(source).read_bytes() if is_small else b""
        except OSError as error:
            raise DataError(f"{source}: can't be read: {error.strerror}.") from None
        self.size = status.st_size
        family = _digest(_LAYOUT_VERSION, os.path.realpath(source), preprocessor.piece_key, preprocessor.entry_key)
        version = _digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns, content)
        self.name = f"{family}/{version}"
        self._path = cache_root() / "tokens" / f"{self.name}.rows"
        # Tokens can be turned back into text, so whoever may not read the file may not read them.
        self._mode = status.st_mode & 0o666 | 0o600
        lease(self.name)

    def exists(self) -> bool:
        with suppress(OSError):
            # Unlike asking for the name, listing its folder shows what another node has just written to NFS.
            return self._path.name in os.listdir(self._path.parent)
        return False

    def open(self) -> Rows | None:
        """Map the entry's rows, or return None if it is missing or incomplete. It takes no lock, so works read-only."""
        with suppress(OSError, ValueError):
            return MappedRows(self._path)
        return None

    def build(self, task: Task) -> Rows:
        """Make the missing pieces and join them. If another job is doing so, wait for it and use its result."""
        self._make_folder()
        with taking_turns(self._path.with_name("lock")):
            if rows := self.open():
                return rows
            self.join(self.make_pieces(task), task)
            with writing_cache(self._path):
                return MappedRows(self._path)

    def build_in_memory(self, task: Task) -> Rows:
        content = io.BytesIO()
        with collecting_warnings(self.source) as warnings:
            pieces = (
                (self._start(chunk), read_piece(chunk.digest) or self._preprocessor.make(chunk.records))
                for chunk in self._chunks(task)
            )
            self._write(content, pieces, FileScan([], warnings))
        return Rows(content.getvalue())

    def make_pieces(self, task: Task, first: int = 0, stride: int = 1) -> FileScan:
        """Scan the file and store every `stride`-th piece from `first` on, so that `stride` ranks share the work."""
        self._make_folder()  # which shows a read-only cache before any work is done for it
        pieces = []
        with collecting_warnings(self.source) as warnings:
            for number, chunk in enumerate(self._chunks(task)):
                pieces.append((chunk.digest, self._start(chunk)))
                if number % stride == first and read_piece(chunk.digest) is None:
                    write_piece(chunk.digest, self._preprocessor.make(chunk.records), self._mode)
        return FileScan(pieces, warnings)

    def join(self, scan: FileScan, task: Task) -> None:
        with suppress(_PieceLost):
            return self._join(scan, task)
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

    def _chunks(self, task: Task) -> Iterator[Chunk]:
        records = self._preprocessor.records(self.source)
        counted = 0
        for chunk in cut_into_chunks(records, piece_bytes(self.size), self._preprocessor.piece_key):
            yield chunk
            position = min(max(bytes_read(self.source), counted), self.size)
            task.advance(position - counted)
            counted = position
        task.advance(self.size - counted)

    def _start(self, chunk: Chunk) -> Start:
        first = chunk.records[0]
        return Start(first.place.removeprefix(f"{self.source}: "), first.line)

    def _join(self, scan: FileScan, task: Task) -> None:
        def stored_pieces() -> Iterator[tuple[Start, Piece]]:
            for digest, start in scan.pieces:
                task.advance(0)
                piece = read_piece(digest)
                if piece is None:
                    raise _PieceLost
                yield start, piece

        with publishing(self._path, self._mode) as staged:
            with open(staged, "wb") as file:
                self._write(file, stored_pieces(), scan)
            sync(staged)
            if self.exists() and self.open() is None:
                self._path.unlink(missing_ok=True)
        self._remove_stale(scan)

    def _write(self, file: BinaryIO, pieces: Iterator[tuple[Start, Piece]], scan: FileScan) -> None:
        findings: dict[str, Any] = {}
        summary = {
            "findings": findings,
            "remarks": scan.warnings,
            "pieces": [digest for digest, _ in scan.pieces],
            "host": socket.gethostname(),
            "source_bytes": self.size,
        }
        write_rows(file, self._preprocessor.join(self.source, pieces, findings), self._preprocessor.dtype, summary)

    def _remove_stale(self, scan: FileScan) -> None:
        """Delete earlier versions of the file that no run still reads, and what a killed run left half written."""
        leased = cache(leased_by_others)
        in_use = {digest for digest, _ in scan.pieces}
        for path in self._path.parent.iterdir():
            with suppress(OSError, ValueError):
                if is_staging_name(path.name) and time.time() - path.stat().st_mtime > _SECONDS_TO_BE_ABANDONED:
                    path.unlink()
                if path.suffix != ".rows" or path == self._path:
                    continue
                if f"{path.parent.name}/{path.stem}" in leased():
                    continue
                earlier = MappedRows(path).summary
                # Another node may have a copy of its own at the same path, and be using that one's rows.
                if earlier["host"] == socket.gethostname() or earlier["source_bytes"] != self.size:
                    path.unlink()
                    for digest in set(earlier["pieces"]) - in_use:
                        remove_piece(digest)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
