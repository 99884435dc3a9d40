"""Checking what a model with a step loss returns."""

from collections.abc import Mapping
from typing import Any

import torch

from accel.common.errors import ConfigurationError, some_of
from accel.models.model import Model

Features = dict[str, torch.Tensor]
"""Each is (rows, ...)."""

_HOW = 'Return {"features": {name: tensor}}, where each tensor has a row for each example.'


def features_of(output: Any, rows: int | None) -> Features:
    """`rows` is how many examples the microbatch has, if that is known."""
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
    """The loss and the counts."""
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
