"""The seam at which a backend gives each of several ranks a slice of the joined tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from accel.parallel.spans.attention import span_attention
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tree import Spans


class TokenSplit:
    """As it stands, one rank has all tokens. A backend hands a subclass to the model's `split_tokens`."""

    def length(self, total: int) -> int:
        """How many tokens the joined rows are filled up to."""
        return total

    def take(self, joined: Tensor) -> Tensor:
        """This rank's slice of (1, tokens, ...)."""
        return joined

    def gather(self, own: Tensor) -> Tensor:
        """From each rank's slice back to (1, tokens, ...)."""
        return own

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, reach: Reach, **options: Any) -> Tensor:
        """`span_attention`, from this rank's slice and to it. The `spans` are of all tokens."""
        return span_attention(query, key, value, spans, reach, **options)

    def score(
        self, function: Callable[[Tensor, Tensor], tuple[Tensor, ...]], places: Tensor, labels: Tensor
    ) -> tuple[Tensor, ...]:
        """Values for all targets, which stand at `places` among the joined tokens.

        `function` runs the model, and must be called once: with places in this rank's slice, and their labels.
        """
        return function(places, labels)
