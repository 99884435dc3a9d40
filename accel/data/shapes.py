"""Padding a microbatch to rounded lengths, so that a device sees the same few shapes again and again.

Only the reader knows what its fields are padded with, and which of them may be padded at all. So the rows are collated
together with the data's longest example, cut down to the rounded lengths, and that extra row is then dropped. A field
thus never grows past what ordinary batching could have made of it, and one of fixed size stays as it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from accel.costs.microbatches import rounded_length
from accel.data.collation import Batch, Instance
from accel.data.reader import DatasetReader


def can_round(reader: DatasetReader) -> bool:
    """Of a user's own `collate` it is not known that the rows stay apart, along the first dimension."""
    return type(reader).collate.__module__.startswith("accel.")


def collate_rounded(reader: DatasetReader, rows: Sequence[Instance], longest: Instance) -> Batch:
    batch: Batch = _without_last_row(reader.collate(with_rounding_row(rows, longest)))
    return batch


def with_rounding_row(rows: Sequence[Instance], longest: Instance) -> list[Instance]:
    return [*rows, _cut_to_fit(longest, rows)]


def _cut_to_fit(value: Any, others: Sequence[Any]) -> Any:
    if isinstance(value, Mapping) and all(isinstance(other, Mapping) for other in others):
        return {key: _cut_to_fit(inner, [other.get(key) for other in others]) for key, inner in value.items()}
    if all(map(_is_sequence, [value, *others])):
        return value[: rounded_length(max(map(len, others)))]
    return value


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _without_last_row(field: Any) -> Any:
    if isinstance(field, Mapping):
        return {key: _without_last_row(inner) for key, inner in field.items()}
    return field[:-1]
