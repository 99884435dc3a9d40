"""Which part of a whole tensor a piece is: a box, or a range of the flattened tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
        """The index that picks this box from a tensor that holds `outer`."""
        starts = (mine - theirs for mine, theirs in zip(self.offsets, outer.offsets, strict=True))
        return tuple(slice(start, start + size) for start, size in zip(starts, self.sizes, strict=True))

    def _stops(self) -> Iterator[int]:
        return (offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))


Region = Box | FlatRange


def whole(shape: Sequence[int]) -> FlatRange:
    return FlatRange(0, math.prod(shape))


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def even_share(numel: int, rank: int, world_size: int) -> FlatRange:
    """The rank's chunk, as `torch.chunk` cuts: the last ranks may get less, or nothing."""
    chunk = ceil_div(numel, world_size)
    return FlatRange(min(rank * chunk, numel), min((rank + 1) * chunk, numel))


def strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def span_of(region: Region, shape: Shape) -> FlatRange:
    """The shortest range of the flattened tensor that holds the region."""
    if isinstance(region, FlatRange):
        return region
    steps = strides(shape)
    first = sum(offset * step for offset, step in zip(region.offsets, steps, strict=True))
    length = 1 + sum((size - 1) * step for size, step in zip(region.sizes, steps, strict=True))
    return FlatRange(first, first + length if region.numel else first)


def as_flat_range(region: Region, shape: Shape) -> FlatRange | None:
    """The same elements as a range, if they are contiguous."""
    span = span_of(region, shape)
    return span if span.numel == region.numel else None


def boxes(region: Region, shape: Shape) -> Iterator[tuple[int, Box]]:
    """The region as boxes that lie one after another in its data, each with the index where it starts."""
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
