"""Deciding, from a probe of the forward pass, which stages hold each weight, and which modules are closed.

A *closed* module's call is one event: its own stage runs it, and later stages skip it. So it must give all that it
computes as its result, in tuples, lists or dicts. Any other module is *open*: every stage that gets there runs its
code, and the calls within it are the events. Open are the modules that hold blocks or a cut, those that return other
objects, and those that *leak*: that leave a tensor or a number elsewhere, as in an attribute, an argument or a hook.

The chunks take turns on the stages. A pass that goes through the same blocks again, as DPO's does with LoRA, makes
another *lap* of them. A weight that is only used again further on, as a tied embedding is, is held by both stages.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from accel.common.errors import ConfigurationError, did_you_mean
from accel.costs.layouts import ParallelLayout
from accel.data.microbatches import tensors_in
from accel.parallel.pipeline.replay import ADVICE, SCALARS, is_plain_container
from accel.transforms.module_state import ModuleState
from accel.transforms.patching import Forward, Patch, find_blocks, is_callable, patched
from accel.transforms.probe import RENORMALISED, Probe, needs_no_values

_ENTER, _LEAVE, _USE = range(3)
Timeline = list[tuple[int, str]]
"""A pass's calls, as they begin and end, by module path; and between them its uses of state, by name."""


@dataclass(frozen=True)
class Placement:
    """It is JSON, since all ranks take the first's."""

    holders: dict[str, list[int]]
    """The stages of each weight and saved buffer. The first of them saves it."""
    callers: dict[str, list[int]]
    """The stages that may call a module, if not all."""
    closed: list[str]
    updated_buffers: list[str]
    laps: int


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights and the saved buffers, each under its first name."""
    saved = {
        id(buffer)
        for module in model.modules()
        for key, buffer in module._buffers.items()
        if key not in module._non_persistent_buffers_set
    }
    return dict(model.named_parameters()) | {name: each for name, each in model.named_buffers() if id(each) in saved}


# The probe.


class CallTrace(Probe):
    """Notes the timeline of each pass, and the modules that can't be closed."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        self.timelines: list[Timeline] = []
        self.leaking: set[str] = set()
        self.takes_gradients: set[str] = set()
        """The modules whose own code calls `torch.autograd.grad`."""
        self.updated_buffers: set[str] = set()
        self.assigned_buffers: set[str] = set()
        """Those of `updated_buffers` that are replaced by another tensor."""
        self.counters: set[str] = set()
        """The plain attributes that change in each pass, though the batch is the same."""

        self._state: dict[int, str] = {}
        self._stack: list[str] = []
        self._derived = WeakIdKeyDictionary()
        self._made: list[weakref.ref[Tensor]] = []

    def trace(self, batch: dict[str, Any]) -> Any:
        """Add the timeline of a pass, and return its output."""
        paths = {module: path for path, module in self._model.named_modules()}
        self._state = {id(tensor): name for name, tensor in state_of(self._model).items()}
        self._stack = []
        self.timelines.append([])
        start = ModuleState(self._model)
        with self.watching():
            with ExitStack() as patches:
                for module, path in paths.items():
                    if is_callable(module):
                        patches.enter_context(patched(module, Patch.PROBE, partial(self._traced, path, module)))
                output = self.run(batch)

            before, self._state = self._state, {}
            self.assigned_buffers.update(name for name, now in state_of(self._model).items() if id(now) not in before)
            after_one = ModuleState(self._model)
            changed = {place: f"{paths[place[0]]}.{place[1]}".lstrip(".") for place in after_one.differences(start)}
            self.updated_buffers.update(name for (module, key), name in changed.items() if key in module._buffers)
            if attributes := {(module, key) for module, key in changed if key not in module._buffers}:
                self.run(batch)
                again = ModuleState(self._model).differences(after_one)
                self.counters.update(changed[place] for place in attributes & again)
        return output

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if not self._state or needs_no_values(function):
            return result
        if function is torch.autograd.grad and self._stack:
            self.takes_gradients.add(self._stack[-1])
        inputs = list(tensors_in((args, kwargs)))
        used = [self._state[id(tensor)] for tensor in inputs if id(tensor) in self._state]
        self.timelines[-1] += [(_USE, name) for name in used]
        if used or any(tensor in self._derived for tensor in inputs):
            for tensor in tensors_in(result):
                is_state = isinstance(tensor, nn.Parameter) or id(tensor) in self._state
                if not is_state and tensor not in self._derived:
                    self._derived[tensor] = None
                    self._made.append(weakref.ref(tensor))
        return result

    def _traced(self, path: str, module: nn.Module, forward: Forward) -> Forward:
        """The module gets new views of its inputs, and its caller copies of its results. What else lives has leaked."""

        def own_view(argument: Any) -> Any:
            return argument.view_as(argument) if torch.is_tensor(argument) and argument in self._derived else argument

        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            self.timelines[-1].append((_ENTER, path))
            self._stack.append(path)
            first = len(self._made)
            attributes = _plain_attributes(module)
            output = forward(*map(own_view, args), **{key: own_view(value) for key, value in kwargs.items()})
            made = self._made[first:]

            if is_plain := _is_plain(output):
                output = tree_map_only(Tensor, torch.clone, output)
            alive = [tensor for reference in made if (tensor := reference()) is not None]
            buffers = set(map(id, module.buffers())) if alive else set()
            if not is_plain or any(id(tensor) not in buffers for tensor in alive):
                self.leaking.add(path)
            if attributes != _plain_attributes(module):
                self.leaking.update(self._stack)
            self._stack.pop()
            self.timelines[-1].append((_LEAVE, path))
            return output

        return run


def _is_plain(value: Any) -> bool:
    if isinstance(value, Tensor) or type(value) in SCALARS:
        return True
    return is_plain_container(value) and all(map(_is_plain, value.values() if type(value) is dict else value))


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Tensors are left out: a record holds those that a closed module stores."""
    return {key: value for key, value in vars(module).items() if type(value) in SCALARS}


# From timelines to stages.


@dataclass(eq=False)
class _Use:
    """A closed module's call, or a function between those that takes a weight."""

    label: str
    """The module's path, or the weight's name."""
    state: set[str] = field(default_factory=set)
    is_call: bool = False
    follows_forward: bool = False
    """Whether it comes in a hook after the model's `forward`, as a step loss does."""

    def lies_at(self, split_point: str) -> bool:
        return f"{self.label}.".startswith(f"{split_point}.") or split_point in self.state


def place_on_stages(model: nn.Module, trace: CallTrace, split_points: Sequence[str], stages: int) -> Placement:
    """Chunk k begins at the k-th of the split points to be reached, and is on stage k modulo `stages`."""
    modules = dict(model.named_modules())
    state = state_of(model)
    names = {id(value): name for table in (modules, state) for name, value in table.items()}
    points = [_first_name(model, point, names) for point in split_points]
    blocks = [names[id(block)] for block in find_blocks(model)]
    opened = {"", *trace.leaking, *(outer for path in (*blocks, *points) for outer in _paths_around(path))}
    for point in points:  # a layer is called as a whole, at its first weight
        owner = point.rpartition(".")[0]
        if point in state and owner not in trace.leaking and owner and not modules[owner]._modules:
            opened.discard(owner)

    def state_in(path: str) -> set[str]:
        return {names[id(tensor)] for tensor in state_of(modules[path]).values()}

    holders: dict[str, set[int]] = defaultdict(set)
    callers: dict[str, set[int]] = defaultdict(set)
    closed: set[str] = set()
    laps = 1
    passes = [_uses_in(timeline, opened, state_in) for timeline in trace.timelines]
    _add_skipped_blocks(passes[0], blocks, state_in)
    points.sort(key=partial(_first_use_at, passes[0]))
    for uses in passes:
        for use, (lap, chunk) in zip(uses, _turns_of(uses, points), strict=True):
            laps = max(laps, lap + 1)
            for name in use.state:
                holders[name].add(chunk % stages)
            if use.is_call:
                closed.add(use.label)
            own = [use.label] if use.label in modules and (use.state or use.label in points) else []
            for path in (*own, *(block for block in blocks if f"{use.label}.".startswith(f"{block}."))):
                callers[path].add(chunk % stages)

    return Placement(
        holders={
            name: sorted(holders[name] or range(stages)) for name in state
        },  # an unused one may be needed anywhere
        callers={path: sorted(its) for path, its in callers.items()},
        closed=sorted(closed),
        updated_buffers=sorted(trace.updated_buffers & state.keys()),
        laps=laps if stages > 1 else 1,
    )


def _first_name(model: nn.Module, split_point: str, names: dict[int, str]) -> str:
    named: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    if split_point not in (named := named | dict(model.named_parameters(remove_duplicate=False))):
        raise ConfigurationError(
            f"split_points: the model has no module '{split_point}'.{did_you_mean(split_point, list(named))}"
        )
    return names[id(named[split_point])]


def _paths_around(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path


def _uses_in(timeline: Timeline, opened: set[str], state_in: Callable[[str], set[str]]) -> list[_Use]:
    uses: list[_Use] = []
    depth = 0  # within a closed module
    has_ended = False
    for kind, name in timeline:
        if kind == _ENTER and not depth and name not in opened:
            uses.append(_Use(name, state_in(name), is_call=True, follows_forward=has_ended))
            depth = 1
        elif kind == _USE and depth:
            uses[-1].state.add(name)
        elif kind == _USE:
            uses.append(_Use(name, {name}, follows_forward=has_ended))
        elif depth:
            depth += 1 if kind == _ENTER else -1
        elif kind == _LEAVE and not name:
            has_ended = True
    return uses


def _add_skipped_blocks(uses: list[_Use], blocks: Sequence[str], state_in: Callable[[str], set[str]]) -> None:
    """Put each block that the pass did not call among those of its list that it did."""
    lists = defaultdict(list)
    for block in blocks:
        lists[block.rpartition(".")[0]].append(block)
    for members in lists.values():
        firsts = [next((use for use in uses if use.lies_at(block)), None) for block in members]
        if not any(firsts):
            continue
        are_closed = all(use.label in members for use in firsts if use)
        position = uses.index(next(filter(None, firsts)))
        for block, first in zip(members, firsts, strict=True):
            if first is None:
                uses.insert(position, _Use(block, state_in(block), is_call=are_closed))
            else:
                position = uses.index(first)
            while position < len(uses) and uses[position].lies_at(block):
                position += 1


def _first_use_at(uses: Sequence[_Use], split_point: str) -> int:
    for position, use in enumerate(uses):
        if use.lies_at(split_point):
            return position
    raise ConfigurationError(f"split_points: no stage can start at '{split_point}', which the model does not run.")


def _turns_of(uses: Sequence[_Use], split_points: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the lap and the chunk of each use."""
    starts = [
        max((chunk for chunk, point in enumerate(split_points, 1) if use.lies_at(point)), default=0) for use in uses
    ]
    lap = chunk = 0
    homes: dict[str, int] = {}
    for position, use in enumerate(uses):
        home = homes.get(use.label, starts[position]) if use.state else starts[position]
        if use.follows_forward:
            chunk = len(split_points)
        elif home > chunk:
            chunk = home
        elif home < chunk and use.state and use.label in homes and _crosses_again(uses, starts, position, home, chunk):
            lap += 1
            chunk = home
        homes.setdefault(use.label, chunk)
        yield lap, chunk


def _crosses_again(uses: Sequence[_Use], starts: Sequence[int], position: int, home: int, chunk: int) -> bool:
    """Return whether the pass goes on to call a module at which one of the chunks since `home` began."""
    later = zip(uses[position:], starts[position:], strict=True)
    return any(home < start <= chunk and use.is_call and not use.follows_forward for use, start in later)


# Refusing what stages would not compute as one process does.


def refuse_on_stages(trace: CallTrace, placement: Placement, layout: ParallelLayout) -> None:
    takes_several_turns = placement.laps * (len(layout.split_points or ()) + 1) > layout.stages
    facts = trace.facts
    for name in facts.written:
        users = {user for timeline in trace.timelines for user in _users_of(timeline, name)}
        # A row is rescaled just before it is read, and no backward pass needs its old value.
        if facts.written_by_batch.get(name) != RENORMALISED or len(users) > 1:
            raise ConfigurationError(
                f"model: forward changes the weight '{name}' (as an embedding's max_norm does, if another layer is "
                "tied to it), while earlier microbatches of a pipeline still need its old value. "
                "Change it between steps, in a callback's on_batch, or train on one process."
            )
        if layout.size > layout.stages:
            raise ConfigurationError(
                f"model: max_norm rescales the rows of '{name}' that a batch uses, so replicas of the pipeline would "
                "drift apart. Set num_stages or pipeline_parallel to the number of processes, or remove max_norm."
            )
    for name in facts.scaled_by_frequency:
        raise ConfigurationError(
            f"model: scale_grad_by_freq would count the tokens of '{name}' in each of the pipeline's microbatches "
            "alone. Turn it off, or train on one process."
        )
    if takes_several_turns:  # a stage that replays its own assignment would put an old value back
        for name in sorted(trace.assigned_buffers):
            raise ConfigurationError(
                f"model: assigns a new tensor to the buffer '{name}'. Update it in place, by copy_."
            )
    for name in placement.updated_buffers:
        if len(placement.holders[name]) > 1:
            raise ConfigurationError(
                f"model: updates the buffer '{name}' on one stage and needs it on another. {ADVICE}"
            )
    for name in sorted(trace.counters):
        raise ConfigurationError(
            f"model: each forward pass changes the attribute '{name}' further, and each stage has its own. "
            "Keep it in a buffer, with register_buffer."
        )
    if trace.has_drawn_elsewhere:
        raise ConfigurationError(
            "model: draws from Python's or NumPy's generator, and each stage would draw other numbers. Use torch's."
        )
    if any(
        not any(f"{path}.".startswith(f"{closed}.") for closed in placement.closed) for path in trace.takes_gradients
    ):
        raise ConfigurationError(
            "model: calls torch.autograd.grad, but a gradient can't be taken across stages. Take it within a module."
        )


def _users_of(timeline: Timeline, name: str) -> Iterator[str]:
    """Yield the innermost running module at each use of a weight."""
    stack = [""]
    for kind, label in timeline:
        if kind == _ENTER:
            stack.append(label)
        elif kind == _LEAVE:
            stack.pop()
        elif label == name:
            yield stack[-1]
