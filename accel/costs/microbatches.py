"""What a microbatch costs, in tokens: its rows with their padding, and an overhead that doesn't depend on its size.

The figures for a device are those of a data-centre GPU, whichever device it is: every rank must work out the same
deal, and the best deal changes little when they are off by a factor of two.
"""

from accel.costs.flops import Arithmetic

_LENGTH_THAT_DOUBLES_COST = 4096  # attention makes a token of a long row dearer

_DEVICE_HALF_FLOPS = 400e12
_DEVICE_FLOAT_FLOPS = 40e12
_DEVICE_BYTES_PER_SECOND = 2.5e12
# Each pass reads a weight, casts it, and adds to its gradient. Each of a token's 6 operations stands for 4 such bytes.
_BYTES_PER_FLOP = 4
# Of the time that the host takes to launch the kernels that belong to one parameter, what the device doesn't hide.
_LAUNCH_SECONDS = 50e-6

_SHORTEST_ROUNDED_LENGTH = 32
_LENGTHS_PER_DOUBLING = 4


def row_cost(length: int) -> float:
    return max(length, 1) * (1 + length / _LENGTH_THAT_DOUBLES_COST)


def device_overhead(arithmetic: Arithmetic, is_half_precision: bool) -> float:
    """The tokens that a device could compute in the time that one more microbatch costs it."""
    rate = _DEVICE_HALF_FLOPS if is_half_precision else _DEVICE_FLOAT_FLOPS
    token_seconds = max(arithmetic.per_token, 1) / rate
    traffic_seconds = arithmetic.per_token * _BYTES_PER_FLOP / _DEVICE_BYTES_PER_SECOND
    launch_seconds = arithmetic.tensors * _LAUNCH_SECONDS
    return (traffic_seconds + launch_seconds) / token_seconds


def rounded_length(length: int) -> int:
    """The next of 32, 64, ... 256, 320, 384, 448, 512, 640 ... A device plans its kernels anew for each new shape."""
    power_below = 1 << (max(length - 1, 1).bit_length() - 1)
    stride = max(_SHORTEST_ROUNDED_LENGTH, power_below // _LENGTHS_PER_DOUBLING)
    return length + -length % stride
