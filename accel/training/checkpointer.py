"""Saving a run's checkpoints, pruning them, and finding one to resume from."""

import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from accel.checkpoint.base import BaseRecord
from accel.checkpoint.manifest import MANIFEST_NAME
from accel.checkpoint.reader import Checkpoint, checkpoint_name, list_checkpoints
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.weights_metadata import Adaptation
from accel.checkpoint.writer import clean_up, remove_checkpoint, write_checkpoint
from accel.common import devices, outputs
from accel.common.errors import CheckpointError, DamagedCheckpoint
from accel.common.ranks import Ranks
from accel.common.shared_folders import wait_until_all_see
from accel.models.model import Model
from accel.parallel.groups import subgroup
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.best_weights import Standing, offer_best
from accel.training.mending import mend_frozen_weights
from accel.training.run_folder import RunFolder, reporting_failure
from accel.training.settings import CheckpointerSettings
from accel.training.stored_weights import base_place
from accel.training.weight_sorter import WeightSorter

logger = logging.getLogger(__name__)


class Checkpointer:
    def __init__(
        self,
        folder: RunFolder,
        settings: CheckpointerSettings | None,
        model: Model | None = None,
        wrapped: DdpWrappedModel | None = None,
    ) -> None:
        """Collective. Without the `model` and its wrapper, every save writes all weights."""
        self.is_enabled = settings is not None
        self.settings = settings or CheckpointerSettings(save_completed_epochs=False)
        self._folder = folder
        self._ranks = Ranks()
        self._wrapped = wrapped
        self._base_place = None if model is None else base_place(model)
        self._sorter = None if model is None or wrapped is None else WeightSorter(model, wrapped)
        self._newest: Path | None = None
        """The checkpoint that was last written or resumed from, whose frozen weights the next one takes over."""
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
        base = None
        if self._sorter:
            state, base = self._sorter.sort(state)
        if self._thread:
            self._snapshot = state.snapshot(reuse=self._snapshot)
            self._pending = self._thread.submit(self._write, step, self._snapshot, base, best, keep)
        else:
            self._write(step, state, base, best, keep)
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
            damage = self._try_on_all(name, load)
            if damage and self._wrapped and mend_frozen_weights(self._folder.checkpoints / name, self._wrapped):
                damage = self._try_on_all(name, load)
            if damage:
                logger.warning("Skipping the damaged checkpoint %s: %s", name, damage)
                damaged[name] = damage
                continue
            self._ranks.on_first(lambda: self._set_aside(list(damaged)))
            self._newest = self._folder.checkpoints / name
            return self._newest
        if damaged:
            raise CheckpointError(f"{damaged[names[-1]]} No earlier checkpoint is sound; pass --force to start again.")
        if self._ranks.rank == 0 and self._folder.steps.exists():
            logger.warning("%s has no checkpoint, so training starts from the first step.", self._folder.path)
        return None

    def _try_on_all(self, name: str, load: Callable[[Checkpoint], None]) -> str:
        """The first damage that any rank has found, in words."""
        self._wait_for(name)
        own_report = self._ranks.together(partial(self._try, name, load))
        return next(filter(None, self._ranks.gather(own_report)), "")

    def _wait_for(self, name: str) -> None:
        """A checkpoint that a node doesn't see yet must not pass for damaged."""
        manifest = self._folder.checkpoints / name / MANIFEST_NAME
        if self._ranks.on_first(manifest.exists):
            wait_until_all_see(self._ranks, manifest)

    def _try(self, name: str, load: Callable[[Checkpoint], None]) -> str:
        path = self._folder.checkpoints / name
        try:
            checkpoint = Checkpoint(path, self._ranks.rank, self._ranks.size, self._base_place)
            if not all(isinstance(checkpoint.values.get(key), dict) for key in ("trainer", "ranks/0")):
                raise DamagedCheckpoint(f"{checkpoint.folder}: lacks the trainer's state.")
            if checkpoint.base:  # another base is no damage: it would be as wrong for every earlier checkpoint
                checkpoint.base.find_files(str(path))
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

    def _write(
        self, step: int, state: CheckpointState, base: BaseRecord | None, best: Standing | None, keep: bool
    ) -> None:
        def before_commit(checkpoint: Checkpoint) -> None:
            """What the checkpoint takes for granted must be on disk before it is."""
            if best:
                offer_best(self._folder, checkpoint.weights, best, Adaptation(base=base, adapter=state.adapter))
            self._folder.sync_steps()

        path = self._folder.checkpoints / checkpoint_name(step)
        write_checkpoint(path, state, self._writers, before_commit, keep, earlier=self._newest)
        if not keep:
            return
        self._newest = path
        if self._ranks.rank == 0:
            logger.debug("Saved %s.", path)
            self._prune()

    def _prune(self) -> None:
        count = self.settings.keep_most_recent_by_count
        age = self.settings.keep_most_recent_by_age
        if count is None and age is None:
            return
        # A link is the user's, and so is what it points to.
        own = [path for path in list_checkpoints(self._folder.checkpoints) if not path.is_symlink()]
        kept = max(count or 0, 1)  # the newest always stays
        for path in own[:-kept]:
            try:
                manifest = path / MANIFEST_NAME
                is_young = age is not None and manifest.exists() and time.time() - manifest.stat().st_mtime <= age
                if not is_young:
                    remove_checkpoint(path)
            except OSError as error:
                logger.warning("Can't remove %s: %s.", path, error.strerror)
