"""Where each random draw of a forward pass stands: in the model, and among the batch's examples."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import nn

from accel.parallel.dropout.places import TokenPlaces, arrangement

# From a tensor's shape to each element's example, and its coordinates in that example.


@dataclass(frozen=True)
class Layout:
    """Which axis of a tensor is the batch dimension, and how its rows are laid out along it."""

    dimensions: int
    axis: int | None
    """`None` if it has no such axis."""
    is_merged: bool = False
    """Whether the axis has several entries for each row, such as its tokens or its heads."""
    is_interleaved: bool = False
    """Whether a merged axis is (entries, rows), and not (rows, entries)."""


class Located(NamedTuple):
    """Each of these has as many dimensions as the tensor, and broadcasts to its shape."""

    examples: torch.Tensor
    """Indices in `running_keys()`."""
    coordinates: list[torch.Tensor]


def guess_layout(shape: Sequence[int], rows: int) -> Layout:
    """Guess the batch dimension from one shape alone, where a coincidence of sizes can mislead."""
    if not shape:
        return Layout(0, None)
    if len(shape) == 3 and shape[0] != rows and shape[1] == rows != shape[2]:
        return Layout(3, 1)
    return Layout(len(shape), 0, is_merged=shape[0] != rows)


def locate(
    shape: Sequence[int],
    layout: Layout | None,
    examples: int,
    tokens: TokenPlaces | None,
    part: int,
    is_attention: bool,
    device: torch.device,
) -> Located | None:
    """Find each element's example and coordinates; `None` if the tensor can't be tied to the examples.

    `part` and `tokens` are those of `places.arrangement`.
    """
    rows = examples if tokens is None else len(tokens.rows)
    if layout is None or layout.dimensions != len(shape):
        layout = guess_layout(shape, rows)
    axis = layout.axis
    if axis is None or shape[axis] % rows:
        return None

    indices = [_along(number, shape, device) for number in range(len(shape))]
    entries = shape[axis] // rows
    if layout.is_interleaved:
        row = indices[axis] % rows
        entry = indices[axis] // rows
    else:
        row = indices[axis] // entries
        entry = indices[axis] % entries
    coordinates = [entry, *indices[:axis], *indices[axis + 1 :]]
    sizes = [entries, *shape[:axis], *shape[axis + 1 :]]

    # Weights of attention are (rows, heads, queries, keys) or (rows * heads, queries, keys).
    has_heads = is_attention or len(shape) == 4 or (len(shape) == 3 and layout.is_merged)
    if part:
        split = -3 if has_heads and len(sizes) >= 3 else -1
        coordinates[split] = coordinates[split] + part * sizes[split]

    if tokens is None:
        return Located(row, coordinates)
    if tokens.positions is None and tokens.rows.shape[1] == 1:
        return Located(tokens.rows[row, 0], coordinates)
    return _among_tokens(tokens, row, coordinates, sizes, has_heads, is_attention)


def _among_tokens(
    tokens: TokenPlaces,
    row: torch.Tensor,
    coordinates: list[torch.Tensor],
    sizes: list[int],
    has_heads: bool,
    is_attention: bool,
) -> Located | None:
    """Replace each token's index in the tensor with its position in its example."""
    length = (tokens.rows if tokens.positions is None else tokens.positions).shape[1]
    if has_heads and sizes[-2] == length and (is_attention or sizes[-1] == length):
        token_axes = [-2, -1] if sizes[-1] == length else [-2]
    else:
        # Of the axes of that size, the first; but an axis of entries that has only one is not the tensor's own.
        first = 0 if sizes[0] > 1 or len(sizes) <= 2 else 1
        token_axes = [number for number in range(first, len(sizes)) if sizes[number] == length][:1]
    if not token_axes:
        return None

    everywhere = (len(tokens.rows), length)
    examples = tokens.rows.expand(everywhere)[row, coordinates[token_axes[0]]]
    if tokens.positions is not None:
        for number in token_axes:
            coordinates[number] = tokens.positions.expand(everywhere)[row, coordinates[number]]
    return Located(examples, coordinates)


def _along(axis: int, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    sizes = [size if number == axis else 1 for number, size in enumerate(shape)]
    return torch.arange(shape[axis], device=device).view(sizes)


# Naming each random draw of a forward pass by its site in the model.
#
# A draw is named by the innermost module that is running, and by how many it has drawn before. The count starts anew in
# each call of one of the model's blocks, and the calls of a block that drew are counted in turn. So code that is traced
# inside a block sees the same names and counts in every block, and `torch.compile` compiles it once for all of them.


plans: "WeakValueDictionary[int, Plan]" = WeakValueDictionary()
"""The live plans by their numbers, which a compiled graph can hold."""
_numbers = count()


class Site(NamedTuple):
    module: str
    block_call: int
    draw: int


class Plan:
    """What is known of one model's randomness."""

    def __init__(self, seed: int, model_name: str, step_rows: int = 1) -> None:
        self.seed = seed
        self.step_rows = step_rows
        self.seeds_each_row = False
        """Whether a pass over one row starts from generators that are seeded by that example."""
        self.layouts: dict[Site, Layout] = {}
        self.uses_generator = False
        """Whether a forward pass is known to draw from torch's generator."""
        self.drops_picked_tokens = False
        """Whether some dropout acts on tokens selected by indexing, which only eager code can track."""
        self.untied: set[str] = set()
        """The modules that draw from the ordinary generators, with a star for each number in their names."""
        self.number = next(_numbers)
        self._model_name = model_name
        plans[self.number] = self

    def note_untied(self, modules: Iterable[str]) -> None:
        self.untied.update(re.sub(r"(?<![^.])\d+(?![^.])", "*", module) or self._model_name for module in modules)

    def note_generator(self, module: str) -> None:
        """Record that this module has drawn from torch's generator."""
        self.uses_generator = True
        self.note_untied([module])


class Observer(Protocol):
    """Receives each draw of a probe pass, in which nothing is dropped."""

    def see(self, site: Site, tensor: torch.Tensor, shape: list[int]) -> None: ...

    def see_draw_of_step(self) -> None: ...


@dataclass
class Scope:
    """One call of a block, or the part of a pass that is outside them all."""

    block: str
    call: int
    is_traced: bool
    """Whether it began during tracing. It then won't exist when the graph runs, so the ops take its name."""
    modules: list[str] = field(default_factory=lambda: [""])
    """The names of the running modules, relative to the block, outermost first."""
    draws: dict[str, int] = field(default_factory=dict)
    token_draws: dict[str, torch.Tensor] = field(default_factory=dict)
    """For a module that gets only some tokens, the draws so far for each token."""

    def copy(self) -> "Scope":
        return Scope(self.block, self.call, self.is_traced, [*self.modules], {**self.draws}, {**self.token_draws})

    def site(self, draw: int) -> Site:
        """Name a draw of the running module."""
        return Site(joined(self.block, self.modules[-1]), self.call, draw)


@dataclass
class Pass:
    plan: Plan
    examples: int
    """The number of examples in the microbatch, or 0 if that isn't known."""
    scopes: list[Scope]
    block_calls: dict[str, int] = field(default_factory=dict)
    observer: Observer | None = None
    step_draws: int = 0

    def copy(self) -> "Pass":
        scopes = [scope.copy() for scope in self.scopes]
        return Pass(self.plan, self.examples, scopes, {**self.block_calls}, self.observer, self.step_draws)

    def next_draw(self) -> tuple[str, int]:
        """Count a draw. Return the running module's name within its block, and how many draws it has made before."""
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


# Forward hooks for a model's blocks and modules. Outside a pass, as in evaluation, they do nothing.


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


# A pipeline's stage skips the calls of earlier stages, and must go on counting where they did.


def draw_counts() -> list[Any] | None:
    """Return the running pass's counts of draws, as JSON."""
    forward = current.forward
    return None if forward is None else [{**forward.scopes[-1].draws}, {**forward.block_calls}, forward.step_draws]


def set_draw_counts(counts: list[Any]) -> None:
    if (forward := current.forward) is not None:
        draws, block_calls, forward.step_draws = counts
        forward.scopes[-1].draws = {**draws}
        forward.block_calls = {**block_calls}


# Tracking tokens that a model selects from the batch by indexing, as when it routes them to an expert.
#
# The result of `hidden[chosen]` is marked with the index, and the mark passes from each operation's first argument to
# its result while that is still (chosen, features). A traced graph has no marks.


_MARK = "_accel_gather"
_SELECTIONS = (torch.index_select, torch.Tensor.index_select)


@dataclass(frozen=True)
class Gather:
    index: torch.Tensor
    """Integer indices or a boolean mask, over the batch's flattened tokens."""
    tokens: int

    def chosen(self) -> torch.Tensor:
        if self.index.dtype == torch.bool:
            return self.index.flatten().nonzero()[:, 0]
        return self.index.long() % self.tokens


def gather_of(value: Any) -> Gather | None:
    return getattr(value, _MARK, None) if type(value) is torch.Tensor else None


def mark(value: Any, gather: Gather | None) -> None:
    if gather is not None:
        setattr(value, _MARK, gather)


def follow(forward: Pass, function: Callable[..., Any], args: Any, result: Any) -> None:
    if type(result) is not torch.Tensor or not args:
        return
    source = args[0]
    earlier = gather_of(source)
    index = _index_of(function, args)
    if result.ndim != 2 and (index is None or result.shape[:-2] != (1,)):
        return
    if index is None:
        if earlier is not None and len(result) == source.shape[-2]:
            mark(result, earlier)
    elif earlier is not None and source.ndim == 2:
        mark(result, Gather(earlier.chosen()[index], earlier.tokens))
    elif (
        earlier is None
        and source.is_floating_point()
        and not isinstance(source, nn.Parameter)
        and source.ndim == index.ndim + 1
    ):
        rows = _rows(forward)
        tokens = source.shape[:-1].numel()
        if rows and tokens and not tokens % rows:
            mark(result, Gather(index, tokens))


def tokens_in(forward: Pass, tensor: torch.Tensor) -> Gather | None:
    """Return which of the batch's tokens a dropout's input holds, if they were selected by indexing."""
    gather = gather_of(tensor) if tensor.ndim == 2 else None
    if gather is None or gather.tokens > _rows(forward):
        return gather
    # Either each row has one token, or these are whole rows, such as sorted ones that were put back in order.
    scope = forward.scopes[-1]
    site = scope.site(scope.draws.get(scope.modules[-1], 0))
    return None if forward.observer is not None or site in forward.plan.layouts else gather


def _rows(forward: Pass) -> int:
    return forward.examples if arrangement.tokens is None else len(arrangement.tokens.rows)


def _index_of(function: Callable[..., Any], args: Any) -> torch.Tensor | None:
    if function is torch.Tensor.__getitem__:
        index = args[1]
        if isinstance(index, tuple) and len(index) == 2 and index[0] is None:  # `hidden[None, chosen]`, then reshaped
            index = index[1]
    elif function in _SELECTIONS and len(args) == 3 and args[1] == 0:
        index = args[2]
    else:
        return None
    is_index = isinstance(index, torch.Tensor) and (index.ndim == 1 or index.dtype == torch.bool)
    return index if is_index else None


def locate_gathered(forward: Pass, gather: Gather, width: int, device: torch.device) -> Located | None:
    """Find the example and the coordinates of each element of a (chosen, width) tensor.

    How often a module is called may depend on the other rows, as when an expert without tokens is skipped. So its
    draws are counted for each token, and that count is one more coordinate.
    """
    layout = Layout(2, 0, is_merged=True)
    whole = locate(
        (gather.tokens, width), layout, forward.examples, arrangement.tokens, arrangement.part, False, device
    )
    if whole is None:
        return None
    positions, features = whole.coordinates
    chosen = gather.chosen().to(device)

    scope = forward.scopes[-1]
    name = f"{scope.modules[-1]} {gather.tokens}"
    earlier = scope.token_draws.get(name, chosen.new_zeros(gather.tokens))
    scope.token_draws[name] = earlier.index_add(0, chosen, torch.ones_like(chosen))

    draws = earlier[chosen] + _repeats_before(chosen)
    return Located(whole.examples[chosen], [draws[:, None], positions[chosen], features])


def _repeats_before(values: torch.Tensor) -> torch.Tensor:
    """Count, for each value, the equal values before it."""
    ordered, order = values.sort(stable=True)
    repeats = torch.arange(len(values), device=values.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(repeats).scatter_(0, order, repeats)
