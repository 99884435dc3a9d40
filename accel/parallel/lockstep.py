"""Running a sharded model on other inputs on each rank, when the ranks need different numbers of passes.

Every pass of a sharded model is collective, but one rank's answers end before another's, and some ranks have no rows
at all. So before each pass the ranks agree, on the host, on which module runs next. A rank that has no use for that
module runs it on dummy inputs, for its collectives alone.

A *pass* is an outermost call of one of the model's modules: of a decoder for one token, say, or of an encoder. The
passes and their dummy inputs are recorded from a small trial, so the model's `generate` needs to know nothing of this.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn

from accel.common.ranks import Ranks
from accel.parallel.wrapped_model import DdpWrappedModel, T

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class Lockstep:
    """All methods are collective, and are called without gradients."""

    def __init__(self, wrapped: DdpWrappedModel, trial: Callable[[], object]) -> None:
        """`trial` makes each kind of pass at least once, on inputs that are small and the same on all ranks."""
        self._wrapped = wrapped
        self._ranks = Ranks()
        self._dummy_calls: dict[nn.Module, _Call] = {}
        self._modules_by_id = {id(module): module for module in wrapped.module.modules()}
        self._depth = 0
        """How many of the watched modules are in the middle of their call."""

        def record(model: nn.Module) -> None:
            modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
            with self._before_each_pass(modules, self._record):
                trial()

        wrapped.call_module(record)

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which may make any number of passes on this rank, and return when every rank has finished."""

        def in_turns(model: nn.Module) -> T:
            with self._before_each_pass(self._dummy_calls, lambda module, call: self._wait_for_turn(module)):
                result = work()
            self._wait_for_turn(None)
            return result

        return self._wrapped.call_module(in_turns)

    def _record(self, module: nn.Module, call: _Call) -> None:
        if module not in self._dummy_calls:
            self._dummy_calls[module] = self._copy(call)

    def _wait_for_turn(self, wanted: nn.Module | None) -> None:
        """Run dummy passes until the ranks agree on `wanted`. `None` is the end, which comes after every module."""
        turns = [*self._dummy_calls, None]
        while (module := turns[int(self._ranks.table([turns.index(wanted)]).min())]) is not wanted:
            assert module is not None
            args, kwargs = self._copy(self._dummy_calls[module])
            module(*args, **kwargs)

    def _copy(self, call: _Call) -> _Call:
        """Copy a call's arguments, since a pass changes some of them, such as a KV cache. Modules stay as they are."""
        return deepcopy(call, dict(self._modules_by_id))

    @contextmanager
    def _before_each_pass(
        self, modules: Iterable[nn.Module], action: Callable[[nn.Module, _Call], None]
    ) -> Iterator[None]:
        """These are hooks, and not patches, since the action must come before the hooks in which FSDP all-gathers."""
        with ExitStack() as hooks:
            for module in modules:
                enter = partial(self._enter, action)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, action: Callable[[nn.Module, _Call], None], module: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            action(module, (args, kwargs))

    def _leave(self, *unused: Any) -> None:
        self._depth -= 1
