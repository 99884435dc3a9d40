"""Several files' instances as one dataset."""

import bisect
import itertools
from collections.abc import Iterable

import numpy as np

from accel.data.collation import Instance
from accel.data.reader import Dataset


def concatenate(datasets: Iterable[Dataset], limit: int | None = None) -> Dataset:
    """The first `limit` instances. No more of `datasets` is asked for than they need."""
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
