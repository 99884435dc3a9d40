"""The cache folder, for files that can be made again, and the locking by which processes share it."""

import fcntl
import hashlib
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from accel.common.errors import ConfigurationError
from accel.common.storage.files import atomic_file


class CacheError(ConfigurationError):
    """The cache is on a disk that is full or read-only."""

    @staticmethod
    def of(path: Path, error: OSError) -> "CacheError":
        return CacheError(
            f"{path}: the cache can't be written: {error.strerror or error}. "
            "Set ACCEL_CACHE_DIR to a folder that you can write and that has room."
        )


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel"
    return Path(os.environ.get("ACCEL_CACHE_DIR") or default)


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    with writing_cache(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def writing_cache(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError.of(path, error) from None


@contextmanager
def taking_turns(lock_file: Path) -> Iterator[bool]:
    """Hold a file lock, so that other processes need not repeat the block's work. Yield whether it is held.

    Where there are no locks, as on some mounts of Lustre and GPFS, all go ahead, and each must `publish` its result.
    """
    with ExitStack() as stack:
        is_held = False
        with suppress(OSError):
            fcntl.flock(stack.enter_context(open(lock_file, "ab")), fcntl.LOCK_EX)
            is_held = True
        yield is_held


def publish(staged: Path, path: Path) -> None:
    """Give a finished file its name, unless another process has made the same file first.

    That one may be in use, and on NFS a file that is replaced goes stale for the other nodes.
    """
    try:
        os.link(staged, path)
    except OSError:  # it exists, or the file system has no links
        if not path.exists() or path.stat().st_size != staged.stat().st_size:
            os.replace(staged, path)


# The SHA-256 of large files, computed once on each machine.


_LEAST_REMEMBERED_BYTES = 16 << 20
_COARSEST_CLOCK_NANOSECONDS = 2 * 10**9
_DIGEST_LENGTH = 64
_CHUNK_BYTES = 1 << 20

_known_digests: dict[Path, str] = {}
"""By the path of the note, which this process may have been unable to write."""


def file_digest(path: Path, part: range | None = None) -> str:
    """Return the digest of the file, or of that `part` of its bytes. Raises an `OSError` if it can't be read."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        # A file that is very young could change again within one tick of the file system's clock.
        is_settled = time.time_ns() - status.st_ctime_ns > _COARSEST_CLOCK_NANOSECONDS
        if status.st_size < _LEAST_REMEMBERED_BYTES or not is_settled:
            return _digest(file, part)

        note = _note_path(path, status, part)
        if note not in _known_digests:
            _known_digests[note] = _noted_digest(note, file, part)
        return _known_digests[note]


def file_digests(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each file's digest. Every process takes them in an order of its own, so that ranks share the work."""
    digests = {path: file_digest(path) for path in random.SystemRandom().sample(paths, len(paths))}
    return {path: digests[path] for path in paths}


def _noted_digest(note: Path, file: BufferedReader, part: range | None) -> str:
    """Read the digest from its note. Of the processes that find none, one computes it while the others wait."""
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(note.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            if len(digest := note.read_text("ascii")) == _DIGEST_LENGTH:
                return digest
        digest = _digest(file, part)
        with suppress(OSError), atomic_file(note) as written:  # without the note, the next process only takes longer
            written.write(digest.encode())
        return digest


def _digest(file: BufferedReader, part: range | None) -> str:
    if part is None:
        return hashlib.file_digest(file, "sha256").hexdigest()
    digest = hashlib.sha256()
    file.seek(part.start)
    for start in part[::_CHUNK_BYTES]:
        digest.update(file.read(min(_CHUNK_BYTES, part.stop - start)))
    return digest.hexdigest()


def _note_path(path: Path, status: os.stat_result, part: range | None) -> Path:
    """Return where the digest is cached.

    Any write changes `st_ctime`, even one that puts the modification time back.
    """
    identity = (os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return (
        cache_root()
        / "file-digests"
        / hashlib.sha256(ascii((identity, part) if part else identity).encode()).hexdigest()
    )
