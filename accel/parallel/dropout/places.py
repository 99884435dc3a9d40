"""Which example and position each of the model's current activations belongs to.

A mask is a function of an element's example and of its coordinates in that example. In a plain batch these are its
indices. Code that rearranges activations, by packing or stacking rows or by giving a rank a slice, declares here what
they are instead. That costs next to nothing, and does no harm where dropout is off or is not portable.

The state is a plain object, because `torch.compile` can't read a `ContextVar`. Recomputation restores it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class TokenPlaces:
    """The example and position of each token of the current (rows, length), as integers on the activations' device."""

    rows: torch.Tensor
    """Each token's index in `running_keys()`: (rows, length), or (rows, 1) if a row is of one example."""
    positions: torch.Tensor | None = None
    """Each token's position in its example: (rows, length) or (1, length). `None` if that is its index."""


class Arrangement:
    def __init__(self) -> None:
        self.tokens: TokenPlaces | None = None
        """`None` for a plain batch."""
        self.part = 0
        """Which of several equal parts this rank has: of the heads in attention, and elsewhere of the features."""


arrangement = Arrangement()


def current_places() -> TokenPlaces | None:
    return arrangement.tokens


def placed(tokens: TokenPlaces | None) -> AbstractContextManager[None]:
    """Put this around the call of a model whose tokens are rearranged. It replaces any outer one."""
    return _arranged(tokens, arrangement.part)


def exchanged(tokens: TokenPlaces | None, part: int, parts: int) -> AbstractContextManager[None]:
    """Put this around attention over `tokens`, for one of `parts` equal parts of the heads that the rank had."""
    return _arranged(tokens, arrangement.part * parts + part)


def unsplit() -> AbstractContextManager[None]:
    """Reset `part` to 0 for a whole forward pass, which starts with all features, wherever the last one ended."""
    return _arranged(arrangement.tokens, 0)


def as_now() -> Callable[[], AbstractContextManager[None]]:
    """Return a factory of contexts that restore the current arrangement, for recomputation."""
    return partial(_arranged, arrangement.tokens, arrangement.part)


@contextmanager
def _arranged(tokens: TokenPlaces | None, part: int) -> Iterator[None]:
    outer_tokens = arrangement.tokens
    outer_part = arrangement.part
    arrangement.tokens = tokens
    arrangement.part = part
    try:
        yield
    finally:
        arrangement.tokens = outer_tokens
        arrangement.part = outer_part


def split_between(colwise: Iterable[nn.Module], rowwise: Iterable[nn.Module], part: int) -> None:
    """Declare that from the output of a `colwise` layer to that of a `rowwise` one, this rank has only its `part`.

    The parts are equally large. Of a layer with an adapter, give the outer module, which holds the adapter's dropout.
    Leave out a layer that gathers its output, or that splits its input itself.
    """
    for layer in colwise:
        layer.register_forward_pre_hook(partial(_set_part, 0))
        layer.register_forward_hook(partial(_set_part, part))
    for layer in rowwise:
        layer.register_forward_pre_hook(partial(_set_part, part))
        layer.register_forward_hook(partial(_set_part, 0))


def _set_part(part: int, *_: Any) -> None:
    arrangement.part = part
