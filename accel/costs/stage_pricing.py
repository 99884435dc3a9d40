"""Estimating step time and peak memory for a pipeline that is cut between layers.

A step takes the slowest rank's work, plus its bubble while the pipeline fills and drains. Among the cuts for which
every chunk fits in memory, those with the fastest slowest chunk are chosen; if none fit, those that need least memory.
All runs of layers are estimated at once, as tables of shape (layers + 1, layers + 1) that are indexed [start, stop].
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from accel.common.errors import ConfigurationError
from accel.costs.layouts import CostEstimate, Layout
from accel.costs.pricing import CostContext, RankCosts, optimizer_seconds
from accel.costs.schedules import (
    TYPICAL_SECONDS,
    ChunkSeconds,
    bytes_in_flight,
    chunks_per_rank,
    idle_seconds,
    is_zero_bubble,
)
from accel.costs.workload import Weight

_OPERATIONS_A_MICROBATCH = 100
_BUCKET_BYTES = 16 << 20
_EXTRA_WORK_OF_DEFERRING = 0.01
"""As a share of the backward pass: each linear layer's runs in Python."""
_OUTPUTS_AT_A_CUT = 1.5
"""The mean of both ways. Many models still refer to their embeddings, which are then sent forward too."""


def least_memory(layout: Layout, situation: CostContext) -> float:
    """Estimate a rank's peak bytes on any layout: for a pipeline, with the cuts that need least."""
    if layout.is_pipeline:
        costs = StageCosts(replace(layout, split_points=None), situation)
        if bounds := costs.smallest_bounds():
            return costs.memory_at(bounds)
    return RankCosts(replace(layout, stages=1, split_points=None), situation).memory()


class StageCosts:
    def __init__(self, layout: Layout, situation: CostContext) -> None:
        self._layout = layout
        self._situation = situation
        self._work = work = situation.workload
        self._rank = rank = RankCosts(layout, situation)
        weights = [replace(weight, nbytes=weight.nbytes / rank.parts[weight.layers[-1]]) for weight in work.weights]
        self._weights = tabulate_weights(tuple(weights), work.num_layers)
        self._per_rank = chunks_per_rank(layout.schedule, layout.stages)
        self._stages = situation.hardware.network.ring(layout.stages, stride=layout.ranks_a_block)

        # Rows of the greatest length need more microbatches. Only under GPipe does memory go on growing with them.
        load = situation.load
        for_longest = load.by_tokens if layout.schedule == "gpipe" else min(load.by_tokens, 2 * layout.stages)
        self.count = max(load.by_rows, for_longest)
        """The microbatches of a step."""
        defers = is_zero_bubble(layout.schedule) and not layout.gathers_units
        self.deferred_share = defers * rank.trainable.sum() / max(rank.weights.sum(), 1)
        """The share of the weights whose gradients are deferred."""

        # The bytes of each run of layers.
        counts = rank.counts()
        held = counts.held(situation.recompute)
        self.activation_bytes = run_sums(held)
        self.working_bytes = _run_maxima(counts.kept - held + counts.working)
        # A transformer sets aside about as much for its weights' gradients as it keeps for the backward pass.
        self.deferred_bytes = run_sums(counts.kept) * self.deferred_share
        self.crossing_bytes = _at_cuts(counts.output)
        self.state_bytes = (
            self._state_bytes() + (situation.hardware.workspace_bytes + work.scoring_bytes) / self._per_rank
        )

    def estimate(self) -> CostEstimate | None:
        """Return `None` if the model has too few layers."""
        if (bounds := self.bounds()) is None:
            return None
        layout = self._layout
        by_rank = np.zeros((2, layout.stages))
        for chunk, run in enumerate(itertools.pairwise(bounds)):
            by_rank[:, chunk % layout.stages] += (self._seconds[run], self._microbatch_seconds[run])
        seconds, microbatch = by_rank
        slowest = seconds.argmax()
        waiting = self._bubble() * (microbatch.sum() - microbatch[slowest])
        cuts = tuple(str(self._work.first.starts[start]) for start in bounds[1:-1])
        step = float(self._rank.generation_seconds() + seconds[slowest] + waiting)
        return CostEstimate(step, self.memory_at(bounds), self.count, cuts)

    def bounds(self) -> list[int] | None:
        """Return the layers at which the chunks start, and then the number of layers."""
        allowed = self._situation.memory_limit / self._per_rank
        fitting = (np.where(np.isfinite(each) & (each <= allowed), self._seconds, np.inf) for each in self._memory)
        return least_largest(fitting, self._given_cuts()) or self.smallest_bounds()

    def smallest_bounds(self) -> list[int] | None:
        return least_largest(self._memory, self._given_cuts())

    def memory_at(self, bounds: Sequence[int]) -> float:
        by_chunk = [self._memory[chunk][run] for chunk, run in enumerate(itertools.pairwise(bounds))]
        return float(np.reshape(by_chunk, (self._per_rank, -1)).sum(0).max())

    def _given_cuts(self) -> list[int] | None:
        if self._layout.split_points is None:
            return None
        starts = self._work.first.starts
        cuts: list[int] = []
        for point in self._layout.split_points:
            inside = [layer for layer, start in enumerate(starts) if f"{start}.".startswith(f"{point}.")]
            if not inside or inside[0] in cuts:
                raise ConfigurationError(
                    f"split_points: no stage can start at '{point}'. Name a module that is called, is not the first "
                    "with weights, is not in a loop, and is not at the same place as another split point."
                )
            cuts.append(inside[0])
        return sorted(cuts)

    # Memory.

    @cached_property
    def _memory(self) -> list[np.ndarray]:
        """For each chunk, the bytes of any run of layers that it could be."""
        layout = self._layout
        can_start = np.array([True, *map(bool, self._work.first.starts[1:]), True])
        generating = self._generation_bytes()
        tables = []
        for chunk in range(layout.stages * self._per_rank):
            passing = bytes_in_flight(
                layout.schedule,
                layout.stages,
                self.count,
                chunk,
                self._work.first.laps,
                activation_bytes=self.activation_bytes,
                message_bytes=self.crossing_bytes[:, None] + self.crossing_bytes[None, :],
                deferred_bytes=self.deferred_bytes,
            )
            passing = np.maximum(self.working_bytes + passing, generating)
            tables.append(np.where(can_start[:, None], self.state_bytes + passing, np.inf))
        return tables

    def _generation_bytes(self) -> np.ndarray | float:
        """Return the peak of generation above `state_bytes`, whose gradients are not there then."""
        if self._work.generation is None:
            return 0.0
        is_block = self._work.is_block
        share = run_sums(is_block) * self._per_rank / max(is_block.sum(), 1)  # if the rank's other chunks are alike
        gradients = self._weights.trainable / self._rank.shards.size * (not self._layout.is_offloaded)
        return np.asarray(self._rank.generation_memory(share) / self._per_rank - gradients)

    def _state_bytes(self) -> np.ndarray:
        """Return the bytes of weights, gradients and optimizer states, with what FSDP has gathered at one time."""
        layout = self._layout
        rank = self._rank
        held, trainable, _ = self._weights
        updated = trainable / (layout.replicas if layout.shard_optimizer else 1)
        state = (held + trainable + self._work.optimizer_states * updated) / rank.shards.size
        if not layout.gathers_units:
            return np.asarray(state)
        # The weights outside blocks stay gathered. One block is prefetched, and gradients are copied to be scattered.
        blocks = rank.weights * self._work.is_block
        in_use = rank.gathered * self._work.is_block
        gathered = held - run_sums(blocks) + (run_sums(in_use) if layout.keeps_gathered else 2 * _run_maxima(in_use))
        scattered = 2 * np.maximum(
            trainable - run_sums(rank.trainable * self._work.is_block), _run_maxima(rank.gathered_trainable)
        )
        return np.asarray(state * (not layout.is_offloaded) + gathered + scattered)

    # Time.

    @cached_property
    def layer_seconds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each layer's forward and backward seconds, for an average microbatch of each step's busiest replica."""
        layout = self._layout
        rank = self._rank
        tokens = self._situation.load.tokens
        busiest = np.arange(len(tokens)), tokens.sum(2).argmax(1)
        forward, backward = (
            each[busiest].sum((0, 1)) / np.count_nonzero(tokens[busiest]) for each in rank.pass_seconds()
        )
        backward = backward * (1 + _EXTRA_WORK_OF_DEFERRING * is_zero_bubble(layout.schedule))
        if not layout.gathers_units:
            return forward, backward
        gathering = rank.sharding_seconds("gather") * self._work.is_block * (not layout.keeps_gathered)
        reducing = rank.sharding_seconds("scatter")
        reducing = reducing + rank.replicas.seconds("all_reduce", rank.trainable / rank.shards.size)
        overlapped = np.maximum if self._situation.hardware.rates.is_accelerator else np.add
        return overlapped(forward, gathering), overlapped(backward, gathering + reducing)

    @cached_property
    def _microbatch_seconds(self) -> np.ndarray:
        """For each run of layers, the seconds of an average microbatch, with its messages."""
        tokens = self._situation.load.tokens
        crossing = _at_cuts(self._work.at(tokens[tokens > 0].mean() / self._layout.context).output)
        sending = self._stages.send_seconds(crossing) * (crossing > 0)
        fixed = _OPERATIONS_A_MICROBATCH * self._situation.hardware.rates.operation_seconds
        return np.asarray(run_sums(np.add(*self.layer_seconds)) + fixed + sending[:, None] + sending[None, :])

    @cached_property
    def _seconds(self) -> np.ndarray:
        """For each run of layers, the seconds of a step without its bubble."""
        layout = self._layout
        rank = self._rank
        _, trainable, tied = (table / rank.shards.size for table in self._weights)
        buckets = np.ceil(trainable / _BUCKET_BYTES)
        seconds = replace(self._stages, size=2).seconds("all_reduce", tied, tied > 0)
        if not layout.gathers_units:
            seconds = seconds + rank.replicas.seconds("all_reduce", trainable, buckets)
        if layout.shard_optimizer:
            seconds = seconds + rank.replicas.seconds("gather", trainable, buckets)
            trainable = trainable / layout.replicas
        seconds = seconds + optimizer_seconds(
            self._situation, trainable, run_sums(self._work.by_layer.trainable_tensors)
        )
        return np.asarray(self._sampled_count * self._microbatch_seconds + seconds)

    @cached_property
    def _sampled_count(self) -> float:
        return float(np.count_nonzero(self._situation.load.tokens, axis=2).max(1).mean())

    def _bubble(self) -> float:
        """Return how long a stage waits, as a share of one microbatch's way through the others."""
        layout = self._layout
        count = round(self._sampled_count)
        if count < layout.stages or layout.stages == 1:  # no schedule has anything to fill the wait with
            return 1.0
        forward, backward, weights = TYPICAL_SECONDS
        chunk = ChunkSeconds(forward, backward, weights * self.deferred_share)
        plain = idle_seconds("1f1b", layout.stages, count, TYPICAL_SECONDS)
        return idle_seconds(layout.schedule, layout.stages, count, chunk) / plain / self._per_rank


# Tables.


class WeightTables(NamedTuple):
    """In bytes, for each run of layers."""

    held: np.ndarray
    trainable: np.ndarray
    shared: np.ndarray
    """The trainable weights that layers outside the run use too."""


@lru_cache(maxsize=1)
def tabulate_weights(weights: tuple[Weight, ...], num_layers: int) -> WeightTables:
    # A weight counts in all runs that start at or before one layer and stop after another. It is entered at the
    # corner of that rectangle, and running sums then fill all rectangles at once.
    corners = np.zeros((3, num_layers + 1, num_layers + 1))
    held, trainable, private = corners
    for weight in weights:
        for table in (held, trainable) if weight.is_trainable else (held,):
            for layer in weight.layers:
                table[layer, layer + 1] += weight.nbytes
            for layer, next_use in itertools.pairwise(weight.layers):  # a run with both has it once
                table[layer, next_use + 1] -= weight.nbytes
        if weight.is_trainable:
            private[weight.layers[0], weight.layers[-1] + 1] += weight.nbytes

    held, trainable, private = np.flip(np.flip(corners, 1).cumsum(1), 1).cumsum(2)
    return WeightTables(held, trainable, shared=trainable - private)


def least_largest(tables: Iterable[np.ndarray], cuts: Sequence[int] | None = None) -> list[int] | None:
    """Find the chunk bounds that minimise the largest cost, given a table per chunk. `None` if that is infinite."""
    # For each boundary, the smallest possible maximum if the chunks so far end there: (layers + 1,)
    worst = np.empty(0)
    best_starts = []

    for chunk, table in enumerate(tables):
        places = np.arange(len(table))
        if chunk == 0:
            worst = np.where(places == 0, -np.inf, np.inf)
        elif cuts is not None:
            worst = np.where(places == cuts[chunk - 1], worst, np.inf)

        has_layers = places[:, None] < places[None, :]  # (start, stop)
        options = np.where(has_layers, np.maximum(worst[:, None], table), np.inf)
        worst = options.min(axis=0)
        best_starts.append(options.argmin(axis=0))

    if worst[-1] == np.inf:
        return None
    bounds = [len(worst) - 1]
    for starts in reversed(best_starts):
        bounds.insert(0, int(starts[bounds[0]]))
    return bounds


def run_sums(by_layer: np.ndarray) -> np.ndarray:
    """Return the sum over each run of layers: (layers + 1, layers + 1)."""
    totals = np.concatenate([[0], np.cumsum(by_layer)])  # (layers + 1,)
    return np.asarray(totals[None, :] - totals[:, None])


def _at_cuts(output: np.ndarray) -> np.ndarray:
    """Return the bytes that cross each layer boundary, with 0 at the model's ends: (layers + 1,)."""
    return _OUTPUTS_AT_A_CUT * np.concatenate([[0], output[:-1], [0]])


def _run_maxima(by_layer: np.ndarray) -> np.ndarray:
    places = np.arange(len(by_layer) + 1)
    is_inside = places[:, None] < places[None, :]  # whether the layer before `stop` is in the run: (start, stop)
    return np.maximum.accumulate(np.where(is_inside, np.concatenate([[0], by_layer]), 0), axis=1)
