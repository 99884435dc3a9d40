"""What a model leaves out of a padded microbatch. The loader deals by it, and the cost model prices by it."""

from dataclasses import dataclass

SHORTEST_SHARED_PREFIX = 8
"""Tokens. A shared part is one more span in each layer's attention, which fewer than these would not pay for."""

_LEAST_ROUNDED_TOTAL = 32
_TOTALS_PER_DOUBLING = 16


@dataclass(frozen=True)
class Packing:
    """The parts of packing that are in force. With none, a microbatch is computed as it is padded."""

    joins_rows: bool = False
    """Rows are laid end to end, so padding is never computed."""

    shares_prefixes: bool = False
    """Rows of a microbatch that begin alike compute that beginning once."""

    chunks_head: bool = False
    """The head runs only at targets, and in chunks, so the logits never exist whole."""

    shares_across_rows: bool = True
    """If not, only the texts of one row share a beginning, as the two sides of a pair do. Dropout demands that."""

    repeats_shapes: bool = False
    """The joined tokens of a microbatch are padded to their `rounded_total`, as suits a device."""


def rounded_total(tokens: int) -> int:
    """The next of 32, 64, ... 1024, 1088, ... 2048, 2176 ... A device plans its kernels anew for each new shape."""
    power_below = 1 << (max(tokens - 1, 1).bit_length() - 1)
    stride = max(_LEAST_ROUNDED_TOTAL, power_below // _TOTALS_PER_DOUBLING)
    return tokens + -tokens % stride
