"""What a layout is held against: one process if that has room for the model, and else another layout."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from accel.checkpoint.tensors import Piece
from accel.cluster.job import Job
from accel.common.arithmetic import ceil_div
from accel.common.errors import ConfigurationError
from accel.common.logs import silenced
from accel.common.randomness import preserved_randomness, seeded
from accel.common.ranks import Ranks
from accel.costs import capacity
from accel.costs.memory import ModelSize, state_bytes
from accel.data.loader import DataLoader, Example
from accel.experiment.config import Experiment
from accel.experiment.verify.sides import Pass, Side
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.groups import subgroup
from accel.parallel.options import TrainingOptions
from accel.parallel.state.gathering import gather_tensors
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.trainer import GradientDescentTrainer

logger = logging.getLogger(__name__)

T = TypeVar("T")

Against = Literal["auto", "one-process", "layout"]

_SHARDING_BACKEND = "torch_fsdp"
_SHARE_FOR_WEIGHTS = 0.8
"""Of the memory that is left. The rest is for a pass."""


class Reference:
    """The layout's own model, with the rows in other microbatches and on other ranks. All methods are collective."""

    description = "the same backend, with the rows dealt in another way"

    def __init__(self, layout: Side, side: Side | None) -> None:
        self._layout = layout
        self._side = side

    @property
    def is_layout_itself(self) -> bool:
        return self._side is self._layout

    def do(self, action: Callable[[Side], T]) -> T | None:
        """On each rank that has a part in the reference. The others get `None`."""
        assert self._side is not None
        with silenced():  # the layout has said all that there is to say of the model
            return action(self._side)

    def ask(self, question: Callable[[Side], Any]) -> Any:
        """As `do`, but every rank gets the answer, which must be JSON."""
        return Ranks().broadcast(self.do(question))

    def take_weights(self) -> None:
        """From the layout, a tensor at a time."""
        if self.is_layout_itself:
            return
        source = self._layout.wrapped
        pieces = [Piece(shard.name, shard.region, shard.view()) for shard in source.shards() if shard.owned]
        shards = defaultdict(list)
        for shard in self._side.wrapped.shards() if self._side else []:
            shards[shard.name].append(shard)
        for name, whole in gather_tensors(source.catalog().tensors, pieces):
            if self._side:
                self._side.take_tensor(shards[name], whole)
        extra_state = source.extra_state()
        self.do(lambda side: side.wrapped.set_extra_state(extra_state))

    def passes(self, side: Side, examples: Sequence[Example], layout_passes: int, seed: int = 0) -> list[Pass]:
        """Not collective. The step's microbatches here, given how many the layout has over all ranks."""
        loader = side.trainer.data_loader
        count = min(self._pass_count(side, len(examples), layout_passes), len(examples))
        count = max(count, ceil_div(len(examples), loader.settings.batch_size or 1))
        passes = []
        with seeded(seed):
            # The loader keeps neighbours together, in the step or by length. These groups take every so many.
            for group in (examples[start::count] for start in range(count)):
                for run in loader.within_limit([example.instance for example in group]):
                    keys, instances = zip(*group[run.start : run.stop], strict=True)
                    passes.append(Pass(loader.reader.collate(list(instances)), keys))
        return passes

    def _pass_count(self, side: Side, rows: int, layout_passes: int) -> int:
        """One more than the layout has, since some faults show only between microbatches of other sizes."""
        if not _has_batch_norm(side):
            return layout_passes + 1
        is_synchronized = 1 < layout_passes <= side.wrapped.data_parallel_size
        leaves_single_rows = rows < 2 * (layout_passes + 1)  # which batch norm refuses
        return layout_passes if is_synchronized or leaves_single_rows else layout_passes + 1


class _Sharded(Reference):
    description = f"'{_SHARDING_BACKEND}' on the same processes, with the rows dealt in another way"


class _OneProcess(Reference):
    """It lives on the first rank, which for that time takes itself to be the whole job."""

    def __init__(self, layout: Side, build: Callable[[], Side]) -> None:
        super().__init__(layout, None)
        self._ranks = Ranks()
        self._group = subgroup([[0]]) if self._ranks.size > 1 else dist.group.WORLD
        self._side = self._on_first(build)
        self.description = "one process" if self._ranks.size > 1 else "a plain copy, with the rows batched another way"

    def do(self, action: Callable[[Side], T]) -> T | None:
        side = self._side
        return self._on_first(lambda: action(side) if side else None)

    def _pass_count(self, side: Side, rows: int, layout_passes: int) -> int:
        """The whole step at once is what it means, but that would show nothing if the layout does the same."""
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
    """No backend at all. Its model takes no optimizer's step, and shares the device with the layout's."""

    reserved = 0.0
    """The bytes that the layout has yet to take."""

    def wrap_model(self, model: M) -> tuple[M, DdpWrappedModel]:
        return model, DdpWrappedModel(model.to(self.device), self.local_rank, world_size=1)

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        return super().estimate_memory(size, replace(options, optimizer_states=0)) + int(self.reserved)


@dataclass(frozen=True)
class Chooser:
    experiment: Experiment
    """As the layout was built from it."""
    job: Job
    layout: Side
    memory_limit: float | None = None
    """What the config allows a rank, in bytes."""

    def choose(self, against: Against) -> Reference:
        """Collective."""
        job = self.job
        catalog = self.layout.wrapped.catalog()
        trainable = sum(catalog[name].nbytes for name in self.layout.parameters)
        states = self.layout.wrapped.options.optimizer_states
        copy = state_bytes(catalog.nbytes, trainable, optimizer_states=0)

        # The layout has its weights by now, but neither gradients nor the optimizer's states.
        own = sum(shard.view().nbytes for shard in self.layout.wrapped.shards() if shard.is_trainable)
        to_come = float(Ranks().table([own * (1 + states)]).max())
        free = capacity.least_free_memory(job.device)
        room = (free - to_come) * _SHARE_FOR_WEIGHTS
        neighbours = self._ranks_on_one_device()
        is_allowed = state_bytes(catalog.nbytes, trainable, states) <= (self.memory_limit or float("inf"))

        if against == "one-process" or (against == "auto" and is_allowed and copy <= room * neighbours):
            return _OneProcess(self.layout, lambda: self._plain_side(to_come * neighbours))
        if against == "auto" and job.rank == 0:
            logger.info("One process has no room for the model, so two layouts are compared.")
        is_other_backend = self.layout.trainer.accelerator.registered_name() != _SHARDING_BACKEND
        if job.world_size > 1 and is_other_backend and copy / job.world_size <= room:
            return _Sharded(self.layout, self._sharded_side())
        return Reference(self.layout, self.layout)

    def _ranks_on_one_device(self) -> int:
        """At least. What the others have free is the first rank's to take."""
        whole = capacity.usable_memory(self.job.device, 1)
        return int(Ranks().table([max(whole // capacity.least_usable_memory(self.job.device), 1)]).min())

    def _plain_side(self, reserved: float) -> Side:
        accelerator = _Plain(self.job.local_rank, world_size=1, cuda_device=self.job.device)
        accelerator.reserved = reserved
        # Whoever asks for one row at a time may have a model that can't take more.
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
        """In the layout's precision, and otherwise as plain as can be."""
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


def _has_batch_norm(side: Side) -> bool:
    return any(isinstance(module, _BatchNorm) and module.training for module in side.trainer.model.modules())
