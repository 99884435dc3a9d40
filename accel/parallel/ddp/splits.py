"""The split points that finish the gradients' all-reduces soonest."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from accel.common.errors import ConfigurationError
from accel.costs.link import Link
from accel.costs.overlap import group_end, groups_of
from accel.costs.readiness import Gradient

_FIRST_BUCKET_BYTES = 1 << 20
_LATER_BUCKET_BYTES = 25 << 20


def best_splits(gradients: Sequence[Gradient], link: Link, world_size: int) -> list[int]:
    """The index of each group's last gradient.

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
    """Those of DDP's own buckets."""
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
            f"numbered 0 to {count - 1}. `accel tune` lists them."
        )
    return checked
