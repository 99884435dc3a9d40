"""A model whose stages are on different ranks."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.regions import whole
from accel.checkpoint.tensors import plain_name
from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.common.ranks import Ranks
from accel.parallel import gradients
from accel.parallel.blocks import recomputed
from accel.parallel.groups import grid_groups, subgroup
from accel.parallel.microbatches import Microbatch, StepResult, default_loss_weight
from accel.parallel.pipeline_stage import StageModule, cut_finer, with_backward
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.shards import ModelOutline, Shard
from accel.parallel.stash import Stash
from accel.pipeline.capture import FlatBatch
from accel.pipeline.deployment import Deployment
from accel.pipeline.program import Program
from accel.pipeline.runner import Runner, Work

Deploy = Callable[[nn.Module, Mapping[str, Any], Program], Deployment]


class PipelineWrappedModel(ShardedWrappedModel):
    """Usable once `prepare` has partitioned the model. A rank then keeps only its own stage's parameters."""

    model: StageModule
    lockstep = False
    microbatch_overhead = 32.0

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
        self._whole, self._stash, self._device, self._deploy = model, stash, device, deploy
        self.program = Program(model, device)
        self._pipeline: dist.ProcessGroup | None = None
        self._replicas: dist.ProcessGroup | None = None
        self._borrowed: dict[str, torch.Tensor] = {}
        self._compiled: dict[object, Callable[..., Any]] = {}
        self._is_syncing, self._has_unreduced = True, False

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def data_parallel_rank(self) -> int:
        return self.rank // self.deployment.num_stages

    @property
    def data_parallel_size(self) -> int:
        return self.deployment.replicas

    def save_deployment(self, path: str | os.PathLike[str]) -> None:
        self.deployment.write(path)

    def prepare(self, example_batch: dict[str, Any]) -> None:
        if self.model.is_partitioned:
            return
        for buffer in self._whole.buffers():
            buffer.data = buffer.data.to(self._device)
        gradients.broadcast_from_first(self._whole.buffers())
        self.program.amp_dtype = self.options.amp_dtype
        Ranks().together(lambda: self.program.bind(FlatBatch.of(example_batch)))  # all ranks capture at once
        self.deployment = deployment = self._deploy(self._whole, example_batch, self.program)
        self.program.anchors = [chunk.starts_at for chunk in deployment.chunks[1:]]
        self._stage = self.rank % deployment.num_stages
        pipelines = [
            range(first, first + deployment.num_stages) for first in range(0, self.world_size, deployment.num_stages)
        ]
        if self.world_size > 1:
            self._pipeline, self._replicas = grid_groups(pipelines)
        self._place_state(self.program.bind(FlatBatch.of(example_batch)).variant.state_names)
        self._ties = []
        for stages in sorted({stages for stages in self._holders.values() if len(stages) > 1}):
            if group := subgroup([[pipeline[stage] for stage in stages] for pipeline in pipelines]):
                self._ties.append((group, [p for name, p in self.model.held.items() if self._holders[name] == stages]))
        self._runner = Runner(deployment, self._pipeline, self._device, self._call)

    def parameter_shards(self) -> list[Shard]:
        return [
            Shard(plain_name(name), p, whole(p.shape), owned=self.rank == self._holders[name][0])
            for name, p in self.model.held.items()
        ]

    def shards(self) -> list[Shard]:
        """Every rank keeps every buffer, but only the copy in the stage that uses one is up to date."""
        buffers = self.outline.buffer_shards(owned=False)
        return self.parameter_shards() + [
            Shard(s.name, s.holder, s.region, owned=self.rank == self._buffer_stages.get(s.name, (0,))[0])
            for s in buffers
        ]

    def saved_buffers(self) -> list[torch.Tensor]:
        return list(self.outline.buffers().values())

    def sync_buffers(self) -> None:
        buffers = self.outline.buffers()
        for stage in sorted({stages[0] for stages in self._buffer_stages.values()}) if self.world_size > 1 else []:
            own = [
                buffers[name].data
                for name, stages in self._buffer_stages.items()
                if stages[0] == stage and name in buffers
            ]
            gradients.in_buckets(own, lambda flat, source=stage: dist.broadcast(flat.view(torch.uint8), source))  # type: ignore[misc]

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        self.sync_buffers()
        microbatches = self._cut_finer(microbatches)
        works = self._bind(microbatches)
        scales = torch.tensor(
            [microbatch.share * self.data_parallel_size for microbatch in microbatches], device=self._device
        )
        with self._backward_pass(), self._buffers_kept(all(microbatch.is_filler for microbatch in microbatches)):
            self._runner.train(works, scaler.scale(scales) if scaler else scales)
        return _collect(microbatches, works)

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        microbatches = self._cut_finer([microbatch for microbatch in microbatches if not microbatch.is_filler])
        self._runner.forward(works := self._bind(microbatches))
        return _collect(microbatches, works)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = before

    def allreduce_grads(self) -> None:
        """Average over the replicas, and sum each tied weight's gradient over the stages that hold it."""
        if self._has_unreduced and self.world_size > 1:
            gradients.all_reduce_gradients(self.model.held.values(), self._replicas)
            for group, parameters in self._ties:
                gradients.all_reduce_gradients(parameters, group, divisor=1)
        self._has_unreduced = False

    def _place_state(self, used: list[list[str]]) -> None:
        """Decide which stages hold what, and drop the rest."""
        stages: dict[str, set[int]] = {}
        for index, names in enumerate(used):
            for name in names:
                stages.setdefault(name, set()).add(index % self.deployment.num_stages)
        parameters, last = dict(self._whole.named_parameters()), self.deployment.num_stages - 1
        self._holders = {name: tuple(sorted(stages.pop(name, {last}))) for name in parameters}
        self._buffer_stages = {plain_name(name): tuple(sorted(users)) for name, users in stages.items()}
        for name, parameter in parameters.items():
            self._stash.restore([parameter], keep=self._stage in self._holders[name])
        self.model.hold({name: p for name, p in parameters.items() if self._stage in self._holders[name]})
        self._stash.fill(self)

    def _cut_finer(self, microbatches: Sequence[Microbatch]) -> list[Microbatch]:
        return cut_finer(microbatches, self.deployment.num_microbatches, self._loss_weight)

    def _loss_weight(self, batch: dict[str, Any]) -> float:
        return float(getattr(self._whole, "loss_weight", default_loss_weight)(batch))

    def _bind(self, microbatches: Sequence[Microbatch]) -> list[Work]:
        """Find each microbatch's graph. One for evaluation may use parameters that training placed elsewhere."""
        is_autocast = torch.is_autocast_enabled(self._device.type)
        self.program.amp_dtype = torch.get_autocast_dtype(self._device.type) if is_autocast else self.options.amp_dtype
        works = [Work(flat := FlatBatch.of(microbatch.batch), self.program.bind(flat)) for microbatch in microbatches]
        astray = [
            name
            for variant in dict.fromkeys(work.bound.variant for work in works)
            for index, names in enumerate(variant.state_names)
            for name in names
            if name in self._holders and index % self.deployment.num_stages not in self._holders[name]
        ]
        if astray and torch.is_grad_enabled():
            raise ConfigurationError(
                f"This batch uses {some_of(astray)} in a stage where the example batch did not. "
                "A pipeline needs every training batch to take the same way through the model."
            )
        self._borrowed = {}
        for name in dict.fromkeys(astray):
            mine, shape = self.model.held.get(name), self._whole.get_parameter(name)
            self._borrowed[name] = (
                torch.empty(shape.shape, dtype=shape.dtype, device=self._device) if mine is None else mine.data
            )
            dist.broadcast(self._borrowed[name], group=self._pipeline, group_src=self._holders[name][0])
        return works

    def _call(self, work: Work, chunk: int, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        subgraph, dtype = work.bound.variant.chunk(chunk), self.program.amp_dtype
        arguments = subgraph.arguments(self._state_named, work.batch.tensors, work.bound.sizes, self._device)
        run = subgraph.module
        if self.options.compile:
            if subgraph not in self._compiled:
                self._compiled[subgraph] = torch.compile(run)
            run = self._compiled[subgraph]
        with torch.autocast(self._device.type, dtype, enabled=dtype is not None):
            if self.deployment.recompute:
                return recomputed(self._whole, run, *inputs, *arguments)
            return run(*inputs, *arguments)

    def _state_named(self, name: str) -> torch.Tensor:
        if name in self._holders:
            return self.model.held[name] if name in self.model.held else self._borrowed[name]
        return self._whole.get_buffer(name)

    @contextmanager
    def _backward_pass(self) -> Iterator[None]:
        if not self._has_unreduced:  # an earlier sum must enter the next one once, and not once for each stage
            for name, parameter in self.model.held.items():
                parameter.grad = parameter.grad if self._stage == self._holders[name][0] else None
        yield
        self._has_unreduced = True
        if self._is_syncing:
            self.allreduce_grads()

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        """For a hand-written loop: the replica's loss and counts on all its ranks, with a backward pass attached."""
        microbatches = self._cut_finer([Microbatch(batch)])
        backward = self._runner.forward(works := self._bind(microbatches))
        result = _collect(microbatches, works)
        mine = [float(result.loss), {name: count.tolist() for name, count in result.counts.items()}]
        loss, counts = Ranks(self._pipeline).gather(mine)[-1]

        def run_backward(gradient: torch.Tensor) -> None:
            with self._backward_pass():
                backward([gradient * microbatch.share for microbatch in microbatches])

        output = {"loss": with_backward(torch.tensor(loss, device=self._device), run_backward)}
        tensors = {
            name: torch.tensor(count, dtype=torch.float64, device=devices.HOST) for name, count in counts.items()
        }
        return output | ({"counts": tensors} if counts else {})


def _collect(microbatches: Sequence[Microbatch], works: Sequence[Work]) -> StepResult:
    """Only the last stage has anything to report."""
    result = StepResult()
    for microbatch, work in zip(microbatches, works, strict=True):
        if work.output:
            result.add(microbatch, work.output)
    return result
