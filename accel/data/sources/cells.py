"""Lists and objects that were written into one cell of a table, by JSON, Python, pandas or NumPy."""

import ast
import json
import re
import warnings
from typing import Any

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# The groups are not possessive: before Python 3.11.5, such a group keeps the start of a match that failed, as in `1e`.
_NUMBER = r"-?[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?"
# NumPy puts no commas between an array's items, and from version 2 it writes a scalar as `np.str_('a')`.
_ITEM = re.compile(rf"(?:np\.\w+\()?({_STRING}|{_NUMBER})\)?(?:\s*+,\s*+|\s++|\Z)", re.DOTALL)
# Python's parser needs hundreds of bytes for each character.
_MAX_LITERAL_CHARACTERS = 1 << 22


def parse_list(cell: str) -> list[Any] | None:
    """The strings and numbers of a cell such as `['a', 'b']`, `["a", "b"]` or `[1 2]`. None if it is no such list."""
    if cell[:1] + cell[-1:] not in ("[]", "()"):
        return None
    parsed = _from_json(cell)
    if isinstance(parsed, list):
        return parsed

    # Item by item, since Python would join NumPy's `['a' 'b']` into one string.
    inside = cell[1:-1].strip()
    items = []
    position = 0
    while position < len(inside):
        match = _ITEM.match(inside, position)
        item = _from_python(match[1]) if match else None
        if match is None or item is None:
            return None
        items.append(item)
        position = match.end()
    return items


def parse_nested(cell: str) -> dict[str, Any] | list[Any] | None:
    """The object or list in a cell, or None."""
    parsed = parse_list(cell) or _from_json(cell) or _from_python(cell)
    return parsed if isinstance(parsed, dict | list) else None


def _from_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _from_python(text: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARACTERS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
