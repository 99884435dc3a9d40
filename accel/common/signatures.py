"""Which keys a constructor takes."""

import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def options_of(constructor: Callable[..., Any], without: frozenset[str] = frozenset()) -> dict[str, inspect.Parameter]:
    """The named arguments, with annotations resolved. `**kwargs` stands for the arguments of the base class."""
    options: dict[str, inspect.Parameter] = {}
    for depth, function in enumerate(_chain(constructor)):
        for name, parameter in _parameters(function).items():
            if parameter.kind not in _NAMED or name in without or name in options:
                continue
            is_inherited = depth > 0
            if is_inherited and parameter.default is parameter.empty:
                parameter = parameter.replace(default=None)  # not required: the subclass may pass it itself
            options[name] = parameter.replace(annotation=_resolve(parameter.annotation, function))
    return options


def takes_any_key(constructor: Callable[..., Any]) -> bool:
    """Whether the constructor has `**kwargs` with no base class's options for them to stand for."""
    chain = _chain(constructor)
    if not chain or not _has_var_keyword(chain[0]):
        return False
    return len(chain) == 1 or not _parameters(chain[1])


def _chain(constructor: Callable[..., Any]) -> list[Callable[..., Any]]:
    """The functions that a call's keywords reach."""
    if not isinstance(constructor, type):
        return [constructor]
    chain = []
    for base in constructor.__mro__[:-1]:
        if "__init__" in vars(base):
            chain.append(vars(base)["__init__"])
            if not _has_var_keyword(chain[-1]):
                break
    return chain


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = list(inspect.signature(function).parameters.items())
    return dict(parameters[1:] if function.__name__ == "__init__" else parameters)


def _has_var_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(function).values())


def _resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    """One annotation at a time, so that one which can't be resolved doesn't take the others with it."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    namespace = vars(sys.modules.get(function.__module__, typing))
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError:  # a name that exists only for type checkers
        return Any
