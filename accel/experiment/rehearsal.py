"""A run's model and data, built in one process."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from accel.common import devices
from accel.data.loader import DataLoader
from accel.data.reader import DatasetReader
from accel.experiment.config import Config, Experiment
from accel.experiment.target import Target
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.options import TrainingOptions
from accel.training.steps import find_example
from accel.training.wrapping import adapt, plan_steps, training_options

logger = logging.getLogger("accel.offline.rehearsal")


@dataclass(frozen=True)
class Rehearsal:
    """The model, whole and unwrapped, with the data and options that a run on `world_size` ranks would give it."""

    experiment: Experiment
    world_size: int
    target: Target
    model: Model
    loader: DataLoader
    example: dict[str, Any]
    options: TrainingOptions

    @staticmethod
    def build(config: Config, world_size: int, allocate: bool, nodes: int | None = None) -> "Rehearsal":
        """Without `allocate`, the model is built on the meta device, if its constructor allows that."""
        experiment = config.parse()
        cluster = experiment.cluster
        ranks_per_node = math.ceil(world_size / (nodes or cluster.num_nodes))
        if nodes is None and cluster.num_processes:  # more ranks than the config has then mean more nodes
            ranks_per_node = min(cluster.num_processes, world_size)
        target = Target.of(cluster, ranks_per_node)

        with config.naming_errors():
            experiment.check_paths()
            accelerator = experiment.build_accelerator(world_size, device=target.device)
            reader = experiment.build_reader()
            loader = experiment.training_loader(reader, experiment.global_batch_size(world_size))
            return Rehearsal.around(experiment, world_size, target, loader, accelerator, allocate)

    @staticmethod
    def around(
        experiment: Experiment,
        world_size: int,
        target: Target,
        loader: DataLoader,
        accelerator: DdpAccelerator,
        allocate: bool = False,
        packs_by_default: bool = True,
    ) -> "Rehearsal":
        """For data that has been read already. The accelerator is only asked what it can do."""
        model = _build_model(experiment, loader.reader, allocate)
        model.packs_by_default = packs_by_default
        adapt(model, experiment.trainer)
        plan_steps(model, accelerator, experiment.trainer, loader)
        example = find_example(model, loader, world_size)
        # The target's device need not be here, so its kernels are not tried.
        model.settle_packing(example, devices.HOST, experiment.trainer.has_portable_dropout(target.device))
        options = training_options(experiment.trainer, loader, example)
        return Rehearsal(experiment, world_size, target, model, loader, example, options)

    @property
    def is_allocated(self) -> bool:
        return not any(parameter.is_meta for parameter in self.model.parameters())


def _build_model(experiment: Experiment, reader: DatasetReader, allocate: bool) -> Model:
    if not allocate:
        try:
            with devices.META:
                return experiment.build_model(reader, DdpAccelerator())
        except (RuntimeError, NotImplementedError, TypeError) as error:
            logger.info("The model can't be built without its weights (%s), so they are allocated.", error)
    return experiment.build_model(reader, DdpAccelerator())
