"""A config section, checked against the constructor that it describes and ready to be built."""

import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

from pydantic_core import core_schema

from accel.common.config_values import SectionError as SectionError
from accel.common.config_values import check_value, show
from accel.common.config_values import located as located
from accel.common.errors import ConfigurationError, did_you_mean
from accel.common.signatures import options_of as options_of
from accel.common.signatures import takes_any_key

T = TypeVar("T")


class KeyRules:
    """What a class can say about its config section, beyond the arguments of its constructor."""

    supplied_arguments: ClassVar[frozenset[str]] = frozenset()
    """Constructor arguments that the library fills in, and a config can't."""

    refused_keys: ClassVar[dict[str, str]] = {}
    """Keys that users of other tools may bring, each with what to do instead. They may be null or false."""

    key_aliases: ClassVar[dict[str, str]] = {}
    """Other spellings of keys."""


@runtime_checkable
class _Registry(Protocol):
    """A base class whose sections choose a subclass by their `type`."""

    default_implementation: str | None

    def by_name(self, name: str) -> Callable[..., Any]: ...

    def list_available(self) -> list[str]: ...


class Blueprint(Generic[T]):
    """As a constructor's annotation, `Blueprint[Base]` asks for the section unbuilt, to be built later."""

    def __init__(self, name: str, constructor: Callable[..., T], arguments: dict[str, Any]) -> None:
        self.name = name
        """The registered name; empty for a class that is not registrable."""
        self.constructor = constructor
        self.arguments = arguments
        self.deferred = True
        """Whether the section around this one gets it unbuilt."""

    def __repr__(self) -> str:
        return f"Blueprint({self.name!r}, {self.arguments!r})"

    @staticmethod
    def parse(base: type[T], section: Any) -> "Blueprint[T]":
        assert issubclass(base, KeyRules)
        registry = base if isinstance(base, _Registry) else None
        if isinstance(section, str) and registry:
            section = {"type": section}
        if not isinstance(section, Mapping):
            raise SectionError((), f"expected an object, got {show(section)}.")
        given = dict(section)
        name, constructor = _choose(registry, given.pop("type", None)) if registry else ("", base)
        arguments = check_arguments(constructor, given, base, name)
        _check_required(constructor, arguments, _rules(constructor, base), name)
        return Blueprint(name, constructor, arguments)

    def build(self, **supplied: Any) -> T:
        """Call the constructor. Of `supplied`, it gets the arguments that it names, as do the sections inside it."""
        accepted = options_of(self.constructor)
        arguments = {}
        for key, value in self.arguments.items():
            with located(key):
                arguments[key] = _build_nested(value, supplied)
        wanted = {key: value for key, value in supplied.items() if key in accepted}
        try:
            return self.constructor(**wanted | arguments)
        except TypeError as error:  # `**kwargs` let a key through that nothing behind them takes
            for key in arguments.keys() - accepted:
                if f"unexpected keyword argument '{key}'" in str(error):
                    raise _unknown_key(key, options_of(self.constructor, frozenset(supplied)), self.name) from None
            raise

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return section_schema(typing.get_args(source)[0], deferred=True)


def check_arguments(
    constructor: Callable[..., Any], given: Mapping[str, Any], base: type[KeyRules] = KeyRules, name: str = ""
) -> dict[str, Any]:
    """The given keys, validated against the constructor's annotations."""
    rules = _rules(constructor, base)
    known = options_of(constructor, rules.supplied_arguments)
    arguments = {}
    for key, value in _without_aliases(given, rules).items():
        if key in known:
            arguments[key] = check_value(key, value, known[key].annotation)
        elif key in rules.refused_keys:
            if value is not None and value is not False:  # turning it off asks for nothing
                raise SectionError((key,), f"is not supported: {rules.refused_keys[key]}")
        elif takes_any_key(constructor) and key not in rules.supplied_arguments:
            arguments[key] = value
        else:
            raise _unknown_key(key, known, name)
    return arguments


def section_schema(base: type, deferred: bool) -> core_schema.CoreSchema:
    """Lets pydantic meet a section anywhere in an annotation, such as in a list or a union."""

    def parse(section: Any) -> Any:
        if isinstance(section, base):
            return section
        blueprint: Blueprint[Any] = Blueprint.parse(base, section)
        blueprint.deferred = deferred
        return blueprint

    return core_schema.no_info_plain_validator_function(parse)


def _rules(constructor: Callable[..., Any], base: type[KeyRules]) -> type[KeyRules]:
    return constructor if isinstance(constructor, type) and issubclass(constructor, KeyRules) else base


def _without_aliases(given: Mapping[str, Any], rules: type[KeyRules]) -> dict[str, Any]:
    renamed = dict(given)
    for alias, key in rules.key_aliases.items():
        if alias in renamed:
            if key in renamed:
                raise SectionError((alias,), f"is another spelling of '{key}'; give only one of them.")
            renamed[key] = renamed.pop(alias)
    return renamed


def _check_required(constructor: Callable[..., Any], given: Collection[str], rules: type[KeyRules], name: str) -> None:
    for key, option in options_of(constructor, rules.supplied_arguments).items():
        if key not in given and option.default is option.empty:
            owner = f" by '{name}'" if name else ""
            ending = f", but {rules.refused_keys[key]}" if key in rules.refused_keys else "."
            raise SectionError((key,), f"is required{owner}{ending}")


def _unknown_key(key: str, known: Collection[str], name: str) -> SectionError:
    candidates = [*known, "type"] if name else known
    owner = f"'{name}'" if name else "This section"
    takes = f"{owner} takes: {', '.join(known) or 'no options'}."
    return SectionError((key,), f"unknown key.{did_you_mean(key, candidates)} {takes}", unknown_key=True)


def _choose(registry: _Registry, name: Any) -> tuple[str, Callable[..., Any]]:
    name = registry.default_implementation if name is None else name
    if not isinstance(name, str):
        cause = "is required" if name is None else f"expected a name, got {show(name)}"
        raise SectionError(("type",), f"{cause}. Registered: {', '.join(registry.list_available())}.")
    try:
        return name, registry.by_name(name)
    except ConfigurationError as error:
        raise SectionError(("type",), str(error)) from None


def _build_nested(value: Any, supplied: dict[str, Any]) -> Any:
    if isinstance(value, Blueprint):
        return value if value.deferred else value.build(**supplied)
    if type(value) in (list, tuple):
        return type(value)(_build_nested(item, supplied) for item in value)
    if type(value) is dict:
        return {key: _build_nested(item, supplied) for key, item in value.items()}
    return value
