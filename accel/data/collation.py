"""The default way of making one batch of several instances."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from accel.common.errors import DataError

Instance = dict[str, Any]
Batch = dict[str, Any]

IGNORED_LABEL = -100

# Words in a field's name. The second kind say something about labels, as `label_mask` does, and are none themselves.
_LABEL_WORDS = {"label", "labels"}
_OTHER_WORDS = {
    "mask", "masks", "weight", "weights", "length", "lengths", "count", "counts", "position", "positions", "index",
    "indices", "offsets", "spans", "tokens", "input", "type", "types",
}  # fmt: skip
# These may be classes, or as well a decoder's input, in which -100 is out of range: an error, unlike a false class.
_DOUBTFUL_WORDS = {"tag", "tags", "target", "targets"}


class Sequences(list[list[int]]):
    """A field of any number of token sequences. In a batch it is (rows, the most sequences, the longest)."""


def collate(instances: Sequence[Instance]) -> Batch:
    """Stack each field, padding with 0, and fields named like `labels` with -100. Other objects become lists.

    Fields named like `tags` or `targets` are padded with -100 too, unless a mask tells the model where the padding is.
    """
    batch = _collate_fields(instances, prefix="")
    if not any("mask" in key for key in map(str, batch)):
        for key, value in batch.items():
            if _may_be_padded_classes(str(key), value):
                batch[key] = _stack("labels", [_as_tensor(key, instance[key]) for instance in instances])
    return batch


def is_label_field(key: str) -> bool:
    """Whether the name is like `labels`, `label_ids` or `chosen_labels`, or is of a field inside such a one."""
    words = _words(key)
    return key.rpartition(".")[2] == "labels" or bool(words & _LABEL_WORDS and not words & _OTHER_WORDS)


def padding_for(key: str, dtype: torch.dtype) -> int:
    """Return a field's padding value: -100 for labels, which losses ignore (0 is a real class), and else 0."""
    if dtype == torch.bool or not is_label_field(key):
        return 0
    # Under other names, real numbers are more often scores than classes.
    return IGNORED_LABEL if key.rpartition(".")[2] == "labels" or not dtype.is_floating_point else 0


def instance_length(instance: Mapping[str, Any]) -> int:
    """Return the length of the longest field, and at least 1."""
    longest = 1
    for value in instance.values():
        if isinstance(value, Mapping):
            longest = max(longest, instance_length(value))
        elif is_sequence(value):
            longest = max(longest, len(value))
    return longest


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _words(key: str) -> set[str]:
    return set(re.findall(r"[a-z]+", key.lower()))


def _may_be_padded_classes(key: str, value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.dim() < 2 or value.is_floating_point() or value.dtype == torch.bool:
        return False
    words = _words(key)
    return bool(words & _DOUBTFUL_WORDS) and not words & (_OTHER_WORDS | _LABEL_WORDS)


def _collate_fields(instances: Sequence[Instance], prefix: str) -> Batch:
    keys = instances[0].keys()
    for instance in instances:
        if instance.keys() != keys:
            raise DataError(
                f"Instances must have the same fields, but one has {list(keys)} and another {list(instance)}."
            )
    return {key: _collate_field(f"{prefix}{key}", [instance[key] for instance in instances]) for key in keys}


def _collate_field(key: str, values: list[Any]) -> Any:
    if all(isinstance(value, Mapping) for value in values):
        return _collate_fields(values, f"{key}.")
    if not any(map(_is_numeric, values)):
        return torch.zeros(len(values), 0, dtype=torch.long) if all(map(_is_empty, values)) else values
    for value in values:
        if not _is_numeric(value) and not _is_empty(value):
            raise DataError(f"The field '{key}' holds numbers in one instance and {str(value)[:40]!r} in another.")
    return _stack(key, [_as_tensor(key, value) for value in values])


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | tuple) and not value


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        is_nested = bool(value) and isinstance(value[0], list | tuple)  # its first row may be empty
        return any(map(_is_numeric, value if is_nested else value[:1]))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor | int | float)


def _as_tensor(key: str, value: Any) -> torch.Tensor:
    if isinstance(value, list | tuple) and value and is_sequence(value[0]):
        return _stack(key, [_as_tensor(key, row) for row in value])
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"The field '{key}' can't be made a tensor: {error}.") from None


def _stack(key: str, rows: list[torch.Tensor]) -> torch.Tensor:
    filled = [row for row in rows if row.numel()] or rows  # an empty list has no type or depth of its own
    if any(row.dim() != filled[0].dim() for row in filled):
        raise DataError(f"The field '{key}' has a different number of dimensions in different instances.")
    dtype = filled[0].dtype
    for other in {row.dtype for row in filled}:
        dtype = torch.promote_types(dtype, other)
    shape = [max(sizes) for sizes in zip(*(row.shape for row in filled), strict=True)]
    if all(list(row.shape) == shape for row in rows):
        return torch.stack(rows).to(dtype)
    padding = padding_for(key, dtype)
    if padding < 0 and not dtype.is_signed:
        dtype = torch.long
    stacked = torch.full([len(rows), *shape], padding, dtype=dtype)
    for index, row in enumerate(rows):
        if row.numel():
            stacked[index][tuple(map(slice, row.shape))] = row
    return stacked


def some_rows(batch: Mapping[str, Any], count: int, rows: Sequence[int]) -> Batch | None:
    """Select `rows` from a batch of `count` rows, keeping the padding. `None` if a field has no batch dimension."""
    taken: Batch = {}
    for key, value in batch.items():
        if isinstance(value, Mapping):
            taken[key] = some_rows(value, count, rows)
        elif isinstance(value, torch.Tensor) and value.dim() and len(value) == count:
            taken[key] = value[list(rows)]
        elif isinstance(value, list) and len(value) == count:
            taken[key] = [value[row] for row in rows]
        if taken.get(key) is None:
            return None
    return taken
