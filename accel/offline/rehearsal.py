"""A run's model and data, built in one process."""

import logging
from dataclasses import dataclass
from typing import Any

from accel.common import devices
from accel.data.loader import DataLoader
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.options import TrainingOptions
from accel.training.experiment import Config, Experiment
from accel.training.steps import find_example
from accel.training.wrapping import freeze, training_options

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rehearsal:
    """The model, whole and unwrapped, with the data and options that a run on `world_size` ranks would give it."""

    experiment: Experiment
    world_size: int
    model: Model
    loader: DataLoader
    example: dict[str, Any]
    options: TrainingOptions

    @staticmethod
    def build(config: Config, world_size: int, allocate: bool) -> "Rehearsal":
        """Without `allocate`, the model is built on the meta device, if its constructor allows that."""
        experiment = config.parse()
        with config.naming_errors():
            experiment.check_paths()
            experiment.build_accelerator(world_size)
            reader = experiment.build_reader()
            loader = experiment.training_loader(reader, experiment.global_batch_size(world_size))
            model = None
            if not allocate:
                try:
                    with devices.META:
                        model = experiment.build_model(reader, DdpAccelerator())
                except (RuntimeError, NotImplementedError, TypeError) as error:
                    logger.info("The model can't be built without its weights (%s), so they are allocated.", error)
            model = experiment.build_model(reader, DdpAccelerator()) if model is None else model
            freeze(model, experiment.trainer)
        example = find_example(model, loader)
        options = training_options(experiment.trainer, loader, example)
        return Rehearsal(experiment, world_size, model.train(), loader, example, options)

    @property
    def is_allocated(self) -> bool:
        return not any(parameter.is_meta for parameter in self.model.parameters())
