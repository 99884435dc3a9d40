"""Where the activations that a model now sees stand in their examples.

A mask is a function of an element's example and of its coordinates in that example. In a plain batch these are its
indices. Whoever rearranges activations, by joining or stacking rows or by giving a rank a slice, says here what they
are instead. Saying so costs next to nothing, and does no harm where dropout is off or is not portable.

The state is a plain object, which `torch.compile` can read and a `ContextVar` is not. Recomputation restores it.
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
    """For the (rows, length) that the model now sees. Both are integer tensors on the device of the activations."""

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
    """For a whole forward pass, which starts with all features, wherever the last one ended."""
    return _arranged(arrangement.tokens, 0)


def as_now() -> Callable[[], AbstractContextManager[None]]:
    """What makes a context in which all stands where it does now, for code that will be run again."""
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
    """Say once that from the output of a `colwise` layer to that of a `rowwise` one, this rank has only its `part`.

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
