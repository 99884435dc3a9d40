"""Showing how training goes: a bar on a terminal, and plain lines anywhere else."""

import logging
import time
from collections import deque
from datetime import timedelta
from typing import Any

from accel.common.logs import FILE_ONLY
from accel.common.terminal import is_interactive, progress_bar
from accel.training.callbacks.base import TrainerCallback, TrainerView

logger = logging.getLogger("accel.training.console")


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
        status = self._status(step, total, metrics["batch_loss"])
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

    def _status(self, step: int, total: int | None, loss: float | None) -> str:
        seconds = sum(seconds for seconds, _ in self._recent)
        tokens = sum(tokens for _, tokens in self._recent)
        parts = [
            f"step {step}/{total}" if total else f"step {step}",
            "loss none" if loss is None else f"loss {loss:.4f}",
            f"{tokens / seconds:,.0f} tokens/s",
        ]
        if total:
            seconds_left = max(total - step, 0) * seconds / len(self._recent)
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        return "  ".join(parts)


def _shown(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float))
