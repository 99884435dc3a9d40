"""A tokenizer's chat template: choosing it, and rendering it within limits, in the message format that it expects."""

import ctypes
import datetime
import hashlib
import inspect
import json
import os
import re
import resource
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from accel.common.errors import ConfigurationError, DataError
from accel.common.storage.paths import local_path
from accel.common.storage.text_files import read_lines
from accel.data.chat.forms import Conversation
from accel.data.chat.messages import Message
from accel.data.tokenizers import HuggingfaceTokenizer

# Tokenising a rendered conversation, and an answer that follows it.


ESCAPE = "\ufdd0"
"""Put inside the spelling of a special token, to have it encoded as text. Unicode keeps it free for such use."""

_MAX_CHARACTERS_KEPT = 1 << 20
_CHARACTERS_AT_ONCE = 1 << 17  # a tokenizer needs hundreds of bytes for each
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


class NotEscapable(Exception):
    """The tokenizer has no way to write a special token's spelling as text."""


def token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Match any of the tokens, and the longest where several start at one place."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def escaped(text: str, tokens: re.Pattern[str]) -> str:
    return tokens.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)


class ChatEncoder:
    """Tokenises conversations, caching the ids of each turn, since every answer's context is encoded anew."""

    def __init__(self, tokenizer: HuggingfaceTokenizer, end_of_turn: str, escapable: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._end = end_of_turn
        self._escapable = escapable
        self._known: dict[str, list[int]] = {}
        self._characters_kept = 0
        # Such a token is cut out before anything else is done to a text, so that no other token reaches across it.
        self._splits_at_end = tokenizer.inner.is_fast and any(
            token.content == end_of_turn and not token.normalized and not token.single_word
            for token in tokenizer.inner.added_tokens_decoder.values()
        )

    def make_room(self) -> None:
        """Clear the cache if it is full. Call this between conversations: within one, turns would be re-encoded."""
        if self._characters_kept > _MAX_CHARACTERS_KEPT:
            self._known.clear()
            self._characters_kept = 0

    def encode(self, text: str) -> list[int]:
        """Tokenise as `apply_chat_template` would, adding no special tokens: the template has written them all."""
        *closed, rest = text.split(self._end)
        if not closed or not self._splits_at_end:
            self.make_room()  # a whole context is seldom met again
            return self._encode(text)
        # A piece is encoded with the token before it, since a tokenizer may treat the start of a text otherwise.
        ids = list(self._encode(closed[0] + self._end))
        for piece in closed[1:]:
            ids += self._encode(self._end + piece + self._end)[1:]
        return ids + self._encode(self._end + rest)[1:] if rest else ids

    def continuation(self, context: str, context_ids: list[int], answer: str) -> list[int] | None:
        """Return the ids with which the model would write `answer` after `context_ids`. None if none are found."""
        whole = self.encode(context + answer)
        if whole[: len(context_ids)] == context_ids:
            return whole[len(context_ids) :]

        # A token spans the two, such as a space with the word after it. At inference the context is already encoded.
        # Some tokenizers put a space before a text, which a lead then takes in the answer's place.
        wanted = self._tokenizer.inner.decode(whole)
        for lead in ("", "\n", self._end):
            lead_ids = self._encode(lead)
            ids = self._encode(lead + answer)[len(lead_ids) :]
            if self._tokenizer.inner.decode(context_ids + ids) == wanted:
                return ids
        return None

    def _encode(self, text: str) -> list[int]:
        if text not in self._known:
            first, *later = _chunks(text)
            ids = self._encode_chunk(first)
            for chunk in later:  # after a word, so that it is not taken for the start of a text
                ids += self._encode_chunk("a" + chunk)[len(self._encode("a")) :]
            self._characters_kept += len(text)
            self._known[text] = ids
        return self._known[text]

    def _encode_chunk(self, text: str) -> list[int]:
        if ESCAPE not in text:
            return self._tokenizer.encode([text])[0]
        backend, pattern, special_ids = self._escaping
        ids: list[int] = backend.encode(text, add_special_tokens=False).ids
        if sum(token in special_ids for token in ids) > len(pattern.findall(text)):  # its model has them as words too
            raise NotEscapable
        return ids

    @cached_property
    def _escaping(self) -> tuple[Any, re.Pattern[str], set[int]]:
        """A tokenizer copy that drops `ESCAPE` after matching special tokens; their pattern; and their ids."""
        inner = self._tokenizer.inner
        if not inner.is_fast:
            raise NotEscapable
        parts = json.loads(inner.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        drop = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        parts["normalizer"] = {"type": "Sequence", "normalizers": [drop, *filter(None, [parts["normalizer"]])]}
        tokens = [token for token in parts["added_tokens"] if token["content"] in self._escapable]
        for token in tokens:
            token["normalized"] = False
        backend = type(inner.backend_tokenizer).from_str(json.dumps(parts))
        return backend, token_pattern(self._escapable), {token["id"] for token in tokens}


def _chunks(text: str) -> Iterator[str]:
    """Cut a long text before spaces between words, across which no token reaches."""
    start = 0
    while gap := _BETWEEN_WORDS.search(text, start + _CHARACTERS_AT_ONCE):
        yield text[start : gap.start()]
        start = gap.start()
    yield text[start:]


# The limits on rendering, and the messages with which a template is probed.


MAX_SECONDS = 10.0
"""Of processor time, so that a busy or suspended machine refuses no more than an idle one."""
MAX_MEMORY_BYTES = 1 << 30

_SECONDS_BETWEEN_LOOKS = 0.1
_BYTES_IN_UNIT_OF_RSS = 1 if sys.platform == "darwin" else 1024

MARK = "qzMARKzq"
"""Put in a message to see where a template writes it. Letters alone, which trimming and quoting leave as they are."""

QUESTION = {"role": "user", "content": "qzQUESTIONzq"}
ANSWER = {"role": "assistant", "content": MARK}
NEXT_QUESTION = {"role": "user", "content": "qzNEXTzq"}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": MARK, "arguments": {"a": 1}}}],
}

_TOOL = {"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": {"properties": {}}}}
_JINJA = re.compile(r"\{[{%]")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


# Stopping a chat template that never ends.
#
# A template is a program, and is rendered in whichever thread tokenises, where no signal handler runs. So a watchdog
# thread raises an exception in that thread. Unlike tracing, this costs an ordinary template nothing.


class OverLimit(BaseException):
    """Not an `Exception`, so that Jinja doesn't take it for the template's own."""


class _Watchdog:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.blocks: dict[int, object] = {}
        """By thread id, an object that identifies the `within_limits` block that the thread is in."""
        self.is_running = False

    def watch(self) -> None:
        """Run for as long as there are blocks. One is measured from when it is first seen."""
        starts: dict[object, tuple[int, float, int]] = {}
        looks = 0
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            looks += 1
            seconds = time.process_time()
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_IN_UNIT_OF_RSS
            with self.lock:
                starts = {block: starts.get(block, (looks, seconds, memory)) for block in self.blocks.values()}
                for thread, block in self.blocks.items():
                    first_look, first_seconds, first_memory = starts[block]
                    # The processor time is that of all threads, and may pass faster than the clock's.
                    spent = min(seconds - first_seconds, (looks - first_look) * _SECONDS_BETWEEN_LOOKS)
                    if spent > MAX_SECONDS or memory - first_memory > MAX_MEMORY_BYTES:
                        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(OverLimit))
                        del starts[block]
                if not self.blocks:
                    self.is_running = False
                    return


_watchdog = _Watchdog()


def _forget_parent() -> None:
    """A forked child has the parent's state, but not its thread."""
    global _watchdog
    _watchdog = _Watchdog()


os.register_at_fork(after_in_child=_forget_parent)


@contextmanager
def within_limits() -> Iterator[None]:
    """Raise `OverLimit` in a block of Python code that takes too much time or memory."""
    thread = threading.get_ident()
    with _watchdog.lock:
        _watchdog.blocks[thread] = object()
        if not _watchdog.is_running:
            _watchdog.is_running = True
            threading.Thread(target=_watchdog.watch, name="accel-template-watchdog", daemon=True).start()
    try:
        yield
    finally:
        with _watchdog.lock:
            del _watchdog.blocks[thread]


# Choosing and rendering a template.


def sample(*messages: Message, **variables: Any) -> Conversation:
    """Make a short conversation with which to probe how a template behaves."""
    return Conversation("a conversation of one question and one answer", list(messages), variables=variables)


class ChatTemplate:
    def __init__(
        self, tokenizer: HuggingfaceTokenizer, override: str | None, variables: dict[str, Any] | None = None
    ) -> None:
        self._inner = tokenizer.inner
        if override is not None:
            # On the tokenizer, it is saved with it, and so reaches the export.
            self._inner.chat_template = read_template(override, self._inner.chat_template)
        if not self._inner.chat_template:
            raise ConfigurationError(
                f"the tokenizer of {tokenizer.model_name} has no chat template. "
                "Choose an instruction-tuned model, or set `chat_template` to a Jinja template or its file."
            )
        self._reserved = {"messages", *inspect.signature(self._inner.apply_chat_template).parameters} - {"documents"}
        self.variables = variables or {}
        """Default template variables, for every conversation that doesn't set them itself."""
        self.today = datetime.date.today()
        """For templates that write the date. A run keeps its own, or its tokens would change overnight."""

        # The templates of models that also see images take each content as a list of parts.
        self._wants_parts = False
        if MARK not in self.try_render(sample(QUESTION, ANSWER)):
            self._wants_parts = True
            self._wants_parts = MARK in self.try_render(sample(QUESTION, ANSWER))

    @property
    def writes_date(self) -> bool:
        return any(map(_TODAY.search, self._templates().values()))

    def fingerprint(self) -> object:
        texts = {name: self._dated(text) for name, text in self._templates().items()}
        return texts, self._inner.special_tokens_map, self.variables

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._templates()).encode()).hexdigest()

    def render(self, chat: Conversation, count: int | None = None, for_answer: bool = False) -> str:
        """Render the first `count` messages, or all. `for_answer` adds the generation prompt."""
        messages = chat.messages[:count]
        as_text = any("tool_calls" in message for message in messages) and self._wants_arguments_as_text
        return self._render(chat, [self._spelt(message, as_text) for message in messages], for_answer)

    def try_render(self, chat: Conversation, count: int | None = None, for_answer: bool = False) -> str:
        """Like `render`, but return an empty text if the template refuses the conversation."""
        try:
            return self.render(chat, count, for_answer)
        except DataError:
            return ""

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Whether the template takes tool arguments as JSON text. Given a dict, it then fails or prints its repr."""

        def writes_json(as_text: bool, wanted: str) -> bool:
            chat = replace(sample(QUESTION, CALL), tools=[_TOOL] if len(self._templates()) > 1 else None)
            try:
                return wanted in self._render(chat, [self._spelt(one, as_text) for one in chat.messages], False)
            except DataError:
                return False

        return writes_json(True, '{"a": 1}') and (writes_json(False, "{'a': 1}") or not writes_json(False, MARK))

    def _spelt(self, message: Message, has_arguments_as_text: bool) -> Message:
        if "reasoning_content" in message:
            message = message | dict.fromkeys(("reasoning", "thinking"), message["reasoning_content"])
        if has_arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self._wants_parts else message

    def _render(self, chat: Conversation, messages: list[Message], for_answer: bool) -> str:
        variables = self.variables | chat.variables
        if reserved := self._reserved & variables.keys():
            raise DataError(f"{chat.place}: 'chat_template_kwargs' can't set '{min(reserved)}'. Remove it.")
        try:
            with within_limits():
                text: str = self._inner.apply_chat_template(
                    messages,
                    tools=chat.tools,
                    chat_template=self._dated(self._inner.get_chat_template(tools=chat.tools)),
                    add_generation_prompt=for_answer,
                    tokenize=False,
                    **variables,
                )
        except ImportError as error:
            raise ConfigurationError(f"chat templates need a package that is missing: {error}") from None
        except (OverLimit, MemoryError):
            raise ConfigurationError(
                f"{chat.place}: the chat template takes more than the limit of {MAX_SECONDS:g} seconds or "
                f"{MAX_MEMORY_BYTES >> 20:,} MiB. Look for a loop or a recursion that doesn't end."
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            line = f" (line {error.lineno} of the template)" if hasattr(error, "lineno") else ""
            raise DataError(f"{chat.place}: the chat template fails: {str(error)[:200].rstrip('.')!r}{line}.") from None
        return text.replace(json.dumps(ESCAPE).strip('"'), ESCAPE)  # as `tojson` may have spelt it

    def _templates(self) -> dict[str, str]:
        stored = self._inner.chat_template
        return stored if isinstance(stored, dict) else {"default": stored}

    def _dated(self, template: str) -> str:
        return _TODAY.sub(lambda call: json.dumps(self.today.strftime(call[2])), template)


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


def read_template(given: str, own: Any) -> str:
    """Return the Jinja source.

    `given` is the source itself, the name of one of the tokenizer's templates, or a file.
    """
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
