"""The default way of making one batch of several instances."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from accel.common.errors import DataError

Instance = dict[str, Any]
Batch = dict[str, Any]

IGNORED_LABEL = -100


def collate(instances: Sequence[Instance]) -> Batch:
    """Stack each field, padding with 0, and `labels` with -100. Text and other objects become lists."""
    keys = instances[0].keys()
    for instance in instances:
        if instance.keys() != keys:
            raise DataError(
                f"Instances must have the same fields, but one has {list(keys)} and another {list(instance)}."
            )
    return {key: _collate_field(key, [instance[key] for instance in instances]) for key in keys}


def instance_length(instance: Mapping[str, Any]) -> int:
    """The length of the longest field, and at least 1."""
    longest = 1
    for value in instance.values():
        if isinstance(value, Mapping):
            longest = max(longest, instance_length(value))
        elif isinstance(value, list | tuple) or _has_dimensions(value):
            longest = max(longest, len(value))
    return longest


def _collate_field(key: str, values: list[Any]) -> Any:
    if all(isinstance(value, Mapping) for value in values):
        return collate(values)
    if not any(map(_is_numeric, values)) or not all(_is_numeric(value) or _is_empty(value) for value in values):
        if any(map(_is_numeric, values)):
            odd = next(value for value in values if not _is_numeric(value) and not _is_empty(value))
            raise DataError(f"The field '{key}' holds numbers in one instance and {str(odd)[:40]!r} in another.")
        return torch.zeros(len(values), 0, dtype=torch.long) if all(map(_is_empty, values)) else values
    return _stack(key, [_as_tensor(key, value) for value in values])


def _has_dimensions(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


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
    if isinstance(value, list | tuple) and value and (isinstance(value[0], list | tuple) or _has_dimensions(value[0])):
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
    is_labels = key == "labels" and dtype != torch.bool
    dtype = torch.long if is_labels and not dtype.is_signed else dtype
    stacked = torch.full([len(rows), *shape], IGNORED_LABEL if is_labels else 0, dtype=dtype)
    for index, row in enumerate(rows):
        if row.numel():
            stacked[index][tuple(map(slice, row.shape))] = row
    return stacked
