"""Estimating step time and peak memory for a layout without pipeline stages.

Time is that of the slowest rank: its passes, the collectives that don't overlap with them, and the optimizer step.
Memory is a rank's peak over the step: its weights and the optimizer's states throughout, and activations, gradients and
all-gathered weights as they come and go. A step that samples generates first, while it has no gradients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from accel.common.flops import Rates, default_rates
from accel.costs.counts import LayerCounts
from accel.costs.generation import Wave, gathers_whole
from accel.costs.layouts import CostEstimate, Layout
from accel.costs.network import DEFAULT_LINK, Network, Ring
from accel.costs.workload import Load, Workload

# What the libraries' own Python costs, in units of `Rates.operation_seconds`.
_OPERATIONS_A_STEP = 200
_OPERATIONS_TO_UPDATE_A_TENSOR = 6
_OPERATIONS_TO_RECOMPUTE_A_BLOCK = 60
_OPERATIONS_TO_MOVE_A_UNIT = 60
_OPERATIONS_TO_MOVE_A_TENSOR = 6
_OPERATIONS_TO_MOVE_A_FLAT_MEMBER = 2
_OPERATIONS_OF_A_COLLECTIVE = 30

_BUCKET_BYTES = 25 << 20
"""The bucket size of DDP's all-reduces, and of FairScale's reduce-scatters."""
_SHARED_BYTES_A_PAIR = 1 << 20
_MAX_SHARED_BYTES = 64 << 20
_EXPERT_IMBALANCE = 1.25
"""The tokens that come to the busiest expert-parallel rank, over the mean. It depends on the router's weights."""
_WORKSPACES = 128 << 20
"""What cuBLAS and other libraries keep on a device."""


@dataclass(frozen=True)
class Hardware:
    rates: Rates
    network: Network

    @staticmethod
    def typical(is_accelerator: bool, ranks_per_host: int) -> "Hardware":
        """Return hardware that is enough to estimate memory."""
        network = Network.of_link(DEFAULT_LINK, ranks_per_host, True, is_accelerator)
        return Hardware(default_rates(is_accelerator), network)

    @property
    def workspace_bytes(self) -> int:
        return _WORKSPACES * self.rates.is_accelerator


@dataclass(frozen=True)
class CostContext:
    """The inputs of a cost estimate, other than the layout."""

    workload: Workload
    hardware: Hardware
    load: Load
    recompute: bool
    memory_limit: float


def optimizer_seconds(situation: CostContext, nbytes: np.ndarray | float, tensors: np.ndarray | float) -> np.ndarray:
    """Estimate the time of the gradient norm and the update, for that many trainable bytes and tensors."""
    rates = situation.hardware.rates
    # The gradient is read twice, and the weight and each state are read and written.
    moving = rates.seconds(nbytes=2 * nbytes * (2 + situation.workload.optimizer_states))
    per_tensor = 0 if rates.is_accelerator else _OPERATIONS_TO_UPDATE_A_TENSOR  # there, one kernel takes them all
    return np.asarray(moving + (_OPERATIONS_A_STEP + per_tensor * tensors) * rates.operation_seconds)


class RankCosts:
    """The time and memory of a rank that runs all layers. A pipeline's stage takes the figures of its own layers."""

    def __init__(self, layout: Layout, situation: CostContext) -> None:
        self._layout = layout
        self._situation = situation
        self._work = work = situation.workload
        self._load = situation.load
        self._rates = situation.hardware.rates

        network = situation.hardware.network
        self._tensor = network.ring(layout.tensor)
        self._context = network.ring(layout.context, stride=layout.tensor)
        # Ranks that hold the same weights and compute different tokens shard those weights between them.
        # Other stages' ranks lie between those of a stage's shards, unless these are all expert-parallel.
        stages = layout.stages if layout.shards > layout.experts else 1
        stages_on_host = min(stages, max(network.ranks_per_host // layout.ranks_a_block, 1))
        self.shards = network.ring(layout.shards * layout.context, stride=stages_on_host * layout.tensor)
        # Expert-parallel ranks, with their tensor-parallel ones, send each other tokens. The rest shard their experts.
        self._experts = network.ring(layout.experts * layout.tensor, stride=layout.context)
        expert_stride = layout.tensor * (stages * layout.experts if layout.shards > layout.experts else 1)
        self._expert_shards = network.ring(self.shards.size // layout.experts, stride=expert_stride)
        self.replicas = network.ring(layout.replicas, stride=layout.size // layout.replicas)

        # The number of tensor ranks over which each layer is sharded: (layers,)
        self.parts = np.where(work.is_block, layout.tensor, 1)
        self.parts[0] = layout.tensor if layout.splits_embedding else 1
        self.parts[-1] = layout.tensor if layout.splits_head else 1
        self.weights = work.by_layer.nbytes / self.parts
        self.trainable = work.by_layer.trainable_bytes / self.parts

        # The part of those that expert parallelism divides, and what FSDP then gathers of each layer: (layers,)
        self._expert_weights = work.by_layer.expert_bytes / self.parts * (layout.experts > 1)
        self._trainable_experts = work.by_layer.trainable_expert_bytes / self.parts * (layout.experts > 1)
        self._routes = self._expert_weights > 0
        self.gathered = self.weights - self._expert_weights * (1 - 1 / layout.experts)
        self.gathered_trainable = self.trainable - self._trainable_experts * (1 - 1 / layout.experts)
        self._elsewhere = 1 - self.gathered / np.maximum(self.weights, 1) if layout.experts > 1 else 0.0
        """The share of each layer's weights that only other expert-parallel ranks compute with."""

    @property
    def _stays_for_step(self) -> bool:
        """Whether weights stay gathered between microbatches. FSDP2 can keep them; FairScale gathers them again."""
        return self._layout.keeps_gathered and not self._layout.is_flat and self._load.can_accumulate

    @property
    def _routed_share(self) -> np.ndarray:
        """For each layer, the bytes of the rows that come to a rank's experts, as a multiple of the layer's output."""
        return np.asarray(self._routes * self._work.first.routed_share * _EXPERT_IMBALANCE / self._layout.tensor)

    def estimate(self) -> CostEstimate:
        return CostEstimate(self._step_seconds(), self.memory(), self._load.microbatches)

    # Time.

    def pass_seconds(self) -> tuple[np.ndarray, np.ndarray]:
        """Estimate the forward and backward seconds, without FSDP: both (steps, data ranks, microbatches, layers)."""
        layout = self._layout
        load = self._load
        tokens = load.tokens / layout.context
        forward, backward = self._work.pass_seconds(
            self._rates, tokens, load.pairs / layout.context, self.parts, self._elsewhere
        )
        forward_exchange, backward_exchange = self._exchange_seconds(tokens)
        forward = forward + forward_exchange  # (steps, ranks, microbatches, layers)
        backward = backward + backward_exchange
        if self._situation.recompute:
            again = forward + _OPERATIONS_TO_RECOMPUTE_A_BLOCK * self._rates.operation_seconds * (forward > 0)
            backward = backward + again * (self._work.is_block if self._work.is_block.any() else 1)
        if self._work.has_step_loss and load.microbatches > 1:
            forward = 2 * forward
        return forward, backward

    def _step_seconds(self) -> float:
        layout = self._layout
        forward, backward = self.pass_seconds()
        if layout.gathers_units:
            passes = self._gathering_seconds(forward, backward)
        else:
            passes = (forward + backward).sum((2, 3)).max(1).mean() + self._averaging_seconds(backward)
        return float(self.generation_seconds() + passes + self._update_seconds())

    def _exchange_seconds(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Estimate each layer's tensor-, context- and expert-parallel messages, forward and backward. None overlaps."""
        layout = self._layout
        most = self._work.sizes[-1]
        states = tokens[..., None] / most * self._work.at(most).output * self._work.is_block
        runs = states > 0

        def seconds(sums: int) -> np.ndarray:
            total = np.zeros_like(states)
            if layout.tensor > 1:
                total += self._tensor.seconds("all_reduce", sums * states, sums * runs)
                total += sums * runs * _OPERATIONS_OF_A_COLLECTIVE * self._rates.operation_seconds
            if layout.context > 1:  # queries, keys, values, and what attention gives
                total += self._context.seconds("exchange", 4 * states / layout.tensor, 4 * runs)
                total += self._rates.seconds(nbytes=16 * states, operations=4 * runs * _OPERATIONS_OF_A_COLLECTIVE)
            if layout.experts > 1:  # the counts, the rows, and the results
                rows = states * self._routed_share
                calls = 3 * runs * self._routes
                total += self._experts.seconds("exchange", 2 * rows, calls)
                total += self._rates.seconds(nbytes=8 * rows, operations=calls * _OPERATIONS_OF_A_COLLECTIVE)
            return total

        backward = seconds(sums=2)
        if layout.splits_states and layout.tensor > 1:  # each rank has kept a slice, and needs the whole again
            kept = tokens[..., None] / most * self._work.at(most).kept_states * self._work.is_block
            calls = kept / np.maximum(states, 1)
            backward += self._tensor.seconds("gather", kept, calls) + self._rates.seconds(nbytes=2 * kept)
        return seconds(sums=2), backward

    def _averaging_seconds(self, backward: np.ndarray) -> float:
        """Estimate the part of the gradient all-reduce that doesn't overlap with the last backward pass."""
        layout = self._layout
        if layout.replicas == 1:
            return 0.0
        nbytes = self.trainable.sum()
        ring = self.replicas
        copying = self._rates.seconds(nbytes=2 * nbytes)  # into the buckets
        ranks_per_host = self._situation.hardware.network.ranks_per_host
        if layout.shares_memory and ranks_per_host > 1:
            copying += self._rates.seconds(nbytes=5 * nbytes)
            if not ring.spans_hosts:
                return float(copying)
            ring = Ring(max(layout.replicas // ranks_per_host, 2), ring.links, spans_hosts=True)

        sending = ring.seconds("all_reduce", nbytes, calls=np.ceil(nbytes / _BUCKET_BYTES))
        if not self._rates.is_accelerator and not ring.spans_hosts:  # the cores that would send are computing
            return float(copying + sending)
        # The link starts when the first bucket is full, and the last bucket is full only at the end.
        last_pass = backward.sum(3).max((1, 2)).mean()
        bucket_share = min(_BUCKET_BYTES / nbytes, 1.0)
        return float(copying + max(sending - last_pass * (1 - bucket_share), sending * bucket_share))

    def sharding_seconds(self, kind: Literal["gather", "scatter"]) -> np.ndarray:
        """Estimate the transfer of each layer's all-gather, or its gradient's reduce-scatter: (layers,)."""
        is_gather = kind == "gather"
        experts = self._expert_weights if is_gather else self._trainable_experts
        others = (self.weights if is_gather else self.trainable) - experts
        of_experts = self._expert_shards.seconds(kind, experts / self._layout.experts, experts > 0)
        return np.asarray(self.shards.seconds(kind, others, self._calls) + of_experts)

    @property
    def _calls(self) -> np.ndarray:
        """For each layer, its share of a collective: each block has one, and all the other layers have one together."""
        is_block = self._work.is_block
        return np.where(is_block, 1, 1 / max(int((~is_block).sum()), 1))

    def _gathering_seconds(self, forward: np.ndarray, backward: np.ndarray) -> float:
        """Estimate the passes with their all-gathers and reduce-scatters. Ranks synchronize in every microbatch."""
        layout = self._layout
        work = self._work
        units = work.is_block.sum() + 1
        weights = self.gathered.sum()
        trainable = self.gathered_trainable.sum()
        gathered_again = 0 if layout.keeps_gathered else self.gathered[work.is_block].sum()
        units_again = 0 if layout.keeps_gathered else units - 1

        # The share of the microbatches for which weights are gathered at all.
        gathering = 1 / self._load.microbatches if self._stays_for_step else 1.0
        weights *= gathering

        gathers = self.sharding_seconds("gather")
        forward_link = gathers.sum() * gathering
        backward_link = 0 if layout.keeps_gathered else gathers[work.is_block].sum()
        backward_link += self.sharding_seconds("scatter").sum()
        backward_link += self.replicas.seconds("all_reduce", self.trainable.sum() / self.shards.size, units)

        # Gradients are joined and divided. Weights that are not flat are also copied out of the gathered message.
        copied = 2 * trainable + (0 if layout.is_flat else 2 * (weights + gathered_again))
        per_tensor = _OPERATIONS_TO_MOVE_A_FLAT_MEMBER if layout.is_flat else _OPERATIONS_TO_MOVE_A_TENSOR
        moves = 2 + units_again / units
        all_units = units + self._routes.sum()
        operations = moves * (all_units * _OPERATIONS_TO_MOVE_A_UNIT + work.by_layer.tensors.sum() * per_tensor)
        own = self._rates.seconds(nbytes=copied, operations=operations)

        forward = forward.sum(3).max(1)  # (steps, microbatches)
        backward = backward.sum(3).max(1)
        if self._rates.is_accelerator:  # each unit's collective but the first overlaps with its neighbour's compute
            rounds = np.maximum(forward, forward_link) + np.maximum(backward, backward_link)
            rounds += (np.minimum(forward, forward_link) + np.minimum(backward, backward_link)) / units
        else:
            rounds = forward + backward + forward_link + backward_link
        return float(((rounds + own) * (forward > 0)).sum(1).mean())

    def _update_seconds(self) -> float:
        layout = self._layout
        tensors = self._work.by_layer.trainable_tensors.sum()
        if layout.gathers_units:
            tensors = self._work.num_layers if layout.is_flat else 3 * tensors  # a DTensor's operations are slow
        seconds = optimizer_seconds(self._situation, self._updated_bytes(), tensors)
        if layout.shard_optimizer:
            # Each tensor is sent by itself, and every rank still takes the norm of all gradients and clips them.
            others = self.trainable.sum() - self._updated_bytes()
            own = self._rates.seconds(nbytes=3 * others, operations=tensors * _OPERATIONS_OF_A_COLLECTIVE)
            seconds = seconds + own + self.replicas.seconds("broadcast", self.trainable.sum(), tensors)
        # The ranks agree on the step's weight, its loss, and whether to go on.
        everyone = self._situation.hardware.network.ring(layout.size)
        return float(seconds + everyone.seconds("broadcast", 0, calls=3))

    def _updated_bytes(self) -> float:
        """Return the bytes of the weights for which this rank has the optimizer's states."""
        own = self.trainable.sum() / self.shards.size
        if not self._layout.shard_optimizer:
            return float(own)
        largest = max(weight.nbytes for weight in self._work.weights if weight.is_trainable)  # none is divided
        return float(max(own / self._layout.replicas, largest))

    # Memory.

    def memory(self) -> float:
        counts = self.counts()
        lasting = self.weights.sum() / self.shards.size + self._work.optimizer_states * self._updated_bytes()
        lasting = lasting * (not self._layout.is_offloaded) + self._situation.hardware.workspace_bytes
        passing = self._gathering_memory(counts) if self._layout.gathers_units else self._replica_memory(counts)
        has_buckets = self._layout.replicas > 1 and not self._layout.gathers_units
        generating = self.generation_memory() + self.trainable.sum() * has_buckets if self._work.generation else 0
        return float(lasting + self._work.scoring_bytes + max(passing, generating))

    def counts(self) -> LayerCounts:
        layout = self._layout
        counts = self._work.at(self._load.most_tokens / layout.context)
        if layout.experts > 1:
            counts = self._with_own_experts(counts)
        if layout.tensor == 1:
            return counts
        states_parts = layout.tensor if layout.splits_states else 1
        # The first layer's activations are hidden states, and so is a part of the last one's.
        states = np.where(self._work.is_block, counts.kept_states, np.minimum(counts.kept, 3 * counts.output[0]))
        return counts._replace(
            kept=states / states_parts + (counts.kept - states) / self.parts,
            working=counts.working / self.parts + counts.output * (self.parts > 1),
            output=counts.output / states_parts,
        )

    def _with_own_experts(self, counts: LayerCounts) -> LayerCounts:
        """Drop the copies and gradients of other ranks' experts, and add room for the rows that come instead."""
        fixed = self._work.at(0)  # what doesn't grow with the tokens is of the size of the weights
        kept = counts.kept - fixed.kept * self._elsewhere
        more_rows = np.maximum(counts.kept - fixed.kept, 0) * self._routes * (_EXPERT_IMBALANCE - 1)
        # A peak is either at the weights' gradients or at the activations', and only the first gets smaller.
        working = np.maximum(counts.working - fixed.working * self._elsewhere, np.minimum(counts.working, kept))
        messages = 2 * counts.output * self._routed_share * self._layout.tensor  # `counts` divides it again
        return counts._replace(kept=kept + more_rows, working=working + messages)

    def _gradients_by_then(self) -> np.ndarray:
        """For each layer, the bytes of the weights that have a gradient when its backward pass runs."""
        if self._load.can_accumulate:
            return np.full(self._work.num_layers, self.trainable.sum())
        later = self.trainable[::-1].cumsum()[::-1] - self.trainable
        # A block's gradients come one by one, as its activations go. A tied weight's is in `working` until the end.
        return np.asarray(np.maximum(later - self._work.by_layer.tied_bytes[-1] / self.parts[-1], 0))

    def _replica_memory(self, counts: LayerCounts) -> float:
        in_use = counts.in_use(self._situation.recompute)
        all_gradients = self.trainable.sum()
        if self._layout.replicas == 1:
            return float(max((in_use + self._gradients_by_then()).max(), all_gradients))
        # The buckets are always allocated. On the CPU, gradients move into them only in a step's last microbatch.
        gradients = all_gradients * (2 if self._load.can_accumulate and not self._rates.is_accelerator else 1)
        on_host = min(self._situation.hardware.network.ranks_per_host, self._layout.replicas)
        shared = min(on_host**2 * _SHARED_BYTES_A_PAIR, _MAX_SHARED_BYTES) if on_host > 1 else 0
        return float(in_use.max() + gradients + shared * self._layout.shares_memory)

    def _gathering_memory(self, counts: LayerCounts) -> float:
        layout = self._layout
        is_block = self._work.is_block
        recompute = self._situation.recompute
        shards = np.inf if layout.is_offloaded else self.shards.size  # the share of the gradients on the device
        block_weights = self.gathered * is_block
        block_gradients = self.gathered_trainable * is_block
        own_weights = self.gathered[~is_block].sum()  # the model's own unit stays gathered
        own_gradients = self.gathered_trainable[~is_block].sum()

        # The block before the running one is prefetched.
        gathered = block_weights.cumsum() if layout.keeps_gathered else block_weights + np.roll(block_weights, 1)
        gathered = own_weights + (block_weights.sum() if self._stays_for_step else gathered)
        head_gradients = (self.trainable[-1] - self._work.by_layer.tied_bytes[-1] / self.parts[-1]) * is_block
        standing = gathered + head_gradients + self._gradients_by_then() / shards

        # Gradients are concatenated for their reduce-scatter, and Gloo makes one more copy.
        copies = 2 if self._rates.is_accelerator else 3
        last_message = np.roll(block_gradients, -1)
        computing = counts.in_use(recompute) + last_message * (not layout.is_flat)
        held = counts.held(recompute)
        scattering = held.cumsum() - held + counts.working * is_block + copies * block_gradients
        scattering -= block_weights * (not self._stays_for_step)
        at_the_end = self.trainable.sum() / shards + max(copies * own_gradients, own_weights + 2 * own_gradients)
        return float(max((standing + np.maximum(computing, scattering)).max(), at_the_end))

    # Generation.

    @property
    def _is_divided(self) -> bool:
        return self._layout.gathers_units or self._layout.size > self._layout.replicas

    @property
    def _generating_bytes(self) -> float:
        """The size of the weights that generation uses."""
        assert self._work.generation is not None
        return float(self._work.by_layer.nbytes.sum() - self._work.generation.unused_bytes)

    @cached_property
    def _generates_whole(self) -> bool:
        """Whether each rank generates alone, with all weights."""
        generation, hardware = self._work.generation, self._situation.hardware
        assert generation is not None
        sharing_ranks = 1 if hardware.rates.is_accelerator else min(hardware.network.ranks_per_host, self._layout.size)
        return not self._is_divided or gathers_whole(self._generating_bytes, generation.device_memory / sharing_ranks)

    @cached_property
    def _wave(self) -> Wave:
        assert self._work.generation is not None
        ranks = self._layout.size if self._generates_whole else self._layout.data_ranks
        return self._work.generation.wave(ranks, self._load.wave_tokens)

    def generation_memory(self, block_share: np.ndarray | float = 1.0) -> np.ndarray | float:
        """Estimate the peak of generation above the rank's own state. A stage has `block_share` of the blocks."""
        work = self._work
        assert work.generation is not None
        passing = work.wave_bytes(self._wave)
        if self._generates_whole:
            weights = self._generating_bytes * self._is_divided
            casts = work.by_layer.trainable_bytes.sum() * work.generation.cast_share
            return float(weights + casts + self._wave.cache + passing)
        blocks = self.gathered * work.is_block
        gathered = (blocks.sum() * block_share if self._layout.keeps_gathered else 2 * blocks.max()) + blocks.max()
        gathered += self.gathered[~work.is_block].sum()
        cache = self._wave.cache * block_share / self._layout.tensor
        return np.asarray(gathered * self._layout.gathers_units + cache + passing)

    def generation_seconds(self) -> float:
        """Estimate the passes over the prompts, and one for each new token. Stages run theirs one after the other."""
        if (generation := self._work.generation) is None:
            return 0.0
        wave = self._wave
        rows = wave.rows
        prompt_tokens = generation.prompt_tokens * rows / (generation.samples if generation.shares_prompts else 1)
        tokens = np.array([wave.prefilled, rows], float)  # of each kind of pass
        passes = np.array([prompt_tokens / wave.prefilled, generation.new_tokens - 1])
        pairs = tokens * (generation.prompt_tokens + np.array([0, generation.new_tokens / 2]))

        parts = 1 if self._generates_whole else self.parts
        seconds = self._work.pass_seconds(self._rates, tokens, pairs, parts)[0].sum(1)
        seconds[1] += self._rates.seconds(nbytes=wave.cache / np.max(parts) / 2 + 2 * wave.sampler)
        if self._generates_whole:
            everyone = self._situation.hardware.network.ring(self._layout.size // self._layout.replicas)
            gathering = everyone.seconds("gather", self._generating_bytes, self._work.by_layer.tensors.sum())
            return float(wave.count * passes @ seconds + gathering)
        seconds += self._exchange_seconds(tokens)[0].sum(1)
        seconds += self.sharding_seconds("gather").sum() * self._layout.gathers_units
        return float(wave.count * passes @ seconds)
