"""A model whose stages are on different ranks.

A weight that only some other batch than the example uses in a stage is *lent* to it for that step.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from accel.common import devices
from accel.common.ranks import Ranks
from accel.costs.microbatches import PLAIN_OVERHEAD
from accel.parallel.microbatches import Microbatch, StepResult, default_loss_weight
from accel.parallel.pipeline.example import capture_example
from accel.parallel.pipeline.graph.batches import count_rows
from accel.parallel.pipeline.graph.packing import longest_row, packed, packing_of, with_rows
from accel.parallel.pipeline.graph.refusals import check_frequency_scaling, check_written_weights
from accel.parallel.pipeline.lending import Lender, Loans
from accel.parallel.pipeline.messages import Messenger
from accel.parallel.pipeline.microbatches import Largest, cut_finer
from accel.parallel.pipeline.placement import Placement
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.program import Program, Variant
from accel.parallel.pipeline.runner import Stage, Step, Work
from accel.parallel.pipeline.stage_module import StageModule, with_backward
from accel.parallel.pipeline.stage_state import StageState
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state import gradients
from accel.parallel.state.shards import ModelOutline
from accel.parallel.state.stash import Stash

Deploy = Callable[[nn.Module, Mapping[str, Any], Program], Deployment]


class PipelineWrappedModel(StageState):
    """Usable once `prepare` has partitioned the model. A rank then keeps only its own stage's parameters."""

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

    # Partitioning.

    def prepare(self, example_batch: dict[str, Any]) -> None:
        if self.model.is_partitioned:
            return
        for buffer in self._whole.buffers():
            buffer.data = buffer.data.to(self._device)
        gradients.broadcast_from_first(self._whole.buffers())

        # All ranks capture at once, or the others would start only when the first has planned.
        example_batch = self._with_several_rows(example_batch)
        self.program.follow(self.options.amp_dtype)
        graph = Ranks().together(lambda: capture_example(self._whole, self.program, example_batch)).variant.graph
        if self.world_size > 1:
            check_frequency_scaling(graph)

        self.deployment = self._deploy(self._whole, example_batch, self.program)
        num_stages = self.deployment.num_stages
        self.program.anchors = [chunk.starts_at for chunk in self.deployment.chunks[1:]]
        variant = self.program.bind(packed(self._whole, example_batch)).variant
        check_written_weights(graph, self.world_size, num_stages)

        placement = Placement(variant, dict(self._whole.named_parameters()), num_stages)
        self._take_stage(placement, self._stash, self.deployment.shard_optimizer)
        self.least_microbatches = self.deployment.num_microbatches
        self._largest = self._largest_microbatch(example_batch)
        self._stage = Stage(
            deployment=self.deployment,
            number=self._stage_number,
            messenger=Messenger(self._pipeline.device if self._pipeline else None, self._device),
            device=self._device,
            compile=self.options.compile,
        )
        self._lender = Lender(self._whole, placement, self._stage_number, self._pipeline, self._device)

    def _with_several_rows(self, example_batch: dict[str, Any]) -> dict[str, Any]:
        """A graph for several rows serves one too, but not the other way round."""
        may_have_more = min(self.options.batch_size or 1, self.options.global_batch_size or 1) > 1
        if may_have_more and count_rows(example_batch) == 1:
            return with_rows(example_batch, 2, packing_of(self._whole))
        return example_batch

    def _largest_microbatch(self, example_batch: dict[str, Any]) -> Largest | None:
        """Unknown in a hand-written loop, whose example need not be its largest batch."""
        if not self.options.global_batch_size:
            return None
        replica_rows = math.ceil(self.options.global_batch_size / self.deployment.replicas)
        rows = math.ceil(replica_rows / self.deployment.num_microbatches)
        return Largest(rows, longest_row(example_batch, packing_of(self._whole)))

    # One step.

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        self.sync_buffers()
        self._notice_thawing()
        microbatches = self._cut(microbatches, self._largest)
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
        microbatches = self._cut(real)
        works = self._bind(microbatches)
        loans = self._lender.lend_weights(_variants_of(works))
        with self._lender.lending_buffers(_variants_of(works)):
            self._step(works, loans).forward()
        return _collect(microbatches, works)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        was_syncing = self._is_syncing
        self._is_syncing = False
        try:
            yield
        finally:
            self._is_syncing = was_syncing

    def allreduce_grads(self) -> None:
        if self._has_unreduced:
            self._reduce_gradients()
        self._has_unreduced = False

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        """For a hand-written loop: the replica's loss and counts on all its ranks, with a backward pass attached."""
        self._notice_thawing()
        microbatches = self._cut([Microbatch(batch)])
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

    def _cut(self, microbatches: Sequence[Microbatch], largest: Largest | None = None) -> list[Microbatch]:
        count = self.deployment.num_microbatches
        return cut_finer(microbatches, count, self._loss_weight, largest, packing_of(self._whole))

    def _loss_weight(self, batch: dict[str, Any]) -> float:
        return float(getattr(self._whole, "loss_weight", default_loss_weight)(batch))

    def _bind(self, microbatches: Sequence[Microbatch]) -> list[Work]:
        """Pack each microbatch, and find its graph."""
        self.program.amp_dtype = self.options.amp_dtype
        if torch.is_autocast_enabled(self._device.type):  # a hand-written loop's own
            self.program.amp_dtype = torch.get_autocast_dtype(self._device.type)

        batches = [packed(self._whole, microbatch.batch) for microbatch in microbatches]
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
            self._drop_copies_of_gradients()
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
