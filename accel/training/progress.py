"""A run's progress and its accumulated metrics. All of it goes into each checkpoint."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from accel.common.ranks import Ranks
from accel.data.batching.partition import Work
from accel.data.loader import Step
from accel.data.microbatches import add_counts
from accel.data.order import Position
from accel.model import Model
from accel.models.ranking import Rankings


@dataclass
class MetricSums:
    """Running sums for exact metrics. `loss` and `weight` are global; `counts` are this rank's until they are read."""

    loss: float = 0.0
    weight: float = 0.0
    counts: dict[str, torch.Tensor] = field(default_factory=dict)
    rankings: Rankings | None = None
    """Only in an evaluation, and so in no checkpoint."""

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.weight if self.weight else None

    def add(self, loss: float | None, weight: float, counts: dict[str, torch.Tensor]) -> None:
        self.loss += (loss or 0.0) * weight
        self.weight += weight
        add_counts(self.counts, counts)

    def add_outcome(self, outcome: Any) -> None:
        """Add the `steps.Outcome` of a step of an evaluation."""
        self.add(outcome.loss, outcome.weight, outcome.counts)
        self.rankings = self.rankings or Rankings()
        for output in outcome.outputs:
            if isinstance(ranking := output.get("ranking"), dict) and "query_keys" in ranking:
                self.rankings.add(ranking)

    def metrics(self, model: Model) -> dict[str, Any]:
        """Collective. A ranking measure of the whole set replaces the model's own of that name."""
        counts = self.state_dict()["counts"]
        summary = model.summarize(counts) if counts else {}
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in summary.items()}
        return {"loss": self.mean_loss, **plain, **(self.rankings.metrics() if self.rankings else {})}

    def state_dict(self) -> dict[str, Any]:
        """Collective."""
        totals: dict[str, torch.Tensor] = {}
        for counts in Ranks().gather({name: count.tolist() for name, count in self.counts.items()}):
            add_counts(totals, counts)
        return {
            "loss": self.loss,
            "weight": self.weight,
            "counts": {name: total.tolist() for name, total in totals.items()},
        }

    @staticmethod
    def restored(state: dict[str, Any]) -> "MetricSums":
        metric_sums = MetricSums(state["loss"], state["weight"])
        add_counts(metric_sums.counts, state["counts"] if Ranks().rank == 0 else {})
        return metric_sums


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
    validated_step: int = 0
    """The last step at which a `validate_every_num_batches` validation was run or skipped."""
    best_epoch: int | None = None
    best_step: int | None = None
    best_score: float | None = None
    best_metrics: dict[str, Any] = field(default_factory=dict)
    validations_since_best: int = 0
    rows: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    skipped_tokens: int = 0
    """Of `tokens`, those that packing avoided computing."""
    headless_tokens: int = 0
    """Tokens that were computed, but skipped by the output head."""
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def position(self) -> Position:
        return Position(self.data_cycle, self.data_step)

    @property
    def latest_epoch(self) -> int:
        """The epoch of the last step taken."""
        return self.epoch if self.step_in_epoch else max(self.epoch - 1, 0)

    @property
    def training_seconds(self) -> float:
        return sum(seconds for part, seconds in self.seconds.items() if part not in ("validation", "checkpoint"))

    def advance(self, step: Step, work: Work) -> None:
        self.step += 1
        self.step_in_epoch += 1
        self.epoch_is_read = step.ends_epoch
        self.data_cycle = step.following.cycle
        self.data_step = step.following.step
        self.rows += step.rows
        self.tokens += step.tokens
        self.padded_tokens += step.padded_tokens + work.padding
        self.skipped_tokens += work.skipped
        self.headless_tokens += work.headless

    def start_next_epoch(self) -> None:
        self.epoch += 1
        self.step_in_epoch = 0
        self.epoch_is_read = False

    def record_validation(self, score: float, metrics: dict[str, Any]) -> bool:
        """Record a validation, and return whether these weights are the best so far."""
        if self.best_score is not None and score <= self.best_score:
            self.validations_since_best += 1
            return False
        self.best_epoch = self.latest_epoch
        self.best_step = self.step
        self.best_score = score
        self.best_metrics = metrics
        self.validations_since_best = 0
        return True

    def metrics(self) -> dict[str, Any]:
        """Return the metrics under AllenNLP's keys. Until an epoch has been validated, the best is the latest."""
        epoch = self.latest_epoch
        groups = {**self.latest, "best_validation": self.best_metrics or self.latest.get("validation", {})}
        training = self.training_seconds
        computed = self.padded_tokens - self.skipped_tokens
        return {
            "epoch": epoch,
            "best_epoch": epoch if self.best_epoch is None else self.best_epoch,
            "best_step": self.step if self.best_epoch is None else self.best_step,
            "steps": self.step,
            **{f"{group}_{name}": value for group, figures in groups.items() for name, value in figures.items()},
            "training_duration": str(timedelta(seconds=sum(self.seconds.values()))),
            "tokens_per_second": self.tokens / training if training else None,
            "examples_per_second": self.rows / training if training else None,
            "padding_share": (self.padded_tokens - self.tokens) / computed if computed else 0.0,
            "skipped_share": self.skipped_tokens / self.tokens if self.tokens else 0.0,
            **{f"{part}_seconds": round(seconds, 4) for part, seconds in self.seconds.items()},
        }
