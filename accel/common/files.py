"""Writing files so that a reader, or a crash, sees the old content or the new and never a part."""

import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from accel.common.errors import ConfigurationError
from accel.common.text_files import read_text

Record = TypeVar("Record", bound=BaseModel)
MAX_RECORD_CHARACTERS = 1 << 26


def staging_path(path: Path) -> Path:
    """A hidden name beside `path` that no one else uses."""
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}.partial")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A name to write a file under. It becomes `path` if the block succeeds, and is removed if not."""
    staged = staging_path(path)
    try:
        yield staged
        sync(staged)
        os.replace(staged, path)
        sync(path.parent)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as staged, open(staged, "wb") as file:
        yield file


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(*([OSError] if path.is_dir() else [])):  # some network file systems can't sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """For an output that the user named: makes its folder, and reports a failure as theirs to mend."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigurationError(f"{path}: can't be written: {error.strerror or error}.") from None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which any tool can read: what is not a finite number becomes null."""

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
