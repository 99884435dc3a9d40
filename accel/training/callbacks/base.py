"""Callbacks: their base class, their view of the trainer, the small built-in ones, and the list that calls them."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
from pydantic import NonNegativeInt, PositiveInt

from accel.common.config.blueprint import Blueprint, located
from accel.common.config.registrable import Registrable
from accel.common.errors import ConfigurationError
from accel.common.logs import FILE_ONLY, is_interactive, progress_bar
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.generation import DEFAULT_NEW_TOKENS
from accel.training.progress import Progress

logger = logging.getLogger(__name__)


class TrainerView(Protocol):
    """The members of the trainer that a callback can count on."""

    model: Model
    wrapped: DdpWrappedModel
    optimizer: torch.optim.Optimizer
    ranks: Ranks
    progress: Progress
    total_steps: int | None
    """Unknown for a stream without `max_steps`."""
    should_validate: bool
    """Turn it off, on every rank, to skip the coming epoch's validation."""

    def request_stop(self) -> None:
        """End training after this step, on all ranks. Any one rank may call it."""

    def evaluate(self, loader: DataLoader) -> dict[str, Any]:
        """Collective. The metrics of the current weights over all of the loader's examples."""

    def generate(
        self, prompts: Sequence[Any], max_new_tokens: int = DEFAULT_NEW_TOKENS, keep_sharded: bool = False
    ) -> list[str]:
        """Collective. The greedy answer to each of the first rank's prompts, which are texts or lists of messages.

        A sharded model is gathered for it if that fits well. With `keep_sharded`, which is slower, it never is.
        """


class TrainerCallback(Registrable):
    """Hooks run on every rank, and should accept `**kwargs`. Any rank may call `trainer.request_stop()`."""

    builtin_modules = ("accel.training.callbacks.base", "accel.training.callbacks.trackers")
    supplied_arguments = frozenset({"serialization_dir"})
    refused_types = {
        "confidence_checks": "there are no confidence checks; remove it.",
        "mixed_precision_backward": "`trainer.use_amp` does that.",
    }

    only_reports = False
    """Whether it leaves training as it is, so that `--recover` lets it be added, changed or removed."""

    def __init__(self, serialization_dir: str = "") -> None:
        self.serialization_dir = serialization_dir

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        """Before the first step, after any checkpoint has been loaded."""

    def on_batch(
        self,
        trainer: TrainerView,
        batch_inputs: list[dict[str, Any]],
        batch_outputs: list[dict[str, Any]],
        batch_metrics: dict[str, Any],
        epoch: int,
        batch_number: int,
        is_training: bool,
        is_primary: bool = True,
        batch_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        """After each step. Inputs and outputs are this rank's microbatches; the metrics are of all ranks."""

    def on_validation(
        self, trainer: TrainerView, metrics: dict[str, Any], is_primary: bool = True, **kwargs: Any
    ) -> None:
        """After each validation that counts towards the best weights, with its metrics."""

    def on_epoch(
        self,
        trainer: TrainerView,
        metrics: dict[str, Any],
        epoch: int,
        is_primary: bool = True,
        **kwargs: Any,
    ) -> None:
        """After each whole epoch and its validation. Epochs count from 0."""

    def on_end(
        self,
        trainer: TrainerView,
        metrics: dict[str, Any],
        epoch: int,
        is_primary: bool = True,
        **kwargs: Any,
    ) -> None:
        """At the end, after a failure too."""

    def state_dict(self) -> dict[str, Any]:
        """Saved in checkpoints: numbers, strings, lists, dicts, arrays and tensors."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


TrainerCallback.register("null")(TrainerCallback)


# Two of AllenNLP's small callbacks, which go by the epoch's number.


@TrainerCallback.register("track_epoch_callback")
class TrackEpoch(TrainerCallback):
    """Keeps the number of the current epoch in the model's attribute `epoch`."""

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        vars(trainer.model)["epoch"] = trainer.progress.epoch

    def on_epoch(self, trainer: TrainerView, *args: Any, **kwargs: Any) -> None:
        self.on_start(trainer)


@TrainerCallback.register("should_validate_callback")
class ShouldValidate(TrainerCallback):
    """Validates only from epoch `validation_start` on, after every `validation_interval`-th, and after the last."""

    def __init__(
        self, serialization_dir: str = "", validation_start: NonNegativeInt = 0, validation_interval: PositiveInt = 1
    ) -> None:
        super().__init__(serialization_dir)
        self._start = validation_start
        self._interval = validation_interval

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        epoch = trainer.progress.epoch
        trainer.should_validate = epoch >= self._start and epoch % self._interval == 0

    def on_epoch(self, trainer: TrainerView, *args: Any, **kwargs: Any) -> None:
        self.on_start(trainer)


# Showing progress: a bar on a terminal, and plain lines anywhere else.


@TrainerCallback.register("console_logger")
class ConsoleLogger(TrainerCallback):
    """Loss, tokens a second and time left; off a terminal, a line every `interval` seconds. On by default."""

    only_reports = True

    def __init__(self, serialization_dir: str = "", interval: float = 10.0, should_log_inputs: bool = False) -> None:
        super().__init__(serialization_dir)
        self._interval = interval
        self._should_log_inputs = should_log_inputs
        self._recent: deque[tuple[float, int]] = deque(maxlen=50)  # each step's seconds and tokens
        self._last_line = float("-inf")
        self._bar: Any = None

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        if is_primary and is_interactive():
            self._bar = progress_bar("{task.fields[status]}")
            self._task = self._bar.add_task(
                "training", total=trainer.total_steps, completed=trainer.progress.step, status=""
            )
            self._bar.start()

    def on_batch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        if not (call["is_primary"] and call["is_training"]):
            return
        metrics = call["batch_metrics"]
        step = trainer.progress.step
        total = trainer.total_steps
        if self._should_log_inputs and not self._recent:
            logger.info("First batch: %s", call["batch_inputs"][:1])
        self._recent.append((metrics["seconds"], metrics["tokens"]))
        status = self._status(step, total, metrics["batch_loss"], metrics.get("reward"))
        if self._bar:
            self._bar.update(self._task, completed=step, description=f"epoch {call['epoch']}", status=status)
        if time.monotonic() - self._last_line >= self._interval or step == total:
            self._last_line = time.monotonic()
            logger.info("epoch %d  %s", call["epoch"], status, extra=FILE_ONLY if self._bar else None)

    def on_validation(self, trainer: TrainerView, metrics: dict[str, Any], *args: Any, **call: Any) -> None:
        if call["is_primary"] and not trainer.progress.epoch_is_read:  # the epoch's own line will show it
            logger.info("step %d: validation %s", trainer.progress.step, _shown(metrics))

    def on_epoch(self, trainer: TrainerView, metrics: dict[str, Any], epoch: int, *args: Any, **call: Any) -> None:
        if call["is_primary"]:
            parts = []
            for split in ("training", "validation"):
                if figures := _shown(trainer.progress.latest.get(split, {})):
                    parts.append(f"{split} {figures}")
            logger.info("epoch %d: %s", epoch, "; ".join(parts))

    def on_end(self, *args: Any, **call: Any) -> None:
        if self._bar:
            self._bar.stop()

    def _status(self, step: int, total: int | None, loss: float | None, reward: float | None) -> str:
        seconds = sum(seconds for seconds, _ in self._recent)
        tokens = sum(tokens for _, tokens in self._recent)
        parts = [
            f"step {step}/{total}" if total else f"step {step}",
            "loss none" if loss is None else f"loss {loss:.4f}",
            *([] if reward is None else [f"reward {reward:.4f}"]),
            f"{tokens / seconds:,.0f} tokens/s",
        ]
        if total:
            seconds_left = max(total - step, 0) * seconds / len(self._recent)
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        return "  ".join(parts)


def _shown(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float))


class CallbackList(list[TrainerCallback]):
    """A trainer's callbacks, called and saved as one."""

    def __init__(
        self,
        trainer: TrainerView,
        entries: Sequence[Blueprint[TrainerCallback] | TrainerCallback],
        folder: str,
        adds_console: bool,
    ) -> None:
        super().__init__()
        self._trainer = trainer
        with located("trainer", "callbacks"):
            for entry in entries:
                callback = entry if isinstance(entry, TrainerCallback) else entry.build(serialization_dir=folder)
                if hasattr(callback, "on_backward"):
                    name = type(callback).__name__
                    raise ConfigurationError(f"{name}.on_backward is not supported: the backend runs that pass.")
                self.append(callback)
        if adds_console and not any(isinstance(callback, ConsoleLogger) for callback in self):
            self.append(ConsoleLogger(folder))

    def notify(self, hook: str, **arguments: Any) -> None:
        for callback in self:
            # A class that is named by its import path need not be a subclass, and so may lack a hook.
            if method := getattr(callback, hook, None):
                method(self._trainer, **arguments, is_primary=self._trainer.ranks.rank == 0)

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._keyed()}

    def load_state_dict(self, state: dict[str, Any], with_reporters: bool = True) -> None:
        for key, callback in self._keyed():
            if key in state and (with_reporters or not getattr(callback, "only_reports", False)):
                callback.load_state_dict(state[key])

    def _keyed(self) -> Iterator[tuple[str, TrainerCallback]]:
        """Key the callbacks by class, so that adding a logger doesn't give one callback another's state."""
        seen = Counter[str]()
        for callback in self:
            name = type(callback).__name__
            seen[name] += 1
            yield f"{name}-{seen[name]}", callback
