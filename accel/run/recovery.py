"""How two configs differ, which differences a resumed run accepts, and which configs may start over in its folder."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from accel.common.config.blueprint import Blueprint, SectionError, options_of
from accel.common.config.loading import flatten
from accel.common.config.registrable import Registrable
from accel.common.credentials import without_secrets
from accel.common.errors import ConfigurationError, some_of
from accel.common.storage import outputs
from accel.data.sources.corpus import Corpus
from accel.run.config import Experiment
from accel.training.callbacks.base import TrainerCallback
from accel.training.data_fingerprints import DataFingerprint
from accel.training.optim.schedulers import LearningRateScheduler
from accel.training.run_folder import RunFolder, RunRecord
from accel.training.stored_weights import recorded_base

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each dotted key that differs. `None` is unset."""

_RUN_FOLDER_KEYS = ("initial_weights", "deployment", "model_name", "teacher", "_path")
LOADER_MECHANICS = (
    "batch_size",
    "max_tokens",
    "balance",
    "num_workers",
    "persistent_workers",
    "start_method",
    "pin_memory",
    "cache_stream",
    "quiet",
    "type",
)
_TRAINER_MECHANICS = ("type", "checkpointer", "enable_default_callbacks", "profile", "cuda_device")
_MAY_CHANGE = (
    "distributed",
    "test_data_path",
    "evaluate_on_test",
    "data_loader.global_batch_size",  # checked against the run's, however that was arrived at
    "validation_data_loader.global_batch_size",
    "trainer.activation_checkpointing",
    "trainer.compile",
    "model.packing",
    "model.samples_every",
    "trainer.matmul_precision",
    "trainer.deterministic",
    "trainer.whole_step_statistics",  # the workaround for a layout that can't compute them over the step
    *(f"{loader}.{key}" for loader in ("data_loader", "validation_data_loader") for key in LOADER_MECHANICS),
    *(f"trainer.{key}" for key in (*_TRAINER_MECHANICS, "num_epochs", "max_steps", "patience")),
)
_SCORING = (
    "validation_data_path",
    "validation_dataset_reader",
    "validation_data_loader",
    "trainer.validation_metric",
    "trainer.validation_generation",
)
_VALIDATING = (*_SCORING, "trainer.validate_every_num_batches")
"""These leave the training as it is, unless the learning rate follows the scores."""
_VALIDATION_TOKENIZER = "validation_dataset_reader.tokenizer"
_VALIDATION_CALLBACK = "should_validate_callback"


# Resuming.


def check_same_run(
    saved: dict[str, Any],
    new: dict[str, Any],
    global_batch_size: int,
    folder: RunFolder,
    implied: Mapping[str, Any] | None = None,
    has_same_data: bool = False,
) -> Changes:
    """Refuse a config that would train otherwise than the `saved` one. Return its changes to the validation."""
    if not isinstance(saved, dict) or not isinstance(saved.get("trainer") or {}, dict):
        raise ConfigurationError(f"{folder.config}: is not a config. Save the run's config there as JSON.")
    changes = changes_between(saved, new, implied or {}, base_may_move=recorded_base(folder) is not None)
    if changes.get("model.frozen_dtype") == ("nf4", "float32"):
        del changes["model.frozen_dtype"]  # the rounded weights are read, and float32 holds them exactly
    asked = new["data_loader"].get("global_batch_size")
    if asked and float(asked) != global_batch_size:
        changes["data_loader.global_batch_size"] = global_batch_size, asked

    # Before its first score, a misspelt metric can be corrected under any schedule.
    steers = _follows_scores(new) and folder.has_been_scored()

    def is_harmless(key: str) -> bool:
        if is_under(key, "train_data_path"):  # the files have moved
            return has_same_data and not key.endswith(".weight")
        if key in ("model.teacher", "model.teacher_revision"):  # the model knows its teacher by its checksums
            return all(isinstance(name, str) for name in changes.get("model.teacher", ()))
        if key == "trainer.grad_norm":  # the norm is logged in any case, and only a number clips it
            return all(value is None or isinstance(value, bool) for value in changes[key])
        return is_under(key, *_VALIDATING) and not steers

    refused = {key: values for key, values in changes.items() if not is_harmless(key)}
    if refused := refused | overruled_by_kept_tokenizer(changes, saved, new):
        sentences = [f"{folder.path}: can't be resumed with this config, which changes {describe_changes(refused)}."]
        if steers and any(is_under(key, *_VALIDATING) for key in refused):
            sentences.append("Its learning rate follows the validation.")
        if any(is_under(key, "trainer.callbacks") for key in refused):
            sentences.append(
                "A callback can change the training. If yours doesn't, set `only_reports = True` in its class, "
                "and import that class (--include-package) also to remove it."
            )
        if folder.has_checkpoint():
            sentences.append(f"To go on under other settings, fork it into a new folder: -s NEW --from {folder.path}.")
        else:
            sentences.append("It has no checkpoint for --from to fork; --force starts it again.")
        raise ConfigurationError(" ".join(sentences))
    return {key: values for key, values in changes.items() if is_under(key, *_VALIDATING)}


def overruled_by_kept_tokenizer(changes: Changes, saved: dict[str, Any], new: dict[str, Any]) -> Changes:
    """Return the changes to the validation reader's tokenizer, if the run would go on with its copy of the old one."""
    has_copy = saved.get("validation_dataset_reader") and new.get("validation_dataset_reader")
    return {key: values for key, values in changes.items() if has_copy and is_under(key, _VALIDATION_TOKENIZER)}


def changes_scores(
    changes: Iterable[str], before: Mapping[str, DataFingerprint], now: Mapping[str, DataFingerprint]
) -> bool:
    """Return whether the same weights may get another score. `before` and `now` are the fingerprints of the data."""
    sets = [key for key in before.keys() & now.keys() if is_under(key, *_SCORING)]
    has_other_data = any(not before[key].has_content_of(now[key]) for key in sets)
    return has_other_data or any(is_under(key, *_SCORING) for key in changes)


def without_overruled(pins: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Leave out the pins of keys that a resume may change, if this config sets them, or lacks their reader."""
    given = {key for key, value in flatten(config) if value is not None and is_under(key, *_MAY_CHANGE)}
    is_gone = not config.get("validation_dataset_reader")
    return {
        key: value
        for key, value in pins.items()
        if key not in given and not (is_gone and is_under(key, "validation_dataset_reader"))
    }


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


def only_reports(entry: Any) -> bool:
    """Return whether an entry of `trainer.callbacks` says that it leaves the training as it is."""
    return bool(getattr(_registered(TrainerCallback, entry), "only_reports", False))


def _follows_scores(config: dict[str, Any]) -> bool:
    """Return whether the config's schedule may depend on validation scores, as a user's own `step` may."""
    scheduler = _registered(LearningRateScheduler, (config.get("trainer") or {}).get("learning_rate_scheduler"))
    return scheduler is not None and (
        scheduler.follows_validations or not scheduler.step.__module__.startswith("accel.")
    )


def _registered(kind: type[Registrable], section: Any) -> Any:
    """Return the class that a section names, or `None` if there is none by that name here."""
    name = section.get("type") if isinstance(section, dict) else section
    try:
        return kind.resolve_class_name(name)[0] if isinstance(name, str) else None
    except ConfigurationError:
        return None


# Comparing two configs.


def changes_between(
    saved: dict[str, Any], new: dict[str, Any], implied: Mapping[str, Any], base_may_move: bool
) -> Changes:
    """Return the changes that bear on the training or its scores. `implied` has the run's values of unset keys.

    It is no change to spell a default out, to write `{type: 'x'}` for `'x'`, or to use another spelling of a key.
    """
    configs = [_without_reporters(without_secrets(config)) for config in (saved, new)]
    before, after = (_training_keys(flatten(config)) for config in configs)
    if base_may_move:
        _ignore_moved_base(before, after)
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    if keys and all(parsed := [_with_defaults(config) for config in configs]):
        pinned = _training_keys(flatten(dict(implied)))
        old, now = (
            values | {key: value for key, value in pinned.items() if key not in given}
            for values, given in zip(parsed, (before, after), strict=True)
        )
        keys = [key for key in keys if not _means_the_same(key, old, now)]
    return {key: (before.get(key), after.get(key)) for key in keys}


def implied_values(record: RunRecord) -> dict[str, Any]:
    defaults = record.defaults
    return {"trainer.use_amp": defaults.use_amp, "trainer.portable_dropout": defaults.portable_dropout} | record.pins


def describe_changes(changes: Changes) -> str:
    def show(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    return some_of(f"{key} ({show(old)} to {show(new)})" for key, (old, new) in changes.items())


def is_under(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _without_reporters(config: dict[str, Any]) -> dict[str, Any]:
    trainer = dict(config.get("trainer") or {})
    harmless = ["null", *([] if _follows_scores(config) else [_VALIDATION_CALLBACK])]
    trainer["callbacks"] = [
        entry
        for entry in trainer.get("callbacks") or []
        if not only_reports(entry) and (entry.get("type") if isinstance(entry, dict) else entry) not in harmless
    ]
    return {key: value for key, value in config.items() if key != "distributed"} | {"trainer": trainer}


def _training_keys(leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {
        key.removesuffix(".type"): value
        for key, value in leaves
        if value not in ([], {}, None) and not is_under(key, *_MAY_CHANGE)
    }


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config's keys as they are parsed, unset ones too. There are none if this release can't parse it."""

    def leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Blueprint):
            options = options_of(value.constructor).items()
            defaults = {name: option.default for name, option in options if option.default is not option.empty}
            value = defaults | value.arguments | {"type": value.name or None}
        elif is_dataclass(value) and isinstance(value, Registrable):  # a default, such as the optimizer
            value = {each.name: getattr(value, each.name) for each in fields(value)} | {"type": value.registered_name()}
        if isinstance(value, dict | list | tuple):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(item, f"{key}.{name}")
        else:
            yield key[1:], value

    try:
        return _training_keys(leaves(Blueprint.parse(Experiment, config), ""))
    except ConfigurationError:
        return {}


def _means_the_same(key: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    # A key that parsing has renamed is compared by its whole section.
    scope = key if key in old or key in new else key.rpartition(".")[0]
    before, after = ({name: value for name, value in keys.items() if is_under(name, scope)} for keys in (old, new))
    return bool(before) and before == after


def _ignore_moved_base(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Ignore a renamed base model, which its checksums identify, and other keys that repeat its name (a tokenizer)."""
    old_name = before.get("model.model_name")
    new_name = after.get("model.model_name")
    moved = [key for key, value in before.items() if value == old_name and after.get(key) == new_name]
    for key in [*moved, "model.revision"]:
        before.pop(key, None)
        after.pop(key, None)
