"""The reader of prompts, for a model that trains on its own answers to them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import PositiveInt

from accel.common.errors import ConfigurationError, DataError, did_you_mean, some_of
from accel.data.chat.forms import MEDIA
from accel.data.chat.messages import is_empty, read_messages, spelt_messages
from accel.data.collation import Instance
from accel.data.reader import CutOff, DatasetReader, ModelInputs, Prompt
from accel.data.readers.chat import ConversationReader
from accel.data.readers.record_reader import Length, RecordReader
from accel.data.sources.field_names import FieldNames, Fields, how_to_ignore
from accel.data.sources.fields import GIVEN_TWICE, MissingField, fold_name, is_missing, matching_columns, value_of
from accel.data.sources.records import Record, field_text, read_records
from accel.data.tokenizers import HuggingfaceTokenizer, Tokenizer

_PROMPTS = ("prompt", "messages")
_FOR_TEMPLATE = ("system", "tools", "chat_template_kwargs")
_OWN_NAMES = (*_PROMPTS, "answer", *_FOR_TEMPLATE)
_LENGTH_FOR_UNKNOWN_MODEL = 1024


class _PassedFields(FieldNames):
    """The fields that other readers report as unread go to the rewards here, so their names are only collected."""

    def __init__(self, fields: Fields | None) -> None:
        super().__init__(fields, _OWN_NAMES)
        self.passed: dict[str, None] = {}

    def report(self, path: str, names: Iterable[str]) -> None:
        self.passed.update(dict.fromkeys(names))


@DatasetReader.register("prompts")
class PromptsReader(RecordReader):
    """Records with a `prompt` or `messages`, for the model to answer. All other fields go to its rewards.

    A text is a user's message if the tokenizer has a chat template, and stands as it is if not. An answer at the end
    of `messages` becomes the field `answer`. A prompt of more than `sequence_length` tokens (unset: the model's
    positions) is left out, and counted. The other options are those of `chat`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence_length: Length | None = None,
        chat_template: str | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        fields: Fields | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        parse_special_tokens: bool = False,
    ) -> None:
        super().__init__(max_instances)
        self.tokenizer = tokenizer
        self.sequence_length = sequence_length or _LENGTH_FOR_UNKNOWN_MODEL
        self._follows_model = sequence_length is None
        self.encoding = encoding
        self.field_names = self._names = _PassedFields(fields)
        self._chat: ConversationReader | None = None
        if chat_template or (isinstance(tokenizer, HuggingfaceTokenizer) and tokenizer.inner.chat_template):
            self._chat = ConversationReader(
                tokenizer,
                chat_template=chat_template,
                fields=dict.fromkeys(self._names.ignored),
                chat_template_kwargs=chat_template_kwargs,
                parse_special_tokens=parse_special_tokens,
            )
        elif chat_template_kwargs:
            raise ConfigurationError("`chat_template_kwargs` needs a chat template, and the tokenizer has none.")
        self.stop_tokens = self._chat.stop_tokens if self._chat else [tokenizer.end_of_text]

    @property
    def reward_fields(self) -> list[str]:
        """The names of the fields that any record has beside its prompt, of those that have been read."""
        return list(self._names.passed)

    def set_model(self, inputs: ModelInputs) -> None:
        if self._follows_model:
            self.sequence_length = inputs.positions or _LENGTH_FOR_UNKNOWN_MODEL

    def state_dict(self) -> dict[str, Any]:
        return self._chat.state_dict() if self._chat else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._chat:
            self._chat.load_state_dict(state)

    def template_tokens(self) -> set[int]:
        return self._chat.template_tokens() if self._chat else set()

    def cache_key(self) -> object:
        return self._chat.cache_key() if self._chat else self.tokenizer.fingerprint(), self.sequence_length

    # Training.

    def records(self, path: str) -> Iterator[Record]:
        """Yield records whose values are their fields, their number in the file, and their line."""
        unseen = dict(self._names.renamed)
        number = -1
        for number, record in enumerate(self._read_records(path, every_row=False)):
            fields = self._under_own_names(record.values[0], record.place)
            unseen = {name: column for name, column in unseen.items() if name not in fields}
            self._names.unread[path].update({name: None for name in fields if name not in _PROMPTS})
            yield Record(record.place, (fields, number, record.place.removeprefix(path)), record.line)
        for name, column in unseen.items() if number >= 0 else ():
            hint = did_you_mean(column, list(self._names.unread[path]))
            raise DataError(f"{path}: no record has the field '{column}', which `fields.{name}` names.{hint}")

    def examples(self, record: Record, cuts: CutOff) -> Iterable[Instance]:
        fields, number, line = record.values
        given, others = self._split(fields, record.place)
        tokens = self._prompt(given, others, record.place).tokens if given else ()
        if not tokens:
            cuts.note(record.place, "left out {} with an empty prompt")
            return []
        if len(tokens) > self.sequence_length:  # without its start or its end, it would ask something else
            cuts.note(record.place, "left out {} whose prompt is longer than `sequence_length`")
            return []
        # The cache holds integers, so all that is no token travels as JSON, four bytes to an integer.
        text = json.dumps({"prompt": given, "fields": others, "record": number, "place": line}).encode()
        return [{"tokens": list(tokens), "json": np.frombuffer(text + b" " * (-len(text) % 4), "<i4")}]

    def instance(self, example: Instance) -> Instance:
        return {"tokens": example["tokens"], **json.loads(example["json"].astype("<i4").tobytes())}

    def read_file(self, path: str) -> Iterator[Instance]:
        for instance in super().read_file(path):
            yield instance | {"place": path + instance["place"]}

    def row_decoder(self, path: str, findings: dict[str, Any]) -> Callable[[np.ndarray], Instance]:
        return partial(_placed_in, path, super().row_decoder(path, findings))

    def length(self, instance: Instance) -> int:
        return len(instance["tokens"])

    # Predicting.

    def queries(self, path: str) -> Iterator[Prompt]:
        for record in self._read_records(path, every_row=True):
            yield replace(self._query(record.values[0], record.place), id=record.id)

    def prompt(self, text: Any) -> Prompt:
        """`text` is a question, a list of messages, or a whole record."""
        if isinstance(text, Mapping):
            return self._query(dict(text), "the prompt")
        return self._prompt(*self._split({"prompt": text}, "the prompt"), "the prompt")

    def answer_text(self, ids: Sequence[int]) -> str:
        return self.answer_parts(ids)[1]

    def answer_parts(self, ids: Sequence[int], prompt: Sequence[int] = ()) -> tuple[str, str]:
        """Return the reasoning and the answer that generated ids spell."""
        return self._chat.answer_parts(ids, prompt) if self._chat else ("", self.tokenizer.decode(ids))

    def _query(self, record: dict[str, Any], place: str) -> Prompt:
        given, others = self._split(self._under_own_names(record, place), place)
        if not given:
            raise DataError(f"{place}: its prompt is empty. Fill it in, or remove the record.")
        answer = others.get("answer")
        reference = None if isinstance(answer, list | dict | None) else str(answer)
        return replace(self._prompt(given, others, place), reference=reference)

    # A record's fields.

    def _read_records(self, path: str, every_row: bool) -> Iterator[Record]:
        named = (fold_name(column.partition(".")[0]) for column in self._names.renamed.values())
        return read_records(path, None, self.encoding, likely={*_OWN_NAMES, *named}, every_row=every_row)

    def _under_own_names(self, record: dict[str, Any], place: str) -> dict[str, Any]:
        """Return the fields as JSON values. The reader's own have its names, and the others keep the file's."""
        names = self._names
        fields = {}
        for given, value in record.items():
            name = fold_name(given) if fold_name(given) in _OWN_NAMES else given.strip()
            if fold_name(name) in names.ignored:
                continue
            if value is GIVEN_TWICE or name in fields:
                raise DataError(f"{place}: has more than one field named {given!r}.")
            if fold_name(name) in MEDIA and not is_empty(value) and value != "[]":
                raise DataError(
                    f"{place}: has '{name}', and a prompt can only be text. "
                    f"If the answers don't rest on it, {how_to_ignore(name)}."
                )
            fields[name] = value
        for name in (*names.renamed, *(_PROMPTS if names.renamed.keys() & _PROMPTS else ())):
            fields.pop(name, None)
        for name, column in names.renamed.items():
            with suppress(MissingField):
                if matching_columns(list(record), column):
                    fields[name] = value_of(record, column, place)
        try:
            return {name: _as_json(value) for name, value in fields.items()}
        except RecursionError:
            raise DataError(f"{place}: a field is nested too deeply.") from None

    def _split(self, fields: dict[str, Any], place: str) -> tuple[Any, dict[str, Any]]:
        """Return the prompt, as a text or as messages, and the other fields."""
        if not fields.keys() & _PROMPTS:
            raise DataError(
                f"{place}: has only {some_of(repr(name[:30]) for name in fields) or 'empty fields'}. A record needs "
                "'prompt' or 'messages'. The reader's `fields` say which of the file's it is: {prompt: 'question'}."
            )
        name = next((name for name in _PROMPTS if not is_empty(fields.get(name))), None)
        others = {key: value for key, value in fields.items() if key != name}
        if name is None:
            return None, others
        given = spelt_messages(fields[name], place)
        if name == "prompt" and not isinstance(given, list | dict):
            return field_text(given, name, place), others
        messages = read_messages(given, name, place, self._names.ignored)
        if name == "messages" and messages and messages[-1]["role"] == "assistant":
            answer = messages.pop()["content"]
            if is_empty(others.get("answer")):
                others["answer"] = answer
        return messages, others

    def _prompt(self, given: Any, others: dict[str, Any], place: str) -> Prompt:
        if self._chat:
            context = {name: others[name] for name in _FOR_TEMPLATE if name in others}
            return self._chat._prompt({"prompt": given, **context}, place)
        if not isinstance(given, str):
            raise DataError(
                f"{place}: its prompt is a list of messages, and the tokenizer has no chat template. "
                "Choose an instruction-tuned model, or set the reader's `chat_template`."
            )
        start = self.tokenizer.start_of_text
        ids = map(int, self.tokenizer.encode([given])[0])
        return Prompt(place, [*([] if start is None else [start]), *ids], self.stop_tokens)


def _placed_in(path: str, decode: Callable[[np.ndarray], Instance], row: np.ndarray) -> Instance:
    """Add the path to an instance's place. The cache doesn't hold it, since the file may have moved."""
    instance = decode(row)
    return instance | {"place": path + instance["place"]}


def _as_json(value: Any) -> Any:
    """Return the value as JSON has it. What only a table can hold, such as a date, becomes text, and NaN null."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if is_missing(value) or value is GIVEN_TWICE:
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else str(value)
