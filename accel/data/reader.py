"""The base class of dataset readers, with the queries that they give for prediction and their count of truncation."""

import bisect
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from pydantic import PositiveInt

from accel.common.config.registrable import Registrable
from accel.common.data_warnings import counted, tell_once
from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import Batch, Instance, collate, instance_length

logger = logging.getLogger(__name__)


# The inputs of prediction. A reader's `queries` yields one of these for each record, without its label.


@dataclass(frozen=True)
class Query:
    """A record that is one row, and is answered as a whole: with a label, a score or a vector."""

    place: str
    """The file and line, to start a message with."""
    rows: Sequence[Instance]
    """The model's arguments, ready for the reader's `collate`."""
    id: Any = field(default=None, kw_only=True)
    """The record's own `id`, which its prediction repeats."""


@dataclass(frozen=True)
class Words(Query):
    """A sentence that wants a tag for each word. A long one is several rows."""

    words: Sequence[str]
    positions: Sequence[Sequence[int]]
    """For each row, where each of its words has its first token."""


@dataclass(frozen=True)
class Blanks(Query):
    """A text whose mask tokens are to be filled in. A long one is several rows."""

    text: str
    mask_token: str
    positions: Sequence[Sequence[int]]
    """For each row, where its mask tokens are."""


@dataclass(frozen=True)
class Prompt:
    """A text to go on from, or the source of a sequence-to-sequence model."""

    place: str
    tokens: Sequence[int]
    stop_tokens: Sequence[int] = ()
    """Any of these ends the answer, as do the ones that the model itself names."""
    reference: str | None = None
    """The answer that the record gives, if it has one."""
    id: Any = field(default=None, kw_only=True)
    """The record's own `id`, which its prediction repeats."""


# Truncation statistics: counting the tokens of a file that don't fit a reader's length limits.


@dataclass
class Cuts:
    """The truncation that one length limit has caused."""

    examples: int = 0
    examples_cut: int = 0
    tokens_cut: int = 0
    most_tokens_cut: int = 0
    first_place: str | None = None


class CutOff:
    """The truncation in one file, by the name of the option that sets each limit."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.limits: dict[str, Cuts] = {}
        self.notes: dict[str, tuple[int, str]] = {}
        """For each warning given to `note`: the number of records, and the location of the first."""

    def add(self, place: str, tokens_lost: int, option: str = "sequence_length") -> None:
        """Count one example, which lost no tokens if it fits."""
        cuts = self.limits.get(option) or self.limits.setdefault(option, Cuts())
        cuts.examples += 1
        if tokens_lost > 0:
            cuts.examples_cut += 1
            cuts.tokens_cut += tokens_lost
            cuts.most_tokens_cut = max(cuts.most_tokens_cut, tokens_lost)
            cuts.first_place = cuts.first_place or place

    def note(self, place: str, what: str, count: int = 1) -> None:
        """Count a record for a warning of its own. `what` has `{}` where the count of records goes."""
        before, first = self.notes.get(what, (0, place))
        self.notes[what] = (before + count, first)

    def state(self, store_place: Callable[[str], Any]) -> dict[str, Any]:
        """Return all the counts as JSON, for `merge`."""
        limits = {option: asdict(cuts) for option, cuts in self.limits.items()}
        for cuts in limits.values():
            if cuts["first_place"] is not None:
                cuts["first_place"] = store_place(cuts["first_place"])
        notes = {what: (count, store_place(place)) for what, (count, place) in self.notes.items()}
        return {"limits": limits, "notes": notes}

    def merge(self, state: dict[str, Any], load_place: Callable[[Any], str]) -> None:
        """Add what was counted in a later part of the file."""
        for option, later in state["limits"].items():
            cuts = self.limits.setdefault(option, Cuts())
            cuts.examples += later["examples"]
            cuts.examples_cut += later["examples_cut"]
            cuts.tokens_cut += later["tokens_cut"]
            cuts.most_tokens_cut = max(cuts.most_tokens_cut, later["most_tokens_cut"])
            if cuts.first_place is None and later["first_place"] is not None:
                cuts.first_place = load_place(later["first_place"])
        for what, (count, place) in state["notes"].items():
            self.note(load_place(place), what, count)

    def report(self, is_whole_file: bool = True) -> None:
        among = "" if is_whole_file else "the first "
        for what, (count, place) in self.notes.items():
            first = ("" if count == 1 else "the first is ") + place.removeprefix(f"{self.path}: ")
            tell_once(logger, self.path, f"{what.replace('{}', counted(count, 'record'))} ({first}).")
        for option, cuts in self.limits.items():
            if cuts.first_place:
                first = cuts.first_place.removeprefix(f"{self.path}: ")
                tell_once(
                    logger,
                    self.path,
                    f"{counted(cuts.tokens_cut, 'token')} cut off, from {cuts.examples_cut:,} of "
                    f"{among}{counted(cuts.examples, 'example')}, starting at {first}. "
                    f"To keep them all, raise the reader's `{option}` by {cuts.most_tokens_cut:,}.",
                )


# The base class of dataset readers.


NO_LIMIT = 1 << 24
"""Stands for the context length of a model that has no limit."""


@dataclass(frozen=True)
class ModelInputs:
    """What pretrained weights expect of their inputs. A reader's unset options follow it."""

    positions: int | None = None
    target_positions: int | None = None
    source_prefix: str = ""
    target_prefix: str = ""
    lowercases: bool = False
    labels: Sequence[str] = ()
    """The classes of the head, in its order."""


class Dataset(Protocol):
    """Instances that can be had in any order, with their lengths known beforehand."""

    lengths: np.ndarray

    def __getitem__(self, index: int) -> Instance: ...


class DatasetReader(Registrable):
    """Turns a file into instances, and instances into the keyword arguments of a model. Only `read` is required."""

    builtin_modules = (
        "accel.data.readers.text",
        "accel.data.readers.labelled_text",
        "accel.data.readers.huggingface",
        "accel.data.readers.text_pairs",
        "accel.data.readers.chat",
        "accel.data.readers.prompts",
    )
    refused_keys = {
        "token_indexers": "there is no vocabulary; a `tokenizer` gives token ids directly.",
        "manual_distributed_sharding": "the loader divides the data among ranks; a reader yields all of it.",
        "manual_multiprocess_sharding": "the loader divides the data among workers; a reader yields all of it.",
    }
    refused_types = {
        "text_classification_json": "'labelled_text' reads the same files.",
        "sequence_tagging": "'tagged_words' reads a list of words and a list of tags from each row.",
    }

    max_instances: int | None = None
    model_inputs = ModelInputs()
    reads_folders: bool | None = None
    """Whether `read` gets a folder as it is, and not its files one by one. Unset: if it can read the folder."""

    def __init__(self, max_instances: PositiveInt | None = None) -> None:
        """With `max_instances`, only that many are used, from the start of each data path or source of a mix."""
        self.max_instances = max_instances

    def read(self, path: str) -> Iterable[Instance]:
        """The instances in a local file, in the same order on every call: dicts of tensors, lists or numbers."""
        if not hasattr(self, "_read"):  # AllenNLP's name for it
            raise ConfigurationError(f"dataset_reader: {type(self).__name__} must define read(self, path).")
        instances: Iterable[Instance] = self._read(path)
        return instances

    def collate(self, instances: Sequence[Instance]) -> Batch:
        return collate(instances)

    def randomize(self, instance: Instance, seed: tuple[int, ...]) -> Instance:
        """Change an instance each time it is used, as masking does. `seed` is the same on any number of processes."""
        return instance

    def length(self, instance: Instance) -> int:
        """What the instance costs, in tokens. Instances of like length are put in one microbatch."""
        return instance_length(instance)

    def padded_length(self, instances: Sequence[Instance]) -> int:
        """The tokens in each row of their batch. It is more than the longest has if fields are padded apart."""
        return max(map(self.length, instances))

    def load(self, path: str) -> Dataset:
        """By default, everything that `read` yields, in memory."""
        instances = list(self.instances(path))
        return _Instances(instances, np.array([self.length(instance) for instance in instances], dtype=np.int64))

    def queries(self, path: str) -> Iterator[Query | Prompt]:
        """For predictions: one for each record of a file, in its order. By default, each instance that `read` gives."""
        for number, instance in enumerate(self.read(path), 1):
            yield Query(f"{path}: instance {number}", [instance])

    def prompt(self, text: Any) -> Prompt:
        """A text as a model that generates is given it."""
        raise ConfigurationError(f"{type(self).__name__} makes no prompts. Define its `prompt(self, text)`.")

    def set_task(self, task: str | None) -> None:
        """Called before `fit` with the model's `task`, if it has one, for a reader that serves several."""

    def set_model(self, inputs: ModelInputs) -> None:
        """Called before `fit` or `load_state_dict`, for a reader whose defaults follow the model."""

    def fit(self, path: str) -> None:
        """Learn from the training file what the model must know before it is built, such as the labels."""

    def fit_files(self, paths: Sequence[str]) -> None:
        """`fit` for training data in several files. By default, `fit` is called for each in turn."""
        if len(paths) > 1 and type(self).fit is not DatasetReader.fit:
            logger.warning(
                "%s.fit is called for each of %d files, so it must add to what it has learnt from those before. "
                "To get them all at once, define fit_files(self, paths).",
                type(self).__name__,
                len(paths),
            )
        for path in paths:
            self.fit(path)

    def state_dict(self) -> dict[str, Any]:
        """What `fit` learnt, as JSON. It is stored with the run."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @cached_property
    def cut_off(self) -> dict[str, CutOff]:
        """For each file, what `counting_cuts` counted when it was last read."""
        return {}

    @contextmanager
    def counting_cuts(self, path: str) -> Iterator[CutOff]:
        """For a `read` that shortens examples: add each to the count, and one warning says what was lost."""
        cuts = CutOff(path)
        self.cut_off[path] = cuts
        try:
            yield cuts
        except GeneratorExit:  # the caller has had enough, as with `max_instances`
            cuts.report(is_whole_file=False)
            raise
        cuts.report()

    def instances(self, path: str) -> Iterator[Instance]:
        """What `read` yields, checked."""
        for number, instance in enumerate(itertools.islice(self.read(path), self.max_instances), 1):
            if not isinstance(instance, Mapping):
                raise DataError(
                    f"{path}: {type(self).__name__}.read gave a {type(instance).__name__} as instance {number}; "
                    "an instance is a dict of the model's arguments."
                )
            yield instance


class _Instances:
    def __init__(self, instances: list[Instance], lengths: np.ndarray) -> None:
        self._instances = instances
        self.lengths = lengths

    def __getitem__(self, index: int) -> Instance:
        return self._instances[index]


# Several files' instances as one dataset.


def concatenate(datasets: Iterable[Dataset], limit: int | None = None) -> Dataset:
    """Return the first `limit` instances as one dataset. The datasets beyond them are not loaded."""
    parts = []
    count = 0
    for dataset in datasets:
        parts.append(dataset)
        count += len(dataset.lengths)
        if limit is not None and count >= limit:
            break
    return parts[0] if len(parts) == 1 and count <= (limit or count) else _Concatenation(parts, limit)


class _Concatenation:
    def __init__(self, parts: list[Dataset], limit: int | None) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(len(part.lengths) for part in parts)]
        self.lengths: np.ndarray = np.concatenate([part.lengths for part in parts])[:limit]

    def __getitem__(self, index: int) -> Instance:
        index = range(len(self.lengths))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]
