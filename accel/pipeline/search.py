"""The search over stages, replicas, microbatches, recomputation and cuts for the shortest predicted step."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field

import numpy as np

from accel.common.errors import ConfigurationError
from accel.pipeline.profiling import LayerCost
from accel.pipeline.schedules import Schedule, chunks_per_rank, in_flight

logger = logging.getLogger("accel.pipeline")

_SECONDS_PER_MICROBATCH = 5e-4  # what a schedule spends on each, whatever its size


@dataclass(frozen=True)
class Weight:
    nbytes: int
    is_trainable: bool
    layers: tuple[int, ...]
    """The layers that use it, in order."""


@dataclass(frozen=True)
class Costs:
    """Layers were profiled at two microbatch sizes; other sizes lie on the line through them."""

    profiles: dict[int, list[LayerCost]]
    weights: list[Weight]
    optimizer_states: int
    update_seconds_per_byte: float
    bandwidth: float
    latency: float

    @property
    def num_layers(self) -> int:
        return len(next(iter(self.profiles.values())))

    def at(self, rows: float) -> np.ndarray:
        """(forward seconds, backward seconds, activation bytes, input bytes) x layers."""
        few, many = min(self.profiles), max(self.profiles)
        low, high = (np.array([astuple(cost) for cost in self.profiles[size]]).T for size in (few, many))
        slope = np.clip((high - low) / (many - few), 0, high / many) if many > few else high / many
        return np.asarray(high + slope * (rows - many))


@dataclass(frozen=True)
class Problem:
    world_size: int
    schedule: Schedule
    memory_limit: float
    batch_size: int
    """The most rows in a microbatch."""
    global_batch_size: int | None = None
    """Unset: each replica gets `batch_size` rows."""
    num_stages: int | None = None
    num_microbatches: int | None = None
    recompute: bool | None = None
    cuts: tuple[int, ...] | None = None
    """The first layer of each chunk but the first."""


@dataclass(frozen=True)
class Candidate:
    num_stages: int
    replicas: int
    num_microbatches: int
    rows: int
    """In the largest microbatch."""
    replica_rows: int
    recompute: bool


@dataclass(frozen=True)
class Plan:
    candidate: Candidate
    bounds: tuple[int, ...]
    """Chunk k is layers `bounds[k]` to `bounds[k + 1]`."""
    seconds: float
    memory: list[float] = field(default_factory=list)
    """Of each chunk."""


class Tables:
    """For one candidate, the time and memory of every run of layers, as matrices indexed [start, stop].

    A step takes one microbatch's way through all chunks, plus what the slowest rank spends on everything else.
    """

    def __init__(self, costs: Costs, schedule: Schedule, candidate: Candidate, weights: tuple[np.ndarray, ...]) -> None:
        self._schedule, self._candidate = schedule, candidate
        self.per_rank = chunks_per_rank(schedule, candidate.num_stages)
        self.chunks, count = candidate.num_stages * self.per_rank, candidate.num_microbatches
        held, trainable, shared = weights
        forward, backward, _, crossing = costs.at(candidate.replica_rows / count)
        _, _, activations, largest_crossing = costs.at(candidate.rows)
        compute = _spans(forward * (1 + candidate.recompute) + backward) + _SECONDS_PER_MICROBATCH
        hop = np.concatenate([[0], costs.latency + crossing[1:] / costs.bandwidth, [0]])
        replicas = candidate.replicas
        averaging = 2 * (replicas - 1) * (costs.latency + trainable / replicas / costs.bandwidth)
        tail = averaging + shared / costs.bandwidth + trainable * costs.update_seconds_per_byte
        self.base = compute[0, -1] / self.per_rank
        self.seconds = (self.per_rank * count - 1) * compute + self.per_rank * (count * (hop[:, None] + hop) + tail)
        edges = np.concatenate([[0], largest_crossing[1:], [0]])
        self._fixed = held + trainable * (1 + costs.optimizer_states) + count * (edges[:, None] + edges)
        self._activations = _spans(activations)

    def memory(self, chunk: int) -> np.ndarray:
        candidate = self._candidate
        alive = 1
        if not candidate.recompute:
            alive = in_flight(self._schedule, candidate.num_stages, candidate.num_microbatches, chunk)
        return np.asarray(self._fixed + alive * self._activations)

    def plan(self, bounds: Sequence[int]) -> Plan:
        spans = list(itertools.pairwise(bounds))
        memory = [float(self.memory(chunk)[span]) for chunk, span in enumerate(spans)]
        return Plan(
            self._candidate, tuple(bounds), float(self.base + max(self.seconds[span] for span in spans)), memory
        )


def search(costs: Costs, problem: Problem) -> Plan:
    weights = weight_tables(costs)
    best, least_memory = None, math.inf
    for candidate in candidates(problem, costs.num_layers):
        tables = Tables(costs, problem.schedule, candidate, weights)
        allowed = problem.memory_limit / tables.per_rank
        bounds = _min_max(
            (np.where(tables.memory(k) <= allowed, tables.seconds, np.inf) for k in range(tables.chunks)), problem.cuts
        )
        if bounds is None:
            if best is None and (smallest := _min_max(map(tables.memory, range(tables.chunks)), problem.cuts)):
                least_memory = min(least_memory, max(tables.plan(smallest).memory) * tables.per_rank)
            logger.debug("%s: does not fit.", describe(candidate))
            continue
        plan = tables.plan(bounds)
        is_better = best is None or plan.seconds < best.seconds
        logger.log(
            logging.INFO if is_better else logging.DEBUG, "%s: %.4g s a step.", describe(candidate), plan.seconds
        )
        best = plan if is_better else best
    if best is None:
        raise ConfigurationError(
            f"No pipeline fits in {problem.memory_limit / 2**30:.3g} GB on each of {problem.world_size} ranks: the "
            f"smallest needs {least_memory / 2**30:.3g} GB. Raise memory_limit_gb, use more processes, "
            "or shorten the rows."
        )
    return best


def candidates(problem: Problem, num_layers: int) -> Iterator[Candidate]:
    for stages in _stage_counts(problem, num_layers):
        replicas = problem.world_size // stages
        rows = -(-problem.global_batch_size // replicas) if problem.global_batch_size else problem.batch_size
        fewest = -(-rows // problem.batch_size)
        counts = {fewest, *(-(-rows // 2**power) for power in range(problem.batch_size.bit_length()))}
        if problem.num_microbatches:
            counts = {min(max(problem.num_microbatches, fewest), rows)}
        for recompute in (False, True) if problem.recompute is None else (problem.recompute,):
            for count in sorted(counts):
                yield Candidate(stages, replicas, count, -(-rows // count), rows, recompute)


def describe(candidate: Candidate) -> str:
    return (
        f"{candidate.num_stages} stages x {candidate.replicas} replicas x {candidate.num_microbatches} microbatches"
        + ", recomputing" * candidate.recompute
    )


def weight_tables(costs: Costs) -> tuple[np.ndarray, ...]:
    """For each run of layers: the bytes of its weights, of its trainable ones, and of those that others use too."""
    held, trainable, inside = np.zeros((3, costs.num_layers + 1, costs.num_layers + 1))
    for weight in costs.weights:
        for before, layer in itertools.pairwise((-1, *weight.layers)):  # counted at its first use in a run
            held[before + 1 : layer + 1, layer + 1 :] += weight.nbytes
            trainable[before + 1 : layer + 1, layer + 1 :] += weight.nbytes * weight.is_trainable
        inside[: weight.layers[0] + 1, weight.layers[-1] + 1 :] += weight.nbytes * weight.is_trainable
    return held, trainable, trainable - inside


def _stage_counts(problem: Problem, num_layers: int) -> list[int]:
    def chunks(stages: int) -> int:
        return stages * chunks_per_rank(problem.schedule, stages)

    wanted = [problem.num_stages] if problem.num_stages else range(min(2, problem.world_size), problem.world_size + 1)
    counts = [stages for stages in wanted if problem.world_size % stages == 0]
    if problem.cuts is not None and len(problem.cuts) + 1 not in map(chunks, counts):
        needed = " or ".join(str(chunks(stages) - 1) for stages in counts)
        raise ConfigurationError(
            f"split_points: {len(problem.cuts)} are given, but {problem.world_size} processes need {needed}."
        )
    counts = [
        n for n in counts if chunks(n) <= num_layers and (problem.cuts is None or chunks(n) == len(problem.cuts) + 1)
    ]
    if not counts:
        raise ConfigurationError(
            f"The model can be cut into at most {num_layers} parts, too few for these stages on {problem.world_size} "
            "processes. Set a smaller num_stages."
        )
    return counts


def _spans(values: np.ndarray) -> np.ndarray:
    totals = np.concatenate([[0], np.cumsum(values)])
    return np.asarray(totals - totals[:, None])


def _min_max(tables: Iterator[np.ndarray], cuts: Sequence[int] | None) -> list[int] | None:
    """The bounds for which the largest entry, each chunk's from its own table, is least; `None` if that is infinite."""
    worst, choices = None, []
    for chunk, table in enumerate(tables):
        index = np.arange(len(table))
        before = np.where(index == 0, -np.inf, np.inf) if worst is None else worst
        if cuts is not None and chunk:
            before = np.where(index == cuts[chunk - 1], before, np.inf)
        options = np.where(index[:, None] < index, np.maximum(before[:, None], table), np.inf)
        worst = options.min(0)
        choices.append(options.argmin(0))
    if worst is None or worst[-1] == np.inf:
        return None
    bounds = [len(worst) - 1]
    for choice in reversed(choices):
        bounds.append(int(choice[bounds[-1]]))
    return bounds[::-1]
