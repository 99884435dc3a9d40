"""Checking, before training, that tensor and context parallelism leave the loss and the gradients as they are.

A wrong split differs by about the size of some parameter's gradient, and rounding by far less. The passes run without
dropout, and in the widest type that the weights are gathered in.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.data.microbatches import tensors_in, to_device
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.state.gradients import squared_norm
from accel.parallel.tensor.split import TensorSplit
from accel.transforms.module_state import attributes_kept

Way = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Tolerance:
    own: float
    """Relative to the loss, or to the norm of a parameter's gradient."""
    overall: float
    """Relative to the whole gradient's norm. Some gradients, as that of the keys' bias, are nothing but rounding."""


FLOAT32 = Tolerance(own=1e-3, overall=1e-5)
TENSOR_FLOAT32 = Tolerance(own=5e-2, overall=1e-3)
HALF = Tolerance(own=0.3, overall=1e-2)


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare_passes`, the same on every rank."""

    is_finite: bool
    """Whether the reference's loss and gradients are finite. Those of a batch without targets aren't."""
    is_loss_equal: bool
    errors: dict[str, float]
    """For each parameter whose gradient differs, the error relative to its norm. The worst comes first."""

    @property
    def differs(self) -> bool:
        return self.is_finite and (not self.is_loss_equal or bool(self.errors))

    def __str__(self) -> str:
        if not self.is_loss_equal:
            return "the loss differs"
        name, error = next(iter(self.errors.items()))
        more = f" and of {len(self.errors) - 1} more" if len(self.errors) > 1 else ""
        return f"the gradient of '{name}'{more} is off, by up to {error:.0%}"


def compare_passes(
    wrapped: ShardedWrappedModel, args: tuple[Any, ...], batch: Mapping[str, Any], reference: Way, candidate: Way
) -> Comparison:
    """Collective. Run the batch forward and backward in each of two contexts. The model must have no gradients yet."""
    args, batch = to_device((args, dict(batch)), wrapped.device)
    with _apart_from_training(wrapped):
        wanted_loss, wanted = _loss_and_gradients(wrapped, args, batch, reference)
        got_loss, got = _loss_and_gradients(wrapped, args, batch, candidate)

    squares = {"": [wanted_loss.double().square(), (got_loss - wanted_loss).double().square()]}
    for name, gradient in wanted.items():
        squares[name] = [squared_norm([each], wrapped.device) for each in (gradient, got[name] - gradient)]
    own = torch.stack([torch.stack(pair) for pair in squares.values()]).tolist()
    norm_of: dict[str, float] = defaultdict(float)
    error_of: dict[str, float] = defaultdict(float)
    for theirs in Ranks().gather(dict(zip(squares, own, strict=True))):  # each stage has other parameters
        for name, (norm, error) in theirs.items():
            norm_of[name] = math.hypot(norm_of[name], math.sqrt(norm))
            error_of[name] = math.hypot(error_of[name], math.sqrt(error))
    loss, loss_error = norm_of.pop(""), error_of.pop("")

    tolerance = _tolerance_for(wrapped)
    floor = tolerance.overall * math.hypot(*norm_of.values())
    # Written so that an error that is not a number counts as too large.
    wrong = [name for name in norm_of if not error_of[name] <= tolerance.own * norm_of[name] + floor]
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


def _loss_and_gradients(
    wrapped: ShardedWrappedModel, args: tuple[Any, ...], batch: dict[str, Any], way: Way
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    with way(), preserved_randomness(wrapped.device):
        loss = _scalar_of(wrapped.model(*args, **batch))
        loss.backward()
    gradients = {}
    for shard in wrapped.parameter_shards():
        if shard.is_trainable:
            gradient = shard.holder.grad
            gradients[shard.name] = torch.zeros_like(shard.view()) if gradient is None else shard.view(gradient)
    wrapped.model.zero_grad()
    return loss.detach().reshape(()), gradients


def _scalar_of(output: Any) -> torch.Tensor:
    """Return the loss; or, where that is computed later, a scalar that depends on every element of the output."""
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
    modes = {module: module.training for module in wrapped.module.modules()}
    for module in modes:
        if not isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for these in evaluation mode
            module.training = False
    try:
        with (
            wrapped.leaving_no_trace(),
            attributes_kept(wrapped.module),
            torch.compiler.set_stance("force_eager"),
            torch.autocast(wrapped.device.type, enabled=False),
        ):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


# Checking that a tensor-parallel plan computes what the unsplit model does.
#
# No rank may have room for the whole model. But a layer that gathers its output, or slices its input, computes what the
# whole layer does, whatever lies around it. So the model runs once in that way, and once as the plan says.


_ADVICE = (
    "Between a 'colwise' layer and its 'rowwise' one, a rank has only a part of the features. What stands there must "
    "work on each head or feature alone; a parameter there needs the style 'replicated_with_grad_allreduce', and a "
    "stored number of heads the style 'divided'. 'colwise_gather_output' and 'rowwise_split_input' fit anywhere."
)


def check_plan(
    wrapped: ShardedWrappedModel, split: TensorSplit, args: tuple[Any, ...], batch: Mapping[str, Any]
) -> bool:
    """Collective. Refuse a plan that changes the result. Returns whether the batch allowed a comparison."""
    try:
        comparison = compare_passes(wrapped, args, batch, split.gathering, split.slicing_all)
    except (dist.DistError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        split.plan.check_likely_heads(split.size)
        reads_weights = "DTensor" in str(error)
        advice = "A split weight may be used only by calling its layer." if reads_weights else _ADVICE
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ConfigurationError(
            f"model: fails under its plan for tensor_parallel, with {type(error).__name__}: {cause}. {advice}"
        ) from error

    if comparison.differs:
        split.plan.check_likely_heads(split.size)
        may_be_slices = comparison.is_loss_equal and split.slices_activations
        hint = " If two pairs overlap in time, set slice_activations to false." if may_be_slices else ""
        raise ConfigurationError(
            f"model: its plan for tensor_parallel changes the result: {comparison}. {_ADVICE}{hint}"
        )
    return comparison.is_finite
