"""Putting the stand-ins in the place of torch's dropout, for a forward pass and for any part of it that is repeated.

A function mode sees each call of torch. Recomputation happens in the backward pass, when the mode is gone and, on a
device, in another thread. So while a pass runs, whatever is given to `torch.utils.checkpoint` is wrapped in a function
that brings back the mode, the counts of draws, the keys and the places as they were.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.overrides import TorchFunctionMode

from accel.parallel.dropout.attention import ATTENTIONS
from accel.parallel.dropout.functional import DROPOUTS
from accel.parallel.dropout.gathers import follow, gather_of, mark
from accel.parallel.dropout.passes import Pass, current
from accel.parallel.dropout.places import as_now
from accel.parallel.microbatches import running, running_keys

_STAND_INS = DROPOUTS | ATTENTIONS

_checkpointing: Any = torch.utils.checkpoint
_REENTRANT = _checkpointing.CheckpointFunction
_NOT_REENTRANT = _checkpointing._checkpoint_without_reentrant_generator


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _STAND_INS[function](*args, **kwargs) if function in _STAND_INS else None
        if result is None:
            result = function(*args, **kwargs)
        if not torch.compiler.is_compiling() and current.forward is not None:
            follow(current.forward, function, args, result)
        return result


@contextmanager
def intercepted(forward: Pass) -> Iterator[None]:
    outer = current.forward
    reentrant = _checkpointing.CheckpointFunction
    not_reentrant = _checkpointing._checkpoint_without_reentrant_generator

    current.forward = forward
    _checkpointing.CheckpointFunction = SimpleNamespace(apply=_checkpoint_reentrant)
    _checkpointing._checkpoint_without_reentrant_generator = _checkpoint_not_reentrant
    try:
        with _Mode():
            yield
    finally:
        current.forward = outer
        _checkpointing.CheckpointFunction = reentrant
        _checkpointing._checkpoint_without_reentrant_generator = not_reentrant


def _checkpoint_not_reentrant(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch calls `function` itself the first time. This one only repeats it."""
    return _NOT_REENTRANT(_repeat_of(function, args), *args, **kwargs)


def _checkpoint_reentrant(function: Callable[..., Any], *args: Any) -> Any:
    repeat = _repeat_of(function, args)
    is_repeat = False

    def run(*inputs: Any) -> Any:
        nonlocal is_repeat
        with _set_fwd_grad_enabled(True):  # or else `pass_for` would take this for any other autograd function
            if is_repeat:
                return repeat(*inputs)
            is_repeat = True
            return function(*inputs)

    return _REENTRANT.apply(run, *args)


def _repeat_of(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """`function`, as it would run now. `arguments` are torch's options, and then the function's own."""
    if current.forward is None:
        return function
    start = current.forward.copy()
    keys = running_keys()
    arranged = as_now()
    gathers = [gather_of(argument) for argument in arguments]

    def repeat(*inputs: Any, **keywords: Any) -> Any:
        for tensor, gather in zip(reversed(inputs), reversed(gathers), strict=False):
            mark(tensor, gather)  # torch may have detached it
        with running(keys), arranged(), intercepted(start.copy()):
            return function(*inputs, **keywords)

    return repeat
