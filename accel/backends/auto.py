"""The `auto` backend."""

import logging
from dataclasses import replace
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import nn

from accel.backends.accelerator import DdpAccelerator, M
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.processes import return_freed_memory
from accel.common.ranks import Ranks
from accel.costs.calibration import measure_hardware
from accel.costs.layouts import Layout
from accel.costs.memory import describe_bytes, least_free_memory
from accel.costs.pricing import Hardware
from accel.data.microbatches import first_dimension
from accel.parallel.options import TrainingOptions
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.planning.search import Ranking, Search
from accel.planning.survey import Pins, Sizing, Survey

logger = logging.getLogger(__name__)

_TIGHT_SHARE = 0.5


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
        """Collective. Return the job's measured hardware, and the bytes of memory that a rank may use."""
        return measure_hardware(self.device, amp_dtype), self.memory_limit or least_free_memory(self.device)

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
        announce_choice(ranking, self)

        choice = ranking.candidates[0]
        placement = {"local_rank": self.local_rank, "world_size": self.world_size, "cuda_device": self.cuda_device}
        self.chosen = DdpAccelerator.from_config(choice.section, example_batch=self._example_batch, **placement)
        self.chosen.configure(model, replace(options, activation_checkpointing=choice.recompute))
        self._configured = model
        self._copy_settings_from(self.chosen)

    def wrap_model(self, model: M) -> tuple[M, DdpWrappedModel]:
        if self._configured is not model:
            self.configure(model, self.options)
        assert self.chosen is not None
        self._configured = None
        result = self.chosen.wrap_model(model)
        self._copy_settings_from(self.chosen)
        return result

    @property
    def runs_step_losses(self) -> bool:
        return self.chosen is None or self.chosen.runs_step_losses

    def describe_layout(self, model: nn.Module) -> Layout:
        """Until it has chosen, the layout that needs least memory."""
        if self.chosen:
            return self.chosen.describe_layout(model)
        return Layout(shards=self.world_size, gathers_units=self.world_size > 1)

    def registered_name(self) -> str:
        """Once it has chosen, the name of its choice."""
        return self.chosen.registered_name() if self.chosen else super().registered_name()

    def _rank(self, model: nn.Module, options: TrainingOptions) -> Ranking:
        hardware, limit = self.measure(options.amp_dtype)

        def search() -> dict[str, Any]:
            # `is_for_trainer` must be read from the options as they were given, without the added example.
            with_example = replace(options, example_batch=options.example_batch or self._example_batch)
            rows = options.batch_size or first_dimension(with_example.example_batch or {}) or 1
            pins = Pins(Sizing(rows, options.max_tokens), options.activation_checkpointing or None)
            survey = Survey.of(model, with_example, pins, devices.is_host(self.device), self.world_size)
            search = Search(replace(survey, options=options), hardware, self.world_size, limit, offering_backends())
            return search.ranking().model_dump(mode="json")

        return Ranking.model_validate(Ranks().on_first(search))

    def _copy_settings_from(self, chosen: DdpAccelerator) -> None:
        self.options = chosen.options
        self.allows_skipped_layers = chosen.allows_skipped_layers
        self.runs_whole_microbatches = chosen.runs_whole_microbatches
        self.splits_activations = chosen.splits_activations
        self.can_compile = chosen.can_compile


def offering_backends() -> dict[str, type[DdpAccelerator]]:
    """Return the registered backends whose own class makes offers, by name."""
    classes = {name: DdpAccelerator.resolve_class_name(name)[0] for name in DdpAccelerator.list_available()}
    return {
        name: cls for name, cls in classes.items() if issubclass(cls, DdpAccelerator) and "offer_layouts" in vars(cls)
    }


def announce_choice(ranking: Ranking, auto: AutoAccelerator) -> None:
    """Log the choice with its runners-up, and prepare this process for it."""
    choice = ranking.candidates[0]
    limit = ranking.memory_limit or 0
    if auto.is_primary:
        heading = f"Chose {choice.name}, which is predicted to be the fastest within {describe_bytes(limit)} a rank:"
        logger.info("%s", "\n".join([heading, *ranking.lines()]))
    # It is faster if malloc keeps freed memory, but that can take a rank past a tight limit.
    if devices.is_host(auto.device) and limit and choice.memory > _TIGHT_SHARE * limit:
        return_freed_memory()
