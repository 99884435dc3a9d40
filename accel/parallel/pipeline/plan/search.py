"""The search over stages, replicas, schedules, microbatches, recomputation and cuts for the shortest step.

All but the cuts make a `Candidate`, and there are few enough of those to try each. A candidate's step is as slow as its
slowest rank, so it takes the cuts whose largest entry in the table of times is least. Dynamic programming over the
chunks finds them exactly; a run of layers that doesn't fit in memory takes for ever. Where a rank has two chunks, other
cuts might even the ranks out a little better.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from accel.common.errors import ConfigurationError
from accel.costs.layers import ModelCosts, least_largest
from accel.parallel.pipeline.plan.schedules import Schedule, chunks_per_rank, open_schedules
from accel.parallel.pipeline.plan.tables import Candidate, Plan, Tables

logger = logging.getLogger("accel.pipeline")


@dataclass(frozen=True)
class Problem:
    """What is `None` is for the search to decide."""

    world_size: int
    schedule: Schedule | None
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
    can_split_batches: bool = True
    """If not, the microbatches are the loader's, however large."""
    can_defer: bool = True
    """Whether a backward pass can put off its weights' part, as a zero-bubble schedule needs."""
    shard_optimizer: bool = False
    rows_within_limit: int | None = None
    """Under a limit on tokens: how many of the longest rows a microbatch may have. It may have more shorter ones."""


def search(costs: ModelCosts, problem: Problem, deferrable: ModelCosts | None = None) -> Plan:
    """`deferrable` is as for `Tables`."""
    best: Plan | None = None
    least_memory = math.inf

    for candidate in candidates(problem, costs.num_layers):
        tables = Tables(costs, candidate, deferrable)
        if best is not None and tables.least_seconds >= best.seconds:
            logger.debug("%s: at least %.4g s a step.", candidate, tables.least_seconds)
            continue
        plan = _fastest_that_fits(tables, problem)
        if plan is None:
            logger.debug("%s: does not fit.", candidate)
            if best is None:  # only the error below needs it
                least_memory = min(least_memory, _least_memory(tables, problem))
        elif best is None or plan.seconds < best.seconds:
            logger.info("%s: %.4g s a step.", candidate, plan.seconds)
            best = plan
        else:
            logger.debug("%s: %.4g s a step.", candidate, plan.seconds)

    if best is None:
        has_replicas = any(candidate.replicas > 1 for candidate in candidates(problem, costs.num_layers))
        dividing = "set shard_optimizer, " if has_replicas and not problem.shard_optimizer else ""
        raise ConfigurationError(
            f"No pipeline fits in {problem.memory_limit / 2**30:.3g} GB on each of {problem.world_size} ranks: the "
            f"smallest needs {least_memory / 2**30:.3g} GB. Raise memory_limit_gb, {dividing}use more processes, "
            "or shorten the rows."
        )
    return best


def candidates(problem: Problem, num_layers: int) -> Iterator[Candidate]:
    recompute_choices = (False, True) if problem.recompute is None else (problem.recompute,)
    for stages, schedule in _arrangements(problem, num_layers):
        replicas = problem.world_size // stages
        replica_rows = problem.batch_size
        if problem.global_batch_size:
            replica_rows = math.ceil(problem.global_batch_size / replicas)

        for recompute in recompute_choices:
            for count in _microbatch_counts(problem, replica_rows, stages, schedule):
                yield Candidate(
                    num_stages=stages,
                    replicas=replicas,
                    num_microbatches=count,
                    rows=min(math.ceil(replica_rows / count), problem.rows_within_limit or replica_rows),
                    replica_rows=replica_rows,
                    recompute=recompute,
                    schedule=schedule,
                    shard_optimizer=problem.shard_optimizer,
                )


def _microbatch_counts(problem: Problem, replica_rows: int, stages: int, schedule: Schedule) -> list[int]:
    fewest = math.ceil(replica_rows / problem.batch_size)
    if problem.rows_within_limit:
        # A step of long rows has more microbatches than planned. Only under GPipe does memory go on growing with them.
        with_longest_rows = math.ceil(replica_rows / problem.rows_within_limit)
        fewest = max(fewest, with_longest_rows if schedule == "gpipe" else min(with_longest_rows, 2 * stages))
    if not problem.can_split_batches:
        return [fewest]
    if problem.num_microbatches:
        return [min(max(problem.num_microbatches, fewest), replica_rows)]
    sizes = [2**power for power in range(problem.batch_size.bit_length())]
    return sorted({fewest, *(max(fewest, math.ceil(replica_rows / size)) for size in sizes)})


def _arrangements(problem: Problem, num_layers: int) -> list[tuple[int, Schedule]]:
    """Each number of stages with each of its schedules."""
    if problem.schedule:
        return [(stages, problem.schedule) for stages in _stage_counts(problem, problem.schedule, num_layers)]

    arrangements = []
    for stages in _stage_counts(problem, "1f1b", num_layers):
        # Given cuts are those between stages, unless an interleaved schedule is asked for.
        most_chunks = num_layers if problem.cuts is None else stages
        schedules = open_schedules(problem.can_defer)[: 1 if stages == 1 else None]
        arrangements += [(stages, one) for one in schedules if stages * chunks_per_rank(one, stages) <= most_chunks]
    return arrangements


def _stage_counts(problem: Problem, schedule: Schedule, num_layers: int) -> list[int]:
    def chunks(stages: int) -> int:
        return stages * chunks_per_rank(schedule, stages)

    # One stage on several ranks is no pipeline, so it is only taken if asked for.
    fewest = min(2, problem.world_size)
    wanted = [problem.num_stages] if problem.num_stages else range(fewest, problem.world_size + 1)
    counts = [stages for stages in wanted if problem.world_size % stages == 0]

    if problem.cuts is not None:
        needed = " or ".join(str(chunks(stages) - 1) for stages in counts)
        counts = [stages for stages in counts if chunks(stages) - 1 == len(problem.cuts)]
        if not counts:
            raise ConfigurationError(
                f"split_points: {len(problem.cuts)} are given, but {problem.world_size} processes need {needed}."
            )

    counts = [stages for stages in counts if chunks(stages) <= num_layers]
    if not counts:
        raise ConfigurationError(
            f"The model can be cut into at most {num_layers} parts, too few for these stages on {problem.world_size} "
            "processes. Set a smaller num_stages."
        )
    return counts


def _fastest_that_fits(tables: Tables, problem: Problem) -> Plan | None:
    allowed = problem.memory_limit / tables.per_rank
    seconds = (np.where(tables.memory(chunk) <= allowed, tables.seconds, np.inf) for chunk in range(tables.chunks))
    bounds = least_largest(seconds, problem.cuts)
    return None if bounds is None else tables.plan(bounds)


def _least_memory(tables: Tables, problem: Problem) -> float:
    bounds = least_largest(map(tables.memory, range(tables.chunks)), problem.cuts)
    return math.inf if bounds is None else max(tables.plan(bounds).memory) * tables.per_rank
