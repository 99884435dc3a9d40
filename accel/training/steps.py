"""One training step: gradient accumulation that matches one process's loss and gradient, then the optimizer update.

The ranks agree on the step's total weight from their batches, on the host. The device is read once a step, for the loss
and the gradient's norm together, so the host can prepare the next step while the optimizer runs.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError, DataError, some_of
from accel.common.flops import FlopsPerToken
from accel.common.randomness import random_state, set_random_state
from accel.common.ranks import Ranks
from accel.data.batching.costs import overhead_on
from accel.data.batching.partition import Work
from accel.data.loader import DataLoader, Step
from accel.data.microbatches import Microbatch, add_counts, running_passes
from accel.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.rollouts import Rollouts
from accel.training.settings import TrainerSettings
from accel.training.step_loss.plan import StepPlan, WholeSteps
from accel.training.throughput import Stopwatch
from accel.transforms.module_state import BufferValues

_MIN_LOSS_SCALE = 2.0**-10

_MOST_BUFFER_BYTES = 64 << 20
"""Of buffers that are copied before every step, in case it runs out of memory and is repeated."""

_PROHIBITIVE_OVERHEAD = 1e9
"""A per-microbatch overhead, in tokens, so high that the partitioner never splits by choice."""


class Diverged(Exception):
    """The message says which value is NaN or infinite."""


@dataclass(frozen=True)
class Updater:
    """The optimizer update. Between `clip` and `apply`, the caller reads the loss and the norm from the device."""

    wrapped: DdpWrappedModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None
    settings: TrainerSettings

    def clip(self) -> torch.Tensor:
        """Collective. Returns the gradient's norm before clipping, on the device."""
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        return self.wrapped.clip_grad_norm_(self.settings.max_norm)

    def apply(self, loss: float, norm: float) -> bool:
        """Update the weights. Returns false after an overflow of float16, with a lower scale for the next try."""
        if not math.isfinite(loss):  # the loss is unscaled, so a lower scale can't help
            raise Diverged(f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}")
        is_finite = math.isfinite(norm)
        if not is_finite and not self.scaler:
            raise Diverged("the gradient is NaN or infinite")
        if not is_finite and self.scaler and self.scaler.get_scale() <= _MIN_LOSS_SCALE:
            raise Diverged("the gradient is NaN or infinite at every loss scale")
        if is_finite:
            if self.settings.grad_clipping:
                self.wrapped.clip_grad_value_(self.settings.grad_clipping)
            self.optimizer.step()
        if self.scaler:
            self.scaler.update()
        self.optimizer.zero_grad()
        return is_finite


# Gradient accumulation over a step's microbatches.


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
    """Return the first batch that has targets. It is the same on every rank, and sized for one of `ranks` ranks."""
    loader.roll_out(model.on_policy_rollout, model.longest_input, is_training=True)
    for batch in loader.samples(ranks):
        check_fields(model, loader, batch)
        if model.loss_weight(batch) > 0:
            return batch
    raise DataError(f"{loader.path}: holds no example with a target.")


def check_fields(model: Model, loader: DataLoader, batch: dict[str, Any]) -> None:
    """Raise a config error if the reader's fields don't match the model's `forward`."""
    signature = inspect.signature(model.forward)
    try:
        signature.bind(**batch)
    except TypeError as error:
        raise ConfigurationError(
            f"{type(loader.reader).__name__} gives the fields {some_of(batch)}, but {type(model).__name__}.forward "
            f"takes {some_of(signature.parameters)} ({error}). The model is called as model(**batch)."
        ) from None


class StepRunner:
    """Methods are collective unless they say that they are local."""

    def __init__(
        self,
        model: Model,
        wrapped: DdpWrappedModel,
        example: dict[str, Any],
        clock: Stopwatch,
        plan: StepPlan,
        seed: int,
    ) -> None:
        """The `plan` must have been made before a backend wrapped the model."""
        self._model = model
        self._wrapped = wrapped
        self._example = example
        self._clock = clock
        self._ranks = Ranks()
        self._whole = WholeSteps(plan, wrapped, seed)
        self.rollouts = Rollouts(model, wrapped, clock, seed)
        self.overlaps_microbatches = wrapped.arrange_ranks().stages > 1
        """Whether a rank holds the activations of several microbatches at once."""
        is_cheap = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers()) <= _MOST_BUFFER_BYTES
        may_have_other_state = bool(plan.once_a_step or plan.mixing)
        self._can_repeat = wrapped.survives_failed_pass and is_cheap and not may_have_other_state

    def distribute(self, loader: DataLoader, flops_per_token: FlopsPerToken) -> None:
        """Configure how the loader partitions each step into ranks and microbatches, for this backend and device."""
        wrapped = self._wrapped
        is_on_device = not devices.is_host(wrapped.device)
        overhead = overhead_on(wrapped.device, wrapped.microbatch_overhead, flops_per_token, wrapped.options.amp_dtype)
        stays_together = self._whole.wants_one_microbatch
        loader.roll_out(self._model.on_policy_rollout, self._model.longest_input, is_training=False)
        if loader.alone_above is None:
            loader.alone_above = self._model.alone_above
        loader.distribute(
            wrapped.data_parallel_rank,
            wrapped.data_parallel_size,
            pin_by_default=is_on_device,
            repeat_shapes=is_on_device,
            overhead=_PROHIBITIVE_OVERHEAD if stays_together else overhead,
            lockstep=wrapped.lockstep or stays_together,
            packing=self._model.packed_parts,
            head_share=flops_per_token.head_share,
            least_microbatches=wrapped.least_microbatches,
        )

    def train(self, step: Step, updater: Updater) -> Outcome:
        """Compute the step's gradient, and update the weights. After an overflow of float16, it is computed again."""
        step = self.rollouts.roll_out(step, is_training=True)
        weights = [self._weight_of(batch) for batch in step.batches]
        needs_all_rows = self._whole.needs_all_rows
        targetless_count = 0 if needs_all_rows else weights.count(0.0)
        passes = [len(weights) - targetless_count, targetless_count]
        (total, *work_sums), (most, most_targetless) = self._reduce([sum(weights), *astuple(step.work)], passes)
        work = Work(*map(round, work_sums))
        microbatches = _with_shares(step, weights, total)

        counts: dict[str, torch.Tensor] = {}
        if needs_all_rows and not total:
            most_targetless = most
        if most_targetless:
            # A loss over no targets is NaN, and so would its gradient be; such a batch is run for its counts alone.
            targetless = self._with_fillers([each for each in microbatches if not each.share], most_targetless, step)
            with running_passes(), self._clock.computing(self._wrapped), self._wrapped.leaving_no_trace():
                counts = self._whole.evaluate(targetless, most_targetless).counts
        if not total:
            return Outcome(None, total, counts, [], work=work)

        trained = [microbatch for microbatch in microbatches if microbatch.share or needs_all_rows]
        is_updated = False
        while not is_updated:
            rewind = self._rewinder() if updater.scaler else None
            with running_passes(), self._clock.computing(self._wrapped):
                result = self._whole.forward_backward(self._with_fillers(trained, most, step), most, updater.scaler)
            with self._clock("optimizer"):
                norm_on_device = updater.clip()
            with self._clock("compute"):  # the host waits here for all that it has queued
                own_loss, norm = devices.read_numbers(result.loss, norm_on_device)
            with self._clock("communication"):
                (loss,) = self._ranks.sum([own_loss])
            with self._clock("optimizer"):
                is_updated = updater.apply(loss, norm)
            if rewind and not is_updated:
                rewind()
        add_counts(counts, result.counts)
        add_counts(counts, step.counts)
        return Outcome(loss, total, counts, result.outputs, norm, work)

    def evaluate(self, step: Step) -> Outcome:
        step = self.rollouts.roll_out(step)
        weights = [self._weight_of(batch) for batch in step.batches]
        (total,), (most,) = self._reduce([sum(weights)], [len(weights)])
        with running_passes():
            result = self._whole.evaluate(self._with_fillers(_with_shares(step, weights, total), most, step), most)
        (loss,) = self._ranks.sum([float(result.loss)])
        add_counts(result.counts, step.counts)
        return Outcome(loss if total else None, total, result.counts, result.outputs)

    def reason_for_one_microbatch(self) -> str | None:
        """Return why a rank's rows must stay together, if they must, in the model's current mode. Local."""
        reason = self._whole.reason_for_one_microbatch()
        return reason and reason[0]

    def rewinder_after_failure(self) -> Callable[[], None] | None:
        """Return a function that undoes a step whose passes fail from now on; `None` if only a restart can. Local."""
        return self._rewinder() if self._can_repeat else None

    def _rewinder(self) -> Callable[[], None]:
        """Return a function that drops the gradients and puts buffers and generators back, to repeat a step."""
        buffers = BufferValues(self._wrapped.module)
        generators = random_state(self._wrapped.device)

        def rewind() -> None:
            self._wrapped.model.zero_grad()
            buffers.restore()
            set_random_state(self._wrapped.device, generators)

        return rewind

    def _reduce(self, amounts: list[float], numbers: list[int]) -> tuple[list[float], list[int]]:
        """Return the step's total of each amount, and the maximum of each number over the ranks."""
        with self._clock("communication"):
            table = self._ranks.table([*amounts, *numbers])  # (ranks, amounts + numbers)
        ranks_with_same_rows = self._wrapped.world_size // self._wrapped.data_parallel_size
        totals = [float(column.sum()) / ranks_with_same_rows for column in table[:, : len(amounts)].T]
        return totals, [int(most) for most in table[:, len(amounts) :].amax(0)]

    def _with_fillers(self, microbatches: list[Microbatch], most: int, step: Step) -> list[Microbatch]:
        """Pad with fillers (dummy microbatches): a rank without data must still join the others' collectives."""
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
