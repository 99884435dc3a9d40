"""How far two sides are apart, and how much of that is rounding.

A difference below a floor, which the type of the numbers sets, is rounding. A larger one may still be: a gradient that
is truly zero is all rounding, and an input that lies on a ReLU's kink or a tie falls to either side. So then the
reference is run with its weights shaken by about their rounding, in one direction and in the opposite, and what that
changes is allowed too. Both sides start each step from the same weights, so no optimizer can make more of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from accel.common import devices
from accel.common.ranks import Ranks
from accel.experiment.verify.report import Difference
from accel.experiment.verify.sides import Pass, Reading, Side
from accel.parallel.state.gathering import gather_tensors

_SMALL_VALUE = 0.01
"""A loss or a metric below this is compared as if it were this large."""
_SMALL_SHARE = 0.01
"""The same for a parameter's gradient, as a share of the whole gradient's norm."""
_TIMES_THE_SHAKE = 4
_TENSOR_FLOAT_EPSILON = 2.0**-10


@dataclass(frozen=True)
class Precision:
    name: str
    shake: float
    loss: float
    gradient: float
    metrics: float | None
    """With few bits, near ties fall either way too often for a step's accuracy to be judged."""

    @staticmethod
    def of(side: Side) -> "Precision":
        """Collective. The coarsest in which the side computes."""
        wrapped = side.wrapped
        catalog = wrapped.catalog()
        types = {wrapped.options.amp_dtype or torch.float32, *(catalog[name].dtype for name in side.parameters)}
        epsilons = {str(dtype).removeprefix("torch."): torch.finfo(dtype).eps for dtype in types}
        matmul = torch.get_float32_matmul_precision()
        is_on_device = not devices.is_host(wrapped.device)
        convolves = any(isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) for module in wrapped.module.modules())
        if matmul == "medium":
            epsilons["bfloat16"] = torch.finfo(torch.bfloat16).eps
        elif is_on_device and (matmul == "high" or Ranks().any(convolves)):  # cuDNN takes it unasked
            epsilons["TensorFloat-32"] = _TENSOR_FLOAT_EPSILON

        name = max(epsilons, key=epsilons.__getitem__)
        epsilon = epsilons[name]
        if name == "float32":  # whose error comes of long sums, and so is many times that of one number
            return Precision(name, shake=16 * epsilon, loss=1e-5, gradient=1e-4, metrics=1e-4)
        return Precision(name, shake=epsilon / 2, loss=epsilon, gradient=2 * epsilon, metrics=None)


@dataclass(frozen=True)
class Comparison:
    """Of one step."""

    losses: list[Difference]
    gradients: list[Difference]
    metrics: list[Difference]
    sizes: list[float]
    """What each parameter's difference is relative to."""

    @property
    def is_equal(self) -> bool:
        return not any(each.is_too_large for each in (*self.losses, *self.gradients, *self.metrics))

    @property
    def differs_only_in_metrics(self) -> bool:
        return not any(each.is_too_large for each in (*self.losses, *self.gradients))

    def allowing(self, noise: dict[str, dict[str, float]]) -> "Comparison":
        """With what `rounding_noise` found."""

        def widened(kind: str, differences: list[Difference]) -> list[Difference]:
            return [
                replace(each, tolerance=each.tolerance + _TIMES_THE_SHAKE * noise[kind].get(each.name, 0.0))
                if each.tolerance is not None
                else each
                for each in differences
            ]

        if not noise:
            return self
        losses = widened("losses", self.losses)
        return Comparison(losses, widened("gradients", self.gradients), widened("metrics", self.metrics), self.sizes)


def compare(layout: Side, ours: Reading, theirs: Reading | None, step: int, precision: Precision) -> Comparison:
    """Collective. `theirs` is the reference's, where a rank has part in that, as the first always has."""
    loss, metrics = Ranks().broadcast(theirs and [theirs.loss, theirs.metrics])
    norms = _norms(layout, ours, theirs)  # (parameters, 2)
    sizes = norms[:, 0] + _SMALL_SHARE * np.linalg.norm(norms[:, 0])
    shares = _ratios(norms[:, 1], sizes)
    return Comparison(
        losses=[Difference("loss", step, relative_difference(ours.loss, loss), precision.loss)],
        gradients=[Difference(name, step, shares[at], precision.gradient) for at, name in enumerate(layout.parameters)],
        metrics=[
            Difference(name, step, relative_difference(ours.metrics.get(name), metrics.get(name)), precision.metrics)
            for name in ours.metrics | metrics
        ],
        sizes=sizes.tolist(),
    )


def rounding_noise(
    side: Side, passes: Sequence[Pass], first: Reading, comparison: Comparison, precision: Precision
) -> dict[str, dict[str, float]]:
    """Collective over the side, which gave `first` for these passes. How much rounding moves each thing."""

    def moved(reading: Reading) -> dict[str, dict[str, float]]:
        assert reading.sketch is not None and first.sketch is not None
        shares = _ratios(np.linalg.norm(reading.sketch - first.sketch, axis=1), np.array(comparison.sizes))
        metrics = {name: relative_difference(value, reading.metrics.get(name)) for name, value in first.metrics.items()}
        return {
            "losses": {"loss": relative_difference(first.loss, reading.loss)},
            "gradients": dict(zip(side.parameters, shares, strict=True)),
            "metrics": metrics,
        }

    # What changes by itself, though the seeds are the same, must not pass for rounding.
    unshaken = moved(side.trial(passes))
    is_steady = unshaken["losses"]["loss"] <= precision.loss
    if not is_steady or max(unshaken["gradients"].values(), default=0.0) > precision.gradient:
        return {}

    noise: dict[str, dict[str, float]] = {kind: {} for kind in unshaken}
    for amount in precision.shake, -precision.shake:
        with side.shaken(amount):
            found = moved(side.trial(passes))
        for kind, shares in found.items():
            for name, share in shares.items():
                is_telling = math.isfinite(share) and (kind != "metrics" or unshaken[kind][name] <= precision.loss)
                noise[kind][name] = max(noise[kind].get(name, 0.0), share if is_telling else 0.0)
    return noise


def relative_difference(first: Any, second: Any) -> float:
    """Of numbers, or the largest of those in two lists. Anything else is equal or infinitely far apart."""
    if first == second:
        return 0.0
    if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        return max(map(relative_difference, first, second), default=0.0)
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return max(relative_difference(first[key], second[key]) for key in first)
    if not isinstance(first, int | float) or not isinstance(second, int | float):
        return math.inf
    if not math.isfinite(first) or not math.isfinite(second):
        return 0.0 if math.isnan(first) and math.isnan(second) else math.inf
    return abs(first - second) / max(abs(first), abs(second), _SMALL_VALUE)


def _norms(layout: Side, ours: Reading, theirs: Reading | None) -> np.ndarray:
    """The larger norm of each parameter's two gradients, and that of their difference. One is whole at a time."""
    catalog = layout.wrapped.catalog()
    wanted = {
        name: replace(catalog[name], dtype=torch.promote_types(catalog[name].dtype, torch.float32))
        for name in layout.parameters
    }
    gathered = zip(
        gather_tensors(wanted, ours.pieces), gather_tensors(wanted, theirs.pieces if theirs else ()), strict=True
    )
    norms = []
    for (_, mine), (_, other) in gathered:
        larger = torch.maximum(torch.linalg.vector_norm(mine), torch.linalg.vector_norm(other))
        norms.append([float(larger), float(torch.linalg.vector_norm(mine.sub_(other)))])
    # Ranks on different processors may sum in different orders, and must come to one verdict.
    return np.array(Ranks().broadcast(norms)) / layout.scale


def _ratios(parts: np.ndarray, wholes: np.ndarray) -> list[float]:
    """0 where the part is, and infinite where it is not a number."""
    with np.errstate(all="ignore"):
        ratios = np.where(parts == 0, 0.0, parts / wholes)
    return [math.inf if math.isnan(ratio) else ratio for ratio in ratios.tolist()]
