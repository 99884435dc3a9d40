"""How much memory a rank needs to train a model, however the model is divided."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import nn

Bytes = TypeVar("Bytes", int, float, np.ndarray)

_UNITS_GATHERED = 2
"""A sharding rank gathers the next unit while it computes with one."""


@dataclass(frozen=True)
class ModelSize:
    """In bytes."""

    parameters: int
    trainable: int
    largest_unit: int
    """The largest block, plus whatever is in no block: what a sharding rank has gathered at one time."""
    activations: int
    """Kept for the backward pass of one microbatch."""

    @staticmethod
    def of(model: nn.Module, blocks: Iterable[nn.Module], activations: int) -> "ModelSize":
        """The model must be whole. Only its shapes are looked at."""
        total, trainable = weight_bytes(model.parameters())
        by_block = [sum(weight.nbytes for weight in block.parameters()) for block in blocks]
        outside_blocks = max(total - sum(by_block), 0)
        return ModelSize(total, trainable, outside_blocks + max(by_block, default=0), activations)


def weight_bytes(weights: Iterable[nn.Parameter]) -> tuple[int, int]:
    """Of all the weights, and of those that train."""
    total = 0
    trainable = 0
    for weight in weights:
        total += weight.nbytes
        if weight.requires_grad:
            trainable += weight.nbytes
    return total, trainable


def state_bytes(weights: Bytes, trainable: Bytes, optimizer_states: int) -> Bytes:
    """The weights, with a gradient and the optimizer's states for those that train."""
    return weights + trainable * (1 + optimizer_states)


def rank_bytes(
    size: ModelSize,
    optimizer_states: int,
    *,
    stages: int = 1,
    shards: int | None = None,
    optimizer_shards: int = 1,
    is_offloaded: bool = False,
) -> int:
    """What one rank holds. With the defaults, that is the whole model.

    `stages` divide the layers. `shards` divide each weight, which is gathered for its use. `optimizer_shards` divide
    the optimizer's states alone. If `is_offloaded`, weights, gradients and states are kept off the device.
    """
    state = state_bytes(size.parameters, size.trainable, optimizer_states)
    moments = size.trainable * optimizer_states
    state -= moments - moments // optimizer_shards
    held = 0 if is_offloaded else state // stages // (shards or 1)

    gathered = _UNITS_GATHERED * size.largest_unit if shards else 0

    # A stage has its share of the layers, but as many microbatches in flight as there are stages.
    return held + gathered + size.activations
