"""The `auto` backend."""

import logging
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from pydantic import PositiveFloat
from torch import nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.processes import return_freed_memory
from accel.common.ranks import Ranks
from accel.costs.calibration import measure_network, measure_rates_together
from accel.costs.capacity import least_free_memory
from accel.costs.memory import ModelSize, rank_bytes
from accel.costs.pricing import Hardware
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.auto.ranking import Candidate, Ranking, describe_bytes
from accel.parallel.auto.search import Search
from accel.parallel.auto.survey import Survey
from accel.parallel.options import TrainingOptions
from accel.parallel.wrapped_model import DdpWrappedModel

logger = logging.getLogger("accel.auto")

_TIGHT_SHARE = 0.5

_measured: WeakKeyDictionary[dist.ProcessGroup, dict[Any, Hardware]] = WeakKeyDictionary()
"""A program may wrap many models in one job."""


@DdpAccelerator.register("auto")
class AutoAccelerator(DdpAccelerator):
    """Chooses the backend, its layout, the size of a microbatch and recomputation: the fastest that fits.

    `memory_limit_gb` is for each rank; unset, it is most of what the device has free. A run from a config chooses
    before its model is built. In a program that builds its own, this class chooses when it is given the model, and
    leaves the microbatches as they are.
    """

    def __init__(
        self,
        *,
        memory_limit_gb: PositiveFloat | None = None,
        example_batch: dict[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        super().__init__(local_rank=local_rank, world_size=world_size, cuda_device=cuda_device)
        if memory_limit_gb is not None and not memory_limit_gb > 0:
            raise ConfigurationError(f"memory_limit_gb must be above 0, not {memory_limit_gb}.")
        self.memory_limit_gb = memory_limit_gb
        self.chosen: DdpAccelerator | None = None
        """The backend that does the work, once there is a model."""
        self._example_batch = example_batch
        self._configured: nn.Module | None = None

    @property
    def memory_limit(self) -> float | None:
        """In bytes."""
        return self.memory_limit_gb * 2**30 if self.memory_limit_gb else None

    def measure(self, amp_dtype: torch.dtype | None) -> tuple[Hardware, float]:
        """Collective. The job's hardware, and the bytes that a rank may use."""
        limit = self.memory_limit or least_free_memory(self.device)
        known = _measured.setdefault(dist.group.WORLD, {}) if dist.group.WORLD else {}
        key = (self.device, amp_dtype)
        if key not in known:
            known[key] = Hardware(measure_rates_together(self.device, amp_dtype), measure_network(self.device))
        return known[key], limit

    def configure(self, model: nn.Module, options: TrainingOptions) -> None:
        """Collective."""
        kept = options.decisions.get("auto")
        ranking = (
            Ranking.model_validate(kept)
            if kept and kept.get("world_size") == self.world_size
            else self._rank(model, options)
        )
        if not ranking.fitting:
            raise ConfigurationError(f"'auto': {ranking.explain_failure()}")
        if options.is_for_trainer:  # a hand-written loop may wrap another model next
            options.decisions["auto"] = ranking.model_dump(mode="json")
        if self.is_primary:
            log_ranking(ranking)

        choice = ranking.candidates[0]
        keep_heap_small(choice, ranking, self.device)
        placement = {"local_rank": self.local_rank, "world_size": self.world_size, "cuda_device": self.cuda_device}
        self.chosen = DdpAccelerator.from_config(choice.section, example_batch=self._example_batch, **placement)
        self.chosen.configure(model, replace(options, activation_checkpointing=choice.recompute))
        self._configured = model
        self._take_on(self.chosen)

    def wrap_model(self, model: M) -> tuple[M, DdpWrappedModel]:
        if self._configured is not model:
            self.configure(model, self.options)
        assert self.chosen is not None
        self._configured = None
        result = self.chosen.wrap_model(model)
        self._take_on(self.chosen)
        return result

    def registered_name(self) -> str:
        """Once it has chosen, the name of its choice."""
        return self.chosen.registered_name() if self.chosen else super().registered_name()

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        """The lesser of holding the model whole and sharding it."""
        states = options.optimizer_states
        return min(rank_bytes(size, states), rank_bytes(size, states, shards=self.world_size))

    def _rank(self, model: nn.Module, options: TrainingOptions) -> Ranking:
        hardware, limit = self.measure(options.amp_dtype)

        def search() -> dict[str, Any]:
            # Whether this is the trainer's is told by the options as they were given.
            with_example = replace(options, example_batch=options.example_batch or self._example_batch)
            survey = Survey.of_example(model, with_example, self.world_size, devices.is_host(self.device))
            survey = replace(survey, options=options)
            return Search(survey, hardware, self.world_size, limit).ranking().model_dump(mode="json")

        return Ranking.model_validate(Ranks().on_first(search))

    def _take_on(self, chosen: DdpAccelerator) -> None:
        self.options = chosen.options
        self.allows_skipped_layers = chosen.allows_skipped_layers
        self.runs_whole_microbatches = chosen.runs_whole_microbatches


def log_ranking(ranking: Ranking) -> None:
    limit = describe_bytes(ranking.memory_limit or 0)
    heading = f"Chose {ranking.candidates[0].name}, which is predicted to be the fastest within {limit} a rank:"
    logger.info("%s", "\n".join([heading, *ranking.lines()]))


def keep_heap_small(choice: Candidate, ranking: Ranking, device: torch.device) -> None:
    """The C library keeps freed memory for later, which is faster, but can take a rank past a tight limit."""
    if devices.is_host(device) and ranking.memory_limit and choice.memory > _TIGHT_SHARE * ranking.memory_limit:
        return_freed_memory()
