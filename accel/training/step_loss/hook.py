"""The forward hook that turns a model's `features` into a `loss`, and the checks of what the model returns.

It is registered before a backend wraps the model, so it runs inside the backend's own hooks: a sharded model still has
its weights all-gathered, and the backend sees an ordinary `loss`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from accel.common.errors import ConfigurationError, some_of
from accel.data.microbatches import is_partial_pass, loss_of
from accel.model import Model

Features = dict[str, torch.Tensor]
"""Each is (rows, ...)."""

_HOW = 'Return {"features": {name: tensor}}, where each tensor has a row for each example.'


# Checking what a model with a step loss returns.


def features_of(output: Any, rows: int | None) -> Features:
    """Return the output's checked features. `rows` is the microbatch's number of examples, if known."""
    features = output.get("features") if isinstance(output, Mapping) else None
    if not isinstance(features, Mapping) or not features:
        got = _described(output) if features is None else f"features that are {_described(features)}"
        raise ConfigurationError(f"model: has a step_loss, but forward gave {got}. {_HOW}")

    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, torch.Tensor) or feature.is_sparse:
            raise ConfigurationError(f"model: the feature {name!r} must be a dense tensor, named by a text. {_HOW}")
        if feature.dim() == 0:
            raise ConfigurationError(f"model: the feature '{name}' is a single number, and so has no rows. {_HOW}")
        rows = len(feature) if rows is None else rows
        if len(feature) != rows:
            raise ConfigurationError(
                f"model: the feature '{name}' has the shape {tuple(feature.shape)}, "
                f"but its first axis must be the microbatch's {rows} rows. {_HOW}"
            )
    return dict(features)


def count_rows(features: Features) -> int:
    return len(next(iter(features.values())))


def call_step_loss(model: Model, features: Features) -> tuple[torch.Tensor, Mapping[str, Any]]:
    """Call `model.step_loss`, and return its checked loss and its counts."""
    output: Any = model.step_loss(features)
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"a loss of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else _described(output)
        raise ConfigurationError(
            f"model: step_loss must return a dict whose 'loss' is a scalar tensor, but it gave {got}."
        )
    return loss.reshape(()), output.get("counts") or {}


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {some_of(map(str, value))}" if value else "an empty dict"
    return f"a {type(value).__name__}"


# The hook.


class Listener:
    """Is notified before and after each forward call of the model. This base class changes nothing."""

    def before(self) -> None:
        pass

    def after(self, model: Model, output: Any) -> Any:
        """Return the value that replaces the call's `output`."""
        return output


class StartUp(Listener):
    """For start-up passes that probe or profile a model: repeats the batch's rows to stand in for a whole step."""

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
        if not is_partial_pass():
            self.listener.before()

    @torch.compiler.disable
    def _after(self, model: Any, inputs: Any, output: Any) -> Any:
        return self.listener.after(model, output)


# Refusing a layout on which a model would not train as it does on one process.


PER_MICROBATCH = "To accept results that depend on the batching, set trainer.whole_step_statistics to false."
OWN_DRAWS = "To accept other random numbers on each layout, set trainer.portable_dropout to false."

_is_diagnosing = False


def refuse(cause: str, layout: str, advice: str) -> None:
    if not _is_diagnosing:
        raise ConfigurationError(f"model: {cause}, and {layout}, so this would not be the same training. {advice}")


@contextmanager
def diagnosing() -> Iterator[None]:
    """Refuse nothing in the block. `accel verify` runs such a layout, to measure the difference and find its cause."""
    global _is_diagnosing
    _is_diagnosing = True
    try:
        yield
    finally:
        _is_diagnosing = False
