"""The seam at which a backend gives each of several ranks a slice of the tokens.

A model that can run so has a method `split_tokens`, by which it is handed a `TokenSplit`. It is still called with whole
rows, and still returns what belongs to whole rows. In between it works on its `take` of them, attends through
`around_attention`, and comes back by `gather` or `sum`. Whatever else mixes a row's tokens must `gather` them first.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from accel.parallel.spans.attention import span_attention
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tree import Spans

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values (rows, heads, length, size) to (rows, length, heads, size)."""


class TokenSplit:
    """As it stands, one rank has all tokens. A backend hands a subclass to the model's `split_tokens`."""

    def length(self, total: int) -> int:
        """How many tokens a row is filled up to, so that all slices are equally long."""
        return total

    def filled(self, whole: Tensor, fill: int = 0) -> Tensor:
        """(rows, length, ...), filled up on the right."""
        return whole

    def take(self, whole: Tensor, fill: int = 0) -> Tensor:
        """This rank's slice of (rows, length, ...), once that is `filled`."""
        return whole

    def placing(self, tokens: Tensor) -> AbstractContextManager[Any]:
        """Put this around the work on a slice of `tokens` (rows, length). It tells dropout which slice that is."""
        return nullcontext()

    def gather(self, own: Tensor, length: int | None = None) -> Tensor:
        """Collective. From the slices back to whole rows, cut to `length`. All ranks must do the same with them.

        If each goes on to `take` its own slice of the result, use `mix`.
        """
        return own

    def mix(self, function: Callable[[Tensor], Tensor], own: Tensor, length: int | None = None) -> Tensor:
        """Collective. This rank's slice of what `function` makes of whole rows, which every rank computes."""
        return function(own)

    def sum(self, term: Tensor) -> Tensor:
        """Collective. Over the slices."""
        return term

    def around_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Collective. From this rank's slice and to it, while `attention` sees some heads of whole, filled rows."""
        return attention(query, key, value)

    # For joined rows.

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, reach: Reach, **options: Any) -> Tensor:
        """`span_attention`, from this rank's slice and to it. The `spans` are of all tokens."""
        return span_attention(query, key, value, spans, reach, **options)

    def own_targets(self, places: Tensor, total: int) -> Tensor | None:
        """Which of the targets at `places` among `total` tokens are in this rank's slice; `None` for all.

        On a device this would wait, so it is found while the batch is packed.
        """
        return None

    def score(
        self,
        function: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
        places: Tensor,
        labels: Tensor,
        total: int = 0,
        own_targets: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Values for all targets, which stand at `places` among `total` joined tokens: one for each, or their sum.

        `function` runs the model, and is called once: with places in this rank's slice, and their labels.
        """
        return function(places, labels)
