"""The predicted time and memory of any run of a model's layers as one chunk of a pipeline.

Everything is priced for all runs at once, as matrices of shape (layers + 1, layers + 1) that are indexed [start, stop].
"""

import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

import numpy as np

from accel.parallel.pipeline.plan.profiling import LayerCost
from accel.parallel.pipeline.plan.schedules import Schedule, chunks_per_rank, in_flight, messages_held

_SECONDS_PER_MICROBATCH = 5e-4
"""What the runner spends on each, whatever its size."""


@dataclass(frozen=True)
class Weight:
    nbytes: int
    is_trainable: bool
    layers: tuple[int, ...]
    """The layers that use it, in order."""


class LayerCosts(NamedTuple):
    """`LayerCost`'s fields for all layers, each of shape (layers,)."""

    forward: np.ndarray
    backward: np.ndarray
    activation_bytes: np.ndarray
    input_bytes: np.ndarray


class WeightTables(NamedTuple):
    """In bytes, for each run of layers."""

    held: np.ndarray
    trainable: np.ndarray
    shared: np.ndarray
    """The trainable weights that layers outside the run use too."""


@dataclass(frozen=True)
class Costs:
    profiles: dict[int, list[LayerCost]]
    """By the rows of the microbatch."""
    weights: list[Weight]
    optimizer_states: int
    update_seconds_per_byte: float
    bandwidth: float
    latency: float

    @property
    def num_layers(self) -> int:
        return len(next(iter(self.profiles.values())))

    def at(self, rows: float) -> LayerCosts:
        """For a microbatch of any size: on the line through two profiles, or in proportion to a single one."""
        few = min(self.profiles)
        many = max(self.profiles)
        low = np.array([astuple(cost) for cost in self.profiles[few]]).T  # (fields, layers)
        high = np.array([astuple(cost) for cost in self.profiles[many]]).T

        slope = high / many
        if many > few:
            # Noise must not make more rows cheaper, nor a cost at no rows negative.
            slope = np.clip((high - low) / (many - few), 0, slope)
        return LayerCosts(*(high + slope * (rows - many)))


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

    def __init__(self, costs: Costs, schedule: Schedule, candidate: Candidate, weights: WeightTables) -> None:
        self._schedule = schedule
        self._candidate = candidate
        self.per_rank = chunks_per_rank(schedule, candidate.num_stages)
        self.chunks = candidate.num_stages * self.per_rank
        count = candidate.num_microbatches

        # Time goes by the average microbatch.
        average = costs.at(candidate.replica_rows / count)
        forward_passes = 2 if candidate.recompute else 1
        compute = _sums(forward_passes * average.forward + average.backward) + _SECONDS_PER_MICROBATCH
        messages = _at_both_ends(costs.latency + average.input_bytes / costs.bandwidth)
        after_passes = _seconds_after_passes(costs, weights, candidate.replicas)

        # An interleaved stage waits out the microbatches that its last round lacks.
        idle_turns = (self.per_rank - 1) * (-count % candidate.num_stages)
        turns = self.per_rank * count - 1 + idle_turns
        self.base = compute[0, -1] / self.per_rank
        self.seconds = turns * compute + self.per_rank * (count * messages + after_passes)

        # Memory goes by the largest.
        largest = costs.at(candidate.rows)
        self._state_bytes = weights.held + weights.trainable * (1 + costs.optimizer_states)
        self._activation_bytes = _sums(largest.activation_bytes)
        self._message_bytes = _at_both_ends(largest.input_bytes)

    def memory(self, chunk: int) -> np.ndarray:
        """The bytes of every run of layers, were it chunk number `chunk`."""
        candidate = self._candidate
        place = (self._schedule, candidate.num_stages, candidate.num_microbatches, chunk)
        alive = 1 if candidate.recompute else in_flight(*place)
        passing = alive * self._activation_bytes + messages_held(*place) * self._message_bytes
        return np.asarray(self._state_bytes + passing)

    def plan(self, bounds: Sequence[int]) -> Plan:
        runs = list(itertools.pairwise(bounds))
        seconds = self.base + max(self.seconds[run] for run in runs)
        memory = [float(self.memory(chunk)[run]) for chunk, run in enumerate(runs)]
        return Plan(self._candidate, tuple(bounds), float(seconds), memory)


def weight_tables(costs: Costs) -> WeightTables:
    held, trainable, private = np.zeros((3, costs.num_layers + 1, costs.num_layers + 1))
    for weight in costs.weights:
        trainable_bytes = weight.nbytes if weight.is_trainable else 0

        # A weight counts once in a run, at its first use there: the run starts after the use before.
        for before, layer in itertools.pairwise((-1, *weight.layers)):
            held[before + 1 : layer + 1, layer + 1 :] += weight.nbytes
            trainable[before + 1 : layer + 1, layer + 1 :] += trainable_bytes

        private[: weight.layers[0] + 1, weight.layers[-1] + 1 :] += trainable_bytes
    return WeightTables(held, trainable, shared=trainable - private)


def _seconds_after_passes(costs: Costs, weights: WeightTables, replicas: int) -> np.ndarray:
    averaging = 2 * (replicas - 1) * (costs.latency + weights.trainable / replicas / costs.bandwidth)  # a ring
    summing_ties = weights.shared / costs.bandwidth
    updating = weights.trainable * costs.update_seconds_per_byte
    return np.asarray(averaging + summing_ties + updating)


def _sums(by_layer: np.ndarray) -> np.ndarray:
    """The sum over each run."""
    totals = np.concatenate([[0], np.cumsum(by_layer)])  # (layers + 1,)
    return np.asarray(totals[None, :] - totals[:, None])


def _at_both_ends(before_layer: np.ndarray) -> np.ndarray:
    """For each run, the value at the cut before it plus that at the cut after it. The model's ends are no cuts."""
    at_cut = np.concatenate([[0], before_layer[1:], [0]])  # (layers + 1,)
    return np.asarray(at_cut[:, None] + at_cut[None, :])
