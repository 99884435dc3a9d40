"""Tensors in pieces: the regions that pieces cover, catalogs of names and shapes, and sources to read them from."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.common.arithmetic import ceil_div
from accel.common.devices import HOST
from accel.common.errors import CheckpointError

# Regions of a tensor: an n-dimensional box, or a range of the flattened tensor.


Shape = tuple[int, ...]


@dataclass(frozen=True)
class FlatRange:
    """Elements `start` to `stop` of the tensor in row-major order."""

    start: int
    stop: int

    @property
    def numel(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Box:
    """`sizes[d]` elements from `offsets[d]` along each dimension d."""

    offsets: Shape
    sizes: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def intersect(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = map(min, self._stops(), other._stops())
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the index that picks this box from a tensor that holds `outer`."""
        starts = (mine - theirs for mine, theirs in zip(self.offsets, outer.offsets, strict=True))
        return tuple(slice(start, start + size) for start, size in zip(starts, self.sizes, strict=True))

    def _stops(self) -> Iterator[int]:
        return (offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))


Region = Box | FlatRange


def whole(shape: Sequence[int]) -> FlatRange:
    return FlatRange(0, math.prod(shape))


def even_share(numel: int, rank: int, world_size: int) -> FlatRange:
    """Return the rank's chunk of a flat tensor, as `torch.chunk` cuts it: the last ranks may get less, or nothing."""
    chunk = ceil_div(numel, world_size)
    return FlatRange(min(rank * chunk, numel), min((rank + 1) * chunk, numel))


def strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def span_of(region: Region, shape: Shape) -> FlatRange:
    """Return the shortest range of the flattened tensor that holds the region."""
    if isinstance(region, FlatRange):
        return region
    steps = strides(shape)
    first = sum(offset * step for offset, step in zip(region.offsets, steps, strict=True))
    length = 1 + sum((size - 1) * step for size, step in zip(region.sizes, steps, strict=True))
    return FlatRange(first, first + length if region.numel else first)


def as_flat_range(region: Region, shape: Shape) -> FlatRange | None:
    """Return the region as a range of the flattened tensor, or `None` if its elements are not contiguous."""
    span = span_of(region, shape)
    return span if span.numel == region.numel else None


def boxes(region: Region, shape: Shape) -> Iterator[tuple[int, Box]]:
    """Split the region into boxes, in the order of its data. Yields each with its starting index in that data."""
    if isinstance(region, Box):
        yield 0, region
        return
    position = region.start
    steps = strides(shape)
    if not shape:  # a scalar
        if region.numel:
            yield 0, Box((), ())
        return
    while position < region.stop:
        index = tuple(position // step % size for step, size in zip(steps, shape, strict=True))
        # The outermost dimension along which whole slices still fit.
        fitting = [position % step == 0 and position + step <= region.stop for step in steps]
        axis = fitting.index(True)
        count = min(shape[axis] - index[axis], (region.stop - position) // steps[axis])
        sizes = (1,) * axis + (count,) + shape[axis + 1 :]
        yield position - region.start, Box(index, sizes)
        position += count * steps[axis]


def is_exact_cover(regions: Sequence[Region], shape: Shape) -> bool:
    """Whether the regions hold every element of the tensor once."""
    regions = [region for region in regions if region.numel]
    if not all(fits(region, shape) for region in regions):
        return False
    if sum(region.numel for region in regions) != math.prod(shape):
        return False

    # The count is right, so they are a cover unless two of them overlap.
    ranges = [flat for region in regions if (flat := as_flat_range(region, shape))]
    if len(ranges) == len(regions):
        ranges.sort(key=lambda flat: flat.start)
        return all(left.stop == right.start for left, right in itertools.pairwise(ranges))
    parts = [box for region in regions for _, box in boxes(region, shape)]
    return not any(left.intersect(right) for left, right in itertools.combinations(parts, 2))


def fits(region: Region, shape: Shape) -> bool:
    if isinstance(region, FlatRange):
        return 0 <= region.start <= region.stop <= math.prod(shape)
    same_rank = len(region.offsets) == len(region.sizes) == len(shape)
    return same_rank and Box((0,) * len(shape), shape).intersect(region) == region


# Named tensors that are stored as pieces, and reading any region of one however it was sharded.


CHUNK_BYTES = 1 << 20
"""How much of a tensor is in memory at a time while it streams: little enough to stay in the CPU cache."""

_WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"}


@dataclass(frozen=True)
class TensorInfo:
    shape: Shape
    dtype: torch.dtype
    is_nf4: bool = field(default=False, compare=False)
    """Whether its bytes are known to be a weight that is packed in NF4."""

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
    """Shapes and dtypes by tensor name. A tied tensor is listed once; `ties` maps its other names to that one."""

    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(state: Mapping[str, Any], identity: Callable[[torch.Tensor], object] = id) -> "Catalog":
        """Describe the tensors of a state dict. Those with the same `identity` are tied."""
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
        """Return a copy with other names, less those for which `rename` returns `None`.

        A tied tensor stays as long as any of its names does.
        """
        catalog = Catalog()
        first_names: dict[str, str] = {}
        for name in self.names():
            if new := rename(name):
                first = first_names.setdefault(self.ties.get(name, name), new)
                if first == new:
                    catalog.tensors[new] = self[name]
                else:
                    catalog.ties[new] = first
        return catalog


@dataclass(frozen=True)
class Piece:
    """The data of one region of a named tensor."""

    name: str
    region: Region
    tensor: torch.Tensor


Fetch = Callable[[int, int], torch.Tensor]
"""Given `start` and `stop`, returns those of a tensor's elements, in row-major order."""


@dataclass(frozen=True)
class StoredPiece:
    """A piece that is read on demand."""

    region: Region
    fetch: Fetch

    @staticmethod
    def in_memory(region: Region, tensor: torch.Tensor) -> "StoredPiece":
        return StoredPiece(region, lambda start, stop: tensor.detach().reshape(-1)[start:stop])


class PieceIndex(Sequence[StoredPiece]):
    """A tensor's pieces, when they are too many to be listed in memory."""

    @abstractmethod
    def near(self, span: FlatRange) -> list[StoredPiece]:
        """Return the pieces that overlap `span`, and possibly others."""

    @abstractmethod
    def is_complete(self) -> bool:
        """Whether they hold every element of the tensor once."""


@dataclass(frozen=True)
class TensorSource:
    """Tensors in a checkpoint, a weights file or memory, behind one way of reading them."""

    origin: str
    """The name of the source in error messages."""
    catalog: Catalog = field(default_factory=Catalog)
    pieces: Mapping[str, Sequence[StoredPiece]] = field(default_factory=dict)

    @staticmethod
    def of_state_dict(state: Mapping[str, Any], origin: str) -> "TensorSource":
        catalog = Catalog.of(state, memory_identity)
        pieces = {}
        for name, info in catalog.tensors.items():
            pieces[name] = [StoredPiece.in_memory(whole(info.shape), state[name])]
        return TensorSource(origin, catalog, pieces)

    @staticmethod
    def computed(origin: str, tensors: dict[str, TensorInfo], fetch_of: Callable[[str], Fetch]) -> "TensorSource":
        """Return tensors of one piece each, which `fetch_of(name)` reads."""
        pieces = {name: [StoredPiece(whole(info.shape), fetch_of(name))] for name, info in tensors.items()}
        return TensorSource(origin, Catalog(tensors), pieces)

    def pieces_of(self, name: str) -> Sequence[StoredPiece]:
        """Return a tensor's pieces, by any of its tied names."""
        return self.pieces.get(self.catalog.ties.get(name, name), [])

    def is_complete(self, name: str) -> bool:
        """Whether the pieces hold every element of the tensor once."""
        pieces = self.pieces_of(name)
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
        catalog = self.catalog.renamed(rename)
        old_names = {rename(name): name for name in self.catalog.names()}
        return TensorSource(self.origin, catalog, {name: self.pieces_of(old_names[name]) for name in catalog.tensors})

    def under(self, prefix: str) -> "TensorSource":
        """Return the tensors whose names start with `prefix`, with the prefix removed."""
        return self.renamed(lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None)

    def only(self, names: Container[str]) -> "TensorSource":
        return self.renamed(lambda name: name if name in names else None)

    def __or__(self, other: "TensorSource") -> "TensorSource":
        catalog = Catalog(self.catalog.tensors | other.catalog.tensors, self.catalog.ties | other.catalog.ties)
        return TensorSource(self.origin, catalog, {**self.pieces, **other.pieces})

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Read all tensors into memory. Tied names get the same tensor."""
        state = {name: self.read(name) for name in self.catalog.tensors}
        return state | {alias: state[name] for alias, name in self.catalog.ties.items()}

    def read(self, name: str, region: Region | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Read the whole tensor into CPU memory; or one region of it, flattened. `dtype` casts it as it is read."""
        info = self.catalog[name]
        tensor = torch.empty((region.numel,) if region else info.shape, dtype=dtype or info.dtype, device=HOST)
        self.read_into(name, region or whole(info.shape), tensor)
        return tensor

    def chunks(self, name: str) -> Iterator[torch.Tensor]:
        """Read the flattened tensor, a megabyte at a time."""
        info = self.catalog[name]
        return (self.read(name, part) for part in cut_range(0, info.numel, CHUNK_BYTES // info.dtype.itemsize))

    @torch.no_grad()
    def read_into(self, name: str, region: Region, out: torch.Tensor) -> None:
        """Fill `out`, which has as many elements as `region`, fetching only what overlaps it."""
        info = self.catalog[name]
        target = out if out.is_contiguous() else out.new_empty(out.shape)
        wanted = as_flat_range(region, info.shape)
        pieces = self.pieces_of(name)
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
    """Copy the overlap of two ranges into `out`, which holds the wanted one. Return the number of elements."""
    start = max(wanted.start, held.start)
    stop = min(wanted.stop, held.stop)
    for part in cut_range(start, stop, chunk_size):
        data = piece.fetch(part.start - held.start, part.stop - held.start)
        out[part.start - wanted.start : part.stop - wanted.start] = data
    return max(stop - start, 0)


def _copy_boxes(piece: StoredPiece, region: Region, shape: Shape, out: torch.Tensor) -> int:
    """Like `_copy_range`, for any two regions, each split into boxes."""
    copied = 0
    for held_at, held in boxes(piece.region, shape):
        for wanted_at, wanted in boxes(region, shape):
            if common := held.intersect(wanted):
                # Fetch from the common box's first element to its last, and step over what lies between its rows.
                inner = Box(tuple(part.start for part in common.within(held)), common.sizes)
                span = span_of(inner, held.sizes)
                data = piece.fetch(held_at + span.start, held_at + span.stop).contiguous()
                target = out[wanted_at : wanted_at + wanted.numel].view(wanted.sizes)
                target[common.within(wanted)] = data.as_strided(common.sizes, strides(held.sizes))
                copied += common.numel
    return copied


def shape_only(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a placeholder for values that are read later. It takes the memory of one element."""
    return torch.zeros((), dtype=dtype, device=HOST).expand(shape)


def is_shape_only(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def read_whole(info: TensorInfo, fetch: Fetch) -> torch.Tensor:
    """Read a tensor into CPU memory, a chunk at a time."""
    return TensorSource.computed("", {"tensor": info}, lambda name: fetch).read("tensor")


def is_extra_state(name: str) -> bool:
    """Whether a state dict's entry comes from a module's `get_extra_state`, and so may be anything."""
    return name.rpartition(".")[2] == "_extra_state"


def memory_identity(tensor: torch.Tensor) -> object:
    """Return a key that is equal for views of the same elements, as tied weights are in a state dict."""
    if not tensor.numel():  # all empty tensors have the same address
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def plain_name(name: str) -> str:
    """Strip the parts that FSDP, `torch.compile` and activation checkpointing add to a name."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its `plain_name`, also without DDP's `module.` prefix if all have it."""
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
