"""Comparing a layout with its reference (the two *sides*), and telling real differences from rounding error.

A difference below a floor, which depends on the dtype, is rounding. A larger one may still be: a gradient that is
truly zero is all rounding, and an input on a ReLU's kink or a tie can fall either way. So the reference is then rerun
with its weights perturbed by about their rounding error, in both directions, and the change widens the tolerance.
Both sides start each step from the same weights, so the optimizer can't amplify a difference.
"""

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.tensors import Piece
from accel.common import devices
from accel.common.ranks import Ranks
from accel.data.collation import Batch
from accel.data.loader import Step
from accel.data.order import ExampleKey, Position
from accel.parallel.state.shards import Shard, gather_tensors
from accel.tools.verify.report import Difference
from accel.training.progress import MetricSums
from accel.training.steps import Updater
from accel.training.trainer import GradientDescentTrainer

_SKETCH_WIDTH = 61  # a prime, so that it doesn't align with any layer's width
_SIZE_OF_A_NEW_WEIGHT = 0.02

_SMALL_VALUE = 0.01
"""A loss or a metric below this is compared as if it were this large."""
_SMALL_SHARE = 0.01
"""The same for a parameter's gradient, as a share of the whole gradient's norm."""
_UPDATE_TOLERANCE = 1e-3
"""For two updates from the same gradient. An iterative optimizer such as Muon accumulates some rounding error."""
_NOISE_MULTIPLIER = 4
_TENSOR_FLOAT_EPSILON = 2.0**-10


# One side of the comparison: a trainer whose gradient can be inspected before the optimizer step.


class Pass(NamedTuple):
    batch: Batch
    keys: tuple[ExampleKey, ...]


@dataclass(frozen=True)
class Reading:
    """The result of a step, over all of a side's ranks."""

    loss: float | None
    weight: float
    is_finite: bool
    counts: dict[str, Any]
    metrics: dict[str, Any]
    sketch: np.ndarray | None = None
    """Random projections of each parameter's gradient: (parameters, width). They roughly preserve the norms."""
    pieces: Sequence[Piece] = ()
    """This rank's shards of the gradient, still multiplied by the loss scale."""


class _NoUpdate(Updater):
    """Skips clipping and the optimizer step, leaving the gradient as the backward passes made it."""

    def clip(self) -> torch.Tensor:
        return self.wrapped.grad_norm()

    def apply(self, loss: float, norm: float) -> bool:
        return True


class Side:
    """A trainer under comparison. Construction and methods are collective over its ranks, unless they say otherwise."""

    def __init__(self, trainer: GradientDescentTrainer, scaler: torch.amp.GradScaler | None) -> None:
        """Both sides must scale their losses by the same `scaler`."""
        self.trainer = trainer
        self.wrapped = trainer.wrapped
        self.scaler = scaler
        trainable = {name for names in Ranks().gather([shard.name for shard in self._trainable()]) for name in names}
        self.parameters = [name for name in self.wrapped.catalog().tensors if name in trainable]
        """The names of the trainable parameters, in the model's order."""

    @property
    def scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def run(self, step: Step) -> Reading:
        """Compute the step's gradient, and leave it in the model."""
        trainer = self.trainer
        outcome = trainer.run_step(step, _NoUpdate(self.wrapped, trainer.optimizer, self.scaler, trainer.settings))
        metric_sums = MetricSums(counts=outcome.counts)
        counts = metric_sums.state_dict()["counts"]
        metrics = counts
        with suppress(ArithmeticError, LookupError, ValueError):  # such as a precision, when nothing was predicted
            metrics = {name: value for name, value in metric_sums.metrics(trainer.model).items() if name != "loss"}
        owned = [shard for shard in self._trainable() if shard.owned and shard.holder.grad is not None]
        pieces = [Piece(shard.name, shard.region, _gradient_of(shard)) for shard in owned if shard.region.numel]
        is_finite = math.isfinite(outcome.loss or 0.0) and math.isfinite(outcome.grad_norm or 0.0)
        return Reading(outcome.loss, outcome.weight, is_finite, counts, metrics, pieces=pieces)

    def trial(self, passes: Sequence[Pass], seed: int = 0, keep_gradient: bool = False) -> Reading:
        """Run the passes as one step, round-robin over the ranks. Leaves the model unchanged, with no gradient."""
        own = passes[self.wrapped.data_parallel_rank :: self.wrapped.data_parallel_size]
        step = Step(
            batches=[each.batch for each in own],
            keys=[each.keys for each in own],
            spare=None,
            rows=sum(len(each.keys) for each in passes),
            tokens=0,
            padded_tokens=0,
            following=Position(),
            ends_epoch=False,
        )
        with self.wrapped.leaving_no_trace():
            self.trainer.seed_generators(1, seed)
            reading = self.run(step)
            return replace(reading, sketch=self._sketch(reading.pieces), pieces=reading.pieces if keep_gradient else ())

    def update(self, loss: float | None, number: int, is_scaled: bool = True, skipped: Collection[str] = ()) -> None:
        """Take the optimizer's step, as the run would, with the gradient in the model. Without a loss there is none.

        The `skipped` parameters count in clipping, but stay as they are, and so get no state in the optimizer.
        """
        trainer = self.trainer
        if loss is not None:
            trainer.scheduler.step_batch(number)
            updater = Updater(self.wrapped, trainer.optimizer, self.scaler if is_scaled else None, trainer.settings)
            norm = float(updater.clip())
            for shard in self._trainable():
                if shard.name in skipped:
                    shard.holder.grad = None
            updater.apply(loss, norm)

    def weights(self) -> list[Piece]:
        """Not collective. Return this rank's shards of the trainable parameters."""
        return [Piece(shard.name, shard.region, shard.view()) for shard in self._trainable() if shard.owned]

    @contextmanager
    def perturbed(self, amount: float) -> Iterator[None]:
        """Shift each trainable element by +/- `amount` times its tensor's mean magnitude. Negating flips all signs."""
        shards = [shard for shard in self._trainable() if shard.region.numel]
        sizes = [float(shard.view().detach().abs().mean()) or _SIZE_OF_A_NEW_WEIGHT for shard in shards]

        @torch.no_grad()
        def move(by: float) -> None:
            for shard, size in zip(shards, sizes, strict=True):
                values = shard.view()
                signs = _signs(f"{shard.name}/{shard.region}", values.numel())  # alike on replicas
                values.add_(signs.view(values.shape).to(values), alpha=by * size)

        move(amount)
        try:
            yield
        finally:
            move(-amount)

    def _trainable(self) -> list[Shard]:
        return [shard for shard in self.wrapped.shards() if shard.is_trainable]

    def _sketch(self, pieces: Sequence[Piece]) -> np.ndarray:
        places = {name: place for place, name in enumerate(self.parameters)}
        sketch = torch.zeros(len(places), _SKETCH_WIDTH, dtype=torch.float64)
        for piece in pieces:
            values = piece.tensor.reshape(-1).float()
            folded = torch.nn.functional.pad(values, (0, -len(values) % _SKETCH_WIDTH)).view(-1, _SKETCH_WIDTH)
            signs = _signs(f"{piece.name}/{piece.region}", len(folded)).to(folded)  # (folds,)
            sketch[places[piece.name]] += (folded * signs[:, None]).sum(0).to(devices.HOST)
        if Ranks().size > 1:
            sketch = sketch.float().to(devices.collective_device())
            dist.all_reduce(sketch)
        return sketch.to(devices.HOST).double().numpy() / self.scale


def _gradient_of(shard: Shard) -> torch.Tensor:
    gradient = shard.holder.grad
    assert gradient is not None
    return shard.view(gradient.to_dense() if gradient.is_sparse else gradient)


def _signs(name: str, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(2, (count,), generator=generator, dtype=torch.int8) * 2 - 1


# Differences and tolerances.


@dataclass(frozen=True)
class Precision:
    name: str
    perturbation: float
    loss: float
    gradient: float
    metrics: float | None
    """`None` in low precision, where near ties flip too often for a step's accuracy to be compared."""

    @staticmethod
    def of(side: Side) -> "Precision":
        """Collective. Return the tolerances for the lowest precision in which the side computes."""
        wrapped = side.wrapped
        catalog = wrapped.catalog()
        types = {wrapped.options.amp_dtype or torch.float32, *(catalog[name].dtype for name in side.parameters)}
        epsilons = {str(dtype).removeprefix("torch."): torch.finfo(dtype).eps for dtype in types}
        matmul = torch.get_float32_matmul_precision()
        is_on_device = not devices.is_host(wrapped.device)
        convolves = any(isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) for module in wrapped.module.modules())
        if matmul == "medium":
            epsilons["bfloat16"] = torch.finfo(torch.bfloat16).eps
        elif is_on_device and (matmul == "high" or Ranks().any(convolves and torch.backends.cudnn.allow_tf32)):
            epsilons["TensorFloat-32"] = _TENSOR_FLOAT_EPSILON

        name = max(epsilons, key=epsilons.__getitem__)
        epsilon = epsilons[name]
        if name == "float32":  # its error comes from long sums, and so is many times epsilon
            return Precision(name, perturbation=16 * epsilon, loss=1e-5, gradient=1e-4, metrics=1e-4)
        return Precision(name, perturbation=epsilon / 2, loss=epsilon, gradient=2 * epsilon, metrics=None)


@dataclass(frozen=True)
class Comparison:
    """The differences between the two sides in one step."""

    losses: list[Difference]
    gradients: list[Difference]
    metrics: list[Difference]
    sizes: list[float]
    """The norm that each parameter's gradient difference is divided by."""

    @property
    def differences(self) -> list[Difference]:
        return [*self.losses, *self.gradients, *self.metrics]

    @property
    def is_equal(self) -> bool:
        return not any(each.is_too_large for each in self.differences)

    @property
    def differs_only_in_metrics(self) -> bool:
        return not any(each.is_too_large for each in (*self.losses, *self.gradients))

    def allowing(self, noise: Sequence[float]) -> "Comparison":
        """Return the comparison with wider tolerances. `noise` has a number for each of the `differences`."""
        widened = [
            each if each.tolerance is None else replace(each, tolerance=each.tolerance + _NOISE_MULTIPLIER * share)
            for each, share in zip(self.differences, noise, strict=True)
        ]
        first_metric = 1 + len(self.gradients)
        return Comparison(widened[:1], widened[1:first_metric], widened[first_metric:], self.sizes)


def compare(layout: Side, ours: Reading, theirs: Reading | None, step: int, precision: Precision) -> Comparison:
    """Collective. Compare one step. `theirs` is the reference's reading, on the ranks that run it (always rank 0)."""
    loss, metrics = Ranks().broadcast(theirs and [theirs.loss, theirs.metrics])
    norms = _norms(layout, ours.pieces, theirs.pieces if theirs else ()) / layout.scale  # (parameters, 2)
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


def compare_updates(
    layout: Side, theirs: Sequence[Piece], update_layout: Callable[[], None], step: int
) -> list[Difference]:
    """Collective. `theirs` are the reference's weights after its update, which the layout has yet to make."""
    sizes, updates = _norms(layout, layout.weights(), theirs).T  # each (parameters,)
    update_layout()
    differences = _norms(layout, layout.weights(), theirs)[:, 1]
    catalog = layout.wrapped.catalog()
    # The weights are rounded to their own type, however small the update is.
    rounding = 2 * sizes * np.array([torch.finfo(catalog[name].dtype).eps for name in layout.parameters])
    shares = _ratios(differences, updates + rounding / _UPDATE_TOLERANCE)
    return [Difference(name, step, shares[at], _UPDATE_TOLERANCE) for at, name in enumerate(layout.parameters)]


def rounding_noise(
    side: Side, passes: Sequence[Pass], first: Reading, comparison: Comparison, precision: Precision
) -> list[float]:
    """Collective over the side, which gave `first` for these passes. Return how far rounding moves each difference."""

    def moved() -> np.ndarray:
        again = side.trial(passes)
        assert again.sketch is not None and first.sketch is not None
        gradients = _ratios(np.linalg.norm(again.sketch - first.sketch, axis=1), np.array(comparison.sizes))
        names = [each.name for each in comparison.metrics]
        metrics = [relative_difference(first.metrics.get(name), again.metrics.get(name)) for name in names]
        return np.array([relative_difference(first.loss, again.loss), *gradients, *metrics])

    # Nondeterminism under the same seeds must not be mistaken for rounding.
    floors = [precision.loss, *[precision.gradient] * len(comparison.gradients)]
    is_steady = moved() <= floors + [precision.loss] * len(comparison.metrics)
    noise = np.zeros(len(is_steady))
    if is_steady[: len(floors)].all():
        for amount in precision.perturbation, -precision.perturbation:
            with side.perturbed(amount):
                shares = moved()
            noise = np.maximum(noise, np.where(is_steady & np.isfinite(shares), shares, 0.0))
    return noise.tolist()


def relative_difference(first: Any, second: Any) -> float:
    """Return the relative difference of numbers, or the largest in lists or dicts. Other values give 0 or infinity."""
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


def _norms(layout: Side, ours: Sequence[Piece], theirs: Sequence[Piece]) -> np.ndarray:
    """Return (parameters, 2): the larger of the two norms, and the difference's. Gathers one parameter at a time."""
    catalog = layout.wrapped.catalog()
    wanted = {
        name: replace(catalog[name], dtype=torch.promote_types(catalog[name].dtype, torch.float32))
        for name in layout.parameters
    }
    gathered = zip(gather_tensors(wanted, ours), gather_tensors(wanted, theirs), strict=True)
    norms = []
    for (_, mine), (_, other) in gathered:
        larger = torch.maximum(torch.linalg.vector_norm(mine), torch.linalg.vector_norm(other))
        norms.append([float(larger), float(torch.linalg.vector_norm(mine.sub_(other)))])
    # Ranks on different processors may sum in different orders, but must reach the same conclusion.
    return np.array(Ranks().broadcast(norms))


def _ratios(parts: np.ndarray, wholes: np.ndarray) -> list[float]:
    """Return `parts / wholes`, with 0 where the part is 0 and infinity in place of NaN."""
    with np.errstate(all="ignore"):
        ratios = np.where(parts == 0, 0.0, parts / wholes)
    return [math.inf if math.isnan(ratio) else ratio for ratio in ratios.tolist()]
