"""From a conversation to rows of tokens, with the targets marked.

Each answer is trained on the tokens that inference would give the model before it: the earlier messages, rendered with
the generation prompt. Its targets are what the template adds to that text for the answer, through the end-of-turn
token. A template's `{% generation %}` markers are not needed, and not used.

Where an answer's context begins with the row so far, token for token, the row goes on, so most conversations are one
row. Where it doesn't, because the template has rewritten an earlier turn (to drop its reasoning, say), a new row
starts, in which the earlier answers are only context.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from accel.common.errors import DataError
from accel.data.chat import checks
from accel.data.chat.answers import Turn, TurnEnding, Turns
from accel.data.chat.checks import Markup
from accel.data.chat.forms import Conversation
from accel.data.chat.messages import is_trained
from accel.data.chat.template import ESCAPE, QUESTION, ChatEncoder, ChatTemplate, NotEscapable
from accel.data.collation import IGNORED_LABEL
from accel.data.reader import Prompt
from accel.data.tokenizers import HuggingfaceTokenizer

TrainOn = Literal["assistant", "last", "all"]

_MOST_ANSWERS_RENDERED_WHOLE = 8


@dataclass(frozen=True)
class Row:
    ids: list[int]
    targets: list[range]
    """Ranges of indices into `ids`."""

    def fields(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return at most `length` tokens, and the label of each: the next token if that is a target, and else -100."""
        ids = np.array(self.ids[: length + 1], dtype=np.int64)
        wanted = np.full_like(ids, IGNORED_LABEL)
        for span in self.targets:
            wanted[span.start : span.stop] = ids[span.start : span.stop]
        return ids[:-1], wanted[1:]

    def tokens_past(self, length: int) -> int:
        return max(len(self.ids) - 1 - length, 0)


class RowMaker:
    def __init__(
        self,
        tokenizer: HuggingfaceTokenizer,
        chat_template: str | None,
        variables: dict[str, Any] | None = None,
        parse_special_tokens: bool = False,
    ) -> None:
        self.template = ChatTemplate(tokenizer, chat_template, variables)
        self._turns = Turns(self.template)
        self.ending = TurnEnding(self.template, self._turns, tokenizer)
        self.stop_tokens: list[int] = tokenizer.inner.convert_tokens_to_ids(self.ending.stop_texts)
        self._markup = Markup(tokenizer, self.template, self.ending)
        self._encoder = ChatEncoder(tokenizer, self.ending.token, self._markup.escapable)
        self._parses_special_tokens = parse_special_tokens

    def prepared(self, *chats: Conversation) -> list[Conversation]:
        """Prepare conversations for `rows`. Several are the sides of a pair, and get the same template variables."""
        self._encoder.make_room()
        ready = [self._turns.prepared(self._without_stops(chat)) for chat in chats]
        variables = {key: value for chat in ready for key, value in chat.variables.items()}
        return [replace(chat, variables=variables) for chat in ready]

    def rows(self, chat: Conversation, answers: Sequence[int], length: int) -> Iterator[Row]:
        """Yield the rows that train the messages at `answers`. Of those that start past `length`, only the last."""
        with self._naming_special_tokens(chat):
            if answers and (rendered := self._markup.rendered_prompt(chat)) is not None:
                yield self._row_after(rendered, chat)
                return
            chat = self._as_text(chat)
            is_long = len(answers) > _MOST_ANSWERS_RENDERED_WHOLE
            done = 0
            row = None
            while done < len(answers):
                index = answers[done]
                context, answer = self._encode_turn(chat, index, checks_context=index == answers[-1])
                span = range(len(context), len(context) + len(answer))
                starts_row = row is None or context[: len(row.ids)] != row.ids
                if row is not None and starts_row:
                    yield row
                row = Row(context + answer, [*row.targets, span] if row and not starts_row else [span])
                done += 1
                if is_long and starts_row and (longer := self._extended(row, chat, answers[done - 1 :])):
                    done += len(longer.targets) - 1
                    row = longer
                # Before a question a template drops all that it ever does, so no later context is shorter.
                elif len(context) > length and chat.messages[index - 1]["role"] == "user":
                    done = max(done, len(answers) - 1)
            if row is not None:
                yield row

    def whole_row(self, chat: Conversation) -> Row:
        """Return the row in which every token is a target."""
        for number, message in enumerate(chat.messages, 1):
            if message["role"] == "assistant" and not is_trained(message):
                raise DataError(
                    f"{chat.place}: message {number} is marked not to be trained, and `train_on: 'all'` would train "
                    "it. Choose another `train_on`, or set the mark's name to null in the reader's `fields`."
                )
        with self._naming_special_tokens(chat):
            if (rendered := self._markup.rendered_prompt(chat)) is not None:
                ids = self._row_after(rendered, chat).ids
                return Row(ids, [range(1, len(ids))])
            chat = self._as_text(chat)
            checks.check_whole(self.template, chat)
            text = self.template.render(chat)
            ends_with_answer = chat.messages[-1]["role"] == "assistant"
            ids = self._encoder.encode(self.ending.close_whole(text) if ends_with_answer else text)
        return Row(ids, [range(1, len(ids))])

    def whole_conversation(self, chat: Conversation) -> list[int]:
        """Return the tokens of all that the template writes, also after the last end-of-turn token."""
        with self._naming_special_tokens(chat):
            if (rendered := self._markup.rendered_prompt(chat)) is not None:
                self._row_after(rendered, chat)  # which refuses what can't follow such a prompt
                alone = replace(chat, messages=[QUESTION, chat.messages[-1]], tools=None)
                return self._encoder.encode(rendered + self._turns.turn(alone, 1).answer)
            chat = self._as_text(chat)
            checks.check_whole(self.template, chat)
            return self._encoder.encode(self.template.render(chat))

    def prompt(self, chat: Conversation) -> Prompt:
        """Return the prompt for answering the last question, or all the messages that the record calls its prompt."""
        roles = [message["role"] for message in chat.messages]
        if "user" not in roles:
            raise DataError(f"{chat.place}: has no message of the user's to answer.")
        after_question = len(roles) - roles[::-1].index("user")
        count = max(after_question, chat.prompt_length)
        context = self._markup.rendered_prompt(chat)
        if context is None:
            chat = self._as_text(chat)
            checks.check_context(self.template, chat, count)
            context = self.template.render(chat, count, for_answer=True)
        with self._naming_special_tokens(chat):
            tokens = self._encoder.encode(context)

        reference = None
        if roles[count : count + 1] == ["assistant"]:
            written = chat.messages[count]["content"]
            if "tool_calls" in chat.messages[count]:
                written = self._markup.without_stop(self._closed_turn(chat, count).answer)
            _, reference = self.ending.parts_of(written.replace(ESCAPE, ""))
        return Prompt(chat.place, list(tokens), self.stop_tokens, reference)

    def _without_stops(self, chat: Conversation) -> Conversation:
        messages = [
            one | {"content": self._markup.without_stop(one["content"])} if one["role"] == "assistant" else one
            for one in chat.messages
        ]
        return replace(chat, messages=messages)

    def _as_text(self, chat: Conversation) -> Conversation:
        return chat if self._parses_special_tokens else self._markup.as_text(chat)

    @contextmanager
    def _naming_special_tokens(self, chat: Conversation) -> Iterator[None]:
        try:
            yield
        except NotEscapable:
            raise DataError(
                f"{chat.place}: a message spells a special token, which this tokenizer can't write as text. "
                "Remove it, or set the reader's `parse_special_tokens` to have it read as that token."
            ) from None

    def _extended(self, row: Row, chat: Conversation, answers: Sequence[int]) -> Row | None:
        """Add to the row of the first of `answers` the later ones that go on from it. None if there are none.

        Rendering each with all its context takes time that grows with the square of the turns. So each is rendered
        after the chat's start and the answer before it alone, and the result is compared with the true row once.
        """
        ids = list(row.ids)
        targets = list(row.targets)
        start = next(index for index, one in enumerate(chat.messages) if index and one["role"] == "assistant")
        last = answers[0]
        with suppress(DataError):  # if it is the record's fault, it comes up again, with the message's true number
            for index in answers[1:]:
                window = replace(chat, messages=chat.messages[:start] + chat.messages[last : index + 1])
                earlier = [token for part in self._encode_turn(window, start) for token in part]
                context, answer = self._encode_turn(window, len(window.messages) - 1)
                if context[: len(earlier)] != earlier:
                    break
                ids += context[len(earlier) :]
                targets.append(range(len(ids), len(ids) + len(answer)))
                ids += answer
                last = index
        if last == answers[0]:
            return None
        context, answer = self._encode_turn(chat, last, checks_context=last == answers[-1])
        return Row(ids, targets) if context + answer == ids else None

    def _row_after(self, rendered: str, chat: Conversation) -> Row:
        """Make the row of an answer to a prompt that has been through the template."""
        answers = chat.messages[chat.prompt_length :]
        if len(answers) != 1:
            raise DataError(
                f"{chat.place}: the prompt has been through the chat template, so one answer must follow it, "
                f"and not {len(answers)} messages. Give the prompt as plain text or messages."
            )
        text = answers[0]["content"]
        is_plain = answers[0].keys().isdisjoint(("tool_calls", "reasoning_content"))
        if is_plain and (not rendered.endswith(self._markup.cue) or self._markup.is_in(text)):
            answer = self.ending.close_text(text)
        else:
            alone = replace(chat, messages=[QUESTION, *answers], tools=None)
            checks.check_answer(self.template, alone, 1, False, not self._turns.inserts_reasoning)
            answer = self._closed_turn(alone, 1).answer
        context, ids = self._encode(Turn(rendered, answer), chat, chat.prompt_length)
        return Row(context + ids, [range(len(context), len(context) + len(ids))])

    def _closed_turn(self, chat: Conversation, index: int) -> Turn:
        turn = self._turns.turn(chat, index)
        answer = self.ending.close(turn.answer, is_call="tool_calls" in chat.messages[index])
        if answer is None:
            raise DataError(
                f"{chat.place}: the targets of message {index + 1} can't be told: the chat template ends it with "
                f"{turn.answer[-40:]!r}, and not with {self.ending.token!r} as it does a plain answer. "
                "Give a `chat_template` that ends each answer with a special token."
            )
        return Turn(turn.context, answer)

    def _encode_turn(self, chat: Conversation, index: int, checks_context: bool = False) -> tuple[list[int], list[int]]:
        checks.check_answer(self.template, chat, index, checks_context, not self._turns.inserts_reasoning)
        return self._encode(self._closed_turn(chat, index), chat, index)

    def _encode(self, turn: Turn, chat: Conversation, index: int) -> tuple[list[int], list[int]]:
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
    """Return the indices of the answers to train on. An assistant's greeting before any other message is not one."""
    first = max(chat.prompt_length, 1)
    return [index for index in range(first, len(chat.messages)) if is_trained(chat.messages[index])]
