"""Readers of labelled text: a label for each text, or a tag for each word."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.reader import CutOff, DatasetReader, ModelInputs, Query, Words
from accel.data.readers.labels import LabelledReader, Labels, real_label, spell
from accel.data.readers.record_reader import Length, Named
from accel.data.sources.conll import looks_like_conll, read_conll, read_conll_words
from accel.data.sources.field_names import WEIGHTS, FieldNames, Fields
from accel.data.sources.fields import is_missing, parse_list
from accel.data.sources.records import Record, field_text, read_records
from accel.data.tokenizers import ByteTokenizer, Tokenizer, model_inputs, require_huggingface

# Texts with a label each, for classifiers.


_LENGTH_FOR_UNKNOWN_MODEL = 256
_NO_LIMIT = 1_000_000_000
_SECOND_TEXTS = r"(text_)?pair|premise|hypothesis|context|passage|question|(text|sentence|sent|question)_?[12ab]"


@DatasetReader.register("labelled_text")
class LabelledTextReader(LabelledReader):
    """Records with a text (or two) and a label in each. Gives `tokens`, `mask` and `labels`.

    Tokens past `sequence_length` (unset: a pretrained model's positions, or else 256) are cut off, and counted in a
    warning. With `real_labels`, which a model's `task: 'regression'` turns on, labels are numbers and not classes.
    """

    def __init__(
        self,
        text_field: str = "text",
        label_field: str = "label",
        pair_field: str | None = None,
        labels: list[str | int | bool] | None = None,
        sequence_length: Length | None = None,
        tokenizer: Tokenizer | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        real_labels: bool = False,
        fields: Fields | None = None,
    ) -> None:
        super().__init__(max_instances)
        self.field_names = FieldNames(fields, ("text", "label", "pair"))
        self.fields = [self.field_names.column("label", label_field), self.field_names.column("text", text_field)]
        if pair_field or "pair" in self.field_names.renamed:
            self.fields.append(self.field_names.column("pair", pair_field))
        self.labels = Labels(labels) if labels else None
        self.sequence_length = sequence_length or _LENGTH_FOR_UNKNOWN_MODEL
        self._follows_model = sequence_length is None
        self.tokenizer = tokenizer or ByteTokenizer()
        self.encoding = encoding
        if real_labels:
            self._use_real_labels()

    def set_task(self, task: str | None) -> None:
        if task == "regression":
            self._use_real_labels()

    def set_model(self, inputs: ModelInputs) -> None:
        if self._follows_model:
            self.sequence_length = inputs.positions or _LENGTH_FOR_UNKNOWN_MODEL

    def state_dict(self) -> dict[str, Any]:
        return {"real_labels": True} if self.real_labels else super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("real_labels"):
            self._use_real_labels()
        super().load_state_dict(state)

    def records(self, path: str) -> Iterator[Record]:
        return self.field_names.records(path, self.fields, self.encoding, _SECOND_TEXTS, WEIGHTS)

    def labels_in(self, record: Record) -> Iterable[Any]:
        return record.values[:1]

    def cache_key(self) -> object:
        return self.tokenizer.fingerprint(), self.sequence_length, self.real_labels

    def examples(self, record: Record, cuts: CutOff) -> Iterator[Instance]:
        label, *values = record.values
        encoded, tokens_lost = self._encode(*self._texts(values, record.place))
        cuts.add(record.place, tokens_lost)
        target = real_label(label, record.place) if self.real_labels else Named(spell(label, record.place))
        yield {**encoded, "labels": target}

    def file_queries(self, path: str) -> Iterator[Query]:
        with self.counting_cuts(path) as cuts:
            for record in read_records(path, self.fields[1:], self.encoding, every_row=True):
                encoded, tokens_lost = self._encode(*self._texts(record.values, record.place))
                cuts.add(record.place, tokens_lost)
                yield Query(record.place, [self.instance(encoded)], id=record.id)

    def _texts(self, values: Sequence[Any], place: str) -> list[str]:
        return [as_text(value, field, place) for value, field in zip(values, self.fields[1:], strict=True)]

    def _encode(self, text: str, pair: str | None = None) -> tuple[dict[str, list[int]], int]:
        """Return the model's inputs, and the number of tokens lost to truncation."""
        encoded = self.tokenizer.encode_input(text, pair, self.sequence_length)
        kept = len(encoded["tokens"])
        if kept < self.sequence_length:
            return encoded, 0
        whole = self.tokenizer.encode_input(text, pair, _NO_LIMIT)
        return encoded, len(whole["tokens"]) - kept

    def _use_real_labels(self) -> None:
        if self.labels is not None:
            raise ConfigurationError("`labels` lists classes, and a regression has none. Remove it.")
        self.real_labels = True


def as_text(value: Any, field: str, place: str) -> str:
    text = unicodedata.normalize("NFC", field_text(value, field, place)).strip()
    if not text:
        raise DataError(f"{place}: '{field}' is empty. Fill it in, or remove the row.")
    return text


# Sentences with a tag for each word, from files of records or in CoNLL's layouts.


TaggedFormat = Literal["auto", "conll", "conllu"]

_START_OF_QUOTED_LIST = re.compile(r"""\[['"]\S""")
_LIST_WITH_QUOTES = re.compile(r"""[\[(](np\.\w+\()?['"].*[\])]""", re.DOTALL)
_PADDING_TAGS = (str(IGNORED_LABEL), f"{IGNORED_LABEL}.0", "<pad>", "[pad]", "@@padding@@")


@DatasetReader.register("tagged_words")
class TaggedWordsReader(LabelledReader):
    """Records with words and a tag for each, as lists or separated by spaces.

    Or CoNLL's layout of a word a line, in which the fields may be column numbers from 1, or CoNLL-U's names (`form`,
    `upos`). A word's first token gets its tag. A sentence of more than `sequence_length` tokens goes on in further
    rows, so that every word counts, unless it is to `truncate`. A word with one of the `padding_tags` is no target.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        words_field: str | PositiveInt = "words",
        tags_field: str | PositiveInt = "tags",
        format: TaggedFormat = "auto",
        labels: list[str | int] | None = None,
        sequence_length: Length = 256,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        fields: Fields | None = None,
        truncate: bool = False,
        padding_tags: list[str] | None = None,
    ) -> None:
        super().__init__(max_instances)
        self.tokenizer = require_huggingface(tokenizer)
        if not self.tokenizer.inner.is_fast:
            raise ConfigurationError(
                f"the tokenizer of {self.tokenizer.model_name} can't tell which word a token is of. "
                "Choose a model with a tokenizer.json."
            )
        self.field_names = FieldNames(fields, ("words", "tags"))
        self.fields = [self.field_names.column("words", words_field), self.field_names.column("tags", tags_field)]
        self.encoding = encoding
        self.sequence_length = sequence_length
        self.labels = Labels(labels) if labels else None
        self._format = format
        self._truncates = truncate
        self._padding_tags = [tag.lower() for tag in (_PADDING_TAGS if padding_tags is None else padding_tags)]
        self._word_prefix = self.tokenizer.expect_words()

    def records(self, path: str) -> Iterator[Record]:
        return tagged_records(path, self.fields, self._format, self.encoding, self.field_names)

    def records_key(self) -> object:
        return super().records_key(), self._format, self._padding_tags

    def labels_in(self, record: Record) -> Iterable[Any]:
        _, tags = words_and_tags(record, self.fields)
        return [tag for tag in tags if not self._is_padding(tag)]

    def cache_key(self) -> object:
        options = self.sequence_length, self._word_prefix, self._truncates, self._padding_tags
        return self.tokenizer.fingerprint(), options

    def examples(self, record: Record, cuts: CutOff) -> Iterator[Instance]:
        given_words, given_tags = words_and_tags(record, self.fields)
        tags = [None if self._is_padding(tag) else spell(tag, record.place) for tag in given_tags]
        words, token_counts = self._measure(given_words, record.place)
        if self._truncates:
            cuts.add(record.place, max(sum(token_counts) - self._capacity, 0))
            inputs, starts = self._row(words)
            yield {**inputs, "labels": _tag_starts(starts, tags)}
            return

        # Only a single word that fills a whole row loses tokens, and its first one still has its tag.
        cuts.add(record.place, sum(max(count - self._capacity, 0) for count in token_counts))
        for run in split_sentence(token_counts, tags, self._capacity):
            inputs, starts = self._row(words[run])
            yield {**inputs, "labels": _tag_starts(starts, tags[run])}

    def file_queries(self, path: str) -> Iterator[Words]:
        for record in untagged_records(path, self.fields, self._format, self.encoding):
            (given,) = record.values
            words, token_counts = self._measure(given, record.place)
            rows = []
            positions = []
            for run in split_sentence(token_counts, ["O"] * len(words), self._capacity):
                inputs, starts = self._row(words[run])
                rows.append(self.instance(inputs))
                positions.append([position for position, word in enumerate(starts) if word is not None])
            yield Words(record.place, rows, given, positions, id=record.id)

    def _is_padding(self, tag: Any) -> bool:
        return str(tag).strip().lower() in self._padding_tags

    @property
    def _capacity(self) -> int:
        """How many tokens fit in a row besides the special ones."""
        return int(self.sequence_length - self.tokenizer.inner.num_special_tokens_to_add())

    def _measure(self, words: list[str], place: str) -> tuple[list[str], list[int]]:
        """Return the words as the tokenizer should get them, and the number of tokens in each."""
        words = [self._word_prefix + word for word in words]
        counts = self._count_tokens(words)
        if all(counts):
            return words, counts
        # A word that the tokenizer drops, such as a zero-width space, would take its tag with it.
        stand_in = self.tokenizer.inner.unk_token or f"{self._word_prefix}?"
        words = [word if count else stand_in for word, count in zip(words, counts, strict=True)]
        counts = self._count_tokens(words)
        if not all(counts):
            raise DataError(f"{place}: word {counts.index(0) + 1} gives no token. Replace it, or remove it.")
        return words, counts

    def _count_tokens(self, words: list[str]) -> list[int]:
        encoded = self.tokenizer.inner(words, is_split_into_words=True, add_special_tokens=False, verbose=False)
        counts = Counter(encoded.word_ids())
        return [counts[word] for word in range(len(words))]

    def _row(self, words: list[str]) -> tuple[Instance, list[int | None]]:
        """Return the model's inputs, and for each token the index of the word that it starts, or None."""
        encoded = self.tokenizer.inner(
            words, is_split_into_words=True, truncation=True, max_length=self.sequence_length
        )
        owners = encoded.word_ids()
        starts = [None if word == before else word for before, word in zip([None, *owners], owners, strict=False)]
        return model_inputs(encoded), starts


def _tag_starts(starts: Sequence[int | None], tags: Sequence[str | None]) -> Named:
    return Named([None if word is None else tags[word] for word in starts])


def tagged_records(
    path: str, fields: Sequence[str], format: TaggedFormat, encoding: str | None, names: FieldNames
) -> Iterator[Record]:
    if format != "auto" or looks_like_conll(path, encoding):
        return read_conll(path, encoding, fields, is_conllu=format == "conllu")
    return names.records(path, fields, encoding, marks=WEIGHTS)


def words_and_tags(record: Record, fields: Sequence[str]) -> tuple[list[str], list[Any]]:
    """Return a record's words and their tags."""
    words, tags = _as_lists(record, fields)
    if len(words) != len(tags) or not words:
        raise DataError(f"{record.place}: has {len(words)} words and {len(tags)} tags.")
    return [_as_word(word, record.place) for word in words], tags


def untagged_records(path: str, fields: Sequence[str], format: TaggedFormat, encoding: str | None) -> Iterator[Record]:
    """Yield records whose one value is a list of words."""
    if format != "auto" or looks_like_conll(path, encoding):
        records = read_conll_words(path, encoding, fields, is_conllu=format == "conllu")
    else:
        records = read_records(path, fields[:1], encoding, every_row=True)
    for record in records:
        (words,) = record.values
        if not isinstance(words, list):
            words = _items(as_text(words, fields[0], record.place), fields[0], record.place)
        if not words:
            raise DataError(f"{record.place}: has no words.")
        yield Record(record.place, ([_as_word(word, record.place) for word in words],), record.line, id=record.id)


def split_sentence(token_counts: Sequence[int], tags: Sequence[Any], capacity: int) -> list[slice]:
    """Split a sentence into runs of words, of at most `capacity` tokens each.

    A run ends outside an entity if it can, or the entity would count as two. A longer word stands alone.
    """
    runs = []
    start = 0
    while start < len(token_counts):
        stop = start + 1
        tokens = token_counts[start]
        while stop < len(token_counts) and tokens + token_counts[stop] <= capacity:
            tokens += token_counts[stop]
            stop += 1
        if stop < len(token_counts):
            gaps = (place for place in range(stop, start, -1) if not _continues(tags[place - 1], tags[place]))
            stop = next(gaps, stop)
        runs.append(slice(start, stop))
        start = stop
    return runs


def _continues(before: Any, tag: Any) -> bool:
    """Whether two neighbouring tags are of one entity."""
    opened = re.fullmatch(r"[BI][-_](.+)", str(before).upper())
    inside = re.fullmatch(r"[IEL][-_](.+)", str(tag).upper())
    return bool(opened and inside and opened[1] == inside[1])


def _as_lists(record: Record, fields: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Parse the words and the tags. Each is a list, the text of a list, or items with spaces between them."""
    words, tags = (
        value if isinstance(value, list) else as_text(value, field, record.place)
        for value, field in zip(record.values, fields, strict=True)
    )
    if isinstance(tags, str):
        is_bracketed = tags.startswith("[") and tags.endswith("]") and "," in tags
        tag_list = _items(tags, fields[1], record.place, must_be_list=is_bracketed)
    else:
        tag_list = tags
    if isinstance(words, list):
        return words, tag_list

    # A sentence may itself be in brackets, as '[ 1 ]' and '(3)' are. Its tags tell.
    spaced = words.split()
    has_spaced_tags = isinstance(tags, str) and tag_list == tags.split()
    if has_spaced_tags and len(spaced) == len(tag_list) and not _LIST_WITH_QUOTES.fullmatch(words):
        return spaced, tag_list
    return _items(words, fields[0], record.place), tag_list


def _items(cell: str, field: str, place: str, must_be_list: bool = False) -> list[Any]:
    items = parse_list(cell)
    if items is None and (must_be_list or _START_OF_QUOTED_LIST.match(cell)):
        raise DataError(
            f"{place}: '{field}' starts like a list, but is not a whole one: {cell[:40]!r}. "
            "Write it as JSON, with each item in quotes, or separate the items by spaces alone."
        )
    return cell.split() if items is None else items


def _as_word(word: Any, place: str) -> str:
    if is_missing(word) or isinstance(word, list | dict):  # pandas reads the word 'null' as NaN
        raise DataError(f"{place}: a word must be text, not {str(word)[:40]}.")
    return unicodedata.normalize("NFC", str(word)).encode(errors="replace").decode()
