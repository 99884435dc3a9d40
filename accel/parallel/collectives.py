"""The collectives of tensor, context and expert parallelism, with their gradients.

A tensor is *whole* (DTensor's `Replicate`) if all the ranks hold the same one, and then so is its gradient: every rank
goes on to compute the same loss. Otherwise each rank holds a *part* (`Shard`) of its last dimension, cut as
`torch.chunk` cuts, or a *term* (`Partial`) of a sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from accel.checkpoint.tensors import FlatRange, even_share
from accel.parallel.rank_mesh import Axis, RankMesh

Change = Callable[[torch.Tensor], torch.Tensor]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forth: Change, back: Change) -> torch.Tensor:
        ctx.back = back
        return forth(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.back(gradient), None, None


@torch.compiler.disable
def with_gradient(tensor: torch.Tensor, forth: Change, back: Change) -> torch.Tensor:
    """Apply `forth` to the tensor in the forward pass, and `back` to its gradient in the backward pass."""
    return _WithGradient.apply(tensor, forth, back)


def scaled_gradient(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    return with_gradient(tensor, _same, lambda gradient: gradient * factor)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_as(tensor)


@dataclass(frozen=True)
class Peers:
    """A tensor-, context- or expert-parallel group. Its operations are collective, forward or backward."""

    group: dist.ProcessGroup
    rank: int
    size: int

    @staticmethod
    def along(mesh: RankMesh, *axes: Axis) -> "Peers":
        """Collective."""
        return Peers(mesh.process_group(*axes), mesh.index(*axes), mesh.count(*axes))

    def share_of(self, total: int) -> FlatRange:
        return even_share(total, self.rank, self.size)

    def all_reduce(self, term: torch.Tensor) -> torch.Tensor:
        """Return the sum of the ranks' tensors, outside autograd."""
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Return every rank's tensor, outside autograd. All have one shape."""
        parts = list(own.new_empty(self.size, *own.shape))
        dist.all_gather(parts, own.contiguous(), group=self.group)
        return parts

    def summed(self, term: torch.Tensor) -> torch.Tensor:
        """All-reduce the ranks' terms into their whole sum. The gradient passes through."""
        return with_gradient(term, self.all_reduce, _same)

    def shared(self, whole: torch.Tensor) -> torch.Tensor:
        """Pass on a whole tensor of which each rank makes its own use, and all-reduce its gradient."""
        return with_gradient(whole, _same, self.all_reduce) if whole.requires_grad else whole

    def once(self, whole: torch.Tensor) -> torch.Tensor:
        """Turn a whole tensor into a term: itself on the first rank, and zero on the others."""
        return whole if self.rank == 0 else with_gradient(whole, torch.zeros_like, _same)

    def gathered(self, part: torch.Tensor, total: int) -> torch.Tensor:
        """All-gather the parts into the whole, whose last dimension is `total` long."""
        return with_gradient(part, partial(self._gather, total=total), self._slice)

    def sliced(self, whole: torch.Tensor) -> torch.Tensor:
        """Take this rank's part of a whole tensor. The gradient is all-gathered."""
        return with_gradient(whole, self._slice, partial(self._gather, total=whole.shape[-1]))

    def regrouped(self, part: torch.Tensor, blocks: int) -> torch.Tensor:
        """Turn a part of several concatenated blocks, such as fused QKV, into a part of each block (all-to-all)."""
        # The whole is cut into `blocks * size` pieces. A rank has `blocks` in a row, and wants every `size`-th.
        held = range(self.rank * blocks, (self.rank + 1) * blocks)
        wanted = range(self.rank, self.size * blocks, self.size)
        takers = [piece % self.size for piece in held]
        givers = [piece // blocks for piece in wanted]
        forth = partial(self._exchange, to=takers, sources=givers)
        back = partial(self._exchange, to=givers, sources=takers)
        return with_gradient(part, forth, back)

    def _slice(self, whole: torch.Tensor) -> torch.Tensor:
        share = self.share_of(whole.shape[-1])
        return whole[..., share.start : share.stop].clone(memory_format=torch.contiguous_format)

    def _gather(self, part: torch.Tensor, total: int) -> torch.Tensor:
        widths = [even_share(total, rank, self.size).numel for rank in range(self.size)]
        parts = self.all_gather(F.pad(part, (0, widths[0] - part.shape[-1])))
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
    """Return the list's indices sorted by rank: the order in which the all-to-all carries their pieces."""
    return sorted(range(len(ranks)), key=ranks.__getitem__)
