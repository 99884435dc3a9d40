"""How long a backward pass takes whose gradients are all-reduced in groups while it runs.

The groups are given by their *splits*: the index of each one's last gradient, in the order that gradients are ready.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel.costs.link import Link
from accel.costs.readiness import Gradient


def group_end(link_free_at: Any, ready: float, nbytes: Any, link: Link, world_size: int) -> Any:
    """A group's all-reduce starts when its last gradient is ready and the link is free. Takes numbers or arrays."""
    return np.maximum(link_free_at, ready) + link.all_reduce_seconds(nbytes, world_size)


def finish_time(gradients: Sequence[Gradient], splits: Sequence[int], link: Link, world_size: int) -> float:
    """Seconds from the start of the backward pass until the last group is reduced."""
    finish = 0.0
    for group in groups_of(gradients, splits):
        nbytes = sum(gradient.nbytes for gradient in group)
        finish = float(group_end(finish, group[-1].ready, nbytes, link, world_size))
    return finish


def groups_of(gradients: Sequence[Gradient], splits: Sequence[int]) -> list[Sequence[Gradient]]:
    """The gradients past the last split form one more group."""
    bounds = sorted({0, *(last + 1 for last in splits), len(gradients)})
    return [gradients[start:stop] for start, stop in itertools.pairwise(bounds)]
