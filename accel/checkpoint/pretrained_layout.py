"""The tensors of a Hugging Face model as `save_pretrained` arranges them.

transformers holds some weights in another form than it stores them: it renames them, fuses a layer's experts into one
tensor, or transposes. A run therefore records a layout, which gives each stored tensor as a strided view, either of one
of the model's tensors or of several views joined. With it an export needs neither transformers nor the model's code.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import torch
from pydantic import BaseModel

from accel.checkpoint.regions import FlatRange, Shape, whole
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource
from accel.common.devices import HOST, META
from accel.common.errors import CheckpointError, some_of
from accel.common.files import parse_record, read_json

HUGGINGFACE_PREFIX = "pretrained."
"""Where the `huggingface` model keeps the library's own."""
REFERENCE_PREFIX = "reference."
"""Where it keeps the frozen copy that preference tuning compares with."""
LAYOUT_NAME = "layout.json"
FORMAT_VERSION = 1

Read = Callable[[str], torch.Tensor]


class Join(BaseModel, frozen=True):
    """Views, one after another along `dim`, in a contiguous tensor."""

    parts: tuple["View", ...]
    dim: int


class View(BaseModel, frozen=True):
    """The arguments of `as_strided`, for one of the model's tensors (by its name) or for a join."""

    base: str | Join
    shape: Shape
    stride: Shape
    offset: int

    def names(self) -> set[str]:
        """The model's tensors that it is made of."""
        if isinstance(self.base, str):
            return {self.base}
        return {name for part in self.base.parts for name in part.names()}

    def is_flat_range(self) -> bool:
        """Whether its elements follow each other in one of the model's tensors."""
        return isinstance(self.base, str) and torch.empty_strided(self.shape, self.stride, device=META).is_contiguous()

    def evaluate(self, read: Read) -> torch.Tensor:
        if isinstance(self.base, str):
            base = read(self.base)
        else:
            base = torch.cat([part.evaluate(read) for part in self.base.parts], self.base.dim)
        return base.contiguous().as_strided(self.shape, self.stride, self.offset)


class Layout(BaseModel):
    format_version: int = FORMAT_VERSION
    shapes: dict[str, Shape]
    """Of the model's tensors."""
    stored: dict[str, View]

    def rearranged(self) -> "Layout | None":
        """The part of the layout that does anything. `None` if every tensor is stored as it is, under its name."""
        stored = {
            name: view
            for name, view in self.stored.items()
            if not (view.base == name and view.shape == self.shapes[name] and view.is_flat_range())
        }
        used = {name for view in stored.values() for name in view.names()}
        return Layout(shapes={name: self.shapes[name] for name in sorted(used)}, stored=stored) if stored else None

    def to_stored(self, weights: TensorSource) -> TensorSource:
        """From the model's tensors to those of the file. Nothing is read until it is asked for."""
        found = {name: weights.catalog[name].shape for name in weights.catalog.names()}
        if odd := [name for name, shape in self.shapes.items() if found.get(name) != shape]:
            raise CheckpointError(
                f"{weights.origin}: is of another model than the config beside it: it lacks {some_of(odd, 3)}, "
                "or has another shape. Export it to a .safetensors file instead."
            )

        # A tensor is written in many chunks, and should be put together only once.
        @lru_cache(maxsize=1)
        def flattened(name: str) -> torch.Tensor:
            return self.stored[name].evaluate(weights.read).reshape(-1)

        def fetch(name: str, start: int, stop: int) -> torch.Tensor:
            view = self.stored[name]
            if not view.is_flat_range():
                return flattened(name)[start:stop]
            (base,) = view.names()
            chunk = torch.empty(stop - start, dtype=weights.catalog[base].dtype, device=HOST)
            weights.read_into(base, FlatRange(view.offset + start, view.offset + stop), chunk)
            return chunk

        tensors = {
            name: TensorInfo(view.shape, weights.catalog[min(view.names())].dtype) for name, view in self.stored.items()
        }
        return _source(weights.origin, tensors, fetch)

    def from_stored(self, weights: TensorSource) -> TensorSource:
        """The other way. A tensor that is not part of the layout, or lacks its fellows, stays as it is."""
        holders: dict[str, list[str]] = {}
        for stored, view in self.stored.items():
            for name in view.names():
                holders.setdefault(name, []).append(stored)
        found = {name: weights.catalog[name].shape for name in weights.catalog.names()}
        holders = {
            name: parts
            for name, parts in holders.items()
            if all(found.get(part) == self.stored[part].shape for part in parts)
        }

        @lru_cache(maxsize=1)
        def flattened(name: str) -> torch.Tensor:
            values = torch.zeros(math.prod(self.shapes[name]), dtype=tensors[name].dtype, device=HOST)
            # Sending each element's index through a view shows where the element went.
            indices = lru_cache(partial(self._indices, name))
            for part in holders[name]:
                places = self.stored[part].evaluate(indices)
                values[places[places >= 0]] = weights.read(part)[places >= 0].to(values.dtype)
            return values

        def fetch(name: str, start: int, stop: int) -> torch.Tensor:
            part, *others = holders[name]
            view = self.stored[part]
            if others or not view.is_flat_range() or view.shape != self.shapes[name]:
                return flattened(name)[start:stop]
            chunk = torch.empty(stop - start, dtype=tensors[name].dtype, device=HOST)
            weights.read_into(part, FlatRange(start, stop), chunk)
            return chunk

        tensors = {
            name: TensorInfo(self.shapes[name], weights.catalog[parts[0]].dtype) for name, parts in holders.items()
        }
        used = {part for parts in holders.values() for part in parts}
        return weights.only(found.keys() - used) | _source(weights.origin, tensors, fetch)

    def _indices(self, wanted: str, name: str) -> torch.Tensor:
        """In the place of the tensor `name`: the index of each element if it is the wanted one, and otherwise -1."""
        count = math.prod(self.shapes[name])
        return torch.arange(count, device=HOST) if name == wanted else torch.full([count], -1, device=HOST)


def as_pretrained(weights: TensorSource, files: Path) -> TensorSource:
    """A run's weights as `save_pretrained` would write them. `files` is its folder of Hugging Face files."""
    own = weights.under(HUGGINGFACE_PREFIX)
    path = files / LAYOUT_NAME
    if not path.exists():  # transformers also reads the names that it has in memory
        return own
    return parse_record(Layout, read_json(path), path, "layout of weights", FORMAT_VERSION).to_stored(own)


def _source(
    origin: str, tensors: dict[str, TensorInfo], fetch: Callable[[str, int, int], torch.Tensor]
) -> TensorSource:
    pieces = {name: [StoredPiece(whole(info.shape), partial(fetch, name))] for name, info in tensors.items()}
    return TensorSource(origin, Catalog(tensors), pieces)
