"""The reference that a layout is compared with: one process if the model fits there, and otherwise another layout."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from accel.backends.accelerator import DdpAccelerator, M
from accel.checkpoint.tensors import Piece
from accel.cluster.job import Job
from accel.common.arithmetic import ceil_div
from accel.common.errors import ConfigurationError
from accel.common.logs import silenced
from accel.common.randomness import preserved_randomness, seeded
from accel.common.ranks import Ranks
from accel.costs import memory
from accel.costs.memory import ModelSize, state_bytes
from accel.data.loader import DataLoader, Example
from accel.parallel.options import TrainingOptions
from accel.parallel.rank_mesh import subgroup
from accel.parallel.state.optimizers import SOME_PARAMETERS, try_optimizer
from accel.parallel.state.shards import Shard, gather_tensors, select
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.planning.survey import has_batch_statistics
from accel.run.config import Experiment
from accel.tools.verify.comparing import Pass, Side
from accel.training.trainer import GradientDescentTrainer

logger = logging.getLogger(__name__)

T = TypeVar("T")

Against = Literal["auto", "one-process", "layout"]

_SHARDING_BACKEND = "torch_fsdp"
_SHARE_FOR_WEIGHTS = 0.8
"""The fraction of the remaining memory for model state. The rest is for activations."""
_MOST_BYTES_UPDATED = 64 << 20
"""Of a model that trains more than this, the reference updates only a sample of the parameters."""


class Reference:
    """A side that runs the layout's rows in other microbatches and on other ranks. All methods are collective."""

    def __init__(self, layout: Side, side: Side | None, description: str) -> None:
        self.description = description
        self._layout = layout
        self._side = side

    @property
    def is_layout_itself(self) -> bool:
        return self._side is self._layout

    def do(self, action: Callable[[Side], T]) -> T | None:
        """Call `action` on each rank that runs the reference. The others get `None`."""
        assert self._side is not None
        with silenced():  # the layout has already logged the model's warnings
            return action(self._side)

    def ask(self, question: Callable[[Side], Any]) -> Any:
        """As `do`, but every rank gets the answer, which must be JSON."""
        return Ranks().broadcast(self.do(question))

    def take_weights(self) -> None:
        """Copy the layout's weights, one tensor at a time."""
        if self.is_layout_itself:
            return
        source = self._layout.wrapped
        pieces = [Piece(shard.name, shard.region, shard.view()) for shard in source.shards() if shard.owned]
        shards = self._shards()
        for name, whole in gather_tensors(source.catalog().tensors, pieces):
            for shard in shards[name]:
                _fill(shard, whole)
        extra_state = source.extra_state()
        self.do(lambda side: side.wrapped.set_extra_state(extra_state))

    def update(self, gradient: Sequence[Piece], used: Collection[str], number: int) -> None:
        """Take the optimizer's step with the layout's `gradient` of the `used` parameters.

        The reference's own gradient would differ by rounding, which an optimizer such as Adam can amplify.
        """
        catalog = self._layout.wrapped.catalog()
        shards = self._shards()
        for name, whole in gather_tensors({name: catalog[name] for name in used}, gradient):
            for shard in shards[name]:
                if shard.holder.grad is None:
                    shard.holder.grad = torch.zeros_like(shard.holder)
                _fill(shard, whole / self._layout.scale, shard.holder.grad)
        skipped = self.not_updated
        self.do(lambda side: side.update(0.0, number, is_scaled=False, skipped=skipped))

    @cached_property
    def not_updated(self) -> frozenset[str]:
        """The parameters of a large model for which one of an earlier block stands in the comparison of updates.

        The optimizer's states for all of them would be the largest part of the reference's memory.
        """
        layout = self._layout
        catalog = layout.wrapped.catalog()
        tensors = {name: catalog[name] for name in layout.parameters}
        if sum(info.nbytes for info in tensors.values()) <= _MOST_BYTES_UPDATED:
            return frozenset()
        dimensions = {name: len(info.shape) for name, info in tensors.items()}
        try:
            try_optimizer(layout.trainer.settings.optimizer.build, dimensions, layout.wrapped.device, SOME_PARAMETERS)
        except ConfigurationError:  # one parameter's update depends on the others
            return frozenset()
        firsts = {(re.sub(r"\d+", "", name), info): name for name, info in reversed(tensors.items())}
        return frozenset(tensors.keys() - firsts.values())

    def weights(self) -> list[Piece]:
        """Not collective. Return this rank's shards of the trainable parameters."""
        return self._side.weights() if self._side else []

    def _shards(self) -> dict[str, list[Shard]]:
        shards = defaultdict(list)
        for shard in self._side.wrapped.shards() if self._side else []:
            shards[shard.name].append(shard)
        return shards

    def passes(self, side: Side, examples: Sequence[Example], layout_passes: int, seed: int = 0) -> list[Pass]:
        """Not collective. Split the step into the reference's microbatches, given the layout's count over all ranks."""
        loader = side.trainer.data_loader
        count = min(self._pass_count(side, len(examples), layout_passes), len(examples))
        count = max(count, ceil_div(len(examples), loader.settings.batch_size or 1))
        passes = []
        with seeded(seed):
            # The loader groups neighbours, in step order or by length. These groups are strided instead.
            for group in (examples[start::count] for start in range(count)):
                for run in loader.within_limit([example.instance for example in group]):
                    keys, instances = zip(*group[run.start : run.stop], strict=True)
                    passes.append(Pass(loader.reader.collate(list(instances)), keys))
        return passes

    def _pass_count(self, side: Side, rows: int, layout_passes: int) -> int:
        """Return one more microbatch than the layout has, since some bugs show only with other microbatch sizes."""
        if not has_batch_statistics(side.trainer.model):
            return layout_passes + 1
        is_synchronized = 1 < layout_passes <= side.wrapped.data_parallel_size
        leaves_single_rows = rows < 2 * (layout_passes + 1)  # which batch norm refuses
        return layout_passes if is_synchronized or leaves_single_rows else layout_passes + 1


class _OneProcess(Reference):
    """A reference on rank 0 alone, which runs it with a default process group of size 1."""

    def __init__(self, layout: Side, build: Callable[[], Side]) -> None:
        self._ranks = Ranks()
        self._group = subgroup([[0]]) if self._ranks.size > 1 else dist.group.WORLD
        description = "one process" if self._ranks.size > 1 else "a plain copy, with the rows batched another way"
        super().__init__(layout, self._on_first(build), description)

    def do(self, action: Callable[[Side], T]) -> T | None:
        side = self._side
        return self._on_first(lambda: action(side) if side else None)

    def _pass_count(self, side: Side, rows: int, layout_passes: int) -> int:
        """Use one microbatch, which defines the step, unless the layout does the same and it would show nothing."""
        return 1 if layout_passes > 1 else super()._pass_count(side, rows, layout_passes)

    def _on_first(self, action: Callable[[], T]) -> T | None:
        def alone() -> T:
            # A model may itself use the default group, and would then wait for ranks that are not there.
            everyone = dist.group.WORLD
            dist.group.WORLD = self._group
            try:
                with silenced():
                    return action()
            finally:
                dist.group.WORLD = everyone

        return self._ranks.together(alone if self._ranks.rank == 0 else lambda: None)


class _Plain(DdpAccelerator):
    """No backend at all. Its model shares the device with the layout's."""

    reserved = 0.0
    """The bytes that the layout has yet to allocate."""

    def wrap_model(self, model: M) -> tuple[M, DdpWrappedModel]:
        return model, DdpWrappedModel(model.to(self.device), self.local_rank, world_size=1)

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        return super().estimate_memory(size, options) + int(self.reserved)


@dataclass(frozen=True)
class Chooser:
    experiment: Experiment
    """The experiment that the layout was built from."""
    job: Job
    layout: Side
    memory_limit: float | None = None
    """The config's memory limit per rank, in bytes."""

    def choose(self, against: Against) -> Reference:
        """Collective. Build the most independent reference that fits in memory, unless `against` names one."""
        job = self.job
        catalog = self.layout.wrapped.catalog()
        trainable = sum(catalog[name].nbytes for name in self.layout.parameters)
        states = self.layout.wrapped.options.optimizer_states
        copy = state_bytes(catalog.nbytes, trainable, states)

        # The layout has its weights by now, but neither gradients nor the optimizer's states.
        own = sum(shard.view().nbytes for shard in self.layout.wrapped.shards() if shard.is_trainable)
        to_come = float(Ranks().table([own * (1 + states)]).max())
        free = memory.least_free_memory(job.device)
        available = (free - to_come) * _SHARE_FOR_WEIGHTS
        neighbours = self._ranks_on_one_device()
        is_allowed = copy <= (self.memory_limit or float("inf"))

        if against == "one-process" or (against == "auto" and is_allowed and copy <= available * neighbours):
            return _OneProcess(self.layout, lambda: self._plain_side(to_come * neighbours))
        if against == "auto" and job.rank == 0:
            logger.info("One process has no room for the model, so two layouts are compared.")
        is_other_backend = self.layout.trainer.accelerator.registered_name() != _SHARDING_BACKEND
        if job.world_size > 1 and is_other_backend and copy / job.world_size <= available:
            description = f"'{_SHARDING_BACKEND}' on the same processes, with the rows batched in another way"
            return Reference(self.layout, self._sharded_side(), description)
        return Reference(self.layout, self.layout, "the same backend, with the rows batched in another way")

    def _ranks_on_one_device(self) -> int:
        """Return a lower bound on the ranks that share a device. Rank 0 may use the others' free memory."""
        whole = memory.usable_memory(self.job.device, 1)
        return int(Ranks().table([max(whole // memory.least_usable_memory(self.job.device), 1)]).min())

    def _plain_side(self, reserved: float) -> Side:
        accelerator = _Plain(self.job.local_rank, world_size=1, cuda_device=self.job.device)
        accelerator.reserved = reserved
        # A config that sets batch_size to 1 may have a model that can't take more.
        rows = 1 if self.experiment.data_loader.batch_size == 1 else None
        return self._side(accelerator, self.layout.trainer.data_loader.resized(rows, None), packs=False)

    def _sharded_side(self) -> Side:
        job = self.job
        placement = {"local_rank": job.local_rank, "world_size": job.world_size, "cuda_device": job.device}
        loader = self.layout.trainer.data_loader
        try:
            with silenced():
                accelerator = DdpAccelerator.from_config(_SHARDING_BACKEND, **placement)
                return self._side(
                    accelerator, loader.resized(loader.settings.batch_size, loader.max_tokens), packs=True
                )
        except ConfigurationError as error:
            raise ConfigurationError(
                f"The layout can't be compared with '{_SHARDING_BACKEND}', which refuses the model: {error} "
                "If one process has room for it after all, pass --against one-process."
            ) from None

    def _side(self, accelerator: DdpAccelerator, loader: DataLoader, packs: bool) -> Side:
        """Build a side with the layout's precision, but otherwise as plain as possible."""
        trainer = self.layout.trainer
        is_mixed = trainer.wrapped.options.amp_dtype is not None
        settings = replace(trainer.settings, use_amp=is_mixed, compile=False)
        with preserved_randomness(self.job.device):
            model = self.experiment.build_model(loader.reader, accelerator)
            model.packs_by_default = packs
            other = GradientDescentTrainer(
                model, loader, trainer.folder.path, settings, ddp_accelerator=accelerator, seed=trainer.seed
            )
        return Side(other, self.layout.scaler)


@torch.no_grad()
def _fill(shard: Shard, whole: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
    """Copy the shard's region of a whole tensor into its weight, or else into its `gradient`."""
    if shard.region.numel:
        values = shard.view(gradient)
        values.copy_(select(whole, shard.region).reshape(values.shape))
