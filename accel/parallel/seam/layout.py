"""What a backend may say about where things are: its ranks, its device, and the part of the model that a rank holds."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accel.checkpoint.regions import whole
from accel.checkpoint.tensors import Catalog, plain_name
from accel.common import devices
from accel.parallel.options import TrainingOptions
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state.shards import Shard, spread

StateDictType = dict[str, Any]


class ShardedModuleMixin:
    """Marks a wrapper that holds only a part of its module's parameters."""

    def get_original_module(self) -> nn.Module:
        raise NotImplementedError


class LayoutSeam:
    def __init__(self, model: nn.Module, local_rank: int | None = None, world_size: int | None = None) -> None:
        self.model = model
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.local_rank = self.rank if local_rank is None else local_rank
        self.world_size = world_size or (dist.get_world_size() if dist.is_initialized() else 1)
        self.is_primary = self.rank == 0
        """True on one rank of the whole job."""
        self.options = TrainingOptions()

    # The ranks.

    def arrange_ranks(self) -> RankMesh:
        """How this backend arranges its ranks. It need not know before `prepare`, and doesn't change it afterwards."""
        return RankMesh(rank=self.rank, replicas=self.world_size)

    @property
    def data_parallel_rank(self) -> int:
        """Ranks of the same number are given the same rows."""
        return self.arrange_ranks().data_parallel_rank

    @property
    def data_parallel_size(self) -> int:
        return self.arrange_ranks().data_parallel_size

    @property
    def device(self) -> torch.device:
        """Where batches go."""
        return next((parameter.device for parameter in self.model.parameters()), devices.HOST)

    # The model.

    @property
    def module(self) -> nn.Module:
        """The model without its wrappers."""
        module = self.model
        while True:
            if isinstance(module, ShardedModuleMixin):
                module = module.get_original_module()
            elif isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:  # or compiled
                module = next(module.children())
            else:
                return module

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.model, ShardedModuleMixin)

    def catalog(self) -> Catalog:
        """The names, shapes and ties of the whole model's state."""
        return Catalog.of(self._plain_state(keep_vars=True))

    def shards(self) -> list[Shard]:
        """What this rank holds. Replicas share the work of saving, but buffers are always rank 0's."""
        if self.is_sharded:
            raise NotImplementedError(f"{type(self).__name__} is sharded, so it should subclass ShardedWrappedModel.")
        state = self._plain_state(keep_vars=True)
        tensors = {name: state[name] for name in Catalog.of(state).tensors}
        sizes = {name: tensor.nbytes for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        owners = spread(sizes, self.world_size)
        return [
            Shard(name, tensor, whole(tensor.shape), owned=owners.get(name, 0) == self.rank)
            for name, tensor in tensors.items()
        ]

    def saved_buffers(self) -> list[torch.Tensor]:
        return [
            buffer
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    def _unsharded(self, with_values: bool) -> AbstractContextManager[nn.Module]:
        """The model with parameters of their whole shapes. Giving them their values is collective."""
        return nullcontext(self.module)

    def _plain_state(self, *args: Any, **kwargs: Any) -> StateDictType:
        state = self.module.state_dict(*args, **kwargs)
        if all(plain_name(name) == name for name in state):
            return state  # as it is, with the modules' versions that torch attaches
        return {plain_name(name): value for name, value in state.items()}
