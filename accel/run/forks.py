"""`train --from`: finding the run that a fork begins from, checking that the two fit, and what the fork takes over.

A fork reads its parent only until it has saved its first checkpoint, which it does before its first step. From then on
it is resumed like any other run.
"""

import logging
import math
import os
import re
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.manifest import GROUP_OF, MANIFEST_NAME, OPTIMIZER
from accel.checkpoint.quantized import unpacked
from accel.checkpoint.reader import Checkpoint, list_checkpoints
from accel.checkpoint.tensors import plain_names
from accel.common import devices, nf4
from accel.common.config.blueprint import SectionError, options_of
from accel.common.config.loading import load_config
from accel.common.credentials import without_credentials, without_secrets
from accel.common.data_warnings import counted
from accel.common.errors import CheckpointError, ConfigurationError, DamagedCheckpoint, some_of
from accel.common.ranks import Ranks
from accel.common.storage.files import read_json, writing_to
from accel.common.storage.kept_files import KeptFiles
from accel.common.storage.paths import local_path
from accel.data.loader import DataLoader
from accel.data.order import Bookmark, Offsets, Position, SourcePlace
from accel.data.sources.corpus import Source, sources_of
from accel.migrations.runs import read_run
from accel.model import Model
from accel.run.config import Config, Experiment
from accel.run.inheritance import Pins, first_pins
from accel.run.recovery import (
    Changes,
    changes_between,
    changes_scores,
    describe_changes,
    implied_values,
    is_under,
    overruled_by_kept_tokenizer,
    without_overruled,
)
from accel.training.checkpointer import ForkPoint
from accel.training.data_fingerprints import DataFingerprint
from accel.training.optim.optimizers import Muon, Optimizer
from accel.training.progress import Progress
from accel.training.run_folder import ForkRecord, RunFolder, RunRecord
from accel.training.stored_weights import SCALE_KEYS, base_place

logger = logging.getLogger(__name__)

_WAY_OUT = "To start another training from its weights, leave --from out and set trainer.initial_weights."
_TRAINING = "train_data_path"
# The checkpoint and the kept files overrule most of these keys. The others change what the same weights mean.
_FIXED = re.compile(
    r"model|model\.(task|model_name|revision|pretrained)|model\.(.*[._])?heads?|trainer\.initial_weights"
    r"|model\.teacher\..*|dataset_reader\.(tokenizer|labels)(\..*)?"
)
_ADAMS = {"adam", "adamw", "huggingface_adamw", "sparse_adam", "dense_sparse_adam"}


# Finding the parent. All of this only reads.


def find_fork_point(location: str, folder: RunFolder) -> Path:
    """Return the checkpoint that `location` stands for, and refuse a `folder` in which the fork would touch its run."""
    place = f"--from {without_credentials(location)}"
    if not location:  # as when a shell variable is not set
        raise ConfigurationError("--from: is empty. Give a run's folder, or one of its checkpoints.")
    try:
        path = Path(os.path.abspath(local_path(location)))
    except ConfigurationError as error:
        raise ConfigurationError(f"--from {error}") from None
    found = list_checkpoints(RunFolder(path).checkpoints) or list_checkpoints(path) or [path]
    checkpoint = found[-1]
    if RunFolder(path).record.is_file() and checkpoint == path:
        raise ConfigurationError(f"{place}: has no checkpoint, and so no optimizer state to fork. {_WAY_OUT}")
    if not (checkpoint / MANIFEST_NAME).is_file() and checkpoint == path:
        raise ConfigurationError(f"{place}: is neither the folder of an accel run nor a checkpoint. {_WAY_OUT}")
    if (run := _run_of(checkpoint)) is None:
        raise ConfigurationError(f"{place}: lacks the run.json and config.json of its run. {_WAY_OUT}")

    new = folder.path.resolve()
    is_inside = new.is_relative_to(run.path.resolve()) or new.is_relative_to(run.checkpoints.resolve())
    if is_inside or checkpoint.resolve().is_relative_to(folder.checkpoints.resolve()):
        raise ConfigurationError(
            f"{folder.path}: is part of the run that --from names, which a fork leaves as it is. Choose another folder."
        )
    return checkpoint


def check_same_parent(location: str, record: RunRecord, folder: RunFolder) -> None:
    """Refuse to resume a run with a `--from` that it didn't begin with. The parent may be gone by now."""
    if record.fork is None:
        raise ConfigurationError(
            f"{folder.path}: holds a run that is no fork. Leave --from out to go on with it, or choose another folder."
        )
    path = Path(os.path.expanduser(location))
    run, checkpoint = Path(record.fork.run), Path(record.fork.checkpoint)
    is_same = path.resolve() in {each.resolve() for each in (run, checkpoint, checkpoint.parent)}
    if path.exists() and run.exists() and not is_same:  # without the old one, it may just have moved
        raise ConfigurationError(
            f"{folder.path}: is a fork of {checkpoint}, and not of {location}. "
            "Leave --from out to go on with it, or choose another folder."
        )


def _run_of(checkpoint: Path) -> RunFolder | None:
    # The run's `checkpoints` may be a link to another disk, and `checkpoint` itself a link into a run.
    runs = [RunFolder(path.parent.parent) for path in (checkpoint, checkpoint.resolve())]
    return next((run for run in runs if run.record.is_file() and run.config.is_file()), None)


@dataclass(frozen=True)
class Parent:
    """A run at one of its checkpoints, beside the config of its fork."""

    folder: RunFolder
    config: dict[str, Any]
    record: RunRecord
    checkpoint: Checkpoint
    progress: Progress
    fork: Config

    @staticmethod
    def at(path: Path, fork: Config, device: torch.device = devices.HOST, ranks: Ranks | None = None) -> "Parent":
        """Open a checkpoint that `find_fork_point` gave. `ranks` share the checking of its files, without messages."""
        try:
            checkpoint = Checkpoint(path, *((ranks.rank, ranks.size) if ranks else ()))
            with checkpoint.decoding("trainer"):
                progress = Progress(**checkpoint.value("trainer")["progress"])
        except DamagedCheckpoint as error:
            raise ConfigurationError(f"--from {error} Name another checkpoint of the run.") from None
        folder = _run_of(path) or RunFolder(path.parent.parent)
        config = read_json(folder.config)
        if not isinstance(config, dict) or not {"model", "trainer", "data_loader", _TRAINING} <= config.keys():
            raise ConfigurationError(f"{folder.config}: is not a config. Save the run's config there as JSON.")
        return Parent(folder, config, read_run(folder, config, device), checkpoint, progress, fork)

    @cached_property
    def changes(self) -> Changes:
        implied = implied_values(self.record)
        if weights := self.config["trainer"].get("initial_weights"):  # a fork reads none, so it need not name them
            implied["trainer.initial_weights"] = weights
        return changes_between(self.config, self.fork.data, implied, base_may_move=self.checkpoint.base is not None)

    # The record and the files.

    def hand_down(self, record: RunRecord, world_size: int) -> None:
        """Fill in the record of a fork that has no checkpoint yet. Refuses a config that is of another model."""
        fixed = {key: values for key, values in self.changes.items() if _FIXED.fullmatch(key)}
        if fixed := fixed | overruled_by_kept_tokenizer(self.changes, self.config, self.fork.data):
            raise ConfigurationError(
                f"{self.folder.path}: can't be forked with this config, which changes {describe_changes(fixed)}. "
                f"A fork keeps its parent's model and tokenizer. {_WAY_OUT}"
            )
        experiment = self.fork.parse()
        if record.fork is None:
            record.global_batch_size = self._global_batch_size(experiment, world_size)
        record.defaults = self.record.defaults
        record.pins = self._pins(experiment)
        state = self.record.reader_state or {}
        record.reader_state = None if "dataset_reader" in self.changes and "labels" not in state else state

        changes = dict(self.changes)
        if record.global_batch_size != self.record.global_batch_size:
            changes["data_loader.global_batch_size"] = self.record.global_batch_size, record.global_batch_size
        run = str(self.folder.path)
        record.fork = ForkRecord(
            run=run, checkpoint=str(self.checkpoint.folder), step=self.progress.step, changes=changes
        )

    def kept_files(self) -> KeptFiles:
        has_other_teacher = self.changes.keys() & {"model.teacher", "model.teacher_revision", "model.frozen_dtype"}
        renewed = ("rewards", "teacher") if has_other_teacher else ("rewards",)
        return KeptFiles(self.folder.path, True, has_all_weights=self.checkpoint.base is None, renewed=renewed)

    def copy_logs(self, folder: RunFolder) -> None:
        """Give the fork its parent's history. The trainer cuts the lines after the checkpoint, as in a resume."""
        epochs = [self.folder.path / f"metrics_epoch_{epoch}.json" for epoch in range(self.progress.epoch)]
        for path in filter(Path.is_file, [self.folder.steps, self.folder.validations, *epochs]):
            with writing_to(folder.path / path.name):
                shutil.copyfile(path, folder.path / path.name)

    def _global_batch_size(self, experiment: Experiment, world_size: int) -> int:
        """Return the fork's. As in a resume, another number of processes doesn't change it."""
        is_same_pass = experiment.data_loader.batch_size == self.config["data_loader"].get("batch_size")
        is_same = is_same_pass and "trainer.num_gradient_accumulation_steps" not in self.changes
        if is_same and not experiment.data_loader.global_batch_size:
            return self.record.global_batch_size
        return experiment.global_batch_size(world_size)

    def _pins(self, experiment: Experiment) -> Pins:
        """Return the parent's pins, but for the keys to which the fork gives other values."""
        data = self.fork.data
        pins = first_pins(data | {"trainer": {}}, experiment.dataset_reader, experiment.model)
        if weights := self.config["trainer"].get("initial_weights"):  # they decide what the reference model is
            pins["trainer.initial_weights"] = weights
        for key, value in without_overruled(self.record.pins, data).items():
            section, option, *_ = key.split(".")
            blueprint = getattr(experiment, section, None)
            if blueprint is None or (section in self.changes and option not in options_of(blueprint.constructor)):
                continue
            changed = [each for each in self.changes if is_under(each, key)]
            if not changed:
                pins[key] = value
            elif key == "model.config":  # which holds the config's own entries too
                inherited = {name: entry for name, entry in value.items() if f"{key}.{name}" not in changed}
                pins[key] = inherited | (data["model"].get("config") or {})
        return pins

    # The model and the optimizer.

    def check_fits(self, model: Model) -> None:
        """Refuse a model, as it was built, that the checkpoint's weights are not for."""
        stored = unpacked(self.checkpoint.weights).catalog
        parameters = {
            name: parameter
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if not name.startswith(model.unsaved_prefixes)
        }
        names = plain_names(list(parameters))
        shapes = {names[name]: tuple(nf4.weight_shape(parameter)) for name, parameter in parameters.items()}
        faults = [
            f"'{name}' has shape {list(stored[name].shape)} there and {list(shape)} here"
            if name in stored
            else f"it has no '{name}'"
            for name, shape in shapes.items()
            if name not in stored or tuple(stored[name].shape) != shape
        ]
        trained = self.checkpoint.values_under(GROUP_OF)
        faults += [f"this model has no '{name}'" for name in trained if name not in shapes]
        if not faults and (own := model.describe_adapter()) and (theirs := self.checkpoint.manifest.adapter):
            scales = {name: (theirs.config.get(key), own.config.get(key)) for key, name in SCALE_KEYS.items()}
            faults += [
                f"`lora.{name}` is {old} there and {new} here" for name, (old, new) in scales.items() if old != new
            ]
        if faults:
            raise CheckpointError(
                f"{self.folder.path}: can't be forked with this config, whose model has another shape: "
                f"{some_of(faults, 3)}. Give it the parent's `model` section."
            )
        if self.checkpoint.base:
            self.checkpoint.base.moved_to(base_place(model)).find_files(str(self.checkpoint.folder))

    def _takes_optimizer_state(self, optimizer: Optimizer) -> bool:
        """Return whether the fork's optimizer keeps the state that the checkpoint has, such as Adam's moments."""
        if not any(is_under(key, "trainer.optimizer") for key in self.changes):
            return True
        saved = {name.rpartition("/")[2] for name in self.checkpoint.tensors.under(OPTIMIZER).catalog.tensors}
        types = {name or "adam" for name in self.changes.get("trainer.optimizer", ())}
        is_same_kind = types <= _ADAMS and not any(key.endswith(".hidden") for key in self.changes)
        needed = None if isinstance(optimizer, Muon) else optimizer.state_names()  # Muon makes what it lacks
        if is_same_kind and set(needed or ()) <= saved:
            return True
        if saved:
            logger.warning("trainer.optimizer: keeps other state than the parent's, so it starts with none.")
        return False

    # The place in the data.

    def fork_point(
        self, experiment: Experiment, record: RunRecord, loader: DataLoader, iterations: int, allow_changed_data: bool
    ) -> ForkPoint:
        """Move `loader` to the parent's place, and note that in the fork's `record`, which has its fingerprints.

        The fork takes `iterations` optimizer steps on each step of the loader's order.
        """
        assert record.fork is not None
        bookmark = self._bookmark(experiment, record.data[_TRAINING], allow_changed_data)
        progress = self._progress_in(loader, bookmark, iterations)
        epoch = progress.epoch + progress.epoch_is_read
        settings = experiment.trainer
        if progress.step >= (settings.max_steps or math.inf) or epoch >= (settings.epoch_limit or math.inf):
            key = "max_steps" if progress.step >= (settings.max_steps or math.inf) else "num_epochs"
            raise SectionError(
                ("trainer", key),
                f"leaves nothing to train: a fork counts on from {self.checkpoint.folder}, which is at step "
                f"{progress.step}, with {counted(epoch, 'epoch')} done. Raise it, or name an earlier checkpoint.",
            )
        record.fork.offsets = loader.order.offsets
        if per_epoch := loader.settings.batches_per_epoch or loader.order.steps:
            length = loader.settings.batches_per_epoch or loader.order.steps_in(progress.data_cycle) or per_epoch
            steps_left = length * iterations - (0 if progress.epoch_is_read else progress.step_in_epoch)
            record.fork.extra_steps = progress.step + steps_left - (epoch + 1) * per_epoch * iterations
        has_same_validation = not changes_scores(self.changes, self.record.data, record.data)
        takes_state = self._takes_optimizer_state(settings.optimizer)
        return ForkPoint(self.checkpoint.folder, progress, self.changes, takes_state, has_same_validation)

    def _bookmark(self, experiment: Experiment, now: DataFingerprint, allow_changed_data: bool) -> Bookmark:
        """Return the parent's place, for the sources of the fork."""
        old = sources_of(self.config[_TRAINING])
        new = sources_of(without_secrets(experiment.train_data_path))
        size = self.checkpoint.value("trainer")["examples"]
        bookmark = Bookmark.of(
            self.progress.position,
            self.record.fork.offsets if self.record.fork else Offsets(),
            [source.weight for source in old if source.weight],
            size,
            self.record.global_batch_size,
            bool(self.config["data_loader"].get("drop_last")),
        )
        before = self.record.data.get(_TRAINING)
        places: list[SourcePlace | None] = list(bookmark.sources)
        if not (before and before.has_content_of(now) and len(old) == len(new)):  # else the files may have moved
            by_files = {_files_of(source): place for source, place in zip(old, places, strict=True)}
            places = [by_files.pop(_files_of(source), None) for source in new]

        # A source of a mix goes on by its count. Any other data has a place only as long as its examples are the same.
        has_changed = bool(before and not before.has_content_of(now) and not allow_changed_data)
        is_resized = None not in (size, now.examples) and size != now.examples
        if not (old[0].weight or new[0].weight) and places[0] and (has_changed or is_resized):
            logger.warning("%s: has other examples than the parent read, so it is read from its beginning.", new[0])
            places = [None]
        return replace(bookmark, sources=places, examples=bookmark.examples if any(places) else 0)

    def _progress_in(self, loader: DataLoader, bookmark: Bookmark, iterations: int) -> Progress:
        """Return the parent's progress, with the same place counted in the steps of `loader`."""
        progress = replace(self.progress)
        position = loader.order.go_on_from(bookmark)
        limit = loader.settings.batches_per_epoch
        steps = loader.order.steps_in(position.cycle)
        if steps is not None and position.step >= steps:  # `drop_last` drops all that is left
            position = Position(position.cycle + 1, 0)
            progress.epoch_is_read |= not limit
        if not progress.epoch_is_read:
            before = int(self.changes.get("model.num_iterations", (iterations,))[0] or 1)
            done, repeats = divmod(progress.step_in_epoch, before)
            done = min(done, limit - 1) if limit else position.step
            progress.step_in_epoch = done * iterations + (repeats if before == iterations else 0)
        progress.data_cycle, progress.data_step = position.cycle, position.step
        return progress


def _files_of(source: Source) -> tuple[str, ...]:
    return tuple(os.path.abspath(os.path.expanduser(location)) for location in source.locations)


def describe_fork(fork: ForkRecord) -> str:
    changes = f", with {describe_changes(fork.changes)}" if fork.changes else ""
    return f"Forking {fork.run} at step {fork.step}{changes}."


def plan_fork(config: Config, location: str, folder: str, world_size: int) -> tuple[Config, str]:
    """Return the config as the fork would run it, for a dry run, and a paragraph that describes the fork."""
    record = RunRecord(global_batch_size=1)
    Parent.at(find_fork_point(location, RunFolder(folder)), config).hand_down(record, world_size)
    assert record.fork is not None
    pins = record.pins | {"trainer.initial_weights": None}
    if config.parse().trainer.num_gradient_accumulation_steps == 1:
        pins["data_loader.global_batch_size"] = record.global_batch_size
    return replace(config, data=load_config(config.data, pins)), describe_fork(record.fork) + "\n\n"
