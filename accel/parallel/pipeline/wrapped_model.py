"""A model whose stages are on different ranks.

Each rank holds the weights that its stage uses on the example batch. A weight that several stages use is held by each,
and its gradient summed over them. A weight that only some other batch uses in a stage is *lent* to it for that step.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from accel.checkpoint.regions import whole
from accel.checkpoint.tensors import plain_name
from accel.common import devices
from accel.common.ranks import Ranks
from accel.costs.microbatches import PLAIN_OVERHEAD
from accel.parallel.microbatches import Microbatch, StepResult, default_loss_weight
from accel.parallel.pipeline.borrowing import Borrowing
from accel.parallel.pipeline.graph.batches import FlatBatch, row_size
from accel.parallel.pipeline.graph.refusals import check_frequency_scaling, check_written_weights
from accel.parallel.pipeline.lending import Lender, Loans, broadcast_tensors
from accel.parallel.pipeline.messages import Messenger
from accel.parallel.pipeline.microbatches import Largest, cut_finer
from accel.parallel.pipeline.placement import Placement
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.program import Program, Variant
from accel.parallel.pipeline.runner import Stage, Step, Work
from accel.parallel.pipeline.stage_module import StageModule, with_backward
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.state import gradients
from accel.parallel.state.shards import ModelOutline, Shard
from accel.parallel.state.stash import Stash

Deploy = Callable[[nn.Module, Mapping[str, Any], Program], Deployment]
T = TypeVar("T")


class PipelineWrappedModel(ShardedWrappedModel):
    """Usable once `prepare` has partitioned the model. A rank then keeps only its own stage's parameters."""

    model: StageModule
    lockstep = False
    microbatch_overhead = PLAIN_OVERHEAD

    def __init__(
        self,
        model: nn.Module,
        stash: Stash,
        device: torch.device,
        deploy: Deploy,
        local_rank: int | None,
        world_size: int | None,
    ) -> None:
        super().__init__(StageModule(model, self._forward), ModelOutline(model), local_rank, world_size)
        self.program = Program(model, device)
        self._whole = model
        self._stash = stash
        self._device = device
        self._deploy = deploy
        self._is_syncing = True
        self._has_unreduced = False

    # Where things are.

    @property
    def device(self) -> torch.device:
        return self._device

    def arrange_ranks(self) -> RankMesh:
        return RankMesh(rank=self.rank, replicas=self.deployment.replicas, stages=self.deployment.num_stages)

    def save_deployment(self, path: str | os.PathLike[str]) -> None:
        self.deployment.write(path)

    def parameter_shards(self) -> list[Shard]:
        shards = []
        for name, weight in self.model.held.items():
            is_owned = self._owns(self._placement.keeper(name))
            shards.append(Shard(plain_name(name), weight, whole(weight.shape), owned=is_owned))
        return shards

    def shards(self) -> list[Shard]:
        buffers = [
            replace(shard, owned=self._owns(self._buffer_stages.get(shard.name, 0)))
            for shard in self.outline.buffer_shards(owned=False)
        ]
        return self.parameter_shards() + buffers

    def saved_buffers(self) -> list[torch.Tensor]:
        return list(self.outline.buffers().values())

    def _owns(self, keeper: int) -> bool:
        return self.mesh.is_first_replica and self._stage.number == keeper

    # Partitioning.

    def prepare(self, example_batch: dict[str, Any]) -> None:
        if self.model.is_partitioned:
            return
        for buffer in self._whole.buffers():
            buffer.data = buffer.data.to(self._device)
        gradients.broadcast_from_first(self._whole.buffers())

        # All ranks capture at once, or the others would start only when the first has planned.
        example = FlatBatch.of(example_batch)
        self.program.follow(self.options.amp_dtype)
        graph = Ranks().together(lambda: self.program.bind(example)).variant.graph
        if self.world_size > 1:
            check_frequency_scaling(graph)

        self.deployment = self._deploy(self._whole, example_batch, self.program)
        num_stages = self.deployment.num_stages
        self.program.anchors = [chunk.starts_at for chunk in self.deployment.chunks[1:]]
        variant = self.program.bind(example).variant
        check_written_weights(graph, self.world_size, num_stages)

        self._placement = Placement(variant, dict(self._whole.named_parameters()), num_stages)
        self._buffer_stages = {plain_name(name): stage for name, stage in self._placement.buffer_stages.items()}
        self._largest = self._largest_microbatch(example_batch)

        self._pipeline = self.mesh.group("stages")
        self._replicas = self.mesh.group("replicas")
        self._ties = {stages: self.mesh.group("stages", among=stages) for stages in self._placement.ties}
        """For each set of stages that have a weight in common, their group, if this stage is in it."""

        self._stage = Stage(
            deployment=self.deployment,
            number=self.mesh.index("stages"),
            messenger=Messenger(self._pipeline.device if self._pipeline else None, self._device),
            device=self._device,
            compile=self.options.compile,
        )
        self._lender = Lender(self._whole, self._placement, self._stage.number, self._pipeline, self._device)
        self._keep_own_parameters()

    def _keep_own_parameters(self) -> None:
        own = {}
        for name, parameter in self._whole.named_parameters():
            is_own = self._stage.number in self._placement.holders[name]
            self._stash.restore([parameter], keep=is_own)
            if is_own:
                own[name] = parameter
        self.model.hold(own)
        self._stash.fill(self)

    def _largest_microbatch(self, example_batch: dict[str, Any]) -> Largest | None:
        """Unknown in a hand-written loop, whose example need not be its largest batch."""
        if not self.options.global_batch_size:
            return None
        replica_rows = math.ceil(self.options.global_batch_size / self.deployment.replicas)
        return Largest(math.ceil(replica_rows / self.deployment.num_microbatches), row_size(example_batch))

    # One step.

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        self.sync_buffers()
        self._notice_thawing()
        microbatches = cut_finer(microbatches, self.deployment.num_microbatches, self._loss_weight, self._largest)
        works = self._bind(microbatches)
        loans = self._lender.lend_weights(_variants_of(works))

        # Made on the device: a copy from the host would wait for all the work that is queued there.
        unit = torch.ones((), device=self._device)
        if scaler:
            unit = scaler.scale(unit)
        replicas = self.mesh.data_parallel_size  # their gradients are averaged, and the shares ask for a sum
        scales = [unit * (microbatch.share * replicas) for microbatch in microbatches]

        only_fillers = all(microbatch.is_filler for microbatch in microbatches)
        lending_buffers = self._lender.lending_buffers(_variants_of(works))
        with self._backward_pass(loans), self._buffers_kept(only_fillers), lending_buffers:
            self._step(works, loans).train(scales)
        return _collect(microbatches, works)

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        real = [microbatch for microbatch in microbatches if not microbatch.is_filler]
        microbatches = cut_finer(real, self.deployment.num_microbatches, self._loss_weight)
        works = self._bind(microbatches)
        loans = self._lender.lend_weights(_variants_of(works))
        with self._lender.lending_buffers(_variants_of(works)):
            self._step(works, loans).forward()
        return _collect(microbatches, works)

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        """Every rank runs the whole model, and borrows each weight from its stage for as long as it is used."""
        if self._pipeline is None:
            return function(self._whole)
        lenders = {weight: self._placement.keeper(name) for name, weight in self._whole.named_parameters()}
        with Borrowing(lenders, self._stage.number, self._pipeline.device, self._device):
            return function(self._whole)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        was_syncing = self._is_syncing
        self._is_syncing = False
        try:
            yield
        finally:
            self._is_syncing = was_syncing

    def allreduce_grads(self) -> None:
        """Average over the replicas, and sum each tied weight's gradient over the stages that hold it."""
        if not self._has_unreduced:
            return
        held = self.model.held
        if self._replicas:
            self._replicas.average_gradients(held.values())
        for stages, group in self._ties.items():
            if group:
                group.sum_gradients(weight for name, weight in held.items() if self._placement.holders[name] == stages)
        self._has_unreduced = False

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

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        """For a hand-written loop: the replica's loss and counts on all its ranks, with a backward pass attached."""
        self._notice_thawing()
        microbatches = cut_finer([Microbatch(batch)], self.deployment.num_microbatches, self._loss_weight)
        works = self._bind(microbatches)
        loans = self._lender.lend_weights(_variants_of(works))
        step = self._step(works, loans)
        with self._lender.lending_buffers(_variants_of(works)):
            step.forward()

        def backward(gradient: torch.Tensor) -> None:
            with self._backward_pass(loans):
                step.backward([gradient * microbatch.share for microbatch in microbatches])

        result = _collect(microbatches, works)
        numbers: Any = [float(result.loss), {name: count.tolist() for name, count in result.counts.items()}]
        if self._pipeline:
            numbers = self._pipeline.ranks.gather(numbers)[-1]
        loss, counts = numbers

        output: dict[str, Any] = {"loss": with_backward(torch.tensor(loss, device=self._device), backward)}
        if counts:
            as_tensor = partial(torch.tensor, dtype=torch.float64, device=devices.HOST)
            output["counts"] = {name: as_tensor(count) for name, count in counts.items()}
        return output

    def _notice_thawing(self) -> None:
        """Collective over the pipeline. A loop may let a frozen weight train, and only that weight's stage sees it."""
        frozen = self.program.frozen
        if not frozen:
            return
        thawed = [name for name, weight in self.model.held.items() if weight.requires_grad and name in frozen]
        if group := self._pipeline:
            if not group.ranks.any(bool(thawed)):
                return
            thawed = list(itertools.chain.from_iterable(group.ranks.gather(thawed)))
        self.program.frozen = frozen.difference(thawed)

    def _loss_weight(self, batch: dict[str, Any]) -> float:
        return float(getattr(self._whole, "loss_weight", default_loss_weight)(batch))

    def _bind(self, microbatches: Sequence[Microbatch]) -> list[Work]:
        """Find each microbatch's graph."""
        self.program.amp_dtype = self.options.amp_dtype
        if torch.is_autocast_enabled(self._device.type):  # a hand-written loop's own
            self.program.amp_dtype = torch.get_autocast_dtype(self._device.type)

        batches = [FlatBatch.of(microbatch.batch) for microbatch in microbatches]
        bounds = self.program.bind_all(batches)
        for variant in dict.fromkeys(bound.variant for bound in bounds):
            check_written_weights(variant.graph, self.world_size, self.deployment.num_stages)
        keys = [microbatch.keys for microbatch in microbatches]
        return list(map(Work, batches, bounds, keys))

    def _step(self, works: Sequence[Work], loans: Loans) -> Step:
        held = self.model.held

        def state(name: str) -> torch.Tensor:
            if name in held:
                return held[name]
            return loans[name] if name in loans else self._whole.get_buffer(name)

        return Step(self._stage, works, state, self.program.amp_dtype)

    @contextmanager
    def _backward_pass(self, loans: Loans) -> Iterator[None]:
        if not self._has_unreduced:
            # A tied weight's earlier sum must enter the next one once, and not once for each of its stages.
            for name, parameter in self.model.held.items():
                if self._stage.number != self._placement.keeper(name):
                    parameter.grad = None
        yield
        self._lender.return_gradients(loans)
        self._has_unreduced = True
        if self._is_syncing:
            self.allreduce_grads()


def _variants_of(works: Sequence[Work]) -> list[Variant]:
    return list(dict.fromkeys(work.bound.variant for work in works))


def _collect(microbatches: Sequence[Microbatch], works: Sequence[Work]) -> StepResult:
    """Only the last stage has anything to report."""
    result = StepResult()
    for microbatch, work in zip(microbatches, works, strict=True):
        if work.output:
            result.add(microbatch, work.output)
    return result
