"""A run's folder: its record, its step logs and other files, and the lock that keeps a second job out."""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from accel.checkpoint.reader import list_checkpoints
from accel.common.errors import ConfigurationError, TrainingError, some_of
from accel.common.storage import outputs
from accel.common.storage.files import is_staging_name, parse_record, read_json, sync, to_json, write_json, writing_to
from accel.data.order import Offsets
from accel.training.data_fingerprints import DataFingerprint
from accel.training.settings import Defaults

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
ASIDE_NAME = ".before-start"
"""The subfolder for what a start replaces, until it has passed its checks."""
_LOCK_NAME = ".lock"
_MAX_LOCK_BYTES = 300


class StepLog:
    """`steps.jsonl` or `validations.jsonl`: JSON lines in step order, buffered in memory while the disk is full."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting = bytearray()
        self._lock = threading.Lock()  # a background save syncs while training appends

    def append(self, line: dict[str, Any]) -> None:
        with self._lock:
            was_behind = bool(self._waiting)
            self._waiting += to_json(line).encode() + b"\n"
            try:
                self._write_waiting()
            except OSError as error:
                if not was_behind:
                    logger.warning(
                        "%s: can't be written: %s. Training goes on; make room before the next checkpoint.",
                        self.path,
                        error.strerror,
                    )

    def flush(self) -> None:
        """Write the waiting lines, or raise an `OSError`."""
        with self._lock:
            if self._waiting:
                self._write_waiting()

    def cut(self, last: int) -> None:
        """Drop the lines of steps after `last`, which will be run again, and a line that a crash cut short."""
        with reporting_failure(self.path), suppress(FileNotFoundError), open(self.path, "r+b") as file:
            kept = 0
            with suppress(ValueError, LookupError, TypeError):
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    if line.strip() and json.loads(line)["step"] > last:
                        break
                    kept += len(line)
            file.truncate(kept)

    def _write_waiting(self) -> None:
        with open(self.path, "ab", buffering=0) as file:
            while self._waiting:
                written = file.write(self._waiting)
                del self._waiting[:written]


class ForkRecord(BaseModel):
    """Where a run that began with `--from` came from."""

    run: str
    checkpoint: str
    step: int
    changes: dict[str, tuple[Any, Any]] = {}
    """For each dotted key of the config that bears on training or its scores, the parent's value and this run's."""
    offsets: Offsets = Offsets()
    extra_steps: int = 0
    """How many more steps the parent's epochs took than they would have with this run's data and batch size."""


class RunRecord(BaseModel):
    """`run.json`: marks the folder as one of ours, and holds what must stay the same when the run is resumed."""

    format_version: int = FORMAT_VERSION
    global_batch_size: int
    job_id: str = ""
    visit: str = ""
    """The command's id, and a random one for each start. A rank that reads it here shares the folder with rank 0."""
    reader_state: dict[str, Any] | None = None
    layout: str = ""
    decisions: dict[str, Any] = {}
    """What the backend chose by timing, and what running out of memory has taught, on that layout."""
    data: dict[str, DataFingerprint] = {}
    """By the config's key."""
    model_files: list[str] | None = None
    """The files that `Model.save_files` wrote, if known."""
    defaults: Defaults = Defaults()
    """The defaults of the config's unset keys when the run began."""
    pins: dict[str, Any] = {}
    """Values for dotted keys of the config, which came with the initial weights, from files, or from a migration."""
    alone_above: int | None = None
    """The model's `alone_above`, as the trainer found it: longer rows get a microbatch to themselves."""
    is_checked: bool = True
    """False until the run has first passed its start-up checks. Till then, another may take its folder."""
    is_finished: bool = False
    """Whether its last start ran to the end of `config.json`, the test included."""
    fork: ForkRecord | None = None
    yardstick: int = 0
    """How often a resume has changed the validation. Only scores with the same number can be compared."""

    def defaults_on(self, device: torch.device, splits_activations: bool = False) -> Defaults:
        """Return the defaults for resuming on `device`. Ranks that split a row's activations need portable dropout."""
        defaults = self.defaults.resumed_on(device)
        return defaults.model_copy(update={"portable_dropout": True}) if splits_activations else defaults


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.json"
        self.steps = self.path / "steps.jsonl"
        self.validations = self.path / "validations.jsonl"
        self.best = self.path / "best.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.step_log = StepLog(self.steps)
        self.validation_log = StepLog(self.validations)
        self.sample_log = StepLog(self.path / "samples.jsonl")

    def contents(self) -> list[Path]:
        """List the folder, without the lock and staging files that a job killed at start-up leaves."""
        found = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [path for path in found if not _is_lock(path) and not is_staging_name(path.name)]

    def own_files(self) -> list[Path]:
        """Return every file that the run has written, except its record."""
        folders = outputs.checkpoint_folders(self.checkpoints)
        saved = [path for folder in folders for path in outputs.checkpoint_files(folder)]
        tracked = [path for folder in outputs.tracker_folders(self.path) for path in outputs.files_under(folder)]
        return outputs.run_files(self.path, self.read_record().model_files) + saved + tracked

    def has_been_scored(self) -> bool:
        """Whether some weights may have been judged by a validation: at the end of an epoch, or within one."""
        if self.validations.is_file() and self.validations.stat().st_size:
            return True
        return any(self.path.glob("metrics_epoch_*.json"))

    def has_checkpoint(self) -> bool:
        return bool(list_checkpoints(self.checkpoints))

    def has_weights(self) -> bool:
        return self.has_checkpoint() or self.best.exists()

    def is_in_use(self) -> bool:
        """Whether another process holds the folder's lock. Don't ask in the process that does: it would let go."""
        with suppress(OSError), open(self.path / _LOCK_NAME, "rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
        return False

    def find_best(self) -> Path:
        if not self.best.exists():
            raise ConfigurationError(
                f"{self.path}: has no {self.best.name} yet. Finish the run with `accel train --recover`."
            )
        return self.best

    def read_record(self) -> RunRecord:
        """Return the record as stored. To resume the run or to build its model, use `migrations.read_run`."""
        if not self.record.is_file():
            raise ConfigurationError(f"{self.path}: is not the folder of an accel run: it has no {self.record.name}.")
        return parse_record(RunRecord, read_json(self.record), self.record, "run record", FORMAT_VERSION)

    def write_record(self, record: RunRecord) -> None:
        with writing_to(self.record):
            write_json(self.record, record.model_dump(mode="json"))

    def update_record(self, **fields: Any) -> None:
        self.write_record(self.read_record().model_copy(update=fields))

    def add_model_files(self, record: RunRecord, save: Callable[[Path], None]) -> None:
        """Let the model write its files, and note in the record which they are."""
        before = set(outputs.files_under(self.path))
        with reporting_failure(self.path):
            save(self.path)
        made = set(outputs.files_under(self.path)) - before
        earlier = outputs.model_files(self.path, record.model_files)
        record.model_files = sorted(path.relative_to(self.path).as_posix() for path in made.union(earlier))
        self.write_record(record)

    def check(self, recover: bool, force: bool) -> None:
        """Refuse a folder that a run started this way must not use."""
        if recover and force:
            raise ConfigurationError("--recover goes on with a run and --force deletes it; give only one.")
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise ConfigurationError(f"{self.path}: is not a folder.")
        if not (contents := self.contents()):
            return
        try:
            record = self.read_record()
        except ConfigurationError:
            if recover and self.record.is_file():
                raise
            raise ConfigurationError(
                f"{self.path}: is not an accel run, and holds {some_of((path.name for path in contents), 3)}. "
                "It is left as it is; choose another folder."
            ) from None
        has_run = record.is_checked or self.has_weights() or (self.path / ASIDE_NAME).exists()
        if has_run and not (recover or force):
            raise ConfigurationError(
                f"{self.path}: already holds a run. Pass --recover to go on, or --force to start again."
            )
        if recover and not self.config.exists() and self.own_files():
            raise ConfigurationError(
                f"{self.path}: has no {self.config.name}, so there is no telling whether this config is the run's. "
                "Save the run's config there as JSON, or pass --force to delete the run and start again."
            )

    def clear(self) -> None:
        """Delete the run, and nothing else. Its record stays, so if this is cut short the folder is still ours."""
        if not self.record.exists():
            return
        files = outputs.run_files(self.path, self.read_record().model_files)
        # The config goes first, so that a half-deleted run is never resumed.
        outputs.delete(sorted(files, key=lambda path: path != self.config), within=self.path)
        for folder in outputs.checkpoint_folders(self.checkpoints):
            outputs.delete_checkpoint(folder)
        outputs.delete_tracker_folders(self.path)
        outputs.delete_leftovers(self.checkpoints)
        outputs.delete_leftovers(self.path)
        with suppress(OSError):
            self.checkpoints.rmdir()

    def warn_of_other_files(self) -> None:
        """List what `clear` has left."""
        ours = {self.record, self.path / ASIDE_NAME}
        if self.checkpoints.is_dir() and os.listdir(self.checkpoints) == [ASIDE_NAME]:
            ours.add(self.checkpoints)
        if others := [path.name for path in self.contents() if path not in ours]:
            logger.warning("--force leaves what accel did not write in %s: %s.", self.path, some_of(others))

    @contextmanager
    def locked(self, patience: float) -> Iterator[None]:
        """Lock the folder, waiting up to `patience` seconds. The kernel releases the lock however this process ends."""
        with writing_to(self.path / _LOCK_NAME):
            descriptor = os.open(self.path / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._lock(descriptor, time.monotonic() + patience)
            with suppress(OSError):  # on a full disk, which --force may be about to clear
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            os.close(descriptor)

    def sync_steps(self) -> None:
        """Put the line of every step and every validation on the disk, or raise an `OSError`."""
        for log in self.step_log, self.validation_log, self.sample_log:
            log.flush()
            with suppress(FileNotFoundError):
                sync(log.path)

    def write_metrics(self, metrics: dict[str, Any], epoch: int | None = None) -> None:
        """Write `metrics.json`. At the end of an `epoch`, a failure only warns, so that unsaved training isn't lost."""
        if epoch is None:
            for log in self.step_log, self.validation_log, self.sample_log:
                with reporting_failure(log.path):
                    log.flush()
            with reporting_failure(self.metrics):
                write_json(self.metrics, metrics)
            return
        for path in self.metrics, self.path / f"metrics_epoch_{epoch}.json":
            try:
                write_json(path, metrics)
            except OSError as error:
                logger.warning("%s: can't be written: %s. Training goes on.", path, error.strerror)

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
                holder = os.pread(descriptor, _MAX_LOCK_BYTES, 0).decode(errors="replace")
                raise ConfigurationError(
                    f"{self.path}: is in use by another job ({holder}). Wait, or choose another folder."
                )
            time.sleep(0.1)


@contextmanager
def reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"{path}: can't be written: {error.strerror or error}.") from None


def _is_lock(path: Path) -> bool:
    """Recognise the lock file without opening it: closing any descriptor of a file drops this process's lock."""
    return path.name == _LOCK_NAME and path.is_file() and path.stat().st_size <= _MAX_LOCK_BYTES
