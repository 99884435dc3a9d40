"""The time of a step and the memory of a rank, for a layout without stages.

Time is that of the slowest rank: its passes, the collectives that it can't hide behind them, and the update. Memory is
the most, over the moments of a step, of what a rank holds: its weights and the optimizer's states throughout, and
activations, gradients and gathered weights as they come and go.
"""

from dataclasses import dataclass

import numpy as np

from accel.costs.counts import LayerCounts
from accel.costs.layouts import Layout, Price
from accel.costs.network import Circle, Network
from accel.costs.passes import update_seconds
from accel.costs.rates import Rates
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
"""DDP's for its all-reduces, and FairScale's for its scatters."""
_SHARED_BYTES_A_PAIR = 1 << 20
_MOST_SHARED_BYTES = 64 << 20


@dataclass(frozen=True)
class Hardware:
    rates: Rates
    network: Network


@dataclass(frozen=True)
class Situation:
    """All that a price depends on, but for the layout."""

    workload: Workload
    hardware: Hardware
    load: Load
    recompute: bool
    memory_limit: float


def price_without_stages(layout: Layout, situation: Situation) -> Price:
    rank = _Rank(layout, situation)
    return Price(rank.step_seconds(), rank.memory(), situation.load.microbatches)


def optimizer_seconds(situation: Situation, nbytes: np.ndarray | float, tensors: np.ndarray | float) -> np.ndarray:
    """The norm and the update, for that many trainable bytes and tensors."""
    rates = situation.hardware.rates
    moving = update_seconds(2 * nbytes, situation.workload.optimizer_states, 1 / rates.bytes_per_second)
    per_tensor = 0 if rates.is_accelerator else _OPERATIONS_TO_UPDATE_A_TENSOR  # there, one kernel takes them all
    return np.asarray(moving + (_OPERATIONS_A_STEP + per_tensor * tensors) * rates.operation_seconds)


class _Rank:
    def __init__(self, layout: Layout, situation: Situation) -> None:
        self._layout = layout
        self._situation = situation
        self._work = work = situation.workload
        self._load = situation.load
        self._rates = situation.hardware.rates

        network = situation.hardware.network
        self._tensor = network.circle(layout.tensor)
        self._context = network.circle(layout.context, stride=layout.tensor)
        # Ranks that hold the same weights and compute different tokens shard those weights between them.
        self._shards = network.circle(layout.shards * layout.context, stride=layout.tensor)
        self._replicas = network.circle(layout.replicas, stride=layout.size // layout.replicas)

        # Among how many tensor ranks each layer is divided: (layers,)
        self._parts = np.where(work.is_block, layout.tensor, 1)
        self._parts[0] = layout.tensor if layout.splits_embedding else 1
        self._parts[-1] = layout.tensor if layout.splits_head else 1
        self._weights = work.by_layer.nbytes / self._parts
        self._trainable = work.by_layer.trainable_bytes / self._parts

    @property
    def _stays_for_step(self) -> bool:
        """FSDP2 keeps what it keeps gathered from one microbatch to the next. FairScale gathers it anew."""
        return self._layout.keeps_gathered and not self._layout.is_flat and self._load.can_accumulate

    # Time.

    def step_seconds(self) -> float:
        layout = self._layout
        load = self._load
        tokens = load.tokens / layout.context
        forward, backward = self._work.pass_seconds(self._rates, tokens, load.pairs / layout.context, self._parts)
        forward_exchange, backward_exchange = self._exchange_seconds(tokens)
        forward = forward + forward_exchange  # (steps, ranks, microbatches, layers)
        backward = backward + backward_exchange
        if self._situation.recompute:
            again = forward + _OPERATIONS_TO_RECOMPUTE_A_BLOCK * self._rates.operation_seconds * (forward > 0)
            backward = backward + again * (self._work.is_block if self._work.is_block.any() else 1)
        if self._work.has_step_loss and load.microbatches > 1:
            forward = 2 * forward

        if layout.gathers_units:
            passes = self._gathering_seconds(forward, backward)
        else:
            passes = (forward + backward).sum((2, 3)).max(1).mean() + self._averaging_seconds(backward)
        return float(passes + self._update_seconds())

    def _exchange_seconds(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What tensor and context ranks send within each layer, forward and backward. Nothing hides it."""
        layout = self._layout
        most = max(self._work.counts)
        states = tokens[..., None] / most * self._work.counts[most].output * self._work.is_block
        runs = states > 0

        def seconds(sums: int) -> np.ndarray:
            total = np.zeros_like(states)
            if layout.tensor > 1:
                total += self._tensor.seconds("all_reduce", sums * states, sums * runs)
                total += sums * runs * _OPERATIONS_OF_A_COLLECTIVE * self._rates.operation_seconds
            if layout.context > 1:  # queries, keys, values, and what attention gives
                total += self._context.seconds("exchange", 4 * states / layout.tensor, 4 * runs)
                total += self._rates.seconds(nbytes=16 * states, operations=4 * runs * _OPERATIONS_OF_A_COLLECTIVE)
            return total

        backward = seconds(sums=2)
        if layout.splits_states and layout.tensor > 1:  # each rank has kept a slice, and needs the whole again
            kept = tokens[..., None] / most * self._work.counts[most].kept_states * self._work.is_block
            calls = kept / np.maximum(states, 1)
            backward += self._tensor.seconds("gather", kept, calls) + self._rates.seconds(nbytes=2 * kept)
        return seconds(sums=2), backward

    def _averaging_seconds(self, backward: np.ndarray) -> float:
        """What is left of the gradients' all-reduce when the last backward pass ends."""
        layout = self._layout
        if layout.replicas == 1:
            return 0.0
        nbytes = self._trainable.sum()
        circle = self._replicas
        copying = self._rates.seconds(nbytes=2 * nbytes)  # into the buckets
        ranks_per_host = self._situation.hardware.network.ranks_per_host
        if layout.shares_memory and ranks_per_host > 1:
            copying += self._rates.seconds(nbytes=5 * nbytes)
            if not circle.spans_hosts:
                return float(copying)
            circle = Circle(max(layout.replicas // ranks_per_host, 2), circle.links, spans_hosts=True)

        sending = circle.seconds("all_reduce", nbytes, calls=np.ceil(nbytes / _BUCKET_BYTES))
        if not self._rates.is_accelerator and not circle.spans_hosts:  # the cores that would send are computing
            return float(copying + sending)
        # The link starts when the first bucket is full, and the last bucket is full only at the end.
        last_pass = backward.sum(3).max((1, 2)).mean()
        bucket_share = min(_BUCKET_BYTES / nbytes, 1.0)
        return float(copying + max(sending - last_pass * (1 - bucket_share), sending * bucket_share))

    def _gathering_seconds(self, forward: np.ndarray, backward: np.ndarray) -> float:
        """The passes with their gathers and scatters. The ranks wait for each other in every microbatch."""
        layout = self._layout
        work = self._work
        units = work.is_block.sum() + 1
        weights = self._weights.sum()
        trainable = self._trainable.sum()
        gathered_again = 0 if layout.keeps_gathered else self._weights[work.is_block].sum()
        units_again = 0 if layout.keeps_gathered else units - 1

        # The share of the microbatches for which weights are gathered at all.
        gathering = 1 / self._load.microbatches if self._stays_for_step else 1.0
        weights *= gathering

        forward_link = self._shards.seconds("gather", weights, units * gathering)
        backward_link = self._shards.seconds("gather", gathered_again, units_again)
        backward_link += self._shards.seconds("scatter", trainable, units)
        backward_link += self._replicas.seconds("all_reduce", trainable / self._shards.size, units)

        # Gradients are joined and divided. Weights that are not flat are also copied out of the gathered message.
        copied = 2 * trainable + (0 if layout.is_flat else 2 * (weights + gathered_again))
        per_tensor = _OPERATIONS_TO_MOVE_A_FLAT_MEMBER if layout.is_flat else _OPERATIONS_TO_MOVE_A_TENSOR
        moves = 2 + units_again / units
        operations = moves * (units * _OPERATIONS_TO_MOVE_A_UNIT + work.by_layer.tensors.sum() * per_tensor)
        own = self._rates.seconds(nbytes=copied, operations=operations)

        forward = forward.sum(3).max(1)  # (steps, microbatches)
        backward = backward.sum(3).max(1)
        if self._rates.is_accelerator:  # each unit's collective runs beside its neighbour's arithmetic, but the first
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
            others = self._trainable.sum() - self._updated_bytes()
            own = self._rates.seconds(nbytes=3 * others, operations=tensors * _OPERATIONS_OF_A_COLLECTIVE)
            seconds = seconds + own + self._replicas.seconds("broadcast", self._trainable.sum(), tensors)
        # The ranks agree on the step's weight, its loss, and whether to go on.
        everyone = self._situation.hardware.network.circle(layout.size)
        return float(seconds + everyone.seconds("broadcast", 0, calls=3))

    def _updated_bytes(self) -> float:
        """Of the weights for which this rank has the optimizer's states."""
        own = self._trainable.sum() / self._shards.size
        if not self._layout.shard_optimizer:
            return float(own)
        largest = max(weight.nbytes for weight in self._work.weights if weight.is_trainable)  # none is divided
        return float(max(own / self._layout.replicas, largest))

    # Memory.

    def memory(self) -> float:
        counts = self._counts_on_rank()
        lasting = self._weights.sum() / self._shards.size + self._work.optimizer_states * self._updated_bytes()
        passing = self._gathering_memory(counts) if self._layout.gathers_units else self._replica_memory(counts)
        return float(lasting + passing)

    def _counts_on_rank(self) -> LayerCounts:
        layout = self._layout
        counts = self._work.at(self._load.most_tokens / layout.context)
        if layout.tensor == 1:
            return counts
        states_parts = layout.tensor if layout.splits_states else 1
        # The first layer's activations are hidden states, and so is a part of the last one's.
        states = np.where(self._work.is_block, counts.kept_states, np.minimum(counts.kept, 3 * counts.output[0]))
        return counts._replace(
            kept=states / states_parts + (counts.kept - states) / self._parts,
            working=counts.working / self._parts + counts.output * (self._parts > 1),
            output=counts.output / states_parts,
        )

    def _gradients_by_then(self) -> np.ndarray:
        """For each layer, the bytes of the weights that have a gradient when its backward pass runs."""
        if self._load.can_accumulate:
            return np.full(self._work.num_layers, self._trainable.sum())
        later = self._trainable[::-1].cumsum()[::-1] - self._trainable
        # A block's gradients come one by one, as its activations go. A tied weight's is in `working` until the end.
        return np.asarray(np.maximum(later - self._work.by_layer.tied_bytes[-1] / self._parts[-1], 0))

    def _replica_memory(self, counts: LayerCounts) -> float:
        in_use = counts.in_use(self._situation.recompute)
        all_gradients = self._trainable.sum()
        if self._layout.replicas == 1:
            return float(max((in_use + self._gradients_by_then()).max(), all_gradients))
        # The buckets always stand. Gradients move into them only in a step's last microbatch.
        gradients = all_gradients * (2 if self._load.can_accumulate else 1)
        on_host = min(self._situation.hardware.network.ranks_per_host, self._layout.replicas)
        shared = min(on_host**2 * _SHARED_BYTES_A_PAIR, _MOST_SHARED_BYTES) if on_host > 1 else 0
        return float(in_use.max() + gradients + shared * self._layout.shares_memory)

    def _gathering_memory(self, counts: LayerCounts) -> float:
        layout = self._layout
        is_block = self._work.is_block
        recompute = self._situation.recompute
        shards = self._shards.size
        block_weights = self._weights * is_block
        block_gradients = self._trainable * is_block
        own_weights = self._weights[~is_block].sum()  # the model's own unit stays gathered
        own_gradients = self._trainable[~is_block].sum()

        # Beside a block, the one before it is gathered ahead.
        gathered = block_weights.cumsum() if layout.keeps_gathered else block_weights + np.roll(block_weights, 1)
        gathered = own_weights + (block_weights.sum() if self._stays_for_step else gathered)
        head_gradients = (self._trainable[-1] - self._work.by_layer.tied_bytes[-1] / self._parts[-1]) * is_block
        standing = gathered + head_gradients + self._gradients_by_then() / shards

        # Gradients are joined for their scatter, and Gloo makes one more copy.
        copies = 2 if self._rates.is_accelerator else 3
        last_message = np.roll(block_gradients, -1)
        computing = counts.in_use(recompute) + last_message * (not layout.is_flat)
        held = counts.held(recompute)
        scattering = held.cumsum() - held + counts.working * is_block + copies * block_gradients
        scattering -= block_weights * (not self._stays_for_step)
        at_the_end = self._trainable.sum() / shards + max(copies * own_gradients, own_weights + 2 * own_gradients)
        return float(max((standing + np.maximum(computing, scattering)).max(), at_the_end))
