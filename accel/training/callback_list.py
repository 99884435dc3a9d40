"""A trainer's callbacks, called and saved as one."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accel.common.blueprint import Blueprint, located
from accel.common.errors import ConfigurationError
from accel.data.loader import Step
from accel.training.callbacks.base import TrainerCallback, TrainerView
from accel.training.callbacks.console import ConsoleLogger
from accel.training.settings import TrainerSettings
from accel.training.steps import Outcome


class CallbackList(list[TrainerCallback]):
    def __init__(self, trainer: TrainerView, settings: TrainerSettings, folder: Path) -> None:
        super().__init__()
        self._trainer = trainer
        with located("trainer", "callbacks"):
            self.extend(_build(entry, folder) for entry in settings.callbacks or [])
        has_console = any(isinstance(callback, ConsoleLogger) for callback in self)
        if settings.enable_default_callbacks and not has_console:
            self.append(ConsoleLogger(str(folder)))

    def notify(self, hook: str, **arguments: Any) -> None:
        for callback in self:
            # A class that is named by its import path need not be a subclass, and so may lack a hook.
            if method := getattr(callback, hook, None):
                method(self._trainer, **arguments, is_primary=self._trainer.ranks.rank == 0)

    def on_batch(self, step: Step, outcome: Outcome, metrics: dict[str, Any], number: int, is_training: bool) -> None:
        self.notify(
            "on_batch",
            batch_inputs=step.batches,
            batch_outputs=outcome.outputs,
            batch_metrics=metrics | {"batch_loss": outcome.loss},
            epoch=self._trainer.progress.epoch,
            batch_number=number,
            is_training=is_training,
            batch_grad_norm=metrics.get("grad_norm"),
        )

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._keyed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, callback in self._keyed():
            if key in state:
                callback.load_state_dict(state[key])

    def _keyed(self) -> Iterator[tuple[str, TrainerCallback]]:
        """By class, so that adding a logger doesn't hand one callback another's state."""
        seen = Counter[str]()
        for callback in self:
            name = type(callback).__name__
            seen[name] += 1
            yield f"{name}-{seen[name]}", callback


def _build(entry: Blueprint[TrainerCallback] | TrainerCallback, folder: Path) -> TrainerCallback:
    callback = entry if isinstance(entry, TrainerCallback) else entry.build(serialization_dir=str(folder))
    if hasattr(callback, "on_backward"):
        raise ConfigurationError(f"{type(callback).__name__}.on_backward is not supported: the backend runs that pass.")
    return callback
