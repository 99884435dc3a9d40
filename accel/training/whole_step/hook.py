"""The hook by which a model's `features` become a `loss`.

It is put on before a backend wraps the model, so it runs within the backend's own hooks: a sharded model still has its
weights gathered, and what the backend sees is an ordinary `loss`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from accel.models.model import Model
from accel.parallel.microbatches import loss_of
from accel.training.whole_step.outputs import call_step_loss, count_rows, features_of


class Listener:
    """Is told of each call of the model. This one changes nothing."""

    def before(self) -> None:
        pass

    def after(self, model: Model, output: Any) -> Any:
        """What the call returns in the place of `output`."""
        return output


class StartUp(Listener):
    """For the passes that watch or measure a model: the batch stands for a whole step, and its rows are repeated."""

    def __init__(self, step_rows: int) -> None:
        self._step_rows = step_rows

    def after(self, model: Model, output: Any) -> Any:
        if isinstance(output, Mapping) and not output:  # other code has run in the place of `forward`
            return output
        features = features_of(output, rows=None)
        rows = count_rows(features)
        repeated = {
            name: feature[torch.arange(max(rows, self._step_rows), device=feature.device) % rows]
            for name, feature in features.items()
        }
        loss, _ = call_step_loss(model, repeated)
        return {**output, "loss": loss + loss_of(output) if "loss" in output else loss}


class StepHook:
    def __init__(self, model: Model, listener: Listener) -> None:
        self.listener = listener
        model.register_forward_pre_hook(self._before)
        model.register_forward_hook(self._after)

    @contextmanager
    def telling(self, listener: Listener) -> Iterator[None]:
        earlier = self.listener
        self.listener = listener
        try:
            yield
        finally:
            self.listener = earlier

    @torch.compiler.disable
    def _before(self, model: nn.Module, inputs: Any) -> None:
        self.listener.before()

    @torch.compiler.disable
    def _after(self, model: Any, inputs: Any, output: Any) -> Any:
        return self.listener.after(model, output)
