"""The folder in which the library keeps what it can make again, and taking turns at filling it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from accel.common.errors import ConfigurationError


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
    """One process at a time, so that the others need not repeat its work. Gives whether the lock is held.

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
