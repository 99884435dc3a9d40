"""The readers for the tasks that need a Hugging Face tokenizer."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer, loading, model_inputs
from accel.data.reader import DatasetReader
from accel.data.readers.labelled_text import LabelledReader, as_text
from accel.data.readers.labels import Labels
from accel.data.readers.tagged import Sentence, TaggedFormat, read_tagged, split_sentence
from accel.data.readers.text import TextFormat, TextReader
from accel.data.sources.records import read_records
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
        self._special_ids = inner.all_special_ids

        # A text of one token shows which special ones go around a text.
        framed = model_inputs(inner(inner.mask_token))
        place = framed["tokens"].index(self._mask_id)
        self._before = framed["tokens"][:place]
        self._after = framed["tokens"][place + 1 :]
        self._frame_types = framed.get("token_types")

    def rows(self, path: str) -> Iterator[np.ndarray]:
        room = self.sequence_length - len(self._before) - len(self._after)
        for ids, _ in self.token_pieces(path):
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

        masked = {"tokens": tokens, "mask": np.ones_like(tokens), "labels": labels}
        if self._frame_types:
            repeats = [1] * len(self._before) + [len(inside)] + [1] * len(self._after)
            masked["token_types"] = np.repeat(self._frame_types, repeats)
        return masked


@DatasetReader.register("text_pairs")
class TextPairsReader(DatasetReader):
    """JSON Lines, CSV or TSV with a source and a target text, for sequence-to-sequence models.

    Longer texts are cut off, and counted in a warning.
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
        self._prefix = source_prefix
        self._check_languages()

    def read(self, path: str) -> Iterator[Instance]:
        with self.counting_cuts(path) as cuts:
            for record in read_records(path, self.fields, self.encoding):
                source, target = (
                    as_text(value, field, record.place) for value, field in zip(record.values, self.fields, strict=True)
                )
                tokens, tokens_lost = self._encode(self.sequence_length, text=self._prefix + source)
                labels, labels_lost = self._encode(self._target_length, text_target=target)
                cuts.add(record.place, tokens_lost, "sequence_length")
                cuts.add(record.place, labels_lost, "target_length")
                yield {"tokens": tokens, "mask": [1] * len(tokens), "labels": labels}

    def length(self, instance: Instance) -> int:
        return len(instance["tokens"]) + len(instance["labels"])

    def _encode(self, limit: int, **text: str) -> tuple[list[int], int]:
        """The ids, and how many did not fit."""
        whole = self.tokenizer.inner(**text, verbose=False)["input_ids"]
        if len(whole) <= limit:
            return whole, 0
        return self.tokenizer.inner(**text, truncation=True, max_length=limit)["input_ids"], len(whole) - limit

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
    """JSON Lines, CSV or TSV with words and a tag for each, as lists or separated by spaces.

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
        self.fields = [words_field, tags_field]
        self.encoding = encoding
        self.sequence_length = sequence_length
        self.labels = Labels(labels) if labels else None
        self._format = format
        self._word_prefix = self.tokenizer.expect_words()

    def label_values(self, path: str) -> Iterator[tuple[str, Any]]:
        return ((sentence.place, tag) for sentence in self._sentences(path) for tag in sentence.tags)

    def read(self, path: str) -> Iterator[Instance]:
        known = self.labels_for(path)
        room = self.sequence_length - self.tokenizer.inner.num_special_tokens_to_add()
        with self.counting_cuts(path) as cuts:
            for sentence in self._sentences(path):
                numbers = [known.number(tag, sentence.place) for tag in sentence.tags]
                words, token_counts = self._measure(sentence)
                # Only a single word that fills a whole row loses tokens, and its first one still has its tag.
                cuts.add(sentence.place, sum(max(count - room, 0) for count in token_counts))
                for run in split_sentence(token_counts, [known.names[number] for number in numbers], room):
                    yield self._row(words[run], numbers[run])

    def _sentences(self, path: str) -> Iterator[Sentence]:
        words_field, tags_field = self.fields
        return read_tagged(path, words_field, tags_field, self._format, self.encoding)

    def _measure(self, sentence: Sentence) -> tuple[list[str], list[int]]:
        """The words as the tokenizer should get them, and how many tokens each has."""
        words = [self._word_prefix + word for word in sentence.words]
        counts = self._count_tokens(words)
        if all(counts):
            return words, counts
        # A word that the tokenizer drops, such as a zero-width space, would take its tag with it.
        stand_in = self.tokenizer.inner.unk_token or f"{self._word_prefix}?"
        words = [word if count else stand_in for word, count in zip(words, counts, strict=True)]
        counts = self._count_tokens(words)
        if not all(counts):
            raise DataError(f"{sentence.place}: word {counts.index(0) + 1} gives no token. Replace it, or remove it.")
        return words, counts

    def _count_tokens(self, words: list[str]) -> list[int]:
        encoded = self.tokenizer.inner(words, is_split_into_words=True, add_special_tokens=False, verbose=False)
        counts = Counter(encoded.word_ids())
        return [counts[word] for word in range(len(words))]

    def _row(self, words: list[str], numbers: list[int]) -> Instance:
        encoded = self.tokenizer.inner(
            words, is_split_into_words=True, truncation=True, max_length=self.sequence_length
        )
        owners = encoded.word_ids()
        labels = [
            IGNORED_LABEL if word in (None, before) else numbers[word]
            for before, word in zip([None, *owners], owners, strict=False)
        ]
        return {**model_inputs(encoded), "mask": [1] * len(labels), "labels": labels}
