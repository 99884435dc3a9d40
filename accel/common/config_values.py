"""Checking one value of a config against an annotation, and saying where in the config a fault is."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from accel.common.errors import ConfigurationError

KeyPath = tuple[str | int, ...]


class SectionError(ConfigurationError, ValueError):
    """A fault at a place in a config. It is a ValueError so that pydantic adds the way to a nested section."""

    def __init__(self, path: KeyPath, cause: str, unknown_key: bool = False) -> None:
        super().__init__(path, cause, unknown_key)
        self.path = path
        self.cause = cause
        self.unknown_key = unknown_key

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path))}: {self.cause}" if self.path else self.cause


@contextmanager
def located(*path: str) -> Iterator[None]:
    """Say in which section a constructor's complaint arose. One about a file names its own place."""
    try:
        yield
    except SectionError as error:
        raise SectionError((*path, *error.path), error.cause) from None
    except ConfigurationError as error:
        if type(error) is not ConfigurationError:
            raise
        raise SectionError(path, str(error)) from None


def check_value(key: str, value: Any, annotation: Any) -> Any:
    """The value as its annotation wants it, such as a tuple for a list."""
    try:
        adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    except PydanticUserError:  # a dataclass or a pydantic model brings its own config
        adapter = TypeAdapter(annotation)
    try:
        checked = adapter.validate_python(value)
    except ValidationError as error:
        raise _explain(key, value, error) from None
    if isinstance(value, bool) and not isinstance(checked, bool):  # pydantic takes true for 1
        raise SectionError((key,), f"expected a number, got {show(value)}.")
    return checked


def _explain(key: str, value: Any, error: ValidationError) -> SectionError:
    # Of a union's complaints, those that got furthest into the value say the most.
    faults = [(_within(value, fault["loc"]), fault) for fault in error.errors()]
    path, fault = max(faults, key=lambda pair: len(pair[0]))
    inner = fault.get("ctx", {}).get("error")
    if isinstance(inner, SectionError):
        return SectionError((key, *path, *inner.path), inner.cause, inner.unknown_key)
    causes = dict.fromkeys(other["msg"].removeprefix("Value error, ") for where, other in faults if where == path)
    wanted = " or ".join(cause[0].lower() + cause[1:] for cause in causes).replace("or input should be", "or")
    return SectionError((key, *path), f"{wanted.removeprefix('input ')}; got {show(fault['input'])}.")


def _within(value: Any, location: KeyPath) -> KeyPath:
    """The parts of pydantic's location that index the value; the others name a union's members."""
    path: list[str | int] = []
    for part in location:
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            path.append(part)
            value = value[part]
    return tuple(path)


def show(value: Any) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
