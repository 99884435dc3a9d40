"""What the ranks that share a row send each other, with the gradients.

Each rank has a slice of the tokens, and all heads. Around attention they exchange one for the other, so that each has
all tokens of some heads (Ulysses: Jacobs et al., 2023, https://arxiv.org/abs/2309.14509). Attention is then the plain
one, whatever its mask, and the ranks have equal work in it.

All ranks end with the same loss, and their parameters' gradients are averaged. So a gradient that goes back from a
whole tensor into the slices is multiplied by the number of ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel.common.errors import ConfigurationError


@dataclass(frozen=True)
class Sharers:
    """The ranks that share a row. What they call is collective, in the backward pass too."""

    group: dist.ProcessGroup
    rank: int
    size: int

    def tokens_to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each from (rows, heads, slice, width) to (rows, heads / ranks, length, width), in one message."""
        if query.shape[1] % self.size:
            raise ConfigurationError(
                f"context_parallel ({self.size}) must divide the {query.shape[1]} heads that a layer has on a rank."
            )
        tensors = [query, self._for_each_rank(key), self._for_each_rank(value)]
        # (ranks, slice, rows, heads / ranks * width): what arrives, slice after slice, is then in the row's order.
        parts = [tensor.unflatten(1, (self.size, -1)).permute(1, 3, 0, 2, 4).flatten(3) for tensor in tensors]
        arrived = self._swapped(torch.cat(parts, dim=-1)).flatten(0, 1)  # (length, rows, features)
        pieces = arrived.split([part.shape[-1] for part in parts], dim=-1)
        return [
            piece.unflatten(-1, (-1, tensor.shape[-1])).permute(1, 2, 0, 3)
            for piece, tensor in zip(pieces, tensors, strict=True)
        ]

    def heads_to_tokens(self, attended: Tensor) -> Tensor:
        """From (rows, length, heads / ranks, width) to (rows, slice, heads, width)."""
        parts = attended.transpose(0, 1).unflatten(0, (self.size, -1))  # (ranks, slice, rows, heads / ranks, width)
        return self._swapped(parts).permute(2, 1, 0, 3, 4).flatten(2, 3).contiguous()

    def summed(self, term: Tensor) -> Tensor:
        return _send(term, self._sum, lambda gradient: gradient * self.size)

    def gathered(self, own: Tensor) -> Tensor:
        """From (rows, slice, ...) to (rows, length, ...), of which all ranks make the same use."""
        return _send(own, self._gather, lambda gradient: self.slice_of(gradient) * self.size)

    def lent(self, own: Tensor) -> Tensor:
        """The same, where each rank makes its own use of it."""
        return _send(own, self._gather, lambda gradient: self.slice_of(self._sum(gradient)))

    def slice_of(self, whole: Tensor) -> Tensor:
        length = whole.shape[1] // self.size
        return whole.narrow(1, self.rank * length, length)

    def _for_each_rank(self, grouped: Tensor) -> Tensor:
        """A head of keys or values whose queries go to several ranks is repeated."""
        copies = self.size // math.gcd(grouped.shape[1], self.size)
        return grouped if copies == 1 else grouped[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2)

    def _swapped(self, parts: Tensor) -> Tensor:
        """Rank `i`'s `parts[j]` becomes rank `j`'s `parts[i]`."""
        return _send(parts, self._swap, self._swap)

    def _swap(self, parts: Tensor) -> Tensor:
        arrived = parts.new_empty(parts.shape)
        dist.all_to_all_single(arrived, parts.contiguous(), group=self.group)
        return arrived

    def _sum(self, term: Tensor) -> Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _gather(self, own: Tensor) -> Tensor:
        slices = own.new_empty(self.size, *own.shape)
        dist.all_gather(list(slices), own.contiguous(), group=self.group)
        return torch.cat(list(slices), dim=1)


class _Sending(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, forth: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return forth(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


@torch.compiler.disable
def _send(tensor: Tensor, forth: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
    sent: Tensor = _Sending.apply(tensor, forth, back)
    return sent
