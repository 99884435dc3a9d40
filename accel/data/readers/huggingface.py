"""The reader for masked language models, which needs transformers."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.reader import Blanks, DatasetReader, Prompt, Query
from accel.data.readers.record_reader import Length
from accel.data.readers.text import TextFormat, TextReader, TokenPiece
from accel.data.sources.field_names import Fields
from accel.data.tokenizers import Tokenizer, model_inputs, require_huggingface


@DatasetReader.register("masked_text")
class MaskedTextReader(TextReader):
    """Text for masked language models: a row for each paragraph, with other tokens hidden in each epoch.

    Special tokens within a text, such as the unknown one, are hidden only with `mask_special_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence_length: Length = 128,
        mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        text_field: str | None = None,
        format: TextFormat = "auto",
        fields: Fields | None = None,
        mask_special_tokens: bool = False,
    ) -> None:
        super().__init__(sequence_length, "paragraphs", tokenizer, encoding, max_instances, text_field, format, fields)
        inner = require_huggingface(tokenizer).inner
        if inner.mask_token_id is None:
            raise ConfigurationError(f"the tokenizer of {inner.name_or_path} has no mask token.")
        self._probability = mask_probability
        self._mask_id = inner.mask_token_id
        self._mask_token = str(inner.mask_token)
        self._special_ids = [] if mask_special_tokens else inner.all_special_ids

        # A text of one token shows which special ones go around a text.
        framed = model_inputs(inner(inner.mask_token))
        place = framed["tokens"].index(self._mask_id)
        self._before = framed["tokens"][:place]
        self._after = framed["tokens"][place + 1 :]
        self._frame_types = framed.get("token_types")

    def rows_of(self, pieces: Iterable[TokenPiece]) -> Iterator[np.ndarray]:
        capacity = self.sequence_length - len(self._before) - len(self._after)
        for ids, _ in pieces:
            yield from (ids[start : start + capacity] for start in range(0, len(ids), capacity))

    def instance(self, row: np.ndarray) -> Instance:
        return {"tokens": np.concatenate([self._before, row, self._after]).astype(np.int64)}

    def randomize(self, instance: Instance, seed: tuple[int, ...]) -> Instance:
        """BERT's recipe: of the chosen tokens, 80% become the mask, 10% another token, and 10% stay."""
        tokens = instance["tokens"].copy()
        generator = np.random.RandomState(seed)
        inside = np.arange(len(self._before), len(tokens) - len(self._after))
        places = inside[~np.isin(tokens[inside], self._special_ids)]
        count = min(len(places), max(1, round(len(places) * self._probability)))
        chosen = generator.choice(places, count, replace=False)
        labels = np.full_like(tokens, IGNORED_LABEL)
        labels[chosen] = tokens[chosen]

        draws = generator.random_sample(len(chosen))
        replaced = chosen[draws > 0.9]
        tokens[chosen[draws < 0.8]] = self._mask_id
        tokens[replaced] = generator.randint(self.tokenizer.vocab_size, size=len(replaced))

        return self._inputs(tokens) | {"labels": labels}

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        for place, text, own_id in self.whole_texts(path):
            ids = np.asarray(self.tokenizer.encode([text])[0], dtype=np.int64)
            framed = [self.instance(row)["tokens"] for row in list(self.rows_of([(ids, True)])) or [ids]]
            positions = [np.flatnonzero(tokens == self._mask_id).tolist() for tokens in framed]
            yield Blanks(place, list(map(self._inputs, framed)), text, self._mask_token, positions, id=own_id)

    def _inputs(self, tokens: np.ndarray) -> Instance:
        inputs = {"tokens": tokens, "mask": np.ones_like(tokens)}
        if self._frame_types:
            inside = len(tokens) - len(self._before) - len(self._after)
            repeats = [1] * len(self._before) + [inside] + [1] * len(self._after)
            inputs["token_types"] = np.repeat(self._frame_types, repeats)
        return inputs
