"""What a microbatch costs, in tokens: its rows with their padding, and an overhead that doesn't depend on its size.

The figures for a device are those of a data-centre GPU, whichever device it is: every rank must work out the same
deal, and the best deal changes little when they are off by a factor of two.
"""

import torch

from accel.common import devices
from accel.costs.flops import Arithmetic
from accel.costs.rates import LAUNCH_SECONDS, default_rates

PLAIN_OVERHEAD = 32.0
"""Of a microbatch that only runs the model's Python once more."""
GATHERING_OVERHEAD = 256.0
"""Of one for which sharded weights are gathered, and gradients scattered."""

_LENGTH_THAT_DOUBLES_COST = 4096  # attention makes a token of a long row dearer

# Each pass reads a weight, casts it, and adds to its gradient. Each of a token's 6 operations stands for 4 such bytes.
_BYTES_PER_FLOP = 4

_SHORTEST_ROUNDED_LENGTH = 32
_LENGTHS_PER_DOUBLING = 4


def row_cost(length: int) -> float:
    return max(length, 1) * (1 + length / _LENGTH_THAT_DOUBLES_COST)


def packed_cost(length: int, targets: int = 0, head_share: float = 0.0) -> float:
    """Of a text whose head, which is `head_share` of a token's arithmetic, runs only at its targets.

    What a text costs beyond a shared prefix is the difference of the two, so it pays for attending to that prefix.
    """
    return row_cost(length) - head_share * (length - targets)


def overhead_on(
    device: torch.device, backend_overhead: float, arithmetic: Arithmetic, amp_dtype: torch.dtype | None
) -> float:
    """What one more microbatch costs the backend and the device together."""
    if devices.is_host(device):
        return backend_overhead
    return backend_overhead + device_overhead(arithmetic, is_half_precision=amp_dtype is not None)


def device_overhead(arithmetic: Arithmetic, is_half_precision: bool) -> float:
    """The tokens that a device could compute in the time that one more microbatch costs it."""
    rates = default_rates(is_accelerator=True, is_half_precision=is_half_precision)
    token_seconds = rates.seconds(flops=max(arithmetic.per_token, 1))
    traffic_seconds = rates.seconds(nbytes=arithmetic.per_token * _BYTES_PER_FLOP)
    launch_seconds = arithmetic.tensors * LAUNCH_SECONDS
    return (traffic_seconds + launch_seconds) / token_seconds


def rounded_length(length: int) -> int:
    """The next of 32, 64, ... 256, 320, 384, 448, 512, 640 ... A device plans its kernels anew for each new shape."""
    power_below = 1 << (max(length - 1, 1).bit_length() - 1)
    stride = max(_SHORTEST_ROUNDED_LENGTH, power_below // _LENGTHS_PER_DOUBLING)
    return length + -length % stride
