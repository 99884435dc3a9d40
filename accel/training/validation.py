"""The score by which validations are compared, and the check that the model has the metrics that it is made of."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from accel.common.errors import ConfigurationError, did_you_mean
from accel.data.loader import DataLoader
from accel.models.model import Model
from accel.training.steps import StepRunner
from accel.training.tally import Tally


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, Any]
    score: float
    is_best: bool


def score_of(metrics: dict[str, Any], signed_names: list[str]) -> float:
    """Higher is better; a metric that is not a number makes it the worst possible."""
    score = 0.0
    for signed in signed_names:
        sign, name = signed[0], signed[1:]
        if name not in metrics:
            raise ConfigurationError(
                f"trainer.validation_metric: the model has no metric '{name}'.{did_you_mean(name, metrics)} "
                f"It has: {', '.join(metrics)}. Correct it, and pass --recover."
            )
        if metrics[name] is None:
            return -math.inf
        score += metrics[name] if sign == "+" else -metrics[name]
    return -math.inf if math.isnan(score) else score


def check_metric_names(model: Model, runner: StepRunner, loader: DataLoader, signed_names: list[str]) -> None:
    """Collective, in evaluation mode. A model's metrics show only when it runs, so run it until they all have.

    One step is usually enough, but a metric may be missing until an example of some class has come.
    """
    names = {signed[1:] for signed in signed_names}
    if names == {"loss"}:
        return
    tally = Tally()
    steps = loader.steps()
    for stretch in (itertools.islice(steps, 1), steps):
        for step in stretch:
            outcome = runner.evaluate(step)
            tally.add(outcome.loss, outcome.weight, outcome.counts)
        metrics = _untrained_metrics(tally, model)
        if metrics is not None and names <= metrics.keys():
            return
    if metrics is not None:
        score_of(metrics, signed_names)


def _untrained_metrics(tally: Tally, model: Model) -> dict[str, Any] | None:
    try:
        return tally.metrics(model)
    except (ArithmeticError, LookupError, ValueError):  # such as a precision, when nothing has been predicted yet
        return None
