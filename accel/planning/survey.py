"""Profiling a job without running it: a sample of its sequence lengths, and its model's workload."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.common import devices
from accel.common.arithmetic import ceil_div
from accel.common.randomness import seeded
from accel.costs.counts import PassCounts, count_pass, with_distinct_prefixes
from accel.costs.generation import Generation, wave_tokens
from accel.costs.memory import USABLE_SHARE, usable_memory
from accel.costs.workload import Load, Workload
from accel.data.batching.costs import GATHERING_OVERHEAD, Packing, rounded_length, rounded_total
from accel.data.batching.padded import BatchPartitioner
from accel.data.batching.partition import MicrobatchPlanner
from accel.data.batching.prefix_tree import batch_tokens
from accel.data.collation import Batch, Instance
from accel.data.loader import DataLoader
from accel.data.microbatches import as_packed, default_loss_weight, packing_of
from accel.data.order import Position, Rows
from accel.model import Model
from accel.parallel.options import TrainingOptions
from accel.transforms.patching import find_blocks

_MOST_SAMPLED_STEPS = 8
_MOST_SAMPLED_ROWS = 2048
_ROWS_SEARCHED_FOR_PREFIXES = 32

_Microbatch = tuple[float, float]
"""A microbatch's number of tokens, and its number of (query, key) pairs in attention."""

_MOST_COUNTED_TOKENS = 16_384
"""Beyond this many tokens all costs grow linearly, a chunked head's memory too."""
_ROWS_SEARCHED_FOR_TARGETS = 16
_ROOM_FOR_LARGER_STEPS = 1.1

_COPIES_OF_LOGITS = 6
"""That choosing a token holds at once, in float32. Sorting them for `top_p` takes as many again."""
_SMALLEST_HEAD = 64
_USUAL_DEVICE_MEMORY = 80 << 30


# Sampling sequence lengths, and simulating the microbatches that they make under any layout.


@dataclass(frozen=True)
class Sizing:
    """The loader's two limits on a microbatch."""

    batch_size: int | None = None
    max_tokens: int | None = None


@dataclass(frozen=True)
class Batching:
    """The inputs of load balancing that depend on the layout."""

    ranks: int
    sizing: Sizing
    overhead: float
    lockstep: bool


@dataclass(frozen=True, eq=False)
class RowSample:
    steps: list[list[int]]
    """The lengths of the rows of the run's first steps."""
    step_rows: int
    longest: int
    """The longest row's length in all the data, as far as that is known."""
    packing: Packing = field(default_factory=Packing)
    shared_prefix: float = 0.0
    """The tokens that prefix sharing saves a packed row, on average."""
    balance: bool = True
    rounds_lengths: bool = False

    @staticmethod
    def of(loader: DataLoader, packing: Packing, is_on_host: bool) -> "RowSample":
        step_rows = loader.settings.global_batch_size or 1
        count = max(min(_MOST_SAMPLED_STEPS, _MOST_SAMPLED_ROWS // step_rows), 1)
        steps = list(itertools.islice(loader.row_order.cycle(Position()), count))
        # An epoch's last step may be short.
        lengths = [list(step.lengths) for step in steps if len(step.lengths) == len(steps[0].lengths)]
        return RowSample(
            steps=lengths,
            step_rows=step_rows,
            longest=max(loader.longest_length(), *map(max, lengths)),
            packing=packing,
            shared_prefix=_shared_prefix(loader, steps[0], packing),
            balance=loader.settings.balance,
            rounds_lengths=not is_on_host and loader.settings.balance,
        )

    @property
    def is_uniform(self) -> bool:
        """Whether a microbatch's tokens are in proportion to its rows."""
        return not self.shared_prefix and all(min(step) == self.longest for step in self.steps)

    def share(self, ranks: int) -> int:
        """Return how many of a step's rows each of that many ranks gets."""
        return ceil_div(min(self.step_rows, len(self.steps[0])), ranks)

    def sizings(self, ranks: int, by_rows: bool) -> Iterator[Sizing]:
        """Yield limits from one row to a rank's whole batch, about halving the number of microbatches each time."""
        share = self.share(ranks)
        counts = {*(2**power for power in range(share.bit_length())), 3, share}
        rows = sorted({ceil_div(share, count) for count in counts})
        if by_rows or self.is_uniform:
            return (Sizing(batch_size=size) for size in rows)
        enough = self.enough_tokens(ranks)
        return (Sizing(max_tokens=size) for size in sorted({min(size * self._padded_longest, enough) for size in rows}))

    def enough_tokens(self, ranks: int) -> int:
        """Return a limit under which hardly any step needs more microbatches than without one."""
        unlimited = self.load(Batching(ranks, Sizing(), GATHERING_OVERHEAD, lockstep=True))
        usual = rounded_total(int(unlimited.tokens.max() * _ROOM_FOR_LARGER_STEPS))
        return min(max(usual, self._padded_longest), unlimited.most_tokens)

    def load(self, batching: Batching) -> Load:
        partitions = [self._partition(lengths, batching) for lengths in self.steps]
        most = max(len(rank_batch) for partition in partitions for rank_batch in partition)
        table = np.zeros((2, len(partitions), batching.ranks, most))
        for step, partition in enumerate(partitions):
            for rank, rank_batch in enumerate(partition):
                table[:, step, rank, : len(rank_batch)] = np.array(rank_batch).reshape(-1, 2).T

        # Memory is planned for the worst step that the data could make, and not for the worst that was sampled.
        sizing = batching.sizing
        share = self.share(batching.ranks)
        most_tokens = min(sizing.batch_size or share, share) * self._padded_longest
        if sizing.max_tokens:
            most_tokens = min(most_tokens, max(sizing.max_tokens, self._padded_longest))
        if self.is_uniform:
            most_tokens -= most_tokens % self._padded_longest
        # Padded rows of unequal lengths are split up to save padding, and packed ones only to keep to a limit.
        takes_all = sizing.batch_size is None and most_tokens >= share * self.longest
        stays_whole = self.is_uniform or (self.packing.joins_rows and takes_all)
        by_rows = ceil_div(share, sizing.batch_size or share)
        by_tokens = ceil_div(share, most_tokens // self._padded_longest)
        can_accumulate = most > 1 or not stays_whole
        return Load(table[0], table[1], most_tokens, can_accumulate, by_rows, by_tokens, self.wave_tokens(sizing))

    def wave_tokens(self, sizing: Sizing) -> int:
        return wave_tokens(sizing.batch_size or self.step_rows, sizing.max_tokens, self.longest)

    @property
    def _padded_longest(self) -> int:
        return rounded_total(self.longest) if self.packing.joins_rows and self.rounds_lengths else self.longest

    def _partition(self, lengths: list[int], batching: Batching) -> list[list[_Microbatch]]:
        """Partition a step's rows, and return each rank's microbatches."""
        if self.packing.joins_rows:
            return self._partition_packed(lengths, batching)
        partitioner = BatchPartitioner(
            batching.ranks,
            batching.sizing.batch_size or self.step_rows,
            overhead=batching.overhead,
            lockstep=batching.lockstep,
            balance=self.balance,
            repeat_shapes=self.rounds_lengths,
            max_tokens=batching.sizing.max_tokens,
        )

        def padded(rows: list[int]) -> _Microbatch:
            length = max(lengths[row] for row in rows)
            if self.rounds_lengths:
                length = min(rounded_length(length), self.longest)
            return len(rows) * length, len(rows) * length**2

        return [list(map(padded, rank_batch)) for rank_batch in partitioner.partition(lengths)]

    def _partition_packed(self, lengths: list[int], batching: Batching) -> list[list[_Microbatch]]:
        """Pack the rows into the fewest even bins within the limits. The loader's own search would be too slow here."""
        sizing = batching.sizing
        share = ceil_div(len(lengths), batching.ranks)
        limit = max(sizing.max_tokens or sum(lengths), max(lengths))
        own_tokens = sum(lengths) - self.shared_prefix * len(lengths)
        rounds = max(ceil_div(share, sizing.batch_size or share), int(own_tokens / batching.ranks / limit))
        while True:
            bins = list(map(self._packed_size, _even_bins(lengths, rounds * batching.ranks)))
            if rounds >= share or max(tokens for tokens, _ in bins) <= limit:
                return [bins[rank :: batching.ranks] for rank in range(batching.ranks)]
            rounds = min(rounds + 1 + rounds // 8, share)

    def _packed_size(self, lengths: list[int]) -> _Microbatch:
        tokens = max(sum(lengths) - self.shared_prefix * (len(lengths) - 1), max(lengths))
        return tokens, sum(length**2 for length in lengths) * tokens / max(sum(lengths), 1)


def _even_bins(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Fill `count` bins greedily: the longest row first, each into the emptiest bin."""
    bins: list[list[int]] = [[] for _ in range(min(count, len(lengths)))]
    sizes = [(0, index) for index in range(len(bins))]
    for length in sorted(lengths, reverse=True):
        size, index = heapq.heappop(sizes)
        bins[index].append(length)
        heapq.heappush(sizes, (size + max(length, 1), index))
    return bins


def _shared_prefix(loader: DataLoader, step: Rows, packing: Packing) -> float:
    group = (loader.settings.global_batch_size or 1) // loader.prompts_in_step if loader.prompts_in_step else 1
    count = min(len(step.lengths), max(_ROWS_SEARCHED_FOR_PREFIXES // group, 2) * group)
    if not packing.shares_prefixes or count < 2:
        return 0.0
    planner = MicrobatchPlanner(BatchPartitioner(1, count), loader.reader, packing)
    packed_tokens = planner.tokens([step.instance(row) for row in range(count)])
    # A prompt is computed again for each group of samples, but a prefix of all rows only for the first.
    return max(sum(step.lengths[:count]) - packed_tokens, 0) / (count if group > 1 else count - 1)


# Profiling the model.


@dataclass(frozen=True)
class Pins:
    """The settings that the user has fixed. `None` is for `auto` to choose."""

    sizing: Sizing | None = None
    recompute: bool | None = None


@dataclass(frozen=True)
class Survey:
    """All that the planner knows of a job."""

    model: nn.Module
    options: TrainingOptions
    pins: Pins
    rows: RowSample
    workload: Workload
    is_on_host: bool

    @staticmethod
    def of(
        model: nn.Module,
        options: TrainingOptions,
        pins: Pins,
        is_on_host: bool,
        data_ranks: int = 1,
        layers: Sequence[nn.Module] | None = None,
    ) -> "Survey":
        """Profile a job. The model has its adapters and is not wrapped; it may be on the meta device.

        Without a loader, each of `data_ranks` gets batches like the example. `layers` are by default the blocks.
        """
        if options.loader is not None:
            rows = RowSample.of(options.loader, packing_of(model), is_on_host)
        else:
            count, length = _shape_of(options.example_batch or {})
            step_rows = options.global_batch_size or (options.batch_size or count) * data_ranks
            rows = RowSample([[length] * step_rows], step_rows, length)
        return Survey(model, options, pins, rows, count_workload(model, options, is_on_host, layers), is_on_host)


def count_workload(
    model: nn.Module, options: TrainingOptions, is_on_host: bool, layers: Sequence[nn.Module] | None = None
) -> Workload:
    """Count passes over copies of the longest example; or without a loader, over the example batch."""
    packing = packing_of(model)
    if (loader := options.loader) is None:
        example = options.example_batch or {}
        rows, length = _shape_of(example)
        row_counts, copies = [rows], lambda rows: example
    else:
        row = _longest_with_targets(model, loader)
        copies = partial(_copies_of, row, loader)
        length = max(loader.reader.padded_length([row]), 1)
        if packing.joins_rows:
            one_row = with_distinct_prefixes(copies(1)) if packing.shares_prefixes else copies(1)
            length = batch_tokens(one_row, replace(packing, repeats_shapes=False)) or length
        most_rows = min(options.global_batch_size or 1, _MOST_COUNTED_TOKENS / length)
        row_counts = [2 if has_batch_statistics(model) else 1]  # batch norm refuses one row
        while len(row_counts) < 2 or row_counts[-1] < most_rows:
            row_counts.append(row_counts[-1] * (4 if row_counts[-1] * length < _MOST_COUNTED_TOKENS else 2))
    blocks = find_blocks(model) if layers is None else layers

    def count(tokens: int) -> PassCounts:
        batch = copies(tokens // length)
        if packing != Packing():  # the rows are copies of one, but stand for rows that share no prefix
            batch = with_distinct_prefixes(batch) if packing.shares_prefixes else batch
            batch = as_packed(model, batch, join=True if packing.joins_rows else None)
        return count_pass(model, batch, blocks, options.amp_dtype, is_on_host, options.compile)

    has_step_loss = getattr(model, "has_step_loss", False)
    sizes = [rows * length for rows in row_counts]
    generation = _generation_of(model, options, is_on_host) if isinstance(model, Model) else None
    return Workload(count, sizes, length, options.optimizer_states, has_step_loss, is_on_host, generation)


def _generation_of(model: Model, options: TrainingOptions, is_on_host: bool) -> Generation | None:
    """Describe what a step generates, if the model trains on its own samples."""
    rollout, loader = model.on_policy_rollout, options.loader
    if rollout is None or loader is None or not loader.prompts_in_step:
        return None
    longest = loader.longest_length()
    prompts = [loader.order.longest()] if loader.order.longest() else next(loader.order.samples(loader.prompts_in_step))
    decoder = model.generation_decoder(devices.HOST if is_on_host else devices.GPU, longest + 1)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    unused = [weight for name, weight in model.named_parameters() if name.startswith(decoder.unused_prefixes)]
    words = max((table.num_embeddings for table in tables), default=0)
    memory = _USUAL_DEVICE_MEMORY * USABLE_SHARE
    if is_on_host or devices.accelerator_type():
        memory = usable_memory(devices.HOST if is_on_host else torch.device(devices.accelerator_type() or ""), 1)
    return Generation(
        prompts=loader.prompts_in_step,
        samples=rollout.samples,
        prompt_tokens=max(len(prompt["tokens"]) for prompt in prompts if prompt),
        new_tokens=min(rollout.max_new_tokens, longest),
        most_rows=decoder.most_rows,
        shares_prompts=decoder.caching_modules() is not None,
        # A decoder takes it that a device computes in half precision.
        token_bytes=decoder.token_bytes * (1 if is_on_host or options.amp_dtype else 2),
        heads=ceil_div(max((table.embedding_dim for table in tables), default=0), _SMALLEST_HEAD),
        sampler_bytes=words * torch.float32.itemsize * _COPIES_OF_LOGITS * (1 + (rollout.top_p < 1)),
        cast_share=0.5 if options.amp_dtype else 0.0,
        scoring_bytes=rollout.scoring_bytes(is_on_host),
        unused_bytes=sum(weight.nbytes for weight in unused),
        device_memory=memory,
    )


def _copies_of(row: Instance, loader: DataLoader, count: int) -> Batch:
    with seeded(0):
        return loader.reader.collate([row] * count)


def has_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training for module in model.modules())


def _longest_with_targets(model: nn.Module, loader: DataLoader) -> Instance:
    """Return the longest row that has targets. One whose answer was truncated would leave the head no work."""
    reader = loader.reader
    loss_weight = getattr(model, "loss_weight", default_loss_weight)

    def candidates() -> Iterator[Instance]:
        yield from loader.longest_rows
        yield from sorted(next(loader.row_order.samples(_ROWS_SEARCHED_FOR_TARGETS)), key=reader.length, reverse=True)

    with seeded(0):
        rows = (reader.randomize(row, (0,)) for row in candidates())
        first = next(rows)
        return next((row for row in itertools.chain([first], rows) if loss_weight(reader.collate([row]))), first)


def _shape_of(batch: dict[str, Any]) -> tuple[int, int]:
    """Return the batch's number of rows, and its sequence length."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.dim() and leaf.numel()]
    lengths = [tensor.shape[1] for tensor in tensors if tensor.dim() > 1 and not tensor.is_floating_point()]
    return len(tensors[0]) if tensors else 1, max(lengths, default=1)
