"""The readers for masked language models, sequence-to-sequence models and embeddings, which need transformers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from accel.common.errors import ConfigurationError
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.reader import NO_LIMIT, Blanks, CutOff, DatasetReader, ModelInputs, Prompt, Query
from accel.data.readers.labelled_text import as_text
from accel.data.readers.labels import as_lists
from accel.data.readers.record_reader import Length, RecordReader
from accel.data.readers.text import TextFormat, TextReader, TokenPiece
from accel.data.sources.field_names import VERDICTS, WEIGHTS, FieldNames, Fields
from accel.data.sources.records import Record, field_text, read_records
from accel.data.tokenizers import Tokenizer, model_inputs, require_huggingface

logger = logging.getLogger(__name__)

_SOURCE_LENGTH_FOR_UNKNOWN_MODEL = 256
_TARGET_LENGTH_FOR_UNKNOWN_MODEL = 128
_THIRD_TEXTS = (
    r"(hard_)?(neg|negs|negatives?)(_?[0-9]+|_(texts?|passages?|docs?|ctxs))?|rejected|distractors?_?[0-9]*"
    r"|contradiction|context|input|instruction|question|passage|(source|target|text|sentence)_?[123]"
)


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

    Unset, the lengths are the model's positions, and the prefixes a sentence-transformer's prompts. Longer texts are
    cut off, and counted in a warning. For the task `embedding` a target is an input too: it is tokenised as a source
    is, and `sequence_length` bounds it as well.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        source_field: str = "source",
        target_field: str = "target",
        source_prefix: str | None = None,
        sequence_length: Length | None = None,
        target_length: Length | None = None,
        encoding: str | None = None,
        max_instances: PositiveInt | None = None,
        fields: Fields | None = None,
        target_prefix: str | None = None,
    ) -> None:
        super().__init__(max_instances)
        self.tokenizer = require_huggingface(tokenizer)
        self.field_names = FieldNames(fields, ("source", "target"))
        self.fields = [self.field_names.column("source", source_field), self.field_names.column("target", target_field)]
        self.encoding = encoding
        self._given_lengths = sequence_length, target_length
        self._given_prefixes = source_prefix, target_prefix
        self._embeds = False
        self.set_model(ModelInputs())
        self._check_languages()

    def set_model(self, inputs: ModelInputs) -> None:
        source_length, target_length = self._given_lengths
        self.sequence_length = source_length or inputs.positions or _SOURCE_LENGTH_FOR_UNKNOWN_MODEL
        self._target_length = target_length or inputs.target_positions or _TARGET_LENGTH_FOR_UNKNOWN_MODEL
        self.longest_answer = self._target_length if self._target_length < NO_LIMIT else 0
        source_prefix, target_prefix = self._given_prefixes
        self.source_prefix = inputs.source_prefix if source_prefix is None else source_prefix
        self.target_prefix = inputs.target_prefix if target_prefix is None else target_prefix

    def set_task(self, task: str | None) -> None:
        self._embeds = task == "embedding"

    def records(self, path: str) -> Iterator[Record]:
        return self.field_names.records(path, self.fields, self.encoding, _THIRD_TEXTS, VERDICTS + WEIGHTS)

    def cache_key(self) -> object:
        texts = self.source_prefix, self.target_prefix, self.model_inputs.lowercases
        return self.tokenizer.fingerprint(), texts, self.sequence_length, self._target_length, self._embeds

    def examples(self, record: Record, cuts: CutOff) -> Iterator[Instance]:
        source, source_lost = self._encode_source(record)
        text = self.target_prefix + as_text(record.values[1], self.fields[1], record.place)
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
            for record in read_records(path, self.fields[:1], self.encoding, self.fields[1:], every_row=True):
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
        """Return the model's inputs, and the number of tokens lost to truncation."""
        if self.model_inputs.lowercases:
            text = {key: value.lower() for key, value in text.items()}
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
