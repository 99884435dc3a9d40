"""Saving a run's checkpoints, pruning them, and finding one to resume from."""

import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from accel.checkpoint.manifest import MANIFEST_NAME
from accel.checkpoint.reader import Checkpoint, checkpoint_name, list_checkpoints
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.writer import clean_up, remove_checkpoint, write_checkpoint
from accel.common import devices, outputs
from accel.common.errors import CheckpointError, DamagedCheckpoint
from accel.common.ranks import Ranks
from accel.common.shared_folders import wait_until_all_see
from accel.parallel.groups import subgroup
from accel.training.best_weights import Standing, offer_best
from accel.training.run_folder import RunFolder, reporting_failure
from accel.training.settings import CheckpointerSettings

logger = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, folder: RunFolder, settings: CheckpointerSettings | None) -> None:
        """Collective."""
        self.is_enabled = settings is not None
        self.settings = settings or CheckpointerSettings(save_completed_epochs=False)
        self._folder = folder
        self._ranks = Ranks()
        self._last_save = time.monotonic()
        self._pending: Future[None] | None = None
        self._snapshot: CheckpointState | None = None
        self._thread = ThreadPoolExecutor(1, "accel-checkpoint") if self.settings.asynchronous else None
        # The background thread agrees with its peers over a group of its own, while training uses the job's.
        self._writers = self._ranks
        if self._thread and self._ranks.size > 1:
            self._writers = Ranks(subgroup([range(self._ranks.size)], devices.HOST_BACKEND))

    def is_due(self, step: int) -> bool:
        """By this rank's clock. Raises here if a background write has failed."""
        if self._pending and self._pending.done():
            self.wait()
        steps = self.settings.save_every_num_batches
        if steps and step % steps == 0:
            return True
        seconds = self.settings.save_every_num_seconds
        return bool(seconds and time.monotonic() - self._last_save >= seconds)

    def save(
        self,
        step: int,
        state: CheckpointState,
        export_best: bool = False,
        keep: bool = True,
        score: float | None = None,
    ) -> None:
        """Collective. `export_best` also offers the weights as the run's best; without `keep`, only that.

        `score` is the weights' validation score, where higher is better.
        """
        self.wait()
        best = Standing(step, score) if export_best else None
        if self._thread:
            self._snapshot = state.snapshot(reuse=self._snapshot)
            self._pending = self._thread.submit(self._write, step, self._snapshot, best, keep)
        else:
            self._write(step, state, best, keep)
        if keep:
            self._last_save = time.monotonic()

    def wait(self) -> None:
        """Until the background write, if any, is on disk; raises if it failed."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def restore(self, load: Callable[[Checkpoint], None]) -> Path | None:
        """Collective. `load` the newest checkpoint that is sound on every rank; `load` must not communicate."""
        names = self._ranks.on_first(self._tidy_and_list)
        damaged: dict[str, str] = {}
        for name in reversed(names):
            self._wait_for(name)
            reports = self._ranks.gather(self._ranks.together(partial(self._try, name, load)))
            if damage := next(filter(None, reports), ""):
                logger.warning("Skipping the damaged checkpoint %s: %s", name, damage)
                damaged[name] = damage
                continue
            self._ranks.on_first(lambda: self._set_aside(list(damaged)))
            return self._folder.checkpoints / name
        if damaged:
            raise CheckpointError(f"{damaged[names[-1]]} No earlier checkpoint is sound; pass --force to start again.")
        if self._ranks.rank == 0 and self._folder.steps.exists():
            logger.warning("%s has no checkpoint, so training starts from the first step.", self._folder.path)
        return None

    def _wait_for(self, name: str) -> None:
        """A checkpoint that a node doesn't see yet must not pass for damaged."""
        manifest = self._folder.checkpoints / name / MANIFEST_NAME
        if self._ranks.on_first(manifest.exists):
            wait_until_all_see(self._ranks, manifest)

    def _try(self, name: str, load: Callable[[Checkpoint], None]) -> str:
        try:
            checkpoint = Checkpoint(self._folder.checkpoints / name, self._ranks.rank, self._ranks.size)
            if not all(isinstance(checkpoint.values.get(key), dict) for key in ("trainer", "ranks/0")):
                raise DamagedCheckpoint(f"{checkpoint.folder}: lacks the trainer's state.")
            load(checkpoint)
        except DamagedCheckpoint as error:
            return str(error)
        return ""

    def _tidy_and_list(self) -> list[str]:
        with reporting_failure(self._folder.path):
            clean_up(self._folder.checkpoints)
            outputs.delete_leftovers(self._folder.path)
        return [path.name for path in list_checkpoints(self._folder.checkpoints)]

    def _set_aside(self, names: list[str]) -> None:
        """Kept for the user to look at, under a name that is neither resumed from nor counted in pruning."""
        for path in (self._folder.checkpoints / name for name in names):
            path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}"))

    def _write(self, step: int, state: CheckpointState, best: Standing | None, keep: bool) -> None:
        def before_commit(checkpoint: Checkpoint) -> None:
            """What the checkpoint takes for granted must be on disk before it is."""
            if best:
                offer_best(self._folder, checkpoint.weights, best)
            self._folder.sync_steps()

        path = self._folder.checkpoints / checkpoint_name(step)
        write_checkpoint(path, state, self._writers, before_commit, keep)
        if keep and self._ranks.rank == 0:
            logger.debug("Saved %s.", path)
            self._prune()

    def _prune(self) -> None:
        count = self.settings.keep_most_recent_by_count
        age = self.settings.keep_most_recent_by_age
        if count is None and age is None:
            return
        # A link is the user's, and so is what it points to.
        own = [path for path in list_checkpoints(self._folder.checkpoints) if not path.is_symlink()]
        for path in own[: -max(count or 0, 1)]:
            try:
                manifest = path / MANIFEST_NAME
                if age is None or not manifest.exists() or time.time() - manifest.stat().st_mtime > age:
                    remove_checkpoint(path)
            except OSError as error:
                logger.warning("Can't remove %s: %s.", path, error.strerror)
