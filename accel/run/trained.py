"""Loading a model to use it: a run's best, a checkpoint's, or a config's before any training.

It is held whole, in this process or in each of several, or is divided among them by a backend.
"""

import logging
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from accel.backends.accelerator import DdpAccelerator
from accel.backends.auto import AutoAccelerator
from accel.backends.layouts import LayoutAccelerator, TorchDdpAccelerator, TorchFsdpAccelerator
from accel.checkpoint.reader import list_checkpoints
from accel.checkpoint.sources import open_saved
from accel.cluster.job import Job
from accel.cluster.layout import detect_layout
from accel.cluster.placement import choose_device
from accel.cluster.signals import StopRequest
from accel.cluster.start import run_job
from accel.common import devices
from accel.common.config.blueprint import located
from accel.common.config.loading import Overrides, load_config
from accel.common.config.registrable import import_plugins
from accel.common.credentials import without_credentials
from accel.common.errors import ConfigurationError, DataError, Preempted
from accel.common.logs import silenced
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.common.storage import outputs
from accel.common.storage.kept_files import KeptFiles
from accel.common.storage.paths import local_path
from accel.costs.memory import describe_bytes, least_free_memory
from accel.data.cached_reader import CachedReader, files_for
from accel.data.collation import Batch
from accel.data.loader import DataLoader
from accel.data.reader import DatasetReader
from accel.data.sources.corpus import AnyDataPath
from accel.migrations.runs import read_run
from accel.model import Model
from accel.parallel.options import TrainingOptions
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.run.config import Config, ConfigSource, DistributedSettings, Experiment
from accel.run.inheritance import pinned_revision
from accel.run.planned_run import build_for_planning
from accel.run.recovery import without_overruled
from accel.training import token_limit
from accel.training.best_weights import best_weights_at
from accel.training.prepare import adapt, agree_on_packing, training_options
from accel.training.run_folder import RunFolder, RunRecord
from accel.training.settings import Defaults, numerics
from accel.training.step_loss.probe import probe_rows
from accel.training.steps import check_fields, find_example
from accel.training.stored_weights import load_initial_weights, load_run_weights, recorded_base

logger = logging.getLogger(__name__)

T = TypeVar("T")
Backend = str | Mapping[str, Any] | None
"""A backend's name, or its section of a config."""

_SHARE_FOR_WEIGHTS = 0.8
"""Of a rank's free memory. The rest is for activations and the KV cache."""
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".th", ".pt", ".pth")


@dataclass
class TrainedModel:
    """A model in evaluation mode. It can run after `load_weights`."""

    run: "TrainedRun"
    experiment: Experiment
    reader: DatasetReader
    """The one that validation uses."""
    model: Model
    device: torch.device
    backend: DdpAccelerator | None
    """`None` if each process holds the whole model."""
    max_tokens: int | None
    """The token limit per forward pass, from the config or else as the run chose it."""
    wrapped: DdpWrappedModel = field(init=False)

    def load_weights(self, example: Batch | None = None, loader: DataLoader | None = None) -> None:
        """Put the model on its device, and read this rank's part of the weights. It is collective with a backend.

        A backend divides the model by what it does on the `example`. A `loader` without a limit is given one that fits.
        """
        settings = self.experiment.trainer
        options = training_options(settings, loader, example or {}) if loader else TrainingOptions()
        options = replace(
            options,
            amp_dtype=settings.half_dtype if settings.use_amp else None,
            half_dtype=settings.half_dtype,
            example_batch=example,
            activation_checkpointing=False,
            compile=False,
            has_parameter_groups=False,
            optimizer_states=0,
        )
        if self.backend is None:
            self.wrapped = self._move_whole()
            self.wrapped.options = options
            self._read_weights()
            if example and loader:
                self.model.settle_packing(example, self.device)
                if loader.goes_by_memory:
                    token_limit.limit_for_evaluation(self.model, self.device, options, loader)
        else:
            with numerics(settings, self.device), preserved_randomness(self.device):
                self.wrapped = self._wrap(self.backend, options)
            Ranks().together(self._read_weights)

    def _read_weights(self) -> None:
        if self.run.folder:
            load_run_weights(self.run.checkpoint or best_weights_at(self.run.folder), self.model, self.wrapped)
        elif location := self.experiment.trainer.initial_weights:
            load_initial_weights(self.model, self.wrapped, location)

    def _move_whole(self) -> DdpWrappedModel:
        try:
            return DdpWrappedModel(self.model.to(self.device))
        except torch.OutOfMemoryError:
            raise ConfigurationError(
                f"{self.run.folder or self.run.config.name}: the whole model does not fit on {self.device}. "
                "`evaluate` and `predict` can shard it: pass --num-processes N --accelerator torch_fsdp."
            ) from None

    def _wrap(self, backend: DdpAccelerator, options: TrainingOptions) -> DdpWrappedModel:
        """Collective. These are the steps of `prepare_for_training` that a forward pass needs."""
        model, loader, example = self.model, options.loader, options.example_batch
        if isinstance(backend, LayoutAccelerator):
            _freeze_matrices(model)
        if example and loader:
            agree_on_packing(model, example, self.device, portable_dropout=False)
            if loader.goes_by_memory:  # a pass without gradients holds no more than one that recomputes its blocks
                recomputing = replace(options, activation_checkpointing=True)
                token_limit.limit_for_training(model, backend, recomputing, loader, may_recompute=False)
                example = first_with_targets(model, loader)
                options = replace(options, example_batch=example, max_tokens=loader.max_tokens)
        backend.configure(model, options)
        self.model, wrapped = backend.wrap_model(model)
        wrapped.options = backend.options
        if example and wrapped.is_sharded:
            wrapped.prepare(example)
        wrapped.model.eval()
        return wrapped


def first_with_targets(model: Model, loader: DataLoader) -> Batch:
    """Return the first batch that has targets, or else the very first. It is the same on every rank."""
    loader.roll_out(model.on_policy_rollout, model.longest_input, is_training=False)
    first = next(loader.samples(), {})
    if first:
        check_fields(model, loader, first)
    return next((batch for batch in loader.samples(Ranks().size) if model.loss_weight(batch) > 0), first)


def _freeze_matrices(model: Model) -> None:
    """Leave gradients only to biases and norms, if they train. Those suffice to check tensor and context parallelism.

    The check then needs next to no memory, the planner counts none for gradients, and autocast caches no matrix.
    """
    if any(parameter.requires_grad and parameter.dim() < 2 for parameter in model.parameters()):
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.requires_grad_(False)


def _find_alone_above(experiment: Experiment, reader: DatasetReader, model: Model, device: torch.device) -> int | None:
    """Collective. Return the `alone_above` that the trainer would find, reading only the start of the training data."""
    start = replace(experiment.data_loader, streaming=isinstance(reader, CachedReader), cache_stream=False, quiet=True)
    loader = replace(experiment, data_loader=start.for_evaluation()).training_loader(reader, 2)
    example = find_example(model, loader)
    model.settle_packing(example, device)
    known = model.find_batch_dependence(example)
    reads_padding = not model.packed_parts.joins_rows and probe_rows(model, loader, device, False).reads_padding
    length: int | None = Ranks().broadcast(0 if reads_padding else known and known[0])
    return length


def _locate(source: ConfigSource) -> tuple[Path | None, Path | None]:
    """Return the run's folder, and the checkpoint that `source` names in it, if any. A config has neither."""
    if isinstance(source, Mapping):
        return None, None
    refusal = f"{without_credentials(os.fspath(source))}: is not the folder of an accel run"
    try:
        path = local_path(source)
    except DataError as error:
        raise ConfigurationError(f"{refusal}, a checkpoint or a config. {error}") from None
    if path.is_file() and path.suffix not in _WEIGHTS_SUFFIXES:
        return None, None
    if RunFolder(path).record.is_file():
        return path, None
    # A run's `checkpoints` may be a link to another disk, and `path` itself a link into a run.
    for place in (Path(os.path.abspath(path)), path.resolve()):
        run = RunFolder(place.parent)
        if run.record.is_file() and place == run.best:
            return run.path, None
        if run.record.is_file() and place == run.checkpoints and (found := list_checkpoints(place)):
            return run.path, found[-1]
        if outputs.checkpoint_files(place) and RunFolder(place.parent.parent).record.is_file():
            return place.parent.parent, place
    raise ConfigurationError(
        f"{refusal}, or a checkpoint within one. For weights from elsewhere, give a config that builds their model, "
        "and -o trainer.initial_weights=PATH."
    )


def _read_run(folder: RunFolder, overrides: Overrides) -> tuple[dict[str, Any], RunRecord]:
    """Return a run's config with its pins and the overrides, and its record."""
    folder.read_record()  # which refuses one of a later release
    stored = load_config(folder.config)
    stored.pop("distributed", None)  # the backend that trained it need not be installed here
    with_overrides = {key: value for key, value in load_config(stored, overrides).items() if key != "distributed"}
    model = Config(with_overrides, _name_of(folder.config, overrides)).parse().model
    record = read_run(folder, with_overrides, devices.HOST)
    pins = pinned_revision(folder, model) | without_overruled(record.pins, stored)
    return load_config(load_config(stored, pins), overrides), record


def _read_config(source: ConfigSource, overrides: Overrides) -> tuple[dict[str, Any], RunRecord]:
    """Like `_read_run`, for the run that a config would start."""
    given = load_config(source)
    cluster = given.pop("distributed", None)
    data = load_config(given, overrides)
    if isinstance(cluster, dict):  # its number of processes may decide the size of a step
        cluster.pop("ddp_accelerator", None)
    config = Config(data | {"distributed": cluster}, _name_of(source, overrides)).as_first_started()
    experiment = config.parse()
    rows = experiment.global_batch_size(experiment.cluster.processes_per_node * experiment.cluster.num_nodes)
    return load_config(data, config.pins), RunRecord(global_batch_size=rows)


def _name_of(source: ConfigSource, overrides: Overrides) -> str:
    name = "config" if isinstance(source, Mapping) else without_credentials(os.fspath(source))
    return name + (" (with overrides)" if overrides else "")


@dataclass(frozen=True)
class TrainedRun:
    """A run, or the one that a config would start, as plain data that can be sent to a worker."""

    folder: Path | None
    """`None` for a config."""
    checkpoint: Path | None
    """The one whose weights are wanted, if not the best."""
    config: Config
    record: RunRecord
    cluster: DistributedSettings
    """Where to run it now, which has nothing to do with where it was trained."""

    @staticmethod
    def open(
        source: ConfigSource,
        overrides: Overrides = None,
        device: str = "auto",
        num_processes: int | None = None,
        accelerator: Backend = None,
    ) -> "TrainedRun":
        """`source` is a run's folder, the folder of one of its checkpoints, or a config."""
        folder, checkpoint = _locate(source)
        data, record = _read_run(RunFolder(folder), overrides) if folder else _read_config(source, overrides)
        if checkpoint:  # missing weights are refused before any worker is started
            open_saved([checkpoint])
        elif folder:
            RunFolder(folder).find_best()
        section = data.pop("distributed", None) or {}  # which only the overrides can have given
        config = Config(data, _name_of(RunFolder(folder).config if folder else source, overrides))

        if isinstance(section, dict):
            if isinstance(accelerator, str):  # a name, or a section in Jsonnet
                section = load_config(section, f"ddp_accelerator={accelerator}")
            elif accelerator is not None:
                section["ddp_accelerator"] = dict(accelerator)
            if device != "auto":
                section["device"] = device
            if num_processes is not None:
                section["num_processes"] = num_processes
        with config.naming_errors(), located("distributed"):
            cluster = DistributedSettings.from_config(section)
        return TrainedRun(folder, checkpoint, config, record, cluster)

    def describe_weights(self) -> str:
        if self.folder:
            return f"the weights in {self.checkpoint or RunFolder(self.folder).best}"
        return f"the model of {self.config.name}, before any training"

    def for_data(self, data_path: AnyDataPath) -> "TrainedRun":
        """Return the run as a plain language model, if it learnt preferences and the data are chats."""
        experiment = self.config.parse()
        reader = experiment.validation_dataset_reader or experiment.dataset_reader
        if (reader.name, experiment.model.arguments.get("task")) != ("preferences", "preference"):
            return self
        with self.config.naming_errors():
            built: Any = self._reader(self._experiment(devices.HOST))
            if built.holds_pairs(files_for(built, data_path)[0]):
                return self
        data = load_config(self.config.data, {"model.task": "causal_lm", "model.beta": None})
        for section in filter(data.get, ("dataset_reader", "validation_dataset_reader")):
            data[section]["type"] = "chat"
        return replace(self, config=replace(self.config, data=data))

    def without_teacher(self) -> "TrainedRun":
        """Return the run for uses that compute no loss. A student's teacher is large, and may be gone."""
        model = self.config.parse().model
        if (model.name, model.arguments.get("task")) != ("huggingface", "distillation"):
            return self
        return replace(self, config=replace(self.config, data=load_config(self.config.data, {"model.teacher": False})))

    def build(self, device: torch.device, backend: DdpAccelerator | None = None, batches: bool = False) -> TrainedModel:
        """Build the model, and preserve the caller's RNG state. With a backend or `batches` it is collective.

        With `batches`, the model knows which rows may share one. A run has recorded that, and a config's is probed.
        """
        experiment = self._experiment(device)
        with self.config.naming_errors(), preserved_randomness(device):
            reader = self._reader(experiment)
            model = experiment.build_model(reader, backend or DdpAccelerator())
            model.alone_above = self.record.alone_above
            adapt(model, experiment.trainer)
            if batches and not self.folder and experiment.trainer.whole_step_statistics:
                model.alone_above = _find_alone_above(experiment, reader, model.eval(), device)
            reader = experiment.evaluation_reader(reader)
        loading = experiment.validation_data_loader or experiment.data_loader
        chosen = None if loading.batch_size else self.record.decisions.get(token_limit.DECISION)
        max_tokens = loading.max_tokens or chosen
        return TrainedModel(self, experiment, reader, model.eval(), device, backend, max_tokens)

    def on_each_process(self, function: Callable[[TrainedModel], T]) -> T:
        """Call `function` with the model on every rank, whoever starts them. All must return the same."""
        cluster = self.cluster
        is_launched = detect_layout() is not None or torch.distributed.is_initialized()
        if not is_launched and cluster.num_nodes > 1:
            raise ConfigurationError("To use several nodes, start this command with a launcher, such as srun.")
        if not is_launched and cluster.processes_per_node == 1 and cluster.ddp_accelerator is None:
            return function(self.build(choose_device(cluster), batches=True))
        return run_job(partial(self._on_rank, function), cluster)[0]

    def _experiment(self, device: torch.device) -> Experiment:
        if not self.folder:
            return self.config.parse().with_defaults(Defaults.of(device).used_on(device))
        experiment = self.config.parse().with_defaults(self.record.defaults.used_on(device))
        folder = RunFolder(self.folder)
        kept = KeptFiles(folder.path, has_begun=True, has_all_weights=recorded_base(folder) is None)
        return experiment.with_kept_files(kept)

    def _reader(self, experiment: Experiment) -> DatasetReader:
        """Build the training reader as the run left it. That of a config learns its labels from the training data."""
        return experiment.build_reader(self.record.reader_state or {} if self.folder else None)

    def _on_rank(self, function: Callable[[TrainedModel], T], job: Job) -> T:
        with self.config.naming_errors():
            return function(self.build(job.device, self._choose_backend(job), batches=True))

    def _choose_backend(self, job: Job) -> DdpAccelerator | None:
        """Collective. Return the backend that divides the model, or `None` for a whole copy on each process."""
        experiment = self._experiment(job.device)
        trainer = replace(experiment.trainer, cuda_device=None)  # which says where the run was trained
        experiment = replace(experiment, trainer=trainer, distributed=self.cluster)
        asked = experiment.build_accelerator(job.world_size, job.local_rank, job.device)
        if self.cluster.ddp_accelerator and not isinstance(asked, AutoAccelerator):
            # DDP only adds the reduction of gradients, and its buckets would take as much memory as the weights.
            return None if type(asked) is TorchDdpAccelerator else asked
        if job.world_size == 1:
            return None

        memory = getattr(asked, "memory_limit", None) or least_free_memory(job.device)
        needed = Ranks().on_first(lambda: self._whole_bytes(experiment, job.device))
        if needed <= _SHARE_FOR_WEIGHTS * memory:
            return None
        logger.info(
            "The whole model takes %s, which leaves too little of a rank's %s, so the ranks shard it.",
            *(describe_bytes(needed), describe_bytes(memory)),
        )
        return TorchFsdpAccelerator(local_rank=job.local_rank, world_size=job.world_size, cuda_device=job.device)

    def _whole_bytes(self, experiment: Experiment, device: torch.device) -> int:
        """Return the bytes of a whole copy of the model, which is not allocated for that."""
        with self.config.naming_errors(), preserved_randomness(device), silenced():
            model = build_for_planning(experiment, self._reader(experiment))
            adapt(model, experiment.trainer)
        weights = list(model.parameters())
        # Autocast keeps a half-precision copy of each weight that trains.
        cached = sum(weight.nbytes // 2 for weight in weights if weight.requires_grad and experiment.trainer.use_amp)
        return sum(weight.nbytes for weight in weights) + cached


def load(
    serialization_dir: ConfigSource,
    overrides: Overrides = None,
    *,
    device: str | torch.device | None = None,
    include_package: Sequence[str] = (),
) -> Model:
    """A run's best model, whole and in evaluation mode, whatever trained it. Without a `device`, in main memory.

    Given a checkpoint's folder, it has those weights; given a config, those that training would start from.
    """
    import_plugins(include_package)
    run = TrainedRun.open(serialization_dir, overrides).without_teacher()
    trained = run.build(devices.HOST if device is None else torch.device(device))
    trained.load_weights()
    return trained.model


def leave_if_signalled() -> None:
    """Collective. Raise `Preempted` after a stop signal. The handler only records it, so long loops must poll."""
    handler = signal.getsignal(signal.SIGTERM)
    if Ranks().any(isinstance(handler, StopRequest) and bool(handler.signal_number)):
        raise Preempted("Stopped by a signal. Nothing was written; run the command again.")
