"""The predicted time and memory of any run of a model's layers as one chunk of a pipeline.

`ModelCosts` prices the runs, as tables that are indexed [start, stop]. This adds what the schedule makes of them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from accel.costs.layers import ModelCosts
from accel.parallel.pipeline.plan.schedules import Schedule, bytes_in_flight, chunks_per_rank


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

    def __str__(self) -> str:
        layout = f"{self.num_stages} stages x {self.replicas} replicas x {self.num_microbatches} microbatches"
        return f"{layout}, recomputing" if self.recompute else layout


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

    A step takes one microbatch's way through all chunks (`base`), plus what the slowest rank spends on everything
    else (the largest of its chunks' `seconds`).
    """

    def __init__(self, costs: ModelCosts, schedule: Schedule, candidate: Candidate) -> None:
        self._schedule = schedule
        self._candidate = candidate
        self.per_rank = chunks_per_rank(schedule, candidate.num_stages)
        self.chunks = candidate.num_stages * self.per_rank
        count = candidate.num_microbatches

        # Time goes by the average microbatch.
        average_rows = candidate.replica_rows / count
        compute = costs.compute_seconds(average_rows, candidate.recompute)
        messages = costs.message_seconds(average_rows)
        after_passes = costs.seconds_after_passes(candidate.replicas)

        # An interleaved stage waits out the microbatches that its last round lacks.
        idle_turns = (self.per_rank - 1) * (-count % candidate.num_stages)
        turns = self.per_rank * count - 1 + idle_turns
        self.base = compute[0, -1] / self.per_rank
        self.seconds = turns * compute + self.per_rank * (count * messages + after_passes)

        # Memory goes by the largest.
        self._state_bytes = costs.state_bytes
        self._activation_bytes = costs.activation_bytes(candidate.rows)
        self._message_bytes = costs.message_bytes(candidate.rows)

    def memory(self, chunk: int) -> np.ndarray:
        """The bytes of every run of layers, were it chunk number `chunk`."""
        candidate = self._candidate
        passing = bytes_in_flight(
            self._schedule,
            candidate.num_stages,
            candidate.num_microbatches,
            chunk,
            recompute=candidate.recompute,
            activation_bytes=self._activation_bytes,
            message_bytes=self._message_bytes,
        )
        return np.asarray(self._state_bytes + passing)

    def plan(self, bounds: Sequence[int]) -> Plan:
        runs = list(itertools.pairwise(bounds))
        seconds = self.base + max(self.seconds[run] for run in runs)
        memory = [float(self.memory(chunk)[run]) for chunk, run in enumerate(runs)]
        return Plan(self._candidate, tuple(bounds), float(seconds), memory)
