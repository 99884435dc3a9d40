"""The order in which a rank runs its microbatches, for estimates and pictures. torch's schedules do the running."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Schedule = Literal["1f1b", "gpipe", "interleaved_1f1b"]


@dataclass(frozen=True)
class Task:
    chunk: int
    microbatch: int
    is_backward: bool


def chunks_per_rank(schedule: Schedule, num_stages: int) -> int:
    """Chunk k of the model runs on stage k modulo the number of stages."""
    return 2 if schedule == "interleaved_1f1b" and num_stages > 1 else 1


def in_flight(schedule: Schedule, num_stages: int, count: int, chunk: int) -> int:
    """How many of `count` microbatches may have their activations alive in a chunk at once."""
    if schedule == "gpipe":
        return count
    return min(count, num_stages - chunk if chunks_per_rank(schedule, num_stages) == 1 else 2 * num_stages - chunk // 2)


def tasks_of(schedule: Schedule, num_stages: int, count: int, stage: int) -> list[Task]:
    """Some forward passes to fill the pipeline, then one of each in turn, then the remaining backward passes."""
    per_rank = chunks_per_rank(schedule, num_stages)
    rounds = [range(start, min(start + num_stages, count)) for start in range(0, count, num_stages)]
    if per_rank > 1 and count % num_stages:
        rounds = [range(count)]
    own = [stage + index * num_stages for index in range(per_rank)]
    forwards = [Task(chunk, index, False) for round_ in rounds for chunk in own for index in round_]
    backwards = [Task(chunk, index, True) for round_ in rounds for chunk in own[::-1] for index in round_]
    ahead = (num_stages - stage - 1) * per_rank + (per_rank - 1) * len(rounds[0])
    ahead = len(forwards) if schedule == "gpipe" or count < num_stages else min(ahead, len(forwards))
    steady = [task for pair in zip(forwards[ahead:], backwards, strict=False) for task in pair]
    return forwards[:ahead] + steady + backwards[len(forwards) - ahead :]


def simulate(
    schedule: Schedule, num_stages: int, count: int, seconds: Sequence[tuple[float, float]]
) -> list[list[tuple[Task, float, float]]]:
    """For each stage its tasks, with start and end, given each chunk's forward and backward seconds."""
    waiting = [tasks_of(schedule, num_stages, count, stage)[::-1] for stage in range(num_stages)]
    timeline: list[list[tuple[Task, float, float]]] = [[] for _ in waiting]
    ends: dict[Task, float] = {}
    while any(waiting):
        done = len(ends)
        for tasks, line in zip(waiting, timeline, strict=True):
            while tasks:
                task = tasks[-1]
                source = Task(task.chunk + (1 if task.is_backward else -1), task.microbatch, task.is_backward)
                if 0 <= source.chunk < len(seconds) and source not in ends:
                    break
                start = max(ends.get(source, 0.0), line[-1][2] if line else 0.0)
                ends[tasks.pop()] = start + seconds[task.chunk][task.is_backward]
                line.append((task, start, ends[task]))
        assert len(ends) > done, "the schedule waits for itself"
    return timeline
