"""Conversations, for teaching a language model to answer."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError
from accel.data.chat.forms import Conversation, is_pair, read_conversation, read_pair
from accel.data.chat.rows import RowMaker, TrainOn, trained_answers
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.cut_off import CutOff
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer
from accel.data.queries import Prompt
from accel.data.reader import DatasetReader
from accel.data.readers.record_reader import RecordReader
from accel.data.sources.records import Record, read_objects
from accel.data.tokenizers import Tokenizer

# Part of the cache's name. Raise it when `accel.data.chat` comes to give other rows for the same record.
_RULES_VERSION = 1

NO_ROOM = "left out {} in which no target fits in `sequence_length`"


class ConversationReader(RecordReader):
    """What the readers of chats and of preferences share: their options, the template, and prompts for generating."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence_length: Annotated[int, Field(ge=4)] = 1024,
        train_on: TrainOn = "assistant",
        chat_template: str | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
    ) -> None:
        super().__init__(max_instances)
        if not isinstance(tokenizer, HuggingfaceTokenizer):
            raise ConfigurationError("this reader needs a tokenizer of type 'huggingface'.")
        self.tokenizer = tokenizer
        self.sequence_length = sequence_length
        self.train_on = train_on
        self.encoding = encoding
        self._template_source = chat_template
        self._maker = RowMaker(tokenizer, chat_template)
        self.stop_tokens = self._maker.stop_tokens
        """The ids at which generating stops. The first ends a turn."""

    def records(self, path: str) -> Iterator[Record]:
        return read_objects(path, self.encoding)

    def cache_key(self) -> object:
        template = self._maker.template.fingerprint()
        return _RULES_VERSION, self.tokenizer.fingerprint(), template, self.sequence_length, self.train_on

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
        """A chat is answered after its last user turn. A record needs no answer, and a pair's is the chosen one."""
        return (self._prompt(record.values[0], record.place) for record in self.records(path))

    def prompt(self, text: Any) -> Prompt:
        """`text` is a question, a list of messages, or a whole record."""
        if isinstance(text, Mapping):
            return self._prompt(dict(text), "the prompt")
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self._prompt({"messages": messages}, "the prompt")

    def answer_text(self, ids: Sequence[int]) -> str:
        """Generated ids as text that compares with a prompt's `reference`."""
        ids = list(map(int, ids))
        end = next((place for place, token in enumerate(ids) if token in self.stop_tokens), len(ids))
        return self._maker.ending.content_of(self.tokenizer.inner.decode(ids[:end], clean_up_tokenization_spaces=False))

    def _prompt(self, fields: dict[str, Any], place: str) -> Prompt:
        chat = read_pair(fields, place)[0] if is_pair(fields) else read_conversation(fields, place, needs_answer=False)
        return self._maker.prompt(chat)

    def _note_oddities(self, chats: Sequence[Conversation], cuts: CutOff) -> None:
        """Of one record: what is trained as it stands, and is likely not meant."""
        place = chats[0].place
        for part in self._maker.template.left_out(chats[0]):
            cuts.note(place, f"check {{}} with {part} that the chat template leaves out")
        answers = [chat.messages[index]["content"] for chat in chats for index in trained_answers(chat)]
        if any(stop in answer for answer in answers for stop in self._maker.ending.stop_texts):
            cuts.note(place, "check {} with an end-of-turn token in an answer's text, where the model learns to stop")


@DatasetReader.register("chat")
class ChatReader(ConversationReader):
    """Conversations, written out by a chat template. Gives `tokens`, and as `labels` the next token at each target.

    A record has `messages`, ShareGPT's `conversations`, `prompt` and `completion`, or Alpaca's `instruction`, `input`
    and `output`. The targets are each answer of the `assistant`, the `last` one, or `all` tokens. `chat_template` is a
    Jinja template or its file (unset: the tokenizer's). Tokens past `sequence_length` are cut off, and counted.
    """

    def examples(self, record: Record, cuts: CutOff) -> Iterable[Instance]:
        chat = read_conversation(record.values[0], record.place)
        examples = []
        row_count = 0
        for row in self._maker.rows(chat, self.train_on):
            row_count += 1
            cuts.add(record.place, row.tokens_past(self.sequence_length))
            tokens, labels = row.fields(self.sequence_length)
            if (labels != IGNORED_LABEL).any():
                examples.append({"tokens": tokens, "labels": labels})

        self._note_oddities([chat], cuts)
        if not row_count:
            cuts.note(record.place, "left out {} with no answer to train on")
        elif not examples:
            cuts.note(record.place, NO_ROOM)
        elif len(examples) < row_count:
            cuts.note(record.place, "left out the later answers of {}, which start past `sequence_length`")
        return examples
