"""`steps.jsonl` and `validations.jsonl`: lines of JSON, in the order of their `step`."""

import json
import logging
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.common.files import to_json

logger = logging.getLogger(__name__)


class StepLog:
    """Lines that find no room on the disk wait in memory, so a disk that is full for a while costs nothing."""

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
        """Raises if lines are still waiting after one more try."""
        with self._lock:
            if self._waiting:
                self._write_waiting()

    def cut(self, last: int) -> None:
        """Drop the lines of steps after `last`, which will be run again, and a line that a crash cut short."""
        with suppress(FileNotFoundError), open(self.path, "r+b") as file:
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
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            while self._waiting:
                written = os.write(descriptor, self._waiting)
                del self._waiting[:written]
        finally:
            os.close(descriptor)
