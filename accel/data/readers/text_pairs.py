"""The reader for sequence-to-sequence models, embeddings and rerankers, which needs transformers."""

import hashlib
import logging
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from typing import Any

from pydantic import PositiveInt

from accel.common.data_warnings import warn_about_file
from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import Batch, Instance, Sequences, collate
from accel.data.reader import NO_LIMIT, CutOff, DatasetReader, ModelInputs, Prompt, Query
from accel.data.readers.labelled_text import as_text
from accel.data.readers.labels import as_lists
from accel.data.readers.record_reader import Length, RecordReader
from accel.data.sources.field_names import VERDICTS, WEIGHTS, FieldNames, Fields, as_flag
from accel.data.sources.fields import is_blank, parse_list
from accel.data.sources.records import Record, field_text, read_records
from accel.data.tokenizers import Tokenizer, model_inputs, require_huggingface

logger = logging.getLogger(__name__)

MOST_NEGATIVES = 1000
"""In one record."""

_SOURCE_LENGTH_FOR_UNKNOWN_MODEL = 256
_TARGET_LENGTH_FOR_UNKNOWN_MODEL = 128
_THIRD_TEXTS = (
    r"(hard_)?(neg|negs|negatives?)(_?[0-9]+|_(texts?|passages?|docs?|ctxs))?|rejected|distractors?_?[0-9]*"
    r"|contradiction|context|input|instruction|question|passage|(source|target|text|sentence)_?[123]"
)
_NEGATIVES = ("negative", "negatives")
_NUMBERED_NEGATIVES = r"negative_?[0-9]+"  # as sentence-transformers' `mine_hard_negatives` writes them
_START_OF_LIST = re.compile(r"""\[\s*(np\.\w+\()?['"]""")


@DatasetReader.register("text_pairs")
class TextPairsReader(RecordReader):
    """Records with a source and a target text, for sequence-to-sequence models, embeddings and rerankers.

    Unset, the lengths are the model's positions, and the prefixes a sentence-transformer's prompts. Longer texts are
    cut off, and counted in a warning. For the task `embedding` a target is an input too: it is tokenised as a source
    is, and `sequence_length` bounds it as well. So are a record's hard negatives: `negative`, a list of `negatives`, or
    `negative_1` and so on. For `reranking` the two texts are one input, with a `label` from 0 to 1; each negative is
    one more example, with the label 0.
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
        self.field_names = FieldNames(fields, ("source", "target", *_NEGATIVES, "label"))
        self.fields = [self.field_names.column("source", source_field), self.field_names.column("target", target_field)]
        self.encoding = encoding
        self._given_lengths = sequence_length, target_length
        self._given_prefixes = source_prefix, target_prefix
        self._embeds = self._reranks = False
        self._optional: list[str] = []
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
        self._reranks = task == "reranking"
        names = self.field_names
        wanted = [*["label"] * self._reranks, *_NEGATIVES] if self._embeds or self._reranks else []
        if unused := sorted(names.renamed.keys() - {"source", "target", *wanted}):
            raise ConfigurationError(f"`fields.{unused[0]}`: the task '{task}' does not read it. Remove it.")
        self._optional = [names.column(name, None) for name in wanted if name == "label" or name not in names.ignored]
        if self._reranks and any(self._given_prefixes[1:] + self._given_lengths[1:]):
            raise ConfigurationError(
                "the task 'reranking' reads both texts as one input, so it has no `target_prefix` or `target_length`. "
                "Use `source_prefix` and `sequence_length`."
            )

    def records(self, path: str) -> Iterator[Record]:
        """Yield the source, the target, a reranker's label, and then whatever fields may hold negatives."""
        reads_numbered = (self._embeds or self._reranks) and "negative" not in self.field_names.ignored
        numbered = _NUMBERED_NEGATIVES if reads_numbered else ""
        records = self.field_names.records(
            path, self.fields, self.encoding, _THIRD_TEXTS, VERDICTS + WEIGHTS, self._optional, numbered
        )
        has_negatives = False
        for record in records:
            has_negatives |= any(value is not None for value in record.values[2 + self._reranks :])
            yield record
        for name in () if has_negatives else self.field_names.renamed.keys() & _NEGATIVES:
            warn_about_file(logger, path, f"has no negatives: no record has '{self.field_names.renamed[name]}'.")

    def records_key(self) -> object:
        return super().records_key(), self._optional

    def cache_key(self) -> object:
        texts = self.source_prefix, self.target_prefix, self.model_inputs.lowercases
        lengths = self.sequence_length, self._target_length
        return self.tokenizer.fingerprint(), texts, lengths, self._embeds, self._reranks

    def examples(self, record: Record, cuts: CutOff) -> Iterator[Instance]:
        target = as_text(record.values[1], self.fields[1], record.place)
        negatives = _negatives_in(record.values[2 + self._reranks :], record.place)
        if target in negatives:
            cuts.note(record.place, "the target is also among the negatives of {}")
        if self._reranks:
            yield from self._labelled_pairs(record, target, negatives, cuts)
            return

        source, source_lost = self._encode(self.sequence_length, text=self._source_of(record))
        limit = min(self._target_length, self.sequence_length) if self._embeds else self._target_length
        side = "text" if self._embeds else "text_target"
        encoded = [self._encode(limit, **{side: self.target_prefix + text}) for text in (target, *negatives)]
        cuts.add(record.place, source_lost, "sequence_length")
        for _, lost in encoded:
            cuts.add(record.place, lost, "target_length" if limit == self._target_length else "sequence_length")
        first, *others = (inputs for inputs, _ in encoded)
        if not self._embeds:
            yield {"tokens": source["tokens"], "labels": first["tokens"]}
            return
        example = source | {f"target_{name}": ids for name, ids in first.items()}
        if others:  # the cache holds flat lists
            example |= {f"negative_{name}": list(chain.from_iterable(each[name] for each in others)) for name in first}
            example["negative_lengths"] = [len(each["tokens"]) for each in others]
        yield example

    def instance(self, example: Instance) -> Instance:
        instance = as_lists(example)
        if "target_tokens" in instance:
            instance["target_mask"] = [1] * len(instance["target_tokens"])
        if lengths := instance.pop("negative_lengths", None):
            instance["negative_mask"] = [1] * sum(lengths)
            bounds = list(pairwise([0, *accumulate(lengths)]))
            for name in [name for name in instance if name.startswith("negative_")]:
                instance[name] = Sequences(instance[name][start:stop] for start, stop in bounds)
        return instance

    def collate(self, instances: Sequence[Instance]) -> Batch:
        """Give the records without negatives empty ones, if any of the others has some."""
        empty: Instance = {name: [] for instance in instances for name in instance if name.startswith("negative_")}
        return collate([{**empty, **instance} for instance in instances])

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        needed = 2 if self._reranks else 1
        with self.counting_cuts(path) as cuts:
            for record in read_records(path, self.fields[:needed], self.encoding, self.fields[needed:], every_row=True):
                target = record.values[1]
                pair = {"text_pair": as_text(target, self.fields[1], record.place)} if self._reranks else {}
                source, source_lost = self._encode(self.sequence_length, text=self._source_of(record), **pair)
                cuts.add(record.place, source_lost)
                if self._embeds or self._reranks:
                    yield Query(record.place, [self.instance(source)], id=record.id)
                    continue
                has_target = field_text(target, self.fields[1], record.place).strip()
                reference = as_text(target, self.fields[1], record.place) if has_target else None
                yield Prompt(record.place, source["tokens"], reference=reference, id=record.id)

    def prompt(self, text: Any) -> Prompt:
        source, _ = self._encode(self.sequence_length, text=self._source_of(Record("the prompt", (text,))))
        return Prompt("the prompt", source["tokens"])

    def length(self, instance: Instance) -> int:
        negatives = instance.get("negative_tokens", ())
        return sum(len(instance[key]) for key in self._sides) + sum(map(len, negatives))

    def padded_length(self, instances: Sequence[Instance]) -> int:
        source, *target = (max(len(instance[key]) for instance in instances) for key in self._sides)
        # Each row has as many slots as any has negatives, and those are padded together with the targets.
        negatives = [instance.get("negative_tokens", ()) for instance in instances]
        longest = max([*target, *map(len, chain.from_iterable(negatives))], default=0)
        return source + (1 + max(map(len, negatives))) * longest

    @property
    def _sides(self) -> tuple[str, ...]:
        return ("tokens",) if self._reranks else ("tokens", "target_tokens" if self._embeds else "labels")

    def _source_of(self, record: Record) -> str:
        return self.source_prefix + as_text(record.values[0], self.fields[0], record.place)

    def _labelled_pairs(self, record: Record, target: str, negatives: list[str], cuts: CutOff) -> Iterator[Instance]:
        """Yield a reranker's examples: the source with its target, and with each negative."""
        label, *negative_fields = record.values[2:]
        if is_blank(label) and all(value is None for value in negative_fields):
            raise DataError(
                f"{record.place}: has no '{self._optional[0]}', which says whether the target is relevant. "
                "Give it one, from 0 to 1, or a list of `negatives`. The reader's `fields` say which fields to use."
            )
        relevance = 1.0 if is_blank(label) else _relevance(label, record.place)
        source = self._source_of(record)
        for text, number in [(target, relevance), *((negative, 0.0) for negative in negatives)]:
            inputs, lost = self._encode(self.sequence_length, text=source, text_pair=text)
            cuts.add(record.place, lost)
            yield inputs | {"query_key": _key_of(source), "labels": number}

    def _encode(self, limit: int, **text: str) -> tuple[Instance, int]:
        """Return the model's inputs, and the number of tokens lost to truncation."""
        if self.model_inputs.lowercases:
            text = {key: value.lower() for key, value in text.items()}
        whole = model_inputs(self.tokenizer.inner(**text, verbose=False), self._reranks)
        lost = len(whole["tokens"]) - limit
        if lost <= 0:
            return whole, 0
        return model_inputs(self.tokenizer.inner(**text, truncation=True, max_length=limit), self._reranks), lost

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


def _negatives_in(values: Sequence[Any], place: str) -> list[str]:
    """Return the texts of fields that each hold one text, a list of them, or nothing. A table has a list as text."""
    texts = []
    for value in values:
        if isinstance(value, str):
            items = parse_list(value.strip())
            if items is None and _START_OF_LIST.match(value.strip()):
                raise DataError(
                    f"{place}: the negatives start like a list, but are not a whole one: {value[:40]!r}. "
                    "Write them as a JSON list of texts."
                )
            value = items if items is not None and value.lstrip().startswith("[") else value
        for item in value if isinstance(value, list) else [value]:
            if is_blank(item):
                continue
            if isinstance(value, list) and not isinstance(item, str | bytes):
                raise DataError(f"{place}: a list of negatives must hold their texts, not {str(item)[:40]}.")
            texts.append(as_text(item, "negative", place))
    if len(texts) > MOST_NEGATIVES:
        raise DataError(f"{place}: has {len(texts):,} negatives. Keep the hardest {MOST_NEGATIVES:,} at most.")
    return texts


def _relevance(label: Any, place: str) -> float:
    flag = as_flag(label)
    with suppress(ValueError):
        if 0 <= (number := float(str(label).replace(",", ".") if flag is None else flag)) <= 1:
            return number
    raise DataError(
        f"{place}: the label {str(label)[:40]!r} is not a number from 0 (irrelevant) to 1 (relevant), nor true or "
        "false. Convert the labels to those."
    )


def _key_of(query: str) -> list[int]:
    """Hash a query into integers that the cache can store. Its tokens can't tell, since a long pair is cut."""
    return [number >> 1 for number in struct.unpack("<3I", hashlib.blake2b(query.encode(), digest_size=12).digest())]
