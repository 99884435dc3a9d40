"""How a chat template writes an answer: its context, its reasoning, and the tokens that open and end it."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from accel.common.errors import ConfigurationError, DataError
from accel.data.chat.forms import Conversation
from accel.data.chat.messages import Message, is_trained
from accel.data.chat.template import ANSWER, CALL, MARK, NEXT_QUESTION, QUESTION, ChatTemplate, sample, token_pattern
from accel.data.tokenizers import HuggingfaceTokenizer

logger = logging.getLogger(__name__)

THOUGHT = "qzTHOUGHTzq"
THOUGHT_TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "[THINK]": "[/THINK]",
}

_SWITCHES: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True}, {"thinking": True})
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*(.*)", re.DOTALL)

_RESULT = {"role": "tool", "name": MARK, "tool_call_id": "call00001", "content": "1"}


# Rendering an answer and its context, with the answer's reasoning.
#
# Many templates write a finished turn differently from how they prompt for one: the generation prompt opens a block of
# reasoning that the finished turn lacks, or the reasoning is stripped. The context is always the one that inference
# gives, and the answer is what the model has to write after it.


@dataclass(frozen=True)
class Turn:
    context: str
    """The text that the model is given at inference before this answer, including the generation prompt."""
    answer: str
    """The text after the context, when the conversation ends with this answer."""


class Turns:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        switches = [switch for switch in _SWITCHES if not switch.keys() & template.variables.keys()]
        reasoned = ANSWER | {"reasoning_content": THOUGHT}
        asked = [template.try_render(sample(QUESTION, **switch), for_answer=True) for switch in switches]
        answered = [template.try_render(sample(QUESTION, reasoned, **switch)) for switch in switches]
        inline = template.try_render(sample(QUESTION, ANSWER | {"content": f"<think>{THOUGHT}</think>{MARK}"}))

        writing = [index for index, text in enumerate(answered) if THOUGHT in text]
        following = [index for index in writing if answered[index].startswith(asked[index])]
        opening = [index for index, text in enumerate(asked) if text.rstrip().endswith("<think>")]
        self.opens_reasoning = any(map(open_thought, asked))
        """Whether the generation prompt may leave the model within its reasoning."""
        self._strips_reasoning = MARK in inline and THOUGHT not in inline
        self.inserts_reasoning = not writing and bool(opening or self._strips_reasoning)
        """Whether the model reasons between `<think>` tags, though its template never writes that."""
        self._takes_reasoning_apart = bool(writing) or self._strips_reasoning
        self._switch = switches[[*following, *writing, *opening, 0][0]]

    def prepared(self, chat: Conversation) -> Conversation:
        """Return the chat with its reasoning where the template looks for it, and thinking turned on if it has any."""
        messages = [self._with_reasoning_apart(message) for message in chat.messages]
        has_reasoning = any("reasoning_content" in one and is_trained(one) for one in messages[chat.prompt_length :])
        return replace(chat, messages=messages, variables=(self._switch if has_reasoning else {}) | chat.variables)

    def turn(self, chat: Conversation, index: int) -> Turn:
        """Render the assistant's message at `index` as a context and an answer."""
        context = self._template.render(chat, index, for_answer=True)
        through = self._template.render(chat, index + 1)
        reasoning = chat.messages[index].get("reasoning_content", "")
        answer = through[len(context) :] if through.startswith(context) else self._after_cue(chat, index, through)
        if reasoning and _start_of_empty_thought(context) is not None:
            raise DataError(
                f"{chat.place}: message {index + 1} has reasoning, and the chat template asks for an answer without. "
                "Turn thinking on in `chat_template_kwargs`, or give the reader `fields: {reasoning: null}`."
            )
        if answer is None:
            same = len(common_start(context, through))
            raise DataError(
                f"{chat.place}: the targets of message {index + 1} can't be told. To ask for it, the chat template "
                f"writes {_around(context, same)}, but with it in place {_around(through, same)}. "
                "Give a `chat_template` in which an answer follows the generation prompt."
            )
        if reasoning and self.inserts_reasoning:
            answer = _with_reasoning(context, reasoning, answer)
        return Turn(context, answer)

    def _with_reasoning_apart(self, message: Message) -> Message:
        if message["role"] != "assistant" or "reasoning_content" in message or not self._takes_reasoning_apart:
            return message
        # After a generation prompt that opens the block, a model's output has only its end.
        content = message["content"]
        lacks_start = (self.opens_reasoning or self._strips_reasoning) and "<think>" not in content
        inline = _INLINE_REASONING.fullmatch("<think>" + content if lacks_start else content)
        if inline is None:
            return message
        reasoning = {"reasoning_content": inline[1].strip("\n")} if inline[1].strip() else {}
        return message | {"content": inline[2]} | reasoning

    def _after_cue(self, chat: Conversation, index: int, through: str) -> str | None:
        """Find the answer in a text that doesn't begin with its context.

        The cue is what stands between the message before the answer and the answer itself. Earlier text may differ:
        some templates move the system prompt to the last question, for one.
        """
        before = chat.messages[index - 1]
        marked = before | {"content": before["content"] + MARK}
        chat = replace(chat, messages=[*chat.messages[: index - 1], marked, chat.messages[index]])
        _, is_in_context, cue = self._template.render(chat, index, for_answer=True).rpartition(MARK)
        _, is_in_whole, following = self._template.render(chat).rpartition(MARK)
        if not (is_in_context and is_in_whole and through.endswith(following)):
            return None
        if following.startswith(cue):
            return following[len(cue) :]

        if opener := open_thought(cue):
            lead = cue[: cue.rindex(opener)]
            rest = following.removeprefix(lead).removeprefix(opener)
            gap = "\n" if cue.endswith("\n") else ""
            rest = rest if THOUGHT_TAGS[opener] in rest else gap + THOUGHT_TAGS[opener] + 2 * gap + rest
            return rest if following.startswith(lead) else None
        start = _start_of_empty_thought(cue)
        return following[start:] if start is not None and following.startswith(cue[:start]) else None


def open_thought(context: str) -> str | None:
    """Return the tag with which a context ends, if that opens a block of reasoning."""
    return next(filter(context[-100:].rstrip().endswith, THOUGHT_TAGS), None)


def _start_of_empty_thought(context: str) -> int | None:
    """Return where the closed block of reasoning starts that ends a context, by which a template turns thinking off."""
    for opener, closer in THOUGHT_TAGS.items():
        if context[-100:].rstrip().endswith(closer):
            before = context[: context.rindex(closer)]
            return before.rindex(opener) if before.rstrip().endswith(opener) else len(before)
    return None


def _with_reasoning(context: str, reasoning: str, answer: str) -> str:
    start = "" if open_thought(context) else "<think>\n"
    is_closed = answer.lstrip().startswith("</think>")
    return start + reasoning + (answer if is_closed else f"\n</think>\n\n{answer}")


def common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (texts, not paths)


def _around(text: str, place: int) -> str:
    return repr(text[max(place - 20, 0) : place + 30])


# Finding the end-of-turn token, and the text that a template writes around an answer.
#
# No tokenizer says which token ends a turn. Its `eos_token` is often another, as in Gemma and Llama 3. So short
# conversations with a marker for an answer are rendered, and the text around the marker is inspected.


class TurnEnding:
    token: str
    """The end-of-turn token."""
    stop_texts: list[str]
    """That token, then the others at which generating stops: that of a tool call, and the end of a text."""

    def __init__(self, template: ChatTemplate, turns: Turns, tokenizer: HuggingfaceTokenizer) -> None:
        self._eos: str | None = tokenizer.inner.eos_token
        self._patterns = _added_token_patterns(tokenizer)
        chat = sample(QUESTION, ANSWER, NEXT_QUESTION)
        _, is_written, closing = template.render(chat, 2).rpartition(MARK)
        if not is_written:
            raise ConfigurationError("the chat template doesn't write an assistant's `content`.")
        between = template.render(chat).rpartition(MARK)[2].partition(NEXT_QUESTION["content"])[0]
        always_asks = template.render(chat, 1) == template.render(chat, 1, for_answer=True)

        self._added = ""  # to each answer, where the template leaves its end unmarked
        self._added_to_call = ""
        self._trailing = ""  # what the template writes after the token
        if found := self._find_in_closing(closing, between, always_asks):
            self.token = found
            self._wrapping, _, self._trailing = closing.partition(found)
        else:
            self._add_token(closing, between)
            self._added_to_call = self._handover_to_tool(template) or self._added
        ends = [self.token, self._end_of_call(template), self._eos]
        self.stop_texts = list(dict.fromkeys(filter(None, ends)))

        self._opening = ""  # before the text of a plain answer
        self._thoughts = [(opener, closer, "") for opener, closer in THOUGHT_TAGS.items()]
        """Triples of texts: the one that opens reasoning, the one that closes it, and the one before the answer."""
        self._opens_reasoning = turns.opens_reasoning
        with suppress(DataError):  # each record that is like the sample is refused, with its place
            self._opening = turns.turn(chat, 1).answer.partition(MARK)[0].strip()
            reasoned = turns.prepared(sample(QUESTION, ANSWER | {"reasoning_content": THOUGHT}))
            opener, _, gap = turns.turn(reasoned, 1).answer.partition(MARK)[0].partition(THOUGHT)
            if opener.strip() and gap.strip():
                closer = next(iter(self._tokens_in(gap)), gap.strip())
                self._thoughts.append((opener.strip(), closer, gap.partition(closer)[2].strip()))

    def close(self, answer: str, is_call: bool = False) -> str | None:
        """Return a rendered answer up to and including its end-of-turn token. None if it has no such token."""
        if self._added:
            return answer.removesuffix(self._trailing) + (self._added_to_call if is_call else self._added)
        if answer.endswith(self.token + self._trailing):
            return answer.removesuffix(self._trailing)
        # A tool call may end with a token of its own.
        rest = answer.removesuffix(self._trailing).rstrip()
        return rest if any(rest.endswith(token) for token in self._tokens_in(rest[-200:])) else None

    def close_text(self, text: str) -> str:
        """End an answer that has not been through the template."""
        return text + self._wrapping + self.token

    def close_whole(self, text: str) -> str:
        """Add the end-of-turn token, if the template omits it, to a whole conversation that ends with an answer."""
        return text.removesuffix(self._trailing) + self._added if self._added else text

    def parts_of(self, generated: str, is_thinking: bool = False) -> tuple[str, str]:
        """Return an answer's reasoning and its text, without what the template puts around them.

        `is_thinking` says that the prompt has opened the reasoning, so an answer that never closes it has no text.
        """
        text = generated.strip()
        reasoning = ""
        for opener, closer, gap in self._thoughts:
            is_opened = (is_thinking or self._opens_reasoning) and opener in THOUGHT_TAGS and closer in text
            if is_opened or text.startswith(opener):
                reasoning, _, text = text.removeprefix(opener).partition(closer)
                text = text.strip().removeprefix(gap)
                break
        else:
            if is_thinking:
                return text, ""
        return reasoning.strip(), text.removeprefix(self._opening).removesuffix(self._wrapping.strip()).strip()

    def _find_in_closing(self, closing: str, between: str, always_asks: bool) -> str | None:
        # Some templates put the end of a text after the last turn alone, where it is not what ends a turn.
        after_every_answer = common_start(closing, between)
        if self._eos and self._eos in after_every_answer:
            return self._eos
        # One token may close the text and a second the turn, unless the second opens a turn that nobody asked for.
        if (tokens := self._tokens_in(after_every_answer)) and not always_asks:
            return tokens[-1]
        return next(iter(self._tokens_in(closing)), None)

    def _add_token(self, closing: str, between: str) -> None:
        following = next(iter(self._tokens_in(between)), None)
        gap = between.partition(following)[0] if following else None
        self._is_ended_by_next_turn = gap is not None and gap.strip() == closing.strip()
        if following and gap is not None and self._is_ended_by_next_turn:
            # The token that opens the next turn is what ends this one, as in GLM.
            self.token = following
            self._wrapping = gap
        elif self._eos:
            logger.warning(
                "The chat template ends an answer with %r, which holds no special token. "
                "So that generating stops there, each answer is trained to end with %r.",
                closing,
                self._eos,
            )
            self.token = self._eos
            self._wrapping = closing.rstrip()
        else:
            raise ConfigurationError(
                "the chat template ends an answer with no special token, and the tokenizer has no `eos_token`, so "
                "nothing could stop the model. Set `eos_token` in the tokenizer's `options`."
            )
        self._trailing = closing
        self._added = self._wrapping + self.token

    def _handover_to_tool(self, template: ChatTemplate) -> str | None:
        """Return the token that opens a tool's result, if the template ends each turn only by opening the next."""
        chat = sample(QUESTION, CALL, _RESULT)
        called = template.try_render(chat, 2).removesuffix(self._trailing)
        answered = template.try_render(chat)
        if MARK not in called or not self._is_ended_by_next_turn:
            return None
        following = answered[len(called) :] if answered.startswith(called) else ""
        token = next(iter(self._tokens_in(following)), None)
        if token and following.lstrip().startswith(token):
            return following[: following.index(token) + len(token)]
        return None

    def _end_of_call(self, template: ChatTemplate) -> str | None:
        _, is_written, rest = template.try_render(sample(QUESTION, CALL)).rpartition(MARK)
        closed = self.close(rest, is_call=True) if is_written else None
        return next(reversed(self._tokens_in(closed)), None) if closed else None

    def _tokens_in(self, text: str) -> list[str]:
        """Return the special tokens in `text`, or else its other added tokens, since not every tokenizer marks them."""
        return next(filter(None, (pattern.findall(text) for pattern in self._patterns)), [])


def _added_token_patterns(tokenizer: HuggingfaceTokenizer) -> list[re.Pattern[str]]:
    added = [token for token in tokenizer.inner.added_tokens_decoder.values() if token.content.strip()]
    special = [token.content for token in added if token.special] + tokenizer.inner.all_special_tokens
    groups = (special, [token.content for token in added])
    return [token_pattern(texts) for texts in groups if texts]
