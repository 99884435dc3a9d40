"""Saving a run's state and taking it back, and knowing whether the disk is behind."""

import logging
from collections.abc import Callable

from accel.checkpoint.reader import Checkpoint
from accel.training.checkpointer import Checkpointer
from accel.training.progress import Progress
from accel.training.run_state import RunState
from accel.training.tally import Tally
from accel.training.timing import Stopwatch

logger = logging.getLogger("accel.training.trainer")


class Saver:
    """Every method is collective."""

    def __init__(self, checkpointer: Checkpointer, state: Callable[[], RunState], clock: Stopwatch) -> None:
        """`state` is asked anew each time, since a callback may replace the trainer's parts."""
        self._checkpointer = checkpointer
        self._state = state
        self._clock = clock
        self.is_current = False
        """Whether the newest checkpoint holds all that has happened."""
        self.has_ended = False
        """From then on the model may be given other weights, such as the best, which must not pass for the last."""
        self._exported_step: int | None = None
        """The step whose weights were last offered as the best, along with a checkpoint."""

    def save(self, progress: Progress, tally: Tally, export_best: bool = False) -> None:
        with self._clock("checkpoint"):
            state = self._state().capture(progress, tally)
            self._checkpointer.save(progress.step, state, export_best, score=progress.best_score)
        self.is_current = True
        if export_best:
            self._exported_step = progress.step

    def export_best(self, progress: Progress) -> None:
        with self._clock("checkpoint"):
            weights = self._state().wrapped.checkpoint_state()
            self._checkpointer.save(progress.step, weights, export_best=True, keep=False, score=progress.best_score)

    def save_last(self, progress: Progress, tally: Tally) -> None:
        """At the end of a run. Without a validation, its last weights are its best."""
        needs_best = progress.best_epoch is None and self._exported_step != progress.step
        if self._checkpointer.is_enabled and not self.is_current:
            self.save(progress, tally, export_best=needs_best)
        elif needs_best:
            self.export_best(progress)

    def restore(self) -> tuple[Progress, Tally] | None:
        """From the newest checkpoint that can be read, if the run has one."""
        restored: list[tuple[Progress, Tally]] = []

        def load(checkpoint: Checkpoint) -> None:
            restored.append(self._state().restore(checkpoint))

        self._state().seed_generators()
        path = self._checkpointer.restore(load)
        self.is_current = path is not None
        self.has_ended = False
        if path is None:
            return None
        logger.info("Resumed from %s.", path)
        return restored[-1]
