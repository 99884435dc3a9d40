"""Normalising messages and tools from the formats of OpenAI, ShareGPT and others to that of transformers' templates."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from accel.common.errors import DataError, did_you_mean, some_of
from accel.data.sources.field_names import as_flag, how_to_ignore
from accel.data.sources.fields import GIVEN_TWICE, PYTHON_STRING, fold_name, is_blank, is_missing, parse_nested
from accel.data.sources.records import field_text

MAX_DEPTH = 64

# `datasets` and pandas write a list as NumPy prints it: no commas between objects, and `array(...)` around inner lists.
_STRING_OR_NUMPY = re.compile(
    rf"{PYTHON_STRING}|(?P<gap>\}}\s++(?=\{{))|(?P<array>\barray(?=\()|,\s*+dtype=\w+)", re.DOTALL
)

Message = dict[str, Any]

MAX_MESSAGES = 2000
"""A limit, since cost is quadratic if a template rewrites earlier turns: each answer's row has all before it."""

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking", "thought")

_SPELLINGS = {
    "system": ["developer"],
    "user": ["human", "prompter"],
    "assistant": ["gpt", "model", "bot", "ai", "chatgpt", "chatbot", "bard", "bing"],
    "tool": ["function", "observation", "function_response", "tool_response", "ipython"],
    "function_call": ["tool_call"],
}
_ROLES = {spelling: role for role, others in _SPELLINGS.items() for spelling in [role, *others]}
_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
_KEYS_OF_A_CALL = ("name", "id", "call_id", "tool_call_id", "type", "index", "status", "description", "function")
_TEXT_PARTS = ("text", "input_text", "output_text")
_KEYS_OF_A_PART = ("type", "text", "content", "value", "annotations", "cache_control", "signature", "index")

# What OpenAI, Axolotl, ms-swift, NeMo and torchtune put on a message to say whether it is trained.
_TRAINED_MARKS = (
    "weight", "train", "training", "trainable", "label", "learn", "loss", "loss_mask", "step_loss_mask", "loss_weight",
    "loss_scale", "compute_loss",
)  # fmt: skip
_MASKED_MARKS = ("mask", "masked")
_UNTRAINABLE = ("train_detail", "image", "images", "image_url", "audio", "audios", "video", "videos", "attachments")

_START_OF_OBJECTS = re.compile(r"""\s*+\[?\s*+\{\s*+["']""")


# Nested values, which a table or a careless export holds as text.


def is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | dict) and not value)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy in which each text, at any depth, has been through `change`."""
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def checked(value: Any, place: str, depth: int = 0) -> Any:
    """Return a copy in which each text is valid for a tokenizer. Refuse duplicate keys and very deep nesting."""
    if depth > MAX_DEPTH:
        raise DataError(f"{place}: is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, str):
        return field_text(value, "", place)
    if isinstance(value, list | tuple):
        return [checked(item, place, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        if item is GIVEN_TWICE:
            raise DataError(f"{place}: has more than one field named {key!r}.")
    return {field_text(key, "", place): checked(item, place, depth + 1) for key, item in value.items()}


def nested(value: Any, what: str, place: str) -> Any:
    """Return the value if it is a list or an object, and else parse it as one in JSON or Python syntax."""
    if isinstance(value, list | dict):
        return value
    parsed = parse_text(value) if isinstance(value, str) else None
    if parsed is None:
        raise DataError(f"{place}: {what} must be a list or an object, in JSON, and is {str(value)[:40]!r}.")
    return checked(parsed, place)


def parse_text(text: str) -> Any:
    """Parse a list or an object in JSON, Python or NumPy syntax. None if the text is neither."""
    text = text.strip()
    parsed = parse_nested(text)
    return parse_nested(_STRING_OR_NUMPY.sub(_as_python, text)) if parsed is None else parsed


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:
        return "}, "
    return "" if match["array"] else match[0]


# Messages, tool calls and tools.


def spelt_messages(value: Any, place: str) -> Any:
    """Parse a text that is serialised messages. Return any other value as it is, such as an answer in other JSON."""
    parsed = parse_text(value) if isinstance(value, str) and _START_OF_OBJECTS.match(value) else None
    if parsed is None or not all(map(_is_like_a_message, _as_list(parsed))):
        return value
    return checked(parsed, place)


def read_messages(value: Any, field: str, place: str, ignored: Collection[str] = ()) -> list[Message]:
    """Normalise a field's messages. `ignored` are the names that `fields` leaves unread, in messages' keys too."""
    items = nested(value, f"'{field}'", place)
    if isinstance(items, dict):
        items = _from_columns(items)
    if len(items) > MAX_MESSAGES:
        raise DataError(f"{place}: '{field}' has {len(items):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    messages = [
        _message(item, f"{place}: message {number} of '{field}'", ignored) for number, item in enumerate(items, 1)
    ]
    return [message for message in messages if message["role"] != "system" or "system" not in ignored]


def text_message(role: str, value: Any, field: str, place: str) -> Message:
    return {"role": role, "content": field_text(value, field, place)}


def read_tools(value: Any, place: str) -> list[dict[str, Any]] | None:
    if is_blank(value):
        return None
    tools = [nested(tool, "a tool", place) for tool in _as_list(nested(value, "'tools'", place))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f"{place}: each of 'tools' must be an object, with a function's name and parameters.")
    # Gemini lists several functions in one tool.
    listed = (tool.get("function_declarations") or tool.get("functionDeclarations") or tool for tool in tools)
    return [_tool(_without_nulls(tool), place) for group in listed for tool in _as_list(group)] or None


def is_trained(message: Message) -> bool:
    """Whether it is an answer to train on. Every flag that excludes one has been normalised to `weight: 0`."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def says_nothing(message: Message) -> bool:
    return not message["content"].strip() and not message.get("tool_calls") and not message.get("function_calls")


def _is_like_a_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    fields = {str(key).strip().lower(): value for key, value in item.items()}
    role = fields.get("role") or fields.get("from") or (len(fields) == 2 and _first(fields, _ROLE_KEYS))
    roles = role if isinstance(role, list) else [role]
    has_content = any(key in fields for key in _CONTENT_KEYS + _CALL_KEYS)
    return has_content and all(str(one).strip().lower() in _ROLES for one in roles)


def _from_columns(value: dict[str, Any]) -> list[Any]:
    """Return an object's messages: itself, or many if it has parallel lists of roles and contents, as in `datasets`."""
    roles = _first({fold_name(key): column for key, column in value.items()}, _ROLE_KEYS)
    if isinstance(roles, list) and all(
        isinstance(column, list) and len(column) == len(roles) for column in value.values()
    ):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def _message(item: Any, place: str, ignored: Collection[str]) -> Message:
    item = spelt_messages(item, place)
    if not isinstance(item, dict):
        raise DataError(f"{place} must be an object with 'role' and 'content', not {str(item)[:40]!r}.")
    # A table's export gives each message the keys of all, with nulls.
    fields = {key.strip().lower(): value for key, value in item.items() if not is_missing(value)}
    role = _role(next((fields.pop(key) for key in _ROLE_KEYS if key in fields), None), place)
    if isinstance(fields.get("parts"), list):  # unlike other lists of texts, these are meant to be joined
        fields["parts"] = [{"text": part} if isinstance(part, str) else part for part in fields["parts"]]
    content = _take(fields, _CONTENT_KEYS, place, ignored)
    calls = _take(fields, _CALL_KEYS, place, ignored)
    fields = {key: value for key, value in fields.items() if key not in ignored}
    if role == "function_call":
        role = "assistant"
        if is_empty(calls):
            calls = content
            content = None
    if content is None and is_empty(calls) and is_empty(fields.get("function_calls")):
        raise DataError(f"{place} has no 'content', only {some_of(map(repr, fields)) or 'a role'}.")
    for key in _UNTRAINABLE:
        if not is_empty(fields.get(key)):
            raise DataError(
                f"{place} has '{key}', and only whole texts can be trained on. Remove it, or {how_to_ignore(key)}."
            )

    text, thoughts = _content(content, role, place)
    if thoughts:
        fields["thought"] = thoughts
    reasoning = _take(fields, REASONING_KEYS, place, ignored)
    is_wanted = _take_marks(fields, role, place)

    # Other keys, such as `name` and `tool_call_id`, are the template's to use.
    message = {"role": role, **fields, "content": text}
    if not is_wanted:
        message["weight"] = 0
    if not is_empty(reasoning) and role == "assistant" and "reasoning" not in ignored:
        message["reasoning_content"] = field_text(reasoning, "reasoning", place)
    if not is_empty(calls):
        message["tool_calls"] = [_tool_call(call, place) for call in _as_list(nested(calls, "a tool call", place))]
    return message


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _take(fields: dict[str, Any], keys: tuple[str, ...], place: str, ignored: Collection[str] = ()) -> Any:
    """Remove `keys`, which are aliases of one field, and return its value."""
    given = {key: fields.pop(key) for key in keys if key in fields}
    filled = [key for key in given if not is_empty(given[key])]
    filled = [key for key in filled if key not in ignored] or filled[:1]
    for key in filled[1:]:
        if given[key] != given[filled[0]]:
            raise DataError(
                f"{place} has both '{filled[0]}' and '{key}', which differ. Keep one, or {how_to_ignore(key)}."
            )
    return given[filled[0]] if filled else next(iter(given.values()), None)


def _take_marks(fields: dict[str, Any], role: str, place: str) -> bool:
    """Remove the flags such as `weight` and `loss_mask`, and return whether they let an answer be trained."""
    marks = {key: fields.pop(key) for key in _TRAINED_MARKS + _MASKED_MARKS if key in fields}
    flags = {key: as_flag(value) for key, value in marks.items() if not is_blank(value)}
    if role != "assistant":
        if flags.get("train"):
            raise DataError(
                f"{place} is marked to be trained, but is no answer. Remove the mark, or {how_to_ignore('train')}."
            )
        return True
    for key, flag in flags.items():
        if flag is None:
            raise DataError(
                f"{place}: '{key}' must be 0 or 1, not {str(marks[key])[:40]!r}. "
                f"If it doesn't say what to train on, {how_to_ignore(key)}."
            )
    return all(flag == (key in _TRAINED_MARKS) for key, flag in flags.items())


def _role(value: Any, place: str) -> str:
    if value is None:
        raise DataError(f"{place} has no 'role'.")
    spelling = str(value).strip().lower().replace("-", "_")
    if spelling not in _ROLES:
        raise DataError(
            f"{place} has the role {str(value)[:40]!r}.{did_you_mean(spelling, _ROLES)} "
            "The roles are system, user, assistant and tool."
        )
    return _ROLES[spelling]


def _content(value: Any, role: str, place: str) -> tuple[str, str]:
    """Return the text, and the reasoning if some of its parts are that."""
    if not isinstance(value, list | dict):
        return field_text(value, "content", place), ""
    parts = _as_list(value)
    is_typed = bool(parts) and all(isinstance(part, dict) and _kind_of(part) and part.get("type") for part in parts)
    has_media = any(isinstance(part, dict) and part.get("type") in (*_UNTRAINABLE, "input_image") for part in parts)
    if role == "tool" and not is_typed and not has_media:  # a tool's result is data, of any shape
        return json.dumps(value, ensure_ascii=False, default=str), ""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0], ""

    texts: dict[str, list[str]] = {"text": [], "reasoning": []}
    for part in parts:
        kind = _kind_of(part) if isinstance(part, dict) else None
        if kind is None:
            raise DataError(
                f"{place} has a part that is not text: {str(part)[:60]!r}. Only text can be trained on: "
                'give one text, or parts such as {"type": "text", "text": ...}.'
            )
        filled = {key: item for key, item in part.items() if isinstance(item, str | list) and item}
        text = _first(filled, ("text", "content", "value", *REASONING_KEYS)) or _first(part, ("text", "value"))
        texts[kind].append("".join(_content(text, "user", place)))
    return "".join(texts["text"]), "".join(texts["reasoning"])


def _kind_of(part: dict[str, Any]) -> str | None:
    """Return 'text' or 'reasoning' for such a part of a content, and None for any other object."""
    kind = part.get("type") or "text"
    if kind in REASONING_KEYS or part.get("thought") is True:
        return "reasoning"
    has_text = any(key in part for key in ("text", "content", "value"))
    has_more = any(key not in _KEYS_OF_A_PART and not is_empty(item) for key, item in part.items())
    return "text" if kind in _TEXT_PARTS and has_text and not has_more else None


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    call = parse_text(call) or call if isinstance(call, str) else call
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"{place}: a tool call must be an object with 'name' and 'arguments', not {str(call)[:40]!r}.")
    beside = {key: value for key, value in call.items() if key in _ARGUMENT_KEYS and not is_empty(value)}
    fields = {fold_name(key): value for key, value in (beside | function).items()}
    given = _take(fields, _ARGUMENT_KEYS, f"{place}: a tool call")
    if other := next((key for key in fields if key not in _KEYS_OF_A_CALL and not is_empty(fields[key])), None):
        raise DataError(
            f"{place}: a tool call has '{other}', which would be lost. Put its arguments under 'arguments'."
        )
    # OpenAI keeps the arguments as text, which most templates would quote a second time.
    arguments = {} if is_blank(given) else nested(given, "a tool call's 'arguments'", place)
    identity = {} if is_missing(call.get("id")) else {"id": call["id"]}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: dict[str, Any], place: str) -> dict[str, Any]:
    """Wrap a function as transformers does. ShareGPT, Anthropic, MCP and OpenAI's Responses list it bare."""
    is_wrapped = isinstance(tool.get("function"), dict)
    if not is_wrapped and "name" not in tool:  # a built-in tool, which is the template's to know
        return tool
    given = tool["function"] if is_wrapped else {key: value for key, value in tool.items() if key != "type"}
    function = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in given.items()}
    if isinstance(function.get("parameters"), str) and function["parameters"].strip():
        function["parameters"] = nested(function["parameters"], "a tool's 'parameters'", place)
    return tool | {"function": function} if is_wrapped else {"type": "function", "function": function}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_nulls(schema: Any) -> Any:
    """Drop the nulls that a Parquet export adds for other tools' parameters. A `default` or a `const` may be null."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    return {key: _without_nulls(value) for key, value in kept.items()}
