"""A run's model, data and target device, built in one process for planning."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from accel.backends.accelerator import DdpAccelerator
from accel.cluster.placement import ClusterSettings, choose_device
from accel.common import devices
from accel.costs import bank
from accel.costs.calibration import measure_rates
from accel.costs.memory import free_memory
from accel.costs.pricing import Hardware
from accel.data.loader import DataLoader
from accel.data.reader import DatasetReader
from accel.model import Model
from accel.parallel.options import TrainingOptions
from accel.run.config import Config, Experiment
from accel.training.prepare import adapt, plan_steps, training_options, with_device_defaults
from accel.training.settings import Defaults
from accel.training.steps import find_example

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """The device that a config asks for, seen from the planning machine, which may be a login node without it."""

    device: torch.device
    """The device to use on this machine: the run's device, or else the CPU."""
    ranks_per_node: int = 1
    missing: str | None = None
    """What the config asks for, in words, if this machine lacks it."""
    sharing_ranks: int = 1
    """How many ranks are on one such device."""

    @staticmethod
    def of(cluster: ClusterSettings, ranks_per_node: int) -> "Target":
        if cluster.device not in ("auto", devices.HOST.type, devices.accelerator_type()):
            return Target(devices.HOST, ranks_per_node, missing=f"distributed.device is '{cluster.device}'")
        indices = cluster.cuda_devices or []
        if indices and min(indices) >= devices.device_count() and cluster.device != devices.HOST.type:
            return Target(devices.HOST, ranks_per_node, missing=f"distributed.cuda_devices is {indices}")

        device = choose_device(cluster)
        if devices.is_host(device):
            sharing_ranks = ranks_per_node
        elif cluster.backend == devices.HOST_BACKEND:  # which lets ranks share a device
            sharing_ranks = math.ceil(ranks_per_node / (len(set(indices)) or devices.device_count()))
        else:
            sharing_ranks = 1
        return Target(device, ranks_per_node, sharing_ranks=sharing_ranks)

    @property
    def planned(self) -> torch.device:
        """The device to plan for. One that this machine lacks is taken to be a recent GPU."""
        return devices.GPU if self.missing else self.device

    @property
    def is_host(self) -> bool:
        return devices.is_host(self.planned)

    def free_memory(self) -> float | None:
        """Return the bytes that a rank may use, if the device is here."""
        return None if self.missing else free_memory(self.device, self.sharing_ranks)

    @contextmanager
    def share_of_cores(self) -> Iterator[None]:
        """Compute with as many threads as one of a node's ranks has."""
        threads = torch.get_num_threads()
        torch.set_num_threads(devices.thread_share(self.ranks_per_node))
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def __str__(self) -> str:
        if self.missing:
            return f"not on this machine ({self.missing}), so its memory is unknown"
        memory = devices.total_memory(self.device) / self.sharing_ranks
        return f"{self.device.type} ({devices.device_name(self.device)}), {memory / 2**30:,.1f} GB for each rank"


@dataclass(frozen=True)
class PlannedRun:
    """The model, whole and unwrapped, with the data and options that a run on `world_size` ranks would give it."""

    experiment: Experiment
    world_size: int
    target: Target
    model: Model
    loader: DataLoader
    accelerator: DdpAccelerator
    example: dict[str, Any]
    options: TrainingOptions

    @staticmethod
    def build(config: Config, world_size: int, allocate: bool, nodes: int | None = None) -> "PlannedRun":
        """Without `allocate`, the model is built on the meta device, if its constructor allows that."""
        experiment = config.as_first_started().parse()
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
            return PlannedRun.around(experiment, world_size, target, loader, accelerator, allocate)

    @staticmethod
    def around(
        experiment: Experiment,
        world_size: int,
        target: Target,
        loader: DataLoader,
        accelerator: DdpAccelerator,
        allocate: bool = False,
    ) -> "PlannedRun":
        """Build the plan from an existing loader. The accelerator is not given the model."""
        trainer = with_device_defaults(experiment.trainer, accelerator, target.planned)
        experiment = replace(experiment, trainer=trainer).with_defaults(Defaults.of(target.planned))
        model = build_for_planning(experiment, loader.reader, allocate)
        adapt(model, experiment.trainer)
        if model.on_policy_rollout:
            model.on_policy_rollout.check()
        plan_steps(model, accelerator, experiment.trainer, loader)
        example = find_example(model, loader, world_size)
        model.settle_packing(example, target.planned, experiment.trainer.has_portable_dropout(target.planned))
        options = training_options(experiment.trainer, loader, example)
        return PlannedRun(experiment, world_size, target, model, loader, accelerator, example, options)

    def hardware(self, bandwidth: float | None = None, latency: float | None = None, measure: bool = True) -> Hardware:
        """Return the device's rates, measured if this machine has it; and the links, as given or as in the bank."""
        target = self.target
        if target.missing or not measure:
            rates = bank.choose_rates(not target.is_host, is_half_precision=self.options.amp_dtype is not None)
        else:
            devices.activate(target.device)
            with target.share_of_cores():
                rates = measure_rates(target.device, self.options.amp_dtype)
        place = (target.device, rates.is_accelerator, self.world_size, target.ranks_per_node)
        return Hardware(rates, bank.choose_network(*place, bandwidth, latency))


def build_for_planning(experiment: Experiment, reader: DatasetReader, allocate: bool = False) -> Model:
    """Build the whole model in this process: on the meta device if its constructor allows that, unless `allocate`."""
    if not allocate:
        try:
            with devices.META:
                return experiment.build_model(reader, DdpAccelerator())
        except (RuntimeError, NotImplementedError, TypeError) as error:
            logger.info("The model can't be built without its weights (%s), so they are allocated.", error)
    return experiment.build_model(reader, DdpAccelerator())
