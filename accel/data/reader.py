"""The base class of dataset readers."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from pydantic import PositiveInt

from accel.common.errors import ConfigurationError, DataError
from accel.common.registrable import Registrable
from accel.data.collation import Batch, Instance, collate, instance_length
from accel.data.cut_off import CutOff
from accel.data.queries import Prompt, Query

logger = logging.getLogger(__name__)

READING_VERSION = 2
"""Of the rules by which the built-in readers make examples. A run keeps those that it began with."""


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
        "accel.data.readers.chat",
        "accel.data.readers.preferences",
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
    reading_version = READING_VERSION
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

    def set_reading_version(self, version: int) -> None:
        """Called before `load_state_dict`, with the version that the run began with."""
        self.reading_version = version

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
