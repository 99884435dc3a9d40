"""Dropout masks as a pure function of integers, the same on every device.

A mask is made in two steps. Each line of a tensor (a vector along its last axis) gets a seed: a strong 64-bit hash of
its example, its site in the model and its other coordinates. There are few lines, so that costs little. Each element
then gets a cheap 32-bit hash of its line's seed and its column, which is compared with the rate. Products wrap around,
as they do in all of torch's integer kernels.
"""

import hashlib
from collections.abc import Sequence

import torch

from accel.common.compilation import fusible

# The constants of the SplitMix64 generator, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST_64 = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_64 = 0x94D049BB133111EB - 2**64
# The constants of MurmurHash3's finalizer.
_FIRST_32 = 0x85EBCA6B - 2**32
_SECOND_32 = 0xC2B2AE35 - 2**32


def code_of(*parts: object) -> int:
    """Return a signed 64-bit hash of names and numbers, the same in every process."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def line_seeds(codes: torch.Tensor, coordinates: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return an int32 seed for each line. The int64 `codes` and the coordinates broadcast together.

    Coordinates are counted from the last, and 0 adds nothing. So a leading axis of size 1 changes no seed.
    """
    for number, coordinate in enumerate(reversed(coordinates)):
        codes = codes + coordinate.long() * (code_of("axis", number) | 1)
    return _low_bits(codes)


def kept(seeds: torch.Tensor, columns: torch.Tensor, rate: float) -> torch.Tensor:
    """Whether each element survives dropout at `rate`. `seeds` are int32, and broadcast with the integer `columns`."""
    if rate >= 1:
        return torch.zeros_like(seeds ^ column_bits(columns), dtype=torch.bool)
    return _fusible_survives(seeds, column_bits(columns), threshold_of(rate))


def column_bits(columns: torch.Tensor) -> torch.Tensor:
    """Hash column indices into the int32 values that `survives` takes."""
    return _low_bits(columns.long())


def threshold_of(rate: float) -> int:
    """Convert a dropout rate below 1 into the int32 threshold that `survives` takes."""
    return int(rate * 2**32) - 2**31


def survives(seeds: torch.Tensor, columns: torch.Tensor, threshold: int) -> torch.Tensor:
    """Compare the 32-bit hash with the threshold. An attention kernel can do this for one element at a time."""
    return _short_hash(seeds, columns) >= threshold


def uniform(seeds: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return a float32 strictly between 0 and 1 for each element. The arguments are those of `kept`."""
    high_bits = _short_hash(seeds, column_bits(columns)) >> 9  # 23 of them, with a sign
    return (high_bits.float() + (2**22 + 0.5)) / 2**23


def _short_hash(seeds: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    bits = seeds ^ columns
    bits *= _FIRST_32
    bits ^= bits >> 15
    bits *= _SECOND_32
    return bits


_fusible_survives = fusible(survives)


def _low_bits(values: torch.Tensor) -> torch.Tensor:
    return _flat_low_bits(values.flatten()).view(values.shape)  # flat, so that one kernel serves all shapes


@fusible
def _flat_low_bits(values: torch.Tensor) -> torch.Tensor:
    """Mix int64 values with SplitMix64, and keep 32 bits. Each depends on every bit of its value."""
    values = values + _GOLDEN
    for shift, factor in ((30, _FIRST_64), (27, _SECOND_64)):
        values = (values ^ _shifted(values, shift)) * factor
    return (values ^ _shifted(values, 31)).int()


def _shifted(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values >> bits) & (2 ** (64 - bits) - 1)  # torch's shift brings in the sign


def span_mask(seeds: torch.Tensor, key_positions: torch.Tensor, rate: float) -> torch.Tensor:
    """Return which attention weights survive: (..., queries, keys). The caller scales them by 1 / (1 - rate).

    `seeds` is the queries' slice of `attention_seeds`: (..., queries). `key_positions` is where each key stands in the
    queries' example: (keys,). This reads no context, so a custom op may call it, and call it again for its gradient.
    """
    return kept(seeds.unsqueeze(-1), key_positions, rate)
