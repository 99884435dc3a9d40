"""How a job is divided among its ranks, and the estimate of what that costs."""

from dataclasses import dataclass

from accel.costs.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class ParallelLayout:
    """What a backend states, and `parallelize` carries out. The axes are those of `RankMesh`."""

    replicas: int = 1
    shards: int = 1
    stages: int = 1
    context: int = 1
    tensor: int = 1
    experts: int = 1
    """How many of the `shards` divide the experts of a mixture, and send each other tokens (expert parallelism)."""

    shard_optimizer: bool = False
    """Whether the replicas shard the optimizer's states and send each other their updated weights (ZeRO-1)."""
    shares_memory: bool = False
    """Whether the replicas of one host reduce their gradients through shared memory instead of the network."""

    gathers_units: bool = False
    """Whether each block is all-gathered for use and its gradient reduce-scattered, as FSDP does even on one shard."""
    keeps_gathered: bool = False
    """Whether gathered weights stay until the backward pass, which then need not gather them again."""
    is_offloaded: bool = False
    """Whether the shards, their gradients and the optimizer's states are in main memory, and not on the device."""
    splits_states: bool = False
    """Whether tensor ranks also divide the hidden states between a block's products (sequence parallelism)."""

    schedule: Schedule = "1f1b"
    split_points: tuple[str, ...] | None = None
    """The module or weight at which each chunk but the first begins; `None` until the planner has chosen."""
    microbatches: int | None = None
    """How many a pipeline should get in a step; `None` until the planner has chosen."""

    @property
    def data_ranks(self) -> int:
        """How many ranks get different rows."""
        return self.replicas * self.shards

    @property
    def size(self) -> int:
        return self.data_ranks * self.stages * self.context * self.tensor

    @property
    def ranks_a_block(self) -> int:
        """How many neighbours communicate within a block. If several do, a pipeline must leave the blocks whole."""
        return self.experts * self.context * self.tensor

    @property
    def is_pipeline(self) -> bool:
        """A pipeline may have a single stage, with no split point."""
        return self.stages > 1 or self.split_points is not None


@dataclass(frozen=True, kw_only=True)
class Layout(ParallelLayout):
    """A layout of one model by one backend, as the cost model needs it."""

    is_flat: bool = False
    """Whether a unit's weights are one tensor, which is gathered without being copied."""
    splits_head: bool = True
    """Whether tensor ranks shard the head, and its logits."""
    splits_embedding: bool = False
    """Whether they shard the weights before the first block, unless those are tied to the head."""


@dataclass(frozen=True)
class CostEstimate:
    seconds: float
    """The time of one step."""
    memory: float
    """The peak bytes of any rank."""
    microbatches: int = 1
    """The most microbatches that a rank runs in a step."""
    cuts: tuple[str, ...] = ()
    """For a pipeline: its split points."""
