"""Giving batch norm the statistics of the whole step, when each rank runs its rows as one microbatch.

A layer keeps its state and its own `forward`. Only its call of `F.batch_norm` is taken over, and only during
a step. With several microbatches a rank, the first would need rows that have not yet run; they keep their own
statistics, and one warning says so.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.parallel.groups import Group
from accel.parallel.microbatches import Microbatch, tensors_in
from accel.training.whole_step.batch_norm import Normalized, step_moments
from accel.training.whole_step.meetings import Meetings

logger = logging.getLogger(__name__)


class BatchStatistics:
    """A model's batch norm layers."""

    def __init__(self, model: nn.Module) -> None:
        """Take it before a backend changes the names."""
        self._layers = {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
        self._has_warned = False

    def __bool__(self) -> bool:
        return bool(self._layers)

    def in_use(self) -> list[str]:
        """The layers that take their statistics from the batch, in the mode that they are in now."""
        return [name for name, layer in self._layers.items() if layer.training or layer.running_mean is None]

    def take_over(self, model: nn.Module, device: torch.device) -> None:
        for name, layer in self._layers.items():
            if type(layer) is nn.SyncBatchNorm and devices.is_host(device):
                layer.__class__ = _HostBatchNorm  # type: ignore[assignment]
            if not isinstance(layer, nn.SyncBatchNorm):  # which does its own exchange
                layer.forward = partial(_forward, name, layer.forward)  # type: ignore[method-assign]
        model.register_forward_hook(_end_forward, prepend=True)

    def warn(self, cause: str, advice: str, names: list[str] | None = None) -> None:
        names = names or self.in_use()
        if names and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The batch statistics of %s depend on the layout, since %s. %s",
                some_of((f"'{name}'" for name in names), 3),
                cause,
                advice,
            )


class Synchronizer:
    """Joins the statistics of ranks that have different rows."""

    running: ClassVar["Synchronizer | None"] = None
    """Not a context variable: a device's backward pass, which may run a layer again, has a thread of its own."""

    def __init__(self, statistics: BatchStatistics, peers: Group) -> None:
        self.meetings = Meetings(peers, numbers=2)
        self._statistics = statistics
        self._peers = peers
        self._microbatch = Microbatch({})
        self._called: set[str] = set()
        self._has_forward_ended = False

    @contextmanager
    def synchronizing(self, microbatch: Microbatch) -> Iterator[None]:
        """Collective. Around the passes of this rank's only microbatch."""
        self._microbatch = microbatch
        self._called.clear()
        self._has_forward_ended = False
        Synchronizer.running = None if self.meetings.have_parted else self
        try:
            yield
        finally:
            Synchronizer.running = None
        self._meet("the end of the step")

    def end_forward(self) -> None:
        self._has_forward_ended = True
        self._meet("the end of the forward pass")

    def is_for(self, name: str) -> bool:
        """A layer that only `step_loss` calls has the rows of all ranks as it is."""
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
        table = self._meet(f"the forward pass of {name}", [count, self._padded_length(values) if count else 0])
        if table is not None:
            self._check(name, table)

        with torch.no_grad():
            moments = step_moments(values, is_counted, self._add_up)
            mean, variance, counts = moments
            if running_mean is not None and running_var is not None:
                # As in torch's own kernel, the running statistics change outside autograd's count of versions.
                running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
                unbiased = variance * counts / (counts - 1).clamp(min=1)
                running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)

        add_up = partial(self._add_up_gradients, name)
        result: torch.Tensor = Normalized.apply(values, weight, bias, moments, eps, is_counted, add_up)
        return result

    def _add_up_gradients(self, name: str, sums: torch.Tensor) -> torch.Tensor:
        self._meet(f"the backward pass of {name}")
        return self._add_up(sums)

    def _add_up(self, sums: torch.Tensor) -> torch.Tensor:
        if not self.meetings.have_parted:
            dist.all_reduce(sums, group=self._peers.device)
        return sums

    def _meet(self, place: str, numbers: list[int] | None = None) -> torch.Tensor | None:
        table = self.meetings.meet(place, numbers or ())
        if table is None:
            self._statistics.warn(
                "the ranks don't all run the same layers, and so each takes its own from now on",
                "Call every layer equally often for every batch, or use LayerNorm or GroupNorm.",
            )
        return table

    def _padded_length(self, values: torch.Tensor) -> int:
        """How many values of a channel each row has, if that may include padding; or else 0."""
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
            self._statistics.warn(
                "they count the padding, and the ranks pad their rows to different lengths",
                "Give the layer the real tokens alone, or rows of one length.",
                [name],
            )


class _HostBatchNorm(_BatchNorm):
    """Stands in for torch's `SyncBatchNorm`, which refuses the CPU."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


class _TakingOver(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `F.batch_norm` hands on its first three arguments by place, and all the others by name.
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
    with _TakingOver(partial(synchronizer.batch_norm, name)):
        return forward()


@torch.compiler.disable
def _end_forward(model: nn.Module, inputs: Any, output: Any) -> None:
    if Synchronizer.running is not None:
        Synchronizer.running.end_forward()
