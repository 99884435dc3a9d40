"""The base class of backends."""

from collections.abc import Iterable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from accel.cluster.job import current_job
from accel.common import devices
from accel.common.registrable import Registrable
from accel.costs.memory import ModelSize, rank_bytes
from accel.parallel.blocks import transform_blocks
from accel.parallel.habits.refusals import refuse_on_several_ranks
from accel.parallel.habits.watch import find_habits
from accel.parallel.offers import Offered, Prospect
from accel.parallel.options import TrainingOptions, with_dense_gradients
from accel.parallel.wrapped_model import DdpWrappedModel

M = TypeVar("M", bound=nn.Module)


class DdpAccelerator(Registrable):
    """Makes a model train on several processes. A subclass needs only `wrap_model`."""

    default_implementation = "torch"
    builtin_modules = (
        "accel.parallel.ddp.torch_ddp",
        "accel.parallel.fsdp.fairscale_fsdp",
        "accel.parallel.fsdp.torch_fsdp",
        "accel.parallel.mesh.accelerator",
        "accel.parallel.pipeline.accelerator",
        "accel.parallel.auto.accelerator",
    )
    supplied_arguments = frozenset({"local_rank", "world_size", "cuda_device", "example_batch"})

    options = TrainingOptions()
    allows_skipped_layers = True
    """Whether each rank may skip layers of its own choice in a pass, as under layerdrop."""
    runs_whole_microbatches = True
    """Whether it calls the model once on each microbatch, in order. Step losses and batch statistics count on that."""
    splits_activations = False
    """Whether ranks with the same seed compute parts of one tensor. torch's own dropout would give all one mask."""

    def __init__(
        self,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        """What is `None` is read from the job that this process has joined. `cuda_device` -1 is the CPU."""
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
        """AllenNLP's name for `device`, which it may give by its number."""
        self.options = TrainingOptions()

    # What a subclass must write.

    def wrap_model(self, model: M) -> tuple[M, DdpWrappedModel]:
        """Collective. Move the model to the device, give it rank 0's weights, and return it with its wrapper."""
        raise NotImplementedError

    # What it may override.

    def wrap_module(self, module: M) -> M:
        """Collective. A model calls this on each large part once that is initialised, so that it can be sharded."""
        return module

    def adopt_pretrained(self, module: M) -> M:
        """For a module whose weights are a file's, mapped into memory, and the same on every rank. They become float32.

        A backend that shards reads only this rank's part of them, in `wrap_model`; until then they must not be used.
        """
        for parameter in module.parameters():
            parameter.data = parameter.data.to(torch.float32, copy=True)
        return module

    def configure(self, model: nn.Module, options: TrainingOptions) -> None:
        """The trainer calls this before `wrap_model`. By default it checkpoints and compiles the blocks as asked."""
        self.options = with_dense_gradients(model, options)
        if self.world_size > 1:
            refuse_on_several_ranks(find_habits(model, None, self.device))
        transform_blocks(model, options)

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        """Bytes on each rank, for `--dry-run`."""
        return rank_bytes(size, options.optimizer_states)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterable[Offered]:
        """The layouts among which `auto` may choose, each of which must train as one process does.

        A subclass may compute something else, so `auto` asks only a class that defines this itself.
        """
        return ()
