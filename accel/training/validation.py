"""Validation: the metrics of each named set and of all together, and the score that picks the best weights."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accel.common.errors import ConfigurationError, did_you_mean
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.data.reader import Prompt
from accel.data.sources.corpus import UNNAMED
from accel.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.generation import (
    DEFAULT_NEW_TOKENS,
    TEXT_METRICS,
    ReferenceSet,
    TextGenerator,
    import_sacrebleu,
    score_answers,
)
from accel.training.progress import MetricSums
from accel.training.settings import GenerationSettings, TrainerSettings
from accel.training.steps import Outcome

logger = logging.getLogger(__name__)

_OPTION = "trainer.validation_generation"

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


def score_of(metrics: Metrics, signed_names: list[str], way_out: str = "pass --recover") -> float:
    """Return the signed sum of the metrics; higher is better. A missing (`None`) or NaN value gives -inf."""
    score = 0.0
    for signed in signed_names:
        sign, name = signed[0], signed[1:]
        if name not in metrics:
            raise ConfigurationError(
                f"trainer.validation_metric: the model has no metric '{name}'.{did_you_mean(name, metrics)} "
                f"It has: {', '.join(metrics)}. Correct it, and {way_out}."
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
        self._generation = settings.validation_generation
        self._references: dict[str, ReferenceSet] = {}
        """Empty unless validation generates."""

    def check_names(self, outcomes_of: Callable[[DataLoader], Iterator[Outcome]], has_been_scored: bool) -> None:
        """Check the names of the metrics, and turn generation on if one of them needs it. Call it in evaluation mode.

        It runs validation steps until all the metrics have come. One step of each set is usually enough, but a metric
        may be missing until an example of some class has come.
        """
        if self._generation:
            self._start_generating()
        names = {signed[1:] for signed in self._signed_names}
        of_text = {_key(name, metric) for name in (UNNAMED, *self.loaders) for metric in TEXT_METRICS}
        may_turn_on = self._generation is None and bool(names & of_text) and self._has_prompts()
        if not may_turn_on and (has_been_scored or (names == {"loss"} and UNNAMED in self.loaders)):
            return

        sums = SetSums(self.loaders)
        outcomes = {name: outcomes_of(loader) for name, loader in self.loaders.items()}
        for steps in (1, None):
            for name, of_set in outcomes.items():
                for outcome in itertools.islice(of_set, steps):
                    sums.add(name, outcome)
            metrics = self._metrics_so_far(sums)
            # A model may have an `exact_match` of its own, which needs no generation.
            if metrics is not None and may_turn_on and not self._references and (names & of_text) - metrics.keys():
                self._start_generating()
                metrics = self._metrics_so_far(sums)
            if metrics is not None and names <= metrics.keys():
                return
        if metrics is not None:
            score_of(dict.fromkeys(metrics, 0.0), self._signed_names, "run the command again")

    def score_answers(self, loaders: Loaders, between_batches: Callable[[], None]) -> dict[str, Metrics]:
        """Return the scores of generated answers by set, if validation generates."""
        references = self._references
        if references and loaders != self.loaders:  # the test data, or a callback's
            try:
                references = self._read(loaders, most=None)
            except ConfigurationError as error:
                logger.warning("No answers are generated for this evaluation. %s", error)
                references = {}
        return score_answers(self._wrapped, references, between_batches, keep_sharded=False)

    def _metrics_so_far(self, sums: SetSums) -> Metrics | None:
        scores = dict.fromkeys(TEXT_METRICS if self._references else (), 0.0)
        with suppress(ArithmeticError, LookupError, ValueError):  # as for a precision, while nothing is predicted
            return sums.metrics(self._model, dict.fromkeys([UNNAMED, *self.loaders], scores))
        return None

    def _has_prompts(self) -> bool:
        loader = next(iter(self.loaders.values()))
        queries = (query for path in loader.files for query in loader.reader.queries(path))
        return isinstance(next(queries, None), Prompt)

    def _start_generating(self) -> None:
        """Read the prompts and generate one token, so that whatever would fail does so before training."""
        import_sacrebleu(_OPTION)
        self._references = self._read(self.loaders, self._settings.max_instances)
        first = next(iter(self._references.values()))
        prompt: Any = next(iter(first.prompts))
        TextGenerator(self._wrapped, first.reader, max_new_tokens=1).answer([prompt], [0])

    @property
    def _settings(self) -> GenerationSettings:
        return self._generation if isinstance(self._generation, GenerationSettings) else GenerationSettings()

    def _read(self, loaders: Loaders, most: int | None) -> dict[str, ReferenceSet]:
        limit = self._settings.max_new_tokens or DEFAULT_NEW_TOKENS

        def read(loader: DataLoader) -> ReferenceSet:
            reader = loader.reader
            return ReferenceSet.read(reader, loader.files, self._model, _OPTION, limit, most or reader.max_instances)

        return Ranks().together(lambda: {name: read(loader) for name, loader in loaders.items()})
