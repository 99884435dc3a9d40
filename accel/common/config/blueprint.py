"""Checking a config section against its constructor's signature, to give a `Blueprint` (like AllenNLP's `Lazy`)."""

import inspect
import json
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import core_schema

from accel.common.errors import ConfigurationError, did_you_mean, some_of

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)

KeyPath = tuple[str | int, ...]

T = TypeVar("T")


# Which keys a constructor takes.


def options_of(constructor: Callable[..., Any], without: frozenset[str] = frozenset()) -> dict[str, inspect.Parameter]:
    """Return every key that the constructor may take: its own, and as optional ones those of all its variants."""
    variants = _variants_of(constructor)
    keys = [key for variant in variants.classes.values() for key in own_options(variant, without)] if variants else []
    optional = {key: inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in keys}
    return optional | own_options(constructor, without)


def _variants_of(constructor: Callable[..., Any]) -> "Variants | None":
    variants: Variants | None = _rules(constructor, Configurable).variants
    return variants if variants and _has_var_keyword(_chain(constructor)[0]) else None


def own_options(constructor: Callable[..., Any], without: frozenset[str] = frozenset()) -> dict[str, inspect.Parameter]:
    """Return the named arguments, with annotations resolved. `**kwargs` stands for the arguments of the base class."""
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
    """Return the functions that a call's keywords reach: each `__init__` up the MRO, while they take `**kwargs`."""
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
    # Once Dynamo has run, `nn.Module.__init__` is a wrapper of another name.
    is_method = function.__name__ == "__init__" or (parameters and parameters[0][0] == "self")
    return dict(parameters[1:] if is_method else parameters)


def _has_var_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(function).values())


def _resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    """Resolve one annotation by itself, so that one which can't be resolved doesn't take the others with it."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    namespace = vars(sys.modules.get(function.__module__, typing))
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError:  # a name that exists only for type checkers
        return Any


# Validating one value against its annotation, and locating errors in the config.


class SectionError(ConfigurationError, ValueError):
    """An error at a key path in a config. It is a ValueError so that pydantic adds the path of a nested section."""

    def __init__(self, path: KeyPath, cause: str, unknown_key: bool = False) -> None:
        super().__init__(path, cause, unknown_key)
        self.path = path
        self.cause = cause
        self.unknown_key = unknown_key

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path))}: {self.cause}" if self.path else self.cause


@contextmanager
def located(*path: str) -> Iterator[None]:
    """Prefix `path` to a `ConfigurationError` raised in the block. Errors about a file name their own location."""
    try:
        yield
    except SectionError as error:
        raise SectionError((*path, *error.path), error.cause) from None
    except ConfigurationError as error:
        if type(error) is not ConfigurationError:
            raise
        raise SectionError(path, str(error)) from None


def check_value(key: str, value: Any, annotation: Any) -> Any:
    """Validate the value, and return it converted to its annotation, such as a tuple for a list."""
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
    """Return the parts of pydantic's location that index the value; the others name a union's members."""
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


# Blueprints: config sections that are validated but not yet built.


@dataclass(frozen=True)
class Variants:
    """Classes of which one key of a section picks one. The section also takes the keys of that one's constructor."""

    key: str
    classes: Mapping[str, type]

    def owners(self, key: str) -> list[str]:
        return [name for name, variant in self.classes.items() if key in options_of(variant)]

    def check(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Validate the keys of the variant `name`, and return their converted values. Null leaves a key unset."""
        given = {key: value for key, value in given.items() if value is not None}
        for key in given:
            if (owners := self.owners(key)) and name not in owners:
                raise SectionError((), f"`{key}` is for the {self.key} {some_of(map(repr, owners))}, not '{name}'.")
        arguments = check_arguments(self.classes[name], given, name=name)
        for key, option in options_of(self.classes[name]).items():
            if key not in arguments and option.default is option.empty:
                raise SectionError((key,), f"is required by the {self.key} '{name}'.")
        return arguments


class Configurable:
    """A class whose constructor's annotated arguments are the keys of a config section."""

    supplied_arguments: ClassVar[frozenset[str]] = frozenset()
    """Constructor arguments that the library fills in, and a config can't."""

    refused_keys: ClassVar[dict[str, str]] = {}
    """Keys that users of other tools may bring, each with what to do instead. They may be null or false."""

    key_aliases: ClassVar[dict[str, str]] = {}
    """Other spellings of keys."""

    variants: ClassVar[Variants | None] = None
    """The classes whose keys the constructor's `**kwargs` stand for."""

    @classmethod
    def from_config(cls, config: Any, **supplied: Any) -> Any:
        """Validate a config section and build the object that it describes."""
        return Blueprint.parse(cls, config).build(**supplied)

    @classmethod
    def _choose(cls, section: Any) -> tuple[str, Callable[..., Any], dict[str, Any]]:
        """Return the registered name (empty if there is none), the constructor, and the keys that are for it."""
        if not isinstance(section, Mapping):
            raise SectionError((), f"expected an object, got {show(section)}.")
        return "", cls, dict(section)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return _section_schema(cls, deferred=False)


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
        assert issubclass(base, Configurable)
        name, constructor, given = base._choose(section)
        arguments = check_arguments(constructor, given, base, name)
        rules = _rules(constructor, base)
        for key, option in options_of(constructor, rules.supplied_arguments).items():
            if key not in arguments and option.default is option.empty:
                owner = f" by '{name}'" if name else ""
                ending = f", but {rules.refused_keys[key]}" if key in rules.refused_keys else "."
                raise SectionError((key,), f"is required{owner}{ending}")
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
        return _section_schema(typing.get_args(source)[0], deferred=True)


def check_arguments(
    constructor: Callable[..., Any], given: Mapping[str, Any], base: type[Configurable] = Configurable, name: str = ""
) -> dict[str, Any]:
    """Validate the given keys against the constructor's annotations, and return their converted values."""
    rules = _rules(constructor, base)
    known = own_options(constructor, rules.supplied_arguments)
    variants = _variants_of(constructor)
    chosen = given.get(variants.key) if variants else None
    variant = variants.classes.get(chosen) if variants and isinstance(chosen, str) else None
    arguments, of_variant = {}, {}
    for key, value in _without_aliases(given, rules).items():
        if key in known:
            arguments[key] = check_value(key, value, known[key].annotation)
        elif variants and variants.owners(key):
            of_variant[key] = value
        elif key in rules.refused_keys:
            if value is not None and value is not False:  # turning it off asks for nothing
                raise SectionError((key,), f"is not supported: {rules.refused_keys[key]}")
        elif takes_any_key(constructor) and not variants and key not in rules.supplied_arguments:
            arguments[key] = value
        else:
            raise _unknown_key(key, known | (options_of(variant) if variant else {}), name)
    # A subclass may pick the variant itself, or pass it further keys. Its keys are then checked when it is built.
    if variants and variant and "variants" in vars(constructor):
        of_variant = variants.check(str(chosen), of_variant)
    return arguments | of_variant


def _section_schema(base: type, deferred: bool) -> core_schema.CoreSchema:
    """Return a pydantic schema that parses a section, so that one may stand in a list or a union too."""

    def parse(section: Any) -> Any:
        if isinstance(section, base):
            return section
        blueprint: Blueprint[Any] = Blueprint.parse(base, section)
        blueprint.deferred = deferred
        return blueprint

    return core_schema.no_info_plain_validator_function(parse)


def _rules(constructor: Callable[..., Any], base: type[Configurable]) -> type[Configurable]:
    return constructor if isinstance(constructor, type) and issubclass(constructor, Configurable) else base


def _without_aliases(given: Mapping[str, Any], rules: type[Configurable]) -> dict[str, Any]:
    renamed = dict(given)
    for alias, key in rules.key_aliases.items():
        if alias in renamed:
            if key in renamed:
                raise SectionError((alias,), f"is another spelling of '{key}'; give only one of them.")
            renamed[key] = renamed.pop(alias)
    return renamed


def _unknown_key(key: str, known: Collection[str], name: str) -> SectionError:
    candidates = [*known, "type"] if name else known
    owner = f"'{name}'" if name else "This section"
    takes = f"{owner} takes: {', '.join(known) or 'no options'}."
    return SectionError((key,), f"unknown key.{did_you_mean(key, candidates)} {takes}", unknown_key=True)


def _build_nested(value: Any, supplied: dict[str, Any]) -> Any:
    if isinstance(value, Blueprint):
        return value if value.deferred else value.build(**supplied)
    if type(value) in (list, tuple):
        return type(value)(_build_nested(item, supplied) for item in value)
    if type(value) is dict:
        return {key: _build_nested(item, supplied) for key, item in value.items()}
    return value
