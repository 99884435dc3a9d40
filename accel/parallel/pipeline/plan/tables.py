"""The predicted time and memory of any run of a model's layers as one chunk of a pipeline.

`ModelCosts` prices the runs, as tables that are indexed [start, stop]. This adds what the schedule makes of them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from accel.costs.layers import ModelCosts
from accel.costs.passes import update_seconds
from accel.costs.rates import STAGE_SECONDS
from accel.parallel.pipeline.plan.schedules import (
    ChunkSeconds,
    Schedule,
    bytes_in_flight,
    chunks_per_rank,
    idle_seconds,
    is_zero_bubble,
)


@dataclass(frozen=True)
class Candidate:
    """A way to run a step, all but the cuts."""

    num_stages: int
    replicas: int
    num_microbatches: int
    rows: int
    """In the largest microbatch."""
    replica_rows: int
    recompute: bool
    schedule: Schedule
    shard_optimizer: bool

    @property
    def optimizer_shards(self) -> int:
        return self.replicas if self.shard_optimizer else 1

    def __str__(self) -> str:
        layout = f"{self.num_stages} stages x {self.replicas} replicas x {self.num_microbatches} microbatches"
        return f"{layout}, {self.schedule}{', recomputing' if self.recompute else ''}"


@dataclass(frozen=True)
class Plan:
    candidate: Candidate
    bounds: tuple[int, ...]
    """Chunk k is layers `bounds[k]` to `bounds[k + 1]`."""
    seconds: float
    memory: list[float] = field(default_factory=list)
    """Of each chunk."""


class Tables:
    """For one candidate, the time and memory of every run of layers.

    A step takes one microbatch's way through all chunks, less what a zero-bubble schedule saves (`base`), plus what the
    slowest rank spends on everything else (the mean of its chunks' `seconds`). `deferrable` prices the part of the
    layers' backward passes that such a schedule puts off.
    """

    def __init__(self, costs: ModelCosts, candidate: Candidate, deferrable: ModelCosts | None = None) -> None:
        self._candidate = candidate
        self.per_rank = chunks_per_rank(candidate.schedule, candidate.num_stages)
        self.chunks = candidate.num_stages * self.per_rank
        count = candidate.num_microbatches

        # Time goes by the average microbatch.
        average_rows = candidate.replica_rows / count
        compute = costs.compute_seconds(average_rows, candidate.recompute)
        messages = costs.message_seconds(average_rows)
        after_passes = _seconds_after_passes(costs, candidate)
        if is_zero_bubble(candidate.schedule):
            compute = compute + STAGE_SECONDS  # for one more task

        # An interleaved stage waits out the microbatches that its last round lacks.
        idle_turns = (self.per_rank - 1) * (-count % candidate.num_stages)
        turns = self.per_rank * count - 1 + idle_turns
        self.base = compute[0, -1] / self.per_rank
        if deferrable:
            self.base -= self._seconds_saved(costs, deferrable, average_rows)
        self.seconds = turns * compute + self.per_rank * (count * messages + after_passes)
        self.least_seconds = float(self.base + turns * compute[0, -1] / self.chunks)
        """No cuts give a shorter step."""

        # Memory goes by the largest.
        self.state_bytes = costs.state_bytes - _moments_elsewhere(costs, candidate.optimizer_shards)
        self._activation_bytes = costs.activation_bytes(candidate.rows)
        self._message_bytes = costs.message_bytes(candidate.rows)
        self._deferred_bytes = deferrable.activation_bytes(candidate.rows) if deferrable else np.zeros(())

    def memory(self, chunk: int) -> np.ndarray:
        """The bytes of every run of layers, were it chunk number `chunk`."""
        candidate = self._candidate
        passing = bytes_in_flight(
            candidate.schedule,
            candidate.num_stages,
            candidate.num_microbatches,
            chunk,
            recompute=candidate.recompute,
            activation_bytes=self._activation_bytes,
            message_bytes=self._message_bytes,
            deferred_bytes=self._deferred_bytes,
        )
        return np.asarray(self.state_bytes + passing)

    def plan(self, bounds: Sequence[int]) -> Plan:
        runs = list(itertools.pairwise(bounds))
        by_chunk = np.array([self.seconds[run] for run in runs]).reshape(self.per_rank, -1)  # (per_rank, stages)
        seconds = self.base + by_chunk.mean(axis=0).max()
        memory = [float(self.memory(chunk)[run]) for chunk, run in enumerate(runs)]
        return Plan(self._candidate, tuple(bounds), float(seconds), memory)

    def _seconds_saved(self, costs: ModelCosts, deferrable: ModelCosts, rows: float) -> float:
        """By putting off the weights' part in a chunk of average size."""
        candidate = self._candidate
        layers = costs.at(rows)
        forward = layers.forward.sum() / self.chunks
        backward = layers.backward.sum() / self.chunks + (forward if candidate.recompute else 0)
        weights = deferrable.at(rows).backward.sum() / self.chunks

        layout = (candidate.schedule, candidate.num_stages, candidate.num_microbatches)
        whole = idle_seconds(*layout, ChunkSeconds(forward, backward))
        return whole - idle_seconds(*layout, ChunkSeconds(forward, backward, weights))


def _seconds_after_passes(costs: ModelCosts, candidate: Candidate) -> np.ndarray:
    """With a divided optimizer, a rank updates only its share of the weights, and receives the rest."""
    seconds = costs.seconds_after_passes(candidate.replicas)
    if candidate.optimizer_shards == 1:
        return seconds
    elsewhere = _updated_elsewhere(costs, candidate.optimizer_shards)
    sending = costs.link.all_reduce_seconds(costs.weight_tables.trainable, candidate.replicas) / 2
    return np.asarray(seconds + sending - update_seconds(elsewhere, costs.optimizer_states, costs.seconds_per_byte))


def _moments_elsewhere(costs: ModelCosts, shards: int) -> np.ndarray:
    return _updated_elsewhere(costs, shards) * costs.optimizer_states if shards > 1 else np.zeros(())


def _updated_elsewhere(costs: ModelCosts, shards: int) -> np.ndarray:
    """The bytes of each run's weights that the busiest replica leaves to the others. No weight is split."""
    largest = np.zeros(costs.num_layers + 1)  # by the place after its layer
    for weight in costs.weights:
        if weight.is_trainable:
            places = [layer + 1 for layer in weight.layers]
            largest[places] = np.maximum(largest[places], weight.nbytes)
    by_start = np.triu(np.tile(largest, (len(largest), 1)), k=1)  # (start, stop)

    trainable = costs.weight_tables.trainable
    return np.asarray(trainable - np.maximum(trainable / shards, np.maximum.accumulate(by_start, axis=1)))
