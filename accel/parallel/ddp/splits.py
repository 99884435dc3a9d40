"""The split points that finish the gradients' all-reduces soonest."""

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from accel.common.errors import ConfigurationError
from accel.costs.readiness import Gradient

Cost = Callable[[float], float]
"""The seconds that one all-reduce of so many bytes takes. It must accept an array too."""


def best_splits(gradients: Sequence[Gradient], cost: Cost) -> list[int]:
    """The index of each group's last gradient.

    A group starts when its last gradient is ready and the link is free, so finishing a prefix sooner never hurts:
    finish[j] is the least, over i < j, of max(finish[i], ready[j]) + cost(the bytes after i up to j).
    """
    sent = np.cumsum([0, *(gradient.nbytes for gradient in gradients)])
    finish = np.zeros(len(sent))
    previous = [0] * len(sent)
    for stop, gradient in enumerate(gradients, 1):
        times = np.maximum(finish[:stop], gradient.ready) + cost(sent[stop] - sent[:stop])
        previous[stop] = int(times.argmin())
        finish[stop] = times[previous[stop]]
    splits = []
    stop = len(gradients)
    while stop:
        splits.append(stop - 1)
        stop = previous[stop]
    return splits[::-1]


def finish_time(gradients: Sequence[Gradient], splits: Sequence[int], cost: Cost) -> float:
    """Seconds from the start of the backward pass until the last group is reduced."""
    finish = 0.0
    for last, size in zip(_closed(splits, len(gradients)), bucket_sizes(gradients, splits), strict=True):
        finish = max(finish, gradients[last].ready) + cost(size)
    return finish


def bucket_sizes(gradients: Sequence[Gradient], splits: Sequence[int]) -> list[int]:
    ends = [0, *(last + 1 for last in _closed(splits, len(gradients)))]
    return [sum(gradient.nbytes for gradient in gradients[start:stop]) for start, stop in itertools.pairwise(ends)]


def default_splits(gradients: Sequence[Gradient]) -> list[int]:
    """DDP's own: a first bucket of 1 MiB, then 25 MiB each."""
    splits: list[int] = []
    size = 0
    for index, gradient in enumerate(gradients):
        size += gradient.nbytes
        limit_mb = 25 if splits else 1
        if size >= limit_mb << 20:
            splits.append(index)
            size = 0
    return _closed(splits, len(gradients))


def check_split_indices(indices: Sequence[int], count: int | None = None) -> list[int]:
    """`count` is the number of gradients, once it is known."""
    try:
        checked = [operator.index(index) for index in indices]
    except TypeError:
        raise ConfigurationError(f"split_indices must be a list of whole numbers, not {indices!r}.") from None
    if not checked or checked[0] < 0 or any(left >= right for left, right in itertools.pairwise(checked)):
        raise ConfigurationError(f"split_indices must be one or more rising indices from 0 up, not {checked}.")
    if count is not None and checked[-1] >= count:
        raise ConfigurationError(
            f"split_indices: {checked[-1]} is out of range: the model has {count} gradients, "
            f"numbered 0 to {count - 1}. "
            "`accel tune` lists them."
        )
    return checked


def _closed(splits: Sequence[int], count: int) -> list[int]:
    return sorted({*splits, count - 1})
