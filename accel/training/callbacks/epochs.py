"""Two of AllenNLP's small callbacks, which go by the epoch's number."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from accel.training.callbacks.base import TrainerCallback, TrainerView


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
