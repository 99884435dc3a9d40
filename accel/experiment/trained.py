"""A run's best model, whole, in this process or in each of several."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch

from accel.cluster.job import Job
from accel.cluster.layout import detect_layout
from accel.cluster.placement import choose_device
from accel.cluster.settings import ClusterSettings
from accel.cluster.signals import StopRequest
from accel.cluster.start import run_job
from accel.common import devices
from accel.common.blueprint import located
from accel.common.config import Overrides, load_config
from accel.common.errors import ConfigurationError, Preempted
from accel.common.plugins import import_plugins
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.data.reader import DatasetReader
from accel.experiment.config import Config, Experiment
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training import token_limit
from accel.training.numerics import numerics
from accel.training.run_folder import RunFolder, RunRecord
from accel.training.stored_weights import load_best_weights
from accel.training.wrapping import adapt

T = TypeVar("T")


@dataclass(frozen=True)
class TrainedModel:
    """In evaluation mode, with the weights of `best.safetensors`."""

    experiment: Experiment
    reader: DatasetReader
    """The one that validation uses."""
    model: Model
    wrapped: DdpWrappedModel
    max_tokens: int | None = None
    """The limit on a pass that the config sets, or else that the run chose."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """In the precision in which it was validated."""
        with torch.no_grad(), numerics(self.experiment.trainer), self.wrapped.autocast():
            yield


@dataclass(frozen=True)
class TrainedRun:
    """A run that has best weights, as plain data that can be sent to a worker."""

    path: str
    config: Config
    record: RunRecord
    cluster: ClusterSettings
    """Where to run it now, which has nothing to do with where it was trained."""

    @staticmethod
    def open(
        serialization_dir: str | os.PathLike[str],
        overrides: Overrides = None,
        device: str = "auto",
        num_processes: int | None = None,
    ) -> "TrainedRun":
        folder = RunFolder(serialization_dir)
        record = folder.read_record()
        stored = load_config(folder.config)
        folder.find_best()  # before any worker is started
        # The backend that trained it need not be installed here. Only the overrides' `distributed` counts.
        stored.pop("distributed", None)
        data = load_config(stored, overrides)
        section = data.pop("distributed", None) or {}
        config = Config(data, f"{folder.config}{' (with overrides)' if overrides else ''}")
        config.parse()

        if isinstance(section, dict):
            section.pop("ddp_accelerator", None)
            if device != "auto":
                section["device"] = device
            if num_processes is not None:
                section["num_processes"] = num_processes
        with config.naming_errors(), located("distributed"):
            cluster = ClusterSettings.from_config(section)
        return TrainedRun(os.fspath(serialization_dir), config, record, cluster)

    def build(self, device: torch.device) -> TrainedModel:
        """Never communicates, and leaves the caller's random numbers as they would have been."""
        experiment = self.config.parse()
        if self.record.keeps_first_defaults:
            experiment = experiment.with_first_defaults()
        with self.config.naming_errors(), preserved_randomness(device):
            reader = experiment.build_reader(self.record.reader_state or {})
            model = experiment.build_model(reader, DdpAccelerator())
            model.packs_by_default = not self.record.keeps_first_defaults
            adapt(model, experiment.trainer)
            reader = experiment.evaluation_reader(reader)
        wrapped = DdpWrappedModel(model.to(device).eval())
        if experiment.trainer.use_amp:
            wrapped.options = replace(wrapped.options, amp_dtype=experiment.trainer.half_dtype)
        load_best_weights(RunFolder(self.path), model, wrapped)
        loading = experiment.validation_data_loader or experiment.data_loader
        chosen = None if loading.batch_size else self.record.decisions.get(token_limit.DECISION)
        return TrainedModel(experiment, reader, model, wrapped, loading.max_tokens or chosen)

    def on_each_process(self, function: Callable[[TrainedModel], T]) -> T:
        """Call `function` with a copy of the model on every rank, whoever starts them. All must return the same."""
        is_launched = detect_layout() is not None or torch.distributed.is_initialized()
        if not is_launched and self.cluster.processes_per_node * self.cluster.num_nodes == 1:
            return function(self.build(choose_device(self.cluster)))
        if not is_launched and self.cluster.num_nodes > 1:
            raise ConfigurationError("To use several nodes, start this command with a launcher, such as srun.")
        return run_job(partial(self._on_rank, function), self.cluster)[0]

    def _on_rank(self, function: Callable[[TrainedModel], T], job: Job) -> T:
        return function(self.build(job.device))


def load(
    serialization_dir: str | os.PathLike[str],
    overrides: Overrides = None,
    *,
    device: str | torch.device | None = None,
    include_package: Sequence[str] = (),
) -> Model:
    """A run's best model, whole and in evaluation mode, whatever trained it. Without a `device`, in main memory."""
    import_plugins(include_package)
    run = TrainedRun.open(serialization_dir, overrides)
    return run.build(devices.HOST if device is None else torch.device(device)).model


def leave_if_signalled() -> None:
    """Collective. A job's ranks only take note of a stop signal, so long work must look for it."""
    handler = signal.getsignal(signal.SIGTERM)
    if Ranks().any(isinstance(handler, StopRequest) and bool(handler.signal_number)):
        raise Preempted("Stopped by a signal. Nothing was written; run the command again.")
