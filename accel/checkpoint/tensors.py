"""Named tensors that exist as pieces, and reading any region of one whatever pieces it is stored in."""

import math
from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.checkpoint.regions import (
    FlatRange,
    Region,
    Shape,
    as_flat_range,
    boxes,
    is_exact_cover,
    span_of,
    strides,
    whole,
)
from accel.common.devices import HOST
from accel.common.errors import CheckpointError

CHUNK_BYTES = 1 << 20
"""How much of a tensor is in memory at a time while it streams: little enough to stay in the cache."""

_WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"}


@dataclass(frozen=True)
class TensorInfo:
    shape: Shape
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorInfo":
        return TensorInfo(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class Catalog:
    """Whole tensors by name. A tied tensor is listed once; `ties` maps its other names to that one."""

    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(state: Mapping[str, Any], identity: Callable[[torch.Tensor], object] = id) -> "Catalog":
        """The tensors of a state dict. Those of the same `identity` are tied."""
        catalog = Catalog()
        first_names: dict[object, str] = {}
        for name, tensor in state.items():
            if isinstance(tensor, torch.Tensor) and not is_extra_state(name):
                first = first_names.setdefault(identity(tensor), name)
                if first == name:
                    catalog.tensors[name] = TensorInfo.of(tensor)
                else:
                    catalog.ties[name] = first
        return catalog

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.tensors.values())

    def names(self) -> list[str]:
        return [*self.tensors, *self.ties]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.ties

    def __getitem__(self, name: str) -> TensorInfo:
        return self.tensors[self.ties.get(name, name)]

    def renamed(self, rename: Callable[[str], str | None]) -> "Catalog":
        """With other names; `None` leaves a tensor out."""
        tensors = {new: info for name, info in self.tensors.items() if (new := rename(name))}
        ties = {}
        for alias, name in self.ties.items():
            new_alias = rename(alias)
            new_name = rename(name)
            if new_alias and new_name:
                ties[new_alias] = new_name
        return Catalog(tensors, ties)


@dataclass(frozen=True)
class Piece:
    """The data of one region of a named tensor."""

    name: str
    region: Region
    tensor: torch.Tensor


@dataclass(frozen=True)
class StoredPiece:
    """A piece that is read on demand: `fetch(start, stop)` gives those of its elements, in row-major order."""

    region: Region
    fetch: Callable[[int, int], torch.Tensor]

    @staticmethod
    def in_memory(region: Region, tensor: torch.Tensor) -> "StoredPiece":
        return StoredPiece(region, lambda start, stop: tensor.detach().reshape(-1)[start:stop])


class PieceIndex(Sequence[StoredPiece]):
    """A tensor's pieces, when they are too many to be listed in memory."""

    @abstractmethod
    def piece(self, index: int) -> StoredPiece: ...

    @abstractmethod
    def near(self, span: FlatRange) -> list[StoredPiece]:
        """At least those that hold some of these elements."""

    @abstractmethod
    def is_complete(self) -> bool:
        """Whether they hold every element of the tensor once."""

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return [self.piece(number) for number in chosen] if isinstance(chosen, range) else self.piece(chosen)


@dataclass(frozen=True)
class TensorSource:
    """Tensors in a checkpoint, a weights file or memory, behind one way of reading them."""

    origin: str
    """What to call it in a message."""
    catalog: Catalog
    pieces: Mapping[str, Sequence[StoredPiece]]

    @staticmethod
    def of_state_dict(state: Mapping[str, Any], origin: str) -> "TensorSource":
        catalog = Catalog.of(state, memory_identity)
        pieces = {}
        for name, info in catalog.tensors.items():
            pieces[name] = [StoredPiece.in_memory(whole(info.shape), state[name])]
        return TensorSource(origin, catalog, pieces)

    def is_complete(self, name: str) -> bool:
        """Whether the pieces hold every element of the tensor once."""
        pieces = self.pieces.get(name, [])
        if isinstance(pieces, PieceIndex):
            return pieces.is_complete()
        return is_exact_cover([piece.region for piece in pieces], self.catalog[name].shape)

    def check_complete(self) -> "TensorSource":
        for name in self.catalog.tensors:
            if not self.is_complete(name):
                raise CheckpointError(f"{self.origin}: the pieces of '{name}' don't make up the whole tensor.")
        for alias, name in self.catalog.ties.items():
            if name not in self.catalog.tensors:
                raise CheckpointError(f"{self.origin}: '{alias}' is tied to '{name}', which it doesn't hold.")
        return self

    def renamed(self, rename: Callable[[str], str | None]) -> "TensorSource":
        pieces = {new: stored for name, stored in self.pieces.items() if (new := rename(name))}
        return TensorSource(self.origin, self.catalog.renamed(rename), pieces)

    def under(self, prefix: str) -> "TensorSource":
        """The tensors whose names start with `prefix`, without it."""
        return self.renamed(lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None)

    def only(self, names: Container[str]) -> "TensorSource":
        return self.renamed(lambda name: name if name in names else None)

    def __or__(self, other: "TensorSource") -> "TensorSource":
        catalog = Catalog(self.catalog.tensors | other.catalog.tensors, self.catalog.ties | other.catalog.ties)
        return TensorSource(self.origin, catalog, {**self.pieces, **other.pieces})

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Everything, in memory. Tied names get the same tensor."""
        state = {name: self.read(name) for name in self.catalog.tensors}
        return state | {alias: state[name] for alias, name in self.catalog.ties.items()}

    def read(self, name: str) -> torch.Tensor:
        info = self.catalog[name]
        tensor = torch.empty(info.shape, dtype=info.dtype, device=HOST)
        self.read_into(name, whole(info.shape), tensor)
        return tensor

    def chunks(self, name: str) -> Iterator[torch.Tensor]:
        """The flattened tensor, a megabyte at a time."""
        info = self.catalog[name]
        for part in cut_range(0, info.numel, CHUNK_BYTES // info.dtype.itemsize):
            chunk = torch.empty(part.numel, dtype=info.dtype, device=HOST)
            self.read_into(name, part, chunk)
            yield chunk

    @torch.no_grad()
    def read_into(self, name: str, region: Region, out: torch.Tensor) -> None:
        """Fill `out`, which has as many elements as `region`, fetching only what overlaps it."""
        info = self.catalog[name]
        target = out if out.is_contiguous() else out.new_empty(out.shape)
        wanted = as_flat_range(region, info.shape)
        pieces = self.pieces.get(self.catalog.ties.get(name, name), [])
        if isinstance(pieces, PieceIndex):
            pieces = pieces.near(span_of(region, info.shape))

        copied = 0
        for piece in pieces:
            held = as_flat_range(piece.region, info.shape)
            if wanted and held:
                copied += _copy_range(piece, held, wanted, CHUNK_BYTES // info.dtype.itemsize, target.view(-1))
            else:
                copied += _copy_boxes(piece, region, info.shape, target.view(-1))
        if copied != region.numel:
            raise CheckpointError(f"{self.origin}: holds {copied} of the {region.numel} needed elements of '{name}'.")
        if target is not out:
            out.copy_(target)


def cut_range(start: int, stop: int, size: int) -> Iterator[FlatRange]:
    return (FlatRange(first, min(first + size, stop)) for first in range(start, stop, size))


def _copy_range(piece: StoredPiece, held: FlatRange, wanted: FlatRange, chunk_size: int, out: torch.Tensor) -> int:
    """Copy what two ranges have in common into `out`, which holds the wanted one. Returns how many elements."""
    start = max(wanted.start, held.start)
    stop = min(wanted.stop, held.stop)
    for part in cut_range(start, stop, chunk_size):
        data = piece.fetch(part.start - held.start, part.stop - held.start)
        out[part.start - wanted.start : part.stop - wanted.start] = data
    return max(stop - start, 0)


def _copy_boxes(piece: StoredPiece, region: Region, shape: Shape, out: torch.Tensor) -> int:
    """The same for any two regions, each taken as some boxes."""
    copied = 0
    for held_at, held in boxes(piece.region, shape):
        for wanted_at, wanted in boxes(region, shape):
            if common := held.intersect(wanted):
                steps = strides(held.sizes)
                index = common.within(held)
                # Fetch from the common box's first element to its last, and step over what lies between its rows.
                first = sum(part.start * step for part, step in zip(index, steps, strict=True))
                last = sum((part.stop - 1) * step for part, step in zip(index, steps, strict=True))
                span = piece.fetch(held_at + first, held_at + last + 1).contiguous()
                target = out[wanted_at : wanted_at + wanted.numel].view(wanted.sizes)
                target[common.within(wanted)] = span.as_strided(common.sizes, steps)
                copied += common.numel
    return copied


def is_extra_state(name: str) -> bool:
    """Whether a state dict's entry comes from a module's `get_extra_state`, and so may be anything."""
    return name.rpartition(".")[2] == "_extra_state"


def memory_identity(tensor: torch.Tensor) -> object:
    """The same for tensors that are views of the same elements, as tied weights are in a state dict."""
    if not tensor.numel():  # all empty tensors have the same address
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def plain_name(name: str) -> str:
    """Without what FSDP, `torch.compile` and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Each plain name, also without DDP's `module.` if all have it."""
    plain = {name: plain_name(name) for name in names}
    while plain and all(name.startswith("module.") for name in plain.values()):
        plain = {name: short.removeprefix("module.") for name, short in plain.items()}
    return plain


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"'{name}' is not a tensor type of this torch.")
    return dtype
