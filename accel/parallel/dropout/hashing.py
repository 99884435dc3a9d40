"""Masks as a pure function of integers, the same on every device.

A mask is made in two steps. Each line of a tensor, which is all of its last axis, gets a seed: a thorough 64-bit hash
of its example, its place in the model and its other coordinates. There are few lines, so that costs little. Each
element then gets a short 32-bit hash of its line's seed and its column, which is held against the rate. Products wrap
around, as they do in all of torch's integer kernels.
"""

import hashlib
from collections.abc import Sequence

import torch

# Those of the SplitMix64 generator, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST_64 = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_64 = 0x94D049BB133111EB - 2**64
# Those of MurmurHash3's last step.
_FIRST_32 = 0x85EBCA6B - 2**32
_SECOND_32 = 0xC2B2AE35 - 2**32


def code_of(*parts: object) -> int:
    """A signed 64-bit hash of names and numbers, the same in every process."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def line_seeds(codes: torch.Tensor, coordinates: Sequence[torch.Tensor]) -> torch.Tensor:
    """As int32. The int64 `codes` and the coordinates broadcast together.

    Coordinates are counted from the last, and 0 adds nothing. So a leading axis of size 1 changes no seed.
    """
    for number, coordinate in enumerate(reversed(coordinates)):
        codes = codes + coordinate.long() * (code_of("axis", number) | 1)
    return scrambled(codes).int()


def scrambled(values: torch.Tensor) -> torch.Tensor:
    """Of int64. Each bit of a result depends on every bit of its value."""
    values = values + _GOLDEN
    for shift, factor in ((30, _FIRST_64), (27, _SECOND_64)):
        values = (values ^ _shifted(values, shift)) * factor
    return values ^ _shifted(values, 31)


def _shifted(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values >> bits) & (2 ** (64 - bits) - 1)  # torch's shift brings in the sign


def kept(seeds: torch.Tensor, columns: torch.Tensor, rate: float) -> torch.Tensor:
    """Whether each element survives dropout at `rate`. `seeds` are int32, and broadcast with the integer `columns`."""
    bits = seeds ^ scrambled(columns.long()).int()
    if rate >= 1:
        return torch.zeros_like(bits, dtype=torch.bool)
    bits *= _FIRST_32
    bits ^= bits >> 15
    bits *= _SECOND_32
    return bits >= int(rate * 2**32) - 2**31


def span_mask(seeds: torch.Tensor, key_positions: torch.Tensor, rate: float) -> torch.Tensor:
    """Which attention weights survive: (..., queries, keys). The caller scales them by 1 / (1 - rate).

    `seeds` is the queries' slice of `attention_seeds`: (..., queries). `key_positions` is where each key stands in the
    queries' example: (keys,). This reads no context, so a custom op may call it, and call it again for its gradient.
    """
    return kept(seeds.unsqueeze(-1), key_positions, rate)
