"""Synchronised batch norm: statistics over the whole step, when each rank runs its rows as one microbatch.

A layer keeps its state and its own `forward`. Only its call of `F.batch_norm` is intercepted, and only during
a step. With several microbatches a rank, the first would need rows that have not yet run; such a layout is refused.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from accel.cluster.job import current_job
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.data.microbatches import Microbatch, tensors_in
from accel.parallel.rank_mesh import Group
from accel.training.step_loss.hook import PER_MICROBATCH, refuse
from accel.transforms.patching import Patch, patch_forward

AddUp = Callable[[torch.Tensor], torch.Tensor]
"""All-reduces (sums) a tensor over the ranks."""

_MAX_TIMEOUT_SECONDS = 120


# Batch normalisation over the rows of several ranks, on any device.
#
# Each rank sums over its own values, and the sums are all-reduced in float64: the values and their squares in the
# forward pass, and in the backward pass the two sums by which a value's gradient depends on all the others.


def step_moments(values: torch.Tensor, is_counted: bool, add_up: AddUp) -> tuple[torch.Tensor, ...]:
    """Return the mean, biased variance and count, each (channels,) in float64. `values` are (rows, channels, ...)."""
    count = values.numel() // values.shape[1] if is_counted else 0
    sums = values.new_zeros(3, values.shape[1], dtype=torch.float64)
    if count:
        variance, mean = (moment.double() for moment in torch.var_mean(_upcast(values), _axes(values), correction=0))
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * count
    counts, total, squares = add_up(sums)
    counts = counts.clamp(min=1)  # only a filler may have reached this layer
    mean = total / counts
    return mean, (squares / counts - mean.square()).clamp(min=0), counts


class Normalized(torch.autograd.Function):
    """Normalises by the whole step's moments. The gradient includes their dependence on the values."""

    @staticmethod
    def forward(
        context: Any,
        values: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        moments: tuple[torch.Tensor, ...],
        eps: float,
        is_counted: bool,
        add_up: AddUp,
    ) -> torch.Tensor:
        upcast = _upcast(values)
        mean, variance, counts = moments
        mean = _along_channels(mean, upcast)
        scale = _along_channels((variance + eps).rsqrt(), upcast)
        context.save_for_backward(values, weight, mean, scale, counts)
        context.is_counted = is_counted
        context.add_up = add_up

        result = (upcast - mean) * scale
        if weight is not None:
            result *= _along_channels(weight, upcast)
        if bias is not None:
            result += _along_channels(bias, upcast)
        return result.to(values.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, weight, mean, scale, counts = context.saved_tensors
        gradient = _upcast(gradient)
        normalized = (_upcast(values) - mean) * scale
        of_bias = gradient.sum(_axes(values))  # (channels,)
        of_weight = (gradient * normalized).sum(_axes(values))

        of_values = None
        if context.needs_input_grad[0]:
            means = context.add_up(torch.stack([of_bias, of_weight]).double()) / counts  # (2, channels)
            through_mean, through_variance = (_along_channels(part, gradient) for part in means)
            # A filler's values are no part of the moments.
            if context.is_counted:
                gradient = gradient - through_mean - normalized * through_variance
            of_values = gradient * (scale if weight is None else scale * _along_channels(weight, gradient))

        _, needs_weight, needs_bias, *_ = context.needs_input_grad
        return of_values, of_weight if needs_weight else None, of_bias if needs_bias else None, None, None, None, None


def _axes(values: torch.Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _upcast(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _along_channels(vector: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return vector.to(values.dtype).view(-1, *[1] * (values.dim() - 2))


# Checking that all ranks have reached the same layer before they enter its collective.
#
# A model may skip a layer for some batches, or call it once for each token. A rank that entered that layer's collective
# alone would hang. So the ranks first all-gather a hash of where they are, on the host and in a separate group. If the
# hashes differ, all of them see it, and all later checks are skipped.
#
# A rank that took another path may be blocked in one of the backend's collectives, and so send nothing. The others
# then time out and go on, which unblocks it. Since a rank that was merely slow may arrive just after that, a second
# round tells whether any rank timed out.


class LayerRendezvous:
    def __init__(self, peers: Group) -> None:
        job = current_job()
        self.patience = min(job.timeout / 2, _MAX_TIMEOUT_SECONDS) if job else _MAX_TIMEOUT_SECONDS
        """The timeout in seconds. It is shorter than that of the collective in which another rank may be waiting."""
        self.have_diverged = False
        self._group = peers.host

    def meet(self, place: str, numbers: tuple[int, int]) -> torch.Tensor | None:
        """Return every rank's numbers as (ranks, 2), or `None` if the ranks have diverged, now or earlier."""
        if self.have_diverged:
            return None
        own = torch.tensor([zlib.crc32(place.encode()), *numbers])
        table = own.new_empty(self._group.size(), len(own))
        has_stayed = self._finishes_in_time(dist.all_gather(list(table), own, self._group, async_op=True))

        all_have_stayed = torch.tensor([int(has_stayed)])
        second_round = dist.all_reduce(all_have_stayed, dist.ReduceOp.MIN, self._group, async_op=True)
        if has_stayed:
            second_round.wait()
        self.have_diverged = not (has_stayed and all_have_stayed.item() and (table[:, 0] == own[0]).all())
        return None if self.have_diverged else table[:, 1:]

    def _finishes_in_time(self, work: dist.Work) -> bool:
        try:
            work.wait(timedelta(seconds=self.patience))
        except RuntimeError:
            if not work.is_completed():
                return False
            work.wait()  # it has failed, which this raises; or it has finished just now
        return True


# Intercepting the model's batch norm layers.


class BatchStatistics:
    """A model's batch norm layers."""

    def __init__(self, model: nn.Module) -> None:
        """Call this before a backend changes the module names."""
        self._layers = {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def in_use(self) -> list[str]:
        """Return the names of the layers that use batch statistics in their current mode."""
        return [name for name, layer in self._layers.items() if layer.training or layer.running_mean is None]

    def take_over(self, model: nn.Module, device: torch.device) -> None:
        for name, layer in self._layers.items():
            if type(layer) is nn.SyncBatchNorm and devices.is_host(device):
                layer.__class__ = _HostBatchNorm  # type: ignore[assignment]
            if not isinstance(layer, nn.SyncBatchNorm):  # which does its own exchange
                patch_forward(layer, Patch.BATCH_STATISTICS, partial(partial, _forward, name))
        model.register_forward_hook(_end_forward, prepend=True)


class Synchronizer:
    """All-reduces batch-norm statistics over the data-parallel ranks."""

    running: ClassVar["Synchronizer | None"] = None
    """Not a context variable: a device's backward pass, which may run a layer again, has a thread of its own."""

    def __init__(self, peers: Group) -> None:
        self.rendezvous = LayerRendezvous(peers)
        self._peers = peers
        self._microbatch = Microbatch({})
        self._called: set[str] = set()
        self._has_forward_ended = False

    @contextmanager
    def synchronizing(self, microbatch: Microbatch) -> Iterator[None]:
        """Collective. Synchronise batch norm during the passes of this rank's only microbatch."""
        self._microbatch = microbatch
        self._called.clear()
        self._has_forward_ended = False
        Synchronizer.running = None if self.rendezvous.have_diverged else self
        try:
            yield
        finally:
            Synchronizer.running = None
        self._meet("the end of the step")

    def end_forward(self) -> None:
        self._has_forward_ended = True
        self._meet("the end of the forward pass")

    def is_for(self, name: str) -> bool:
        """Return whether to synchronise this layer. One that only `step_loss` calls already sees all ranks' rows."""
        if not self._has_forward_ended:
            self._called.add(name)
        return name in self._called

    def batch_norm(
        self,
        name: str,
        values: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        *,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        is_counted = not self._microbatch.is_filler
        count = values.numel() // values.shape[1] if is_counted else 0
        table = self._meet(f"the forward pass of {name}", (count, self._padded_length(values) if count else 0))
        if table is not None:
            self._check(name, table)

        with torch.no_grad():
            moments = step_moments(values, is_counted, self._all_reduce)
            mean, variance, counts = moments
            if running_mean is not None and running_var is not None:
                # As in torch's own kernel, the running statistics change without bumping autograd's version counter.
                running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
                unbiased = variance * counts / (counts - 1).clamp(min=1)
                running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)

        add_up = partial(self._all_reduce_gradients, name)
        result: torch.Tensor = Normalized.apply(values, weight, bias, moments, eps, is_counted, add_up)
        return result

    def _all_reduce_gradients(self, name: str, sums: torch.Tensor) -> torch.Tensor:
        self._meet(f"the backward pass of {name}")
        return self._all_reduce(sums)

    def _all_reduce(self, sums: torch.Tensor) -> torch.Tensor:
        if not self.rendezvous.have_diverged:
            dist.all_reduce(sums, group=self._peers.device)
        return sums

    def _meet(self, place: str, numbers: tuple[int, int] = (0, 0)) -> torch.Tensor | None:
        table = self.rendezvous.meet(place, numbers)
        if table is None:
            advice = f"Call every layer equally often for every batch, or use LayerNorm or GroupNorm. {PER_MICROBATCH}"
            refuse(f"it has batch norm, and has come to {place}", "the ranks don't all run the same layers", advice)
        return table

    def _padded_length(self, values: torch.Tensor) -> int:
        """Return the number of values per row and channel, if that may include padding; otherwise 0."""
        if values.dim() > 2:
            return math.prod(values.shape[2:])
        batch: Mapping[str, Any] = self._microbatch.batch
        flattened = (field for field in tensors_in(batch) if field.dim() > 1 and field.shape[1] > 1)
        return next((field.shape[1] for field in flattened if len(field) * field.shape[1] == len(values)), 0)

    def _check(self, name: str, table: torch.Tensor) -> None:
        counts, lengths = table.unbind(1)  # each (ranks,)
        if counts.sum() == 1:
            raise ConfigurationError(
                f"model: '{name}' has one value for each channel in this step, too few for batch statistics. "
                "Set data_loader.drop_last to true."
            )
        lengths = lengths[counts > 0]
        if lengths.all() and len(lengths.unique()) > 1:
            advice = f"Give the layer the real tokens alone, or rows of one length. {PER_MICROBATCH}"
            refuse(f"the batch statistics of '{name}' count the padding", "the ranks pad to different lengths", advice)


class _HostBatchNorm(_BatchNorm):
    """Stands in for torch's `SyncBatchNorm`, which refuses the CPU."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


class _BatchNormOverride(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `F.batch_norm` passes on its first three arguments by position, and all the others by keyword.
        if function is F.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **{key: value for key, value in kwargs.items() if key != "training"})
        return function(*args, **kwargs)


def _forward(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if Synchronizer.running is None:
        return forward(*args, **kwargs)
    return _forward_in_step(name, partial(forward, *args, **kwargs))


@torch.compiler.disable
def _forward_in_step(name: str, forward: Callable[[], Any]) -> Any:
    synchronizer = Synchronizer.running
    if synchronizer is None or not synchronizer.is_for(name):
        return forward()
    with _BatchNormOverride(partial(synchronizer.batch_norm, name)):
        return forward()


@torch.compiler.disable
def _end_forward(model: nn.Module, inputs: Any, output: Any) -> None:
    if Synchronizer.running is not None:
        Synchronizer.running.end_forward()
