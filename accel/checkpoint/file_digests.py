"""The SHA-256 of large files, computed once on each machine."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from accel.common.cache import cache_root
from accel.common.files import atomic_file

_LEAST_REMEMBERED_BYTES = 16 << 20
_COARSEST_CLOCK_NANOSECONDS = 2 * 10**9
_DIGEST_LENGTH = 64


def file_digest(path: Path) -> str:
    """Raises an `OSError` if the file can't be read."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        # A file that is very young could change again within one tick of the file system's clock.
        is_settled = time.time_ns() - status.st_ctime_ns > _COARSEST_CLOCK_NANOSECONDS
        if status.st_size < _LEAST_REMEMBERED_BYTES or not is_settled:
            return hashlib.file_digest(file, "sha256").hexdigest()

        note = _note_path(path, status)
        with suppress(OSError, ValueError):
            if len(digest := note.read_text("ascii")) == _DIGEST_LENGTH:
                return digest
        digest = hashlib.file_digest(file, "sha256").hexdigest()

    with suppress(OSError):  # without the note, the next call only takes longer
        note.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(note) as written:
            written.write(digest.encode())
    return digest


def _note_path(path: Path, status: os.stat_result) -> Path:
    """Any write changes `st_ctime`, even one that puts the modification time back."""
    identity = (os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cache_root() / "file-digests" / hashlib.sha256(ascii(identity).encode()).hexdigest()
