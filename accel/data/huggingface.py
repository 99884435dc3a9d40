"""Hugging Face tokenizers, and the readers for the tasks that need one."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.conll import looks_like_conll, read_conll
from accel.data.labelled_text import LabelledReader, as_text
from accel.data.labels import Labels
from accel.data.reader import DatasetReader
from accel.data.records import read_records
from accel.data.text import TextReader
from accel.data.tokenizers import Tokenizer

Length = Annotated[int, Field(ge=4)]


@contextmanager
def loading(model_name: str) -> Iterator[Any]:
    """Gives the transformers module, and reports a failure to find or read `model_name` as the user's to mend."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are divided among the ranks
    try:
        import transformers
    except ImportError:
        raise ConfigurationError("needs the transformers package: pip install 'transformers>=5'.") from None
    transformers.logging.disable_progress_bar()
    if model_name.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(model_name)):
        raise ConfigurationError(f"there is no folder '{model_name}'.")
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"can't load '{model_name}': {str(error).strip().partition(chr(10))[0]}") from None


@Tokenizer.register("huggingface")
class HuggingfaceTokenizer(Tokenizer):
    """The tokenizer of a model on the hub, or in a folder."""

    def __init__(self, model_name: str) -> None:
        with loading(model_name) as transformers:
            self.inner = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(model_name))
        self.vocab_size = len(self.inner)
        ends = (self.inner.eos_token_id, self.inner.sep_token_id, self.inner.pad_token_id, 0)
        self.end_of_text = next(token for token in ends if token is not None)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.inner(list(texts), add_special_tokens=False, verbose=False)["input_ids"])

    def encode_input(self, text: str, pair: str | None, max_length: int) -> dict[str, list[int]]:
        encoded = self.inner(text, pair, truncation=True, max_length=max_length)
        has_types = pair is not None and "token_type_ids" in encoded
        return {"tokens": encoded["input_ids"]} | ({"token_types": encoded["token_type_ids"]} if has_types else {})

    def fingerprint(self) -> str:
        backend = getattr(self.inner, "backend_tokenizer", None)
        description = backend.to_str() if backend else repr([type(self.inner), sorted(self.inner.get_vocab().items())])
        return hashlib.sha256(f"{self.end_of_text} {description}".encode()).hexdigest()


def _inner(tokenizer: Tokenizer) -> Any:
    if not isinstance(tokenizer, HuggingfaceTokenizer):
        raise ConfigurationError("this reader needs a tokenizer of type 'huggingface'.")
    return tokenizer.inner


@DatasetReader.register("masked_text")
class MaskedTextReader(TextReader):
    """Plain text for masked language models: a row for each paragraph, with other tokens hidden in each epoch."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence_length: Length = 128,
        mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
    ) -> None:
        super().__init__(sequence_length, "paragraphs", tokenizer, encoding, max_instances)
        inner, self._probability = _inner(tokenizer), mask_probability
        if inner.mask_token_id is None:
            raise ConfigurationError(f"the tokenizer of {inner.name_or_path} has no mask token.")
        self._mask_id, framed = inner.mask_token_id, inner(inner.mask_token)["input_ids"]
        self._before, self._after = framed[: framed.index(self._mask_id)], framed[framed.index(self._mask_id) + 1 :]

    def rows(self, path: str) -> Iterator[np.ndarray]:
        room = self.sequence_length - len(self._before) - len(self._after)
        for ids, _ in self.token_pieces(path):
            yield from (ids[start : start + room] for start in range(0, len(ids), room))

    def instance(self, row: np.ndarray) -> Instance:
        return {"tokens": np.concatenate([self._before, row, self._after]).astype(np.int64)}

    def randomize(self, instance: Instance, seed: tuple[int, ...]) -> Instance:
        """BERT's recipe: of the chosen tokens, 80% become the mask, 10% another token, and 10% stay."""
        tokens, generator = instance["tokens"].copy(), np.random.RandomState(seed)
        places = np.arange(len(self._before), len(tokens) - len(self._after))
        chosen = generator.choice(places, max(1, round(len(places) * self._probability)), replace=False)
        labels, fates = np.full_like(tokens, IGNORED_LABEL), generator.random_sample(len(chosen))
        labels[chosen] = tokens[chosen]
        tokens[chosen[fates < 0.8]] = self._mask_id
        tokens[chosen[fates > 0.9]] = generator.randint(self.tokenizer.vocab_size, size=int((fates > 0.9).sum()))
        return {"tokens": tokens, "mask": np.ones_like(tokens), "labels": labels}


@DatasetReader.register("text_pairs")
class TextPairsReader(DatasetReader):
    """JSON Lines, CSV or TSV with a source and a target text, for sequence-to-sequence models.

    Longer texts are cut off.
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
        self.tokenizer, self._inner = tokenizer, _inner(tokenizer)
        self.fields, self.encoding, self._prefix = [source_field, target_field], encoding, source_prefix
        self.sequence_length, self._target_length = sequence_length, target_length

    def read(self, path: str) -> Iterator[Instance]:
        for record in read_records(path, self.fields, self.encoding):
            source, target = (
                as_text(v, field, record.place) for v, field in zip(record.values, self.fields, strict=True)
            )
            tokens = self._inner(self._prefix + source, truncation=True, max_length=self.sequence_length)["input_ids"]
            labels = self._inner(text_target=target, truncation=True, max_length=self._target_length)["input_ids"]
            yield {"tokens": tokens, "mask": [1] * len(tokens), "labels": labels}

    def length(self, instance: Instance) -> int:
        return len(instance["tokens"]) + len(instance["labels"])


@DatasetReader.register("tagged_words")
class TaggedWordsReader(LabelledReader):
    """JSON Lines, CSV or TSV with words and a tag for each, as lists or separated by spaces.

    Or CoNLL's layout of a word a line, which `auto` knows by the file's suffix or a `-DOCSTART-` line. A word's first
    token gets its tag.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        words_field: str = "words",
        tags_field: str = "tags",
        format: Literal["auto", "conll"] = "auto",
        labels: list[str | int] | None = None,
        sequence_length: Length = 256,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
    ) -> None:
        super().__init__(max_instances)
        self.tokenizer, self._inner = tokenizer, _inner(tokenizer)
        self.fields, self.encoding, self.sequence_length = [words_field, tags_field], encoding, sequence_length
        self.labels, self._format = Labels(labels) if labels else None, format

    def label_values(self, path: str) -> Iterator[tuple[str, Any]]:
        return ((place, tag) for place, _, tags in self._sentences(path) for tag in tags)

    def read(self, path: str) -> Iterator[Instance]:
        known = self.labels_for(path)
        for place, words, tags in self._sentences(path):
            encoded = self._inner(words, is_split_into_words=True, truncation=True, max_length=self.sequence_length)
            numbers, owners = [known.number(tag, place) for tag in tags], encoded.word_ids()
            labels = [
                IGNORED_LABEL if word in (None, before) else numbers[word]
                for before, word in zip([None, *owners], owners, strict=False)
            ]
            yield {"tokens": encoded["input_ids"], "mask": [1] * len(labels), "labels": labels}

    def _sentences(self, path: str) -> Iterator[tuple[str, list[str], list[Any]]]:
        is_conll = self._format == "conll" or looks_like_conll(path, self.encoding)
        for record in read_conll(path, self.encoding) if is_conll else read_records(path, self.fields, self.encoding):
            words, tags = (
                value if isinstance(value, list) else as_text(value, field, record.place).split()
                for value, field in zip(record.values, self.fields, strict=True)
            )
            if len(words) != len(tags) or not words:
                raise DataError(f"{record.place}: has {len(words)} words and {len(tags)} tags.")
            yield record.place, list(map(str, words)), tags
