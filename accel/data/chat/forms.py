"""A conversation, or a pair of them, from a record. Its form is told from the fields that it has."""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from accel.common.errors import DataError, some_of
from accel.data.chat.messages import Message, holds_messages, read_messages, read_tools, text_message
from accel.data.chat.values import checked, find, is_missing, nested
from accel.data.sources.fields import matching_columns
from accel.data.sources.records import field_text

_WHOLE_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_INPUTS = ("input", "context")
_ANSWERS = ("completion", "output", "response", "answer")
_SIDES = ("chosen", "rejected")

# The layout of Anthropic's HH-RLHF, which many preference sets follow.
_SPEAKER = re.compile(r"(?:\A\s*+|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[Message]
    prompt_length: int = 0
    """How many of the messages the record sets apart as its prompt. Answers among them are only context."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template, such as `enable_thinking`."""


def read_conversation(record: dict[str, Any], place: str, needs_answer: bool = True) -> Conversation:
    fields = checked(record, place)
    name, whole = find(fields, *_WHOLE_CHATS)
    if whole is not None:
        return _conversation(fields, place, read_messages(whole, name, place), prompt_length=0)

    prompt = _prompt(fields, place)
    if not prompt or (needs_answer and not _has_any(fields, _ANSWERS)):
        raise _unknown_form(
            fields, place, "'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and 'output'"
        )
    name, answer = find(fields, *_ANSWERS)
    answers = [] if answer is None else _messages_or_text("assistant", answer, name, place)
    return _conversation(fields, place, _continued(prompt, answers, name, place), len(prompt))


def is_pair(record: dict[str, Any]) -> bool:
    return all(find(record, side)[1] is not None for side in _SIDES)


def read_pair(record: dict[str, Any], place: str) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. Their prompt is the messages that both begin with."""
    fields = checked(record, place)
    if not all(_has_any(fields, (side,)) for side in _SIDES):
        raise _unknown_form(
            fields, place, "'chosen' and 'rejected', with a 'prompt' unless they are whole conversations"
        )
    prompt = _prompt(fields, place)
    chosen, rejected = (_side(fields, side, prompt, place) for side in _SIDES)

    pairs = zip(chosen, rejected, strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if chosen == rejected:
        shared -= 1
    elif not all(shared < len(side) and side[shared]["role"] == "assistant" for side in (chosen, rejected)):
        raise DataError(
            f"{place}: 'chosen' and 'rejected' must part at an answer of the assistant's, to one prompt, "
            f"and they part at message {shared + 1}, which is not that in both."
        )
    first = _conversation(fields, place, chosen, shared)
    return first, replace(first, messages=_conversation(fields, place, rejected, shared).messages)


def _side(fields: dict[str, Any], side: str, prompt: list[Message], place: str) -> list[Message]:
    # An empty text is an answer like any other here, and often the rejected one.
    value = list(fields.values())[matching_columns(list(fields), side)[0].index]
    if is_missing(value) or value == []:
        raise DataError(f"{place}: '{side}' is empty. Fill it in, or remove the record.")
    messages = _messages_or_text("assistant", value, side, place)
    if not prompt and messages[0]["role"] == "assistant":
        name, earlier = find(fields, *_WHOLE_CHATS)
        prompt = [] if earlier is None else read_messages(earlier, name, place)
        if not prompt and len(messages) == 1:
            raise DataError(
                f"{place}: has no 'prompt', and '{side}' is an answer alone, so where the prompt ends can't be told. "
                "Add a 'prompt', or give each side as a list of messages."
            )
    return _continued(prompt, messages, side, place)


def _prompt(fields: dict[str, Any], place: str) -> list[Message]:
    """Empty if the record has none."""
    name, value = find(fields, *_PROMPTS)
    input_name, extra = find(fields, *_INPUTS)
    if value is None:
        name = input_name
        value = extra
    elif extra is not None and not holds_messages(value):
        task = field_text(value, name, place)
        material = field_text(extra, input_name, place)
        # Some sets keep the input beside a finished prompt that already has it.
        is_included = name == "prompt" and material.strip() in task
        value = task if is_included else f"{task}\n\n{material}"
    if value is None:
        return []
    return _history(fields, place) + _messages_or_text("user", value, name, place)


def _history(fields: dict[str, Any], place: str) -> list[Message]:
    """Alpaca's earlier turns."""
    _, value = find(fields, "history")
    turns = [] if value is None else nested(value, "'history'", place)
    if all(isinstance(turn, dict) for turn in turns):
        return read_messages(turns, "history", place)
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise DataError(f"{place}: each item of 'history' must be a list of a question and its answer.")
    listed = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    return read_messages(listed, "history", place)


def _messages_or_text(role: str, value: Any, name: str, place: str) -> list[Message]:
    if holds_messages(value):
        return read_messages(value, name, place)
    if (
        isinstance(value, str)
        and (first := _SPEAKER.match(value))
        and first[1] == "Human"
        and "\n\nAssistant:" in value
    ):
        return _transcript(value, is_prompt=role == "user")
    return [text_message(role, value, name, place)]


def _transcript(text: str, is_prompt: bool) -> list[Message]:
    _, *pieces = _SPEAKER.split(text)
    messages = [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    # A prompt ends with the cue for the answer, which the template writes in its own way.
    return messages[:-1] if is_prompt and not messages[-1]["content"].strip() else messages


def _continued(prompt: list[Message], rest: list[Message], name: str, place: str) -> list[Message]:
    """Many sets give the prompt in a field of its own, and again at the start of what follows it."""
    if not prompt or not rest or rest[0]["role"] not in ("system", "user") or prompt[-1]["role"] != "user":
        return prompt + rest
    questions = [message["content"].strip() for message in rest if message["role"] == "user"]
    if prompt[-1]["content"].strip() not in questions:
        raise DataError(
            f"{place}: '{name}' is a conversation of its own, and the prompt is none of its questions. "
            "Remove the prompt, or keep only the answer."
        )
    if len(questions) < sum(message["role"] == "user" for message in prompt):  # it repeats only the prompt's end
        return prompt + list(itertools.dropwhile(lambda message: message["role"] != "assistant", rest))
    lacks_system = prompt[0]["role"] == "system" and rest[0]["role"] != "system"
    return [prompt[0], *rest] if lacks_system else rest


def _conversation(fields: dict[str, Any], place: str, messages: list[Message], prompt_length: int) -> Conversation:
    """With the fields that a record of any form may have."""
    name, system = find(fields, "system", "system_prompt")
    if system is not None and not (messages and messages[0]["role"] == "system"):
        messages = [text_message("system", system, name, place), *messages]
        prompt_length += 1

    _, given = find(fields, "chat_template_kwargs")
    variables = {} if given is None else nested(given, "'chat_template_kwargs'", place)
    if not isinstance(variables, dict):
        raise DataError(f"{place}: 'chat_template_kwargs' must be an object, not a list.")
    variables = {key: value for key, value in variables.items() if value is not None}
    return Conversation(
        place, messages, prompt_length, read_tools(find(fields, "tools", "functions")[1], place), variables
    )


def _has_any(fields: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(matching_columns(list(fields), name) for name in names)


def _unknown_form(fields: dict[str, Any], place: str, forms: str) -> DataError:
    filled = some_of(repr(name[:30]) for name in fields if find(fields, name)[1] is not None) or "no field"
    hint = " Pairs are for the reader 'preferences'." if is_pair(fields) else ""
    return DataError(f"{place}: has values in {filled}. A record needs {forms}.{hint}")
