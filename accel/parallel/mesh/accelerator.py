"""The `mesh` backend's options, and the order in which it changes a model."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import PositiveInt
from torch import nn

from accel.common.errors import ConfigurationError
from accel.costs.memory import ModelSize, rank_bytes
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.fsdp.torch_fsdp import TorchFsdpAccelerator
from accel.parallel.mesh.offers import offer_meshes
from accel.parallel.mesh.splits import Splits
from accel.parallel.mesh.wrapped_model import MeshWrappedModel
from accel.parallel.offers import Offered, Prospect
from accel.parallel.options import TrainingOptions
from accel.parallel.rank_mesh import Axis, RankMesh
from accel.parallel.state.shards import ModelOutline


@DdpAccelerator.register("mesh")
class MeshAccelerator(TorchFsdpAccelerator):
    """`tensor_parallel` ranks split each layer, and `context_parallel` ranks each row. The rest shard the data.

    The other options are `torch_fsdp`'s, and `shard_size` counts ranks that get different rows. With
    `slice_activations`, a tensor-parallel rank keeps only a slice of the activations that all have alike.
    """

    def __init__(
        self,
        *,
        tensor_parallel: PositiveInt = 1,
        context_parallel: PositiveInt = 1,
        slice_activations: bool = True,
        mixed_precision: bool = False,
        reshard_after_forward: bool = True,
        shard_size: PositiveInt | None = None,
        cpu_offload: bool = False,
        auto_wrap: bool = True,
        example_batch: dict[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        super().__init__(
            mixed_precision=mixed_precision,
            reshard_after_forward=reshard_after_forward,
            cpu_offload=cpu_offload,
            auto_wrap=auto_wrap,
            example_batch=example_batch,
            local_rank=local_rank,
            world_size=world_size,
            cuda_device=cuda_device,
        )
        self.tensor_parallel = tensor_parallel
        self.context_parallel = context_parallel
        self.slice_activations = slice_activations
        self._splits: Splits | None = None

        ranks_with_same_rows = tensor_parallel * context_parallel
        if ranks_with_same_rows < 1 or self.world_size % ranks_with_same_rows:
            raise ConfigurationError(
                f"tensor_parallel ({tensor_parallel}) times context_parallel ({context_parallel}) must divide the "
                f"number of processes ({self.world_size})."
            )
        self.splits_activations = ranks_with_same_rows > 1
        data_ranks = self.world_size // ranks_with_same_rows
        self.shard_size = shard_size or data_ranks
        if data_ranks % self.shard_size:
            raise ConfigurationError(
                f"shard_size ({shard_size}) must divide the {data_ranks} of the {self.world_size} processes that "
                "tensor_parallel and context_parallel leave to shard the data."
            )

    @property
    def shard_count(self) -> int:
        return self.shard_size * self.context_parallel * self.tensor_parallel

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        return rank_bytes(size, options.optimizer_states, shards=self.shard_count, is_offloaded=self.is_offloading)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        return offer_meshes(prospect)

    def configure(self, model: nn.Module, options: TrainingOptions) -> None:
        self._splits_of(model)  # within what is recomputed or compiled
        super().configure(model, options)

    def wrap_model(self, model: M) -> tuple[M, MeshWrappedModel]:
        splits = self._splits_of(model)
        self._splits = None
        units = self.start_sharding(model)
        outline = ModelOutline(model)
        mesh = RankMesh(
            rank=self.rank,
            replicas=self.world_size // self.shard_count,
            shards=self.shard_size,
            context=self.context_parallel,
            tensor=self.tensor_parallel,
        )

        # Ranks that split a row average their gradients as those with different rows do, so FSDP shards over both.
        copies: tuple[Axis, ...] = ("replicas",) if mesh.replicas > 1 else ()
        if splits.tensor is None:
            self._start_context(splits, mesh)
            self.shard_units(model, units, mesh.device_mesh(self.device, *copies, ("shards", "context")))
        else:
            device_mesh = mesh.device_mesh(self.device, *copies, ("shards", "context"), "tensor")
            splits.tensor.start(device_mesh["tensor"])
            self._start_context(splits, mesh)
            self.shard_units(model, units, device_mesh[(*copies, "shards")], splits.tensor.cut)

        wrapped = MeshWrappedModel(model, outline, self.local_rank, mesh, self.device, splits)
        wrapped.options = self.options
        wrapped.gathers_in_half = self.mixed_precision
        self.stash.fill(wrapped)
        wrapped.check_splits(self._example_batch or self.options.example_batch)
        return model, wrapped

    def _start_context(self, splits: Splits, mesh: RankMesh) -> None:
        if splits.context is not None:
            splits.context.start(mesh, self.device)

    def _splits_of(self, model: nn.Module) -> Splits:
        if self._splits is None or self._splits.model is not model:
            self._splits = Splits.of(model, self.tensor_parallel, self.context_parallel, self.slice_activations)
        return self._splits
