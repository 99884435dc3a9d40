"""A whole config: checking it, and building what it describes."""

import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, TypeVar

import numpy as np
import torch
from pydantic import Field

from accel.backends.accelerator import DdpAccelerator
from accel.cluster.placement import ClusterSettings
from accel.common import devices
from accel.common.config.blueprint import Blueprint, SectionError, located, options_of
from accel.common.config.loading import Overrides, load_config
from accel.common.config.registrable import Configurable, Registrable
from accel.common.credentials import without_credentials
from accel.common.errors import ConfigurationError, DataError
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.common.storage.kept_files import KeptFiles
from accel.common.storage.paths import local_path
from accel.data.cached_reader import fit_reader, restore_state, stored_state, tell_of_model
from accel.data.loader import DataLoader
from accel.data.reader import DatasetReader, ModelInputs
from accel.data.settings import LoaderSettings
from accel.data.sources.corpus import AnyDataPath, DataPath, DataSets, local_paths, sets_of, sources_of
from accel.model import Model
from accel.run.inheritance import Pins, WeightsSource, first_pins
from accel.training.optim.optimizers import Optimizer
from accel.training.optim.schedulers import ReduceOnPlateau
from accel.training.settings import CheckpointerSettings, Defaults, GenerationSettings, TrainerSettings
from accel.transforms.frozen import frozen_by_default

T = TypeVar("T")
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class DistributedSettings(ClusterSettings):
    """How many processes there are, how they find each other, and which backend they run."""

    ddp_accelerator: Blueprint[DdpAccelerator] | None = None
    """A backend, by name. Unset: `torch`."""


class _InContext(Blueprint[T]):
    """A section that is built inside a context manager, which thus covers every nested tokenizer or model."""

    def __init__(self, section: Blueprint[T], context: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(section.name, section.constructor, section.arguments)
        self._section = section
        self._context = context

    def build(self, **supplied: Any) -> T:
        with self._context():
            return self._section.build(**supplied)


@dataclass(frozen=True, kw_only=True)
class Experiment(Configurable):
    """The top level of a config."""

    refused_keys = {
        "vocabulary": (
            "there is no vocabulary; the reader's `tokenizer` gives token ids, and labels come from the data."
        ),
        "datasets_for_vocab_creation": "there is no vocabulary; labels come from the training file.",
        "include_in_archive": "there are no archives; the run's folder holds its config and best.safetensors.",
        "batch_weight_key": "define `loss_weight` on the model, which weights training too.",
    }

    dataset_reader: Blueprint[DatasetReader]
    """A reader, by name."""
    train_data_path: DataPath
    """A file, a folder, a glob, a URL or `archive.tar.gz!member`; a list of them; or a list of `{path, weight}`."""
    model: Blueprint[Model]
    """A model, by name."""
    data_loader: LoaderSettings
    """See its own table."""
    trainer: TrainerSettings
    """See its own table."""
    validation_data_path: DataSets | None = None
    """Evaluated after each epoch, or by `trainer.validate_every_num_batches`. `{name: path, ...}` names its sets."""
    validation_dataset_reader: Blueprint[DatasetReader] | None = None
    """Unset: the training one."""
    validation_data_loader: LoaderSettings | None = None
    """Unset: the training one, without shuffling or dropping."""
    test_data_path: DataSets | None = None
    """For `evaluate_on_test`."""
    evaluate_on_test: bool = False
    """Evaluate the best weights on the test data at the end."""
    distributed: DistributedSettings | None = None
    """Unset: one process, or a launcher's."""
    random_seed: Seed = 13370
    """Decides the first weights, the order of the data, and dropout."""
    numpy_seed: Seed | None = None
    """NumPy's seed while the model is built. Unset: `random_seed`."""
    pytorch_seed: Seed | None = None
    """torch's seed while the model is built. Unset: `random_seed`."""

    def __post_init__(self) -> None:
        trainer = self.trainer
        scheduler = trainer.learning_rate_scheduler
        if trainer.num_gradient_accumulation_steps > 1 and self.data_loader.global_batch_size:
            cause = "follows from data_loader.global_batch_size and batch_size; give only one of the two."
            raise SectionError(("trainer", "num_gradient_accumulation_steps"), cause)
        if not self.validation_data_path and scheduler and scheduler.constructor is ReduceOnPlateau:
            raise SectionError(
                ("trainer", "learning_rate_scheduler"), "'reduce_on_plateau' needs a validation_data_path."
            )
        if not self.validation_data_path and trainer.patience:
            raise SectionError(("trainer", "patience"), "needs a validation_data_path to judge by.")
        for key in ("validate_every_num_batches", "validation_generation"):
            if not self.validation_data_path and getattr(trainer, key):
                raise SectionError(("trainer", key), "needs a validation_data_path.")
        if self.evaluate_on_test and not self.test_data_path:
            raise SectionError(("evaluate_on_test",), "needs a test_data_path.")
        cluster = self.distributed or DistributedSettings()
        if trainer.cuda_device not in (None, -1) and not cluster.cuda_devices and cluster.processes_per_node > 1:
            raise SectionError(("trainer", "cuda_device"), "names one GPU for all; use distributed.cuda_devices.")

    @property
    def cluster(self) -> DistributedSettings:
        settings = self.distributed or DistributedSettings()
        index = self.trainer.cuda_device
        return settings if index is None or settings.cuda_devices else replace(settings, cuda_devices=[index])

    @property
    def accelerator(self) -> Blueprint[DdpAccelerator]:
        return self.cluster.ddp_accelerator or Blueprint.parse(DdpAccelerator, {})

    def with_defaults(self, defaults: Defaults) -> "Experiment":
        """Fill in unset keys. `compile` stays unset if its default is on, since the backend may not support it."""
        trainer = self.trainer.with_defaults(defaults)
        if defaults.compile:
            trainer = replace(trainer, compile=self.trainer.compile)
        return replace(
            self, trainer=trainer, model=_InContext(self.model, partial(frozen_by_default, defaults.frozen_dtype))
        )

    def with_kept_files(self, kept: KeptFiles) -> "Experiment":
        """Have the readers and the model use a run's own copies of their tokenizers and configs."""
        sections = {name: getattr(self, name) for name in ("dataset_reader", "validation_dataset_reader", "model")}
        within: dict[str, Any] = {
            name: each and _InContext(each, partial(kept.building, name)) for name, each in sections.items()
        }
        return replace(self, **within)

    def data_paths(self, *keys: str) -> dict[str, AnyDataPath]:
        """Return the data paths that these keys give. A named set has its own key, as `validation_data_path.news`."""
        sets = [(key, name, path) for key in keys for name, path in sets_of(getattr(self, key)).items()]
        return {f"{key}.{name}" if name else key: path for key, name, path in sets}

    def check_paths(self, is_resumed: bool = False) -> None:
        """Check that the input paths exist. Downloads remote ones, so that the workers find them in the cache."""
        keys = ["train_data_path", "validation_data_path", *["test_data_path"] * self.evaluate_on_test]
        for key, location in self.data_paths(*keys).items():
            try:
                for source in sources_of(location):
                    list(map(local_paths, source.locations))
            except ConfigurationError as error:
                raise SectionError(tuple(key.split(".")), str(error)) from None
        if not is_resumed:
            self.check_initial_weights()

    def check_initial_weights(self) -> None:
        try:
            if self.trainer.initial_weights is not None:
                local_path(self.trainer.initial_weights)
        except ConfigurationError as error:
            raise SectionError(("trainer", "initial_weights"), str(error)) from None

    def global_batch_size(self, world_size: int) -> int:
        settings = self.data_loader.resolved(world_size, self.trainer.num_gradient_accumulation_steps)
        return settings.global_batch_size or 1

    def build_accelerator(
        self, world_size: int, local_rank: int = 0, device: torch.device = devices.HOST
    ) -> DdpAccelerator:
        with located("distributed", "ddp_accelerator"):
            index = -1 if devices.is_host(device) else device.index
            accelerator = self.accelerator.build(local_rank=local_rank, world_size=world_size, cuda_device=index)
            if getattr(accelerator, "device", None) != device:
                raise ConfigurationError(
                    f"{type(accelerator).__name__} has not taken its device, {device}. "
                    "Its constructor must take **kwargs and pass them to super().__init__."
                )
        return accelerator

    def build_reader(self, state: dict[str, Any] | None = None, ranks: Ranks | None = None) -> DatasetReader:
        """Build the reader from its `stored_state` of the run's start, or else fit it to the training data.

        Given `ranks`, this call and building a loader are collective, and the ranks divide the work.
        """
        with seeded(self.random_seed):
            with located("dataset_reader"):
                reader = self.dataset_reader.build()
                reader.set_task(self.model.arguments.get("task"))  # a regression needs its labels read as numbers
            if state is None:
                tell_of_model(reader, self._model_inputs())
                fit_reader(reader, self.train_data_path, ranks)
            else:
                restore_state(reader, state)
        return reader

    def _model_inputs(self) -> ModelInputs:
        describe = getattr(self.model.constructor, "describe_inputs", Model.describe_inputs)
        inputs: ModelInputs = describe(self.model.arguments)
        with suppress(DataError):  # a run that is resumed no longer needs them
            if self.trainer.initial_weights and (labels := WeightsSource.at(self.trainer.initial_weights).labels()):
                return replace(inputs, labels=labels)
        return inputs

    def training_loader(self, reader: DatasetReader, global_batch_size: int, ranks: Ranks | None = None) -> DataLoader:
        settings = replace(self.data_loader, global_batch_size=global_batch_size)
        settings = settings.in_steps(1, self.trainer.num_gradient_accumulation_steps)
        return DataLoader(reader, self.train_data_path, settings, self.random_seed, ranks=ranks)

    def evaluation_reader(self, reader: DatasetReader) -> DatasetReader:
        """Return the validation reader with the training reader's fitted state, or `reader` if none is set."""
        if not self.validation_dataset_reader:
            return reader
        with located("validation_dataset_reader"):
            other = self.validation_dataset_reader.build()
            other.set_task(self.model.arguments.get("task"))
        restore_state(other, stored_state(reader))
        return other

    def evaluation_loader(
        self,
        reader: DatasetReader,
        path: AnyDataPath,
        world_size: int,
        global_batch_size: int,
        ranks: Ranks | None = None,
        whole: bool = False,
        has_step_loss: bool = False,
    ) -> DataLoader:
        """Build a loader from the training `reader`. `whole` uses all examples, even if validation doesn't."""
        inherited = replace(self.data_loader.for_evaluation(), global_batch_size=global_batch_size)
        settings = self.validation_data_loader or inherited
        if has_step_loss and not settings.global_batch_size:  # or the steps would grow with the number of ranks
            settings = replace(settings, global_batch_size=global_batch_size)
        settings = settings.in_steps(world_size)
        if whole:
            settings = settings.for_evaluation()
        sources = sources_of(path)
        if sources[0].weight:  # a mix would count some examples many times, and others never
            path = [location for source in sources for location in source.locations]
        return DataLoader(self.evaluation_reader(reader), path, settings, self.random_seed, ranks=ranks)

    def evaluation_loaders(self, reader: DatasetReader, path: Any, *args: Any, **kwargs: Any) -> dict[str, DataLoader]:
        """Return an `evaluation_loader` for each set of `path`, by its name."""
        return {name: self.evaluation_loader(reader, each, *args, **kwargs) for name, each in sets_of(path).items()}

    def build_model(self, reader: DatasetReader, accelerator: DdpAccelerator) -> Model:
        random.seed(self.random_seed)
        np.random.seed(self.random_seed if self.numpy_seed is None else self.numpy_seed)
        torch.manual_seed(self.random_seed if self.pytorch_seed is None else self.pytorch_seed)
        with located("model"):
            model = self.model.build(ddp_accelerator=accelerator, dataset_reader=reader)
            if not isinstance(model, Model):
                raise ConfigurationError(f"{type(model).__name__} must be a subclass of accel.Model.")
            if lazy := [name for name, value in model.named_parameters() if torch.nn.parameter.is_lazy(value)]:
                raise ConfigurationError(
                    f"'{lazy[0]}' is lazy, and a backend must know every shape before the first batch. "
                    "Give the layer its sizes, or call it once in the constructor."
                )
        return model


@dataclass(frozen=True)
class Config:
    """A config as plain data, which can be sent to a worker or saved, and its name for error messages."""

    data: dict[str, Any]
    name: str
    pins: Pins = field(default_factory=dict)
    """See `accel.run.inheritance`."""

    @staticmethod
    def load(source: ConfigSource, overrides: Overrides = None) -> "Config":
        name = "config" if isinstance(source, Mapping) else without_credentials(os.fspath(source))
        return Config(load_config(source, overrides), name + (" (with overrides)" if overrides else ""))

    def parse(self) -> Experiment:
        with self.naming_errors():
            experiment: Experiment = Experiment.from_config(load_config(self.data, self.pins))
            return experiment

    def as_first_started(self) -> "Config":
        """Return the config with the pins (see `inheritance`) of a run that starts now."""
        experiment = self.parse()
        with self.naming_errors():
            experiment.check_initial_weights()
            return replace(self, pins=first_pins(self.data, experiment.dataset_reader, experiment.model))

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Prefix errors in the config with the config's name."""
        try:
            yield
        except SectionError as error:
            homes = _sections_with_key(str(error.path[-1]), self.data) if error.unknown_key else []
            hint = f" '{error.path[-1]}' belongs {' or '.join(homes)}." if homes else ""
            raise ConfigurationError(
                f"{self.name}: {error}".replace("unknown key.", "unknown key." + hint, 1)
            ) from None


def _sections_with_key(key: str, data: dict[str, Any]) -> list[str]:
    """Return the config sections that accept `key`, for an error's hint."""
    sections: dict[str, Any] = {
        "": Experiment,
        "trainer": TrainerSettings,
        "trainer.checkpointer": CheckpointerSettings,
        "trainer.validation_generation": GenerationSettings,
        "data_loader": LoaderSettings,
        "distributed": DistributedSettings,
    }
    named: dict[str, type[Registrable]] = {
        "model": Model,
        "dataset_reader": DatasetReader,
        "distributed.ddp_accelerator": DdpAccelerator,
        "trainer.optimizer": Optimizer,
    }
    for place, base in named.items():
        section: Any = data
        for part in place.split("."):
            section = section.get(part, {}) if isinstance(section, dict) else {}
        name = (section.get("type") if isinstance(section, dict) else section) or base.default_implementation
        if isinstance(name, str) and name in base.list_available():
            sections[place] = base.by_name(name)
    homes = [place for place, section in sections.items() if key in options_of(section, Model.supplied_arguments)]
    return [f"under '{place}'" if place else "at the top level" for place in homes]
