"""Nested state (a scheduler's, a callback's) as JSON plus named tensors, so that nothing is pickled."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from accel.checkpoint.tensors import dtype_name, dtype_named
from accel.common.devices import HOST
from accel.common.errors import CheckpointError

_INLINE_ELEMENTS = 8
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set}


def encode(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON. Its larger tensors go into `tensors`, under names that start with `path`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$": "array", "value": encode(torch.from_numpy(value.copy()), path, tensors)}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": value.hex()}
    if isinstance(value, torch.Tensor):
        if value.numel() > _INLINE_ELEMENTS or value.is_complex():
            # The keys 1 and "1" give the same path.
            name = path if path not in tensors else f"{path}~{len(tensors)}"
            tensors[name] = value.detach()
            return {"$": "stored", "value": name}
        numbers = encode(value.flatten().tolist(), path, tensors)
        return {"$": "tensor", "value": numbers, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        for kind, sequence in _SEQUENCES.items():
            if isinstance(value, sequence):
                return {"$": kind, "value": items}
        return items
    if isinstance(value, dict):
        pairs = [[encode(key, path, tensors), encode(item, f"{path}/{key}", tensors)] for key, item in value.items()]
        if isinstance(value, Counter):
            return {"$": "counter", "value": pairs}
        if all(isinstance(key, str) and key != "$" for key in value):  # JSON can hold it as it is
            return dict(map(tuple, pairs))
        return {"$": "dict", "value": pairs}
    raise CheckpointError(
        f"{path}: a {type(value).__name__} can't be saved, since checkpoints hold no pickles. "
        "Use numbers, strings, lists, dicts, arrays and tensors."
    )


def decode(data: Any, read: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `encode`; `read` gives a tensor by name."""
    if isinstance(data, list):
        return [decode(item, read) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: decode(item, read) for key, item in data.items()}

    def small_tensor(numbers: list[Any]) -> torch.Tensor:
        return torch.tensor(numbers, dtype=dtype_named(data["dtype"]), device=HOST).view(data["shape"])

    decoders: dict[str, Callable[[Any], Any]] = {
        **_SEQUENCES,
        "float": float,
        "bytes": bytes.fromhex,
        "array": torch.Tensor.numpy,
        "stored": read,
        "tensor": small_tensor,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
    }
    return decoders[data["$"]](decode(data["value"], read))
