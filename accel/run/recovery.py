"""Which changes to a config a resumed run accepts, and which configs may start over in a run's folder."""

import json
from typing import Any

from accel.common.config.blueprint import SectionError
from accel.common.config.loading import flatten
from accel.common.credentials import without_secrets
from accel.common.errors import ConfigurationError, some_of
from accel.common.storage import outputs
from accel.data.sources.corpus import Corpus
from accel.training.callbacks.base import TrainerCallback
from accel.training.run_folder import RunFolder
from accel.training.stored_weights import recorded_base

_RUN_FOLDER_KEYS = ("initial_weights", "deployment", "model_name", "_path")
_LOADER_MECHANICS = (
    "batch_size",
    "max_tokens",
    "balance",
    "num_workers",
    "persistent_workers",
    "start_method",
    "pin_memory",
    "cache_stream",
    "quiet",
)
_TRAINER_MECHANICS = ("num_epochs", "max_steps", "checkpointer", "enable_default_callbacks", "profile", "cuda_device")
_MAY_CHANGE = (
    "distributed",
    "data_loader.global_batch_size",  # checked against the run's, however that was arrived at
    "validation_data_loader.global_batch_size",
    "trainer.activation_checkpointing",
    "trainer.compile",
    "model.packing",
    "trainer.matmul_precision",
    "trainer.deterministic",
    "trainer.whole_step_statistics",  # the workaround for a layout that can't compute them over the step
    *(f"{loader}.{key}" for loader in ("data_loader", "validation_data_loader") for key in _LOADER_MECHANICS),
    *(f"trainer.{key}" for key in _TRAINER_MECHANICS),
)


def check_same_run(saved: dict[str, Any], new: dict[str, Any], global_batch_size: int, folder: RunFolder) -> None:
    if not isinstance(saved, dict) or not isinstance(saved.get("trainer") or {}, dict):
        raise ConfigurationError(f"{folder.config}: is not a config. Save the run's config there as JSON.")
    before = _training_keys(saved)
    after = _training_keys(new)
    if not folder.has_been_scored():  # so a misspelt metric can still be corrected
        for key in before | after:
            if key.startswith("trainer.validation_metric"):
                before[key] = after[key] = None
    if recorded_base(folder):
        _ignore_moved_base(before, after)
    if (before.get("model.frozen_dtype"), after.get("model.frozen_dtype")) == ("nf4", "float32"):
        after["model.frozen_dtype"] = "nf4"  # the rounded weights are read, and float32 holds them exactly
    asked = new["data_loader"].get("global_batch_size")
    if asked and float(asked) != global_batch_size:
        before["data_loader.global_batch_size"] = global_batch_size
        after["data_loader.global_batch_size"] = asked
    changes = [
        f"{key} ({_show(before, key)} to {_show(after, key)})"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    if changes:
        raise ConfigurationError(
            f"{folder.path}: can't be resumed with this config, which changes {some_of(changes)}. "
            "To train on from its weights with other settings, use a new folder and trainer.initial_weights."
        )


def without_overruled(pins: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Leave out the pins of keys that a resume may change, if this config sets them."""
    given = {key for key, value in flatten(config) if value is not None and _may_change(key)}
    return {key: value for key, value in pins.items() if key not in given}


def check_inputs_survive(config: dict[str, Any], folder: RunFolder) -> None:
    """Refuse a config that names, under any key, something that --force would delete."""
    files = folder.own_files()
    subfolders = {folder.path / parent for path in files for parent in path.relative_to(folder.path).parents[:-1]}
    for key, value in flatten(config):
        # A run may well be named after its model or its reader, so the folder itself counts only where a path belongs.
        is_data = key.partition(".")[0].endswith("_data_path")
        doomed = [*files, *subfolders]
        if is_data or key.endswith(_RUN_FOLDER_KEYS):
            doomed.append(folder.path)
        if isinstance(value, str) and outputs.input_among(doomed, Corpus.inputs_of(value) if is_data else [value]):
            cause = f"{value} is in the folder that --force deletes. Copy it elsewhere, or choose another folder."
            raise SectionError(tuple(key.split(".")), cause)


def _ignore_moved_base(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Ignore a renamed base model, which its checksums identify, and other keys that repeat its name (a tokenizer)."""
    old_name = before.get("model.model_name")
    new_name = after.get("model.model_name")
    moved = [key for key, value in before.items() if value == old_name and after.get(key) == new_name]
    for key in [*moved, "model.revision"]:
        before.pop(key, None)
        after.pop(key, None)


def _training_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return the flattened keys that affect training. `{type: 'x'}` and its short form `'x'` compare equal."""
    trainer = dict(config.get("trainer") or {})
    trainer["callbacks"] = [entry for entry in trainer.get("callbacks") or [] if not _only_reports(entry)]
    return {
        key.removesuffix(".type"): value
        for key, value in flatten(without_secrets(config | {"trainer": trainer}))
        if value not in ([], {}, None) and not _may_change(key)
    }


def _may_change(key: str) -> bool:
    return any(key == allowed or key.startswith(f"{allowed}.") for allowed in _MAY_CHANGE)


def _only_reports(entry: Any) -> bool:
    name = entry if isinstance(entry, str) else entry.get("type")
    if name not in TrainerCallback.list_available():
        return False
    return getattr(TrainerCallback.resolve_class_name(name)[0], "only_reports", False)


def _show(keys: dict[str, Any], key: str) -> str:
    return json.dumps(keys[key], ensure_ascii=False) if key in keys else "unset"
