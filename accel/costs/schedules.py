"""The order in which each stage computes, sends and receives. The runner, the search and the pictures all read it here.

A stage first runs some forward passes to fill the pipeline, then a forward and a backward pass in turn, and then the
backward passes that are left. Any number of microbatches will do, and none needs more memory than `in_flight` says.

A zero-bubble schedule leaves the weights' gradients out of a backward pass, since no other stage waits for them. They
are a task of their own, which stage number k defers by k backward passes. So gradients travel back sooner, and the
later stages have work while the earlier ones finish. That is the order of torch's `ScheduleInterleavedZeroBubble`,
but for the forward passes, which run as far ahead as in interleaved 1F1B: with torch's shorter lead, any late message
stalls a stage.

NCCL matches the messages between two ranks by their order alone, and may hold a send up until its receive is posted.
So all tasks of all stages are put in one order, that in which they would end, with each task's message right behind it.
Every stage keeps to that order. The earliest thing not yet done can then always be done, so nothing waits for ever.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np

Bytes = TypeVar("Bytes", float, np.ndarray)

Schedule = Literal["1f1b", "gpipe", "interleaved_1f1b", "zero_bubble", "interleaved_zero_bubble"]


class ChunkSeconds(NamedTuple):
    """For one microbatch."""

    forward: float
    backward: float
    weights: float = 0.0
    """The part of `backward` that a zero-bubble schedule defers."""


TYPICAL_SECONDS = ChunkSeconds(1.0, 2.0, 0.8)
"""Other times would order the messages just as safely."""


@dataclass(frozen=True)
class Task:
    """One pass of one microbatch through one chunk of the model."""

    chunk: int
    microbatch: int
    is_backward: bool
    is_for_weights: bool = False
    """Whether it computes the deferred weight gradients (dW). Such a task takes no message and sends none."""

    @property
    def source(self) -> "Task":
        """The task whose result this one takes. At the model's ends, its chunk is out of range."""
        return Task(self.chunk - self._direction, self.microbatch, self.is_backward)

    @property
    def target(self) -> "Task":
        """The task that takes this one's result."""
        return Task(self.chunk + self._direction, self.microbatch, self.is_backward)

    @property
    def _direction(self) -> int:
        return -1 if self.is_backward else 1


class TimedTask(NamedTuple):
    task: Task
    start: float
    end: float


class Action(NamedTuple):
    task: Task
    is_receive: bool
    """If so, post the receive of what the task takes. If not, run the task and send its result on."""


def open_schedules(can_defer: bool) -> list[Schedule]:
    """Return the schedules worth trying, the simplest first. GPipe is never faster than 1F1B, nor smaller."""
    schedules: list[Schedule] = ["1f1b", "zero_bubble", "interleaved_1f1b", "interleaved_zero_bubble"]
    return [schedule for schedule in schedules if can_defer or not is_zero_bubble(schedule)]


def chunks_per_rank(schedule: Schedule, num_stages: int) -> int:
    """Chunk k of the model runs on stage k modulo the number of stages."""
    return 2 if schedule.startswith("interleaved") and num_stages > 1 else 1


def is_zero_bubble(schedule: Schedule) -> bool:
    return schedule.endswith("zero_bubble")


def defers_weights(schedule: Schedule, num_stages: int, chunk: int) -> bool:
    """Whether the chunk's weights get a task of their own. Nothing waits for the first chunk's backward pass."""
    return is_zero_bubble(schedule) and num_stages > 1 and chunk > 0


def in_flight(schedule: Schedule, num_stages: int, count: int, chunk: int, laps: int = 1) -> int:
    """Return how many of `count` microbatches may have their activations alive in a chunk at once."""
    if num_stages == 1:
        return 1
    if schedule == "gpipe":
        return count
    if laps > 1:
        return min(count, 2 * num_stages)
    if chunks_per_rank(schedule, num_stages) == 1:
        return min(count, num_stages - chunk)

    # A stage's second chunk holds a microbatch while that goes on to the last stage and comes back, up to a round of
    # them. Its first chunk holds a whole round more.
    later_stages = num_stages - chunk % num_stages - 1
    on_their_way = min(num_stages, 2 * later_stages + 1)
    return min(count, on_their_way + (num_stages if chunk < num_stages else 0))


def deferred_in_flight(schedule: Schedule, num_stages: int, count: int, chunk: int) -> int:
    """Return how many microbatches may be waiting for their deferred weight gradients in a chunk."""
    return min(count, chunk % num_stages) if defers_weights(schedule, num_stages, chunk) else 0


def messages_held(schedule: Schedule, num_stages: int, count: int, chunk: int, laps: int = 1) -> int:
    """Return the most send and receive buffers that a chunk holds at once.

    That is one for each microbatch in flight on the chunk before it, one being received, and one being sent.
    """
    return in_flight(schedule, num_stages, count, max(chunk - 1, 0), laps) + 2


def bytes_in_flight(
    schedule: Schedule,
    num_stages: int,
    count: int,
    chunk: int,
    laps: int,
    *,
    activation_bytes: Bytes,
    message_bytes: Bytes,
    deferred_bytes: Bytes,
) -> Bytes:
    """Return the most that a chunk holds for the microbatches on their way, from what it holds for one."""
    return (
        in_flight(schedule, num_stages, count, chunk, laps) * activation_bytes
        + messages_held(schedule, num_stages, count, chunk, laps) * message_bytes
        + deferred_in_flight(schedule, num_stages, count, chunk) * deferred_bytes
    )


def idle_seconds(schedule: Schedule, num_stages: int, count: int, seconds: ChunkSeconds) -> float:
    """Return the pipeline bubble: how long a stage waits in a step, if all chunks take equally long."""
    forward, backward, weights = seconds
    if not is_zero_bubble(schedule):
        weights = 0.0
    inputs = backward - weights
    others = num_stages - 1
    lacking = -count % num_stages

    for_first_input = others * forward  # the last stage waits so
    for_first_gradient = others * inputs + (lacking * forward if count < num_stages else 0)  # and the first stage so
    unfilled = others * (forward + inputs - weights)

    # An interleaved stage waits out the microbatches that its last round lacks.
    short_round = (chunks_per_rank(schedule, num_stages) - 1) * lacking * (forward + inputs)
    return max(for_first_input, for_first_gradient, unfilled) + short_round


def tasks_of(schedule: Schedule, num_stages: int, count: int, stage: int, laps: int = 1) -> list[Task]:
    """Return a stage's passes over `count` microbatches, in order. Each lap of the stages has chunks of its own."""
    per_rank = chunks_per_rank(schedule, num_stages) * laps
    chunks = [stage + index * num_stages for index in range(per_rank)]

    # A stage turns to its other chunk after a round of as many microbatches as there are stages. A short last round
    # is filled up here, and its extra tasks dropped below, so that it is ordered like any other.
    rounds = [range(start, start + num_stages) for start in range(0, count, num_stages)]
    forwards = [Task(chunk, index, False) for round_ in rounds for chunk in chunks for index in round_]
    backwards = [Task(chunk, index, True) for round_ in rounds for chunk in reversed(chunks) for index in round_]

    later_stages = num_stages - stage - 1
    ahead = later_stages * min(per_rank, 2) + (per_rank - 1) * num_stages
    if schedule == "gpipe" and num_stages > 1:
        ahead = len(forwards)

    tasks = forwards[:ahead]
    for index, backward in enumerate(backwards):
        if ahead + index < len(forwards):
            tasks.append(forwards[ahead + index])
        tasks.append(backward)
    tasks = [task for task in tasks if task.microbatch < count]
    return _with_weights_tasks(tasks, schedule, num_stages, delay=stage)


def _with_weights_tasks(tasks: Sequence[Task], schedule: Schedule, num_stages: int, delay: int) -> list[Task]:
    ordered = []
    waiting: deque[Task] = deque()
    for task in tasks:
        ordered.append(task)
        if task.is_backward and defers_weights(schedule, num_stages, task.chunk):
            waiting.append(replace(task, is_for_weights=True))
        if len(waiting) > delay:
            ordered.append(waiting.popleft())
    return [*ordered, *waiting]


def simulate(schedule: Schedule, num_stages: int, count: int, seconds: Sequence[ChunkSeconds]) -> list[list[TimedTask]]:
    """Return each stage's tasks, with start and end, given each chunk's seconds."""
    laps = len(seconds) // num_stages // chunks_per_rank(schedule, num_stages)
    queues = [deque(tasks_of(schedule, num_stages, count, stage, laps)) for stage in range(num_stages)]
    timelines: list[list[TimedTask]] = [[] for _ in queues]
    ends: dict[Task, float] = {}

    def is_ready(task: Task) -> bool:
        return task.is_for_weights or task.source in ends or not 0 <= task.source.chunk < len(seconds)

    def duration(task: Task) -> float:
        forward, backward, weights = seconds[task.chunk]
        if not task.is_backward:
            return forward
        if task.is_for_weights:
            return weights
        return backward - weights if defers_weights(schedule, num_stages, task.chunk) else backward

    while any(queues):
        done_before = len(ends)
        for queue, timeline in zip(queues, timelines, strict=True):
            while queue and is_ready(queue[0]):
                task = queue.popleft()
                free_at = timeline[-1].end if timeline else 0.0
                start = max(free_at, ends.get(task.source, 0.0))
                ends[task] = start + duration(task)
                timeline.append(TimedTask(task, start, ends[task]))
        assert len(ends) > done_before, "the schedule waits for itself"
    return timelines


@lru_cache(maxsize=256)
def actions_of(schedule: Schedule, num_stages: int, count: int, stage: int, laps: int = 1) -> tuple[Action, ...]:
    """Return all that a stage does in a step of `count` microbatches, whatever their shapes."""
    num_chunks = num_stages * chunks_per_rank(schedule, num_stages) * laps
    timelines = simulate(schedule, num_stages, count, [TYPICAL_SECONDS] * num_chunks)
    everything = [timed for timeline in timelines for timed in timeline]
    everything.sort(key=lambda timed: (timed.end, timed.task.chunk))

    actions = []
    for task, _, _ in everything:
        target = task.target
        if task.chunk % num_stages == stage:
            actions.append(Action(task, is_receive=False))
        elif not task.is_for_weights and 0 <= target.chunk < num_chunks and target.chunk % num_stages == stage:
            actions.append(Action(target, is_receive=True))
    return tuple(actions)
