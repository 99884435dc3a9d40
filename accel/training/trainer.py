"""The training loop. It never asks which backend it runs."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.cluster.signals import StopRequest, stop_requests
from accel.common.blueprint import SectionError
from accel.common.errors import ConfigurationError, Preempted, TrainingError
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader, Step
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.training.callback_list import CallbackList
from accel.training.checkpointer import Checkpointer
from accel.training.figures import run_metrics
from accel.training.generation import DEFAULT_NEW_TOKENS, generate_during_training
from accel.training.numerics import numerics
from accel.training.progress import Progress
from accel.training.run_folder import RunFolder
from accel.training.run_state import RunState
from accel.training.saving import Saver
from accel.training.settings import TrainerSettings
from accel.training.steps import Outcome, StepRunner, find_example
from accel.training.tally import Tally
from accel.training.timing import StepProfiler, Stopwatch
from accel.training.updates import Diverged, Updater
from accel.training.validation import Validation, check_metric_names, score_of
from accel.training.wrapping import load_initial_weights, prepare_for_training

logger = logging.getLogger(__name__)


@dataclass
class _StopState:
    signal: StopRequest = field(default_factory=StopRequest)
    is_wanted: bool = False
    """By a callback on this rank."""
    is_agreed: bool = False
    """Among all ranks."""


class GradientDescentTrainer:
    """Constructing it and calling its methods are collective, except `request_stop`."""

    def __init__(
        self,
        model: Model,
        data_loader: DataLoader,
        serialization_dir: str | os.PathLike[str],
        settings: TrainerSettings | None = None,
        *,
        ddp_accelerator: DdpAccelerator | None = None,
        validation_data_loader: DataLoader | None = None,
        seed: int = 13370,
        decisions: dict[str, Any] | None = None,
    ) -> None:
        self.settings = settings = settings or TrainerSettings()
        if settings.validate_every_num_batches and not validation_data_loader:
            raise SectionError(("trainer", "validate_every_num_batches"), "needs a validation_data_path.")
        self.data_loader = data_loader
        self.validation_data_loader = validation_data_loader
        self.seed = seed
        self.ranks = Ranks()
        self.folder = RunFolder(serialization_dir)
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.accelerator = ddp_accelerator or DdpAccelerator.from_config({})

        example = find_example(model, data_loader, self.ranks.size)
        with numerics(settings):
            prepared = prepare_for_training(model, self.accelerator, settings, data_loader, example, decisions, seed)
        self.model = prepared.model
        self.wrapped = prepared.wrapped
        self._modes = prepared.modes
        self._arithmetic = prepared.arithmetic
        if (source := settings.initial_weights) and not self.ranks.on_first(self.folder.has_checkpoint):
            self.ranks.together(lambda: load_initial_weights(self.model, self.wrapped, source))

        self.optimizer = self.wrapped.build_optimizer(settings.optimizer.build)
        is_scaled = self.wrapped.options.amp_dtype == torch.float16 and settings.grad_scaling
        self.scaler = self.wrapped.init_grad_scaler() if is_scaled else None
        self.total_steps = settings.total_steps(data_loader.steps_per_epoch)
        self.scheduler = settings.build_scheduler(self.optimizer, self.total_steps)
        self.callbacks = CallbackList(self, settings, self.folder.path)
        self.checkpointer = Checkpointer(self.folder, settings.checkpointer, self.model, self.wrapped)
        self.progress = Progress()
        self.tally = Tally()
        self.clock = Stopwatch()
        self.should_validate = True
        """A callback may turn this off, on every rank, to skip the coming epoch's validation."""

        self._runner = StepRunner(self.model, self.wrapped, prepared.example, self.clock, prepared.step_plan, seed)
        for loader in self._loaders():
            loader.follow_limit(data_loader)
            self._runner.distribute(loader, self._arithmetic)
        self._profiler = StepProfiler(settings.profile, self.folder.path / "profile" / f"rank-{self.ranks.rank}.json")
        self._stop = _StopState()
        self._saves = Saver(self.checkpointer, self._state, self.clock)
        self._metrics: dict[str, Any] = {}

    def request_stop(self) -> None:
        """End training after this step, on all ranks. Any one rank may call it."""
        self._stop.is_wanted = True

    def train(self) -> dict[str, Any]:
        """Train, from the folder's newest checkpoint if it has one, and return the metrics."""
        with stop_requests() as self._stop.signal, numerics(self.settings):
            self._resume()
            try:
                self.callbacks.notify("on_start")
                self._check_validation_metric()
                self._validate_if_due()  # a signal may have cut it short
                self._agree_on_next()
                while not self._is_finished():
                    if not self.progress.epoch_is_read:
                        self._train_epoch()
                    if self.progress.epoch_is_read:
                        self._end_epoch()
                self._finish()
                self._saves.has_ended = True
            finally:
                self._profiler.close()
                for loader in self._loaders():
                    loader.close()
                self.callbacks.notify("on_end", metrics=self._metrics, epoch=self.progress.latest_epoch)
        return self._metrics

    def evaluate(self, loader: DataLoader) -> dict[str, Any]:
        """The metrics of the current weights over all of the loader's examples, each counted once."""
        if loader is not self.validation_data_loader:
            loader.follow_limit(self.data_loader)
            self._runner.distribute(loader, self._arithmetic)
        tally = Tally()
        is_signalled = False
        with self._evaluating():
            for number, step in enumerate(loader.steps(), 1):
                outcome = self._runner.evaluate(step)
                tally.add(outcome.loss, outcome.weight, outcome.counts)
                self.callbacks.on_batch(step, outcome, {"loss": tally.mean_loss}, number, is_training=False)
                is_signalled = self.ranks.any(bool(self._stop.signal.signal_number))
                if is_signalled:
                    break
        if is_signalled and self._saves.has_ended:
            raise Preempted("Stopped by a signal in an evaluation, after training had ended.")
        if is_signalled:
            self._save_and_leave()
        return tally.metrics(self.model)

    def generate(
        self, prompts: Sequence[Any], max_new_tokens: int = DEFAULT_NEW_TOKENS, keep_sharded: bool = False
    ) -> list[str]:
        """Collective. The greedy answer to each of the first rank's prompts, which are texts or lists of messages.

        Each rank gathers the whole model for it. `keep_sharded` is slower, and is for a model too large for that.
        """
        with self.clock("validation"), numerics(self.settings):
            reader = self.data_loader.reader
            return generate_during_training(self.wrapped, reader, prompts, max_new_tokens, keep_sharded)

    def run_step(self, step: Step, updater: Updater) -> Outcome:
        """One step outside `train`, of which nothing is recorded."""
        return self._runner.train(step, updater)

    def seed_generators(self, *when: int) -> None:
        """Without `when`, as at the start of a run."""
        self._state().seed_generators(*when)

    # Setting up.

    def _loaders(self) -> list[DataLoader]:
        return [loader for loader in (self.data_loader, self.validation_data_loader) if loader]

    def _check_validation_metric(self) -> None:
        """A misspelt name shouldn't wait for the end of an epoch to show."""
        if self.validation_data_loader and self.progress.best_score is None:
            with self._evaluating():
                check_metric_names(self.model, self._runner, self.validation_data_loader, self.settings.signed_metrics)
            self.clock.lap()  # the first step's time starts here

    # Steps.

    def _is_finished(self) -> bool:
        if self.progress.epoch_is_read:  # its validation is still to come
            return False
        return (
            self._stop.is_agreed
            or self._is_out_of_patience()
            or self.progress.step >= (self.settings.max_steps or math.inf)
            or self.progress.epoch >= (self.settings.epoch_limit or math.inf)
        )

    def _is_out_of_patience(self) -> bool:
        return self.progress.validations_since_best >= (self.settings.patience or math.inf)

    def _train_epoch(self) -> None:
        self._modes.train(self.wrapped.model)
        steps = self.data_loader.steps(self.progress.position, self.progress.step_in_epoch)
        for step in self.clock.iterate(steps, "data"):
            self._train_step(step)
            self._validate_if_due()
            is_save_due = self._agree_on_next()
            is_saved_with_epoch = step.ends_epoch and self.checkpointer.settings.save_completed_epochs
            if is_save_due and not is_saved_with_epoch:
                self._save()
            if self._is_finished():
                break

    def _train_step(self, step: Step) -> None:
        self._profiler.before_step()
        if not self.wrapped.model.training:  # it has been evaluated since the last step
            self._modes.train(self.wrapped.model)
        self.scheduler.step_batch(self.progress.step + 1)
        updater = Updater(self.wrapped, self.optimizer, self.scaler, self.settings)
        try:
            outcome = self._runner.train(step, updater)
        except Diverged as cause:
            self.checkpointer.wait()
            raise TrainingError(
                f"Step {self.progress.step + 1}: {cause}, so training stops. The checkpoints from before it are kept. "
                "Try a lower learning rate, a warm-up, or trainer.grad_norm."
            ) from None
        self._saves.is_current = False
        self.progress.advance(step, outcome.work)
        self._record_step(step, outcome)

    def _record_step(self, step: Step, outcome: Outcome) -> None:
        self.tally.add(outcome.loss, outcome.weight, outcome.counts)
        line = {
            "step": self.progress.step,
            "epoch": self.progress.epoch,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": self.optimizer.param_groups[-1]["lr"],
            "tokens": step.tokens,
            "seconds": self.clock.lap(),
        }
        if self.ranks.rank == 0:
            self.folder.append_step(line)
        running = line | {"loss": self.tally.mean_loss}
        self.callbacks.on_batch(step, outcome, running, self.progress.step_in_epoch, is_training=True)

    def _agree_on_next(self) -> bool:
        """What one rank has heard or wants holds for all. Returns whether a checkpoint is due."""
        with self.clock("communication"):
            is_signalled = bool(self._stop.signal.signal_number)
            wishes = [is_signalled, self._stop.is_wanted, self.checkpointer.is_due(self.progress.step)]
            is_signalled, self._stop.is_agreed, is_save_due = map(bool, self.ranks.sum(wishes))
        if is_signalled:
            self._save_and_leave()
        return is_save_due

    # Validation, and the ends of epochs and of the run.

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Later steps draw the random numbers that they would without the block."""
        with self.clock("validation"), preserved_randomness(self.wrapped.device), numerics(self.settings):
            self.wrapped.model.eval()
            self.wrapped.sync_buffers()
            yield

    def _validate(self, loader: DataLoader) -> Validation:
        """Score the current weights, and note whether they are the best so far."""
        metrics = self.evaluate(loader)
        try:
            score = score_of(metrics, self.settings.signed_metrics)
        except ConfigurationError:  # a metric that has come and gone shouldn't cost the steps since the last save
            self._save()
            self.checkpointer.wait()
            raise
        is_best = self.progress.record_validation(score, metrics)
        self.callbacks.notify("on_validation", metrics=metrics)
        return Validation(metrics, score, is_best)

    def _validate_if_due(self) -> None:
        """By `validate_every_num_batches`."""
        progress = self.progress
        interval = self.settings.validate_every_num_batches
        if not interval or progress.step % interval or progress.validated_step == progress.step:
            return
        if self.validation_data_loader and self.should_validate:
            validation = self._validate(self.validation_data_loader)
            progress.latest["validation"] = validation.metrics
            if self.scheduler.follows_validations:
                self.scheduler.step(validation.score)
            if self.ranks.rank == 0:
                self.folder.append_validation({"step": progress.step, **validation.metrics})
            if validation.is_best:
                self._saves.export_best(progress)
            self.clock.lap()  # the next step's time starts here
        progress.validated_step = progress.step
        self._saves.is_current = False

    def _end_epoch(self) -> None:
        progress = self.progress
        epoch = progress.epoch
        latest = {"training": self.tally.metrics(self.model)}
        is_last = epoch + 1 == self.settings.epoch_limit or progress.step == self.settings.max_steps
        validation = None
        if self.settings.validate_every_num_batches:
            latest = progress.latest | latest
        elif self.validation_data_loader and (self.should_validate or is_last):
            validation = self._validate(self.validation_data_loader)
            latest["validation"] = validation.metrics
        self.scheduler.step(validation.score if validation else None)

        progress.latest = latest
        progress.start_next_epoch()
        self.tally = Tally()
        self._saves.is_current = False
        self._write_metrics(epoch)
        self.callbacks.notify("on_epoch", metrics=self._metrics, epoch=epoch)

        is_best = validation is not None and validation.is_best
        if self.checkpointer.settings.save_completed_epochs:
            ends_unvalidated = self._is_finished() and progress.best_epoch is None
            self._save(export_best=is_best or ends_unvalidated)
        elif is_best:
            self._saves.export_best(progress)
        self._agree_on_next()

    def _finish(self) -> None:
        """Stopping in mid-epoch is no end of epoch: the checkpoint is saved first, and validation changes nothing."""
        progress = self.progress
        self._saves.save_last(progress, self.tally)
        self._measure_last_weights()
        if self._is_out_of_patience():
            is_by_steps = self.settings.validate_every_num_batches
            since = f"step {progress.best_step}" if is_by_steps else f"epoch {progress.best_epoch}"
            logger.info("Stopping early: the score has not improved since %s.", since)
        with self.clock("checkpoint"):
            self.checkpointer.wait()
        self._write_metrics()
        logger.info("%s", self.clock.report(self._metrics["padding_share"]))

    def _measure_last_weights(self) -> None:
        """For `metrics.json` alone, so that a run which is later made longer goes on as if it had never stopped."""
        progress = self.progress
        if progress.step_in_epoch:
            progress.latest["training"] = self.tally.metrics(self.model)
        if self.settings.validate_every_num_batches:
            is_validated = progress.validated_step == progress.step and self.should_validate
        else:
            is_validated = not progress.step_in_epoch
        if self.validation_data_loader and not is_validated:
            progress.latest["validation"] = self.evaluate(self.validation_data_loader)

    def _write_metrics(self, epoch: int | None = None) -> None:
        metrics = run_metrics(self.progress, self._arithmetic, self.wrapped, self.accelerator.registered_name())
        self._metrics = self.ranks.broadcast(metrics)
        if self.ranks.rank == 0:
            self.folder.write_metrics(metrics, epoch)

    # Saving and resuming.

    def _state(self) -> RunState:
        return RunState(
            wrapped=self.wrapped,
            optimizer=self.optimizer,
            scaler=self.scaler,
            scheduler=self.scheduler,
            callbacks=self.callbacks,
            loader=self.data_loader,
            total_steps=self.total_steps,
            accelerator_name=self.accelerator.registered_name(),
            seed=self.seed,
        )

    def _save(self, export_best: bool = False) -> None:
        self._saves.save(self.progress, self.tally, export_best)

    def _save_and_leave(self) -> None:
        if not self._saves.is_current:
            self._save()
        self.checkpointer.wait()
        self._write_metrics()
        raise Preempted(
            f"Stopped by a signal, with a checkpoint at step {self.progress.step}. Pass --recover to go on."
        )

    def _resume(self) -> None:
        if restored := self._saves.restore():
            self.progress, self.tally = restored
        if self.ranks.rank == 0:
            self.folder.cut_steps(self.progress.step)
            self.folder.cut_validations(self.progress.validated_step)
        self.clock.start(self.progress.seconds)
