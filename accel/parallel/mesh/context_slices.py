"""The `TokenSplit` of context parallelism: each rank has one of several equal slices, in the order of the ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.common.arithmetic import ceil_div
from accel.parallel.dropout.places import TokenPlaces, current_places, exchanged, placed
from accel.parallel.mesh.context_exchange import Sharers
from accel.parallel.spans.attention import span_attention
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.split import Attention, TokenSplit
from accel.parallel.spans.tree import Spans


class Slices(TokenSplit):
    def __init__(self, size: int) -> None:
        self.size = size
        self.sharers: Sharers | None = None
        """Without them, this rank has all tokens and sends nothing."""

    def __deepcopy__(self, memo: dict[int, Any]) -> TokenSplit:
        """A copy of the model is no part of the mesh."""
        return TokenSplit()

    def length(self, total: int) -> int:
        return ceil_div(total, self.size) * self.size

    def filled(self, whole: Tensor, fill: int = 0) -> Tensor:
        rows, length, *rest = whole.shape
        if self.sharers is None or length % self.size == 0:
            return whole
        return torch.cat([whole, whole.new_full((rows, self.length(length) - length, *rest), fill)], dim=1)

    def take(self, whole: Tensor, fill: int = 0) -> Tensor:
        return whole if self.sharers is None else self.sharers.slice_of(self.filled(whole, fill)).contiguous()

    def placing(self, tokens: Tensor) -> AbstractContextManager[Any]:
        if self.sharers is None:
            return super().placing(tokens)
        rows, length = tokens.shape
        whole = current_places() or TokenPlaces(torch.arange(rows, device=tokens.device)[:, None])
        positions = torch.arange(length, device=tokens.device)[None] if whole.positions is None else whole.positions
        return placed(TokenPlaces(self.take(whole.rows.expand(rows, length)), self.take(positions)))

    def gather(self, own: Tensor, length: int | None = None) -> Tensor:
        return own if self.sharers is None else self.sharers.gathered(own)[:, :length]

    def mix(self, function: Callable[[Tensor], Tensor], own: Tensor, length: int | None = None) -> Tensor:
        if self.sharers is None:
            return function(own)
        whole = self.sharers.lent(own)[:, :length]
        with placed(self._all_places(own.shape[0], length)):
            return self.take(function(whole))

    def sum(self, term: Tensor) -> Tensor:
        return term if self.sharers is None else self.sharers.summed(term)

    def around_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._around(attention, query, key, value, may_drop=True)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, reach: Reach, **options: Any) -> Tensor:
        if self.sharers is not None and options.get("sinks") is not None:
            options["sinks"] = options["sinks"].chunk(self.size)[self.sharers.rank]
        attention = partial(span_attention, spans=spans, reach=reach, **options)
        return self._around(attention, query, key, value, may_drop=bool(options.get("dropout")))

    def own_targets(self, places: Tensor, total: int) -> Tensor | None:
        if self.sharers is None:
            return None
        return (places // (total // self.size) == self.sharers.rank).nonzero().flatten()

    def score(
        self,
        function: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
        places: Tensor,
        labels: Tensor,
        total: int = 0,
        own_targets: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        if self.sharers is None:
            return function(places, labels)
        own = self.own_targets(places, total) if own_targets is None else own_targets
        assert own is not None
        # A rank without targets runs all the same, both ways: the others attend to its tokens.
        values = function(places[own] % (total // self.size), labels[own])
        terms = [value.new_zeros(len(places)).index_copy(0, own, value) if value.dim() else value for value in values]
        return tuple(map(self.sharers.summed, terms))

    def _around(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor, may_drop: bool) -> Tensor:
        if self.sharers is None:
            return attention(query, key, value)
        device_type = query.device.type
        if torch.is_autocast_enabled(device_type):  # attention would cast them, and they travel at half the size
            query, key, value = (tensor.to(torch.get_autocast_dtype(device_type)) for tensor in (query, key, value))
        places = self._all_places(query.shape[0]) if may_drop else None
        exchanged_inputs = self.sharers.tokens_to_heads(query, key, value)
        with exchanged(places, self.sharers.rank, self.size):
            attended = attention(*exchanged_inputs)
        return self.sharers.heads_to_tokens(attended)

    def _all_places(self, rows: int, length: int | None = None) -> TokenPlaces | None:
        """Collective. Where the tokens of all slices stand, for dropout."""
        own = current_places()
        if own is None or own.positions is None:
            return None
        tables = torch.broadcast_tensors(own.rows, own.positions.expand(rows, -1))
        return TokenPlaces(*self.gather(torch.stack(tables, dim=-1), length).unbind(-1))
