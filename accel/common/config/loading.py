"""Jsonnet files and overrides, read into plain dicts."""

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel.common.config.jsonnet import MAX_CONFIG_CHARACTERS, evaluate
from accel.common.credentials import without_credentials
from accel.common.errors import ConfigurationError
from accel.common.storage.paths import local_path
from accel.common.storage.text_files import read_text

Override = str | Mapping[str, Any]
"""`KEY=VALUE`, or an object with dotted keys: as a dict, or in Jsonnet."""
Overrides = Override | Sequence[Override] | None

_ASSIGNMENT = re.compile(r"\s*([\w./-]+)\s*=(.*)", re.DOTALL)
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}(_[0-9]{3})*)")
_REAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_START_OF_JSONNET = re.compile(r"""[\['"]|\{(?![{%#])""")  # `{{`, `{%` and `{#` start a chat template
_PUNCTUATION = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[\[\]{}(),]""", re.DOTALL)


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = None) -> dict[str, Any]:
    """Evaluate a config file, or copy a dict, and apply the overrides in order."""
    if isinstance(source, Mapping):
        config = _as_json(source, "config")
    else:
        path = local_path(source)
        config = evaluate(read_text(path, MAX_CONFIG_CHARACTERS), without_credentials(str(source)), path.parent)
    applied: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str | Mapping) else overrides or []:
        changes = _as_json(parse_override(override) if isinstance(override, str) else override, "overrides")
        # A section's type is set before its options, which a change of type would remove.
        for dotted in sorted(changes, key=lambda key: (key.count("."), not key.endswith(".type"))):
            _override(config, dotted, changes[dotted])
            applied = {key: value for key, value in applied.items() if not f"{key}.".startswith(f"{dotted}.")}
            if dotted.endswith(".type"):  # the options that earlier overrides gave the section still count
                for key, value in applied.items():
                    if key.startswith(dotted.removesuffix("type")):
                        _override(config, key, value)
            applied[dotted] = changes[dotted]
    return config


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf's dotted key and value."""
    if isinstance(config, dict | list) and config:
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from flatten(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], config


def parse_override(text: str) -> dict[str, Any]:
    """Return the values that `KEY=VALUE` or a Jsonnet object gives, by their dotted keys."""
    if assignment := _ASSIGNMENT.fullmatch(text):
        return {assignment[1]: _parse_value(*assignment.groups())}
    if re.fullmatch(r"\s*[\w./-]+\s*", text):
        raise ConfigurationError(f"overrides: {text.strip()}: has no value. Write KEY=VALUE, or a Jsonnet object.")
    return evaluate(text, "overrides", Path.cwd()) if text.strip() else {}


def split_choices(text: str) -> tuple[str, list[str]]:
    """Split `KEY=A,B` into the key and the text of each value. A list, an object or a quoted text keeps its commas."""
    assignment = _ASSIGNMENT.fullmatch(text)
    if not assignment:
        raise ConfigurationError(
            f"{text[:80]!r} is not KEY=A,B: a dotted key, then its values with only commas between."
        )
    key, values = assignment.groups()
    choices: list[str] = []
    start = 0
    while start <= len(values):
        end = _end_of_value(values, start)
        choices.append(values[start:end])
        start = end + 1
    return key, choices


def _end_of_value(text: str, start: int) -> int:
    if not _START_OF_JSONNET.match(text[start:].lstrip()):  # an apostrophe or a bracket within a text opens nothing
        return (text + ",").index(",", start)
    depth = 0
    for token in _PUNCTUATION.finditer(text, start):
        depth += (token[0] in ("[", "{", "(")) - (token[0] in ("]", "}", ")"))
        if token[0] == "," and depth <= 0:
            return token.start()
    return len(text)


def _parse_value(key: str, text: str) -> Any:
    """Return the number, constant, list, object or quoted text that `text` spells, and else the text itself."""
    value = text.strip()
    if not value:  # as when a shell variable is not set
        raise ConfigurationError(f"overrides: {key}: has no value. Write null to unset it, or '' for an empty text.")
    if value in _CONSTANTS:
        return _CONSTANTS[value]
    if _INTEGER.fullmatch(value):
        return int(value)
    if _REAL.fullmatch(value):
        return float(value)
    if not _START_OF_JSONNET.match(value):
        return text if text == text.lstrip() else value
    try:
        return evaluate(f"{{value: {value}\n}}", f"overrides: {key}", Path.cwd())["value"]
    except ConfigurationError as error:
        raise ConfigurationError(
            f"{error} Put each text in quotes that the shell keeps: \"{key}=['a', 'b']\"."
        ) from None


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
