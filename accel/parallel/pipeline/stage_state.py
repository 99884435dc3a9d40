"""What a rank of a pipeline holds, saves and updates.

Each rank holds the weights that its stage uses on the example batch. A weight that several stages use is held and
updated by each, and saved by the first of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from accel.checkpoint.regions import whole
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import plain_name
from accel.parallel.pipeline.borrowing import Borrowing
from accel.parallel.pipeline.lending import broadcast_tensors
from accel.parallel.pipeline.placement import Placement
from accel.parallel.pipeline.stage_module import StageModule
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.seam.step import T
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.state import optimizer_state
from accel.parallel.state.divided_optimizer import divide_optimizer, local_part
from accel.parallel.state.optimizer_trial import SOME_PARAMETERS, Holding, OptimizerFactory
from accel.parallel.state.shards import Shard
from accel.parallel.state.stash import Stash


class StageState(ShardedWrappedModel):
    """The part of the pipeline's wrapper that runs no pass. It is usable once `_take_stage` has been called."""

    model: StageModule

    @property
    def _whole(self) -> nn.Module:
        """The model as it was given. Another stage's weight is only a shape in it."""
        return self.model.get_original_module()

    def _take_stage(self, placement: Placement, stash: Stash, shard_optimizer: bool) -> None:
        """Collective. Join this stage's groups, and keep only its parameters."""
        self._placement = placement
        self._buffer_stages = {plain_name(name): stage for name, stage in placement.buffer_stages.items()}
        self._stage_number = self.mesh.index("stages")

        self._pipeline = self.mesh.group("stages")
        self._replicas = self.mesh.group("replicas")
        self._ties = {stages: self.mesh.group("stages", among=stages) for stages in placement.ties}
        """For each set of stages that have a weight in common, their group, if this stage is in it."""
        self._optimizer_sharers = self._replicas if shard_optimizer else None

        own = {}
        for name, parameter in self._whole.named_parameters():
            is_own = self._stage_number in placement.holders[name]
            stash.restore([parameter], keep=is_own)
            if is_own:
                own[name] = parameter
        self.model.hold(own)
        stash.fill(self)

    # Weights and buffers.

    def parameter_shards(self) -> list[Shard]:
        return self._weight_shards(saves=self.mesh.is_first_replica)

    def shards(self) -> list[Shard]:
        buffers = []
        for shard in self.outline.buffer_shards(owned=False):
            is_kept_here = self._buffer_stages.get(shard.name, 0) == self._stage_number
            buffers.append(replace(shard, owned=is_kept_here and self.mesh.is_first_replica))
        return self.parameter_shards() + buffers

    def saved_buffers(self) -> list[torch.Tensor]:
        return list(self.outline.buffers().values())

    def sync_buffers(self) -> None:
        """Give every rank each buffer as the first replica has it, in the stage that uses it."""
        if self.world_size == 1:
            return
        by_stage: dict[int, list[torch.Tensor]] = {}
        for name, buffer in self.outline.buffers().items():
            if name in self._buffer_stages:
                by_stage.setdefault(self._buffer_stages[name], []).append(buffer.data)
        for stage, buffers in by_stage.items():
            broadcast_tensors(buffers, source=stage)  # the first replica's ranks have the numbers of their stages

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        """Every rank runs the whole model, and borrows each weight from its stage for as long as it is used."""
        if self._pipeline is None:
            return function(self._whole)
        lenders = {weight: self._placement.keeper(name) for name, weight in self._whole.named_parameters()}
        with Borrowing(lenders, self._stage_number, self._pipeline.device, self.device):
            return function(self._whole)

    def _weight_shards(self, saves: bool) -> list[Shard]:
        shards = []
        for name, weight in self.model.held.items():
            is_kept_here = self._placement.keeper(name) == self._stage_number
            shards.append(Shard(plain_name(name), weight, whole(weight.shape), owned=saves and is_kept_here))
        return shards

    # Gradients.

    def _reduce_gradients(self) -> None:
        """Collective. Average over the replicas, and sum each tied weight's gradient over the stages that hold it."""
        held = self.model.held
        if self._replicas:
            self._replicas.average_gradients(held.values())
        for stages, group in self._ties.items():
            if group:
                group.sum_gradients(weight for name, weight in held.items() if self._placement.holders[name] == stages)

    def _drop_copies_of_gradients(self) -> None:
        """A tied weight's earlier sum must enter the next one once, and not once for each of its stages."""
        for name, parameter in self.model.held.items():
            if self._stage_number != self._placement.keeper(name):
                parameter.grad = None

    # The optimizer.

    def build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        optimizer = super().build_optimizer(factory)
        if self._optimizer_sharers is None:
            return optimizer
        introduce_alone = partial(self._introduce, mesh=RankMesh())
        return divide_optimizer(optimizer, factory, self.shards(), introduce_alone, self._optimizer_sharers.device)

    def save_optimizer(self, state: CheckpointState, optimizer: torch.optim.Optimizer) -> None:
        own = local_part(optimizer)
        # Of a divided optimizer, each replica saves the state that it alone has.
        shards = self._weight_shards(saves=own is not optimizer or self.mesh.is_first_replica)
        optimizer_state.save_optimizer(state, own, shards, self.catalog())

    def load_optimizer(self, saved: StateReader, optimizer: torch.optim.Optimizer) -> None:
        optimizer_state.load_group_options(saved, optimizer)
        super().load_optimizer(saved, local_part(optimizer))

    def _holding(self, trainable: Sequence[Shard]) -> Holding | None:
        return SOME_PARAMETERS if self._optimizer_sharers else super()._holding(trainable)
