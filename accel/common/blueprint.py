"""A config section, checked against the constructor that it describes and ready to be built."""

import inspect
import json
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import core_schema

from accel.common.errors import ConfigurationError, did_you_mean
from accel.common.registrable import Configurable, Registrable

T = TypeVar("T")
KeyPath = tuple[str | int, ...]


class SectionError(ConfigurationError, ValueError):
    """A fault at a place in a config. It is a ValueError so that pydantic adds the way to a nested section."""

    def __init__(self, path: KeyPath, cause: str, unknown_key: bool = False) -> None:
        super().__init__(path, cause, unknown_key)
        self.path, self.cause, self.unknown_key = path, cause, unknown_key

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


class Blueprint(Generic[T]):
    """As a constructor's annotation, `Blueprint[Base]` asks for the section unbuilt, to be built later."""

    def __init__(self, name: str, constructor: Callable[..., T], arguments: dict[str, Any]) -> None:
        self.name = name
        """The registered name; empty for a class that is not registrable."""
        self.constructor, self.arguments = constructor, arguments
        self.deferred = True

    def __repr__(self) -> str:
        return f"Blueprint({self.name!r}, {self.arguments!r})"

    @staticmethod
    def parse(base: type[T], section: Any) -> "Blueprint[T]":
        assert issubclass(base, Configurable)
        if isinstance(section, str) and issubclass(base, Registrable):
            section = {"type": section}
        if not isinstance(section, Mapping):
            raise SectionError((), f"expected an object, got {_show(section)}.")
        given = dict(section)
        name, constructor = _choose(base, given.pop("type", None)) if issubclass(base, Registrable) else ("", base)
        arguments = check_arguments(constructor, given, base, name)
        rules = _rules(constructor, base)
        for key, option in options_of(constructor, rules.supplied_arguments).items():
            if key not in arguments and option.default is option.empty:
                hint = f", but {rules.refused_keys[key]}" if key in rules.refused_keys else "."
                raise SectionError((key,), "is required" + (f" by '{name}'" if name else "") + hint)
        return Blueprint(name, constructor, arguments)

    def build(self, **supplied: Any) -> T:
        """Call the constructor. Of `supplied`, it gets the arguments that it names, as do the sections inside it."""
        accepted = options_of(self.constructor)
        arguments = {}
        for key, value in self.arguments.items():
            with located(key):
                arguments[key] = _build_nested(value, supplied)
        try:
            return self.constructor(**{key: value for key, value in supplied.items() if key in accepted} | arguments)
        except TypeError as error:  # `**kwargs` let a key through that nothing behind them takes
            for key in arguments.keys() - accepted:
                if f"unexpected keyword argument '{key}'" in str(error):
                    raise _unknown_key(key, options_of(self.constructor, frozenset(supplied)), self.name) from None
            raise

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return section_schema(typing.get_args(source)[0], deferred=True)


def check_arguments(
    constructor: Callable[..., Any], given: Mapping[str, Any], base: type[Configurable] = Configurable, name: str = ""
) -> dict[str, Any]:
    """The given keys, validated against the constructor's annotations."""
    rules, given = _rules(constructor, base), dict(given)
    for alias, key in rules.key_aliases.items():
        if alias in given:
            if key in given:
                raise SectionError((alias,), f"is another spelling of '{key}'; give only one of them.")
            given[key] = given.pop(alias)
    known = options_of(constructor, rules.supplied_arguments)
    takes_any = _takes_any_key(constructor)
    arguments = {}
    for key, value in given.items():
        if key in known:
            arguments[key] = _validate(key, value, known[key].annotation)
        elif key in rules.refused_keys:
            if value is not None and value is not False:  # turning it off asks for nothing
                raise SectionError((key,), f"is not supported: {rules.refused_keys[key]}")
        elif takes_any and key not in rules.supplied_arguments:
            arguments[key] = value
        else:
            raise _unknown_key(key, known, name)
    return arguments


def _unknown_key(key: str, known: Collection[str], name: str) -> SectionError:
    candidates = [*known, "type"] if name else known
    owner = f"'{name}'" if name else "This section"
    takes = f"{owner} takes: {', '.join(known) or 'no options'}."
    return SectionError((key,), f"unknown key.{did_you_mean(key, candidates)} {takes}", unknown_key=True)


def _rules(constructor: Callable[..., Any], base: type[Configurable]) -> type[Configurable]:
    return constructor if isinstance(constructor, type) and issubclass(constructor, Configurable) else base


def section_schema(base: type, deferred: bool) -> core_schema.CoreSchema:
    def parse(section: Any) -> Any:
        if isinstance(section, base):
            return section
        blueprint: Blueprint[Any] = Blueprint.parse(base, section)
        blueprint.deferred = deferred
        return blueprint

    return core_schema.no_info_plain_validator_function(parse)


def options_of(constructor: Callable[..., Any], without: frozenset[str] = frozenset()) -> dict[str, inspect.Parameter]:
    """The named arguments, with annotations resolved. `**kwargs` stands for the arguments of the base class."""
    options: dict[str, inspect.Parameter] = {}
    for depth, function in enumerate(_chain(constructor)):
        for name, parameter in _parameters(function).items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and name not in without:
                inherited = depth > 0 and parameter.default is parameter.empty
                parameter = parameter.replace(default=None) if inherited else parameter  # the subclass may pass it
                options.setdefault(name, parameter.replace(annotation=_resolve(parameter.annotation, function)))
    return options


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


def _takes_any_key(constructor: Callable[..., Any]) -> bool:
    """Whether the constructor has `**kwargs` with no base class's options for them to stand for."""
    chain = _chain(constructor)
    return bool(chain) and _has_var_keyword(chain[0]) and not any(_parameters(base) for base in chain[1:2])


def _resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    namespace = vars(sys.modules.get(function.__module__, typing))
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError:  # a name that exists only for type checkers
        return Any


def _choose(base: type[Registrable], name: Any) -> tuple[str, Callable[..., Any]]:
    name = base.default_implementation if name is None else name
    if not isinstance(name, str):
        cause = "is required" if name is None else f"expected a name, got {_show(name)}"
        raise SectionError(("type",), f"{cause}. Registered: {', '.join(base.list_available())}.")
    try:
        return name, base.by_name(name)
    except ConfigurationError as error:
        raise SectionError(("type",), str(error)) from None


def _validate(key: str, value: Any, annotation: Any) -> Any:
    try:
        adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    except PydanticUserError:  # a dataclass or a pydantic model brings its own config
        adapter = TypeAdapter(annotation)
    try:
        checked = adapter.validate_python(value)
    except ValidationError as error:
        raise _explain(key, value, error) from None
    if isinstance(value, bool) and not isinstance(checked, bool):
        raise SectionError((key,), f"expected a number, got {_show(value)}.")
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
    return SectionError((key, *path), f"{wanted.removeprefix('input ')}; got {_show(fault['input'])}.")


def _within(value: Any, location: KeyPath) -> KeyPath:
    """The parts of pydantic's location that index the value; the others name a union's members."""
    path: list[str | int] = []
    for part in location:
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            path.append(part)
            value = value[part]
    return tuple(path)


def _build_nested(value: Any, supplied: dict[str, Any]) -> Any:
    if isinstance(value, Blueprint):
        return value if value.deferred else value.build(**supplied)
    if type(value) in (list, tuple):
        return type(value)(_build_nested(item, supplied) for item in value)
    if type(value) is dict:
        return {key: _build_nested(item, supplied) for key, item in value.items()}
    return value


def _show(value: Any) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
