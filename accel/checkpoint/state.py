"""One rank's contribution to a checkpoint, the reader of all ranks' contributions, and the encoding of values."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BaseRecord
from accel.checkpoint.manifest import EXTRA_STATE, GROUP_OF, GROUPS, MODEL
from accel.checkpoint.tensors import Catalog, Piece, Region, TensorInfo, TensorSource, dtype_name, dtype_named, whole
from accel.common.devices import HOST
from accel.common.errors import CheckpointError, DamagedCheckpoint

_INLINE_ELEMENTS = 8
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set}


# Nested state (a scheduler's, a callback's) as JSON plus named tensors, so that nothing is pickled.


def encode(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Encode `value` as JSON. Its larger tensors go into `tensors`, under names that start with `path`."""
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


# Checkpoint state.


@dataclass
class CheckpointState:
    """Over all ranks, the pieces must hold each tensor exactly once. A value may come from several, if equal."""

    catalog: Catalog = field(default_factory=Catalog)
    pieces: list[Piece] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    """The tensors that may be the same in the next checkpoint. This, and what follows, is the same on every rank."""
    base: BaseRecord | None = None
    """The base model, which supplies the tensors that `catalog` lacks."""
    adapter: Adapter | None = None

    def add_piece(self, name: str, info: TensorInfo, region: Region, tensor: torch.Tensor) -> None:
        self.catalog.tensors[name] = info
        if region.numel:
            self.pieces.append(Piece(name, region, tensor.detach()))

    def add_value(self, name: str, value: Any) -> None:
        """Add nested numbers, strings, lists, dicts, arrays and tensors. If it holds tensors, on one rank only."""
        tensors: dict[str, torch.Tensor] = {}
        self.values[name] = encode(value, f"values/{name}", tensors)
        for key, tensor in tensors.items():
            self.add_piece(key, TensorInfo.of(tensor), whole(tensor.shape), tensor)

    def only(self, names: Container[str]) -> "CheckpointState":
        """Return a state with only these tensors."""
        tensors = {name: info for name, info in self.catalog.tensors.items() if name in names}
        return CheckpointState(Catalog(tensors), [piece for piece in self.pieces if piece.name in names])

    def without(self, names: Container[str]) -> "CheckpointState":
        """Return the state without these tensors. A tie stays unless it is named: its target may be stored apart."""
        tensors = {name: info for name, info in self.catalog.tensors.items() if name not in names}
        ties = {alias: name for alias, name in self.catalog.ties.items() if alias not in names}
        pieces = [piece for piece in self.pieces if piece.name not in names]
        return replace(self, catalog=Catalog(tensors, ties), pieces=pieces)

    def snapshot(self, reuse: "CheckpointState | None" = None) -> "CheckpointState":
        """Copy the tensors to CPU memory, safe from training. Reuses the buffers of `reuse`, an earlier snapshot."""
        reusable = {(piece.name, piece.region): piece.tensor for piece in reuse.pieces} if reuse else {}
        pieces = []
        for piece in self.pieces:
            copy = reusable.get((piece.name, piece.region))
            if copy is None or TensorInfo.of(copy) != TensorInfo.of(piece.tensor):
                copy = torch.empty(piece.tensor.shape, dtype=piece.tensor.dtype, device=HOST)
            pieces.append(Piece(piece.name, piece.region, copy.copy_(piece.tensor)))
        return replace(self, pieces=pieces)


class StateReader:
    """The contributions of all ranks, joined."""

    def __init__(self, tensors: TensorSource, values: dict[str, Any]) -> None:
        self.tensors = tensors
        self.values = values

    @property
    def weights(self) -> TensorSource:
        return self.tensors.under(MODEL)

    def value(self, name: str, default: Any = None) -> Any:
        """Return the value that was given to `CheckpointState.add_value`."""
        if name not in self.values:
            return default
        with self.decoding(name):
            return decode(self.values[name], self.tensors.read)

    @contextmanager
    def decoding(self, name: str) -> Iterator[None]:
        """Report errors from unpacking the stored value `name` as a damaged checkpoint, not as a bug."""
        try:
            yield
        except DamagedCheckpoint:
            raise
        except (CheckpointError, LookupError, TypeError, ValueError, RuntimeError, OverflowError):
            raise DamagedCheckpoint(f"{self.tensors.origin}: is corrupt: its value '{name}' is malformed.") from None

    def values_under(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): self.value(name) for name in self.values if name.startswith(prefix)}

    def extra_state(self) -> dict[str, Any]:
        """The entries of the model's state dict that come from `get_extra_state`."""
        return self.values_under(EXTRA_STATE)

    def optimizer_groups(self) -> list[dict[str, Any]]:
        """Each parameter group's options, with the names of its parameters under `params`."""
        with self.decoding(GROUPS):
            groups = [{**options, "params": []} for options in self.value(GROUPS, [])]
            for name, index in sorted(self.values_under(GROUP_OF).items()):
                groups[index]["params"].append(name)
        return groups
