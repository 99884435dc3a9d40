"""The training loop. It never asks which backend it runs."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch

from accel.backends.accelerator import DdpAccelerator
from accel.cluster.signals import StopRequest, stop_requests
from accel.common.config.blueprint import SectionError
from accel.common.errors import AccelError, ConfigurationError, PassTooLarge, Preempted, TrainingError
from accel.common.randomness import preserved_randomness, random_state, set_random_state
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader, Step
from accel.data.rollouts import TrainerState
from accel.model import Model
from accel.parallel.expert.load import ExpertLoad
from accel.training.best_weights import BestScore
from accel.training.callbacks.base import CallbackList
from accel.training.checkpointer import Checkpointer, Lineage, Saver
from accel.training.generation import DEFAULT_NEW_TOKENS, generate_during_training
from accel.training.out_of_memory import MemoryGuard, Phase
from accel.training.prepare import check_patterns, prepare_for_training, resolve_settings
from accel.training.progress import MetricSums, Progress
from accel.training.run_folder import RunFolder
from accel.training.settings import TrainerSettings, numerics
from accel.training.steps import Diverged, Outcome, StepRunner, Updater, find_example
from accel.training.stored_weights import load_initial_weights
from accel.training.throughput import StepProfiler, Stopwatch, run_metrics
from accel.training.validation import Loaders, SetSums, Validation, Validator, as_sets, score_of

logger = logging.getLogger(__name__)


@dataclass
class _StopState:
    signal: StopRequest = field(default_factory=StopRequest)
    is_wanted: bool = False
    """Whether a callback on this rank has asked to stop."""
    is_agreed: bool = False
    """Whether any rank has asked to stop, as of the last exchange."""


class _Signalled(Exception):
    """Leaves an evaluation, on all ranks at once."""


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
        validation_data_loader: DataLoader | Loaders | None = None,
        seed: int = 13370,
        decisions: dict[str, Any] | None = None,
        lineage: Lineage = Lineage(),  # noqa: B008
    ) -> None:
        self.accelerator = ddp_accelerator or DdpAccelerator.from_config({})
        settings = resolve_settings(settings or TrainerSettings(), self.accelerator)
        self.settings = settings = replace(
            settings, validation_metric=settings.validation_metric or model.default_validation_metric
        )
        if settings.validate_every_num_batches and not validation_data_loader:
            raise SectionError(("trainer", "validate_every_num_batches"), "needs a validation_data_path.")
        self.data_loader = data_loader
        self.validation_data_loader = validation_data_loader
        self.seed = seed
        self.ranks = Ranks()
        self.folder = RunFolder(serialization_dir)
        self.folder.path.mkdir(parents=True, exist_ok=True)

        is_resumed = self.ranks.on_first(self.folder.has_checkpoint)
        if not is_resumed:
            check_patterns(model, settings)
        self._expert_load = ExpertLoad(model)
        self._memory = MemoryGuard(self.folder, decisions)
        with self._memory.starting_up(data_loader), self._numerics():
            example = find_example(model, data_loader, self.ranks.size)
            prepared = prepare_for_training(model, self.accelerator, settings, data_loader, example, decisions, seed)
        self.model = prepared.model
        self.wrapped = prepared.wrapped
        self._modes = prepared.modes
        self._flops_per_token = prepared.flops_per_token
        if (source := settings.initial_weights) and not (is_resumed or lineage.fork_point):
            self.ranks.together(lambda: load_initial_weights(self.model, self.wrapped, source))

        self.optimizer = self.wrapped.build_optimizer(settings.optimizer.build)
        is_scaled = self.wrapped.options.amp_dtype == torch.float16 and settings.grad_scaling
        self.scaler = self.wrapped.init_grad_scaler() if is_scaled else None
        self.total_steps = settings.total_steps(data_loader.steps_per_epoch, lineage.extra_steps)
        self.scheduler = settings.build_scheduler(self.optimizer, self.total_steps)
        self.callbacks = CallbackList(
            self, settings.callbacks or [], str(self.folder.path), settings.enable_default_callbacks
        )
        self.checkpointer = Checkpointer(self.folder, settings.checkpointer, self.model, self.wrapped)
        self.progress = Progress()
        self.metric_sums = MetricSums()
        self.clock = Stopwatch()
        self.should_validate = True
        """A callback may turn this off, on every rank, to skip the coming epoch's validation."""

        self._runner = StepRunner(self.model, self.wrapped, prepared.example, self.clock, prepared.step_plan, seed)
        self.rollouts = self._runner.rollouts
        self._validator = Validator(self.model, self.wrapped, as_sets(validation_data_loader), settings)
        if self._runner.reason_for_one_microbatch():
            data_loader.memory_limit = None  # it was for the trial passes alone
        for loader in self._loaders():
            self._distribute(loader)
        self._profiler = StepProfiler(settings.profile, self.folder.path / "profile" / f"rank-{self.ranks.rank}.json")
        self._stop = _StopState()
        self._saver = Saver(self, lineage)
        self._metrics: dict[str, Any] = {}
        self._validated_step: int | None = None
        self._has_updated = False

    def request_stop(self) -> None:
        """End training after this step, on all ranks. Any one rank may call it."""
        self._stop.is_wanted = True

    @property
    def wants_to_stop(self) -> bool:
        """Whether this rank has called `request_stop`."""
        return self._stop.is_wanted

    def train(self, after_checks: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Train, from the folder's newest checkpoint if it has one, and return the metrics.

        `after_checks` is called once the start-up checks have passed, before any weights are written.
        """
        with stop_requests() as self._stop.signal, self._numerics():
            self._resume()
            try:
                self.callbacks.notify("on_start")
                self._check_validation_metric()
                after_checks()
                self._saver.save_new_fork()
                self._saver.rescore_best(self._score if self.validation_data_loader else None)
                self._validate_if_due()  # a signal may have cut it short
                self._agree_on_next()
                while not self._is_finished():
                    if not self.progress.epoch_is_read:
                        self._train_epoch()
                    if self.progress.epoch_is_read:
                        self._end_epoch()
                self._finish()
                self._saver.has_ended = True
            finally:
                self._profiler.close()
                for loader in self._loaders():
                    loader.close()
                self.callbacks.notify("on_end", metrics=self._metrics, epoch=self.progress.latest_epoch)
        return self._metrics

    def evaluate(self, loader: DataLoader | Loaders) -> dict[str, Any]:
        """The metrics of the current weights over all examples of a loader, or of named ones, each counted once."""
        loaders = as_sets(loader)
        for each in loaders.values():
            if each not in self._validator.loaders.values():
                self._distribute(each)
        return self._evaluate(loaders, is_own_validation=False)

    def _evaluate(self, loaders: Loaders, is_own_validation: bool) -> dict[str, Any]:
        """A resumed run repeats its own validation, so a long one may save a checkpoint on its way."""
        sums = SetSums(loaders)
        generators = random_state(self.wrapped.device)

        def save_if_old() -> None:
            if is_own_validation and not self._saver.is_current and self.ranks.any(self.checkpointer.is_due_by_time()):
                with preserved_randomness(self.wrapped.device):
                    set_random_state(self.wrapped.device, generators)  # those that training goes on from
                    self._saver.save()

        def leave_if_signalled() -> None:
            if self.ranks.any(bool(self._stop.signal.signal_number)):
                raise _Signalled

        save_if_old()
        with suppress(_Signalled), self._evaluating():
            steps = ((name, *run) for name, loader in loaders.items() for run in self._evaluated_steps(loader))
            for number, (name, step, outcome) in enumerate(steps, 1):
                sums.add(name, outcome)
                self._on_batch(step, outcome, {"loss": sums.mean_loss}, number, is_training=False)
                leave_if_signalled()
                save_if_old()
            return sums.metrics(self.model, self._validator.score_answers(loaders, leave_if_signalled))
        if self._saver.has_ended:
            raise Preempted("Stopped by a signal in an evaluation, after training had ended.")
        return self._save_and_leave()

    def generate(
        self, prompts: Sequence[Any], max_new_tokens: int = DEFAULT_NEW_TOKENS, keep_sharded: bool = False
    ) -> list[str]:
        """Collective. The greedy answer to each of the first rank's prompts, which are texts or lists of messages.

        A sharded model is gathered for it if that fits well. With `keep_sharded`, which is slower, it never is.
        """
        with self.clock("validation"), self._numerics():
            reader = self.data_loader.reader
            return generate_during_training(self.wrapped, reader, prompts, max_new_tokens, keep_sharded)

    def run_step(self, step: Step, updater: Updater) -> Outcome:
        """One step outside `train`, of which nothing is recorded."""
        return self._runner.train(step, updater)

    def seed_generators(self, *when: int) -> None:
        """Without `when`, as at the start of a run."""
        self._saver.seed_generators(*when)

    # Setting up.

    def _numerics(self) -> AbstractContextManager[None]:
        return numerics(self.settings, self.accelerator.device)

    def _loaders(self) -> list[DataLoader]:
        return [self.data_loader, *self._validator.loaders.values()]

    def _distribute(self, loader: DataLoader) -> None:
        if loader is not self.data_loader:
            loader.follow_limit(self.data_loader)
            self._memory.limit(loader, "validation")
        self._runner.distribute(loader, self._flops_per_token)

    def _check_validation_metric(self) -> None:
        """Check the metric names now, so that a misspelt one doesn't show only at the end of an epoch."""
        if self.validation_data_loader:
            with self._evaluating():
                self._validator.check_names(
                    lambda loader: (outcome for _, outcome in self._evaluated_steps(loader)),
                    has_been_scored=self.progress.best_score is not None,
                )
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
                self._saver.save()
            if self._is_finished():
                break

    def _train_step(self, step: Step) -> None:
        self._profiler.before_step()
        step = self._rolled_out(step, "training")
        self._expert_load.before_step()
        if not self.wrapped.model.training:  # it has been evaluated since the last step
            self._modes.train(self.wrapped.model)
        self.scheduler.step_batch(self.progress.step + 1)
        updater = Updater(self.wrapped, self.optimizer, self.scaler, self.settings)
        try:
            passes = partial(self._runner.train, updater=updater)
            step, outcome = self._within_memory(passes, self.data_loader, step, "training", self.progress.step + 1)
        except Diverged as cause:
            self.checkpointer.wait()
            raise TrainingError(
                f"Step {self.progress.step + 1}: {cause}, so training stops. The checkpoints from before it are kept. "
                "Try a lower learning rate, a warm-up, or trainer.grad_norm."
            ) from None
        self._saver.is_current = False
        self._has_updated |= outcome.loss is not None
        self.progress.advance(step, outcome.work)
        self._record_step(step, outcome)

    def _evaluated_steps(self, loader: DataLoader) -> Iterator[tuple[Step, Outcome]]:
        for step in loader.steps():
            step = self._rolled_out(step, "validation")
            yield self._within_memory(self._runner.evaluate, loader, step, "validation", self.progress.step)

    def _rolled_out(self, step: Step, phase: Phase) -> Step:
        """Sample first, if the model trains on its own samples: a step that is repeated for memory then keeps them."""
        epoch = self.progress.epoch + self.progress.step_in_epoch / (self.data_loader.steps_per_epoch or math.inf)
        state = TrainerState(self.progress.step, self.total_steps, epoch)
        try:
            return self._memory.roll_out(self._runner, step, state, phase)
        except AccelError:
            self.checkpointer.wait()  # the run goes on from it, after a restart or once the reward is corrected
            raise

    def _within_memory(
        self, passes: Callable[[Step], Outcome], loader: DataLoader, step: Step, phase: Phase, number: int
    ) -> tuple[Step, Outcome]:
        try:
            return self._memory.run(self._runner, passes, loader, step, phase, number)
        except PassTooLarge:
            self.checkpointer.wait()  # the restart goes on from it
            raise

    def _record_step(self, step: Step, outcome: Outcome) -> None:
        self.metric_sums.add(outcome.loss, outcome.weight, outcome.counts)
        # The loss of samples says little, so their metrics are shown for each step.
        of_samples = MetricSums(counts=outcome.counts).metrics(self.model) if step.groups else {}
        line = {
            "step": self.progress.step,
            "epoch": self.progress.epoch,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": self.optimizer.param_groups[-1]["lr"],
            "tokens": step.tokens,
            **{name: value for name, value in of_samples.items() if name != "loss"},
            **self._expert_load.after_step(),
            "seconds": self.clock.lap(),
        }
        if self.ranks.rank == 0:
            self.folder.step_log.append(line)
            for sample in self.rollouts.sample_lines(step, self.progress.step):
                self.folder.sample_log.append(sample)
        running = line | {"loss": self.metric_sums.mean_loss}
        self._on_batch(step, outcome, running, self.progress.step_in_epoch, is_training=True)

    def _on_batch(self, step: Step, outcome: Outcome, metrics: dict[str, Any], number: int, is_training: bool) -> None:
        self.callbacks.notify(
            "on_batch",
            batch_inputs=step.batches,
            batch_outputs=outcome.outputs,
            batch_metrics=metrics | {"batch_loss": outcome.loss},
            epoch=self.progress.epoch,
            batch_number=number,
            is_training=is_training,
            batch_grad_norm=metrics.get("grad_norm"),
        )

    def _agree_on_next(self) -> bool:
        """Share signals, stop requests and due saves: one rank's holds for all. Returns whether a checkpoint is due."""
        with self.clock("communication"):
            is_signalled = bool(self._stop.signal.signal_number)
            # If the step that ran out of memory does so again, the steps before it need not be run a third time.
            is_before_failure = self.checkpointer.is_enabled and self._memory.lessons.step == self.progress.step + 1
            is_save_due = self.checkpointer.is_due(self.progress.step) or is_before_failure
            flags = [is_signalled, self._stop.is_wanted, is_save_due]
            is_signalled, self._stop.is_agreed, is_save_due = map(bool, self.ranks.sum(flags))
        if is_signalled:
            self._save_and_leave()
        return is_save_due

    # Validation, and the ends of epochs and of the run.

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Switch to evaluation mode, preserving the RNG state for later training steps."""
        with self.clock("validation"), preserved_randomness(self.wrapped.device), self._numerics():
            self.wrapped.model.eval()
            self.wrapped.sync_buffers()
            yield

    def _score(self) -> tuple[float, dict[str, Any]]:
        """Return the score and the metrics of the model's weights, and record nothing."""
        metrics = self._evaluate(self._validator.loaders, is_own_validation=False)
        self.clock.lap()  # the next step's time starts here
        return score_of(metrics, self.settings.signed_metrics), metrics

    def _validate(self) -> Validation:
        """Score the current weights, and note whether they are the best so far."""
        metrics = self._evaluate(self._validator.loaders, is_own_validation=True)
        try:
            score = score_of(metrics, self.settings.signed_metrics)
        except ConfigurationError:  # a metric that has disappeared shouldn't cost the steps since the last save
            self._saver.save()
            self.checkpointer.wait()
            raise
        is_best = self.progress.record_validation(score, metrics)
        self._validated_step = self.progress.step
        self.callbacks.notify("on_validation", metrics=metrics)
        return Validation(metrics, score, is_best)

    def _validate_if_due(self) -> None:
        """Validate if `validate_every_num_batches` says so."""
        progress = self.progress
        interval = self.settings.validate_every_num_batches
        if not interval or progress.step % interval or progress.validated_step == progress.step:
            return
        if self.validation_data_loader and self.should_validate:
            validation = self._validate()
            if self.scheduler.follows_validations:
                self.scheduler.step(validation.score)
            self._keep_validation(validation)
            self.clock.lap()  # the next step's time starts here
        progress.validated_step = progress.step
        self._saver.is_current = False

    def _keep_validation(self, validation: Validation) -> None:
        """Record a validation that ends no epoch."""
        self.progress.latest["validation"] = validation.metrics
        if self.ranks.rank == 0 and self.settings.validate_every_num_batches:
            self.folder.validation_log.append({"step": self.progress.step, **validation.metrics})
        if validation.is_best:
            self._saver.export_best()

    def _end_epoch(self) -> None:
        progress = self.progress
        epoch = progress.epoch
        latest = {"training": self.metric_sums.metrics(self.model)}
        is_last = epoch + 1 == self.settings.epoch_limit or progress.step == self.settings.max_steps
        validation = None
        if self.settings.validate_every_num_batches:
            latest = progress.latest | latest
        elif self.validation_data_loader and (self.should_validate or is_last):
            validation = self._validate()
            latest["validation"] = validation.metrics
        self.scheduler.step(validation.score if validation else None)

        progress.latest = latest
        progress.start_next_epoch()
        self.metric_sums = MetricSums()
        self._saver.is_current = False
        self._write_metrics(epoch)
        self.callbacks.notify("on_epoch", metrics=self._metrics, epoch=epoch)

        is_best = validation is not None and validation.is_best
        if self.checkpointer.settings.save_completed_epochs:
            ends_unvalidated = self._is_finished() and not self.validation_data_loader
            self._saver.save(export_best=is_best or ends_unvalidated)
        elif is_best:
            self._saver.export_best()
        self._agree_on_next()

    def _finish(self) -> None:
        """End the run, but not an epoch that it stops within.

        The last checkpoint is saved before the last validation, so that a run which is later made longer goes on as if
        it had never stopped.
        """
        progress = self.progress
        if progress.step and not self._has_updated:
            raise TrainingError(f"None of the run's {progress.step} steps had a target, so nothing was trained.")
        if self._is_out_of_patience():
            is_by_steps = self.settings.validate_every_num_batches
            since = f"step {progress.best_step}" if is_by_steps else f"epoch {progress.best_epoch}"
            logger.info("Stopping early: the score has not improved since %s.", since)

        will_validate = bool(self.validation_data_loader) and not self._is_last_step_validated()
        self._saver.save_last(will_validate)
        if progress.step_in_epoch:
            progress.latest["training"] = self.metric_sums.metrics(self.model)
        if will_validate:
            self._keep_validation(self._validate())
        with self.clock("checkpoint"):
            self.checkpointer.wait()
        self._write_metrics()
        logger.info("%s", self.clock.report(self._metrics["padding_share"]))

    def _is_last_step_validated(self) -> bool:
        progress = self.progress
        if interval := self.settings.validate_every_num_batches:
            was_due = progress.step % interval == 0
        else:
            was_due = not progress.step_in_epoch
        was_due &= self._saver.unscored_step != progress.step
        return self._validated_step == progress.step or (was_due and self.should_validate)

    def _write_metrics(self, epoch: int | None = None) -> None:
        progress = self.progress
        # From before a resume, the folder may hold better weights than any that this progress has seen.
        held = BestScore.of_file(self.folder.best) if self.ranks.rank == 0 and self.folder.record.exists() else None
        if held and held.metrics and held.is_better_than(BestScore(progress.step, progress.best_score)):
            progress = replace(progress, best_epoch=held.epoch, best_step=held.step, best_metrics=held.metrics)
        metrics = run_metrics(progress, self._flops_per_token, self.wrapped, self.accelerator.registered_name())
        self._metrics = self.ranks.broadcast(metrics)
        if self.ranks.rank == 0:
            self.folder.write_metrics(metrics, epoch)

    # Saving and resuming.

    def _save_and_leave(self) -> NoReturn:
        if not self._saver.is_current:
            self._saver.save()
        self.checkpointer.wait()
        self._write_metrics()
        raise Preempted(
            f"Stopped by a signal, with a checkpoint at step {self.progress.step}. Pass --recover to go on."
        )

    def _resume(self) -> None:
        if self._saver.restore():
            self._has_updated = bool(self.progress.epoch or self.metric_sums.mean_loss is not None)
        if self.ranks.rank == 0:
            self.folder.step_log.cut(self.progress.step)
            self.folder.sample_log.cut(self.progress.step)
            self.folder.validation_log.cut(self.progress.validated_step)
        self.clock.start(self.progress.seconds)
