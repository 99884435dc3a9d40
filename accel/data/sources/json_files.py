"""The objects of a JSON Lines file or a JSON array, each with the number of its line."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from accel.common.errors import DataError
from accel.common.text_files import is_longer_than, read_lines
from accel.data.sources.fields import GIVEN_TWICE
from accel.data.sources.oddities import Oddities

MAX_JSON_ARRAY_CHARACTERS = 1 << 30
_LINES_JOINED_AT_ONCE = 10_000
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_COMMENT = r"^[ \t]*+(?P<comment>(?:#|//|```).*)"
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|' + _COMMENT, re.MULTILINE)
_LEFT_OUT_COMMENTS = "left out {} of comment"


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//", "```"))


def read_json_lines(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with Oddities(path) as oddities:
        for number, line in enumerate(read_lines(path, encoding), 1):
            if is_comment(line):
                oddities.add(_LEFT_OUT_COMMENTS, number, line)
            elif line.strip():
                try:
                    item = _DECODER.decode(line.strip().removesuffix(","))
                except (ValueError, RecursionError) as error:
                    hint = " JSON Lines has one whole object on each line."
                    raise _bad_json(path, number, error, hint) from None
                yield number, item


def read_json_array(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    text = _without_comments(_whole_text(path, encoding), path)
    position = _next_item(text, text.index("[") + 1)
    number = 1
    counted_to = 0
    while not text.startswith("]", position):
        number += text.count("\n", counted_to, position)
        counted_to = position
        try:
            item, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, getattr(error, "lineno", number), error) from None
        yield number, item
        position = _next_item(text, end)
    if text[position + 1 :].strip():
        number += text.count("\n", counted_to, position)
        raise DataError(f"{path}: line {number}: more follows the end of the array.")


def _next_item(text: str, position: int) -> int:
    gap = _BETWEEN_ITEMS.match(text, position)
    return gap.end() if gap else position


def _whole_text(path: str, encoding: str | None) -> str:
    if is_longer_than(path, MAX_JSON_ARRAY_CHARACTERS, encoding):
        raise DataError(f"{path}: a JSON array is limited to {MAX_JSON_ARRAY_CHARACTERS:,} characters; use JSON Lines.")
    # A list of all the short lines of an indented array would take several times the memory of their text.
    lines = read_lines(path, encoding)
    blocks = iter(lambda: "".join(itertools.islice(lines, _LINES_JOINED_AT_ONCE)), "")
    return "".join(blocks)


def _without_comments(text: str, path: str) -> str:
    """A line that looks like a comment stays if it is part of a string."""
    if not re.search(_COMMENT, text, re.MULTILINE):
        return text
    kept = []
    position = 0
    number = 1
    with Oddities(path) as oddities:
        for match in _STRING_OR_COMMENT.finditer(text):
            if match["comment"]:
                kept.append(text[position : match.start()])
                number += kept[-1].count("\n")
                position = match.end()
                oddities.add(_LEFT_OUT_COMMENTS, number, match["comment"])
    return "".join([*kept, text[position:]])


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` itself would keep the last value of a repeated key."""
    result = dict(pairs)
    if len(result) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        result |= {key: GIVEN_TWICE for key, count in counts.items() if count > 1}
    return result


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _bad_json(path: str, line: int, error: Exception, hint: str = "") -> DataError:
    cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else "too deep or too long"
    return DataError(f"{path}: line {line}: is not valid JSON: {cause}.{hint}")
