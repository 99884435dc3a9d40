"""The readers of conversations: `chat` for teaching a model to answer, and `preferences` for pairs of answers."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from pydantic import PositiveInt

from accel.common.errors import ConfigurationError, DataError, did_you_mean, some_of
from accel.data.chat.answers import open_thought
from accel.data.chat.forms import (
    OWN_NAMES,
    Conversation,
    is_pair,
    is_to_be_trained,
    read_conversation,
    read_pair,
    under_own_names,
)
from accel.data.chat.messages import says_nothing
from accel.data.chat.rows import Row, RowMaker, TrainOn, trained_answers
from accel.data.chat.template import ANSWER, QUESTION, sample
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.reader import NO_LIMIT, CutOff, DatasetReader, ModelInputs, Prompt, Query
from accel.data.readers.record_reader import Length, RecordReader
from accel.data.sources.field_names import FieldNames, Fields
from accel.data.sources.fields import fold_name
from accel.data.sources.records import Record, read_records
from accel.data.tokenizers import Tokenizer, require_huggingface

# Part of the cache's name. Raise it when `accel.data.chat` comes to give other rows for the same record.
_RULES_VERSION = 2

_LENGTH_FOR_UNKNOWN_MODEL = 1024
_TOKENS_OF_A_CUE = 8

NO_ROOM = "left out {} in which no target fits in `sequence_length`"
NO_ANSWER = "left out {} with no answer to train on"
NOT_WANTED = "left out {} marked not to be trained"


class ConversationReader(RecordReader):
    """What the readers of chats and of preferences share: their options, the template, and prompts for generating."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence_length: Length | None = None,
        train_on: TrainOn = "assistant",
        chat_template: str | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        fields: Fields | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        parse_special_tokens: bool = False,
        train_on_empty_answers: bool = False,
    ) -> None:
        super().__init__(max_instances)
        self.tokenizer = require_huggingface(tokenizer)
        self.sequence_length = sequence_length or _LENGTH_FOR_UNKNOWN_MODEL
        self._follows_model = sequence_length is None
        self.train_on = train_on
        self.train_on_empty_answers = train_on_empty_answers
        self.encoding = encoding
        self._template_source = chat_template
        self.field_names = FieldNames(fields, OWN_NAMES)
        self._parses_special_tokens = parse_special_tokens
        self._maker = RowMaker(self.tokenizer, chat_template, chat_template_kwargs, parse_special_tokens)
        self.stop_tokens = self._maker.stop_tokens
        """The ids at which generating stops. The first ends a turn."""

    @property
    def longest_answer(self) -> int:
        return self.sequence_length if self.sequence_length < NO_LIMIT else 0

    def set_model(self, inputs: ModelInputs) -> None:
        if self._follows_model:
            self.sequence_length = inputs.positions or _LENGTH_FOR_UNKNOWN_MODEL

    def template_tokens(self) -> set[int]:
        """Return the ids of the added tokens that the template puts around a question and its answer."""
        (ids,) = self.tokenizer.encode([self._maker.template.try_render(sample(QUESTION, ANSWER))])
        return {*ids, *self.stop_tokens[:1]} & self.tokenizer.inner.added_tokens_decoder.keys()

    def records(self, path: str) -> Iterator[Record]:
        unseen = dict(self.field_names.renamed)
        is_empty = True
        for record in self._records(path, every_row=False):
            unseen = {name: column for name, column in unseen.items() if name not in record.values[0]}
            is_empty = False
            yield record
        for name, column in () if is_empty else unseen.items():
            hint = did_you_mean(column, list(self.field_names.unread[path]))
            raise DataError(f"{path}: no record has the field '{column}', which `fields.{name}` names.{hint}")

    def cache_key(self) -> object:
        template = self._maker.template.fingerprint()
        targets = self.train_on, self.train_on_empty_answers
        options = self.sequence_length, targets, self.field_names.key(), self._parses_special_tokens
        return _RULES_VERSION, self.tokenizer.fingerprint(), template, options

    def state_dict(self) -> dict[str, Any]:
        template = self._maker.template
        state: dict[str, Any] = {"template_date": template.today.isoformat()} if template.writes_date else {}
        if self._template_source:
            state["template"] = {"source": self._template_source, "digest": template.digest()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "template_date" in state:
            self._maker.template.today = datetime.date.fromisoformat(state["template_date"])
        # A validation reader is given the training reader's state, and may name another template.
        stored = state.get("template")
        if stored and stored["source"] == self._template_source and stored["digest"] != self._maker.template.digest():
            raise ConfigurationError(
                f"{self._template_source}: this chat template has changed since the run began, so its tokens would "
                "differ. Put it back, or train on in a new folder with trainer.initial_weights."
            )

    def queries(self, path: str) -> Iterator[Prompt]:
        """Prompt for an answer to each chat's last user turn. The reference, if any, is the (chosen) answer."""
        for record in self._records(path, every_row=True):
            yield replace(self._prompt(record.values[0], record.place), id=record.id)

    def prompt(self, text: Any) -> Prompt:
        """`text` is a question, a list of messages, or a whole record."""
        if isinstance(text, Mapping):
            return self._prompt(under_own_names(dict(text), self.field_names, "the prompt")[0], "the prompt")
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self._prompt({"messages": messages}, "the prompt")

    def answer_text(self, ids: Sequence[int]) -> str:
        """Decode generated ids without the reasoning, for comparing with a prompt's `reference`."""
        return self.answer_parts(ids)[1]

    def answer_parts(self, ids: Sequence[int], prompt: Sequence[int] = ()) -> tuple[str, str]:
        """Return the reasoning and the answer that generated ids spell. The `prompt` may have opened the reasoning."""
        ids = list(map(int, ids))
        end = next((place for place, token in enumerate(ids) if token in self.stop_tokens), len(ids))
        decode = partial(self.tokenizer.inner.decode, clean_up_tokenization_spaces=False)
        is_thinking = open_thought(decode(list(prompt[-_TOKENS_OF_A_CUE:]))) is not None
        return self._maker.ending.parts_of(decode(ids[:end]), is_thinking)

    def _records(self, path: str, every_row: bool) -> Iterator[Record]:
        """Yield records whose one value is a dict of the fields that matter, under the reader's own names."""
        named = (fold_name(column.partition(".")[0]) for column in self.field_names.renamed.values())
        for record in read_records(path, None, self.encoding, likely={*OWN_NAMES, *named}, every_row=every_row):
            fields, unread = under_own_names(record.values[0], self.field_names, record.place)
            if unread and not fields:
                raise DataError(
                    f"{record.place}: has only {some_of(repr(name[:30]) for name in unread)}. A record needs "
                    "'messages', or a 'prompt' and its answers. The reader's `fields` say which of the file's they are."
                )
            self.field_names.unread[path].update(dict.fromkeys(unread))
            yield Record(record.place, (fields,), record.line, id=record.id)

    def _prompt(self, fields: dict[str, Any], place: str) -> Prompt:
        ignored = self.field_names.ignored
        if is_pair(fields):
            chats: Sequence[Conversation] = read_pair(fields, place, ignored)
        else:
            chats = [read_conversation(fields, place, ignored, needs_answer=False)]
        return self._maker.prompt(self._maker.prepared(*chats)[0])

    def _rows(self, chat: Conversation, cuts: CutOff, may_be_empty: bool = False) -> Iterator[Row]:
        """Yield a prepared conversation's rows.

        Empty answers would teach the model to say nothing, so are left out unless `may_be_empty`, as a rejected one is.
        """
        answers = trained_answers(chat)
        answers = answers[-1:] if self.train_on == "last" else answers
        may_be_empty |= self.train_on_empty_answers
        filled = [index for index in answers if may_be_empty or not says_nothing(chat.messages[index])]
        if len(filled) < len(answers):
            cuts.note(chat.place, "left out an empty answer in {}")
        if self.train_on != "all":
            yield from self._maker.rows(chat, filled, self.sequence_length)
        elif chat.messages and filled == answers:
            yield self._maker.whole_row(chat)


@DatasetReader.register("chat")
class ChatReader(ConversationReader):
    """Conversations, written out by a chat template. Gives `tokens`, and as `labels` the next token at each target.

    A record has `messages`, ShareGPT's `conversations`, `prompt` and `completion`, or Alpaca's `instruction`, `input`
    and `output`; `fields` maps these names to others. The targets are each answer of the `assistant`, the `last` one,
    or `all` tokens. `chat_template` is a Jinja template or its file (unset: the tokenizer's). Tokens past
    `sequence_length` (unset: the model's positions) are cut off, and counted.
    """

    def examples(self, record: Record, cuts: CutOff) -> Iterable[Instance]:
        if not is_to_be_trained(record.values[0], record.place):
            cuts.note(record.place, NOT_WANTED)
            return []
        (chat,) = self._maker.prepared(read_conversation(record.values[0], record.place, self.field_names.ignored))
        examples = []
        row_count = 0
        for row in self._rows(chat, cuts):
            row_count += 1
            cuts.add(record.place, row.tokens_past(self.sequence_length))
            tokens, labels = row.fields(self.sequence_length)
            if (labels != IGNORED_LABEL).any():
                examples.append({"tokens": tokens, "labels": labels})

        if not row_count:
            cuts.note(record.place, NO_ANSWER)
        elif not examples:
            cuts.note(record.place, NO_ROOM)
        elif len(examples) < row_count:
            cuts.note(record.place, "left out the later answers of {}, which start past `sequence_length`")
        return examples


@DatasetReader.register("preferences")
class PreferencesReader(ConversationReader):
    """Records with `prompt`, `chosen` and `rejected`, as texts or messages, with the options of `chat`.

    Without a `prompt`, it is the messages that both sides begin with. A pair is one row: `chosen_tokens`,
    `chosen_labels`, `rejected_tokens` and `rejected_labels`. Each side has the prompt, and `sequence_length` to itself.
    For the task `reward` a side is the whole conversation, with a mask for its labels, and a longer pair is left out.
    """

    _is_for_scores = False

    def set_task(self, task: str | None) -> None:
        self._is_for_scores = task == "reward"

    def cache_key(self) -> object:
        return super().cache_key(), self._is_for_scores

    def examples(self, record: Record, cuts: CutOff) -> Iterable[Instance]:
        if not is_to_be_trained(record.values[0], record.place):
            cuts.note(record.place, NOT_WANTED)
            return []
        better, worse = self._maker.prepared(*read_pair(record.values[0], record.place, self.field_names.ignored))
        if self._is_for_scores:
            return self._whole_sides(better, worse, cuts)
        chosen = self._row(better, cuts, may_be_empty=False)
        rejected = self._row(worse, cuts, may_be_empty=True)
        if chosen is None or rejected is None:
            cuts.note(record.place, NO_ANSWER)
            return []

        cuts.add(record.place, max(row.tokens_past(self.sequence_length) for row in (chosen, rejected)))
        chosen_tokens, chosen_labels = chosen.fields(self.sequence_length)
        rejected_tokens, rejected_labels = rejected.fields(self.sequence_length)
        if any((labels == IGNORED_LABEL).all() for labels in (chosen_labels, rejected_labels)):
            cuts.note(record.place, NO_ROOM)
            return []
        if np.array_equal(chosen_tokens, rejected_tokens) and np.array_equal(chosen_labels, rejected_labels):
            cuts.note(record.place, "left out {} whose two sides are the same, as far as they fit in `sequence_length`")
            return []
        return [
            {
                "chosen_tokens": chosen_tokens,
                "chosen_labels": chosen_labels,
                "rejected_tokens": rejected_tokens,
                "rejected_labels": rejected_labels,
            }
        ]

    def instance(self, example: Instance) -> Instance:
        sides = ("chosen", "rejected") if self._is_for_scores else ()
        return example | {f"{side}_mask": np.ones_like(example[f"{side}_tokens"]) for side in sides}

    def queries(self, path: str) -> Iterator[Any]:
        """For a reward model, ask for a conversation's score, or for those of a pair's two sides."""
        return (
            map(self._to_score, self._records(path, every_row=True)) if self._is_for_scores else super().queries(path)
        )

    def holds_pairs(self, path: str) -> bool:
        """Whether the file begins with a pair, and not with a chat that has one answer."""
        return all(is_pair(record.values[0]) for record in islice(self._records(path, every_row=False), 1))

    def length(self, instance: Instance) -> int:
        return len(instance["chosen_tokens"]) + len(instance["rejected_tokens"])

    def padded_length(self, instances: Sequence[Instance]) -> int:
        """Both sides go through the model as one batch."""
        return 2 * max(len(instance[key]) for instance in instances for key in ("chosen_tokens", "rejected_tokens"))

    def _whole_sides(self, better: Conversation, worse: Conversation, cuts: CutOff) -> list[Instance]:
        answers = trained_answers(better)
        if not self.train_on_empty_answers and all(says_nothing(better.messages[index]) for index in answers):
            cuts.note(better.place, NO_ANSWER)
            return []
        chosen, rejected = map(self._maker.whole_conversation, (better, worse))
        # The score is read at the last token, so a side that was cut would be scored for something else.
        if max(len(chosen), len(rejected)) > self.sequence_length:
            cuts.note(better.place, "left out {} with a side that is longer than `sequence_length`")
            return []
        if chosen == rejected:
            cuts.note(better.place, "left out {} whose two sides are the same")
            return []
        return [{"chosen_tokens": chosen, "rejected_tokens": rejected}]

    def _to_score(self, record: Record) -> Query:
        arguments = record.values[0], record.place, self.field_names.ignored
        chats = read_pair(*arguments) if is_pair(record.values[0]) else [read_conversation(*arguments)]
        texts = [self._maker.whole_conversation(chat) for chat in self._maker.prepared(*chats)]
        if (longest := max(map(len, texts))) > (self.model_inputs.positions or NO_LIMIT):
            raise DataError(
                f"{record.place}: has {longest:,} tokens, and the model has positions for "
                f"{self.model_inputs.positions:,}. A score is for a whole conversation, so shorten it."
            )
        return Query(record.place, [{"tokens": ids, "mask": [1] * len(ids)} for ids in texts], id=record.id)

    def _row(self, chat: Conversation, cuts: CutOff, may_be_empty: bool) -> Row | None:
        rows = self._rows(chat, cuts, may_be_empty)
        first = next(rows, None)
        if next(rows, None) is not None:
            raise DataError(
                f"{chat.place}: a side has several answers, and the chat template rewrites the earlier ones, so one "
                "row can't hold their targets. Set `train_on: 'last'`, or end each side with its first answer."
            )
        return first
