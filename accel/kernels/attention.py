"""Span attention as a loop over tiles: planning the tiles, and the kernels that compute them.

A tile's tensors are (spans, heads, length, size); keys may have fewer heads. The forward pass of a tile gives its own
output with its softmax's log-sum-exp, by which tiles are merged. The backward pass is given the merged output and
log-sum-exp, and so gives the tile's part of the whole gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from accel.kernels.dropout_masks import span_mask
from accel.kernels.spans import NO_PARENT, AttentionWindow, ends_of_subtrees

_QUERIES_IN_A_BLOCK = 128


# Planning the tiles. A tile is a contiguous run of queries against a contiguous run of keys.
#
# A span's keys are seen by the span itself and by all its descendants, and those tokens are one run. A causal mask that
# starts at the top left corner lets every query past the span's end see all of it. So without a sliding window or
# chunks, one tile for each span is enough, with no mask in memory and no key copied.
#
# Otherwise queries go a block at a time, against the keys of each span on their path that are in the block's window.


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: slice
    is_first: bool
    """Whether no earlier tile has any of these queries."""
    is_causal: bool = False
    """Whether the n-th query sees only the first n keys."""
    count: int = 1
    """The queries and the keys are those of this many equal spans, which don't see each other."""
    positions: tuple[range, range] | None = None
    """The positions of the queries and of the keys, if the attention window masks some pairs."""


@lru_cache(maxsize=16)  # every layer asks for the same, forward and backward
def plan(bounds: tuple[int, ...], parents: tuple[int, ...], reach: AttentionWindow, in_blocks: bool) -> list[Tile]:
    """Cut the spans into tiles. `in_blocks` keeps them small, for a kernel that holds a tile's scores in memory."""
    rows: list[range] = []  # the positions of each span's tokens
    for span in range(len(bounds) - 1):
        start = 0 if parents[span] == NO_PARENT else rows[parents[span]].stop
        rows.append(range(start, start + bounds[span + 1] - bounds[span]))
    reach = reach.within(max(row.stop for row in rows))
    if in_blocks or reach.is_local:
        return _blocks(bounds, parents, rows, reach)
    return _whole_spans(bounds, parents, reach.is_causal)


def _whole_spans(bounds: tuple[int, ...], parents: tuple[int, ...], is_causal: bool) -> list[Tile]:
    tiles: list[Tile] = []
    for span, end in enumerate(ends_of_subtrees(bounds, parents)):
        start = bounds[span]
        tile = Tile(slice(start, end), slice(start, bounds[span + 1]), parents[span] == NO_PARENT, is_causal)
        if tiles and _are_alike(tiles[-1], tile):
            both = slice(tiles[-1].keys.start, end)
            tiles[-1] = replace(tile, queries=both, keys=both, count=tiles[-1].count + 1)
        else:
            tiles.append(tile)
    return tiles


def _are_alike(first: Tile, second: Tile) -> bool:
    are_leaves = first.queries == first.keys and second.queries == second.keys
    first_length = (first.keys.stop - first.keys.start) // first.count
    return are_leaves and first.is_first == second.is_first and first_length == second.keys.stop - second.keys.start


def _blocks(bounds: tuple[int, ...], parents: tuple[int, ...], rows: list[range], reach: AttentionWindow) -> list[Tile]:
    def tokens(span: int, positions: range) -> slice:
        start = bounds[span] + positions.start - rows[span].start
        return slice(start, start + len(positions))

    tiles: list[Tile] = []
    for span, row in enumerate(rows):
        for offset in range(0, len(row), _QUERIES_IN_A_BLOCK):
            block = row[offset : offset + _QUERIES_IN_A_BLOCK]
            of_first = reach.keys_of(block[0], row.stop)
            of_last = reach.keys_of(block[-1], row.stop)
            source = span
            while source != NO_PARENT and rows[source].stop > of_first.start:
                keys = range(max(rows[source].start, of_first.start), min(rows[source].stop, of_last.stop))
                all_see_all = of_last.start <= keys.start and keys.stop <= of_first.stop
                positions = None if all_see_all else (block, keys)
                tiles.append(Tile(tokens(span, block), tokens(source, keys), source == span, positions=positions))
                source = parents[source]
    return tiles


# The kernels.


# Not infinite: a query that sees no key of a tile must get a sum near zero, and not NaN.
_HIDDEN = -1e30

TileMask = Callable[[Tile], Tensor | None]
"""Which keys of a tile each of its queries sees: (queries, keys), or `None` if the tile needs no mask."""


class Kernel(Protocol):
    """Attention over all packed tokens. Tensors are (tokens, heads, size), and the log-sum-exp is (tokens, heads)."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]: ...


@dataclass(frozen=True)
class Scoring:
    """How products of queries and keys become weights."""

    scale: float
    cap: float | None = None
    dropout: float = 0.0
    seeds: Tensor | None = None
    """(1, heads, tokens), if there is dropout."""
    positions: Tensor | None = None
    """(tokens,): the tokens' positions in their examples, for dropout."""


@dataclass(frozen=True)
class Fused:
    """torch's flash kernel for the CPU, which never holds the scores."""

    mask: TileMask
    scale: float

    def forward(self, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, tile.is_causal, attn_mask=_bias(self.mask(tile), query), scale=self.scale
        )

    def backward(
        self, tile: Tile, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]:
        bias = _bias(self.mask(tile), query)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, query, key, value, output, log_sum, 0.0, tile.is_causal, attn_mask=bias, scale=self.scale
        )


@dataclass(frozen=True)
class WrittenOut:
    """Unfused attention in float32, for any device, and for soft-capping, dropout, or values sized unlike the keys."""

    mask: TileMask
    scoring: Scoring

    def forward(self, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._capped_scores(query, key)  # (1, heads, queries, keys)
        if (bias := _bias(self.mask(tile), scores)) is not None:
            scores += bias
        peak = scores.amax(-1, keepdim=True)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if (kept := self._kept(tile, weights)) is not None:
            weights *= kept
        return _by_group(weights, value).div_(total), (peak + total.log()).squeeze(-1)

    def backward(
        self, tile: Tile, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]:
        scale = self.scoring.scale
        cap = self.scoring.cap
        scores = self._capped_scores(query, key)
        slope = None if cap is None else 1 - (scores / cap).square_()
        if (bias := _bias(self.mask(tile), scores)) is not None:
            scores += bias
        weights = scores.sub_(log_sum.unsqueeze(-1)).exp_()
        kept = self._kept(tile, weights)
        gradient = upcast(gradient)

        grad_weights = _by_group(gradient, value.mT)
        if kept is not None:
            grad_weights *= kept
        grad_scores = grad_weights.sub_((gradient * output).sum(-1, keepdim=True)).mul_(weights)
        if slope is not None:
            grad_scores *= slope
        if kept is not None:
            weights *= kept

        groups = key.shape[1]
        grad_query = _by_group(grad_scores, key).mul_(scale)
        grad_key = (_stacked(grad_scores, groups).mT @ _stacked(upcast(query), groups)).mul_(scale)
        return grad_query, grad_key, _stacked(weights, groups).mT @ _stacked(gradient, groups)

    def _capped_scores(self, query: Tensor, key: Tensor) -> Tensor:
        scale = self.scoring.scale
        cap = self.scoring.cap
        if cap is None:
            return _by_group(upcast(query) * scale, key.mT)
        return _by_group(upcast(query) * (scale / cap), key.mT).tanh_().mul_(cap)

    def _kept(self, tile: Tile, weights: Tensor) -> Tensor | None:
        """Return the dropout mask of the tile's weights, scaled by 1 / (1 - rate)."""
        scoring = self.scoring
        if scoring.seeds is None or scoring.positions is None:
            return None
        kept = span_mask(scoring.seeds[..., tile.queries], scoring.positions[tile.keys], scoring.dropout)
        return kept.to(weights.dtype).mul_(1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0)


@dataclass(frozen=True)
class Tiled:
    """A `Kernel` that goes tile by tile, and adds up their results and gradients in float32."""

    kernel: Fused | WrittenOut
    tiles: list[Tile]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        upcast_dtype = torch.promote_types(query.dtype, torch.float32)
        output = query.new_empty(*query.shape[:2], value.shape[2], dtype=upcast_dtype)
        log_sum = query.new_empty(query.shape[:2], dtype=upcast_dtype)
        for tile in self.tiles:
            part, part_sum = self.kernel.forward(tile, _queries(query, tile), _keys(key, tile), _keys(value, tile))
            so_far = _queries(output, tile)
            sum_so_far = _queries(log_sum, tile)
            if tile.is_first:
                so_far.copy_(part)
                sum_so_far.copy_(part_sum)
            else:
                so_far.lerp_(upcast(part), (part_sum - sum_so_far).sigmoid_().unsqueeze(-1))
                sum_so_far.copy_(torch.logaddexp(sum_so_far, part_sum))
        return output, log_sum

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]:
        grad_query, grad_key, grad_value = (
            each.new_zeros(each.shape, dtype=log_sum.dtype) for each in (query, key, value)
        )
        for tile in self.tiles:
            inputs = (_queries(query, tile), _keys(key, tile), _keys(value, tile))
            results = (_queries(output, tile), _queries(log_sum, tile))
            parts = self.kernel.backward(tile, _queries(gradient, tile), *inputs, *results)
            totals = (_queries(grad_query, tile), _keys(grad_key, tile), _keys(grad_value, tile))
            for total, part in zip(totals, parts, strict=True):
                total += part
        return grad_query, grad_key, grad_value


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _bias(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """Turn a boolean mask into an additive one: (queries, keys)."""
    if mask is None:
        return None
    bias = like.new_full(mask.shape, _HIDDEN, dtype=torch.promote_types(like.dtype, torch.float32))
    return bias.masked_fill_(mask, 0.0)


def _queries(tensor: Tensor, tile: Tile) -> Tensor:
    """View the tile's queries, from (tokens, heads, ...) to (spans, heads, length, ...)."""
    return tensor[tile.queries].unflatten(0, (tile.count, -1)).transpose(1, 2)


def _keys(tensor: Tensor, tile: Tile) -> Tensor:
    return tensor[tile.keys].unflatten(0, (tile.count, -1)).transpose(1, 2)


def _stacked(tensor: Tensor, groups: int) -> Tensor:
    """Reshape (1, heads, length, size) to (1, groups, length * heads / groups, size)."""
    return tensor.reshape(1, groups, -1, tensor.shape[-1])


def _by_group(of_heads: Tensor, of_groups: Tensor) -> Tensor:
    """Multiply each query head's matrix by that of its key-value head, without repeating the latter."""
    product = _stacked(of_heads, of_groups.shape[1]) @ upcast(of_groups)
    return product.view(*of_heads.shape[:-1], -1)
