"""How far a run has come, and what it has measured. All of it goes into each checkpoint."""

import math
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError, did_you_mean
from accel.common.ranks import Ranks
from accel.data.loader import Step
from accel.data.order import Position


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    """Whole epochs done, validation included."""
    step_in_epoch: int = 0
    epoch_is_read: bool = False
    """The epoch's steps are done, but not yet its validation."""
    data_cycle: int = 0
    data_step: int = 0
    latest: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The last `training` and `validation` metrics."""
    best_epoch: int | None = None
    best_score: float | None = None
    best_metrics: dict[str, Any] = field(default_factory=dict)
    validations_since_best: int = 0
    rows: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def position(self) -> Position:
        return Position(self.data_cycle, self.data_step)

    def advance(self, step: Step) -> None:
        self.step += 1
        self.step_in_epoch += 1
        self.epoch_is_read = step.ends_epoch
        self.data_cycle, self.data_step = step.following.cycle, step.following.step
        self.rows += step.rows
        self.tokens += step.tokens
        self.padded_tokens += step.padded_tokens

    def start_next_epoch(self) -> None:
        self.epoch, self.step_in_epoch, self.epoch_is_read = self.epoch + 1, 0, False

    def record_validation(self, score: float, metrics: dict[str, Any]) -> bool:
        """Whether this epoch is the best so far."""
        if self.best_score is not None and score <= self.best_score:
            self.validations_since_best += 1
            return False
        self.best_epoch, self.best_score, self.best_metrics, self.validations_since_best = self.epoch, score, metrics, 0
        return True

    def metrics(self) -> dict[str, Any]:
        """Under AllenNLP's keys. Until an epoch has been validated, the best is the latest."""
        epoch = max(self.epoch - (self.step_in_epoch == 0), 0)
        groups = {**self.latest, "best_validation": self.best_metrics or self.latest.get("validation", {})}
        training = sum(seconds for part, seconds in self.seconds.items() if part not in ("validation", "checkpoint"))
        return {
            "epoch": epoch,
            "best_epoch": epoch if self.best_epoch is None else self.best_epoch,
            "steps": self.step,
            **{f"{group}_{name}": value for group, figures in groups.items() for name, value in figures.items()},
            "training_duration": str(timedelta(seconds=sum(self.seconds.values()))),
            "tokens_per_second": self.tokens / training if training else None,
            "examples_per_second": self.rows / training if training else None,
            "padding_share": 1 - self.tokens / self.padded_tokens if self.padded_tokens else 0.0,
            **{f"{part}_seconds": round(seconds, 4) for part, seconds in self.seconds.items()},
        }


def score_of(metrics: dict[str, Any], signed_names: list[str]) -> float:
    """Higher is better; a metric that is not a number makes it the worst possible."""
    score = 0.0
    for signed in signed_names:
        if signed[1:] not in metrics:
            raise ConfigurationError(
                "trainer.validation_metric: "
                f"the model has no metric '{signed[1:]}'.{did_you_mean(signed[1:], metrics)} "
                f"It has: {', '.join(metrics)}. Correct it, and pass --recover."
            )
        value = metrics[signed[1:]]
        score += math.nan if value is None else value * (1 if signed[0] == "+" else -1)
    return -math.inf if math.isnan(score) else score


def memory_metrics(device: torch.device) -> dict[str, float]:
    """Collective. Each rank's peak, under AllenNLP's keys."""
    places = {"worker": devices.HOST} if devices.is_host(device) else {"worker": devices.HOST, "gpu": device}
    metrics = {}
    for kind, place in places.items():
        for rank, (size,) in enumerate(Ranks().table([devices.peak_memory(place)]).tolist()):
            metrics[f"peak_{kind}_{rank}_memory_MB"] = metrics[f"training_{kind}_{rank}_memory_MB"] = size / 2**20
    return metrics
