"""A trainer's callbacks, called and saved as one."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from accel.common.blueprint import located
from accel.common.errors import ConfigurationError
from accel.data.loader import Step
from accel.training.callbacks import TrainerCallback
from accel.training.console import ConsoleLogger
from accel.training.steps import Outcome

if TYPE_CHECKING:
    from accel.training.trainer import GradientDescentTrainer


class CallbackList(list[TrainerCallback]):
    def __init__(self, trainer: "GradientDescentTrainer") -> None:
        super().__init__()
        self._trainer, folder = trainer, str(trainer.folder.path)
        with located("trainer", "callbacks"):
            for entry in trainer.settings.callbacks or []:
                callback = entry if isinstance(entry, TrainerCallback) else entry.build(serialization_dir=folder)
                if hasattr(callback, "on_backward"):
                    name = type(callback).__name__
                    raise ConfigurationError(f"{name}.on_backward is not supported: the backend runs that pass.")
                self.append(callback)
        if trainer.settings.enable_default_callbacks and not any(isinstance(c, ConsoleLogger) for c in self):
            self.append(ConsoleLogger(folder))

    def notify(self, hook: str, **arguments: Any) -> None:
        for callback in self:
            getattr(callback, hook)(self._trainer, **arguments, is_primary=self._trainer.ranks.rank == 0)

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
            seen[name := type(callback).__name__] += 1
            yield f"{name}-{seen[name]}", callback
