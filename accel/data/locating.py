"""Finding where in the data files an example came from, for an error message.

Nothing stores that, so the example is looked for by its content. Of several equal examples, the first is named.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from accel.data.cached_reader import load_stream
from accel.data.collation import Instance
from accel.data.reader import CutOff, DatasetReader
from accel.data.readers.record_reader import RecordReader

_SECONDS_TO_SEARCH = 30  # the other ranks are waiting


def locate(reader: DatasetReader, files: Sequence[str], instance: Instance) -> str | None:
    """Return the example's file with its line, or else with its number there; `None` if it isn't found in time."""
    deadline = time.monotonic() + _SECONDS_TO_SEARCH
    for path in files:
        for index, candidate in _candidates(reader, path, reader.length(instance)):
            if _is_same(candidate, instance):
                return _record_place(reader, path, index, deadline) or f"{path}: example {index + 1}"
            if time.monotonic() > deadline:
                return None
    return None


def _candidates(reader: DatasetReader, path: str, length: int) -> Iterator[tuple[int, Instance]]:
    """Yield a file's examples with their indices. From the cache, only those of that length."""
    dataset = load_stream(reader, [path])
    if dataset is None:
        return enumerate(reader.instances(path))
    return ((index, dataset[index]) for index in np.flatnonzero(dataset.lengths == length).tolist())


def _record_place(reader: DatasetReader, path: str, index: int, deadline: float) -> str | None:
    """A record may give any number of examples, so those before this one are tokenised again."""
    if not isinstance(reader, RecordReader) or reader.overrides(RecordReader, "read", "load", "instances"):
        return None
    for record in reader.records(path):
        index -= sum(1 for _ in reader.examples(record, CutOff(path)))
        if index < 0:
            return record.place
        if time.monotonic() > deadline:
            break
    return None


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    if hasattr(first, "tolist") and hasattr(second, "tolist"):  # arrays and tensors
        return bool(first.tolist() == second.tolist())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return (first == second) is True
