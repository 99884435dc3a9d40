"""Curves for TensorBoard."""

import importlib.util
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from accel.common.errors import ConfigurationError
from accel.training.callbacks.base import TrainerCallback, TrainerView

logger = logging.getLogger(__name__)


@TrainerCallback.register("tensorboard")
class TensorBoard(TrainerCallback):
    """Writes each epoch's metrics, and every `summary_interval` steps the loss and gradient norm, under `log`."""

    only_reports = True
    refused_keys = dict.fromkeys(
        ["distribution_interval", "batch_size_interval", "should_log_parameter_statistics"],
        "only scalars are logged, since no rank of a sharded model has whole parameters.",
    )

    def __init__(
        self, serialization_dir: str = "", summary_interval: PositiveInt = 100, should_log_learning_rate: bool = True
    ) -> None:
        super().__init__(serialization_dir)
        if not importlib.util.find_spec("tensorboard"):
            raise ConfigurationError("the 'tensorboard' callback needs that package: pip install tensorboard.")
        self._interval = summary_interval
        self._names = ["batch_loss", "grad_norm"]
        if should_log_learning_rate:
            self._names.append("lr")
        self._writers: dict[str, Any] = {}
        self._has_failed = False
        self._earlier_hook = threading.excepthook

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        if is_primary:
            from torch.utils.tensorboard import SummaryWriter

            self._earlier_hook = threading.excepthook
            threading.excepthook = self._on_thread_error
            for split, name in ("training", "train"), ("validation", "validation"):
                # A resumed run repeats the steps after its checkpoint, so their earlier points are hidden.
                folder = Path(self.serialization_dir, "log", name)
                with self._surviving():
                    self._writers[split] = SummaryWriter(str(folder), purge_step=trainer.progress.step + 1)

    def on_batch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        if self._writers and call["is_training"] and trainer.progress.step % self._interval == 0:
            self._write("training", {name: call["batch_metrics"][name] for name in self._names}, trainer.progress.step)

    def on_validation(self, trainer: TrainerView, metrics: dict[str, Any], *args: Any, **call: Any) -> None:
        self._write_summary("validation", metrics, trainer.progress.step)

    def on_epoch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        self._write_summary("training", trainer.progress.latest["training"], trainer.progress.step)

    def on_end(self, *args: Any, **call: Any) -> None:
        for writer in self._writers.values():
            with self._surviving():
                writer.close()
        if threading.excepthook == self._on_thread_error:
            threading.excepthook = self._earlier_hook

    def _write_summary(self, split: str, metrics: dict[str, Any], step: int) -> None:
        if split in self._writers:
            self._write(split, {f"epoch/{name}": value for name, value in metrics.items()}, step)

    def _write(self, split: str, scalars: dict[str, Any], step: int) -> None:
        for name, value in scalars.items():
            if isinstance(value, int | float) and not self._has_failed:
                with self._surviving():
                    self._writers[split].add_scalar(name, value, step)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Curves are not worth a run."""
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                folder = Path(self.serialization_dir, "log")
                logger.warning("%s: can't be written: %s. Training goes on without it.", folder, error.strerror)
            self._has_failed = True

    def _on_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's writing thread dies with a traceback, and then raises the same error in the next call."""
        is_writer = type(failure.thread).__module__.startswith("tensorboard.")
        if not (is_writer and isinstance(failure.exc_value, OSError)):
            self._earlier_hook(failure)
