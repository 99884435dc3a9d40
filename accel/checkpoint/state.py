"""What one rank contributes to a checkpoint, and what any rank can read from one."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from accel.checkpoint import trees
from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BaseRecord
from accel.checkpoint.manifest import EXTRA_STATE, GROUP_OF, GROUPS, MODEL
from accel.checkpoint.regions import Region, whole
from accel.checkpoint.tensors import Catalog, Piece, TensorInfo, TensorSource
from accel.common.devices import HOST
from accel.common.errors import CheckpointError, DamagedCheckpoint


@dataclass
class CheckpointState:
    """Over all ranks, the pieces must hold each tensor exactly once. A value may come from several, if equal."""

    catalog: Catalog = field(default_factory=Catalog)
    pieces: list[Piece] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    """The tensors that may be the same in the next checkpoint. This, and what follows, is the same on every rank."""
    base: BaseRecord | None = None
    """Has the model's tensors that the catalog lacks."""
    adapter: Adapter | None = None

    def add_piece(self, name: str, info: TensorInfo, region: Region, tensor: torch.Tensor) -> None:
        self.catalog.tensors[name] = info
        if region.numel:
            self.pieces.append(Piece(name, region, tensor.detach()))

    def add_value(self, name: str, value: Any) -> None:
        """Add nested numbers, strings, lists, dicts, arrays and tensors. If it holds tensors, on one rank only."""
        tensors: dict[str, torch.Tensor] = {}
        self.values[name] = trees.encode(value, f"values/{name}", tensors)
        for key, tensor in tensors.items():
            self.add_piece(key, TensorInfo.of(tensor), whole(tensor.shape), tensor)

    def only(self, names: Container[str]) -> "CheckpointState":
        """These tensors, and nothing else."""
        tensors = {name: info for name, info in self.catalog.tensors.items() if name in names}
        return CheckpointState(Catalog(tensors), [piece for piece in self.pieces if piece.name in names])

    def without(self, names: Container[str]) -> "CheckpointState":
        """A tie stays unless its own name is given, since it may be to a tensor that is stored apart."""
        tensors = {name: info for name, info in self.catalog.tensors.items() if name not in names}
        ties = {alias: name for alias, name in self.catalog.ties.items() if alias not in names}
        pieces = [piece for piece in self.pieces if piece.name not in names]
        return replace(self, catalog=Catalog(tensors, ties), pieces=pieces)

    def snapshot(self, reuse: "CheckpointState | None" = None) -> "CheckpointState":
        """A copy in main memory that training won't change. It takes over the memory of `reuse`, an earlier one."""
        spare = {(piece.name, piece.region): piece.tensor for piece in reuse.pieces} if reuse else {}
        pieces = []
        for piece in self.pieces:
            copy = spare.get((piece.name, piece.region))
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
        """What `CheckpointState.add_value` was given."""
        if name not in self.values:
            return default
        with self.decoding(name):
            return trees.decode(self.values[name], self.tensors.read)

    @contextmanager
    def decoding(self, name: str) -> Iterator[None]:
        """For code that takes a stored value apart: one that has not the expected form is damage, not a bug."""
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
