"""DDP's gradient buckets: when each gradient is ready, and the boundaries with which the all-reduces end soonest."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.costs.calibration import Moment
from accel.costs.counts import losses_in
from accel.costs.network import Link

# When each gradient is ready in a backward pass, and how well bucketed all-reduces overlap with that pass.


@dataclass(frozen=True)
class Gradient:
    name: str
    nbytes: int
    ready: float
    """Seconds after the backward pass began."""


def trace_gradients(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Gradient]:
    """Run one forward and backward pass, and list the gradients in the order that they came.

    `.grad` is left as it was.
    """
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    before = {name: parameter.grad for name, parameter in parameters.items()}
    arrivals: dict[str, Moment] = {}

    def arrive(name: str, parameter: torch.Tensor) -> None:
        arrivals[name] = Moment(parameter.device)
        parameter.grad = None

    hooks = [
        parameter.register_post_accumulate_grad_hook(partial(arrive, name)) for name, parameter in parameters.items()
    ]
    try:
        model.zero_grad()
        losses = losses_in(model(*args, **kwargs))
        start = Moment(losses[0].device if losses else devices.HOST)
        if losses:
            with torch.autocast(losses[0].device.type, enabled=False):
                torch.autograd.backward(losses)
    finally:
        torch.clear_autocast_cache()
        for hook in hooks:
            hook.remove()
        for name, parameter in parameters.items():
            parameter.grad = before[name]
    return [Gradient(name, parameters[name].nbytes, moment.since(start)) for name, moment in arrivals.items()]


# Overlap of the backward pass with all-reduces of gradient groups (buckets).
#
# The groups are given by their *splits*: the index of each one's last gradient, in the order that gradients are ready.


def group_end(link_free_at: Any, ready: float, nbytes: Any, link: Link, world_size: int) -> Any:
    """A group's all-reduce starts when its last gradient is ready and the link is free. Takes numbers or arrays."""
    return np.maximum(link_free_at, ready) + link.all_reduce_seconds(nbytes, world_size)


def finish_time(gradients: Sequence[Gradient], splits: Sequence[int], link: Link, world_size: int) -> float:
    """Return the seconds from the start of the backward pass until the last group is reduced."""
    finish = 0.0
    for group in groups_of(gradients, splits):
        nbytes = sum(gradient.nbytes for gradient in group)
        finish = float(group_end(finish, group[-1].ready, nbytes, link, world_size))
    return finish


def groups_of(gradients: Sequence[Gradient], splits: Sequence[int]) -> list[Sequence[Gradient]]:
    """Cut the gradients at the splits. Those past the last split form one more group."""
    bounds = sorted({0, *(last + 1 for last in splits), len(gradients)})
    return [gradients[start:stop] for start, stop in itertools.pairwise(bounds)]


# Choosing the boundaries of DDP's gradient buckets (split points) so that the all-reduces finish soonest.


_FIRST_BUCKET_BYTES = 1 << 20
_LATER_BUCKET_BYTES = 25 << 20


def best_splits(gradients: Sequence[Gradient], link: Link, world_size: int) -> list[int]:
    """Return the index of each bucket's last gradient, found by dynamic programming.

    Finishing a prefix of the gradients sooner never hurts what follows. So the best way to finish the first j is the
    best way to finish the first i, for some i below j, and then one group of the rest.
    """
    sent = np.cumsum([0, *(gradient.nbytes for gradient in gradients)])  # (gradients + 1,)
    finish = np.zeros(len(sent))
    last_group_start = [0] * len(sent)
    for stop, gradient in enumerate(gradients, 1):
        group_bytes = sent[stop] - sent[:stop]  # (stop,), by where the group starts
        ends = group_end(finish[:stop], gradient.ready, group_bytes, link, world_size)
        last_group_start[stop] = int(ends.argmin())
        finish[stop] = ends.min()

    splits = []
    stop = len(gradients)
    while stop:
        splits.append(stop - 1)
        stop = last_group_start[stop]
    return splits[::-1]


def default_splits(gradients: Sequence[Gradient]) -> list[int]:
    """Return the split points of DDP's default buckets."""
    splits: list[int] = []
    size = 0
    for index, gradient in enumerate(gradients):
        size += gradient.nbytes
        limit = _LATER_BUCKET_BYTES if splits else _FIRST_BUCKET_BYTES
        if size >= limit or index == len(gradients) - 1:
            splits.append(index)
            size = 0
    return splits


def bucket_sizes(gradients: Sequence[Gradient], splits: Sequence[int]) -> list[int]:
    return [sum(gradient.nbytes for gradient in group) for group in groups_of(gradients, splits)]


def check_split_indices(indices: Sequence[int], count: int | None = None) -> list[int]:
    """Validate `split_indices`. `count` is the number of gradients, once it is known."""
    try:
        checked = [operator.index(index) for index in indices]
    except TypeError:
        raise ConfigurationError(f"split_indices must be a list of whole numbers, not {indices!r}.") from None
    if not checked or checked[0] < 0 or any(left >= right for left, right in itertools.pairwise(checked)):
        raise ConfigurationError(f"split_indices must be one or more rising indices from 0 up, not {checked}.")
    if count is not None and checked[-1] >= count:
        raise ConfigurationError(
            f"split_indices: {checked[-1]} is out of range: the model has {count} gradients, "
            f"numbered 0 to {count - 1}. `accel tune` lists them."
        )
    return checked
