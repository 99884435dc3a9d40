"""From a conversation to rows of tokens, with the targets marked.

Each answer is trained on the tokens that inference would give the model before it: the earlier messages, rendered with
the generation prompt. Its targets are what the template adds to that text for the answer, through the end-of-turn
token. A template's `{% generation %}` markers are not needed, and not used.

Where an answer's context begins with the row so far, token for token, the row goes on, so most conversations are one
row. Where it doesn't, because the template has rewritten an earlier turn (to drop its reasoning, say), a new row
starts, in which the earlier answers are only context.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from accel.common.errors import DataError
from accel.data.chat.encoding import ChatEncoder
from accel.data.chat.ending import TurnEnding
from accel.data.chat.forms import Conversation
from accel.data.chat.messages import is_trained
from accel.data.chat.template import ChatTemplate, Turn
from accel.data.collation import IGNORED_LABEL
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer
from accel.data.queries import Prompt

TrainOn = Literal["assistant", "last", "all"]


@dataclass(frozen=True)
class Row:
    ids: list[int]
    targets: list[range]
    """Places in `ids`."""

    def fields(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """At most `length` tokens, and the label of each: the next token, if that is a target."""
        ids = np.array(self.ids[: length + 1], dtype=np.int64)
        wanted = np.full_like(ids, IGNORED_LABEL)
        for span in self.targets:
            wanted[span.start : span.stop] = ids[span.start : span.stop]
        return ids[:-1], wanted[1:]

    def tokens_past(self, length: int) -> int:
        return max(len(self.ids) - 1 - length, 0)


class RowMaker:
    def __init__(self, tokenizer: HuggingfaceTokenizer, chat_template: str | None) -> None:
        self.template = ChatTemplate(tokenizer, chat_template)
        self.ending = TurnEnding(self.template, tokenizer)
        self.stop_tokens: list[int] = tokenizer.inner.convert_tokens_to_ids(self.ending.stop_texts)
        self._encoder = ChatEncoder(tokenizer, self.ending.token)

    def rows(self, chat: Conversation, train_on: TrainOn) -> Iterator[Row]:
        for index in range(len(chat.messages)):
            self.template.check_calls(chat, index)
        if train_on == "all":
            yield from self._whole(chat)
            return

        answers = trained_answers(chat)
        row = None
        for index in answers[-1:] if train_on == "last" else answers:
            context, answer = self._encode_turn(chat, index)
            span = range(len(context), len(context) + len(answer))
            if row is not None and context[: len(row.ids)] != row.ids:
                yield row
                row = None
            row = Row(context + answer, [*row.targets, span] if row else [span])
        if row is not None:
            yield row

    def prompt(self, chat: Conversation) -> Prompt:
        """Asks for the answer to the last question, or to all that the record sets apart as its prompt."""
        roles = [message["role"] for message in chat.messages]
        if "user" not in roles:
            raise DataError(f"{chat.place}: has no message of the user's to answer.")
        after_question = len(roles) - roles[::-1].index("user")
        count = max(after_question, chat.prompt_length)
        tokens = self._encoder.encode(self.template.render(chat, count, for_answer=True))

        if roles[count : count + 1] != ["assistant"]:
            reference = None
        elif "tool_calls" in chat.messages[count]:
            written = self._closed_turn(chat, count).answer
            for stop in self.ending.stop_texts:
                written = written.removesuffix(stop)
            reference = self.ending.content_of(written)
        else:
            reference = self.ending.without_opening(chat.messages[count]["content"]).strip()
        return Prompt(chat.place, list(tokens), self.stop_tokens, reference)

    def _whole(self, chat: Conversation) -> Iterator[Row]:
        if not chat.messages:
            return
        text = self.template.render(chat)
        ends_with_answer = chat.messages[-1]["role"] == "assistant"
        ids = self._encoder.encode(self.ending.close_whole(text) if ends_with_answer else text)
        yield Row(ids, [range(1, len(ids))])

    def _closed_turn(self, chat: Conversation, index: int) -> Turn:
        turn = self.template.turn(chat, index)
        answer = self.ending.close(turn.answer)
        if answer is None:
            raise DataError(
                f"{chat.place}: the targets of message {index + 1} can't be told: the chat template ends it with "
                f"{turn.answer[-40:]!r}, and not with {self.ending.token!r} as it does a plain answer. "
                "Give a `chat_template` that ends each answer with a special token."
            )
        return Turn(turn.context, answer)

    def _encode_turn(self, chat: Conversation, index: int) -> tuple[list[int], list[int]]:
        turn = self._closed_turn(chat, index)
        context = self._encoder.encode(turn.context)
        answer = self._encoder.continuation(turn.context, context, turn.answer)
        if not context or not answer:
            raise DataError(
                f"{chat.place}: the targets of message {index + 1} can't be told: the tokenizer joins "
                f"{turn.context[-20:]!r} with {turn.answer[:20]!r}. "
                "Give a `chat_template` whose generation prompt ends with a line break or a special token."
            )
        return context, answer


def trained_answers(chat: Conversation) -> list[int]:
    """Their places among the messages. An assistant's greeting before any other message answers nothing."""
    first = max(chat.prompt_length, 1)
    return [index for index in range(first, len(chat.messages)) if is_trained(chat.messages[index])]
