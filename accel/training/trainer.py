"""The training loop. It never asks which backend it runs."""

import logging
import math
import os
from dataclasses import asdict
from typing import Any

import torch

from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.state import CheckpointState
from accel.cluster.signals import StopRequest, stop_requests
from accel.common.blueprint import located
from accel.common.errors import ConfigurationError, Preempted, TrainingError
from accel.common.randomness import derive_seed, preserved_randomness, random_state, seed_all, set_random_state
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader, Step
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.training.callback_list import CallbackList
from accel.training.checkpointer import Checkpointer
from accel.training.progress import Progress, memory_metrics, score_of
from accel.training.run_folder import RunFolder
from accel.training.schedulers import Constant
from accel.training.settings import TrainerSettings
from accel.training.steps import Outcome, StepRunner, find_example
from accel.training.tally import Tally
from accel.training.timing import StepProfiler, Stopwatch
from accel.training.wrapping import load_initial_weights, wrap_for_training

logger = logging.getLogger(__name__)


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
        self.data_loader, self.validation_data_loader = data_loader, validation_data_loader
        self.folder, self.ranks, self.seed = RunFolder(serialization_dir), Ranks(), seed
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.accelerator = ddp_accelerator or DdpAccelerator.from_config({})
        example = find_example(model, data_loader)
        self.model, self.wrapped = wrap_for_training(model, self.accelerator, settings, data_loader, example, decisions)
        if (source := settings.initial_weights) and not self.ranks.on_first(self.folder.has_checkpoint):
            self.ranks.together(lambda: load_initial_weights(self.wrapped, source))
        self.optimizer = self.wrapped.build_optimizer(settings.optimizer.build)
        is_scaled = self.wrapped.options.amp_dtype == torch.float16 and settings.grad_scaling
        self.scaler = self.wrapped.init_grad_scaler() if is_scaled else None
        self.total_steps = settings.total_steps(data_loader.steps_per_epoch)
        with located("trainer", "learning_rate_scheduler"):
            schedule = settings.learning_rate_scheduler
            self.scheduler = schedule.build() if schedule else Constant()
            self.scheduler.attach(self.optimizer, self.total_steps, any(m[0] == "+" for m in settings.signed_metrics))
        self.callbacks = CallbackList(self)
        self.checkpointer = Checkpointer(self.folder, settings.checkpointer)
        self.progress, self.tally, self.clock = Progress(), Tally(), Stopwatch()
        self.should_validate = True
        """A callback may turn this off, on every rank, to skip the coming epoch's validation."""
        self._runner = StepRunner(self.model, self.wrapped, example, self.clock)
        for loader in filter(None, [data_loader, validation_data_loader]):
            self._runner.distribute(loader)
        self._profiler = StepProfiler(settings.profile, self.folder.path / "profile" / f"rank-{self.ranks.rank}.json")
        self._signal, self._wants_stop, self._is_stopping, self._is_saved = StopRequest(), False, False, False
        self._exported_step: int | None = None
        self._metrics: dict[str, Any] = {}

    def request_stop(self) -> None:
        """End training after this step, on all ranks. Any one rank may call it."""
        self._wants_stop = True

    def train(self) -> dict[str, Any]:
        """Train, from the folder's newest checkpoint if it has one, and return the metrics."""
        with stop_requests() as self._signal:
            self._resume()
            try:
                self.callbacks.notify("on_start")
                self._agree_on_next()
                while not self._is_finished():
                    self._train_epoch()
                    if self.progress.epoch_is_read:
                        self._end_epoch()
                self._finish()
            finally:
                self._profiler.close()
                for loader in filter(None, [self.data_loader, self.validation_data_loader]):
                    loader.close()
                self.callbacks.notify("on_end", metrics=self._metrics, epoch=self.progress.metrics()["epoch"])
        return self._metrics

    def evaluate(self, loader: DataLoader) -> dict[str, Any]:
        """The metrics of the current weights over all of the loader's examples, each counted once."""
        tally = Tally()
        if loader is not self.validation_data_loader:
            self._runner.distribute(loader)
        with self.clock("validation"), preserved_randomness(self.wrapped.device):
            self.wrapped.model.eval()
            self.wrapped.sync_buffers()
            for number, step in enumerate(loader.steps(), 1):
                outcome = self._runner.evaluate(step)
                tally.add(outcome.loss, outcome.weight, outcome.counts)
                self.callbacks.on_batch(step, outcome, {"loss": tally.mean_loss}, number, is_training=False)
                if is_signalled := self.ranks.any(bool(self._signal.signal_number)):
                    break
        if is_signalled:
            self._save_and_leave()
        return tally.metrics(self.model)

    def _is_finished(self) -> bool:
        if self.progress.epoch_is_read:  # resumed between an epoch's last step and its validation
            return False
        return (
            self._is_stopping
            or self._is_out_of_patience()
            or self.progress.step >= (self.settings.max_steps or math.inf)
            or self.progress.epoch >= (self.settings.epoch_limit or math.inf)
        )

    def _is_out_of_patience(self) -> bool:
        return self.progress.validations_since_best >= (self.settings.patience or math.inf)

    def _train_epoch(self) -> None:
        if self.progress.epoch_is_read:
            return
        self.wrapped.model.train()
        steps = self.data_loader.steps(self.progress.position, self.progress.step_in_epoch)
        for step in self.clock.iterate(steps, "data"):
            self._profiler.before_step()
            self.scheduler.step_batch(self.progress.step + 1)
            outcome = self._runner.train(step, self.scaler)
            with self.clock("optimizer"):
                grad_norm = self._update_weights(outcome.loss)
            self.progress.advance(step)
            self._record_step(step, outcome, grad_norm)
            is_save_due = self._agree_on_next()
            if is_save_due and not (step.ends_epoch and self.checkpointer.settings.save_completed_epochs):
                self._save()
            if self._is_finished():
                break

    def _update_weights(self, loss: float | None) -> float | None:
        """Returns the gradient's norm before clipping."""
        if loss is None:
            return None
        if math.isnan(loss) or (math.isinf(loss) and not self.scaler):
            raise self._diverged(f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}")
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        norm = float(self.wrapped.clip_grad_norm_(self.settings.max_norm))
        if math.isfinite(norm):
            if limit := self.settings.grad_clipping:
                for gradient in self.wrapped.local_gradients():
                    gradient.clamp_(-limit, limit)
            self.optimizer.step()
        elif not self.scaler:  # with one, an overflow only skips the step
            raise self._diverged("the gradient is NaN or infinite")
        if self.scaler:
            self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def _diverged(self, cause: str) -> TrainingError:
        self.checkpointer.wait()
        return TrainingError(
            f"Step {self.progress.step + 1}: {cause}, so training stops. The checkpoints from before it are kept. "
            "Try a lower learning rate, a warm-up, or trainer.grad_norm."
        )

    def _record_step(self, step: Step, outcome: Outcome, grad_norm: float | None) -> None:
        self._is_saved = False
        self.tally.add(outcome.loss, outcome.weight, outcome.counts)
        line = {"step": self.progress.step, "epoch": self.progress.epoch, "loss": outcome.loss, "grad_norm": grad_norm}
        line |= {"lr": self.optimizer.param_groups[-1]["lr"], "tokens": step.tokens, "seconds": self.clock.lap()}
        if self.ranks.rank == 0:
            self.folder.append_step(line)
        self.callbacks.on_batch(step, outcome, line | {"loss": self.tally.mean_loss}, self.progress.step_in_epoch, True)

    def _agree_on_next(self) -> bool:
        """What one rank has heard or wants holds for all. Returns whether a checkpoint is due."""
        with self.clock("communication"):
            wishes = [bool(self._signal.signal_number), self._wants_stop, self.checkpointer.is_due(self.progress.step)]
            is_signalled, self._is_stopping, is_save_due = map(bool, self.ranks.sum(wishes))
        if is_signalled:
            self._save_and_leave()
        return is_save_due

    def _end_epoch(self) -> None:
        progress, score, is_best = self.progress, None, False
        latest = {"training": self.tally.metrics(self.model)}
        is_last = progress.epoch + 1 == self.settings.epoch_limit or progress.step == self.settings.max_steps
        if self.validation_data_loader and (self.should_validate or is_last):
            latest["validation"] = self.evaluate(self.validation_data_loader)
            try:
                score = score_of(latest["validation"], self.settings.signed_metrics)
            except ConfigurationError:  # metrics' names show only now, and the epoch shouldn't be lost to a slip
                self._save()
                self.checkpointer.wait()
                raise
            is_best = progress.record_validation(score, latest["validation"])
        self.scheduler.step(score)
        progress.latest, self.tally, self._is_saved = latest, Tally(), False
        progress.start_next_epoch()
        self._write_metrics(progress.epoch - 1)
        self.callbacks.notify("on_epoch", metrics=self._metrics, epoch=progress.epoch - 1)
        if self.checkpointer.settings.save_completed_epochs:
            self._save(export_best=is_best or (self._is_finished() and progress.best_epoch is None))
        elif is_best:
            self._export_best()
        self._agree_on_next()

    def _finish(self) -> None:
        """Stopping in mid-epoch is no end of epoch: the checkpoint is saved first, and validation changes nothing."""
        progress = self.progress
        needs_best = progress.best_epoch is None and self._exported_step != progress.step
        if self.checkpointer.is_enabled and not self._is_saved:
            self._save(export_best=needs_best)
        elif needs_best:
            self._export_best()
        if progress.step_in_epoch:
            progress.latest = {"training": self.tally.metrics(self.model)}
            if self.validation_data_loader:
                progress.latest["validation"] = self.evaluate(self.validation_data_loader)
        elif self._is_out_of_patience():
            logger.info("Stopping early: the score has not improved since epoch %d.", progress.best_epoch)
        with self.clock("checkpoint"):
            self.checkpointer.wait()
        self._write_metrics()
        logger.info("%s", self.clock.report(self._metrics["padding_share"]))

    def _write_metrics(self, epoch: int | None = None) -> None:
        layout = {"world_size": self.ranks.size, "accelerator": self.accelerator.registered_name()}
        metrics = self.progress.metrics() | layout | memory_metrics(self.wrapped.device)
        self._metrics = self.ranks.broadcast(metrics)
        if self.ranks.rank == 0:
            self.folder.write_metrics(metrics, epoch)

    def _save(self, export_best: bool = False) -> None:
        with self.clock("checkpoint"):
            state = self.wrapped.checkpoint_state(self.optimizer)
            self._add_own_state(state)
            self.checkpointer.save(self.progress.step, state, export_best)
        self._is_saved = True
        self._exported_step = self.progress.step if export_best else self._exported_step

    def _export_best(self) -> None:
        with self.clock("checkpoint"):
            self.checkpointer.save(self.progress.step, self.wrapped.checkpoint_state(), export_best=True, keep=False)

    def _save_and_leave(self) -> None:
        if not self._is_saved:
            self._save()
        self.checkpointer.wait()
        self._write_metrics()
        raise Preempted(
            f"Stopped by a signal, with a checkpoint at step {self.progress.step}. Pass --recover to go on."
        )

    def _add_own_state(self, state: CheckpointState) -> None:
        shared = {
            "progress": asdict(self.progress),
            "tally": self.tally.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "total_steps": self.total_steps,
            "examples": self.data_loader.order.size,
            "accelerator": self.accelerator.registered_name(),
        }
        if self.ranks.rank == 0:
            state.add_value("trainer", shared)
        own = {"random": random_state(self.wrapped.device), "callbacks": self.callbacks.state_dict()}
        state.add_value(f"ranks/{self.ranks.rank}", own)

    def _resume(self) -> None:
        seed_all(derive_seed(self.seed, self.ranks.rank))  # dropout differs from rank to rank
        if path := self.checkpointer.restore(self._load):
            logger.info("Resumed from %s.", path)
        self._is_saved = path is not None
        if self.ranks.rank == 0:
            self.folder.cut_steps(self.progress.step)
        self.clock.start(self.progress.seconds)

    def _load(self, checkpoint: Checkpoint) -> None:
        shared, size = checkpoint.value("trainer"), self.data_loader.order.size
        if None not in (size, shared["examples"]) and size != shared["examples"]:
            raise ConfigurationError(
                f"{self.data_loader.path}: has {size} examples, but had {shared['examples']} when the run was saved, "
                "so its place in the data is lost. To train on new data from these weights, "
                "use trainer.initial_weights."
            )
        self.wrapped.load_checkpoint_state(checkpoint, self.optimizer)
        self.progress, self.tally = Progress(**shared["progress"]), Tally.restored(shared["tally"])
        self.scheduler.load_state_dict(shared["scheduler"])
        if self.scaler and shared["scaler"]:
            self.scaler.load_state_dict(shared["scaler"])
        if self.scheduler.needs_total_steps and shared["total_steps"] != self.total_steps:
            change = f"from {shared['total_steps']} to {self.total_steps} steps"
            logger.warning("The run's length changes %s, which stretches its learning-rate schedule.", change)
        is_same_layout = checkpoint.manifest.world_size == self.ranks.size
        own = checkpoint.value(f"ranks/{self.ranks.rank if is_same_layout else 0}")
        self.callbacks.load_state_dict(own["callbacks"])
        seed_all(derive_seed(self.seed, self.ranks.rank, self.progress.step))
        if is_same_layout:
            set_random_state(self.wrapped.device, own["random"])
