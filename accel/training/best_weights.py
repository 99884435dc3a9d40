"""Validation scores, and `best.safetensors`, which is never replaced by worse weights.

A resumed run repeats the steps after its checkpoint, and may take one for the best so far, although the file holds
later and better weights. So the file's metadata records its own score.
"""

import itertools
import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel.checkpoint.consolidate import write_safetensors
from accel.checkpoint.reader import Checkpoint, checkpoint_name, list_checkpoints
from accel.checkpoint.safetensors_file import read_metadata
from accel.checkpoint.sources import Adaptation, encode_extra_state, encode_ties, open_saved
from accel.common.errors import CheckpointError, ConfigurationError, did_you_mean
from accel.common.storage import outputs
from accel.common.storage.paths import local_path
from accel.model import Model
from accel.training.progress import MetricSums
from accel.training.run_folder import RunFolder
from accel.training.steps import Outcome

logger = logging.getLogger(__name__)


# Validation scores.


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, Any]
    score: float
    is_best: bool


def score_of(metrics: dict[str, Any], signed_names: list[str]) -> float:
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


def check_metric_names(model: Model, outcomes: Iterator[Outcome], signed_names: list[str]) -> None:
    """Collective, in evaluation mode. Check the metric names, by running validation steps until all have come.

    One step is usually enough, but a metric may be missing until an example of some class has come.
    """
    names = {signed[1:] for signed in signed_names}
    if names == {"loss"}:
        return
    metric_sums = MetricSums()
    for some_outcomes in (itertools.islice(outcomes, 1), outcomes):
        for outcome in some_outcomes:
            metric_sums.add(outcome.loss, outcome.weight, outcome.counts)
        metrics = None
        with suppress(ArithmeticError, LookupError, ValueError):  # such as a precision, when nothing has been predicted
            metrics = metric_sums.metrics(model)
        if metrics is not None and names <= metrics.keys():
            return
    if metrics is not None:
        score_of(metrics, signed_names)


# The best weights.


@dataclass(frozen=True)
class BestScore:
    """The step and validation score of a set of weights."""

    step: int
    score: float | None
    """Higher is better. `None` if they were not validated."""
    epoch: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)

    def is_better_than(self, other: "BestScore") -> bool:
        """Compare by score; any score beats none. If neither has one, the later step wins."""
        if self.score is None:
            return other.score is None and self.step > other.step
        return other.score is None or self.score > other.score

    def to_metadata(self) -> dict[str, str]:
        score = "" if self.score is None else repr(float(self.score))
        validation = json.dumps({"epoch": self.epoch, "metrics": self.metrics}, default=str)
        return {"accel_step": str(self.step), "accel_score": score, "accel_validation": validation}

    @staticmethod
    def of_file(path: Path) -> "BestScore | None":
        try:
            metadata = read_metadata(path)
            score = metadata["accel_score"]
            validation = json.loads(metadata.get("accel_validation", "{}"))
            return BestScore(int(metadata["accel_step"]), float(score) if score else None, **validation)
        except (CheckpointError, KeyError, TypeError, ValueError):
            return None


def best_weights_at(location: str | Path) -> str | Path:
    """Return where the best weights are, if `location` is a run's folder, and else `location` itself."""
    folder = RunFolder(local_path(location))
    if not folder.best.is_file():
        return location
    best_score = BestScore.of_file(folder.best)
    checkpoints = list_checkpoints(folder.checkpoints)
    if best_score is None or not checkpoints:
        return folder.best
    same_step = folder.checkpoints / checkpoint_name(best_score.step)
    if best_score.score is None and checkpoints[-1].name > same_step.name:  # the run was made longer, and has not ended
        return checkpoints[-1]
    # A file without validation metadata is in an older format, which lacked the model's extra state.
    if best_score.epoch is None and same_step in checkpoints and open_saved([same_step]).extra_state:
        return same_step
    return folder.best


def offer_best(folder: RunFolder, checkpoint: Checkpoint, best_score: BestScore, adaptation: Adaptation) -> None:
    """Write the checkpoint's weights as the run's best, unless it has better ones. A base model's are omitted."""
    path = folder.best
    if path.exists():
        held = BestScore.of_file(path)
        is_better = held is not None and held.is_better_than(best_score)
        # Only `accel train`, which writes the record, checks that the folder holds the same training throughout.
        if held and is_better and folder.record.exists():
            logger.info("%s keeps the weights of step %d, from before the run was resumed.", path, held.step)
            return
        if held is None or is_better:
            kept = outputs.set_aside(path)
            logger.warning("The weights in %s may be better than this step's. They are kept as %s.", path, kept.name)

    weights = checkpoint.weights
    if adaptation.base:
        weights = weights.only(set(weights.catalog.names()).difference(adaptation.base.catalog().names()))
    extra_tensors, extra_metadata = encode_extra_state(checkpoint.extra_state())
    metadata = best_score.to_metadata() | adaptation.to_metadata() | encode_ties(weights.catalog) | extra_metadata
    write_safetensors(path, weights | extra_tensors, metadata=metadata)
