"""Which tokens of its own row a token attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Reach:
    is_causal: bool
    window: int | None = None
    """The greatest distance to a key."""
    chunk: int | None = None
    """A row is cut into pieces of this many tokens, which don't see each other."""

    def within(self, length: int) -> "Reach":
        """Without the limits that a row of this length doesn't meet."""
        window = self.window if self.window is not None and self.window < length - 1 else None
        chunk = self.chunk if self.chunk is not None and self.chunk < length else None
        return Reach(self.is_causal, window, chunk)

    @property
    def is_local(self) -> bool:
        return self.window is not None or self.chunk is not None

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """From positions (queries,) and (keys,) to (queries, keys)."""
        distance = queries[:, None] - keys
        allowed = distance >= 0 if self.is_causal else torch.ones_like(distance, dtype=torch.bool)
        if self.window is not None:
            allowed = allowed & (distance.abs() <= self.window)
        if self.chunk is not None:
            allowed = allowed & (queries[:, None] // self.chunk == keys // self.chunk)
        return allowed

    def keys_of(self, position: int, length: int) -> range:
        """The positions that a query sees, in a row of this length."""
        start = 0
        stop = position + 1 if self.is_causal else length
        if self.window is not None:
            start = max(start, position - self.window)
            stop = min(stop, position + self.window + 1)
        if self.chunk is not None:
            first = position - position % self.chunk
            start = max(start, first)
            stop = min(stop, first + self.chunk)
        return range(start, stop)
