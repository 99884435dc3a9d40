"""A way to spread a model over ranks, in the terms that the cost model prices."""

from collections.abc import Callable
from dataclasses import dataclass, field


def _one_forward_one_backward(chunks: int, microbatches: int, chunk: int) -> int:
    return min(microbatches, chunks - chunk)


@dataclass(frozen=True, kw_only=True)
class Timetable:
    """What a pipeline's schedule means for its time and memory. The defaults are those of 1F1B."""

    name: str = "1f1b"
    chunks_per_rank: int = 1
    """Chunk k of the model runs on stage k modulo the number of stages, unless `is_folded`."""
    is_folded: bool = False
    """Whether a rank's second chunk is counted from the last stage back, as in a V."""
    bubble: float = 1.0
    """How long a stage idles in a step, as a share of what it would under 1F1B."""
    extra_work: float = 0.0
    """What the schedule adds to a backward pass, as a share of it."""
    in_flight: Callable[[int, int, int], float] = field(default=_one_forward_one_backward, compare=False)
    """From the numbers of stages, of microbatches and of a chunk: how many microbatches' activations it may hold."""
    put_off: Callable[[int, int, int], float] = field(default=lambda *_: 0, compare=False)
    """Of those, how many may wait for their weights' gradients. Recomputation doesn't make them smaller."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The axes are those of `RankMesh`, and multiply to the number of ranks."""

    replicas: int = 1
    shards: int = 1
    stages: int = 1
    context: int = 1
    tensor: int = 1

    shard_optimizer: bool = False
    """Whether the replicas divide the optimizer's states, and send each other the weights that they update."""
    shares_memory: bool = False
    """Whether the replicas of one host add up their gradients through its memory, and not over the link."""

    gathers_units: bool = False
    """Whether each block is gathered for its use and its gradient scattered, as FSDP does even on a single shard."""
    keeps_gathered: bool = False
    """Whether gathered weights stay until the backward pass, which then need not gather them again."""
    is_flat: bool = False
    """Whether a unit's weights are one tensor, which is gathered without being copied."""

    splits_states: bool = False
    """Whether tensor ranks also divide the hidden states between a block's products (sequence parallelism)."""
    splits_head: bool = True
    """Whether tensor ranks divide the head, and its logits."""
    splits_embedding: bool = False
    """Whether they divide the weights before the first block, where those are not also the head's."""

    timetable: Timetable = Timetable()

    @property
    def data_ranks(self) -> int:
        """How many ranks get different rows."""
        return self.replicas * self.shards

    @property
    def size(self) -> int:
        return self.data_ranks * self.stages * self.context * self.tensor


@dataclass(frozen=True)
class Price:
    seconds: float
    """Of a step."""
    memory: float
    """The most bytes that any rank has at one time."""
    microbatches: int = 1
    """The most that a rank runs in a step."""
    cuts: tuple[str, ...] = ()
    """Of a pipeline: the block at which each chunk but the first starts."""
