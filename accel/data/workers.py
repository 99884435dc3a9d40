"""Processes that make a rank's steps ahead of time, by way of torch's DataLoader."""

import multiprocessing.util
import signal
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.data
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from accel.common.errors import AccelError
from accel.common.processes import die_with_parent, ignore_stop_signals
from accel.data.settings import LoaderSettings
from accel.data.steps import Step, StepSource


class WorkerDied(Exception):
    """The message says how."""


class Workers:
    def __init__(self, source: StepSource, settings: LoaderSettings, must_persist: bool = False) -> None:
        self._loader = torch.utils.data.DataLoader(
            _Share(source),
            batch_size=None,
            num_workers=settings.num_workers,
            collate_fn=_as_it_is,
            worker_init_fn=_set_up_worker,
            multiprocessing_context=settings.start_method,
            generator=torch.Generator(),  # or starting an epoch would draw from the model's generator
            persistent_workers=settings.persistent_workers or must_persist,
        )
        self._shutdown: Any = None

    def steps(self) -> Iterator[Step]:
        """The source's steps, from where it was last started."""
        steps: Any = iter(self._loader)
        _stop_watching_children(steps)
        if self._shutdown:
            self._shutdown.cancel()
        # The workers ignore SIGTERM, with which multiprocessing would end them at exit, so they are asked first.
        self._shutdown = multiprocessing.util.Finalize(self, steps._shutdown_workers, exitpriority=100)
        while (step := _next_step(steps)) is not None:
            if isinstance(step, AccelError):
                raise step
            yield step

    def close(self) -> None:
        if self._shutdown:
            self._shutdown()


def _stop_watching_children(steps: Any) -> None:
    """At a worker's death torch would raise from a signal handler, in the middle of whatever the rank is doing."""
    if steps._worker_pids_set:
        _remove_worker_pids(id(steps))
        steps._worker_pids_set = False


def _next_step(steps: Any) -> Step | AccelError | None:
    try:
        step: Step | AccelError | None = next(steps, None)
    except (RuntimeError, OSError, EOFError):
        for worker in steps._workers:
            worker.join(0.1)  # a broken connection can show before the death does
        codes = [worker.exitcode for worker in steps._workers if worker.exitcode]
        if not codes:  # the reader's own error
            raise
        for worker in steps._workers:
            worker.kill()  # the dead one may have held the lock of the queue that they share
        how = f"was killed by {signal.Signals(-codes[0]).name}" if codes[0] < 0 else f"exited with status {codes[0]}"
        raise WorkerDied(how) from None
    return step


class _Share(torch.utils.data.IterableDataset):
    """Of n workers, each makes every n-th step."""

    def __init__(self, source: StepSource) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Step | AccelError]:
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        try:
            yield from self._source.steps(worker.id, worker.num_workers)
        except AccelError as error:  # torch would bury the message in a traceback
            yield error


def _as_it_is(step: Any) -> Any:
    return step


def _set_up_worker(index: int) -> None:
    """A scheduler or a terminal signals the workers too, and the rank still needs them to finish its step."""
    ignore_stop_signals()
    die_with_parent()
