"""Cutting a file's records into pieces, and keeping what was made of each under a digest of its content.

Whether a piece ends after a record is drawn from that record's own checksum. Cuts at fixed counts would all move when
a line is added or removed; these stay where they are, so the pieces around a correction keep their digests.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from accel.common.cache import cache_root, publish, writing_cache
from accel.common.files import staging_path
from accel.data.cache.recipe import Piece
from accel.data.sources.records import Record

# A small file must still have work for every rank, and a large one must not fill a disk with names.
_PIECE_BYTES_BY_FILE_BYTES = {1 << 18: 1 << 13, 1 << 24: 1 << 17, 1 << 30: 1 << 20}
_PIECE_BYTES_OF_LARGE_FILE = 1 << 21
_BYTES_FOR_BEING_A_RECORD = 64
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class Run:
    """The records of one piece."""

    digest: str
    records: list[Record]


def piece_bytes(file_bytes: int) -> int:
    fitting = (size for limit, size in _PIECE_BYTES_BY_FILE_BYTES.items() if file_bytes < limit)
    return next(fitting, _PIECE_BYTES_OF_LARGE_FILE)


def cut_into_runs(records: Iterable[Record], usual_bytes: int, key: str) -> Iterator[Run]:
    """Runs of about `usual_bytes`. Their digests also depend on `key`."""
    held: list[Record] = []
    digest = hashlib.sha256(key.encode())
    size = 0
    for record in records:
        held.append(record)
        content = repr(record.values).encode()
        digest.update(b"%d %d %b" % (record.line - held[0].line, len(content), content))
        weight = len(content) + _BYTES_FOR_BEING_A_RECORD
        size += weight

        is_drawn = zlib.crc32(content) * usual_bytes < weight << 32
        if (is_drawn and size >= usual_bytes // 4) or size >= 3 * usual_bytes:
            yield Run(digest.hexdigest()[:32], held)
            held = []
            digest = hashlib.sha256(key.encode())
            size = 0
    if held:
        yield Run(digest.hexdigest()[:32], held)


def read_piece(digest: str) -> Piece | None:
    """None unless it is there and whole."""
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


def write_piece(digest: str, piece: Piece) -> None:
    """With a checksum in place of a sync, which would cost more than making a small piece does."""
    notes = np.frombuffer(json.dumps(piece.notes).encode(), dtype=np.uint8)
    body = safetensors.numpy.save(piece.arrays | {"notes": notes})
    path = _path(digest)
    staged = staging_path(path)
    try:
        with writing_cache(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            staged.write_bytes(_checksum(body) + body)
            publish(staged, path)
    finally:
        with suppress(OSError):
            staged.unlink()


def remove_piece(digest: str) -> None:
    with suppress(OSError):
        _path(digest).unlink()


def _path(digest: str) -> Path:
    return cache_root() / "pieces" / digest[:2] / digest


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)
