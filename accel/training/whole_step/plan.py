"""What a model needs of the whole step: settled before it is wrapped, and then done in each step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accel.common.errors import ConfigurationError
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.microbatches import Microbatch, StepResult, loss_of
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.whole_step.gathering import find_peers
from accel.training.whole_step.graphs import silenced
from accel.training.whole_step.hook import Listener, StartUp, StepHook
from accel.training.whole_step.passes import StepPasses
from accel.training.whole_step.statistics import BatchStatistics, Synchronizer

_OTHER_NORMS = "use LayerNorm or GroupNorm."


class StepPlan:
    """Making it puts hooks on the model. Until its steps begin, any call of a model with a step loss gives a `loss`."""

    def __init__(
        self, model: Model, accelerator: DdpAccelerator, step_rows: int = 1, takes_statistics: bool = True
    ) -> None:
        """Without `takes_statistics`, only a step loss that the model can't do without is over the whole step."""
        is_offered = takes_statistics and accelerator.runs_whole_microbatches
        model.offer_step_loss(is_offered)
        if model.has_step_loss and not accelerator.runs_whole_microbatches:
            raise ConfigurationError(
                "model: has a step_loss, which needs the features of all microbatches before any backward pass. "
                f"The backend '{accelerator.registered_name()}' runs the model in "
                "parts, and can't gather them. Use another, such as 'torch' or 'torch_fsdp'."
            )
        self.model = model
        self.accelerator = accelerator
        self.takes_statistics = takes_statistics
        self.statistics = BatchStatistics(model)
        self.can_synchronize = bool(self.statistics) and is_offered and accelerator.world_size > 1
        if self.can_synchronize:
            self.statistics.take_over(model, accelerator.device)

        self.hook: StepHook | None = None
        if model.has_step_loss or self.can_synchronize:
            self.hook = StepHook(model, StartUp(step_rows) if model.has_step_loss else Listener())


class WholeSteps:
    """Runs a step's microbatches as the backend does, but with what mixes their rows. All methods are collective."""

    def __init__(self, plan: StepPlan, wrapped: DdpWrappedModel, seed: int) -> None:
        self._plan = plan
        self._wrapped = wrapped
        self._seed = seed
        self._statistics = plan.statistics
        self._peers = None
        if plan.hook:
            plan.hook.listener = Listener()  # between steps the model is as its author wrote it
            self._peers = find_peers(wrapped.data_parallel_rank)

        self._synchronizer: Synchronizer | None = None
        can_be_exact = self._can_be_exact()
        self.wants_one_microbatch = can_be_exact and bool(self._statistics.in_use())
        """Whether a rank's rows should stay together, whatever their padding costs."""
        if can_be_exact and plan.can_synchronize and self._peers:
            self._synchronizer = Synchronizer(self._statistics, self._peers)

    @property
    def needs_all_rows(self) -> bool:
        """Whether rows without targets have a gradient too, through what they share with the others."""
        return self._plan.model.has_step_loss or (self._synchronizer is not None and bool(self._statistics.in_use()))

    def forward_backward(
        self, microbatches: Sequence[Microbatch], most: int, scaler: torch.amp.GradScaler | None
    ) -> StepResult:
        """`most` is the largest number of microbatches that any rank has."""
        with self._synchronizing(microbatches, most):
            if self._plan.model.has_step_loss:
                return self._passes(microbatches).forward_backward(scaler, has_early=most > 1)
            if self._plan.hook and self.needs_all_rows:
                with self._plan.hook.telling(_Targetless(microbatches)):
                    return self._wrapped.forward_backward(microbatches, scaler)
            return self._wrapped.forward_backward(microbatches, scaler)

    def evaluate(self, microbatches: Sequence[Microbatch], most: int) -> StepResult:
        with self._synchronizing(microbatches, most):
            if self._plan.model.has_step_loss:
                return self._passes(microbatches).evaluate()
            return self._wrapped.evaluate(microbatches)

    def _passes(self, microbatches: Sequence[Microbatch]) -> StepPasses:
        plan = self._plan
        assert plan.hook is not None
        return StepPasses(plan.model, self._wrapped, plan.hook, self._peers, microbatches, self._seed)

    def _can_be_exact(self) -> bool:
        """By the config, so that a short last step is normalised in the same way as the others."""
        options = self._wrapped.options
        ranks = self._wrapped.data_parallel_size
        if not self._plan.accelerator.runs_whole_microbatches:
            cause = "the backend cuts a step into microbatches of its own"
            self._statistics.warn(cause, f"Choose another, or {_OTHER_NORMS}")
        elif not self._plan.takes_statistics:
            self._statistics.warn("trainer.whole_step_statistics is off", "Turn it on in a new run.")
        elif options.batch_size and options.batch_size * ranks < (options.global_batch_size or 0):
            self._warn_of_microbatches()
        else:
            return True
        return False

    def _synchronizing(self, microbatches: Sequence[Microbatch], most: int) -> AbstractContextManager[Any]:
        if most > 1:
            self._warn_of_microbatches()
        elif self._synchronizer and self._statistics.in_use():
            return self._synchronizer.synchronizing(microbatches[0])
        return nullcontext()

    def _warn_of_microbatches(self) -> None:
        self._statistics.warn(
            "a rank runs several microbatches in a step, and each takes its own",
            f"Let a rank's share of a step fit in data_loader.batch_size, or {_OTHER_NORMS}",
        )


class _Targetless(Listener):
    """A microbatch without targets has a share of 0, but that times its loss, which is NaN, would still be NaN."""

    def __init__(self, microbatches: Sequence[Microbatch]) -> None:
        self._waiting = iter(microbatches)

    def after(self, model: Model, output: Any) -> Any:
        microbatch = next(self._waiting)
        if microbatch.share or microbatch.is_filler:
            return output
        return {**output, "loss": silenced(loss_of(output), ())}
