"""Which ranks hold which elements of a parameter, and how its gradient is scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from accel.checkpoint.tensors import Box, FlatRange, Region, as_flat_range, even_share
from accel.parallel.rank_mesh import Axis, RankMesh


@dataclass(frozen=True, kw_only=True)
class Ownership:
    """A parameter is first *cut* into parts that ranks compute with. FSDP then *shards* each part, to store it."""

    cut_among: tuple[Axis, ...] = ()
    cut_dimension: int = 0
    sharded_among: tuple[Axis, ...] = ("shards", "context")
    """Ranks that split a row average their gradients as those with different rows do, so FSDP shards over both."""
    shard_dimension: int = 0

    def region(self, shape: Sequence[int], mesh: RankMesh) -> Region:
        """Return this rank's elements of a parameter of that shape."""
        offsets = [0] * len(shape)
        sizes = list(shape)
        for axes, dimension in (self.cut_among, self.cut_dimension), (self.sharded_among, self.shard_dimension):
            part = even_share(sizes[dimension], mesh.index(*axes), mesh.count(*axes))
            offsets[dimension] += part.start
            sizes[dimension] = part.numel
        box = Box(tuple(offsets), tuple(sizes))
        return (as_flat_range(box, tuple(shape)) or box) if box.numel else FlatRange(0, 0)

    def is_copy(self, mesh: RankMesh) -> bool:
        """Return whether an earlier rank of this replica and stage holds the same elements."""
        return "tensor" not in self.cut_among and mesh.index("tensor") > 0

    def gradient_scale(self, mesh: RankMesh) -> float:
        """Return the factor that makes FSDP's mean one over all ranks with different rows.

        An expert's gradient is already a sum over the rows of the ranks that send it their tokens.
        """
        return 1 / mesh.experts if "experts" in self.cut_among else 1.0

    def for_experts(self, shape: Sequence[int], mesh: RankMesh) -> "Ownership":
        """Shard each expert's rows if the experts don't divide evenly: FSDP would pad every shard to whole experts."""
        shards = mesh.count(*self.sharded_among)
        experts = shape[0] // mesh.count(*self.cut_among)
        has_even_rows = len(shape) > 1 and shape[1] % shards == 0 and self.cut_dimension == 0
        return replace(self, shard_dimension=1) if experts % shards and has_even_rows else self
