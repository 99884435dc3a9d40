"""Reading a conversation, or a preference pair, from a record. The record's fields determine its format.

Each field with content must go into the messages, or repeat what they hold. Otherwise the record is refused.
"""

import itertools
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from accel.common.errors import DataError, some_of
from accel.data.chat.messages import (
    REASONING_KEYS,
    Message,
    checked,
    is_empty,
    nested,
    read_messages,
    read_tools,
    spelt_messages,
    text_message,
)
from accel.data.sources.field_names import (
    VERDICTS,
    WEIGHTS,
    FieldNames,
    as_flag,
    check_mark,
    how_to_ignore,
    is_among,
    unread_content,
)
from accel.data.sources.fields import (
    GIVEN_TWICE,
    MissingField,
    fold_name,
    is_blank,
    is_missing,
    matching_columns,
    value_of,
)
from accel.data.sources.records import field_text
from accel.data.sources.tables import Cells

WHOLE_CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem")
INPUTS = ("input", "context")
ANSWERS = ("completion", "output", "response", "answer", "solution")
CHOSEN = ("chosen", "preferred_output")
REJECTED = ("rejected", "non_preferred_output")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
TOOLS = ("tools", "functions")
REASONINGS = (*REASONING_KEYS, "rationale", "cot", "complex_cot", "chain_of_thought")

MEDIA = tuple(
    kind + ending
    for kind in ("image", "img", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
)
MATERIAL = (
    "text", "content", "reply", "document", "documents", "passage", "passages", "paragraph", "contexts", "article",
    "background", "evidence", "table", "schema", "choices", "options",
)  # fmt: skip
"""Content fields that no format has a place for. They are accepted if the messages hold the same content."""

_PARTS = (WHOLE_CHATS, PROMPTS, INPUTS, ANSWERS, CHOSEN, REJECTED, SYSTEMS, TOOLS, REASONINGS)
_SINGLES = ("history", "chat_template_kwargs", "train", "weight")
OWN_NAMES = (*(name for part in _PARTS for name in part), *_SINGLES)
_CHECKED = (*MEDIA, *MATERIAL, *VERDICTS, *WEIGHTS, "tool_calls")

# The layout of Anthropic's HH-RLHF, which many preference sets follow.
_SPEAKER = re.compile(r"(?:\A\s*+|\n\n)(Human|Assistant): ?")
_SETTINGS_OF_REASONING = ("on", "off", "low", "medium", "high", "true", "false")


# Mapping a file's field names to the reader's.


def under_own_names(record: dict[str, Any], names: FieldNames, place: str) -> tuple[dict[str, Any], list[str]]:
    """Return the fields that matter, by the reader's names, and the file's names of those that are not read.

    A field that the reader's `fields` names stands for its part alone, whatever other names of the part the file has.
    """
    fields: dict[str, Any] = {}
    sources = set()
    for name, column in names.renamed.items():
        for found in matching_columns(list(record), column):
            sources.add(found.index)
            is_filled = not is_blank(list(record.values())[found.index])
            with suppress(MissingField):
                fields[name] = value_of(record, column, place) if is_filled else None
    replaced = {*names.renamed, *(name for part in _PARTS if part[0] in names.renamed for name in part)}

    unread = []
    for index, (given, value) in enumerate(record.items()):
        name = fold_name(given)
        if index in sources:
            continue
        is_off = name in names.ignored or name in replaced
        if is_off or name not in OWN_NAMES:
            unread.append(given)
        if is_off or (name not in OWN_NAMES and name not in _CHECKED):
            continue
        if value is GIVEN_TWICE or not (is_blank(fields.get(name)) or is_blank(value) or fields[name] == value):
            raise DataError(f"{place}: has more than one field named {given!r}.")
        if is_blank(fields.get(name)):
            fields[name] = value

    # Only a table has to spell a list as text. Elsewhere an answer that looks like a message is an answer in JSON.
    if isinstance(record, Cells):
        fields |= {name: spelt_messages(fields[name], place) for name in ANSWERS + CHOSEN + REJECTED if name in fields}
    return fields, unread


# Reading conversations and pairs.


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[Message]
    prompt_length: int = 0
    """How many of the messages the record sets apart as its prompt. Answers among them are only context."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""


def read_conversation(
    fields: dict[str, Any], place: str, ignored: Collection[str] = (), needs_answer: bool = True
) -> Conversation:
    record = _Record(fields, place, ignored)
    name, answer = record.find(*ANSWERS)
    whole = record.whole_chat()
    if whole is not None:
        messages = whole
        prompt_length = 0
        if answer is not None and whole and whole[-1]["role"] != "assistant":
            messages = _continued(whole, record.answers(name), name, place)
            prompt_length = len(whole)
    else:
        prompt = record.prompt()
        if not prompt or (needs_answer and not fields.keys() & ANSWERS):
            raise record.unknown_form(
                "'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and 'output'"
            )
        messages = _continued(prompt, [] if answer is None else record.answers(name), name, place)
        prompt_length = len(prompt)
    chat = record.conversation(record.with_reasoning(messages), prompt_length)
    if not needs_answer:
        record.used.update(CHOSEN)
    record.check_all_read([chat])
    return chat


def is_pair(fields: dict[str, Any]) -> bool:
    has_chosen = any(not is_empty(fields.get(name)) for name in CHOSEN)
    return has_chosen and any(not is_missing(fields.get(name)) for name in REJECTED)


def read_pair(fields: dict[str, Any], place: str, ignored: Collection[str] = ()) -> tuple[Conversation, Conversation]:
    """Return the chosen and the rejected conversation. Their prompt is the messages that both begin with."""
    record = _Record(fields, place, ignored)
    if not (fields.keys() & CHOSEN and fields.keys() & REJECTED):
        raise record.unknown_form("'chosen' and 'rejected', with a 'prompt' unless they are whole conversations")
    prompt = record.prompt()
    chosen, rejected = (record.side(side, prompt) for side in (CHOSEN, REJECTED))

    pairs = zip(chosen, rejected, strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if chosen == rejected:
        shared -= 1
    elif not all(shared < len(side) and side[shared]["role"] == "assistant" for side in (chosen, rejected)):
        raise DataError(
            f"{place}: 'chosen' and 'rejected' must part at an answer of the assistant's, to one prompt, "
            f"and they part at message {shared + 1}, which is not that in both."
        )
    first = record.conversation(chosen, shared)
    second = replace(first, messages=record.conversation(rejected, shared).messages)
    record.used.update(REASONINGS)  # beside a pair, it is the judge's
    record.check_all_read([first, second])
    return first, second


def is_to_be_trained(fields: dict[str, Any], place: str) -> bool:
    """Obey a record's `train` and `weight`, and refuse one that another field calls bad or weighs otherwise."""
    marks = {name: fields[name] for name in VERDICTS + WEIGHTS if not is_empty(fields.get(name))}
    if any(as_flag(value) is False for name, value in marks.items() if name in WEIGHTS):
        return False
    for name, value in marks.items():
        if name in VERDICTS:
            way_out = f"To train only where it is true, give the reader `fields: {{train: '{name}'}}`"
        else:
            way_out = "Only 0 and 1, or false and true, can be obeyed"
        check_mark(name, value, place, way_out)
    return True


class _Record:
    """A record's fields, and which of them have gone into messages."""

    def __init__(self, fields: dict[str, Any], place: str, ignored: Collection[str]) -> None:
        for name in MEDIA:
            if not is_empty(fields.get(name)) and fields[name] != "[]":
                raise DataError(
                    f"{place}: has '{name}', and only text can be trained on. "
                    f"If the answers don't rest on it, {how_to_ignore(name)}."
                )
        self.fields = checked(fields, place)
        self.place = place
        self.ignored = ignored
        self.used = {*VERDICTS, *WEIGHTS, *MEDIA, *REJECTED, "chat_template_kwargs"}
        first, prompt = self.find(*PROMPTS, *INPUTS)
        if (spelt := spelt_messages(prompt, place)) is not prompt:  # it was a table once
            self.fields[first] = spelt
            for name in self.fields.keys() & (ANSWERS + CHOSEN + REJECTED):
                self.fields[name] = spelt_messages(self.fields[name], place)
        # OpenAI's preference files hold a whole request there.
        if isinstance(request := self.fields.get("input"), dict) and "messages" in request:
            self.fields["input"] = request["messages"]
            if "tools" not in ignored and is_empty(self.fields.get("tools")):
                self.fields["tools"] = request.get("tools")

    def find(self, *choices: str) -> tuple[str, Any]:
        """Return the first of `choices` that has a value, and that value. Else the first name, and None."""
        filled = (name for name in choices if not is_empty(self.fields.get(name)))
        return next(((name, self.fields[name]) for name in filled), (choices[0], None))

    def take(self, *choices: str) -> tuple[str, Any]:
        """Like `find`, and mark the field as read."""
        name, value = self.find(*choices)
        self.used.add(name)
        return name, value

    def whole_chat(self) -> list[Message] | None:
        name, value = self.take(*WHOLE_CHATS)
        if value is None:
            return [] if self.fields.get(name) == [] and self.find(*PROMPTS)[1] is None else None
        return read_messages(value, name, self.place, self.ignored)

    def prompt(self) -> list[Message]:
        """Return the prompt's messages, if any. An instruction, a question and an input are joined by blank lines."""
        name, value = self.take(*PROMPTS, *INPUTS)
        if value is None:
            return []
        if not isinstance(value, list | dict):
            texts = [field_text(value, name, self.place)]
            for other in PROMPTS + INPUTS:
                if other in self.used or is_empty(self.fields.get(other)):
                    continue
                self.used.add(other)
                text = field_text(self.fields[other], other, self.place)
                # Some sets keep the parts beside a finished prompt that already has them.
                is_included = name == "prompt" and is_among(text, texts)
                if not is_included and text.strip() not in map(str.strip, texts):
                    texts.append(text)
            value = "\n\n".join(texts)
        return self._history() + self._messages_or_text("user", value, name)

    def answers(self, name: str) -> list[Message]:
        _, value = self.take(name)
        if isinstance(value, list | dict):
            return read_messages(value, name, self.place, self.ignored)
        return [text_message("assistant", value, name, self.place)]

    def side(self, choices: tuple[str, ...], prompt: list[Message]) -> list[Message]:
        # An empty text is an answer like any other here, and often the rejected one.
        name, _ = self.take(*sorted(choices, key=lambda choice: choice not in self.fields))
        value = self.fields[name]
        if is_missing(value) or value == []:
            raise DataError(f"{self.place}: '{name}' is empty. Fill it in, or remove the record.")
        spelt = spelt_messages(value, self.place)
        is_whole_chat = isinstance(spelt, list) and len(spelt) > 1
        messages = self._messages_or_text("assistant", spelt if is_whole_chat else value, name)
        if not prompt and messages and messages[0]["role"] == "assistant":
            prompt = self.whole_chat() or []
            if not prompt and len(messages) == 1:
                raise DataError(
                    f"{self.place}: has no 'prompt', and '{name}' is an answer alone, so where the prompt ends can't "
                    "be told. Add a 'prompt', or give each side as a list of messages."
                )
        return _continued(prompt, messages, name, self.place)

    def with_reasoning(self, messages: list[Message]) -> list[Message]:
        """Give the last answer the reasoning that the record holds in a field of its own."""
        for name in REASONINGS:
            value = self.fields.get(name)
            is_text = isinstance(value, str) and value.strip().lower() not in ("", *_SETTINGS_OF_REASONING)
            last = messages[-1] if messages else {}
            if "reasoning" in self.ignored or last.get("role") != "assistant" or not is_text:
                self.used.add(name)
            elif "reasoning_content" not in last and not is_among(value, [last["content"]]):
                messages = [*messages[:-1], last | {"reasoning_content": value}]
        return messages

    def conversation(self, messages: list[Message], prompt_length: int) -> Conversation:
        """Build the conversation, adding the system prompt, tools and template variables that any format may have."""
        name, system = self.find(*SYSTEMS)
        if system is not None and not (messages and messages[0]["role"] == "system"):
            messages = [text_message("system", system, name, self.place), *messages]
            prompt_length += 1

        _, given = self.find("chat_template_kwargs")
        variables = {} if given is None else nested(given, "'chat_template_kwargs'", self.place)
        if not isinstance(variables, dict):
            raise DataError(f"{self.place}: 'chat_template_kwargs' must be an object, not a list.")
        variables = {key: value for key, value in variables.items() if value is not None}
        tools = read_tools(self.take(*TOOLS)[1], self.place)
        return Conversation(self.place, _without_foreign_arguments(messages, tools), prompt_length, tools, variables)

    def check_all_read(self, chats: list[Conversation]) -> None:
        left = {name: value for name, value in self.fields.items() if name not in self.used and not is_empty(value)}
        messages = [message for chat in chats for message in chat.messages] if left else []
        texts = [message.get(key, "") for message in messages for key in ("content", "reasoning_content")]
        for name, value in left.items():
            value = spelt_messages(value, self.place)
            if name in TOOLS:
                is_read = read_tools(value, self.place) == chats[0].tools
            elif name in (*WHOLE_CHATS, *PROMPTS, *ANSWERS, *CHOSEN) and _are_messages(value):
                others = read_messages(value, name, self.place, self.ignored)
                is_read = is_among([other["content"] for other in others], texts)
            else:
                # A `text` is most often the whole record, written out for another trainer.
                is_copy = name == "text" and is_among([message["content"] for message in messages[-1:]], [value])
                is_read = value == "[]" or is_among(value, texts) or (is_copy and _holds_question(value, messages))
            if not is_read:
                raise unread_content(name, self.place, "Put it into a message, choose the fields with `fields`")

    def unknown_form(self, forms: str) -> DataError:
        filled = some_of(repr(name) for name, value in self.fields.items() if not is_empty(value))
        found = f"has values in {filled}" if filled else "has no value in a field that the reader knows"
        hint = (
            "Pairs are for the reader 'preferences'." if is_pair(self.fields) else "The reader's `fields` name others."
        )
        return DataError(f"{self.place}: {found}. A record needs {forms}. {hint}")

    def _history(self) -> list[Message]:
        """Return the earlier turns in Alpaca's `history`."""
        _, value = self.take("history")
        turns = [] if value is None else nested(value, "'history'", self.place)
        if not all(isinstance(turn, dict) for turn in turns):
            if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
                raise DataError(f"{self.place}: each item of 'history' must be a list of a question and its answer.")
            turns = [
                {"role": role, "content": text}
                for turn in turns
                for role, text in zip(("user", "assistant"), turn, strict=True)
            ]
        return read_messages(turns, "history", self.place, self.ignored)

    def _messages_or_text(self, role: str, value: Any, name: str) -> list[Message]:
        if isinstance(value, list | dict):
            return read_messages(value, name, self.place, self.ignored)
        first = _SPEAKER.match(value) if isinstance(value, str) else None
        if first and first[1] == "Human" and "\n\nAssistant:" in value:
            return _transcript(value, is_prompt=role == "user")
        return [text_message(role, value, name, self.place)]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _holds_question(text: Any, messages: list[Message]) -> bool:
    questions = [message["content"].strip().partition("\n\n")[0] for message in messages if message["role"] == "user"]
    return is_among(questions[-1:], [text])


def _without_foreign_arguments(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """Drop the null arguments that a Parquet export adds to a call from other calls, by its tool's parameters."""
    functions = [tool["function"] for tool in tools or () if "function" in tool]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        schema = schemas.get(call["name"])
        if isinstance(schema, dict) and isinstance(call["arguments"], dict):
            own = schema.get("properties") or schema
            call["arguments"] = {key: item for key, item in call["arguments"].items() if item is not None or key in own}
    return messages


def _transcript(text: str, is_prompt: bool) -> list[Message]:
    _, *pieces = _SPEAKER.split(text)
    messages = [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    # A prompt ends with the cue for the answer, which the template writes in its own way.
    return messages[:-1] if is_prompt and not messages[-1]["content"].strip() else messages


def _continued(prompt: list[Message], rest: list[Message], name: str, place: str) -> list[Message]:
    """Append `rest` to `prompt` without repeating the prompt, which many datasets give again at the start of `rest`."""
    if not prompt or not rest or rest[0]["role"] not in ("system", "user") or prompt[-1]["role"] != "user":
        return prompt + rest
    questions = [message["content"].strip() for message in rest if message["role"] == "user"]
    if prompt[-1]["content"].strip() not in questions:
        raise DataError(
            f"{place}: '{name}' is a conversation of its own, and the prompt is none of its questions. "
            f"Keep only the answer, or {how_to_ignore('prompt')}."
        )
    if len(questions) < sum(message["role"] == "user" for message in prompt):  # it repeats only the prompt's end
        messages = prompt + list(itertools.dropwhile(lambda message: message["role"] != "assistant", rest))
    else:
        lacks_system = prompt[0]["role"] == "system" and rest[0]["role"] != "system"
        messages = [prompt[0], *rest] if lacks_system else rest
    if not is_among([message["content"] for message in prompt + rest], (message["content"] for message in messages)):
        raise DataError(
            f"{place}: '{name}' repeats the prompt, but with other messages before its question. "
            f"Keep only the answer, or {how_to_ignore('prompt')}."
        )
    return messages
