"""Finding out, before training, whether two ways to run a sharded model give the same loss and gradients.

A wrong split differs by about the size of some parameter's gradient, and rounding by far less. The passes run without
dropout, and in the widest type that the weights are gathered in.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel.common import devices
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.parallel.habits.watch import attributes_kept
from accel.parallel.microbatches import tensors_in, to_device
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.state.gradients import squared_norm

Way = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Tolerance:
    own: float
    """As a share of the loss, or of the norm of a parameter's gradient."""
    overall: float
    """As a share of the whole gradient's norm. Some gradients, as that of the keys' bias, are nothing but rounding."""


FLOAT32 = Tolerance(own=1e-3, overall=1e-5)
TENSOR_FLOAT32 = Tolerance(own=5e-2, overall=1e-3)
HALF = Tolerance(own=0.3, overall=1e-2)


@dataclass(frozen=True)
class Comparison:
    """The same on every rank."""

    is_finite: bool
    """Whether the reference could be compared with. A batch without targets can't."""
    is_loss_equal: bool
    errors: dict[str, float]
    """For each parameter whose gradient differs, by what share of its norm. The worst comes first."""

    @property
    def differs(self) -> bool:
        return self.is_finite and (not self.is_loss_equal or bool(self.errors))

    def __str__(self) -> str:
        if not self.is_loss_equal:
            return "the loss differs"
        name, error = next(iter(self.errors.items()))
        more = f" and of {len(self.errors) - 1} more" if len(self.errors) > 1 else ""
        return f"the gradient of '{name}'{more} is off, by up to {error:.0%}"


@dataclass(frozen=True)
class _Outcome:
    loss: torch.Tensor
    gradients: dict[str, torch.Tensor]


def compare_passes(
    wrapped: ShardedWrappedModel,
    batch: Mapping[str, Any],
    reference: Way,
    candidate: Way,
    tolerance: Tolerance | None = None,
    args: tuple[Any, ...] = (),
) -> Comparison:
    """Collective. Run the batch forward and backward in each of two contexts. The model must have no gradients yet."""
    args, batch = to_device((args, dict(batch)), wrapped.device)
    with _apart_from_training(wrapped):
        wanted = _run(wrapped, args, batch, reference)
        got = _run(wrapped, args, batch, candidate)

    names = list(wanted.gradients)
    norms = [squared_norm([wanted.gradients[name]], wrapped.device) for name in names]
    errors = [squared_norm([got.gradients[name] - wanted.gradients[name]], wrapped.device) for name in names]
    losses = [wanted.loss.double().square(), (got.loss - wanted.loss).double().square()]
    squares = Ranks().sum(torch.stack([*losses, *norms, *errors]).tolist())
    loss, loss_error, *rest = map(math.sqrt, squares)
    norm_of = dict(zip(names, rest[: len(names)], strict=True))
    error_of = dict(zip(names, rest[len(names) :], strict=True))

    tolerance = tolerance or _tolerance_for(wrapped)
    floor = tolerance.overall * math.hypot(*norm_of.values())
    # Written so that an error that is not a number counts as too large.
    wrong = [name for name in names if not error_of[name] <= tolerance.own * norm_of[name] + floor]
    shares = {name: error_of[name] / max(norm_of[name], floor, 1e-30) for name in wrong}
    return Comparison(
        is_finite=math.isfinite(loss + floor),
        is_loss_equal=loss_error <= tolerance.own * loss + tolerance.overall,
        errors=dict(sorted(shares.items(), key=lambda item: -item[1])),
    )


def _tolerance_for(wrapped: ShardedWrappedModel) -> Tolerance:
    if getattr(wrapped, "gathers_in_half", False):
        return HALF
    is_exact = torch.get_float32_matmul_precision() == "highest" and devices.is_host(wrapped.device)
    return FLOAT32 if is_exact else TENSOR_FLOAT32


def _run(wrapped: ShardedWrappedModel, args: tuple[Any, ...], batch: dict[str, Any], way: Way) -> _Outcome:
    with way(), preserved_randomness(wrapped.device):
        loss = _scalar_of(wrapped.model(*args, **batch))
        loss.backward()
    gradients = {}
    for shard in wrapped.parameter_shards():
        if shard.is_trainable:
            gradient = shard.holder.grad
            gradients[shard.name] = torch.zeros_like(shard.view()) if gradient is None else shard.view(gradient)
    wrapped.model.zero_grad()
    return _Outcome(loss.detach().reshape(()), gradients)


def _scalar_of(output: Any) -> torch.Tensor:
    """The loss; or, where that is computed later, a number that depends on every element of the output."""
    if isinstance(output, Mapping) and isinstance(output.get("loss"), torch.Tensor):
        loss: torch.Tensor = output["loss"].mean()
        return loss
    terms = []
    for tensor in tensors_in(output):
        if tensor.requires_grad:
            weights = torch.arange(tensor.numel(), device=tensor.device).sin() + 1
            terms.append((tensor.flatten().float().square() * weights).mean())
    return torch.stack(terms).sum()


@contextmanager
def _apart_from_training(wrapped: ShardedWrappedModel) -> Iterator[None]:
    modes = {module: module.training for module in wrapped.model.modules()}
    for module in modes:
        if not isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for these in evaluation mode
            module.training = False
    try:
        with (
            wrapped.leaving_no_trace(),
            attributes_kept(wrapped.model),
            torch.compiler.set_stance("force_eager"),
            torch.autocast(wrapped.device.type, enabled=False),
        ):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
