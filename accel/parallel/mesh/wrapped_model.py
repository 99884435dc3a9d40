"""A model as the `mesh` backend runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.regions import Box, FlatRange, as_flat_range, even_share
from accel.common import devices
from accel.parallel.fsdp.torch_fsdp import TorchFsdpWrappedModel
from accel.parallel.mesh.plan_check import check_plan
from accel.parallel.mesh.splits import Splits
from accel.parallel.microbatches import Microbatch, StepResult
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.seam.step import T
from accel.parallel.state.optimizer_trial import FLAT_RANGES, Holding
from accel.parallel.state.shards import ModelOutline, Shard


class MeshWrappedModel(TorchFsdpWrappedModel):
    """Ranks that differ only in context or tensor get the same batch, and the model gives each the same output."""

    gathers_in_half = False

    def __init__(
        self,
        model: nn.Module,
        outline: ModelOutline,
        local_rank: int | None,
        mesh: RankMesh,
        device: torch.device,
        splits: Splits,
    ) -> None:
        self._splits = splits
        super().__init__(model, outline, local_rank, mesh, device)
        self._is_checked = False
        self._same_layers = mesh.group("tensor")
        if self._same_layers is not None:
            model.register_forward_pre_hook(self._draw_alike, prepend=True)

    def check_splits(self, example_batch: dict[str, Any] | None) -> None:
        """Collective. Refuse splits that change the result: now, or else in the first pass that trains."""
        if example_batch is not None:
            self._check((), example_batch)
        if not self._is_checked:
            self.model.register_forward_pre_hook(self._check_first_pass, prepend=True, with_kwargs=True)

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        return self._counted_once(super().forward_backward(microbatches, scaler))

    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        return self._counted_once(super().evaluate(microbatches))

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        context = self._splits.context
        with nullcontext() if context is None else context.suspended():
            return super().call_module(function)

    def _counted_once(self, result: StepResult) -> StepResult:
        return result if self._mesh.index("context", "tensor") == 0 else StepResult()

    # What a rank holds.

    def _shard_of(self, name: str, parameter: nn.Parameter) -> Shard:
        """Tensor parallelism cuts one dimension, and FSDP cuts the first dimension of what is left."""
        mesh = self._mesh
        tensor = self._splits.tensor
        dimension = None if tensor is None else tensor.plan.cuts.get(self.outline.parameters[name])
        shape = tuple(parameter.shape)
        offsets = [0] * len(shape)
        sizes = list(shape)
        if dimension is not None:
            part = even_share(shape[dimension], mesh.index("tensor"), mesh.tensor)
            offsets[dimension] = part.start
            sizes[dimension] = part.numel
        rows = even_share(sizes[0], mesh.index("shards", "context"), mesh.count("shards", "context"))
        offsets[0] += rows.start
        sizes[0] = rows.numel

        box = Box(tuple(offsets), tuple(sizes))
        region = (as_flat_range(box, shape) or box) if box.numel else FlatRange(0, 0)
        has_twins_before = dimension is None and mesh.index("tensor") > 0
        return Shard(name, parameter, region, owned=mesh.is_first_replica and not has_twins_before)

    def _holding(self, trainable: Sequence[Shard]) -> Holding | None:
        """DTensor can't be relied on to put together what is cut twice, so an optimizer must go element by element."""
        return super()._holding(trainable) if self._splits.tensor is None else FLAT_RANGES

    @contextmanager
    def _unsharded(self, with_values: bool) -> Iterator[nn.Module]:
        with super()._unsharded(with_values) as model, self._splits.suspended():
            yield model

    # Making sure of the result.

    def _check(self, args: tuple[Any, ...], batch: Mapping[str, Any]) -> None:
        self._is_checked = True  # the check's own passes come by the hook too
        if not args and hasattr(self.model, "trial_batch"):
            batch = self.model.trial_batch(dict(batch))  # type: ignore[operator]
        tensor = self._splits.tensor
        context = self._splits.context

        # The gradients must be reduced to be compared, even if the first pass is under `no_sync`.
        self._units[0].set_requires_gradient_sync(True)
        if tensor is not None:
            with nullcontext() if context is None else context.suspended():
                is_judged = check_plan(self, tensor, args, batch)
            self._is_checked = is_judged
        if context is not None and self._is_checked:
            context.check(self, batch, args)
        self._units[0].set_requires_gradient_sync(self._is_syncing)
        self._has_unreduced = False

    @torch.compiler.disable
    def _check_first_pass(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_checked and torch.is_grad_enabled():
            self._check(args, kwargs)

    @torch.compiler.disable
    def _draw_alike(self, model: nn.Module, args: Any) -> None:
        """What tensor-parallel ranks compute alike needs the same dropout. The trainer sees to that by its seeds."""
        if self.options.is_for_trainer or not model.training:
            return
        assert self._same_layers is not None
        state = devices.rng_state(self.device)
        for generator_state in state.values():
            dist.broadcast(generator_state, group=self._same_layers.host, group_src=0)
        devices.set_rng_state(self.device, state)
