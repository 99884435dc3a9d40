"""What modules keep from one forward pass to the next, in buffers and plain attributes, and putting it back."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

Place = tuple[nn.Module, str]
"""An attribute of a module."""

_PLAIN = (torch.Tensor, int, float, type(None))


@contextmanager
def overridden(values: Mapping[tuple[Any, str], Any]) -> Iterator[None]:
    """Set each (object, attribute) for the duration of the context. On a module it shadows a parameter of that name."""
    before = {(owner, key): vars(owner)[key] for owner, key in values if key in vars(owner)}
    for (owner, key), value in values.items():
        vars(owner)[key] = value
    try:
        yield
    finally:
        for owner, key in values:
            if (owner, key) in before:
                vars(owner)[key] = before[owner, key]
            else:
                del vars(owner)[key]


class BufferValues:
    """A copy of the buffers of a module, and of those within it, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._entries = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None
        ]

    def restore(self) -> None:
        """Restore the buffers, but leave one whose shape changed: it is a cache, and its module may know its size."""
        for owner, name, buffer, values in self._entries:
            current = owner._buffers.get(name)
            if current is not None and current.shape == buffer.shape == values.shape:
                buffer.data.copy_(values)
                owner._buffers[name] = buffer


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Restore the modules' attributes and buffers on exit, discarding whatever they cached or counted."""
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), module._buffers)]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        for buffer, values in buffers:
            buffer.data = values


class ModuleState:
    """A snapshot of some (module, attribute) places; by default, of all of a model's."""

    def __init__(self, model: nn.Module, places: Collection[Place] | None = None) -> None:
        places = _places_in(model) if places is None else places
        self._values = {place: _copied(getattr(*place)) for place in places if hasattr(*place)}

    def differences(self, other: "ModuleState") -> set[Place]:
        """Return the places that both have, with other values."""
        both = self._values.keys() & other._values.keys()
        return {place for place in both if not _is_same(self._values[place], other._values[place])}

    def restore(self, places: Collection[Place] | None = None) -> None:
        for module, name in self._values if places is None else places:
            value = self._values[module, name]
            current = getattr(module, name)
            if torch.is_tensor(value) and name in module._buffers and getattr(current, "shape", None) == value.shape:
                current.data.copy_(value)
            else:
                setattr(module, name, _copied(value))


def _places_in(model: nn.Module) -> list[Place]:
    places = []
    for module in model.modules():
        places += [(module, name) for name in module._buffers]
        places += [(module, name) for name, value in vars(module).items() if isinstance(value, _PLAIN)]
    return places


def _copied(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


def _is_same(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return first.shape == second.shape and torch.equal(first, second.to(first.device))
    return not torch.is_tensor(first) and not torch.is_tensor(second) and first == second
