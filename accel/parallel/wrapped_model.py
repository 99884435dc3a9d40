"""A model as a backend runs it, and the members that are only for its callers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from accel.checkpoint.sources import open_saved
from accel.checkpoint.state import CheckpointState
from accel.common.randomness import preserved_randomness
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.seam.layout import ShardedModuleMixin, StateDictType
from accel.parallel.seam.saving import LoadStateDictReturnType, SavingSeam
from accel.parallel.seam.step import StepSeam
from accel.parallel.state import gradients, optimizer_state
from accel.parallel.state.gathering import gather_state

__all__ = ["DdpWrappedModel", "LoadStateDictReturnType", "ShardedModuleMixin", "StateDictType"]


class DdpWrappedModel(StepSeam, SavingSeam):
    """A model as a backend runs it. Methods are local unless they say that they are collective.

    A backend overrides what it needs of the base classes, which are in `accel.parallel.seam`. The members here are
    built on those, and so are right on every backend as they are.
    """

    @cached_property
    def mesh(self) -> RankMesh:
        """How the ranks are arranged. Ask after `prepare`."""
        # A backend may state its data-parallel rank and size, and nothing else.
        return self.arrange_ranks().numbered(self.data_parallel_rank, self.data_parallel_size)

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """Collective on entering. The unwrapped model with all its weights, in evaluation mode and without gradients.

        Within the block nothing communicates, so each rank may call what it likes. The model must fit on one device.
        """
        self.sync_buffers()
        with self._unsharded(with_values=True) as model:
            modes = {module: module.training for module in model.modules()}
            try:
                with torch.no_grad(), self.autocast(), preserved_randomness(self.device):
                    yield model.eval()
            finally:
                for module, is_training in modes.items():
                    module.training = is_training

    # Clipping.

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Collective if sharded. Clip by the whole model's norm, and return that norm, the same on every rank."""
        norm = self.grad_norm()
        gradients.clip_(self.local_gradients(), norm, float(max_norm))
        return norm

    def clip_grad_value_(self, limit: float) -> None:
        """Clamp each element of the gradients to `limit` either side of zero."""
        gradients.clamp_(self.local_gradients(), limit)

    # The whole state.

    def full_state_dict(self) -> StateDictType:
        """Collective. The whole model's state, on every rank, as a copy in main memory."""
        gathered = gather_state(self.checkpoint_state())
        return gathered.weights.state_dict() | gathered.extra_state()

    def full_optimizer_state_dict(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Collective. `{"state": {name: ...}, "param_groups": [...]}` for the whole model, on every rank."""
        state = CheckpointState()
        self.save_optimizer(state, optimizer)
        return optimizer_state.to_state_dict(gather_state(state))

    def load_full_optimizer_state_dict(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        self.load_optimizer(optimizer_state.from_state_dict(state, self.catalog()), optimizer)

    @staticmethod
    def consolidate_sharded_state(sharded_state_files: Sequence[str | os.PathLike[str]]) -> StateDictType:
        """The full state dict, from each rank's saved `state_dict()` in any order. Needs no process group."""
        saved = open_saved(sharded_state_files)
        return saved.weights.state_dict() | saved.extra_state
