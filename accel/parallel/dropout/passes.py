"""Naming each draw of a forward pass by its place in the model.

A draw is named by the innermost module that is running, and by how many it has drawn before. The count starts anew in
each call of one of the model's blocks, and the calls of a block that drew are counted in turn. So code that is traced
inside a block sees the same names and counts in every block, and `torch.compile` compiles it once for all of them.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch

from accel.common.errors import some_of
from accel.parallel.dropout.layouts import Layout

logger = logging.getLogger(__name__)

plans: "WeakValueDictionary[int, Plan]" = WeakValueDictionary()
"""By their numbers, which a captured graph can hold."""
_numbers = count()


class Site(NamedTuple):
    module: str
    block_call: int
    draw: int


class Plan:
    """What is known of one model's randomness."""

    def __init__(self, seed: int, model_name: str) -> None:
        self.seed = seed
        self.layouts: dict[Site, Layout] = {}
        self.uses_generator = False
        """Whether a forward pass is known to draw from torch's generator."""
        self.untied: set[str] = set()
        """The modules that have been warned of, with a star for each number in their names."""
        self.number = next(_numbers)
        self._model_name = model_name
        plans[self.number] = self

    def warn(self, modules: Iterable[str]) -> None:
        """Once for a module, and for its like in other layers."""
        names = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", module) or self._model_name for module in modules)
        new = [name for name in names if name not in self.untied]
        self.untied.update(new)
        if new:
            logger.warning(
                "The randomness in %s can't be tied to an example, so it changes with the backend, the number of "
                "processes and batch_size. Turn it off for the same training on every layout.",
                some_of(new, 20),
            )


class Observer(Protocol):
    """Is shown each draw, in a pass that drops nothing."""

    def see(self, site: Site, tensor: torch.Tensor, shape: list[int]) -> None: ...


@dataclass
class Scope:
    """One call of a block, or the part of a pass that is outside them all."""

    block: str
    call: int
    is_traced: bool
    """Whether it began while a graph was traced. It then won't be there to ask when the graph runs."""
    modules: list[str] = field(default_factory=lambda: [""])
    """Those that are running, named from the block, outermost first."""
    draws: dict[str, int] = field(default_factory=dict)
    token_draws: dict[str, torch.Tensor] = field(default_factory=dict)
    """For a module that gets only some tokens, the draws so far for each token."""

    def copy(self) -> "Scope":
        return Scope(self.block, self.call, self.is_traced, [*self.modules], {**self.draws}, {**self.token_draws})

    def running_module(self) -> str:
        return joined(self.block, self.modules[-1])


@dataclass
class Pass:
    plan: Plan
    examples: int
    """How many there are, or 0 if that isn't known."""
    scopes: list[Scope]
    block_calls: dict[str, int] = field(default_factory=dict)
    observer: Observer | None = None

    def copy(self) -> "Pass":
        scopes = [scope.copy() for scope in self.scopes]
        return Pass(self.plan, self.examples, scopes, {**self.block_calls}, self.observer)

    def next_draw(self) -> tuple[str, int]:
        """The running module, named from its block, and how many it has drawn before."""
        scope = self.scopes[-1]
        module = scope.modules[-1]
        draw = scope.draws.get(module, 0)
        scope.draws[module] = draw + 1
        return module, draw


class _Current:
    """A plain object, since `torch.compile` can't read a `ContextVar`."""

    def __init__(self) -> None:
        self.forward: Pass | None = None


current = _Current()


def joined(block: str, module: str) -> str:
    return f"{block}.{module}" if block and module else block or module


# The hooks of a model's parts. Outside a pass, as in evaluation, they do nothing.


def enter_block(name: str, *_: Any) -> None:
    if (forward := current.forward) is not None:
        forward.scopes.append(Scope(name, forward.block_calls.get(name, 0), torch.compiler.is_compiling()))


def leave_block(*_: Any) -> None:
    if (forward := current.forward) is not None and len(forward.scopes) > 1:
        scope = forward.scopes.pop()
        if scope.draws:
            forward.block_calls[scope.block] = scope.call + 1


def enter_module(name: str, *_: Any) -> None:
    if current.forward is not None:
        current.forward.scopes[-1].modules.append(name)


def leave_module(name: str, *_: Any) -> None:
    """Also ends any module inside it that raised an error which was caught."""
    if current.forward is not None:
        modules = current.forward.scopes[-1].modules
        while len(modules) > 1 and modules.pop() != name:
            pass
