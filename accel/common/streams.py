"""Standard output and error that may be closed, full or a broken pipe, none of which may end a run."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from accel.common.credentials import without_secrets_in

OnFailure = Callable[[OSError], None]


def open_closed_streams() -> None:
    """Point closed standard streams at /dev/null.

    Under `2>&-`, the next file to be opened would get descriptor 2, and every library's warnings with it.
    """
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            _point_at_nothing(descriptor)
    # Only now: opening these any sooner would fill the gaps with descriptors that a worker doesn't inherit.
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: SIM115


@contextmanager
def tolerant_streams(on_stdout_failure: OnFailure | None = None) -> Iterator[None]:
    """Within the block, what can't be printed is dropped. `on_stdout_failure` is told of it, and may raise."""
    open_closed_streams()
    originals = sys.stdout, sys.stderr
    stdout: Any = _TolerantStream(sys.stdout, on_stdout_failure)
    stderr: Any = _TolerantStream(sys.stderr)
    sys.stdout, sys.stderr = stdout, stderr
    try:
        yield
    finally:
        sys.stdout, sys.stderr = originals
        stderr.flush()
        stdout.flush()


def say(text: str) -> None:
    """Print a line on standard error, if that can be done. Credentials are left out."""
    if sys.stderr is not None:
        stream = _TolerantStream(sys.stderr)
        stream.write(without_secrets_in(text) + "\n")
        stream.flush()


class _TolerantStream:
    def __init__(self, stream: TextIO, on_failure: OnFailure | None = None) -> None:
        self._stream: TextIO = stream._stream if isinstance(stream, _TolerantStream) else stream
        self._on_failure = on_failure

    def write(self, text: str) -> int:
        with self._tolerating():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._tolerating():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes once more as it exits, and would fail again, with exit status 120.
            with suppress(OSError, ValueError):
                _point_at_nothing(self._stream.fileno())
            if self._on_failure:
                self._on_failure(error)


def _point_at_nothing(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(descriptor, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
