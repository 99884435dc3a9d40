"""The collectives of tensor parallelism, with their gradients.

A tensor is *whole* if all the ranks hold the same one, and then so is its gradient: every rank goes on to compute the
same loss. Otherwise each rank holds a *part* of its last dimension, cut as `torch.chunk` cuts, or a *term* of a sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from accel.checkpoint.regions import FlatRange, even_share

Change = Callable[[torch.Tensor], torch.Tensor]


class _Dual(torch.autograd.Function):
    """One change on the way forward, and another on the way back."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forth: Change, back: Change) -> torch.Tensor:
        ctx.back = back
        return forth(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.back(gradient), None, None


def _dual(tensor: torch.Tensor, forth: Change, back: Change) -> torch.Tensor:
    result: torch.Tensor = _Dual.apply(tensor, forth, back)
    return result


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_as(tensor)


@dataclass(frozen=True)
class Peers:
    """The ranks that compute a layer together. What they call is collective, in one pass or the other."""

    group: dist.ProcessGroup
    rank: int
    size: int

    @staticmethod
    def of(group: dist.ProcessGroup) -> "Peers":
        return Peers(group, dist.get_rank(group), dist.get_world_size(group))

    def share_of(self, total: int) -> FlatRange:
        return even_share(total, self.rank, self.size)

    def summed(self, term: torch.Tensor) -> torch.Tensor:
        """From terms to their whole sum."""
        return _dual(term, self._sum, _same)

    def shared(self, whole: torch.Tensor) -> torch.Tensor:
        """A whole tensor of which each rank makes its own use, so that its gradient is the sum of theirs."""
        return _dual(whole, _same, self._sum) if whole.requires_grad else whole

    def once(self, whole: torch.Tensor) -> torch.Tensor:
        """A whole tensor as a term: itself on the first rank, and zero on the others."""
        return whole if self.rank == 0 else _dual(whole, torch.zeros_like, _same)

    def gathered(self, part: torch.Tensor, total: int) -> torch.Tensor:
        """From parts to the whole, whose last dimension is `total` long."""
        return _dual(part, partial(self._gather, total=total), self._slice)

    def sliced(self, whole: torch.Tensor) -> torch.Tensor:
        """From the whole to this rank's part."""
        return _dual(whole, self._slice, partial(self._gather, total=whole.shape[-1]))

    def regrouped(self, part: torch.Tensor, blocks: int) -> torch.Tensor:
        """From a part of several blocks that lie end to end, such as queries, keys and values, to a part of each."""
        # The whole is cut into `blocks * size` pieces. A rank has `blocks` in a row, and wants every `size`-th.
        held = range(self.rank * blocks, (self.rank + 1) * blocks)
        wanted = range(self.rank, self.size * blocks, self.size)
        takers = [piece % self.size for piece in held]
        givers = [piece // blocks for piece in wanted]
        forth = partial(self._exchange, to=takers, sources=givers)
        back = partial(self._exchange, to=givers, sources=takers)
        return _dual(part, forth, back)

    def _sum(self, term: torch.Tensor) -> torch.Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _slice(self, whole: torch.Tensor) -> torch.Tensor:
        share = self.share_of(whole.shape[-1])
        return whole[..., share.start : share.stop].clone(memory_format=torch.contiguous_format)

    def _gather(self, part: torch.Tensor, total: int) -> torch.Tensor:
        widths = [even_share(total, rank, self.size).numel for rank in range(self.size)]
        padded = F.pad(part, (0, widths[0] - part.shape[-1])).contiguous()  # a gather takes equal parts
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=self.group)
        return torch.cat([theirs[..., :width] for theirs, width in zip(parts, widths, strict=True)], dim=-1)

    def _exchange(self, part: torch.Tensor, to: list[int], sources: list[int]) -> torch.Tensor:
        """Send each piece of the last dimension to its rank, and lay out one from each of the sources."""
        pieces = part.chunk(len(to), dim=-1)
        outgoing = torch.stack([pieces[place] for place in _by_rank(to)])  # (pieces, ..., piece_width)
        incoming = torch.empty_like(outgoing)
        counts_in = [sources.count(rank) for rank in range(self.size)]
        counts_out = [to.count(rank) for rank in range(self.size)]
        dist.all_to_all_single(incoming, outgoing, counts_in, counts_out, group=self.group)
        by_place = dict(zip(_by_rank(sources), incoming, strict=True))
        return torch.cat([by_place[place] for place in range(len(sources))], dim=-1)


def _by_rank(ranks: list[int]) -> list[int]:
    """The places of the list, in the order in which their pieces travel."""
    return sorted(range(len(ranks)), key=ranks.__getitem__)
