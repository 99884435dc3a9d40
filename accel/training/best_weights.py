"""`best.safetensors`, which is never replaced by worse weights.

A resumed run repeats the epochs after its checkpoint, and takes each for the best so far, although the file may hold a
later and better one. So the file itself says how good it is.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from accel.checkpoint.export import write_safetensors
from accel.checkpoint.safetensors_file import read_metadata
from accel.checkpoint.tensors import TensorSource
from accel.checkpoint.weights_metadata import Adaptation
from accel.common import outputs
from accel.common.errors import CheckpointError
from accel.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Standing:
    """How good some weights are."""

    step: int
    score: float | None
    """Higher is better. `None` if they were not validated."""

    def is_better_than(self, other: "Standing") -> bool:
        """A score beats none. Without any, more training counts as better."""
        if self.score is None:
            return other.score is None and self.step > other.step
        return other.score is None or self.score > other.score

    def to_metadata(self) -> dict[str, str]:
        score = "" if self.score is None else repr(float(self.score))
        return {"accel_step": str(self.step), "accel_score": score}

    @staticmethod
    def of_file(path: Path) -> "Standing | None":
        try:
            metadata = read_metadata(path)
            score = metadata["accel_score"]
            return Standing(int(metadata["accel_step"]), float(score) if score else None)
        except (CheckpointError, KeyError, ValueError):
            return None


def offer_best(
    folder: RunFolder, weights: TensorSource, standing: Standing, adaptation: Adaptation | None = None
) -> None:
    """Write the weights as the run's best, unless it has better ones. Those that a base has are left out."""
    path = folder.best
    if path.exists():
        held = Standing.of_file(path)
        is_better = held is not None and held.is_better_than(standing)
        # Only `accel train`, which writes the record, checks that the folder holds the same training throughout.
        if held and is_better and folder.record.exists():
            logger.warning(
                "%s keeps the weights of step %d, from before the run was resumed: they are better than those of "
                "step %d, which metrics.json describes.",
                path,
                held.step,
                standing.step,
            )
            return
        if held is None or is_better:
            kept = outputs.set_aside(path)
            logger.warning("The weights in %s may be better than this step's. They are kept as %s.", path, kept.name)

    adaptation = adaptation or Adaptation()
    if adaptation.base:
        weights = weights.only(set(weights.catalog.names()).difference(adaptation.base.catalog().names()))
    write_safetensors(path, weights, metadata=standing.to_metadata() | adaptation.to_metadata())
