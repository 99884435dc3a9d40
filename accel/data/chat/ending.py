"""How a template ends an answer: with which token, and what it writes after that.

No tokenizer says which token that is. Its `eos_token` is often another, as in Gemma and Llama 3. So short conversations
with a mark for an answer are rendered, and the text after the mark is looked at.
"""

import logging
import os
import re
from dataclasses import replace

from accel.common.errors import ConfigurationError, DataError
from accel.data.chat.forms import Conversation
from accel.data.chat.template import MARK, ChatTemplate
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer

logger = logging.getLogger(__name__)

_PLACE = "a conversation of one question and one answer"
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": MARK}
_NEXT_QUESTION = {"role": "user", "content": "qzNEXTzq"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": MARK, "arguments": {"a": 1}}}],
}


class TurnEnding:
    token: str
    """The end-of-turn token."""
    stop_texts: list[str]
    """That token, then the others at which generating stops: that of a tool call, and the end of a text."""

    def __init__(self, template: ChatTemplate, tokenizer: HuggingfaceTokenizer) -> None:
        self._eos: str | None = tokenizer.inner.eos_token
        self._patterns = _added_token_patterns(tokenizer)
        chat = Conversation(_PLACE, [_QUESTION, _ANSWER, _NEXT_QUESTION])
        before, is_written, closing = template.render(chat, 2).rpartition(MARK)
        if not is_written:
            raise ConfigurationError("the chat template doesn't write an assistant's `content`.")
        between = template.render(chat).rpartition(MARK)[2].partition(_NEXT_QUESTION["content"])[0]

        self._added = ""  # to each answer, where the template leaves its end unmarked
        self._trailing = ""  # what the template writes after the token
        if found := self._find_in_closing(closing, between):
            self.token = found
            self._wrapping, _, self._trailing = closing.partition(found)
        else:
            self._add_token(closing, between)

        # Such as an empty block of reasoning.
        asked = template.render(chat, 1, for_answer=True)
        self._opening = before[len(asked) :].split() if before.startswith(asked) else []
        ends = [self.token, self._end_of_call(template, chat), self._eos]
        self.stop_texts = list(dict.fromkeys(filter(None, ends)))

    def close(self, answer: str) -> str | None:
        """What the template wrote of an answer, through its end-of-turn token. None if it has no such end."""
        if self._added:
            return answer.removesuffix(self._trailing) + self._added
        if answer.endswith(self.token + self._trailing):
            return answer.removesuffix(self._trailing)
        # A tool call may end with a token of its own.
        rest = answer.removesuffix(self._trailing).rstrip()
        return rest if any(rest.endswith(token) for token in self._tokens_in(rest)) else None

    def close_whole(self, text: str) -> str:
        """Of a whole conversation that ends with an answer."""
        return text.removesuffix(self._trailing) + self._added if self._added else text

    def content_of(self, generated: str) -> str:
        """An answer without what the template puts around it."""
        return self.without_opening(generated).strip().removesuffix(self._wrapping.strip()).strip()

    def without_opening(self, text: str) -> str:
        """What follows the template's own start of an answer, such as `</think>`, if the text has that."""
        if self._opening and self._opening[-1] in text:
            return text.partition(self._opening[-1])[2]
        return text

    def _find_in_closing(self, closing: str, between: str) -> str | None:
        # Some templates put the end of a text after the last turn alone, where it is not what ends a turn.
        after_every_answer = os.path.commonprefix([closing, between])  # noqa: RUF071 (texts, not paths)
        if self._eos and self._eos in after_every_answer:
            return self._eos
        return next(iter(self._tokens_in(closing)), None)

    def _add_token(self, closing: str, between: str) -> None:
        following = next(iter(self._tokens_in(between)), None)
        gap = between.partition(following)[0] if following else None
        if following and gap is not None and gap.strip() == closing.strip():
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

    def _end_of_call(self, template: ChatTemplate, chat: Conversation) -> str | None:
        try:
            _, is_written, rest = template.render(replace(chat, messages=[_QUESTION, _CALL])).rpartition(MARK)
        except DataError:  # it takes no tool calls
            return None
        closed = self.close(rest) if is_written else None
        return self._tokens_in(closed)[-1] if closed else None

    def _tokens_in(self, text: str) -> list[str]:
        """The special tokens. If there are none, the other added ones, since not every tokenizer marks them."""
        return next(filter(None, (pattern.findall(text) for pattern in self._patterns)), [])


def _added_token_patterns(tokenizer: HuggingfaceTokenizer) -> list[re.Pattern[str]]:
    added = [token for token in tokenizer.inner.added_tokens_decoder.values() if token.content.strip()]
    special = [token.content for token in added if token.special] + tokenizer.inner.all_special_tokens
    groups = (special, [token.content for token in added])
    return [re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True)))) for texts in groups if texts]
