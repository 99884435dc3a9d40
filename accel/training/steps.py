"""Running one step's microbatches so that all ranks together get one process's loss and gradient."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError, DataError, some_of
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader, Step
from accel.models.model import Model
from accel.parallel.microbatches import Microbatch, add_counts
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.timing import Stopwatch


@dataclass(frozen=True)
class Outcome:
    loss: float | None
    """Over all ranks; `None` if the step has no targets."""
    weight: float
    counts: dict[str, torch.Tensor]
    """This rank's, as are the outputs."""
    outputs: list[dict[str, Any]]


def find_example(model: Model, loader: DataLoader) -> dict[str, Any]:
    """The first batch that has targets. It is the same on every rank."""
    for batch in loader.samples():
        check_fields(model, loader, batch)
        if model.loss_weight(batch) > 0:
            return batch
    raise DataError(f"{loader.path}: holds no example with a target.")


def check_fields(model: Model, loader: DataLoader, batch: dict[str, Any]) -> None:
    """A reader and a model that don't fit each other are a fault of the config."""
    signature = inspect.signature(model.forward)
    try:
        signature.bind(**batch)
    except TypeError as error:
        raise ConfigurationError(
            f"{type(loader.reader).__name__} gives the fields {some_of(batch)}, but {type(model).__name__}.forward "
            f"takes {some_of(signature.parameters)} ({error}). The model is called as model(**batch)."
        ) from None


class StepRunner:
    """Every method is collective."""

    def __init__(self, model: Model, wrapped: DdpWrappedModel, example: dict[str, Any], clock: Stopwatch) -> None:
        self._model, self._wrapped, self._example, self._clock = model, wrapped, example, clock
        self._ranks = Ranks()

    def distribute(self, loader: DataLoader) -> None:
        wrapped = self._wrapped
        costs = {"overhead": wrapped.microbatch_overhead, "lockstep": wrapped.lockstep}
        loader.distribute(
            wrapped.data_parallel_rank, wrapped.data_parallel_size, not devices.is_host(wrapped.device), **costs
        )

    def train(self, step: Step, scaler: torch.amp.GradScaler | None) -> Outcome:
        weighted = [(batch, self._weight_of(batch)) for batch in step.batches]
        # A loss over no targets is NaN, and so would its gradient be; such a batch is run for its counts alone.
        targetless = [Microbatch(batch, 0.0) for batch, weight in weighted if not weight]
        weighted = [(batch, weight) for batch, weight in weighted if weight]
        own_weight = sum(weight for _, weight in weighted)
        total, (most, most_targetless) = self._agree(own_weight, len(weighted), len(targetless))
        loss, counts, outputs = None, dict[str, torch.Tensor](), []
        with self._clock.computing(self._wrapped):
            if most_targetless:
                with self._wrapped.leaving_no_trace():
                    counts = self._wrapped.evaluate(self._filled(targetless, most_targetless, step)).counts
            if total:
                microbatches = [Microbatch(batch, weight / total) for batch, weight in weighted]
                result = self._wrapped.forward_backward(self._filled(microbatches, most, step), scaler)
                add_counts(counts, result.counts)
                outputs = result.outputs
        if total:
            with self._clock("communication"):
                loss = self._ranks.sum([float(result.loss)])[0]
        return Outcome(loss, total, counts, outputs)

    def evaluate(self, step: Step) -> Outcome:
        weights = [self._weight_of(batch) for batch in step.batches]
        total, (most,) = self._agree(sum(weights), len(weights))
        microbatches = [
            Microbatch(batch, weight and weight / total) for batch, weight in zip(step.batches, weights, strict=True)
        ]
        result = self._wrapped.evaluate(self._filled(microbatches, most, step))
        loss = self._ranks.sum([float(result.loss)])[0]
        return Outcome(loss if total else None, total, result.counts, result.outputs)

    def _agree(self, weight: float, *numbers: int) -> tuple[float, list[int]]:
        """The step's total weight, and the largest of each number over the ranks."""
        with self._clock("communication"):
            table = self._ranks.table([weight, *numbers])
        copies = self._wrapped.world_size // self._wrapped.data_parallel_size  # ranks that are given the same rows
        return float(table[:, 0].sum()) / copies, [int(most) for most in table[:, 1:].amax(0)]

    def _filled(self, microbatches: list[Microbatch], most: int, step: Step) -> list[Microbatch]:
        """A rank without data still runs a microbatch: the others are waiting in its collectives."""
        missing = (most if self._wrapped.lockstep else 1) - len(microbatches)
        if missing <= 0:
            return microbatches
        candidates = [step.spare, *(microbatch.batch for microbatch in microbatches)]
        filler = next((batch for batch in candidates if batch and self._weight_of(batch)), self._example)
        return microbatches + [Microbatch.filler(filler)] * missing

    def _weight_of(self, batch: dict[str, Any]) -> float:
        weight = float(self._model.loss_weight(batch))
        if not math.isfinite(weight) or weight < 0:
            raise ConfigurationError(f"model: loss_weight must be a number from 0 up, but it gave {weight}.")
        return weight
