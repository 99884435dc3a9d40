"""Validation: the metrics of each named set and of all together, and the score that picks the best weights."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accel.common.errors import ConfigurationError, did_you_mean
from accel.data.loader import DataLoader
from accel.data.sources.corpus import UNNAMED
from accel.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.progress import MetricSums
from accel.training.settings import TrainerSettings
from accel.training.steps import Outcome

Metrics = dict[str, Any]
Loaders = Mapping[str, DataLoader]
"""By the names of their sets. A data path that names no sets is one set, `UNNAMED`."""


def as_sets(loaders: DataLoader | Loaders | None) -> Loaders:
    return loaders if isinstance(loaders, Mapping) else {UNNAMED: loaders} if loaders else {}


class SetSums:
    """Running sums for each named set, and under `UNNAMED` for all sets together."""

    def __init__(self, names: Iterable[str]) -> None:
        self._sums = {name: MetricSums() for name in (UNNAMED, *names)}

    @property
    def mean_loss(self) -> float | None:
        return self._sums[UNNAMED].mean_loss

    def add(self, name: str, outcome: Outcome) -> None:
        for each in dict.fromkeys([UNNAMED, name]):
            self._sums[each].add_outcome(outcome)

    def metrics(self, model: Model, more: Mapping[str, Metrics] | None = None) -> Metrics:
        """Collective. Return the metrics of all sets under their plain names, and then each set's, as `news_loss`.

        `more` has further metrics for each set.
        """
        metrics: Metrics = {}
        for set_name, sums in self._sums.items():
            for name, value in (sums.metrics(model) | (more or {}).get(set_name, {})).items():
                key = _key(set_name, name)
                if key in metrics:
                    raise ConfigurationError(
                        f"The `{name}` of the set '{set_name}' would be reported as '{key}', which is the name of "
                        "another metric. Rename the set."
                    )
                metrics[key] = value
        return metrics


def _key(set_name: str, metric: str) -> str:
    return metric if set_name == UNNAMED else f"{set_name}_{metric}"


@dataclass(frozen=True)
class Validation:
    metrics: Metrics
    score: float
    is_best: bool


def score_of(metrics: Metrics, signed_names: list[str]) -> float:
    """Return the signed sum of the metrics; higher is better. A missing (`None`) or NaN value gives -inf."""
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


class Validator:
    """A trainer's validation sets, and what it computes on them beside the model's own metrics. All is collective."""

    def __init__(self, model: Model, wrapped: DdpWrappedModel, loaders: Loaders, settings: TrainerSettings) -> None:
        self.loaders = loaders
        self._model = model
        self._wrapped = wrapped
        self._signed_names = settings.signed_metrics

    def check_names(self, outcomes_of: Callable[[DataLoader], Iterator[Outcome]], has_been_scored: bool) -> None:
        """Check the names of the metrics, by running validation steps, in evaluation mode, until all have come.

        One step of each set is usually enough, but a metric may be missing until an example of some class has come.
        """
        names = {signed[1:] for signed in self._signed_names}
        if has_been_scored or (names == {"loss"} and UNNAMED in self.loaders):
            return
        sums = SetSums(self.loaders)
        outcomes = {name: outcomes_of(loader) for name, loader in self.loaders.items()}
        for steps in (1, None):
            for name, of_set in outcomes.items():
                for outcome in itertools.islice(of_set, steps):
                    sums.add(name, outcome)
            metrics = None
            with suppress(ArithmeticError, LookupError, ValueError):  # as for a precision, while nothing is predicted
                metrics = sums.metrics(self._model)
            if metrics is not None and names <= metrics.keys():
                return
        if metrics is not None:
            score_of(metrics, self._signed_names)

    def score_answers(self, loaders: Loaders, between_batches: Callable[[], None]) -> dict[str, Metrics]:
        """Return the scores of generated answers, by set."""
        return {}
