"""`TokenSplit`, through which a model gives each of several ranks a slice of its tokens (context parallelism).

A model that supports it has a method `split_tokens`, which receives a `TokenSplit`. The model is still called with
whole rows, and still returns results for whole rows. In between it works on the slice that `take` gives, attends
through `around_attention`, and comes back by `gather` or `sum`. Whatever else mixes a row's tokens must `gather` them
first.

All ranks end with the same loss, and their parameters' gradients are averaged. So a gradient that goes back from a
whole tensor into the slices is multiplied by the number of ranks.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel.common import devices
from accel.common.arithmetic import ceil_div
from accel.common.errors import ConfigurationError
from accel.kernels.spans import AttentionWindow, Spans
from accel.parallel.collectives import Peers, with_gradient
from accel.parallel.dropout.places import TokenPlaces, current_places, exchanged, placed
from accel.parallel.spans.attention import span_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values (rows, heads, length, size) to (rows, length, heads, size)."""


class TokenSplit:
    """A division of each row among `size` ranks. `TokenSplit()` divides nothing."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self.peers: Peers | None = None
        """The context-parallel group. Without one, this rank has all tokens and sends nothing."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "TokenSplit":
        """A copy of the model is no part of the mesh."""
        return TokenSplit()

    def length(self, total: int) -> int:
        """Return the length that a row of `total` tokens is padded to, so that all slices are equally long."""
        return ceil_div(total, self.size) * self.size

    def filled(self, whole: Tensor, fill: int = 0) -> Tensor:
        """Pad (rows, length, ...) on the right, so that all slices are equally long."""
        if self.peers is None or whole.shape[1] % self.size == 0:
            return whole
        rows, length, *rest = whole.shape
        return torch.cat([whole, whole.new_full((rows, self.length(length) - length, *rest), fill)], dim=1)

    def take(self, whole: Tensor, fill: int = 0) -> Tensor:
        """Return this rank's slice of (rows, length, ...), after padding by `filled`."""
        return whole if self.peers is None else _own_slice(self.peers, self.filled(whole, fill)).contiguous()

    def placing(self, tokens: Tensor) -> AbstractContextManager[Any]:
        """Put this around the work on a slice of `tokens` (rows, length). It tells dropout which slice that is."""
        if self.peers is None:
            return nullcontext()
        rows, length = tokens.shape
        whole = current_places() or TokenPlaces(torch.arange(rows, device=tokens.device)[:, None])
        positions = torch.arange(length, device=tokens.device)[None] if whole.positions is None else whole.positions
        return placed(TokenPlaces(self.take(whole.rows.expand(rows, length)), self.take(positions)))

    def gather(self, own: Tensor, length: int | None = None) -> Tensor:
        """Collective. All-gather the slices into whole rows, cut to `length`. All ranks must do the same with them.

        If each goes on to `take` its own slice of the result, use `mix`.
        """
        if (peers := self.peers) is None:
            return own
        return _whole_rows(peers, own, lambda gradient: _own_slice(peers, gradient) * peers.size)[:, :length]

    def mix(self, function: Callable[[Tensor], Tensor], own: Tensor, length: int | None = None) -> Tensor:
        """Collective. Apply `function` to whole rows on every rank, and return this rank's slice of the result."""
        if (peers := self.peers) is None:
            return function(own)
        # Each rank makes its own use of the whole rows, so their gradients are summed.
        whole = _whole_rows(peers, own, lambda gradient: _own_slice(peers, peers.all_reduce(gradient)))[:, :length]
        with placed(self._all_places(own.shape[0], length)):
            return self.take(function(whole))

    def sum(self, term: Tensor) -> Tensor:
        """Collective. Sum `term` over the ranks that hold the slices."""
        if self.peers is None:
            return term
        return with_gradient(term, self.peers.all_reduce, lambda gradient: gradient * self.size)

    def around_attention(
        self, attention: Attention, query: Tensor, key: Tensor, value: Tensor, may_drop: bool = True
    ) -> Tensor:
        """Collective. Take and return this rank's slice, while `attention` sees some heads of whole, padded rows.

        `may_drop=False` says that it has no dropout, which saves all-gathering the tokens' positions.
        """
        if self.peers is None:
            return attention(query, key, value)
        if dtype := devices.autocast_dtype(query.device):  # attention would cast them, and they travel at half the size
            query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        places = self._all_places(query.shape[0]) if may_drop else None
        exchanged_inputs = _tokens_to_heads(self.peers, query, key, value)
        with exchanged(places, self.peers.rank, self.size):
            attended = attention(*exchanged_inputs)
        return _heads_to_tokens(self.peers, attended)

    def _all_places(self, rows: int, length: int | None = None) -> TokenPlaces | None:
        """Collective. All-gather the example and position of every slice's tokens, for dropout."""
        own = current_places()
        if own is None or own.positions is None:
            return None
        tables = torch.broadcast_tensors(own.rows, own.positions.expand(rows, -1))
        return TokenPlaces(*self.gather(torch.stack(tables, dim=-1), length).unbind(-1))

    # For packed sequences.

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, reach: AttentionWindow, **options: Any
    ) -> Tensor:
        """Run `span_attention`, taking and returning this rank's slice. The `spans` are of all tokens."""
        if self.peers is None:
            return span_attention(query, key, value, spans, reach, **options)
        if options.get("sinks") is not None:
            options["sinks"] = options["sinks"].chunk(self.size)[self.peers.rank]
        attention = partial(span_attention, spans=spans, reach=reach, **options)
        return self.around_attention(attention, query, key, value, may_drop=bool(options.get("dropout")))

    def own_targets(self, places: Tensor, total: int) -> Tensor | None:
        """Return the indices of the targets, at `places` among `total` tokens, in this rank's slice; `None` for all.

        On a device this would synchronise with the host, so it is computed while the batch is packed.
        """
        if self.peers is None:
            return None
        return (places // (total // self.size) == self.peers.rank).nonzero().flatten()

    def score(
        self,
        function: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
        places: Tensor,
        labels: Tensor,
        total: int = 0,
        own_targets: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Score all targets, which are at `places` among `total` packed tokens: a value for each, or their sum.

        `function` runs the model, and is called once: with places in this rank's slice, and their labels.
        """
        if self.peers is None:
            return function(places, labels)
        own = self.own_targets(places, total) if own_targets is None else own_targets
        assert own is not None
        # A rank without targets runs all the same, both ways: the others attend to its tokens.
        values = function(places[own] % (total // self.size), labels[own])
        terms = [value.new_zeros(len(places)).index_copy(0, own, value) if value.dim() else value for value in values]
        return tuple(map(self.sum, terms))


def _own_slice(peers: Peers, whole: Tensor) -> Tensor:
    length = whole.shape[1] // peers.size
    return whole.narrow(1, peers.rank * length, length)


def _whole_rows(peers: Peers, own: Tensor, back: Callable[[Tensor], Tensor]) -> Tensor:
    """All-gather (rows, slice, ...) into (rows, length, ...). `back` gives the slice's gradient from the whole one."""
    return with_gradient(own, lambda own: torch.cat(peers.all_gather(own), dim=1), back)


# Each rank has a slice of the tokens, and all heads. Around attention they exchange one for the other, so that each has
# all tokens of some heads (Ulysses: Jacobs et al., 2023, https://arxiv.org/abs/2309.14509). Attention is then the plain
# one, whatever its mask, and the ranks have equal work in it.


def _tokens_to_heads(peers: Peers, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Exchange each from (rows, heads, slice, width) to (rows, heads / ranks, length, width), in one all-to-all."""
    if query.shape[1] % peers.size:
        raise ConfigurationError(
            f"context_parallel ({peers.size}) must divide the {query.shape[1]} heads that a layer has on a rank."
        )
    tensors = [query, _for_each_rank(key, peers.size), _for_each_rank(value, peers.size)]
    # (ranks, slice, rows, heads / ranks * width): what arrives, slice after slice, is then in the row's order.
    parts = [tensor.unflatten(1, (peers.size, -1)).permute(1, 3, 0, 2, 4).flatten(3) for tensor in tensors]
    arrived = _all_to_all(peers, torch.cat(parts, dim=-1)).flatten(0, 1)  # (length, rows, features)
    pieces = arrived.split([part.shape[-1] for part in parts], dim=-1)
    return [
        piece.unflatten(-1, (-1, tensor.shape[-1])).permute(1, 2, 0, 3)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]


def _heads_to_tokens(peers: Peers, attended: Tensor) -> Tensor:
    """Exchange (rows, length, heads / ranks, width) back to (rows, slice, heads, width)."""
    parts = attended.transpose(0, 1).unflatten(0, (peers.size, -1))  # (ranks, slice, rows, heads / ranks, width)
    return _all_to_all(peers, parts).permute(2, 1, 0, 3, 4).flatten(2, 3).contiguous()


def _for_each_rank(grouped: Tensor, ranks: int) -> Tensor:
    """Repeat each key or value head whose query heads go to several ranks (grouped-query attention)."""
    copies = ranks // math.gcd(grouped.shape[1], ranks)
    return grouped if copies == 1 else grouped[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2)


def _all_to_all(peers: Peers, parts: Tensor) -> Tensor:
    """Make rank `i`'s `parts[j]` rank `j`'s `parts[i]`. The gradient goes back the same way."""

    def swap(outgoing: Tensor) -> Tensor:
        arrived = outgoing.new_empty(outgoing.shape)
        dist.all_to_all_single(arrived, outgoing.contiguous(), group=peers.group)
        return arrived

    return with_gradient(parts, swap, swap)
