"""Loading stored weights into a model. If they omit a base model's tensors, the model must have that same base."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.adapter import PEFT_PREFIX
from accel.checkpoint.base import BasePlace, BaseRecord
from accel.checkpoint.manifest import Manifest
from accel.checkpoint.pretrained_layout import SENTENCE_PREFIX
from accel.checkpoint.quantized import check_unquantized
from accel.checkpoint.reader import list_checkpoints
from accel.checkpoint.sources import PEFT_CONFIG, Adaptation, Saved, open_saved
from accel.checkpoint.tensors import TensorSource
from accel.common.errors import CheckpointError, ConfigurationError, DamagedCheckpoint, some_of
from accel.common.storage.files import read_json
from accel.model import Model
from accel.models.huggingface.lora import is_adapter
from accel.models.huggingface.weights import is_of_reference
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.best_weights import best_weights_at
from accel.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

SCALE_KEYS = {"r": "r", "lora_alpha": "alpha"} | {
    key: key for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
}
"""The keys of peft's config that say how an adapter is applied, each with its name in `lora`."""
_UNKNOWN_VARIANTS = (
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
)


def load_best_weights(folder: RunFolder, model: Model, wrapped: DdpWrappedModel) -> None:
    """Put a run's best weights into a model that was built from its config. Doesn't communicate."""
    folder.find_best()
    load_run_weights(best_weights_at(folder.path), model, wrapped)


def load_run_weights(location: str | Path, model: Model, wrapped: DdpWrappedModel) -> None:
    """Load a weights file or a checkpoint of the run whose config built the model. Doesn't communicate."""
    saved = _open_checked(location, base_place(model))
    # A preference run that is scored as a language model has no use for its reference.
    catalog = wrapped.catalog()
    weights = saved.weights.renamed(lambda name: None if is_of_reference(name) and name not in catalog else name)
    wrapped.load_weights(weights)
    wrapped.set_extra_state(saved.extra_state)


def load_initial_weights(model: Model, wrapped: DdpWrappedModel, location: str) -> None:
    """Load `trainer.initial_weights`, merging their adapter if the model has none. Doesn't communicate."""
    own = model.describe_adapter()
    # Merged weights replace all of the model's, so it need not have been loaded from their base.
    saved = _open_checked(best_weights_at(location), base_place(model) if own else None)
    check_unquantized(saved.weights, wrapped.catalog(), f"trainer.initial_weights: {location}")
    theirs = adapter_config_of(saved)
    if own and theirs:
        check_same_scale(theirs, own.config, location)
    weights = model.translate_weights(
        saved.adapter.merged(saved.weights) if saved.adapter and not own else saved.weights
    )
    _check_ties(
        weights, wrapped, location, bool(theirs and not saved.adapter and not theirs.get("ensure_weight_tying"))
    )

    missing, unexpected = wrapped.load_weights(weights, strict=False)
    if len(missing) == sum(not name.startswith(model.unsaved_prefixes) for name in wrapped.catalog().names()):
        raise ConfigurationError(
            f"trainer.initial_weights: {location} has none of the model's tensors. "
            f"It has {some_of(unexpected, 3)}, and the model has {some_of(missing, 3)}."
        )
    if lost := [name for name in unexpected if ".lora_" in name or name.startswith(SENTENCE_PREFIX)]:
        raise ConfigurationError(
            f"trainer.initial_weights: {location} computes with {some_of(lost, 3)}, for which the model has no place. "
            "Give it the same `model_name` and `pooling`, and leave `lora.target_modules` unset."
        )
    wrapped.set_extra_state(saved.extra_state)
    logger.info("Initial weights from %s.", saved.weights.origin)
    if theirs and not saved.adapter:  # all else is the base's
        missing = [name for name in missing if is_adapter(name)]
    if missing:
        logger.warning("Missing from the initial weights, and left as initialised: %s.", some_of(missing, 20))
    if unexpected:
        logger.warning("Unexpected in the initial weights, and ignored: %s.", some_of(unexpected, 20))


def adapter_config_of(saved: Saved) -> dict[str, Any] | None:
    """Return the content of peft's `adapter_config.json`, if the weights have an adapter."""
    if saved.adapter:
        return dict(saved.adapter.config)
    path = Path(saved.weights.origin).with_name(PEFT_CONFIG)
    if not path.is_file() or not any(name.startswith(PEFT_PREFIX) for name in saved.weights.catalog.tensors):
        return None
    config = read_json(path)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ConfigurationError(f"{path}: is not of a LoRA adapter. Merge it into its base with peft.")
    start = config.get("init_lora_weights")
    changes_base = isinstance(start, str) and start not in ("gaussian", "eva", "orthogonal")
    if others := [key for key in _UNKNOWN_VARIANTS if config.get(key)] + ["init_lora_weights"] * changes_base:
        raise ConfigurationError(f"{path}: its `{others[0]}` can't be trained here. Merge it into its base with peft.")
    return config


def check_same_scale(theirs: Mapping[str, Any], own: Mapping[str, Any], location: str) -> None:
    """Refuse to apply a trained adapter in another way. Both are configs of peft."""
    for key, name in SCALE_KEYS.items():
        if (theirs.get(key) or None) != (own.get(key) or None):
            raise ConfigurationError(
                f"model.lora.{name}: is {json.dumps(own.get(key))}, but the adapter in {location} was trained with "
                f"{json.dumps(theirs.get(key))}, so it would be applied at another scale. Leave the key out."
            )


def _check_ties(weights: TensorSource, wrapped: DdpWrappedModel, location: str, may_untie: bool) -> None:
    """Refuse different values for tied tensors, since one would be lost. peft unties a module that it fully trains."""
    names = {own: theirs for theirs, own in wrapped.match_names(weights.catalog.names()).items()}
    for pair in wrapped.catalog().ties.items():
        given = [names[name] for name in pair if name in names]
        starts = [next(weights.chunks(name), torch.empty(0)).float() for name in given]
        if (len(given) == 1 and may_untie) or (len(given) == 2 and not torch.equal(*starts)):
            raise ConfigurationError(
                f"trainer.initial_weights: {location} has different values for '{pair[0]}' and '{pair[1]}', which the "
                "model ties. Name the model that they come from, or untie them: `config: {tie_word_embeddings: false}`."
            )


def base_place(model: Model) -> BasePlace | None:
    base = model.describe_base()
    return base.place if base else None


def recorded_base(folder: RunFolder) -> BaseRecord | None:
    """Return the base model of the run's adapter, from its newest checkpoint or else its best weights."""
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
    """Open the weights, checking their base first: a wrong base would otherwise show as a confusing shape mismatch."""
    saved = open_saved([location], place)
    if saved.base and saved.adapter:
        saved.base.find_files(saved.weights.origin)
    return saved
