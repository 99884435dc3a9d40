"""The base classes of backends."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.tensors import Fetch, TensorInfo, read_whole
from accel.cluster.job import current_job
from accel.common import devices
from accel.common.config.registrable import Registrable
from accel.costs.layouts import Layout
from accel.costs.memory import ModelSize, state_bytes
from accel.costs.pricing import CostContext, RankCosts
from accel.costs.stage_pricing import least_memory
from accel.parallel.blocks import transform_blocks
from accel.parallel.data_parallel.units import Sharding
from accel.parallel.options import TrainingOptions, with_dense_gradients
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.planning.offers import Offered, Prospect
from accel.transforms.patching import find_blocks
from accel.transforms.probe import find_model_facts, refuse_on_several_ranks

M = TypeVar("M", bound=nn.Module)


class DdpAccelerator(Registrable):
    """Makes a model train on several processes. A subclass needs only `wrap_model`."""

    default_implementation = "torch"
    builtin_modules = ("accel.backends.layouts", "accel.backends.fairscale", "accel.backends.auto")
    supplied_arguments = frozenset({"local_rank", "world_size", "cuda_device", "example_batch"})

    options = TrainingOptions()
    allows_skipped_layers = True
    """Whether each rank may skip layers of its own choice in a pass, as under layerdrop."""
    runs_whole_microbatches = True
    """Whether it calls the model once per microbatch, in order. Batch statistics rely on that."""
    can_compile = True
    """If not, `trainer.compile` is off unless a config asks for it."""
    splits_activations = False
    """Whether ranks with the same seed compute parts of one tensor. torch's own dropout would give all one mask."""

    def __init__(
        self,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        """Arguments left as `None` are read from the job that this process has joined. `cuda_device` -1 is the CPU."""
        job = current_job()
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        if local_rank is None:
            local_rank = job.local_rank if job else self.rank
        if world_size is None:
            world_size = dist.get_world_size() if dist.is_initialized() else 1
        if cuda_device is None:
            cuda_device = job.device.index if job and not devices.is_host(job.device) else -1

        self.local_rank = local_rank
        self.world_size = world_size
        self.is_primary = self.rank == 0
        """True on one rank of the whole job."""
        self.device = devices.device_at(cuda_device)
        self.cuda_device = cuda_device
        """AllenNLP's name for `device`. It may be a device index."""
        self.options = TrainingOptions()

    @property
    def runs_step_losses(self) -> bool:
        """Whether it can compute a loss over the whole step. By default, if it `runs_whole_microbatches`."""
        return self.runs_whole_microbatches

    # Required of a subclass.

    def wrap_model(self, model: M) -> tuple[M, DdpWrappedModel]:
        """Collective. Move the model to the device, give it rank 0's weights, and return it with its wrapper."""
        raise NotImplementedError

    # Optional overrides.

    def wrap_module(self, module: M) -> M:
        """Collective. A model calls this on each large part once that is initialised, so that it can be sharded."""
        return module

    def adopt_pretrained(self, module: M) -> M:
        """Take over a module whose weights are memory-mapped from a file, the same on every rank. They become float32.

        A backend that shards defers loading: it reads only this rank's part, in `wrap_model`. Until then the weights
        must not be used.
        """
        for parameter in module.parameters():
            parameter.data = parameter.data.to(torch.float32, copy=True)
        return module

    def adopt_unread(self, parameter: nn.Parameter, fetch: Fetch) -> None:
        """Take over a parameter that has only its shape, as `adopt_pretrained` does. By default it is read whole.

        `fetch(start, stop)` returns those of its flattened values, the same on every rank.
        """
        parameter.data = read_whole(TensorInfo.of(parameter), fetch)
        self.adopt_pretrained(nn.ParameterList([parameter]))

    def configure(self, model: nn.Module, options: TrainingOptions) -> None:
        """The trainer calls this before `wrap_model`. By default it checkpoints and compiles the blocks as asked."""
        self.options = with_dense_gradients(model, options)
        if self.world_size > 1:
            refuse_on_several_ranks(find_model_facts(model, None, self.device))
        transform_blocks(model, options)

    def describe_layout(self, model: nn.Module) -> Layout:
        """Return how this backend would divide the model, for `max_tokens` and `--dry-run`. By default it is whole."""
        return Layout(replicas=self.world_size)

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        """Override this if no `Layout` describes the backend: the bytes of memory that each rank needs."""
        return state_bytes(size.parameters, size.trainable, options.optimizer_states) + size.activations

    def memory_estimator(self, model: nn.Module, options: TrainingOptions) -> Callable[[CostContext], float]:
        """Return the planner's estimate of a rank's bytes, by `describe_layout` or an overridden `estimate_memory`."""
        if type(self).estimate_memory is DdpAccelerator.estimate_memory:
            return partial(least_memory, self.describe_layout(model))
        size = ModelSize.of(model, find_blocks(model), activations=0)

        def estimate(situation: CostContext) -> float:
            activations = situation.workload.at(situation.load.most_tokens).peak(situation.recompute)
            if situation.workload.generation:
                generating = RankCosts(self.describe_layout(model), situation).generation_memory()
                activations = max(activations, int(generating))
            others = situation.hardware.workspace_bytes + situation.workload.scoring_bytes
            return self.estimate_memory(replace(size, activations=activations), options) + others

        return estimate

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterable[Offered]:
        """Return the layouts among which `auto` may choose. Each must train as one process does.

        A subclass may compute something else, so `auto` asks only a class that defines this itself.
        """
        return ()


class ShardingAccelerator(DdpAccelerator):
    """A backend whose ranks each hold a part of the model, and never the whole, even while it is being built."""

    def __init__(
        self, *, mixed_precision: bool, auto_wrap: bool, example_batch: dict[str, Any] | None, **placement: Any
    ) -> None:
        super().__init__(**placement)
        self.sharding = Sharding(self.device, mixed_precision, auto_wrap)
        self.example_batch = example_batch

    @property
    def example(self) -> dict[str, Any] | None:
        """The example batch: the one that this backend was given, or else the trainer's."""
        return self.example_batch or self.options.example_batch

    def wrap_module(self, module: M) -> M:
        self.sharding.deferred.add(module)
        self.sharding.marked.append(module)
        return module

    def adopt_pretrained(self, module: M) -> M:
        for parameter in module.parameters():
            self.sharding.deferred.defer(parameter)
        return module

    def adopt_unread(self, parameter: nn.Parameter, fetch: Fetch) -> None:
        self.sharding.deferred.defer(parameter, fetch)
