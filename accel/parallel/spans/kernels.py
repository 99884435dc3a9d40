"""Attention over one tile, on the host. Tensors are (spans, heads, length, size); keys may have fewer heads.

The forward pass gives the tile's own result with the logarithm of its softmax's sum, by which tiles are merged. The
backward pass is given the merged result and sum, and so gives the tile's part of the whole gradient.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from accel.parallel.dropout.hashing import span_mask
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tiles import Tile

# Not infinite: a query that sees no key of a tile must get a sum near zero, and not NaN.
_HIDDEN = -1e30


@dataclass(frozen=True)
class Fused:
    """torch's flash kernel, which never holds the scores."""

    reach: Reach
    scale: float

    def forward(self, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, tile.is_causal, attn_mask=_mask(tile, self.reach, query), scale=self.scale
        )
        return output, log_sum

    def backward(
        self, tile: Tile, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]:
        mask = _mask(tile, self.reach, query)
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, query, key, value, output, log_sum, 0.0, tile.is_causal, attn_mask=mask, scale=self.scale
        )
        return tuple(gradients)


@dataclass(frozen=True)
class WrittenOut:
    """For what the flash kernel lacks: a cap, dropout, and values of another size than the keys."""

    reach: Reach
    scale: float
    cap: float | None
    dropout: float
    seeds: Tensor | None
    """(1, heads, tokens)"""
    positions: Tensor | None
    """(tokens,): as dropout counts them."""

    def forward(self, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._capped_scores(query, key)  # (1, heads, queries, keys)
        if (mask := _mask(tile, self.reach, scores)) is not None:
            scores += mask
        peak = scores.amax(-1, keepdim=True)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if (kept := self._kept(tile, weights)) is not None:
            weights *= kept
        return _by_group(weights, value).div_(total), (peak + total.log()).squeeze(-1)

    def backward(
        self, tile: Tile, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]:
        scores = self._capped_scores(query, key)
        slope = None if self.cap is None else 1 - (scores / self.cap).square_()
        if (mask := _mask(tile, self.reach, scores)) is not None:
            scores += mask
        weights = scores.sub_(log_sum.unsqueeze(-1)).exp_()
        kept = self._kept(tile, weights)
        gradient = widened(gradient)

        of_weights = _by_group(gradient, value.mT)
        if kept is not None:
            of_weights *= kept
        of_scores = of_weights.sub_((gradient * output).sum(-1, keepdim=True)).mul_(weights)
        if slope is not None:
            of_scores *= slope
        if kept is not None:
            weights *= kept

        groups = key.shape[1]
        of_query = _by_group(of_scores, key).mul_(self.scale)
        of_key = (_stacked(of_scores, groups).mT @ _stacked(widened(query), groups)).mul_(self.scale)
        return of_query, of_key, _stacked(weights, groups).mT @ _stacked(gradient, groups)

    def _capped_scores(self, query: Tensor, key: Tensor) -> Tensor:
        if self.cap is None:
            return _by_group(widened(query) * self.scale, key.mT)
        return _by_group(widened(query) * (self.scale / self.cap), key.mT).tanh_().mul_(self.cap)

    def _kept(self, tile: Tile, weights: Tensor) -> Tensor | None:
        """What dropout multiplies the weights by."""
        if self.seeds is None or self.positions is None:
            return None
        kept = span_mask(self.seeds[..., tile.queries], self.positions[tile.keys], self.dropout)
        return kept.to(weights.dtype).mul_(1 / (1 - self.dropout) if self.dropout < 1 else 0)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _mask(tile: Tile, reach: Reach, like: Tensor) -> Tensor | None:
    """To be added to the scores: (queries, keys)."""
    if tile.positions is None:
        return None
    queries, keys = (torch.arange(run.start, run.stop, device=like.device) for run in tile.positions)
    mask = like.new_full((len(queries), len(keys)), _HIDDEN, dtype=torch.promote_types(like.dtype, torch.float32))
    return mask.masked_fill_(reach.allows(queries, keys), 0.0)


def _stacked(tensor: Tensor, groups: int) -> Tensor:
    """From (1, heads, length, size) to (1, groups, length * heads / groups, size)."""
    return tensor.reshape(1, groups, -1, tensor.shape[-1])


def _by_group(of_heads: Tensor, of_groups: Tensor) -> Tensor:
    """The product of each head's matrix with its group's, which is not repeated for it."""
    product = _stacked(of_heads, of_groups.shape[1]) @ widened(of_groups)
    return product.view(*of_heads.shape[:-1], -1)
