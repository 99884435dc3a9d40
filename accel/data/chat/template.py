"""A tokenizer's chat template: choosing it, rendering with it, and finding the text that it makes of an answer."""

import datetime
import hashlib
import inspect
import json
import os
import re
from dataclasses import dataclass, replace
from typing import Any

from accel.common.errors import ConfigurationError, DataError
from accel.common.paths import local_path
from accel.common.text_files import read_lines
from accel.data.chat.forms import Conversation
from accel.data.chat.messages import Message
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer

MARK = "qzMARKzq"
"""Put in a message to see where a template writes it. Letters alone, which trimming and quoting leave as they are."""

_JINJA = re.compile(r"\{[{%]")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


@dataclass(frozen=True)
class Turn:
    context: str
    """What inference gives the model before this answer, through the generation prompt."""
    answer: str
    """All that the template writes after that, if the conversation ends with this answer."""


class ChatTemplate:
    def __init__(self, tokenizer: HuggingfaceTokenizer, override: str | None) -> None:
        self._inner = tokenizer.inner
        if override is not None:
            # On the tokenizer, it is saved with it, and so reaches the export.
            self._inner.chat_template = _read_template(override, self._inner.chat_template)
        if not self._inner.chat_template:
            raise ConfigurationError(
                f"the tokenizer of {tokenizer.model_name} has no chat template. "
                "Choose an instruction-tuned model, or set `chat_template` to a Jinja template or its file."
            )
        self._reserved = {"messages", *inspect.signature(self._inner.apply_chat_template).parameters} - {"documents"}
        self.today = datetime.date.today()
        """For templates that write the date. A run keeps its own, or its tokens would change overnight."""

    @property
    def writes_date(self) -> bool:
        return any(map(_TODAY.search, self._templates().values()))

    def fingerprint(self) -> object:
        texts = {name: self._dated(text) for name, text in self._templates().items()}
        return texts, self._inner.special_tokens_map

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._templates()).encode()).hexdigest()

    def render(self, chat: Conversation, count: int | None = None, for_answer: bool = False) -> str:
        """The first `count` messages, or all. `for_answer` adds the generation prompt."""
        if reserved := self._reserved & chat.variables.keys():
            raise DataError(f"{chat.place}: 'chat_template_kwargs' can't set '{min(reserved)}'. Remove it.")
        try:
            text: str = self._inner.apply_chat_template(
                chat.messages[:count],
                tools=chat.tools,
                chat_template=self._dated(self._inner.get_chat_template(tools=chat.tools)),
                add_generation_prompt=for_answer,
                tokenize=False,
                **chat.variables,
            )
        except ImportError as error:
            raise ConfigurationError(f"chat templates need a package that is missing: {error}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            line = f" (line {error.lineno} of the template)" if hasattr(error, "lineno") else ""
            raise DataError(f"{chat.place}: the chat template fails: {str(error)[:200].rstrip('.')!r}{line}.") from None
        return text

    def turn(self, chat: Conversation, index: int) -> Turn:
        """Of the assistant's message at `index`."""
        context = self.render(chat, index, for_answer=True)
        through = self.render(chat, index + 1)
        answer = through[len(context) :] if through.startswith(context) else self._after_cue(chat, index, through)
        if answer is None:
            same = len(os.path.commonprefix([context, through]))  # noqa: RUF071 (texts, not paths)
            raise DataError(
                f"{chat.place}: the targets of message {index + 1} can't be told. To ask for it, the chat template "
                f"writes {_around(context, same)}, but with it in place {_around(through, same)}. "
                "Give a `chat_template` in which an answer follows the generation prompt."
            )
        return Turn(context, answer)

    def left_out(self, chat: Conversation) -> list[str]:
        """The parts of the conversation that the template doesn't write, though the answers may rest on them."""
        asked = replace(chat, messages=chat.messages[: _last_answer(chat)])
        if not asked.messages:
            return []
        parts = []
        if chat.tools and self.render(asked) == self.render(replace(asked, tools=None)):
            parts.append("tools")
        last_places = {message["role"]: index for index, message in enumerate(asked.messages)}
        for role in ("system", "tool"):
            if role in last_places and MARK not in self.render(marked(asked, last_places[role]), for_answer=True):
                parts.append(f"{role} messages")
        return parts

    def check_calls(self, chat: Conversation, index: int) -> None:
        """Many templates know nothing of tools, and would teach the model to say nothing where it should call one."""
        message = chat.messages[index]
        if "tool_calls" not in message:
            return
        bare = {key: value for key, value in message.items() if key != "tool_calls"}
        if self.render(chat, index + 1) == self.render(_with_message(chat, index, bare), index + 1):
            raise DataError(
                f"{chat.place}: message {index + 1} calls a tool, which the chat template leaves out. "
                "Give a `chat_template` that writes `tool_calls`, or put the call in the message's content."
            )

    def _after_cue(self, chat: Conversation, index: int, through: str) -> str | None:
        """For a template that writes the earlier messages otherwise once the answer is there.

        Some move the system prompt to the last question, for one. The cue is what stands between the message before
        the answer and the answer itself, and must be the same both times.
        """
        chat = marked(chat, index - 1)
        _, is_in_context, cue = self.render(chat, index, for_answer=True).rpartition(MARK)
        _, is_in_whole, following = self.render(chat, index + 1).rpartition(MARK)
        if is_in_context and is_in_whole and following.startswith(cue) and through.endswith(following):
            return following[len(cue) :]
        return None

    def _templates(self) -> dict[str, str]:
        stored = self._inner.chat_template
        return stored if isinstance(stored, dict) else {"default": stored}

    def _dated(self, template: str) -> str:
        return _TODAY.sub(lambda call: json.dumps(self.today.strftime(call[2])), template)


def marked(chat: Conversation, index: int) -> Conversation:
    """With `MARK` at the end of one message."""
    message = chat.messages[index]
    return _with_message(chat, index, message | {"content": message["content"] + MARK})


def _with_message(chat: Conversation, index: int, message: Message) -> Conversation:
    return replace(chat, messages=[*chat.messages[:index], message, *chat.messages[index + 1 :]])


def _last_answer(chat: Conversation) -> int:
    return max((index for index, message in enumerate(chat.messages) if message["role"] == "assistant"), default=0)


def _around(text: str, place: int) -> str:
    return repr(text[max(place - 20, 0) : place + 30])


def _read_template(given: str, own: Any) -> str:
    """`given` is a template, the name of one of the tokenizer's, or a file."""
    if _JINJA.search(given):
        return given
    if isinstance(own, dict) and given in own:
        return str(own[given])
    try:
        text = "".join(read_lines(str(local_path(given)), None)).replace("\r\n", "\n")
    except DataError as error:
        raise ConfigurationError(f"`chat_template` must be a Jinja template, or its file: {error}") from None
    if given.lower().endswith(".json"):
        text = _from_tokenizer_config(text, given)
    if not _JINJA.search(text):
        raise ConfigurationError(f"`chat_template`: {given} holds no Jinja template.")
    return text


def _from_tokenizer_config(text: str, path: str) -> str:
    try:
        template = json.loads(text)["chat_template"]
    except (ValueError, KeyError, TypeError):
        template = None
    if not isinstance(template, str):
        raise ConfigurationError(f"`chat_template`: {path} must be a JSON object with the text in 'chat_template'.")
    return template
