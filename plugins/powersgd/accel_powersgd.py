"""The `powersgd` backend: DistributedDataParallel with torch's low-rank gradient compression.

It is lossy. Once compression starts, training is no longer that of one process.
"""

import logging
from types import SimpleNamespace
from typing import Annotated, Any

import torch
import torch.distributed as dist
from pydantic import Field, PositiveInt
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from accel import CheckpointState, DdpAccelerator, DdpWrappedModel, StateReader

logger = logging.getLogger("accel.powersgd")

_MEMORIES = ("error_dict", "p_memory_dict", "q_memory_dict")


@DdpAccelerator.register("powersgd")
class PowerSgdAccelerator(DdpAccelerator):
    """Lossy: after `start_step` exact steps, each gradient matrix is sent as two of rank `matrix_rank`.

    What that leaves out is added to the next step's gradient.
    """

    def __init__(
        self, *, matrix_rank: PositiveInt = 4, start_step: Annotated[int, Field(ge=2)] = 100, **placement: Any
    ) -> None:
        super().__init__(**placement)
        self.matrix_rank = matrix_rank
        self.start_step = start_step

    def wrap_model(self, model: nn.Module) -> tuple[nn.Module, DdpWrappedModel]:
        # One bucket: the hook's collectives follow each other from callbacks, and two buckets' could interleave.
        size_mb = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
        ddp = DistributedDataParallel(model.to(self.device), bucket_cap_mb=int(size_mb) + 1)
        hook_state = PowerSGDState(None, self.matrix_rank, self.start_step)
        ddp.register_comm_hook(hook_state, _compress)
        return model, PowerSgdWrappedModel(ddp, hook_state)


def _compress(state: PowerSGDState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """torch's hook, which takes every gradient for a matrix and so needs scalars to be given a dimension."""
    methods = {name: getattr(bucket, name) for name in ("buffer", "index", "is_last")}
    gradients = [torch.atleast_1d(gradient) for gradient in bucket.gradients()]
    return powerSGD_hook(state, SimpleNamespace(gradients=lambda: gradients, **methods))


class PowerSgdWrappedModel(DdpWrappedModel):
    lockstep = False

    def __init__(self, model: DistributedDataParallel, hook_state: PowerSGDState) -> None:
        super().__init__(model)
        self.hook_state = hook_state

    def prepare(self, example_batch: dict[str, Any]) -> None:
        super().prepare(example_batch)
        self.hook_state.iter = 0  # that pass was no step

    def checkpoint_state(self, optimizer: torch.optim.Optimizer | None = None) -> CheckpointState:
        state = super().checkpoint_state(optimizer)
        if optimizer is not None:
            own = {name: getattr(self.hook_state, name) for name in _MEMORIES}
            own |= {"step": self.hook_state.iter, "generator": self.hook_state.rng.get_state()}
            state.add_value(f"powersgd/{self._layout()}/{self.rank}", own)
        return state

    def load_checkpoint_state(self, checkpoint: StateReader, optimizer: torch.optim.Optimizer | None = None) -> None:
        super().load_checkpoint_state(checkpoint, optimizer)
        own = checkpoint.value(f"powersgd/{self._layout()}/{self.rank}")
        if own is None:
            logger.warning("The checkpoint has no compression state for this layout, so compression starts afresh.")
            return
        for name in _MEMORIES:
            setattr(self.hook_state, name, {bucket: tensor.to(self.device) for bucket, tensor in own[name].items()})
        self.hook_state.iter = own["step"]
        self.hook_state.rng.set_state(own["generator"])

    def _layout(self) -> str:
        """Each rank's error is its own, so it means nothing on another number of ranks."""
        return f"{self.world_size}x{self.hook_state.matrix_approximation_rank}"
