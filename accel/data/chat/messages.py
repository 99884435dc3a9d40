"""One spelling for messages and tools, that of transformers' templates, from those of OpenAI, ShareGPT and others."""

import re
from typing import Any

from accel.common.errors import DataError, did_you_mean, some_of
from accel.data.chat.values import find, is_blank, is_missing, nested
from accel.data.sources.records import field_text

Message = dict[str, Any]

MAX_MESSAGES = 2000
"""Each answer is rendered with all that came before it, so the work grows with the square of this."""

_SPELLINGS = {
    "system": ["developer"],
    "user": ["human", "prompter"],
    "assistant": ["gpt", "model", "bot", "ai", "chatgpt", "chatbot", "bard", "bing"],
    "tool": ["function", "observation", "function_response", "tool_response", "ipython"],
    "function_call": ["tool_call"],
}
_ROLES = {spelling: role for role, others in _SPELLINGS.items() for spelling in [role, *others]}
_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")

_START_OF_OBJECTS = re.compile(r"""\s*+\[?\s*+\{\s*+["']""")
_ROLE_ENTRY = re.compile(rf"""["']({"|".join(_ROLE_KEYS)})["']\s*+:\s*+["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_CONTENT_ENTRY = re.compile(rf"""["']({"|".join(_CONTENT_KEYS + _CALL_KEYS)})["']\s*+:""", re.IGNORECASE)


def holds_messages(value: Any) -> bool:
    """For a field that may be plain text too, such as an answer that is itself JSON."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    return bool(_START_OF_OBJECTS.match(value) and _ROLE_ENTRY.search(value) and _CONTENT_ENTRY.search(value))


def read_messages(value: Any, field: str, place: str) -> list[Message]:
    items = nested(value, f"'{field}'", place)
    if isinstance(items, dict):
        items = _from_columns(items)
    if len(items) > MAX_MESSAGES:
        raise DataError(f"{place}: '{field}' has {len(items):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    return [_message(item, f"{place}: message {number} of '{field}'") for number, item in enumerate(items, 1)]


def text_message(role: str, value: Any, field: str, place: str) -> Message:
    return {"role": role, "content": field_text(value, field, place)}


def read_tools(value: Any, place: str) -> list[dict[str, Any]] | None:
    if is_blank(value):
        return None
    tools = [nested(tool, "a tool", place) for tool in _as_list(nested(value, "'tools'", place))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f"{place}: each of 'tools' must be an object, with a function's name and parameters.")
    return [_without_nulls(tool) for tool in tools] or None


def is_trained(message: Message) -> bool:
    """OpenAI's `weight: 0` keeps an answer as context alone."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _from_columns(value: dict[str, Any]) -> list[Any]:
    """A single message, or many as `datasets` can store them: a list of roles beside a list of contents."""
    _, roles = find(value, *_ROLE_KEYS)
    if isinstance(roles, list) and all(
        isinstance(column, list) and len(column) == len(roles) for column in value.values()
    ):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, dict):
        raise DataError(f"{place} must be an object with 'role' and 'content', not {str(item)[:40]!r}.")
    # Parquet gives each message the keys of all, with nulls.
    fields = {key.strip().lower(): value for key, value in item.items() if not is_missing(value)}
    role = _role(_take(fields, _ROLE_KEYS), place)
    content = _take(fields, _CONTENT_KEYS)
    calls = _take(fields, _CALL_KEYS)
    if role == "function_call":
        role = "assistant"
        calls = content
        content = None

    has_calls = not is_blank(calls) and calls != []
    if content is None and not has_calls:
        raise DataError(f"{place} has no 'content', only {some_of(map(repr, fields)) or 'a role'}.")
    if fields.get("weight", 1) not in (0, 1):
        raise DataError(f"{place}: 'weight' must be 0 or 1, not {str(fields['weight'])[:40]!r}.")

    # Other keys, such as `name` and `tool_call_id`, are the template's to use.
    message = {"role": role, **fields, **_content(content, place)}
    if has_calls:
        message["tool_calls"] = [_tool_call(call, place) for call in _as_list(nested(calls, "a tool call", place))]
    return message


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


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


def _content(value: Any, place: str) -> dict[str, str]:
    """`content`, and `reasoning_content` if some of its parts are that."""
    if not isinstance(value, list) and not (isinstance(value, dict) and "text" in value):
        return {"content": field_text(value, "content", place)}

    texts = []
    thoughts = []
    for part in _as_list(value):
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        _, text = find(fields, "text", "content", "value", *_REASONING_PARTS)
        if kind in _REASONING_PARTS:
            thoughts.append(field_text(text, "content", place))
        elif kind in _TEXT_PARTS and (text is not None or "text" in fields):
            texts.append(field_text(fields.get("text") if text is None else text, "content", place))
        else:
            raise DataError(f"{place} has a part that is not text: {str(part)[:60]!r}. Only text can be trained on.")
    return {"content": "".join(texts)} | ({"reasoning_content": "".join(thoughts)} if thoughts else {})


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"{place}: a tool call must be an object with 'name' and 'arguments', not {str(call)[:40]!r}.")
    # OpenAI keeps the arguments as text, which a template would quote a second time.
    _, given = find(function, "arguments", "parameters")
    arguments = {} if given is None else nested(given, "a tool call's 'arguments'", place)
    identity = {} if is_missing(call.get("id")) else {"id": call["id"]}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_nulls(schema: Any) -> Any:
    """Parquet gives each tool the parameters of all, with nulls. In a schema, null means something only as a value."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    return {key: _without_nulls(value) for key, value in kept.items()}
