"""Jsonnet files and overrides, read into plain dicts."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accel.common.errors import ConfigurationError
from accel.common.jsonnet import MAX_CONFIG_CHARACTERS
from accel.common.jsonnet import evaluate as evaluate
from accel.common.paths import local_path
from accel.common.text_files import read_text

Overrides = str | Mapping[str, Any] | None


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = None) -> dict[str, Any]:
    """Evaluate a config file, or copy a dict, and apply the overrides."""
    if isinstance(source, Mapping):
        config = _as_json(source, "config")
    else:
        path = local_path(source)
        config = evaluate(read_text(path, MAX_CONFIG_CHARACTERS), str(source), path.parent)
    if isinstance(overrides, str):
        overrides = evaluate(overrides, "overrides", Path.cwd()) if overrides.strip() else None
    changes = _as_json(overrides or {}, "overrides")
    # A section's type is set before its options, which a change of type would remove.
    for dotted in sorted(changes, key=lambda key: (key.count("."), not key.endswith(".type"))):
        _override(config, dotted, changes[dotted])
    return config


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, under its dotted key."""
    if isinstance(config, dict | list) and config:
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from flatten(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], config


def _as_json(value: Mapping[str, Any], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(value), default=os.fspath)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"{name}: holds a value that JSON can't express ({error}).") from None


def _override(config: dict[str, Any], dotted: str, value: Any) -> None:
    parts = dotted.split(".")
    node: Any = config
    for depth, part in enumerate(parts):
        place = ".".join(parts[:depth])
        key = _index(node, part, dotted, place)
        if depth == len(parts) - 1:
            # Another type has other options, so the old type's must go.
            if key == "type" and place and node.get("type", value) != value:
                node.clear()
            node[key] = copy.deepcopy(value)
            return
        if isinstance(node, dict) and node.get(key) is None:
            node[key] = {}  # an optional section; if it is misspelt, validation names it
        elif isinstance(node[key], str):
            node[key] = {"type": node[key]}
        node = node[key]


def _index(node: Any, part: str, dotted: str, place: str) -> str | int:
    if isinstance(node, dict) and part:
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    if isinstance(node, list):
        cause = f"'{place}' is a list of {len(node)}, so '{part}' is not an index into it."
    else:
        cause = f"'{place}' is {json.dumps(node)}, which has no keys." if part else "a key is empty."
    raise ConfigurationError(f"overrides: {dotted}: {cause}")
