"""Importing the modules in which users register their own classes."""

import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from accel.common.errors import ConfigurationError
from accel.common.text_files import read_lines

logger = logging.getLogger(__name__)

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
