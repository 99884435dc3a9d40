"""Running one step's microbatches so that all ranks together get one process's loss and gradient.

The ranks agree on the step's total weight from their batches, on the host. The device is read once a step, for the loss
and the gradient's norm together, so the host can prepare the next step while the optimizer runs.
"""

import inspect
import math
from dataclasses import astuple, dataclass, field
from typing import Any

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError, DataError, some_of
from accel.common.ranks import Ranks
from accel.costs.flops import Arithmetic
from accel.costs.microbatches import overhead_on
from accel.data.hands import Work
from accel.data.loader import DataLoader, Step
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.microbatches import Microbatch, add_counts
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.timing import Stopwatch
from accel.training.updates import Updater
from accel.training.whole_step.plan import StepPlan, WholeSteps

_NEVER_WORTH_A_CUT = 1e9
"""As a microbatch's overhead, in tokens."""


@dataclass(frozen=True)
class Outcome:
    loss: float | None
    """Over all ranks; `None` if the step has no targets."""
    weight: float
    counts: dict[str, torch.Tensor]
    """This rank's, as are the outputs."""
    outputs: list[dict[str, Any]]
    grad_norm: float | None = None
    """Before clipping."""
    work: Work = field(default_factory=Work)
    """Over all ranks, of a training step."""


def find_example(model: Model, loader: DataLoader, ranks: int = 1) -> dict[str, Any]:
    """The first batch that has targets. It is the same on every rank, and of a size that one of `ranks` runs."""
    for batch in loader.samples(ranks):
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

    def __init__(
        self,
        model: Model,
        wrapped: DdpWrappedModel,
        example: dict[str, Any],
        clock: Stopwatch,
        plan: StepPlan | None = None,
        seed: int = 0,
    ) -> None:
        """The `plan` must have been made before a backend wrapped the model, if one has."""
        self._model = model
        self._wrapped = wrapped
        self._example = example
        self._clock = clock
        self._ranks = Ranks()
        self._whole = WholeSteps(plan or StepPlan(model, DdpAccelerator()), wrapped, seed)

    def distribute(self, loader: DataLoader, arithmetic: Arithmetic) -> None:
        """Have the loader deal for this backend and device."""
        wrapped = self._wrapped
        is_on_device = not devices.is_host(wrapped.device)
        overhead = overhead_on(wrapped.device, wrapped.microbatch_overhead, arithmetic, wrapped.options.amp_dtype)
        stays_together = self._whole.wants_one_microbatch
        loader.distribute(
            wrapped.data_parallel_rank,
            wrapped.data_parallel_size,
            pin_by_default=is_on_device,
            repeat_shapes=is_on_device,
            overhead=_NEVER_WORTH_A_CUT if stays_together else overhead,
            lockstep=wrapped.lockstep or stays_together,
            packing=self._model.packed_parts,
            head_share=arithmetic.head_share,
            least_microbatches=wrapped.least_microbatches,
        )

    def train(self, step: Step, updater: Updater) -> Outcome:
        """Compute the step's gradient, and update the weights."""
        weights = [self._weight_of(batch) for batch in step.batches]
        needs_all_rows = self._whole.needs_all_rows
        targetless_count = 0 if needs_all_rows else weights.count(0.0)
        passes = [len(weights) - targetless_count, targetless_count]
        (total, *work_sums), (most, most_targetless) = self._agree([sum(weights), *astuple(step.work)], passes)
        work = Work(*map(round, work_sums))
        microbatches = _with_shares(step, weights, total)

        counts: dict[str, torch.Tensor] = {}
        if needs_all_rows and not total:
            most_targetless = most
        if most_targetless:
            # A loss over no targets is NaN, and so would its gradient be; such a batch is run for its counts alone.
            targetless = [microbatch for microbatch in microbatches if not microbatch.share]
            with self._clock.computing(self._wrapped), self._wrapped.leaving_no_trace():
                counts = self._whole.evaluate(self._filled(targetless, most_targetless, step), most_targetless).counts
        if not total:
            return Outcome(None, total, counts, [], work=work)

        trained = [microbatch for microbatch in microbatches if microbatch.share or needs_all_rows]
        with self._clock.computing(self._wrapped):
            result = self._whole.forward_backward(self._filled(trained, most, step), most, updater.scaler)
        add_counts(counts, result.counts)
        with self._clock("optimizer"):
            norm_on_device = updater.clip()
        with self._clock("compute"):  # the host waits here for all that it has queued
            own_loss, norm = devices.read_numbers(result.loss, norm_on_device)
        with self._clock("communication"):
            (loss,) = self._ranks.sum([own_loss])
        with self._clock("optimizer"):
            updater.apply(loss, norm)
        return Outcome(loss, total, counts, result.outputs, norm, work)

    def evaluate(self, step: Step) -> Outcome:
        weights = [self._weight_of(batch) for batch in step.batches]
        (total,), (most,) = self._agree([sum(weights)], [len(weights)])
        result = self._whole.evaluate(self._filled(_with_shares(step, weights, total), most, step), most)
        (loss,) = self._ranks.sum([float(result.loss)])
        return Outcome(loss if total else None, total, result.counts, result.outputs)

    def _agree(self, amounts: list[float], numbers: list[int]) -> tuple[list[float], list[int]]:
        """The step's total of each amount, and the largest of each number over the ranks."""
        with self._clock("communication"):
            table = self._ranks.table([*amounts, *numbers])  # (ranks, amounts + numbers)
        ranks_with_same_rows = self._wrapped.world_size // self._wrapped.data_parallel_size
        totals = [float(column.sum()) / ranks_with_same_rows for column in table[:, : len(amounts)].T]
        return totals, [int(most) for most in table[:, len(amounts) :].amax(0)]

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


def _with_shares(step: Step, weights: list[float], total: float) -> list[Microbatch]:
    shares = [weight / total if weight else 0.0 for weight in weights]
    keys = step.keys or [()] * len(shares)  # a step that was made by hand has none
    return [Microbatch(batch, share, keys=own) for batch, share, own in zip(step.batches, shares, keys, strict=True)]
