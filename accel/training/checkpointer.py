"""A run's checkpoints: `Checkpointer` writes, prunes and finds them, and `Saver` fills and loads them."""

import logging
import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from accel.backends.accelerator import DdpAccelerator
from accel.checkpoint.base import BaseRecord
from accel.checkpoint.manifest import GROUPS, MANIFEST_NAME
from accel.checkpoint.reader import Checkpoint, checkpoint_name, list_checkpoints
from accel.checkpoint.sources import Adaptation
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.writer import clean_up, remove_checkpoint, write_checkpoint
from accel.cluster.job import current_job
from accel.common import devices
from accel.common.errors import CheckpointError, ConfigurationError, DamagedCheckpoint
from accel.common.randomness import derive_seed, random_state, seed_all, set_random_state
from accel.common.ranks import Ranks, wait_until_all_see
from accel.common.storage import outputs
from accel.data.loader import DataLoader
from accel.model import Model
from accel.parallel.rank_mesh import subgroup
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.best_weights import BestScore, offer_best
from accel.training.callbacks.base import CallbackList, TrainerView
from accel.training.frozen_weights import WeightSorter, repair_frozen_weights
from accel.training.optim.schedulers import LearningRateScheduler
from accel.training.progress import MetricSums, Progress
from accel.training.rollouts import Rollouts
from accel.training.run_folder import RunFolder, reporting_failure
from accel.training.settings import CheckpointerSettings
from accel.training.stored_weights import base_place, load_best_weights
from accel.training.throughput import Stopwatch

logger = logging.getLogger(__name__)

_RATES = ("lr", "initial_lr")
_DECIDE_RATES = ("trainer.learning_rate_scheduler", "trainer.optimizer.lr", "trainer.optimizer.parameter_groups")


class Checkpointer:
    def __init__(
        self, folder: RunFolder, settings: CheckpointerSettings | None, model: Model, wrapped: DdpWrappedModel
    ) -> None:
        """Collective."""
        self.is_enabled = settings is not None
        self.settings = settings or CheckpointerSettings(save_completed_epochs=False, save_every_num_seconds=None)
        self._folder = folder
        self._ranks = Ranks()
        self._wrapped = wrapped
        self._base_place = base_place(model)
        self._sorter = WeightSorter(model, wrapped)
        self._newest: Path | None = None
        """The checkpoint last written or resumed from. The next one reuses its frozen weights."""
        self._last_save = self._last_look = time.monotonic()
        self._seconds_to_write = 0.0
        self._is_old = False

        self._pending: Future[None] | None = None
        self._snapshot: CheckpointState | None = None
        self._thread = ThreadPoolExecutor(1, "accel-checkpoint") if self.settings.asynchronous else None
        # The background thread needs its own process group, since training uses the default one meanwhile.
        self._writers = self._ranks
        if self._thread and self._ranks.size > 1:
            self._writers = Ranks(subgroup([range(self._ranks.size)], devices.HOST_BACKEND))

    def is_due(self, step: int) -> bool:
        """Return whether a save is due, by this rank's clock. Raises here if a background write has failed."""
        if self._pending and self._pending.done():
            self.wait()
        steps = self.settings.save_every_num_batches
        return self.is_due_by_time() or bool(steps and step % steps == 0)

    def is_due_by_time(self) -> bool:
        """Ask after each step: would the newest checkpoint be too old after one more such step, and the writing?"""
        now = time.monotonic()
        step_seconds = now - self._last_look
        self._last_look = now
        seconds = self.settings.save_every_num_seconds
        if seconds is None:
            return False
        writing = min(self._seconds_to_write, seconds / 2)  # slow saves must leave time to train
        self._is_old |= now - self._last_save + step_seconds + writing >= seconds
        return self._is_old

    def save(self, step: int, state: CheckpointState, best: BestScore | None = None, keep: bool = True) -> None:
        """Collective. With `best`, also offer the weights as the run's best; without `keep`, only that."""
        self.wait()
        state, base = self._sorter.sort(state)
        if self._thread:
            self._snapshot = state.snapshot(reuse=self._snapshot)
            self._pending = self._thread.submit(self._write, step, self._snapshot, base, best, keep)
        else:
            self._write(step, state, base, best, keep)
        if keep:
            self._last_save = self._last_look = time.monotonic()
            self._is_old = False

    def wait(self) -> None:
        """Block until the background write, if any, is on disk; raises if it failed."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def restore(self, load: Callable[[Checkpoint], None]) -> Path | None:
        """Collective. `load` the newest checkpoint that is intact on every rank; `load` must not communicate."""
        names = self._ranks.on_first(self._tidy_and_list)
        damaged: dict[str, str] = {}
        for name in reversed(names):
            path = self._folder.checkpoints / name
            damage = self._try_on_all(path, load)
            if damage and repair_frozen_weights(path, self._wrapped):
                damage = self._try_on_all(path, load)
            if damage:
                logger.warning("Skipping the damaged checkpoint %s: %s", name, damage)
                damaged[name] = damage
                continue
            self._ranks.on_first(lambda: self._set_aside(list(damaged)))
            self._newest = path
            return path
        if damaged:
            raise CheckpointError(f"{damaged[names[-1]]} No earlier checkpoint is sound; pass --force to start again.")
        if self._ranks.rank == 0 and self._folder.steps.exists():
            logger.warning("%s has no checkpoint, so training starts from the first step.", self._folder.path)
        return None

    def load_from(self, path: Path, load: Callable[[Checkpoint], None]) -> None:
        """Collective. `load` one checkpoint, which may be another run's, and change nothing in it."""
        if damage := self._try_on_all(path, load):
            raise CheckpointError(damage)

    def _try_on_all(self, path: Path, load: Callable[[Checkpoint], None]) -> str:
        """Load on every rank. Returns the first rank's description of damage, or an empty string."""
        # Wait until all nodes see the checkpoint, so that a slow file system isn't mistaken for damage.
        if self._ranks.on_first((path / MANIFEST_NAME).exists):
            wait_until_all_see(self._ranks, path / MANIFEST_NAME)
        own_report = self._ranks.together(lambda: self._try(path, load))
        return next(filter(None, self._ranks.gather(own_report)), "")

    def _try(self, path: Path, load: Callable[[Checkpoint], None]) -> str:
        try:
            checkpoint = Checkpoint(path, self._ranks.rank, self._ranks.size, self._base_place)
            if not all(isinstance(checkpoint.values.get(key), dict) for key in ("trainer", "ranks/0")):
                raise DamagedCheckpoint(f"{checkpoint.folder}: lacks the trainer's state.")
            if checkpoint.base:  # a wrong base model isn't damage: earlier checkpoints would fail too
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
        """Rename damaged checkpoints, so that the user can inspect them but resuming and pruning ignore them."""
        for path in (self._folder.checkpoints / name for name in names):
            path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}"))

    def _write(
        self, step: int, state: CheckpointState, base: BaseRecord | None, best: BestScore | None, keep: bool
    ) -> None:
        def before_commit(checkpoint: Checkpoint) -> None:
            """Write the best weights and sync the step logs, which the checkpoint relies on, before it is committed."""
            if best:
                offer_best(self._folder, checkpoint, best, Adaptation(base=base, adapter=state.adapter))
            self._folder.sync_steps()

        path = self._folder.checkpoints / checkpoint_name(step)
        start = time.monotonic()
        write_checkpoint(path, state, self._writers, before_commit, keep, earlier=self._newest)
        if not keep:
            return
        self._seconds_to_write = time.monotonic() - start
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


@dataclass(frozen=True)
class ForkPoint:
    """Another run's checkpoint, and how the fork's config differs from that run's."""

    checkpoint: Path
    progress: Progress
    """The parent's, with the place in the fork's data."""
    changes: Collection[str]
    """Dotted keys."""
    takes_optimizer_state: bool
    has_same_validation: bool

    def load(
        self,
        saved: StateReader,
        wrapped: DdpWrappedModel,
        optimizer: torch.optim.Optimizer,
        scheduler: LearningRateScheduler,
    ) -> None:
        """Load the weights and the optimizer's state, but no setting that the fork changes. Doesn't communicate."""
        has_same_options = not self._changes("trainer.optimizer")
        has_same_rates = not (self._changes(*_DECIDE_RATES) or "trainer.optimizer" in self.changes)
        has_same_rates &= self.takes_optimizer_state

        # An option that the checkpoint's groups lack stays as the fork's config has set it.
        groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
        if has_same_options or has_same_rates:
            groups = [
                {key: value for key, value in group.items() if (has_same_rates if key in _RATES else has_same_options)}
                for group in saved.values[GROUPS]
            ]
        trimmed = StateReader(saved.tensors, saved.values | {GROUPS: groups})
        wrapped.load_checkpoint_state(trimmed, optimizer if self.takes_optimizer_state else None)

        if has_same_rates and (self.has_same_validation or not scheduler.follows_validations):
            with saved.decoding("trainer"):
                scheduler.load_state_dict(saved.value("trainer")["scheduler"])
        elif not scheduler.follows_validations:  # a schedule by epochs counts from the parent's first, too
            for _ in range(self.progress.epoch):
                scheduler.step(None)

    def _changes(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.changes)


@dataclass(frozen=True)
class Lineage:
    """What a trainer must know of its run, beyond its checkpoints."""

    fork_point: ForkPoint | None = None
    """Set while a fork has no checkpoint of its own."""
    extra_steps: int = 0
    """As in `ForkRecord`."""
    yardstick: int = 0
    """As in `RunRecord`."""


class _Trainer(TrainerView, Protocol):
    """The members of the trainer that `Saver` uses. It reads them at each use, since a callback may replace one."""

    accelerator: DdpAccelerator
    data_loader: DataLoader
    scaler: torch.amp.GradScaler | None
    scheduler: LearningRateScheduler
    callbacks: CallbackList
    metric_sums: MetricSums
    checkpointer: Checkpointer
    folder: RunFolder
    rollouts: Rollouts
    clock: Stopwatch
    seed: int

    @property
    def wants_to_stop(self) -> bool: ...


class Saver:
    """Saves and restores a trainer. In a checkpoint, the value `trainer` is shared and `ranks/N` is each rank's own."""

    def __init__(self, trainer: _Trainer, lineage: Lineage) -> None:
        self._trainer = trainer
        self._lineage = lineage
        self._restored: Path | None = None
        self.unscored_step: int | None = None
        """The step of the checkpoint that was restored, if the validation has changed since its scores."""
        self.is_current = False
        """Whether the newest checkpoint holds all that has happened."""
        self.has_ended = False
        """After training, the model may get other weights, such as the best, which must not be saved as the last."""
        self._exported_step: int | None = None
        """The step whose weights were last offered as the best, along with a checkpoint."""

    def save(self, export_best: bool = False) -> None:
        """Collective. Write a checkpoint; with `export_best`, also offer its weights as the run's best."""
        trainer = self._trainer
        best = self._best_score() if export_best else None
        with trainer.clock("checkpoint"):
            trainer.checkpointer.save(trainer.progress.step, self._capture(), best)
        self.is_current = True
        if export_best:
            self._exported_step = trainer.progress.step

    def export_best(self) -> None:
        """Collective. Offer the current weights as the run's best, without a checkpoint."""
        trainer = self._trainer
        with trainer.clock("checkpoint"):
            weights = trainer.wrapped.checkpoint_state()
            trainer.checkpointer.save(trainer.progress.step, weights, self._best_score(), keep=False)

    def save_last(self, will_validate: bool) -> None:
        """Collective. Save at the end of a run. Without a validation, its last weights are its best."""
        progress = self._trainer.progress
        needs_best = not will_validate and progress.best_epoch is None and self._exported_step != progress.step
        if self._trainer.checkpointer.is_enabled and not self.is_current:
            self.save(export_best=needs_best)
        elif needs_best:
            self.export_best()

    def restore(self) -> bool:
        """Collective. Load the newest readable checkpoint into the trainer. Return whether the run has one.

        A fork without one loads its parent's.
        """
        self.seed_generators()
        self.is_current = self.has_ended = False
        checkpointer = self._trainer.checkpointer
        fork = self._lineage.fork_point
        if fork and not self._trainer.ranks.on_first(self._trainer.folder.has_checkpoint):
            checkpointer.load_from(fork.checkpoint, partial(self._load_fork, fork))
            return True
        self._restored = checkpointer.restore(self._load)
        if self._restored:
            logger.info("Resumed from %s.", self._restored)
        self.is_current = self._restored is not None
        return self.is_current

    def save_new_fork(self) -> None:
        """Collective, after `restore`. Save a fork that has loaded its parent's checkpoint, so that it stands alone."""
        trainer = self._trainer
        if self._lineage.fork_point and self._restored is None and trainer.checkpointer.is_enabled:
            self.save()
            trainer.checkpointer.wait()
            trainer.clock.lap()  # the first step's time starts here

    def rescore_best(self, validate: Callable[[], tuple[float, dict[str, Any]]] | None) -> None:
        """Collective, after `restore`. If the validation has changed, give the best weights their score under the new.

        `validate` returns the score and the metrics of the model's weights. It is `None` if there is no validation now.
        """
        trainer, yardstick = self._trainer, self._lineage.yardstick
        path = trainer.folder.best
        found = yardstick and trainer.ranks.on_first(lambda: (score := BestScore.of_file(path)) and asdict(score))
        if not found:
            return
        best = BestScore(**found)
        if best.yardstick != yardstick and validate and self._restored:
            logger.info("The validation has changed, so the best weights, of step %d, are scored again.", best.step)
            trainer.ranks.together(lambda: load_best_weights(trainer.folder, trainer.model, trainer.wrapped))
            score, metrics = validate()
            best = replace(best, score=score, metrics=metrics, yardstick=yardstick)
            trainer.checkpointer.save(best.step, trainer.wrapped.checkpoint_state(), best, keep=False)
            trainer.checkpointer.wait()
            trainer.checkpointer.load_from(self._restored, trainer.wrapped.load_checkpoint_state)
        if best.yardstick != yardstick:
            kept = trainer.ranks.on_first(lambda: outputs.set_aside(path).name)
            logger.warning("The weights in %s were chosen by another validation. They are kept as %s.", path, kept)
        elif self.unscored_step is not None and best.score is not None:
            progress = trainer.progress
            progress.best_epoch, progress.best_step = best.epoch or 0, best.step
            progress.best_score, progress.best_metrics = best.score, best.metrics

    def seed_generators(self, *when: int) -> None:
        """Seed the RNGs so that ranks with different rows, or different layers, draw different numbers."""
        seed_all(derive_seed(self._trainer.seed, self._rng_rank(), *when))

    def _capture(self) -> CheckpointState:
        """Collective. Return this rank's part of a checkpoint."""
        trainer = self._trainer
        state = trainer.wrapped.checkpoint_state(trainer.optimizer)
        shared = {
            "progress": asdict(trainer.progress),
            "tally": trainer.metric_sums.state_dict(),
            "scheduler": trainer.scheduler.state_dict(),
            "scaler": trainer.scaler.state_dict() if trainer.scaler else None,
            "total_steps": trainer.total_steps,
            "examples": trainer.data_loader.order.size,
            "accelerator": trainer.accelerator.registered_name(),
            "yardstick": self._lineage.yardstick,
        }
        if trainer.ranks.rank == 0:
            state.add_value("trainer", shared)
            if (samples := trainer.rollouts.state()) is not None:
                state.add_value("samples", samples)
        own: dict[str, Any] = {
            "random": random_state(trainer.wrapped.device),
            "callbacks": trainer.callbacks.state_dict(),
        }
        if trainer.wants_to_stop:
            own["stopped_in"] = _command_id()
        state.add_value(f"ranks/{trainer.ranks.rank}", own)
        return state

    def _load(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint. Doesn't communicate, since another rank's read may fail."""
        trainer = self._trainer
        with checkpoint.decoding("trainer"):
            shared = checkpoint.value("trainer")
            _check_examples(trainer.data_loader, shared["examples"])
            trainer.progress = Progress(**shared["progress"])
            trainer.metric_sums = MetricSums.restored(shared["tally"])
            saved_total = shared["total_steps"]
        self.unscored_step = None
        if shared.get("yardstick", 0) != self._lineage.yardstick:
            trainer.progress = _without_scores(trainer.progress)
            self.unscored_step = trainer.progress.step
        trainer.wrapped.load_checkpoint_state(checkpoint, trainer.optimizer)
        with checkpoint.decoding("trainer"):
            trainer.scheduler.load_state_dict(shared["scheduler"])
            if trainer.scaler and shared["scaler"]:
                trainer.scaler.load_state_dict(shared["scaler"])
        if trainer.scheduler.needs_total_steps and saved_total != trainer.total_steps:
            change = f"from {saved_total} to {trainer.total_steps} steps"
            logger.warning("The run's length changes %s, which stretches its learning-rate schedule.", change)
        self._load_rank_state(checkpoint)

    def _load_fork(self, fork: ForkPoint, checkpoint: Checkpoint) -> None:
        """Load the parent's checkpoint, without its scores: a fork has its own best weights. Doesn't communicate."""
        trainer = self._trainer
        trainer.progress = _without_scores(fork.progress)
        with checkpoint.decoding("trainer"):
            shared = checkpoint.value("trainer")
            if trainer.progress.step_in_epoch:
                trainer.metric_sums = MetricSums.restored(shared["tally"])
            if trainer.scaler and shared["scaler"]:
                trainer.scaler.load_state_dict(shared["scaler"])
        fork.load(checkpoint, trainer.wrapped, trainer.optimizer, trainer.scheduler)
        self._load_rank_state(checkpoint, fork)

    def _load_rank_state(self, checkpoint: Checkpoint, fork: ForkPoint | None = None) -> None:
        trainer = self._trainer
        trainer.rollouts.load_state(checkpoint.value("samples"))

        # With another world size, all ranks take rank 0's callbacks, and reseed.
        is_same_count = checkpoint.manifest.world_size == trainer.ranks.size
        name = f"ranks/{trainer.ranks.rank if is_same_count else 0}"
        with checkpoint.decoding(name):
            callbacks = checkpoint.value(name)["callbacks"]
            stopped_in = checkpoint.value(name).get("stopped_in")
        # A fork is a run of its own to a tracker too, and must not write into its parent's.
        trainer.callbacks.load_state_dict(callbacks, with_reporters=fork is None)
        if stopped_in and stopped_in == _command_id():  # a restart ends where the run was ending; a new command goes on
            trainer.request_stop()
        self.seed_generators(trainer.progress.step)
        if is_same_count and not (fork and "random_seed" in fork.changes):
            name = f"ranks/{self._rng_rank()}"
            with checkpoint.decoding(name):
                set_random_state(trainer.wrapped.device, checkpoint.value(name)["random"])

    def _best_score(self) -> BestScore:
        """Return the score of the current weights, which are the best so far."""
        progress = self._trainer.progress
        epoch = progress.latest_epoch if progress.best_epoch is None else progress.best_epoch
        return BestScore(progress.step, progress.best_score, epoch, progress.best_metrics, self._lineage.yardstick)

    def _rng_rank(self) -> int:
        """Return the rank whose RNG stream this one uses. Tensor- and context-parallel peers must share one."""
        return self._trainer.ranks.rank - self._trainer.wrapped.arrange_ranks().index("context", "tensor")


def _command_id() -> str:
    job = current_job()
    return job.attempt.command_id if job else ""


def _check_examples(loader: DataLoader, saved: int | None) -> None:
    size = loader.order.size
    if None not in (size, saved) and size != saved:
        raise ConfigurationError(
            f"{loader.path}: has {size} examples, but had {saved} when the run was saved, "
            "so its place in the data is lost. To go on with the new data, fork the run with --from."
        )


def _without_scores(progress: Progress) -> Progress:
    return replace(
        progress,
        latest={split: metrics for split, metrics in progress.latest.items() if split != "validation"},
        best_epoch=None,
        best_step=None,
        best_score=None,
        best_metrics={},
        validations_since_best=0,
    )
