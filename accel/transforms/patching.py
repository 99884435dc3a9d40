"""The one way in which accel changes what a module computes: a patch around its `forward`.

A patch leaves the module's class, parameters and names as they are. Each has a place in `Patch`, so the nesting is the
same whenever it is applied. torch's forward hooks run outside all patches, and not again when a block is recomputed.
accel uses them only to mark that a call begins or ends, and to rearrange its arguments.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

Forward = Callable[..., Any]
Wrap = Callable[[Forward], Forward]

_PATCHES = "_accel_patches"


class Patch(IntEnum):
    """From the innermost to the outermost."""

    ORIGINAL = auto()
    """The `forward` that the module had."""
    WEIGHTS = auto()
    """Takes the original's place, for LoRA, experts and frozen weights in half precision."""
    WEIGHT_GRADIENTS = auto()
    """Lets a zero-bubble schedule defer a linear layer's weight gradient."""
    BATCH_STATISTICS = auto()
    EXPERT_PARALLEL = auto()
    TENSOR_PARALLEL = auto()
    COMPILE = auto()
    RECOMPUTE = auto()
    FSDP = auto()
    """Autocast for weights that are gathered in half precision, and copies of outputs that are views."""
    SUBSTITUTE = auto()
    """Other code for one call, such as the chunked head."""
    STAGE = auto()
    PROBE = auto()


class _Applied(NamedTuple):
    place: Patch
    wrap: Wrap | None
    forward: Forward
    """This patch around all those within it."""


def patch_forward(module: nn.Module, place: Patch, wrap: Wrap) -> None:
    """Put `wrap(inner forward)` at its place, around any earlier patch of the same place."""
    applied = _applied_to(module)
    chain = [patch for patch in applied if patch.place <= place]
    for patch in [_Applied(place, wrap, module.forward), *applied[len(chain) :]]:
        assert patch.wrap is not None
        chain.append(patch._replace(forward=patch.wrap(chain[-1].forward)))
    vars(module).update({_PATCHES: tuple(chain), "forward": chain[-1].forward})


def replace_forward(module: nn.Module, function: Forward) -> None:
    """Run `function(module, ...)` in the place of the class's `forward`."""
    patch_forward(module, Patch.WEIGHTS, partial(_as_method, function, module))


@contextmanager
def patched(module: nn.Module, place: Patch, wrap: Wrap) -> Iterator[None]:
    """Apply a patch for the duration of the context."""
    attributes = vars(module)
    before = {key: attributes[key] for key in (_PATCHES, "forward") if key in attributes}
    patch_forward(module, place, wrap)
    try:
        yield
    finally:
        remove_patches(module)
        attributes.update(before)


def is_patched(module: nn.Module, below: Patch) -> bool:
    """Return whether anything but the class's own `forward` runs within that place."""
    inner = [patch for patch in _applied_to(module) if patch.place < below][-1]
    return getattr(inner.forward, "__func__", None) is not type(module).forward


def remove_patches(module: nn.Module) -> None:
    for key in (_PATCHES, "forward"):
        vars(module).pop(key, None)


def _applied_to(module: nn.Module) -> tuple[_Applied, ...]:
    """If other code has replaced `forward` since the last patch, that counts as the original."""
    applied: tuple[_Applied, ...] = vars(module).get(_PATCHES, ())
    if applied and applied[-1].forward == module.forward:
        return applied
    return (_Applied(Patch.ORIGINAL, None, module.forward),)


def _as_method(function: Forward, module: nn.Module, unused: Forward) -> Forward:
    """`torch.compile` tells `partial`s apart by identity, and would compile each block anew."""
    return MethodType(function, module)


# Blocks, which are what is compiled, recomputed and all-gathered.


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that have parameters and sit in a container with others of their class."""
    return list(dict.fromkeys(_blocks_in(model)))


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    classes = Counter(map(type, module.children()))
    for child in module.children():
        if is_list and is_callable(child) and classes[type(child)] > 1 and has_parameters(child):
            yield child
        else:
            yield from _blocks_in(child)
