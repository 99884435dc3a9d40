"""The tensors of a Hugging Face model as `save_pretrained` arranges them.

transformers holds some weights in another form than it stores them: it renames them, fuses a layer's experts into one
tensor, or transposes. A run therefore records a layout, which gives each stored tensor as a strided view, either of one
of the model's tensors or of several views joined. With it an export needs neither transformers nor the model's code.

Either way round, a range of one tensor is followed to the ranges that it touches, and only those are read.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import BaseModel

from accel.checkpoint.tensors import (
    Box,
    FlatRange,
    Shape,
    TensorInfo,
    TensorSource,
    boxes,
    cut_range,
    span_of,
    strides,
    whole,
)
from accel.common.arithmetic import ceil_div
from accel.common.devices import HOST
from accel.common.errors import CheckpointError, some_of
from accel.common.storage.files import parse_record, read_json

HUGGINGFACE_PREFIX = "pretrained."
"""The prefix under which the `huggingface` model keeps the transformers model."""
REFERENCE_PREFIX = "reference."
"""The prefix of the frozen reference model for preference tuning."""
SENTENCE_PREFIX = "objective.layers."
"""The prefix of a sentence-transformer's modules after the pooling, each named after its folder."""
LAYOUT_NAME = "layout.json"
FORMAT_VERSION = 1

_LEAST_SLAB_ELEMENTS = 1 << 18

Read = Callable[[str, FlatRange], torch.Tensor]
"""Reads a range of the flattened tensor of that name."""


class Extent(NamedTuple):
    """A range of a named tensor within which some of a view's elements lie."""

    name: str
    span: FlatRange
    is_in_order: bool
    """Whether they fill it, one after another."""


class Join(BaseModel, frozen=True):
    """The concatenation of some views along `dim`, as a contiguous tensor."""

    parts: tuple["View", ...]
    dim: int

    def read(self, span: FlatRange, read: Read) -> torch.Tensor:
        rows = [[part.read(its, read).view(sizes) for part, its, sizes in row] for row in self._overlaps(span)]
        return _cat([_cat(row, self.dim).view(-1) for row in rows])

    def locate(self, span: FlatRange) -> list[Extent]:
        return [extent for row in self._overlaps(span) for part, its, _ in row for extent in part.locate(its)]

    def _overlaps(self, span: FlatRange) -> Iterator[list[tuple["View", FlatRange, Shape]]]:
        """For each box of the span, yield the parts that it crosses, each with the range and the shape of its share."""
        dim = self.dim % len(self.parts[0].shape)

        def along_dim(shape: Shape, size: int) -> Shape:
            return (*shape[:dim], size, *shape[dim + 1 :])

        starts = [0, *accumulate(part.shape[dim] for part in self.parts)]
        for _, box in boxes(span, along_dim(self.parts[0].shape, starts[-1])):
            low, high = box.offsets[dim], box.offsets[dim] + box.sizes[dim]
            row = []
            for index in range(bisect_right(starts, low) - 1, bisect_left(starts, high)):
                first, last = max(low, starts[index]), min(high, starts[index + 1])
                share = Box(along_dim(box.offsets, first - starts[index]), along_dim(box.sizes, last - first))
                row.append((self.parts[index], span_of(share, self.parts[index].shape), share.sizes))
            yield row


class View(BaseModel, frozen=True):
    """The arguments of `as_strided`, for a tensor (by its name) or for a join."""

    base: str | Join
    shape: Shape
    stride: Shape
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor, base: "str | Join") -> "View":
        """Describe a tensor whose storage holds `base`."""
        return View(base=base, shape=tuple(tensor.shape), stride=tensor.stride(), offset=int(tensor.storage_offset()))

    def names(self) -> set[str]:
        """Return the names of the tensors that this view reads."""
        if isinstance(self.base, str):
            return {self.base}
        return {name for part in self.base.parts for name in part.names()}

    def is_flat_range(self) -> bool:
        """Return whether the view is a contiguous range of a named tensor."""
        return isinstance(self.base, str) and self._is_contiguous(self.shape)

    def read(self, span: FlatRange, read: Read) -> torch.Tensor:
        """Return a range of the flattened view."""
        chunks = []
        for its, sizes in self._in_base(span):
            values = read(self.base, its) if isinstance(self.base, str) else self.base.read(its, read)
            chunks.append(values if sizes is None else values.as_strided(sizes, self.stride).reshape(-1).contiguous())
        return _cat(chunks)

    def locate(self, span: FlatRange) -> list[Extent]:
        """Return the ranges that `read` would ask for."""
        extents = []
        for its, sizes in self._in_base(span):
            found = [Extent(self.base, its, True)] if isinstance(self.base, str) else self.base.locate(its)
            extents += found if sizes is None else [extent._replace(is_in_order=False) for extent in found]
        return extents

    def slabs(self, span: FlatRange) -> Iterator[FlatRange]:
        """Cover the span with whole matrices of the view. Within one, a transposed range may come from anywhere."""
        size = math.prod(self.shape[1:] if len(self.shape) > 2 else self.shape) or 1
        size *= ceil_div(_LEAST_SLAB_ELEMENTS, size)
        return cut_range(span.start // size * size, min(ceil_div(span.stop, size) * size, math.prod(self.shape)), size)

    def _in_base(self, span: FlatRange) -> Iterator[tuple[FlatRange, Shape | None]]:
        """Yield the base's ranges that hold the span, each with the shape to pick from it; `None` to take all."""
        if self._is_contiguous(self.shape):
            yield FlatRange(self.offset + span.start, self.offset + span.stop), None
            return
        for _, box in boxes(span, self.shape):
            first = self.offset + sum(index * step for index, step in zip(box.offsets, self.stride, strict=True))
            length = 1 + sum((size - 1) * step for size, step in zip(box.sizes, self.stride, strict=True))
            yield FlatRange(first, first + length), None if self._is_contiguous(box.sizes) else box.sizes

    def _is_contiguous(self, sizes: Shape) -> bool:
        steps = zip(sizes, self.stride, strides(sizes), strict=True)
        return all(size == 1 or step == dense for size, step, dense in steps)


def _cat(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


class ViewReader:
    """Reads views in chunks. It keeps the latest transposed matrix, which each of its chunks would read again."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._latest: tuple[View, FlatRange, torch.Tensor] | None = None

    def fetch(self, view: View, start: int, stop: int) -> torch.Tensor:
        span = FlatRange(start, stop)
        if all(extent.is_in_order for extent in view.locate(span)):
            return view.read(span, self._read)
        chunks = []
        for slab in view.slabs(span):
            if self._latest is None or self._latest[0] is not view or self._latest[1] != slab:
                self._latest = view, slab, view.read(slab, self._read)
            chunks.append(self._latest[2][max(start - slab.start, 0) : stop - slab.start])
        return _cat(chunks)


class Layout(BaseModel):
    format_version: int = FORMAT_VERSION
    shapes: dict[str, Shape]
    """The shapes of the model's tensors in memory."""
    stored: dict[str, View]

    def rearranged(self) -> "Layout | None":
        """Return the layout without the tensors that are stored unchanged, or `None` if all of them are."""
        stored = {
            name: view
            for name, view in self.stored.items()
            if not (view.base == name and view.shape == self.shapes[name] and view.is_flat_range())
        }
        used = {name for view in stored.values() for name in view.names()}
        return Layout(shapes={name: self.shapes[name] for name in sorted(used)}, stored=stored) if stored else None

    def to_stored(self, weights: TensorSource) -> TensorSource:
        """Convert the model's tensors to those of the file, lazily."""
        found = {name: weights.catalog[name].shape for name in weights.catalog.names()}
        if odd := [name for name, shape in self.shapes.items() if found.get(name) != shape]:
            raise CheckpointError(
                f"{weights.origin}: is of another model than the config beside it: it lacks {some_of(odd, 3)}, "
                "or has another shape. Export it to a .safetensors file instead."
            )

        reader = ViewReader(weights.read)
        tensors = {
            name: TensorInfo(view.shape, weights.catalog[min(view.names())].dtype) for name, view in self.stored.items()
        }
        return TensorSource.computed(weights.origin, tensors, lambda name: partial(reader.fetch, self.stored[name]))

    def from_stored(self, weights: TensorSource) -> TensorSource:
        """Invert `to_stored`. A tensor passes through if it is outside the layout, or a sibling part is missing."""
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

        tensors = {
            name: TensorInfo(self.shapes[name], weights.catalog[parts[0]].dtype) for name, parts in holders.items()
        }
        assembler = _Assembler(self.stored, holders, weights)
        assembled = TensorSource.computed(weights.origin, tensors, lambda name: partial(assembler.fetch, name))
        used = {part for parts in holders.values() for part in parts}
        return weights.only(found.keys() - used) | assembled


@dataclass
class _Segment:
    """A range of one of the model's tensors, and the ranges of stored tensors that fill it and no other."""

    span: FlatRange
    sources: list[tuple[str, FlatRange]]
    is_in_order: bool
    """Whether it has one source, of which it is a plain copy."""


class _Assembler:
    """Reads ranges of the model's tensors from the stored ones. `holders` names those that have parts of each."""

    def __init__(self, stored: Mapping[str, View], holders: Mapping[str, list[str]], weights: TensorSource) -> None:
        self._stored = stored
        self._holders = holders
        self._weights = weights
        self._segments: dict[str, list[_Segment]] = {}
        self._latest: tuple[_Segment, torch.Tensor] | None = None

    def fetch(self, name: str, start: int, stop: int) -> torch.Tensor:
        if name not in self._segments:
            self._segments[name] = self._find_segments(name)
        segments = self._segments[name]
        values = torch.zeros(stop - start, dtype=self._weights.catalog[self._holders[name][0]].dtype, device=HOST)
        first = bisect_right(segments, start, key=lambda segment: segment.span.stop)
        last = bisect_left(segments, stop, key=lambda segment: segment.span.start)
        for segment in segments[first:last]:
            target = values[max(segment.span.start - start, 0) : segment.span.stop - start]
            skipped = max(start - segment.span.start, 0)
            if segment.is_in_order:
                ((part, span),) = segment.sources
                wanted = FlatRange(span.start + skipped, span.start + skipped + len(target))
                self._weights.read_into(part, wanted, target)
                continue
            if self._latest is None or self._latest[0] is not segment:
                self._latest = segment, self._scatter(name, segment, values.dtype)
            target.copy_(self._latest[1][skipped : skipped + len(target)])
        return values

    def _find_segments(self, name: str) -> list[_Segment]:
        """Return the tensor's segments, in order."""
        found = []
        for part in self._holders[name]:
            view = self._stored[part]
            for slab in view.slabs(whole(view.shape)):
                extents = view.locate(slab)
                if spans := [extent.span for extent in extents if extent.name == name]:
                    span = FlatRange(min(each.start for each in spans), max(each.stop for each in spans))
                    found.append(_Segment(span, [(part, slab)], len(extents) == 1 and extents[0].is_in_order))

        segments: list[_Segment] = []
        for segment in sorted(found, key=lambda segment: segment.span.start):
            if segments and segment.span.start < (last := segments[-1]).span.stop:
                last.span = FlatRange(last.span.start, max(last.span.stop, segment.span.stop))
                last.sources += segment.sources
                last.is_in_order = False
            else:
                segments.append(segment)
        return segments

    def _scatter(self, name: str, segment: _Segment, dtype: torch.dtype) -> torch.Tensor:
        """Send each element's index through the stored views, which shows where the element went."""

        def indices(tensor: str, span: FlatRange) -> torch.Tensor:
            if tensor != name:
                return torch.full([span.numel], -1, device=HOST)
            return torch.arange(span.start, span.stop, device=HOST) - segment.span.start

        values = torch.zeros(segment.span.numel, dtype=dtype, device=HOST)
        for part, span in segment.sources:
            places = self._stored[part].read(span, indices)
            values[places[places >= 0]] = self._weights.read(part, span, dtype)[places >= 0]
        return values


def as_pretrained(weights: TensorSource, files: Path) -> TensorSource:
    """Arrange a run's weights as `save_pretrained` would. `files` is the run's folder of Hugging Face files."""
    own = weights.under(HUGGINGFACE_PREFIX)
    path = files / LAYOUT_NAME
    if not path.exists():  # transformers also reads the names that it has in memory
        return own
    return parse_record(Layout, read_json(path), path, "layout of weights", FORMAT_VERSION).to_stored(own)
