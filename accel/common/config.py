"""Jsonnet files and overrides, read into plain dicts."""

import copy
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import rjsonnet

from accel.common.errors import ConfigurationError
from accel.common.paths import local_path
from accel.common.text_files import read_text

MAX_CONFIG_CHARACTERS = 1 << 20
MAX_NESTING = 100
_MAIN = "<config>"  # the text is imported under this name, so that its own imports are relative to its folder
_PARSER_STACK_BYTES = 1 << 30  # address space only: the parser recurses once for each operator in a chain

_TOKENS = re.compile(
    r"""//[^\n]*|\#[^\n]*|/\*.*?(?:\*/|\Z)|\|\|\|.*?(?:\n\s*\|\|\||\Z)"""
    r"""|@"[^"]*"?|@'[^']*'?|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|(?P<mark>[\[\]{}()\u00a0\u201c\u201d\u2018\u2019])""",
    re.DOTALL,
)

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
    for dotted, value in sorted(changes.items(), key=lambda item: (item[0].count("."), not item[0].endswith(".type"))):
        _override(config, dotted, value)
    return config


def evaluate(text: str, name: str, folder: Path) -> dict[str, Any]:
    """Evaluate Jsonnet that should give an object. Its imports are relative to `folder`."""
    if not text.strip():
        raise ConfigurationError(f"{name}: is empty; expected a JSON or Jsonnet object.")
    screened, import_faults = _screen(text, name), list[ConfigurationError]()

    def read_import(base: str, relative: str) -> tuple[str, str]:
        if relative == _MAIN:
            return str(folder.resolve() / Path(name).name), screened
        path = Path(base, relative)
        try:
            other = read_text(path, MAX_CONFIG_CHARACTERS)
            return str(path.resolve()), _screen(other, str(path)) if path.suffix.endswith(("sonnet", "json")) else other
        except ConfigurationError as error:
            import_faults.append(error)
            raise

    variables = {key: value for key, value in os.environ.items() if _is_unicode(key + value)}
    options: dict[str, Any] = {"ext_vars": variables, "import_callback": read_import, "preserve_order": True}
    usual_stack = threading.stack_size(_PARSER_STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as thread:
            output = thread.submit(rjsonnet.evaluate_snippet, _MAIN, f"import '{_MAIN}'", **options).result()
        value = json.loads(output)
    except RuntimeError as error:  # a RecursionError too
        cause = import_faults[0] if import_faults else _tidy(str(error))
        raise ConfigurationError(f"{name}: {cause}") from None
    finally:
        threading.stack_size(usual_stack)
    if not isinstance(value, dict):
        raise ConfigurationError(f"{name}: expected an object ({{...}}), got {output.strip()[:40]}.")
    return value


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, under its dotted key."""
    if isinstance(config, dict | list) and config:
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from flatten(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], config


def _screen(text: str, name: str) -> str:
    """Refuse nesting past the limit, and deal with what word processors put between the strings."""
    depth = 0

    def visit(token: re.Match[str]) -> str:
        nonlocal depth
        mark = token["mark"]
        if mark is None or mark == "\u00a0":
            return " " if mark else token[0]
        depth += (mark in "[{(") - (mark in "]})")
        if depth > MAX_NESTING or not mark.isascii():
            cause = f"is nested more than {MAX_NESTING} deep" if mark.isascii() else f"has a curly quote ({mark})"
            line = text.count("\n", 0, token.start()) + 1
            raise ConfigurationError(f"{name}: line {line} {cause}.")
        return mark

    return _TOKENS.sub(visit, text)


def _tidy(message: str) -> str:
    lines = [" ".join(line.split())[:300] for line in message.splitlines() if line.strip() and _MAIN not in line]
    hint = " Set it in the environment." if "external variable" in message else ""
    return "; ".join(lines[:4]) + "." + hint


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def _as_json(value: Mapping[str, Any], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(value), default=os.fspath)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"{name}: holds a value that JSON can't express ({error}).") from None


def _override(config: dict[str, Any], dotted: str, value: Any) -> None:
    parts = dotted.split(".")
    node: Any = config
    for depth, part in enumerate(parts):
        place, key = ".".join(parts[:depth]), _index(node, part, dotted, ".".join(parts[:depth]))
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
