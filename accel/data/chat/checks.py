"""Checking that a template writes all of a conversation, and its markup only where it belongs."""

import re
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

from accel.common.errors import DataError
from accel.data.chat.answers import THOUGHT_TAGS, TurnEnding, common_start
from accel.data.chat.forms import Conversation
from accel.data.chat.messages import Message, is_empty, map_texts
from accel.data.chat.template import ANSWER, MARK, NEXT_QUESTION, QUESTION, ChatTemplate, escaped, sample, token_pattern
from accel.data.tokenizers import HuggingfaceTokenizer

_MARK = re.compile(r"qz[0-9]+zq")
_OTHER_CONTENT = ("function_calls", "functions", "tool_plan", "tool_responses", "tool_results", "context", "documents")
_OTHER_TEMPLATE = "Give a `chat_template` that writes it"

_PROMPT_OF_ANY_TEMPLATE = re.compile(
    r"\s*(<[^\s>]+>|\[INST\]).*(<\|im_start\|>assistant|assistant<\|end_header_id\|>|<start_of_turn>model"
    r"|<[|\uff5c]assistant[|\uff5c]>|\[/INST\])\s*(<think>\s*)?(</think>\s*)?",
    re.DOTALL | re.IGNORECASE,
)


# Refusing a conversation of which the template drops a part.
#
# Templates trim, quote and escape what they write, and a short text may occur in the result by chance. So each part
# gets a unique marker, and the markers are looked for in the rendered text.


def check_answer(
    template: ChatTemplate, chat: Conversation, index: int, with_context: bool, with_reasoning: bool
) -> None:
    """Refuse the answer at `index` unless the template renders all of it, and with `with_context` its context too."""
    marks = _Marks()
    answer = marks.in_message(chat.messages[index], index, is_target=True, with_reasoning=with_reasoning)
    of_answer = set(marks.causes)
    context = replace(chat, messages=chat.messages[:index])
    if with_context:
        context = marks.in_chat(context, targets=())
    whole = template.render(replace(context, messages=[*context.messages, answer]))
    missing = marks.missing_in(whole)
    if missing - of_answer:  # some templates write the system prompt only until the question is answered
        missing &= of_answer | marks.missing_in(template.render(context, for_answer=True))
    marks.refuse(missing, chat)


def check_context(template: ChatTemplate, chat: Conversation, count: int) -> None:
    """Refuse a prompt of the first `count` messages unless the model gets all of it."""
    marks = _Marks()
    text = template.render(marks.in_chat(replace(chat, messages=chat.messages[:count]), targets=()), for_answer=True)
    marks.refuse(marks.missing_in(text), chat)


def check_whole(template: ChatTemplate, chat: Conversation) -> None:
    """Refuse a conversation that is trained as one text unless the template renders all of it."""
    marks = _Marks()
    text = template.render(marks.in_chat(chat, targets=range(len(chat.messages))))
    marks.refuse(marks.missing_in(text), chat)


class _Marks:
    def __init__(self) -> None:
        self.causes: dict[str, str] = {}
        """For each marker, the error message if it is missing."""
        self._tool_names: dict[str, str] = {}

    def in_chat(self, chat: Conversation, targets: Container[int]) -> Conversation:
        messages = [self.in_message(one, index, index in targets) for index, one in enumerate(chat.messages)]
        return replace(chat, messages=messages, tools=chat.tools and list(map(self._in_tool, chat.tools)))

    def in_message(self, message: Message, index: int, is_target: bool, with_reasoning: bool = True) -> Message:
        """Add markers to a message.

        In an earlier answer, a template may drop the reasoning and the text beside a tool call, as at inference.
        """
        role = message["role"]
        calls = message.get("tool_calls", [])
        marked = dict(message)

        def cause(what: str, way_out: str = "") -> str:
            return f"message {index + 1} {what}, which the chat template leaves out. {_OTHER_TEMPLATE}{way_out}."

        if role == "system":
            text_cause = cause("is a system message", ", or give the reader `fields: {system: null}`")
        elif calls:
            text_cause = cause("has text beside a tool call", ", or remove the text")
        else:
            text_cause = cause("is a tool's result" if role == "tool" else "has text")
        if message["content"].strip() and (is_target or not calls):
            start = self._new(text_cause) if is_target or role != "assistant" else ""
            marked["content"] = start + message["content"] + self._new(text_cause)
        if is_target and with_reasoning and "reasoning_content" in message:
            way_out = ", or give the reader `fields: {reasoning: null}` to train the bare answers"
            marked["reasoning_content"] += self._new(cause("has reasoning", way_out))
        for key in _OTHER_CONTENT:
            if not is_empty(message.get(key)):
                mark = self._new(cause(f"has '{key}'", f", or give the reader `fields: {{{key}: null}}`"))
                marked[key] = map_texts(message[key], f"{{}}{mark}".format)
        if calls:
            first = cause("calls a tool", ", or put the call in the message's content")
            later = cause("has a second tool call", ", or give each call a message of its own")
            marked["tool_calls"] = [self._in_call(call, later if place else first) for place, call in enumerate(calls)]
        return marked

    def missing_in(self, text: str) -> set[str]:
        return self.causes.keys() - _MARK.findall(text)

    def refuse(self, missing: set[str], chat: Conversation) -> None:
        for mark, cause in self.causes.items():
            # Some sets list the tools in the system prompt as well, for templates that know of none.
            name = self._tool_names.get(mark)
            systems = (message["content"] for message in chat.messages if message["role"] == "system")
            if mark in missing and not (name and any(name in system for system in systems)):
                raise DataError(f"{chat.place}: {cause}")

    def _new(self, cause: str) -> str:
        mark = f"qz{len(self.causes)}zq"
        self.causes[mark] = cause
        return mark

    def _in_call(self, call: dict[str, Any], cause: str) -> dict[str, Any]:
        function = call["function"] | {"name": call["function"]["name"] + self._new(cause)}
        if function["arguments"] and isinstance(function["arguments"], dict):
            function["arguments"] = function["arguments"] | {"marked": self._new(cause)}
        return call | {"function": function}

    def _in_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(name := tool.get("function", {}).get("name"), str):
            return tool
        mark = self._new(
            "has tools, which the chat template leaves out. "
            "Give a `chat_template` that writes them, or give the reader `fields: {tools: null}`."
        )
        self._tool_names[mark] = name
        return tool | {"function": tool["function"] | {"name": name + mark}}


# Template markup that occurs inside a record's texts.
#
# In a message it is only text, and must not open or close a turn. But a prompt may have been rendered with the template
# already, and is then used unchanged.


class Markup:
    def __init__(self, tokenizer: HuggingfaceTokenizer, template: ChatTemplate, ending: TurnEnding) -> None:
        self._stops = ending.stop_texts
        asked = template.render(sample(QUESTION), for_answer=True)
        answered = template.render(sample(QUESTION, ANSWER, NEXT_QUESTION))
        start, _, self.cue = asked.partition(QUESTION["content"])
        """The text that the template writes after a question, up to the end of the generation prompt."""
        lead = answered.partition(QUESTION["content"])[2].partition(MARK)[0]
        between = answered.partition(MARK)[2].partition(NEXT_QUESTION["content"])[0]

        bos = tokenizer.inner.bos_token or ""
        self._bos = bos if start.startswith(bos) else ""
        self._start = start.removeprefix(self._bos).strip()
        # What opens any question, and the part of the cue that is the same whether the model thinks or not.
        shared = common_start(start.removeprefix(self._bos)[::-1], between[::-1])[::-1]
        shared = shared.rpartition(ending.token)[2].strip() or shared  # without the end of a default system prompt
        self._question_lead = re.sub(r"\A[^<]*>", "", shared).strip()
        self._answer_lead = re.sub(r"<[^>]*\Z", "", common_start(self.cue, lead)).strip()
        for tag in (*THOUGHT_TAGS, *THOUGHT_TAGS.values()):
            self._answer_lead = self._answer_lead.partition(tag)[0].strip()

        added = [token for token in tokenizer.inner.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        frame = token_pattern([token.content for token in added]).findall(f"{start} {self.cue} {between}")
        tags = "".join([*THOUGHT_TAGS, *THOUGHT_TAGS.values()])
        of_turns = {token for token in frame if token not in tags} | set(self._stops)
        special = {token.content for token in added if token.special} - {tokenizer.inner.unk_token}
        self.escapable = special | of_turns
        """The special tokens that are encoded as plain text when they occur in a message."""
        self._in_context = token_pattern(self.escapable)
        self._in_answers = token_pattern(of_turns)  # an answer may well be meant to hold the others

    def as_text(self, chat: Conversation) -> Conversation:
        """Return the chat with the special tokens that its texts spell escaped."""
        tools = map_texts(chat.tools, partial(escaped, tokens=self._in_context))
        return replace(chat, messages=list(map(self._message_as_text, chat.messages)), tools=tools)

    def is_in(self, text: str) -> bool:
        return bool(self._in_context.search(text))

    def without_stop(self, answer: str) -> str:
        """Take off the end token that other trainers need at the end of an answer. Here the template writes it."""
        while stop := next(filter(answer.rstrip().endswith, self._stops), None):
            answer = answer.rstrip().removesuffix(stop)
        return answer

    def rendered_prompt(self, chat: Conversation) -> str | None:
        """Return the context of the answer, if the record's prompt has been through the template. Else None."""
        prompt = chat.messages[: chat.prompt_length]
        if not prompt or prompt[-1]["role"] != "user":
            return None
        text: str = prompt[-1]["content"]
        body = text.lstrip().removeprefix(self._bos).lstrip()
        starts_alike = any(lead and body.startswith(lead[:6]) for lead in (self._start, self._question_lead))
        has_question = bool(self._question_lead) and self._question_lead in text
        # Words alone, such as 'Question:', may be the user's own.
        has_markup = bool(re.search(r"[<\[#]", self._question_lead + self._answer_lead))
        if not (starts_alike and has_question and has_markup):
            if _PROMPT_OF_ANY_TEMPLATE.fullmatch(text):
                raise DataError(
                    f"{chat.place}: the prompt has been through another chat template than this model's. "
                    "Give it as plain text or messages, or set `chat_template` to the one that wrote it."
                )
            return None

        if self._answer_lead not in text.rpartition(self._question_lead)[2]:
            raise DataError(
                f"{chat.place}: the prompt has been through the chat template, but doesn't end with its generation "
                f"prompt, {self.cue!r}. Add that, or give the prompt as plain text or messages."
            )
        names = [str(tool.get("function", {}).get("name", "")) for tool in chat.tools or ()]
        if any(part.strip() not in text for part in [*(message["content"] for message in prompt[:-1]), *names]):
            raise DataError(
                f"{chat.place}: the prompt has been through the chat template, so the record's system prompt, history "
                "or tools can't be added to it. Give it as plain text, or set those to null in the reader's `fields`."
            )
        if text.rstrip().endswith(self.cue.rstrip()):  # a table may have trimmed it
            text = text.rstrip().removesuffix(self.cue.rstrip()) + self.cue
        return text if self._bos in text[: len(self._bos) + 2] else self._bos + text

    def _message_as_text(self, message: Message) -> Message:
        tokens = self._in_answers if message["role"] == "assistant" else self._in_context
        texts: Message = map_texts(message, partial(escaped, tokens=tokens))
        return texts | {"role": message["role"]}
