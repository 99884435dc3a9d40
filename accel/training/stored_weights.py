"""Opening stored weights for a model. If they leave tensors to a base, the model's own base must be that one."""

import logging
import os
from contextlib import suppress
from dataclasses import replace

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BasePlace, BaseRecord
from accel.checkpoint.manifest import Manifest
from accel.checkpoint.reader import list_checkpoints
from accel.checkpoint.sources import Saved, open_saved
from accel.checkpoint.weights_metadata import Adaptation
from accel.common.errors import CheckpointError, DamagedCheckpoint
from accel.models.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def load_best_weights(folder: RunFolder, model: Model, wrapped: DdpWrappedModel) -> None:
    """Put a run's best weights into a model that was built from its config. Doesn't communicate."""
    wrapped.load_weights(_open_checked(folder.find_best(), base_place(model)).weights)


def open_initial_weights(location: str, model: Model) -> Saved:
    """For a model without an adapter, the weights of a run with one come merged."""
    own = model.describe_adapter()
    # Merged weights replace all of the model's, so it need not have been loaded from their base.
    saved = _open_checked(location, base_place(model) if own else None)
    if saved.adapter is None:
        return saved
    if own is None:
        return replace(saved, weights=saved.adapter.merged(saved.weights))
    _warn_of_other_scale(saved.adapter, own, location)
    return saved


def base_place(model: Model) -> BasePlace | None:
    base = model.describe_base()
    return base.place if base else None


def recorded_base(folder: RunFolder) -> BaseRecord | None:
    """The base of the run's adapter, as its newest checkpoint names it, or else its best weights."""
    for path in reversed(list_checkpoints(folder.checkpoints)):
        with suppress(DamagedCheckpoint):
            return Manifest.read(path).base
    with suppress(CheckpointError):
        adaptation = Adaptation.of_file(folder.best)
        return adaptation.base if adaptation.adapter else None
    return None


def check_same_base(folder: RunFolder, model: Model) -> None:
    """Refuse to go on with a run on another base than it was trained on."""
    if base := recorded_base(folder):
        base.moved_to(base_place(model)).find_files(str(folder.path))


def _open_checked(location: str | os.PathLike[str], place: BasePlace | None) -> Saved:
    """Another base may well have other shapes, and the message should name the cause."""
    saved = open_saved([location], place)
    if saved.base and saved.adapter:
        saved.base.find_files(saved.weights.origin)
    return saved


def _warn_of_other_scale(stored: Adapter, own: Adapter, location: str) -> None:
    for name, update in own.updates.items():
        if name in stored.updates and stored.updates[name].scale != update.scale:
            logger.warning(
                "The adapter in %s was trained at a scale of %g, and this model applies it at %g. "
                "For the same outputs, give `lora` the same `alpha` and `r`.",
                location,
                stored.updates[name].scale,
                update.scale,
            )
            return
