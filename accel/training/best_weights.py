"""`best.safetensors`, which is never replaced by worse weights.

A resumed run repeats the steps after its checkpoint, and may take one for the best so far, although the file holds
later and better weights. So the file's metadata records its own score.
"""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel.checkpoint.consolidate import write_safetensors
from accel.checkpoint.reader import Checkpoint, checkpoint_name, list_checkpoints
from accel.checkpoint.safetensors_file import read_metadata
from accel.checkpoint.sources import Adaptation, encode_extra_state, encode_ties, open_saved
from accel.common.errors import CheckpointError
from accel.common.storage import outputs
from accel.common.storage.paths import local_path
from accel.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BestScore:
    """The step and validation score of a set of weights."""

    step: int
    score: float | None
    """Higher is better. `None` if they were not validated."""
    epoch: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    yardstick: int = 0
    """That of the run's record when they were validated."""

    def is_better_than(self, other: "BestScore") -> bool:
        """Compare by score; any score beats none. If neither has one, the later step wins."""
        if self.score is None:
            return other.score is None and self.step > other.step
        return other.score is None or self.score > other.score

    def to_metadata(self) -> dict[str, str]:
        score = "" if self.score is None else repr(float(self.score))
        validation = json.dumps(
            {"epoch": self.epoch, "metrics": self.metrics, "yardstick": self.yardstick}, default=str
        )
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
        is_better = held is not None and held.yardstick == best_score.yardstick and held.is_better_than(best_score)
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
