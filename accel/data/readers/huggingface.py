"""The readers for the tasks that need a Hugging Face tokenizer."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.cut_off import CutOff
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer, loading, model_inputs
from accel.data.queries import Blanks, Prompt, Query, Words
from accel.data.reader import DatasetReader
from accel.data.readers.labelled_reader import LabelledReader, as_lists
from accel.data.readers.labelled_text import as_text
from accel.data.readers.labels import Labels, spell
from accel.data.readers.packed_examples import Named
from accel.data.readers.record_reader import RecordReader
from accel.data.readers.tagged import TaggedFormat, as_sentence, split_sentence, tagged_records, untagged_records
from accel.data.readers.text import TextFormat, TextReader, TokenPiece
from accel.data.sources.records import Record, field_text, read_records
from accel.data.tokenizers import Tokenizer

__all__ = ["HuggingfaceTokenizer", "MaskedTextReader", "TaggedWordsReader", "TextPairsReader", "loading"]

logger = logging.getLogger(__name__)

Length = Annotated[int, Field(ge=4)]


def _checked(tokenizer: Tokenizer) -> HuggingfaceTokenizer:
    if not isinstance(tokenizer, HuggingfaceTokenizer):
        raise ConfigurationError("this reader needs a tokenizer of type 'huggingface'.")
    return tokenizer


@DatasetReader.register("masked_text")
class MaskedTextReader(TextReader):
    """Text for masked language models: a row for each paragraph, with other tokens hidden in each epoch."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence_length: Length = 128,
        mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        text_field: str | None = None,
        format: TextFormat = "auto",
    ) -> None:
        super().__init__(sequence_length, "paragraphs", tokenizer, encoding, max_instances, text_field, format)
        inner = _checked(tokenizer).inner
        if inner.mask_token_id is None:
            raise ConfigurationError(f"the tokenizer of {inner.name_or_path} has no mask token.")
        self._probability = mask_probability
        self._mask_id = inner.mask_token_id
        self._mask_token = str(inner.mask_token)
        self._special_ids = inner.all_special_ids

        # A text of one token shows which special ones go around a text.
        framed = model_inputs(inner(inner.mask_token))
        place = framed["tokens"].index(self._mask_id)
        self._before = framed["tokens"][:place]
        self._after = framed["tokens"][place + 1 :]
        self._frame_types = framed.get("token_types")

    def set_reading_version(self, version: int) -> None:
        super().set_reading_version(version)
        if version == 1:  # which hid special tokens too, and gave no types
            self._special_ids = []
            self._frame_types = None

    def rows_of(self, pieces: Iterable[TokenPiece]) -> Iterator[np.ndarray]:
        room = self.sequence_length - len(self._before) - len(self._after)
        for ids, _ in pieces:
            yield from (ids[start : start + room] for start in range(0, len(ids), room))

    def instance(self, row: np.ndarray) -> Instance:
        return {"tokens": np.concatenate([self._before, row, self._after]).astype(np.int64)}

    def randomize(self, instance: Instance, seed: tuple[int, ...]) -> Instance:
        """BERT's recipe: of the chosen tokens, 80% become the mask, 10% another token, and 10% stay."""
        tokens = instance["tokens"].copy()
        generator = np.random.RandomState(seed)
        inside = np.arange(len(self._before), len(tokens) - len(self._after))
        # As in transformers, a special token within the text, such as the unknown one, is never a target.
        places = inside[~np.isin(tokens[inside], self._special_ids)]
        count = min(len(places), max(1, round(len(places) * self._probability)))
        chosen = generator.choice(places, count, replace=False)
        labels = np.full_like(tokens, IGNORED_LABEL)
        labels[chosen] = tokens[chosen]

        fates = generator.random_sample(len(chosen))
        replaced = chosen[fates > 0.9]
        tokens[chosen[fates < 0.8]] = self._mask_id
        tokens[replaced] = generator.randint(self.tokenizer.vocab_size, size=len(replaced))

        return self._inputs(tokens) | {"labels": labels}

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        for place, text in self.whole_texts(path):
            ids = np.asarray(self.tokenizer.encode([text])[0], dtype=np.int64)
            framed = [self.instance(row)["tokens"] for row in list(self.rows_of([(ids, True)])) or [ids]]
            positions = [np.flatnonzero(tokens == self._mask_id).tolist() for tokens in framed]
            yield Blanks(place, list(map(self._inputs, framed)), text, self._mask_token, positions)

    def _inputs(self, tokens: np.ndarray) -> Instance:
        inputs = {"tokens": tokens, "mask": np.ones_like(tokens)}
        if self._frame_types:
            inside = len(tokens) - len(self._before) - len(self._after)
            repeats = [1] * len(self._before) + [inside] + [1] * len(self._after)
            inputs["token_types"] = np.repeat(self._frame_types, repeats)
        return inputs


@DatasetReader.register("text_pairs")
class TextPairsReader(RecordReader):
    """Records with a source and a target text, for sequence-to-sequence models and for embeddings.

    Longer texts are cut off, and counted in a warning. For the task `embedding` a target is an input too: it is
    tokenised as a source is, but for the prefix, and `sequence_length` bounds it as well.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        source_field: str = "source",
        target_field: str = "target",
        source_prefix: str = "",
        sequence_length: Length = 256,
        target_length: Length = 128,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
    ) -> None:
        super().__init__(max_instances)
        self.tokenizer = _checked(tokenizer)
        self.fields = [source_field, target_field]
        self.encoding = encoding
        self.sequence_length = sequence_length
        self._target_length = target_length
        self.source_prefix = source_prefix
        self._embeds = False
        self._check_languages()

    def set_task(self, task: str | None) -> None:
        self._embeds = task == "embedding"

    def records(self, path: str) -> Iterator[Record]:
        return read_records(path, self.fields, self.encoding)

    def cache_key(self) -> object:
        key = (self.tokenizer.fingerprint(), self.source_prefix, self.sequence_length, self._target_length)
        return (*key, "embedding") if self._embeds else key

    def examples(self, record: Record, cuts: CutOff) -> Iterator[Instance]:
        source, source_lost = self._encode_source(record)
        text = as_text(record.values[1], self.fields[1], record.place)
        limit = min(self._target_length, self.sequence_length) if self._embeds else self._target_length
        target, target_lost = self._encode(limit, **{"text" if self._embeds else "text_target": text})
        cuts.add(record.place, source_lost, "sequence_length")
        cuts.add(record.place, target_lost, "target_length" if limit == self._target_length else "sequence_length")
        if self._embeds:
            yield source | {f"target_{name}": ids for name, ids in target.items()}
        else:
            yield {"tokens": source["tokens"], "labels": target["tokens"]}

    def instance(self, example: Instance) -> Instance:
        instance = as_lists(example)
        if "target_tokens" in instance:
            instance["target_mask"] = [1] * len(instance["target_tokens"])
        return instance

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        with self.counting_cuts(path) as cuts:
            for record in read_records(path, self.fields[:1], self.encoding, optional=self.fields[1:]):
                source, source_lost = self._encode_source(record)
                cuts.add(record.place, source_lost)
                if self._embeds:
                    yield Query(record.place, [self.instance(source)])
                    continue
                target = record.values[1]
                has_target = field_text(target, self.fields[1], record.place).strip()
                reference = as_text(target, self.fields[1], record.place) if has_target else None
                yield Prompt(record.place, source["tokens"], reference=reference)

    def prompt(self, text: Any) -> Prompt:
        source, _ = self._encode_source(Record("the prompt", (text,)))
        return Prompt("the prompt", source["tokens"])

    def length(self, instance: Instance) -> int:
        return sum(len(instance[key]) for key in self._sides)

    def padded_length(self, instances: Sequence[Instance]) -> int:
        return sum(max(len(instance[key]) for instance in instances) for key in self._sides)

    @property
    def _sides(self) -> tuple[str, str]:
        return "tokens", "target_tokens" if self._embeds else "labels"

    def _encode_source(self, record: Record) -> tuple[Instance, int]:
        source = as_text(record.values[0], self.fields[0], record.place)
        return self._encode(self.sequence_length, text=self.source_prefix + source)

    def _encode(self, limit: int, **text: str) -> tuple[Instance, int]:
        """The model's inputs, and how many tokens did not fit."""
        whole = model_inputs(self.tokenizer.inner(**text, verbose=False))
        lost = len(whole["tokens"]) - limit
        if lost <= 0:
            return whole, 0
        return model_inputs(self.tokenizer.inner(**text, truncation=True, max_length=limit)), lost

    def _check_languages(self) -> None:
        """A multilingual tokenizer marks each text with its language. It takes a wrong code for the unknown token."""
        inner = self.tokenizer.inner
        if not hasattr(inner, "set_tgt_lang_special_tokens"):
            return
        for key in ("src_lang", "tgt_lang"):
            code = getattr(inner, key, None)
            is_known = code in getattr(inner, "lang_code_to_id", {}) or code in inner.get_vocab()
            if not is_known:
                cause = "is not set" if code is None else f"'{code}' is none of its languages"
                raise ConfigurationError(
                    f"the tokenizer of {inner.name_or_path} is for several languages, and its {key} {cause}. "
                    "Set `src_lang` and `tgt_lang` in the tokenizer's `options`."
                )
            if key not in self.tokenizer.options:
                logger.warning("The tokenizer's `options` have no `%s`, so it is '%s'.", key, code)


@DatasetReader.register("tagged_words")
class TaggedWordsReader(LabelledReader):
    """Records with words and a tag for each, as lists or separated by spaces.

    Or CoNLL's layout of a word a line, in which the fields may be column numbers from 1, or CoNLL-U's names (`form`,
    `upos`). A word's first token gets its tag. A sentence of more than `sequence_length` tokens goes on in further
    rows, so that every word counts.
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
    ) -> None:
        super().__init__(max_instances)
        self.tokenizer = _checked(tokenizer)
        if not self.tokenizer.inner.is_fast:
            raise ConfigurationError(
                f"the tokenizer of {self.tokenizer.model_name} can't tell which word a token is of. "
                "Choose a model with a tokenizer.json."
            )
        self.fields = [str(words_field), str(tags_field)]
        self.encoding = encoding
        self.sequence_length = sequence_length
        self.labels = Labels(labels) if labels else None
        self._format = format
        self._tokenizer_as_loaded = self.tokenizer.inner
        self._word_prefix = self.tokenizer.expect_words()

    def set_reading_version(self, version: int) -> None:
        super().set_reading_version(version)
        if version == 1:  # which put no space before a word
            self.tokenizer.inner = self._tokenizer_as_loaded
            self._word_prefix = ""

    def records(self, path: str) -> Iterator[Record]:
        return tagged_records(path, self.fields, self._format, self.encoding)

    def records_key(self) -> object:
        return super().records_key(), self._format

    def labels_in(self, record: Record) -> Iterable[Any]:
        return as_sentence(record, self.fields).tags

    def cache_key(self) -> object:
        return self.tokenizer.fingerprint(), self.sequence_length, self._word_prefix

    def examples(self, record: Record, cuts: CutOff) -> Iterator[Instance]:
        sentence = as_sentence(record, self.fields)
        tags = [spell(tag, record.place) for tag in sentence.tags]
        if self.reading_version == 1:  # which cut a long sentence off
            inputs, starts = self._row(sentence.words)
            cuts.add(record.place, max(sum(self._count_tokens(sentence.words)) - self._room, 0))
            yield {**inputs, "labels": _tag_starts(starts, tags)}
            return

        words, token_counts = self._measure(sentence.words, record.place)
        # Only a single word that fills a whole row loses tokens, and its first one still has its tag.
        cuts.add(record.place, sum(max(count - self._room, 0) for count in token_counts))
        for run in split_sentence(token_counts, tags, self._room):
            inputs, starts = self._row(words[run])
            yield {**inputs, "labels": _tag_starts(starts, tags[run])}

    def instance(self, example: Instance) -> Instance:
        return as_lists(example)

    def file_queries(self, path: str) -> Iterator[Words]:
        for record in untagged_records(path, self.fields, self._format, self.encoding):
            (given,) = record.values
            words, token_counts = self._measure(given, record.place)
            rows = []
            positions = []
            for run in split_sentence(token_counts, ["O"] * len(words), self._room):
                inputs, starts = self._row(words[run])
                rows.append(self.instance(inputs))
                positions.append([position for position, word in enumerate(starts) if word is not None])
            yield Words(record.place, rows, given, positions)

    @property
    def _room(self) -> int:
        """The tokens of a row that are not special."""
        return int(self.sequence_length - self.tokenizer.inner.num_special_tokens_to_add())

    def _measure(self, words: list[str], place: str) -> tuple[list[str], list[int]]:
        """The words as the tokenizer should get them, and how many tokens each has."""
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
        """The model's inputs, and for each token the word that it is the first of."""
        encoded = self.tokenizer.inner(
            words, is_split_into_words=True, truncation=True, max_length=self.sequence_length
        )
        owners = encoded.word_ids()
        starts = [None if word == before else word for before, word in zip([None, *owners], owners, strict=False)]
        inputs = model_inputs(encoded) if self.reading_version > 1 else {"tokens": encoded["input_ids"]}
        return inputs, starts


def _tag_starts(starts: Sequence[int | None], tags: Sequence[str]) -> Named:
    return Named([None if word is None else tags[word] for word in starts])
