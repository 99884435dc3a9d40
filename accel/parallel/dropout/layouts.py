"""From a tensor's shape to each element's example, and its coordinates in that example."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from accel.parallel.dropout.places import TokenPlaces


@dataclass(frozen=True)
class Layout:
    """Where a tensor has the batch's rows."""

    dimensions: int
    axis: int | None
    """`None` if it has no such axis."""
    is_merged: bool = False
    """Whether the axis has several entries for each row, such as its tokens or its heads."""
    is_interleaved: bool = False
    """Whether a merged axis is (entries, rows), and not (rows, entries)."""


class Located(NamedTuple):
    """Each of these has as many dimensions as the tensor, and broadcasts to its shape."""

    examples: torch.Tensor
    """Indices in `running_keys()`."""
    coordinates: list[torch.Tensor]


def guess_layout(shape: Sequence[int], rows: int) -> Layout:
    """From one shape alone, where a coincidence of sizes can mislead."""
    if not shape:
        return Layout(0, None)
    if len(shape) == 3 and shape[0] != rows and shape[1] == rows != shape[2]:
        return Layout(3, 1)
    return Layout(len(shape), 0, is_merged=shape[0] != rows)


def locate(
    shape: Sequence[int],
    layout: Layout | None,
    examples: int,
    tokens: TokenPlaces | None,
    part: int,
    is_attention: bool,
    device: torch.device,
) -> Located | None:
    """`None` if the tensor can't be tied to the examples. `part` and `tokens` are those of `places.arrangement`."""
    rows = examples if tokens is None else len(tokens.rows)
    if layout is None or layout.dimensions != len(shape):
        layout = guess_layout(shape, rows)
    axis = layout.axis
    if axis is None or shape[axis] % rows:
        return None

    indices = [_along(number, shape, device) for number in range(len(shape))]
    entries = shape[axis] // rows
    if layout.is_interleaved:
        row = indices[axis] % rows
        entry = indices[axis] // rows
    else:
        row = indices[axis] // entries
        entry = indices[axis] % entries
    coordinates = [entry, *indices[:axis], *indices[axis + 1 :]]
    sizes = [entries, *shape[:axis], *shape[axis + 1 :]]

    # Weights of attention are (rows, heads, queries, keys) or (rows * heads, queries, keys).
    has_heads = is_attention or len(shape) == 4 or (len(shape) == 3 and layout.is_merged)
    if part:
        split = -3 if has_heads and len(sizes) >= 3 else -1
        coordinates[split] = coordinates[split] + part * sizes[split]

    if tokens is None:
        return Located(row, coordinates)
    if tokens.positions is None and tokens.rows.shape[1] == 1:
        return Located(tokens.rows[row, 0], coordinates)
    return _among_tokens(tokens, row, coordinates, sizes, has_heads, is_attention)


def _among_tokens(
    tokens: TokenPlaces,
    row: torch.Tensor,
    coordinates: list[torch.Tensor],
    sizes: list[int],
    has_heads: bool,
    is_attention: bool,
) -> Located | None:
    """Put each token's position in the place of its index."""
    length = (tokens.rows if tokens.positions is None else tokens.positions).shape[1]
    if has_heads and sizes[-2] == length and (is_attention or sizes[-1] == length):
        token_axes = [-2, -1] if sizes[-1] == length else [-2]
    else:
        # Of the axes of that size, the first; but an axis of entries that has only one is not the tensor's own.
        first = 0 if sizes[0] > 1 or len(sizes) <= 2 else 1
        token_axes = [number for number in range(first, len(sizes)) if sizes[number] == length][:1]
    if not token_axes:
        return None

    everywhere = (len(tokens.rows), length)
    examples = tokens.rows.expand(everywhere)[row, coordinates[token_axes[0]]]
    if tokens.positions is not None:
        for number in token_axes:
            coordinates[number] = tokens.positions.expand(everywhere)[row, coordinates[number]]
    return Located(examples, coordinates)


def _along(axis: int, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    sizes = [size if number == axis else 1 for number, size in enumerate(shape)]
    return torch.arange(shape[axis], device=device).view(sizes)
