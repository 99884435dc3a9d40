"""The registry: classes that a config picks by name, and importing the modules in which users register their own."""

import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from accel.common.config.blueprint import Configurable as Configurable
from accel.common.config.blueprint import SectionError, show
from accel.common.errors import ConfigurationError, did_you_mean
from accel.common.storage.text_files import read_lines

logger = logging.getLogger(__name__)


# Classes that a config can pick by name.


T = TypeVar("T", bound=type)


class Registrable(Configurable):
    """A base class whose subclasses are registered under names. Each direct subclass has its own names."""

    default_implementation: ClassVar[str | None] = None

    builtin_modules: ClassVar[tuple[str, ...]] = ()
    """The modules that register the library's own implementations; imported at the first look-up."""

    refused_types: ClassVar[dict[str, str]] = {}
    """Names that users of other tools may bring, each with what to do instead."""

    _registries: ClassVar[dict[type, dict[str, tuple[type, str | None]]]] = {}

    @classmethod
    def register(cls, name: str, constructor: str | None = None, exist_ok: bool = False) -> Callable[[T], T]:
        """A class decorator. `constructor` names a classmethod to call in place of the class."""

        def add(subclass: T) -> T:
            # Looking at the registry imports the built-in modules, which one of them must not set off.
            is_builtin = subclass.__module__.startswith("accel.")
            registry = cls._registries.setdefault(cls._kind(), {}) if is_builtin else cls._registry()
            if name in registry and not exist_ok and not _is_redefinition(registry[name][0], subclass):
                existing = registry[name][0]
                raise ConfigurationError(
                    f"Can't register {subclass.__name__} as {cls._kind().__name__} '{name}': the name belongs to "
                    f"{existing.__module__}.{existing.__name__}. Choose another, or pass exist_ok=True to replace it."
                )
            registry[name] = (subclass, constructor)
            return subclass

        return add

    @classmethod
    def by_name(cls, name: str) -> Callable[..., Any]:
        """The class registered as `name`, or its named constructor."""
        subclass, constructor = cls.resolve_class_name(name)
        return getattr(subclass, constructor) if constructor else subclass

    @classmethod
    def resolve_class_name(cls, name: str) -> tuple[type, str | None]:
        """The class and the constructor's name. An unregistered name with a dot is imported as `module.Class`."""
        registry = cls._registry()
        kind = cls._kind()
        if name in registry:
            return registry[name]
        if name in cls.refused_types:
            raise ConfigurationError(f"'{name}' is not supported: {cls.refused_types[name]}")
        module_name, _, class_name = name.rpartition(".")
        if module_name and not module_name.startswith("."):
            try:
                found = getattr(importlib.import_module(module_name), class_name)
            except (ModuleNotFoundError, AttributeError) as error:
                raise ConfigurationError(f"can't import '{name}' as a {kind.__name__}: {error}.") from None
            if not isinstance(found, type):
                raise ConfigurationError(f"'{name}' is not a class.")
            return found, None
        raise ConfigurationError(
            f"no {kind.__name__} is named '{name}'.{did_you_mean(name, registry)} "
            f"Registered: {', '.join(cls.list_available())}. For your own, pass --include-package."
        )

    @classmethod
    def list_available(cls) -> list[str]:
        """The default first, then the others in the order of registration."""
        names = list(cls._registry())
        default = cls._kind().default_implementation
        if default is not None and default not in names:
            raise ConfigurationError(f"The default {cls._kind().__name__}, '{default}', is not registered.")
        return sorted(names, key=lambda name: name != default)

    def registered_name(self) -> str:
        """The name of this object's class; for one that was never registered, `module.Class`."""
        names = (name for name, (subclass, _) in self._registry().items() if subclass is type(self))
        return next(names, f"{type(self).__module__}.{type(self).__qualname__}")

    @classmethod
    def _choose(cls, section: Any) -> tuple[str, Callable[..., Any], dict[str, Any]]:
        _, _, given = super()._choose({"type": section} if isinstance(section, str) else section)
        name = given.pop("type", None)
        name = cls.default_implementation if name is None else name
        if not isinstance(name, str):
            cause = "is required" if name is None else f"expected a name, got {show(name)}"
            raise SectionError(("type",), f"{cause}. Registered: {', '.join(cls.list_available())}.")
        try:
            return name, cls.by_name(name), given
        except ConfigurationError as error:
            raise SectionError(("type",), str(error)) from None

    @classmethod
    def _kind(cls) -> type["Registrable"]:
        return next((base for base in cls.__mro__ if Registrable in base.__bases__), cls)

    @classmethod
    def _registry(cls) -> dict[str, tuple[type, str | None]]:
        for module in cls._kind().builtin_modules:
            importlib.import_module(module)
        return cls._registries.setdefault(cls._kind(), {})


_asked_for: list[str] = []


def import_in_workers(module: str) -> None:
    """For a module that registers no class, but that workers need all the same: one that brings a device, say."""
    _asked_for.append(module)


def registering_modules() -> list[str]:
    """The modules that have registered a class, which a worker must import to find the same names."""
    classes = (subclass for registry in Registrable._registries.values() for subclass, _ in registry.values())
    return list(dict.fromkeys([*_asked_for, *(subclass.__module__ for subclass in classes)]))


def registrations() -> list[tuple[type[Registrable], str, type, str | None]]:
    """Each registered class, as its base, its name, itself and its named constructor."""
    registries: dict[Any, dict[str, tuple[type, str | None]]] = Registrable._registries
    return [(kind, name, *entry) for kind, registry in registries.items() for name, entry in registry.items()]


def is_main_interactive() -> bool:
    """Whether `__main__` is a notebook or a prompt, which no other process can import."""
    names = vars(sys.modules["__main__"])
    # An editor's interactive window gives IPython the `__file__` of the script whose cells it runs.
    return "get_ipython" in names or not os.path.isfile(names.get("__file__") or "")


def _is_redefinition(existing: type, newcomer: type) -> bool:
    """Whether a notebook's cell was run again, or a module reloaded."""
    if existing is newcomer or existing.__module__ != newcomer.__module__:
        return False
    if existing.__module__ == "__main__":
        return is_main_interactive()
    return existing.__qualname__ == newcomer.__qualname__ and "<locals>" not in existing.__qualname__


# Importing the modules in which users register their own classes.


PLUGINS_FILE = ".accel_plugins"
ENTRY_POINT_GROUP = "accel.plugins"

_imported: dict[str, None] = {}
"""The names of the plugins' modules, in the order of their import."""


def import_plugins(packages: Iterable[str] = ()) -> None:
    """Import the installed plugins, those in the working directory's `.accel_plugins`, and `packages`."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except ImportError as error:  # one broken installation shouldn't stop the runs that don't use it
            _warn_once(f"The installed plugin '{entry.name}' can't be imported: {error}")
        else:
            _imported[entry.module] = None
    if Path(PLUGINS_FILE).is_file():
        for number, line in enumerate(read_lines(PLUGINS_FILE), 1):
            if name := line.partition("#")[0].strip():
                _import_package(name, f"{PLUGINS_FILE}: line {number}")
    for name in packages:
        _import_package(name, "--include-package")


def plugin_modules() -> list[str]:
    """What `import_plugins` has imported here. A worker imports the same, since a plugin may bring its device."""
    return list(_imported)


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _import_package(name: str, place: str) -> None:
    """Import a module, or a package with all its submodules."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    hint = " Give a module's name, not its file's." if "/" in name or name.endswith(".py") else ""
    missing = ConfigurationError(f"{place}: no module is named '{name}' here or on PYTHONPATH.{hint}")
    if not all(name.split(".")):
        raise missing
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise  # the plugin's own import failed, and its traceback shows where
    _imported[name] = None
    for inner in pkgutil.walk_packages(getattr(module, "__path__", []), f"{name}."):
        if not inner.name.endswith(".__main__"):
            importlib.import_module(inner.name)
            _imported[inner.name] = None
