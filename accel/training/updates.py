"""From a step's gradient to new weights: unscaling, clipping, and stopping when training has diverged."""

import math
from dataclasses import dataclass

import torch

from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.settings import TrainerSettings


class Diverged(Exception):
    """The message says what is not a number."""


@dataclass(frozen=True)
class Updater:
    """An update has two halves, between which the caller reads the loss and the norm from the device together."""

    wrapped: DdpWrappedModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None
    settings: TrainerSettings

    def clip(self) -> torch.Tensor:
        """Collective. Returns the gradient's norm before clipping, on the device."""
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        return self.wrapped.clip_grad_norm_(self.settings.max_norm)

    def apply(self, loss: float, norm: float) -> None:
        # Under a scaler, an overflow only skips the step and lowers the scale.
        if math.isnan(loss):
            raise Diverged("the loss is NaN")
        if math.isinf(loss) and not self.scaler:
            raise Diverged("the loss is infinite")
        if not math.isfinite(norm) and not self.scaler:
            raise Diverged("the gradient is NaN or infinite")
        if math.isfinite(norm):
            if self.settings.grad_clipping:
                self.wrapped.clip_grad_value_(self.settings.grad_clipping)
            self.optimizer.step()
        if self.scaler:
            self.scaler.update()
        self.optimizer.zero_grad()
