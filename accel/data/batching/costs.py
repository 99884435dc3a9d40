"""A microbatch's cost in tokens, for load balancing: its rows with their padding, plus a fixed overhead.

The figures for a device are those of a data-centre GPU, whichever device it is: every rank must work out the same
partition, and the best partition changes little when they are off by a factor of two.
"""

from dataclasses import dataclass

import torch

from accel.common import devices
from accel.common.flops import LAUNCH_SECONDS, FlopsPerToken, default_rates

PLAIN_OVERHEAD = 32.0
"""The overhead in tokens of a microbatch that only runs the model's Python once more."""
GATHERING_OVERHEAD = 256.0
"""The overhead in tokens of a microbatch that all-gathers weights and reduce-scatters gradients."""

_LENGTH_THAT_DOUBLES_COST = 4096  # attention makes a token of a long row more costly

# Each pass reads a weight, casts it, and adds to its gradient. Each of a token's 6 operations stands for 4 such bytes.
_BYTES_PER_FLOP = 4

_SMALLEST_ROUNDING_STRIDE = 32

SHORTEST_SHARED_PREFIX = 8
"""In tokens. A shared prefix adds a segment to each layer's attention, which a shorter one would not pay for."""


def row_cost(length: int) -> float:
    return max(length, 1) * (1 + length / _LENGTH_THAT_DOUBLES_COST)


def packed_cost(length: int, targets: int = 0, head_share: float = 0.0) -> float:
    """Return the cost of a packed sequence. The head, `head_share` of a token's FLOPs, runs only at the targets.

    A sequence's cost beyond a shared prefix is the difference of their costs, so it pays for attending to the prefix.
    """
    return row_cost(length) - head_share * (length - targets)


def overhead_on(
    device: torch.device, backend_overhead: float, flops_per_token: FlopsPerToken, amp_dtype: torch.dtype | None
) -> float:
    """Return the cost in tokens of one more microbatch, for the backend and the device together."""
    if devices.is_host(device):
        return backend_overhead
    return backend_overhead + device_overhead(flops_per_token, is_half_precision=amp_dtype is not None)


def device_overhead(flops_per_token: FlopsPerToken, is_half_precision: bool) -> float:
    """Return the tokens that a device could compute in the time that one more microbatch costs it."""
    rates = default_rates(is_accelerator=True, is_half_precision=is_half_precision)
    token_seconds = rates.seconds(flops=max(flops_per_token.per_token, 1))
    traffic_seconds = rates.seconds(nbytes=flops_per_token.per_token * _BYTES_PER_FLOP)
    launch_seconds = flops_per_token.tensors * LAUNCH_SECONDS
    return (traffic_seconds + launch_seconds) / token_seconds


def rounded_length(length: int) -> int:
    """Round a padded row's length up to 32, 64, ... 256, 320, 384, 448, 512, 640 ..."""
    return _rounded(length, sizes_per_doubling=4)


def rounded_total(tokens: int) -> int:
    """Round a packed microbatch's tokens up to 32, 64, ... 1024, 1088, ... 2048, 2176 ..."""
    return _rounded(tokens, sizes_per_doubling=16)


def _rounded(size: int, sizes_per_doubling: int) -> int:
    """Round up to one of a few sizes, since a device plans its kernels anew for each new shape."""
    power_below = 1 << (max(size - 1, 1).bit_length() - 1)
    stride = max(_SMALLEST_ROUNDING_STRIDE, power_below // sizes_per_doubling)
    return size + -size % stride


@dataclass(frozen=True)
class Packing:
    """The packing optimisations that are enabled. With none, a microbatch is computed with its padding."""

    joins_rows: bool = False
    """Rows are concatenated into one packed sequence, so padding is never computed."""

    shares_prefixes: bool = False
    """Rows of a microbatch with a common prefix compute it once."""

    chunks_head: bool = False
    """The head runs only at targets, and in chunks, so the logits never exist whole."""

    shares_across_rows: bool = True
    """If false, only the sequences of one example share a prefix, as the sides of a pair do. Dropout requires that."""

    repeats_shapes: bool = False
    """The packed tokens of a microbatch are padded to their `rounded_total`, so that a device sees few shapes."""
