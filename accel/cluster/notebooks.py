"""Giving workers the classes and functions that were defined in a notebook, which they can't import.

They travel by value, in one cloudpickle, with the notebook's variables that they name. It only ever goes from a
process to its own workers and back, through a pipe.
"""

import dataclasses
import inspect
import io
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle

from accel.common.config.registrable import Registrable, registrations
from accel.common.errors import ConfigurationError

_MAIN = "__main__"


@dataclass(frozen=True)
class _Registration:
    kind: type[Registrable]
    name: str
    subclass: type
    constructor: str | None
    annotation_names: dict[str, Any]
    """The objects that its string annotations refer to: cloudpickle sends only those that code refers to."""

    def repeat(self) -> None:
        self.kind.register(self.name, self.constructor, exist_ok=True)(self.subclass)
        vars(sys.modules[_MAIN]).update(self.annotation_names)


@dataclass(frozen=True)
class _Refusal:
    """A placeholder for a class that can't be pickled. That is an error only if the config uses it."""

    kind: type[Registrable]
    name: str
    cause: str

    def repeat(self) -> None:
        self.kind.refused_types = self.kind.refused_types | {self.name: self.cause}


class FromNotebook:
    """A function for workers, together with all that the notebook has registered."""

    def __init__(self, function: Callable[..., Any]) -> None:
        entries = [
            _Registration(kind, name, subclass, constructor, _annotation_names(subclass))
            for kind, name, subclass, constructor in registrations()
            if subclass.__module__ == _MAIN
        ]
        if cause := _unpicklable_reason(function):
            raise ConfigurationError(f"The function to run can't be used: {cause}")
        try:
            self._pickled = _dumps((entries, function))
        except Exception:  # pickling runs the code of whatever it meets
            self._pickled = _dumps((list(map(_sendable, entries)), function))

    def __call__(self, *arguments: Any) -> "_ByValue":
        entries, function = cloudpickle.loads(self._pickled)
        for entry in entries:
            entry.repeat()
        return _ByValue(function(*arguments))


class _ByValue:
    """Is unpickled as the value itself, which may be of one of the notebook's classes."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (_dumps(self._value),)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A copy of this marker would count as the default of each dataclass field that has none.
        if value is dataclasses.MISSING:
            return getattr, (dataclasses, "MISSING")
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _sendable(entry: _Registration) -> _Registration | _Refusal:
    cause = _unpicklable_reason(entry)
    return _Refusal(entry.kind, entry.name, cause) if cause else entry


def _unpicklable_reason(value: Any) -> str | None:
    try:
        _dumps(value)
    except Exception as error:
        return (
            f"it uses a variable of the notebook that can't be sent to other processes ({error}). "
            "Make that value inside it, or move it to a module."
        )
    return None


def _annotation_names(subclass: type) -> dict[str, Any]:
    variables = vars(sys.modules[_MAIN])
    found: dict[str, Any] = {}
    pending = [subclass]
    while pending:
        quoted = [annotation for annotation in _annotations(pending.pop()) if isinstance(annotation, str)]
        names = set(re.findall(r"\w+", " ".join(quoted)))
        new = {name: variables[name] for name in names & variables.keys() - found.keys()}
        found |= new
        pending += [value for value in new.values() if isinstance(value, type)]  # such as a section's own class
    return found


def _annotations(subclass: type) -> Iterator[Any]:
    """Yield the annotations of the fields and methods that were defined in the notebook."""
    for base in subclass.__mro__:
        if base.__module__ == _MAIN:
            yield from inspect.get_annotations(base).values()
            for member in vars(base).values():
                function = getattr(member, "__func__", member)
                if inspect.isfunction(function):
                    yield from inspect.get_annotations(function).values()
