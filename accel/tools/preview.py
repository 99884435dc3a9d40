"""A config's training data as the model gets it, without building the model."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from accel.common.errors import DataError
from accel.common.randomness import seeded
from accel.data.cached_reader import CachedReader
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.order import Position
from accel.data.reader import DatasetReader
from accel.data.tokenizers import ByteTokenizer, HuggingfaceTokenizer
from accel.run.config import Config

EXAMPLES_OF_A_STREAM = 1000
"""A stream may have no end, so only its start is measured."""

_EXAMPLES_AT_ONCE = 1000


@dataclass(frozen=True)
class Span:
    text: str
    is_target: bool = False


@dataclass(frozen=True)
class Example:
    fields: dict[str, Any]
    """As plain lists and numbers."""
    length: int
    readable: dict[str, list[Span]]
    """The fields for display: token ids decoded to text, with the labelled spans marked."""


@dataclass(frozen=True)
class Preview:
    examples: list[Example]
    lengths: np.ndarray
    is_whole: bool
    """Whether `lengths` are of all the examples."""
    tokens_cut: int
    examples_cut: int
    notes: dict[str, int]
    """The reader's data warnings, each with its number of records."""
    unread_fields: list[str]


def preview(config: Config, count: int) -> Preview:
    """Return the first `count` examples, unshuffled, and statistics of the whole dataset."""
    experiment = config.as_first_started().parse()
    seed = experiment.random_seed
    in_order = replace(experiment.data_loader, shuffle=False, drop_last=False, quiet=True)
    with config.naming_errors():
        reader = experiment.build_reader()
        loader = replace(experiment, data_loader=in_order).training_loader(reader, _EXAMPLES_AT_ONCE)

    instances: list[Instance] = []
    lengths = []
    is_whole = False
    for rows in loader.order.cycle(Position()):
        wanted = min(count - len(instances), len(rows.lengths))
        instances += map(rows.instance, range(wanted))
        lengths.append(np.asarray(rows.lengths, dtype=np.int64))
        is_whole = rows.ends_cycle
        if loader.order.size is None and sum(map(len, lengths)) >= max(count, EXAMPLES_OF_A_STREAM):
            break
    if not instances:
        raise DataError(f"{config.name}: the training data holds no examples.")

    examples = []
    for number, instance in enumerate(instances):
        with seeded(seed, number):
            fields = _plain(reader.randomize(instance, (seed, 0, number)))
        examples.append(Example(fields, reader.length(instance), _readable(reader, fields)))

    limits = [cuts for file in reader.cut_off.values() for cuts in file.limits.values()]
    notes: Counter[str] = Counter()
    for file in reader.cut_off.values():
        notes.update({what: records for what, (records, _) in file.notes.items()})
    return Preview(
        examples=examples,
        lengths=np.concatenate(lengths),
        is_whole=is_whole,
        tokens_cut=sum(cuts.tokens_cut for cuts in limits),
        examples_cut=sum(cuts.examples_cut for cuts in limits),
        notes=notes,
        unread_fields=reader.field_names.reported if isinstance(reader, CachedReader) else [],
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def _readable(reader: DatasetReader, fields: dict[str, Any]) -> dict[str, list[Span]]:
    readable = {}
    marked = set()
    for key, tokens in fields.items():
        if key == "negative_tokens" and isinstance(tokens, list):
            readable[key] = [Span("\n".join(_decode(reader, ids) or _short(ids) for ids in tokens))]
            marked.add("negative_mask")
        elif key.endswith("tokens") and _decode(reader, tokens) is not None:
            labels_key = key.removesuffix("tokens") + "labels"
            spans = _with_targets(reader, tokens, fields.get(labels_key))
            readable[key] = spans or [Span(_decode(reader, tokens) or "")]
            if spans:
                marked.add(labels_key)

    for key, value in fields.items():
        is_plain_mask = key in ("mask", "target_mask") and isinstance(value, list) and all(item == 1 for item in value)
        if key not in readable and key not in marked and not is_plain_mask:
            readable[key] = [_labels(reader, value) if key == "labels" else Span(_short(value))]
    return readable


def _with_targets(reader: DatasetReader, tokens: list[int], labels: Any) -> list[Span] | None:
    """Split the text into target and other spans. `None` unless each label is the next token or is ignored."""
    if not _are_ids(labels) or len(labels) != len(tokens) or _class_names(reader):
        return None
    if any(label not in (IGNORED_LABEL, token) for label, token in zip(labels, tokens[1:], strict=False)):
        return None
    ids = tokens if labels[-1] == IGNORED_LABEL else [*tokens, labels[-1]]
    flags = [False, *(label != IGNORED_LABEL for label in labels)]

    spans = []
    start = end = 0
    for is_target, run in itertools.groupby(flags[: len(ids)]):
        before, start = start, end
        end += len(list(run))
        # Decoded alone, a run could lose the space before its first word.
        shown = _decode(reader, ids[before:start]) or ""
        both = _decode(reader, ids[before:end])
        if both is None:
            return None
        text = both[len(shown) :] if both.startswith(shown) else _decode(reader, ids[start:end])
        spans.append(Span(text or "", is_target))
    return spans


def _labels(reader: DatasetReader, value: Any) -> Span:
    labels = value if isinstance(value, list) else [value]
    if not _are_ids(labels):
        return Span(_short(value), is_target=True)
    targets = [label for label in labels if label != IGNORED_LABEL]
    names = _class_names(reader)
    if names and all(0 <= label < len(names) for label in targets):
        return Span(" ".join(str(names[label]) for label in targets), is_target=True)
    # The labels of a user-defined reader may not be token ids.
    is_text = isinstance(value, list) and type(reader).__module__.startswith("accel.")
    return Span((is_text and _decode(reader, targets)) or _short(value), is_target=True)


def _class_names(reader: DatasetReader) -> list[Any]:
    return list(getattr(getattr(reader, "labels", None), "names", ()))


def _decode(reader: DatasetReader, ids: Any) -> str | None:
    """Decode with special tokens. `None` if these aren't token ids, or the reader has no tokenizer that decodes."""
    tokenizer = getattr(reader, "tokenizer", None)
    if not _are_ids(ids) or not all(0 <= token < getattr(tokenizer, "vocab_size", 0) for token in ids):
        return None
    if isinstance(tokenizer, HuggingfaceTokenizer):
        return str(tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False))
    if isinstance(tokenizer, ByteTokenizer):
        specials = [b"<pad>", b"<end>"]
        pieces = (specials[token] if token < len(specials) else bytes([token - len(specials)]) for token in ids)
        return b"".join(pieces).decode(errors="replace")
    return None


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _short(value: Any, most: int = 400) -> str:
    text = str(value)
    if len(text) <= most:
        return text
    size = f" ({len(value):,} items)" if isinstance(value, list) else ""
    return f"{text[:most]} ...{size}"
