"""The wrapper of a model on any layout that divides it: by shards, stages, tensor, context or expert parallelism.

A weight that several stages use is held and updated by each, and saved by the first of them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.tensors import (
    Piece,
    Shape,
    TensorInfo,
    whole,
)
from accel.common import devices
from accel.data.batching.costs import PLAIN_OVERHEAD
from accel.data.microbatches import Microbatch, StepResult, default_loss_weight, packing_of
from accel.parallel.data_parallel.fsdp import holding_like
from accel.parallel.ownership import Ownership
from accel.parallel.parallelize import Parts
from accel.parallel.pipeline.microbatches import Largest, cut_finer
from accel.parallel.pipeline.replay import absent_weight
from accel.parallel.pipeline.stage import Step, Work
from accel.parallel.pipeline.whole_model import Borrowing, StageModule, needs_example, with_backward
from accel.parallel.rank_mesh import Group, RankMesh
from accel.parallel.sharded_model import ShardedWrappedModel, in_place_of_forward
from accel.parallel.split_check import check_plan
from accel.parallel.state import gradients
from accel.parallel.state.optimizers import (
    FLAT_RANGES,
    Holding,
)
from accel.parallel.state.shards import ModelOutline, Shard, gather_tensors
from accel.parallel.wrapped_model import T


class ParallelModel(ShardedWrappedModel):
    """It is usable once it has been given its `Parts`. A pipeline's can be made only when there is an example batch."""

    gathers_in_half = False
    deployment: Any = None
    """A pipeline's plan."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        local_rank: int,
        world_size: int,
        distribute: Callable[["ParallelModel", dict[str, Any]], None] | None = None,
    ) -> None:
        """Collective. A pipeline gives `distribute`, which `prepare` calls unless the parts have come by then."""
        as_called = model if distribute is None else StageModule(model, self._call_pipeline)
        super().__init__(as_called, ModelOutline(model), local_rank, world_size)
        self._device = device
        self._distribute = distribute
        self._parts: Parts | None = None
        self._shards: list[Shard] = []
        self._is_syncing = True
        self._has_unsummed = False
        self._is_checked = False

    @property
    def parts(self) -> Parts:
        if self._parts is None:
            raise needs_example()
        return self._parts

    def take(self, parts: Parts, example: dict[str, Any] | None) -> None:
        """Collective."""
        self._parts = parts
        mesh = parts.mesh
        catalog = self.catalog()
        self._shards = [self._shard_of(name, each, catalog[name].shape) for name, each in parts.parameters.items()]
        self._tensor_peers = mesh.group("tensor")
        if self._tensor_peers is not None:
            self.outline.model.register_forward_pre_hook(self._draw_alike, prepend=True)
        self._replicas = None if parts.fsdp else mesh.group("replicas")
        if self._replicas and parts.layout.shard_optimizer:
            self._zero_group = self._replicas.device
        if (stage := parts.stage) is None:
            return

        assert example is not None and isinstance(self.model, StageModule)
        self.model.hold(parts.parameters)
        self._example = example
        self.least_microbatches = parts.layout.microbatches or 1
        if parts.fsdp is None:
            self.lockstep = False
            self.microbatch_overhead = PLAIN_OVERHEAD
        self._largest = None  # a hand-written loop's example need not be its largest batch
        if self.options.global_batch_size:
            rows = math.ceil(self.options.global_batch_size / mesh.data_parallel_size / self.least_microbatches)
            self._largest = Largest.like(example, rows, packing_of(self.module))

        self._holders = stage.holders
        self._keepers = {name: stages[0] for name, stages in self._holders.items()}
        shared = {self._holders[name] for name in self.outline.parameters if len(self._holders.get(name, ())) > 1}
        self._ties: dict[tuple[int, ...], Group | None] = {
            each: mesh.group("stages", among=each) for each in sorted(shared)
        }
        """For each set of stages that have a weight in common, their group, if this stage is in it."""

    def prepare(self, example_batch: dict[str, Any]) -> None:
        if self._parts is None and self._distribute:
            self._distribute(self, example_batch)

    # What this rank holds.

    @property
    def device(self) -> torch.device:
        """Offloaded parameters are not where the model runs."""
        return self._device

    @property
    def computes_loss(self) -> bool:
        return self.parts.mesh.index("stages") == self.parts.mesh.stages - 1

    def arrange_ranks(self) -> RankMesh:
        return self.parts.mesh

    def parameter_shards(self) -> list[Shard]:
        return self._shards

    def shards(self) -> list[Shard]:
        if self.parts.stage is None:
            return super().shards()
        # Every rank has every buffer, but only its keeper's is up to date. The first ranks are the first pipeline.
        buffers = self.outline.buffer_shards(owned=False)
        return self._shards + [replace(each, owned=self.rank == self._keeper_of(each.name)) for each in buffers]

    def saved_buffers(self) -> list[torch.Tensor]:
        return list(self.outline.buffers().values())

    def sync_buffers(self) -> None:
        if self.parts.stage is None:
            super().sync_buffers()
            return
        buffers = self.outline.buffers()
        for keeper in sorted(set(map(self._keeper_of, buffers))):
            own = [buffer for name, buffer in buffers.items() if self._keeper_of(name) == keeper]
            gradients.broadcast_from_first(own, source=keeper)

    def _keeper_of(self, buffer: str) -> int:
        """Return the rank whose copy of a buffer counts."""
        return self._keepers.get(buffer, 0) * self.parts.mesh.count("experts", "context", "tensor")

    def _shard_of(self, name: str, parameter: nn.Parameter, shape: Shape) -> Shard:
        mesh = self.parts.mesh
        region = self.parts.ownership[name].region(shape or (1,), mesh) if self.parts.fsdp else whole(shape)
        return Shard(name, parameter, region, owned=mesh.is_first_replica and not self._is_copy(name))

    def _is_copy(self, name: str) -> bool:
        if self.parts.ownership.get(name, Ownership()).is_copy(self.parts.mesh):
            return True
        stage = self.parts.stage
        return stage is not None and name in self.parts.parameters and not stage.keeps(name)

    @contextmanager
    def _unsharded(self, with_values: bool) -> Iterator[nn.Module]:
        with super()._unsharded(with_values) as model, self.parts.splits.suspended():
            yield model

    # Passes.

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        fsdp = self.parts.fsdp
        if self.parts.stage is None:
            with fsdp.step() if fsdp else nullcontext():
                return self._counted_once(super().forward_backward(microbatches, scaler))

        self.sync_buffers()
        works = self._works(microbatches)
        unit = torch.ones((), device=self._device)  # a copy from the host would wait for all that is queued there
        unit = scaler.scale(unit) if scaler else unit
        # The ranks' gradients are averaged, and the shares ask for a sum.
        scales = [unit * (work.microbatch.share * self.data_parallel_size) for work in works]
        with self._noting_buffer_updates(), self._reducing():
            self._step(works, self.autocast).run(scales=scales)
        return self._counted_once(_result_of(works))

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        with self._checking_order():
            if self.parts.stage is None:
                return self._counted_once(super().evaluate(microbatches))
            works = self._works([each for each in microbatches if self.lockstep or each.is_final or not each.is_filler])
            with self._noting_buffer_updates():
                self._step(works, self.autocast).run()
            return self._counted_once(_result_of(works))

    def divide(self, microbatches: Sequence[Microbatch]) -> Sequence[Microbatch]:
        """A pipeline needs enough microbatches to fill it, and none larger than its plan has memory for."""
        if self.parts.stage is None or all(microbatch.is_final for microbatch in microbatches):
            return microbatches
        model = self.module
        weigh = getattr(model, "loss_weight", default_loss_weight)
        finer = cut_finer(microbatches, self.least_microbatches, weigh, self._largest, packing_of(model))
        if self.lockstep and (ranks := self.parts.same_layers):
            spare = next((each.batch for each in finer if each.share or each.is_filler), self._example)
            finer += [Microbatch.filler(spare)] * (int(ranks.table([len(finer)]).max()) - len(finer))
        return finer

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        if self.parts.stage is None:
            with self._checking_order(), self._whole_rows():
                return super().call_module(function)

        # Every rank runs the whole model, and is lent each weight for as long as an operation uses it.
        self.sync_buffers()
        tensors = {name: info for name, info in self.catalog().tensors.items() if name in self.outline.parameters}
        absent = {name: absent_weight(info.shape, info.dtype, self._device, False) for name, info in tensors.items()}
        borrowing = Borrowing({id(weight): partial(self._lend, name, tensors[name]) for name, weight in absent.items()})
        restored = self.outline.snapshot.restored(absent)
        with restored as model, self.parts.splits.suspended(), torch.compiler.set_stance("force_eager"), borrowing:
            return function(model)

    @property
    def has_stages(self) -> bool:
        return self.parts.stage is not None

    def runs_in_stages(self, caching: Sequence[nn.Module] | None) -> bool:
        """Only one stage runs a closed module. What any other keeps, later stages would be sent with each token."""
        if self.parts.stage is None or caching is None:
            return False
        closed = map(self.module.get_submodule, self.parts.stage.placement.closed)
        return {part for module in closed for part in module.modules()}.issuperset(caching)

    def pass_through_stages(
        self, forward: Callable[[], torch.Tensor], finish: Callable[[torch.Tensor], torch.Tensor], like: torch.Tensor
    ) -> torch.Tensor:
        stage, model = self.parts.stage, self.module
        assert stage is not None
        # Past the model's hooks, which expect a batch. `forward` is looked up once it has been patched.
        call = partial(in_place_of_forward, lambda **unused: model.forward(), model, lambda model: forward())
        with self._checking_order(), self._whole_rows():
            output = stage.infer(call)
        result = like if output is None else finish(output)
        if stage.pipeline:
            dist.broadcast(result, group=stage.pipeline.device, group_src=self.parts.mesh.stages - 1)
        return result

    def _whole_rows(self) -> AbstractContextManager[None]:
        context = self.parts.splits.context
        return nullcontext() if context is None else context.suspended()

    def _lend(self, name: str, info: TensorInfo) -> torch.Tensor:
        """Collective. Return a whole weight."""
        pieces = [Piece(name, each.region, each.view()) for each in self._shards if each.name == name and each.owned]
        [(_, weight)] = gather_tensors({name: info}, pieces)
        return weight.to(self._device)

    def _call_pipeline(self, batch: dict[str, Any]) -> dict[str, Any]:
        """For a hand-written loop: the loss and counts on all stages, with a backward pass attached."""
        works = self._works([Microbatch(batch)])
        step = self._step(works, nullcontext)  # the loop has its own autocast, if any
        with self._noting_buffer_updates():
            step.run()

        def backward(gradient: torch.Tensor) -> None:
            with self._reducing():
                step.run(forward=False, scales=[gradient * work.microbatch.share for work in works])

        result = _result_of(works)
        numbers: Any = [float(result.loss), {name: count.tolist() for name, count in result.counts.items()}]
        if pipeline := self.parts.stage and self.parts.stage.pipeline:
            numbers = pipeline.ranks.gather(numbers)[-1]
        output: dict[str, Any] = {"loss": with_backward(torch.tensor(numbers[0], device=self._device), backward)}
        if numbers[1]:
            as_tensor = partial(torch.tensor, dtype=torch.float64, device=devices.HOST)
            output["counts"] = {name: as_tensor(count) for name, count in numbers[1].items()}
        return output

    def _works(self, microbatches: Sequence[Microbatch]) -> list[Work]:
        return [Work(microbatch, self.inputs_of(microbatch)) for microbatch in self.divide(microbatches)]

    def _step(self, works: Sequence[Work], autocast: Callable[[], Any]) -> Step:
        assert self.parts.stage is not None
        return Step(self.parts.stage, works, autocast, self._around_pass)

    @contextmanager
    def _around_pass(self, microbatch: Microbatch) -> Iterator[None]:
        with self._counting_uses(microbatch), self._buffers_kept(microbatch.is_filler):
            yield

    @contextmanager
    def _noting_buffer_updates(self) -> Iterator[None]:
        """Collective. A buffer that the first batch left alone is kept from now on by the stage that updates it."""
        pipeline = self.parts.stage and self.parts.stage.pipeline
        shared = {name: each for name, each in self.outline.buffers().items() if len(self._holders.get(name, ())) > 1}
        versions = {name: buffer._version for name, buffer in shared.items()}
        yield
        if pipeline and shared:
            updated = [name for name, buffer in shared.items() if buffer._version != versions[name]]
            for stage, names in enumerate(pipeline.ranks.gather(updated)):
                self._keepers.update(dict.fromkeys(names, stage))

    def _counted_once(self, result: StepResult) -> StepResult:
        """Ranks that differ only in context or tensor get the same batch, and the model gives each the same output."""
        return result if self.parts.mesh.index("context", "tensor") == 0 else StepResult()

    def _checking_order(self) -> AbstractContextManager[None]:
        return self.parts.fsdp.order_check.checking() if self.parts.fsdp else nullcontext()

    def _counting_uses(self, microbatch: Microbatch) -> AbstractContextManager[None]:
        return self.parts.fsdp.usage.counting(not microbatch.is_filler) if self.parts.fsdp else nullcontext()

    def _backward(self, loss: torch.Tensor, microbatch: Microbatch) -> None:
        with self._counting_uses(microbatch):
            loss.backward()

    # Gradients.

    def accumulating(self) -> AbstractContextManager[Any]:
        return self.parts.fsdp.accumulating() if self.parts.fsdp else nullcontext()

    def no_sync(self) -> AbstractContextManager[Any]:
        return self._syncing(False)

    def allreduce_grads(self) -> None:
        if self.parts.fsdp:
            self.parts.fsdp.finish_reducing()
        if not self._has_unsummed:
            return
        self._has_unsummed = False
        held = self.parts.parameters
        if self._replicas:
            self._replicas.average_gradients(held.values())
        for stages, group in self._ties.items():
            if group:
                group.sum_gradients(weight for name, weight in held.items() if self._holders[name] == stages)

    @contextmanager
    def _syncing(self, is_syncing: bool) -> Iterator[None]:
        before, self._is_syncing = self._is_syncing, is_syncing
        try:
            with self.parts.fsdp.syncing(is_syncing) if self.parts.fsdp else nullcontext():
                yield
        finally:
            self._is_syncing = before

    @contextmanager
    def _reducing(self) -> Iterator[None]:
        """Collective. Put this around the backward passes of a pipeline."""
        stage, fsdp = self.parts.stage, self.parts.fsdp
        assert stage is not None
        if not self._has_unsummed:  # a tied weight's earlier sum must enter the next once, and not once for each stage
            for name, parameter in self.parts.parameters.items():
                if not stage.keeps(name):
                    parameter.grad = None
        with fsdp.step() if fsdp else nullcontext(), self.accumulating():
            yield
        if fsdp:
            fsdp.reshard()
        self._has_unsummed = True
        if self._is_syncing:
            self.allreduce_grads()

    # The optimizer.

    def _holding(self, trainable: Sequence[Shard]) -> Holding | None:
        if self.parts.mesh.count("tensor", "experts") > 1:
            return FLAT_RANGES  # DTensor is unreliable on what is sharded twice, and knows nothing of other experts
        if self.parts.fsdp:
            return holding_like(trainable[0].holder, self._device)
        return super()._holding(trainable)

    # Checking tensor and context parallelism against the unsplit result.

    def check_splits(self, example_batch: dict[str, Any] | None) -> None:
        """Collective. Refuse splits that change the result: now, or else in the first pass that trains."""
        if self.parts.mesh.count("context", "tensor") == 1:
            return
        if example_batch is not None:
            self._check((), example_batch)
        if not self._is_checked:
            self.model.register_forward_pre_hook(self._check_first_pass, prepend=True, with_kwargs=True)

    def _check(self, args: tuple[Any, ...], batch: Mapping[str, Any]) -> None:
        self._is_checked = True  # the check's own passes come by the hook too
        if not args and hasattr(self.module, "trial_batch"):
            batch = self.module.trial_batch(dict(batch))  # type: ignore[operator]
        tensor, context = self.parts.splits.tensor, self.parts.splits.context

        with self._syncing(True):  # the gradients must be reduced to be compared, even under `no_sync`
            if tensor is not None:
                with nullcontext() if context is None else context.suspended():
                    self._is_checked = check_plan(self, tensor, args, batch)
            if context is not None and self._is_checked:
                context.check(self, batch, args)

    @torch.compiler.disable
    def _check_first_pass(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_checked and torch.is_grad_enabled():
            self._check(args, kwargs)

    @torch.compiler.disable
    def _draw_alike(self, model: nn.Module, args: Any) -> None:
        """Give tensor-parallel ranks one RNG state, for equal dropout masks. The trainer does that by its seeds."""
        if self.options.is_for_trainer or not model.training:
            return
        assert self._tensor_peers is not None
        state = devices.rng_state(self.device)
        for generator_state in state.values():
            dist.broadcast(generator_state, group=self._tensor_peers.host, group_src=0)
        devices.set_rng_state(self.device, state)


def _result_of(works: Sequence[Work]) -> StepResult:
    """Only the last stage has anything to report."""
    result = StepResult()
    for work in works:
        if work.output:
            result.add(work.microbatch, work.output)
    return result
