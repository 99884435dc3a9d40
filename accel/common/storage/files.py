"""Atomic writes, after which a reader or a crash sees the old content or the new and never a part; and JSON files."""

import errno
import fcntl
import glob
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from accel.common.errors import ConfigurationError, TrainingError
from accel.common.storage.text_files import read_text

Record = TypeVar("Record", bound=BaseModel)
MAX_RECORD_CHARACTERS = 1 << 26
_DIGEST_BLOCK_BYTES = 1 << 20
_LOCK_NAME = "lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def staging_path(path: Path) -> Path:
    """Return a unique, hidden name beside `path`."""
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}.partial")


def is_staging_name(name: str) -> bool:
    return bool(re.fullmatch(r"\..+\.[0-9a-f]+\.partial", name, re.DOTALL))


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for writing. It becomes `path` if the block succeeds, and is removed if not."""
    staged = staging_path(path)
    try:
        if path.exists():  # what replaces a private file is private while it is written, too
            staged.touch(path.stat().st_mode & 0o666 | 0o600)
        with open(staged, "wb") as file:
            yield file
        move_into_place(staged, path)
    finally:
        staged.unlink(missing_ok=True)


def move_into_place(staged: Path, path: Path) -> None:
    """Give a finished file its name, and the permissions of the file that it replaces."""
    sync(staged)
    with suppress(OSError):  # there is none, or the file system has no permissions
        shutil.copymode(path, staged)
    os.replace(staged, path)
    sync(path.parent)


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """Yield a private, temporary folder beside `path`. First delete any that a killed writer left there."""
    path = Path(os.path.realpath(path))
    for earlier in path.parent.glob(f".{glob.escape(path.name[:100])}.*.partial"):
        with suppress(OSError), open(earlier / _LOCK_NAME, "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(earlier)
    folder = staging_path(path)
    try:
        folder.mkdir(0o700)
        with open(folder / "unlocked", "wb") as lock:
            with suppress(OSError):  # where there are no locks, it is never taken for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(folder / "unlocked", folder / _LOCK_NAME)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(*([OSError] if path.is_dir() else [])):  # some network file systems can't sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing_to(path: Path, make_folder: bool = True) -> Iterator[None]:
    """Make the folder of an output that the user named, and report an `OSError` as a `ConfigurationError`."""
    try:
        if make_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigurationError(f"{path}: can't be written: {error.strerror or error}.") from None


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Report a full or read-only disk as a `TrainingError`: it is no bug, so it gets no traceback."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        place = f"{error.filename}:" if error.filename else "A file"
        raise TrainingError(
            f"{place} can't be written: {error.strerror}. Check the disks of the output and of the cache "
            "(ACCEL_CACHE_DIR), and run the command again; for a run, with --recover."
        ) from None


def sample_digest(path: Path, most_bytes: int) -> str:
    """SHA-256 of the file. Of a file larger than `most_bytes`: of its size, and that much in evenly spaced blocks."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= most_bytes:
            return hashlib.file_digest(file, "sha256").hexdigest()
        count = max(most_bytes // _DIGEST_BLOCK_BYTES, 2)
        block = min(most_bytes // count, _DIGEST_BLOCK_BYTES)
        digest = hashlib.sha256(str(size).encode())
        for index in range(count):
            file.seek((size - block) * index // (count - 1))
            digest.update(file.read(block))
        return digest.hexdigest()


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, which any tool can read: NaN and infinities become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as file:
        file.write(to_json(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_RECORD_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{path}: is not valid JSON: {error}.") from None


def parse_record(kind: type[Record], data: Any, path: Path, what: str, newest_version: int) -> Record:
    """Check the JSON of a stored record that carries a `format_version`."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise ConfigurationError(f"{path}: is not a {what}: it has no format_version.")
    if version > newest_version:
        raise ConfigurationError(
            f"{path}: is a {what} of format version {version}, and this release reads up to {newest_version}. "
            "Upgrade accel."
        )
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise ConfigurationError(f"{path}: is not a valid {what}: {place}: {fault['msg']}.") from None
