"""A run's folder: its files, and the lock that keeps a second job out."""

import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from accel.checkpoint.reader import list_checkpoints
from accel.common.errors import ConfigurationError, TrainingError, some_of
from accel.common.files import parse_record, read_json, to_json, write_json, writing_to

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_LOCK_NAME = ".lock"


class RunRecord(BaseModel):
    """`run.json`: marks the folder as one of ours, and holds what must stay the same when the run is resumed."""

    format_version: int = FORMAT_VERSION
    global_batch_size: int
    job_id: str = ""
    visit: str = ""
    """New at each start; a rank that reads it here shares the folder with rank 0."""
    reader_state: dict[str, Any] | None = None
    layout: str = ""
    decisions: dict[str, Any] = {}
    """What the backend chose by timing, on that layout."""


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.json"
        self.steps = self.path / "steps.jsonl"
        self.best = self.path / "best.safetensors"
        self.checkpoints = self.path / "checkpoints"

    def contents(self) -> list[Path]:
        found = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [path for path in found if path.name != _LOCK_NAME and not path.name.endswith(".partial")]

    def has_checkpoint(self) -> bool:
        return bool(list_checkpoints(self.checkpoints))

    def read_record(self) -> RunRecord:
        if not self.record.is_file():
            raise ConfigurationError(f"{self.path}: is not the folder of an accel run: it has no {self.record.name}.")
        return parse_record(RunRecord, read_json(self.record), self.record, "run record", FORMAT_VERSION)

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record, record.model_dump(mode="json"))

    def check(self, recover: bool, force: bool) -> None:
        """Refuse a folder that a run started this way must not use."""
        if recover and force:
            raise ConfigurationError("--recover goes on with a run and --force deletes it; give only one.")
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise ConfigurationError(f"{self.path}: is not a folder.")
        if not (contents := self.contents()):
            return
        try:
            self.read_record()
        except ConfigurationError:
            if recover and self.record.is_file():
                raise
            raise ConfigurationError(
                f"{self.path}: is not an accel run, and holds {some_of((path.name for path in contents), 3)}. "
                "It is left as it is; choose another folder."
            ) from None
        if not (recover or force):
            raise ConfigurationError(
                f"{self.path}: already holds a run. Pass --recover to go on, or --force to start again."
            )

    def clear(self) -> None:
        for path in sorted(self.contents(), key=lambda path: path == self.record):  # if cut short, it is still ours
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    @contextmanager
    def locked(self, patience: float) -> Iterator[None]:
        """The kernel holds the lock for this process, so it ends with the job, however that ends."""
        with writing_to(self.path / _LOCK_NAME):
            descriptor = os.open(self.path / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._lock(descriptor, time.monotonic() + patience)
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            os.close(descriptor)

    def append_step(self, line: dict[str, Any]) -> None:
        with reporting_failure(self.steps), open(self.steps, "a") as file:
            file.write(to_json(line) + "\n")

    def cut_steps(self, last: int) -> None:
        """Drop the lines of steps after `last`, which will be run again, and a line that a crash cut short."""
        with suppress(FileNotFoundError), open(self.steps, "r+b") as file:
            kept = 0
            with suppress(ValueError, LookupError, TypeError):
                for line in file:
                    if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > last):
                        break
                    kept += len(line)
            file.truncate(kept)

    def write_metrics(self, metrics: dict[str, Any], epoch: int | None = None) -> None:
        with reporting_failure(self.metrics):
            write_json(self.metrics, metrics)
            if epoch is not None:
                write_json(self.path / f"metrics_epoch_{epoch}.json", metrics)

    def _lock(self, descriptor: int, deadline: float) -> None:
        while True:
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    logger.warning(
                        "%s can't be locked (%s), so don't start a second job on it.", self.path, error.strerror
                    )
                    return
            if time.monotonic() > deadline:
                holder = os.pread(descriptor, 200, 0).decode(errors="replace")
                raise ConfigurationError(
                    f"{self.path}: is in use by another job ({holder}). Wait, or choose another folder."
                )
            time.sleep(0.1)


@contextmanager
def reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"{path}: can't be written: {error.strerror}.") from None
