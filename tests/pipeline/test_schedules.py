import itertools
from collections import deque

import pytest

from accel.parallel.pipeline.plan.schedules import Task, actions_of, chunks_per_rank, in_flight, messages_held, tasks_of

LAYOUTS = [
    (schedule, stages, count)
    for schedule in ("1f1b", "gpipe", "interleaved_1f1b")
    for stages in range(1, 6)
    for count in [*range(3 * stages + 2), 37]
]


def play(schedule, stages, count, directions):
    """Run the stages under the strictest rules that a backend may have, and return the tasks that got done.

    A send and a receive both block until the peer is at the other half, and are matched by their order alone.
    """
    chunks = stages * chunks_per_rank(schedule, stages)
    programs = [deque() for _ in range(stages)]
    for stage, program in enumerate(programs):
        for task, is_receive in actions_of(schedule, stages, count, stage):
            step = -1 if task.is_backward else 1
            if task.is_backward not in directions:
                continue
            if is_receive:
                program.append(("receive", task, (task.chunk - step) % stages))
                continue
            program.append(("run", task, None))
            if 0 <= task.chunk + step < chunks:
                following = Task(task.chunk + step, task.microbatch, task.is_backward)
                program.append(("send", following, following.chunk % stages))

    done, delivered = [], set()
    while any(programs):
        left = sum(map(len, programs))
        for stage, program in enumerate(programs):
            kind, task, peer = program[0] if program else (None, None, None)
            if kind == "run":
                assert task in delivered or task.chunk == (chunks - 1 if task.is_backward else 0)
                if task.is_backward and False in directions:
                    assert Task(task.chunk, task.microbatch, False) in done
                done.append(program.popleft()[1])
            elif kind == "send" and programs[peer] and programs[peer][0][::2] == ("receive", stage):
                assert programs[peer].popleft()[1] == task
                delivered.add(program.popleft()[1])
        assert sum(map(len, programs)) < left, f"{schedule} on {stages} stages hangs with {count} microbatches"
    return done


@pytest.mark.parametrize("directions", [(False, True), (False,), (True,)], ids=["training", "forward", "backward"])
def test_no_schedule_hangs_even_if_every_message_blocks(directions):
    for schedule, stages, count in LAYOUTS:
        chunks = stages * chunks_per_rank(schedule, stages)
        wanted = {Task(*fields) for fields in itertools.product(range(chunks), range(count), directions)}
        done = play(schedule, stages, count, directions)
        assert set(done) == wanted and len(done) == len(wanted)


def test_no_number_of_microbatches_needs_more_memory_than_is_priced():
    for schedule, stages, count in LAYOUTS:
        for chunk in range(stages * chunks_per_rank(schedule, stages)):
            tasks = [task for task in tasks_of(schedule, stages, count, chunk % stages) if task.chunk == chunk]
            alive = itertools.accumulate((-1 if task.is_backward else 1 for task in tasks), initial=0)
            assert max(alive) <= in_flight(schedule, stages, count, chunk)

            # An input is held from when its receive is posted until the backward pass.
            held = [0]
            for task, is_receive in actions_of(schedule, stages, count, chunk % stages):
                if task.chunk == chunk and chunk and is_receive != task.is_backward:
                    held.append(held[-1] + (1 if is_receive else -1))
            assert max(held) <= messages_held(schedule, stages, count, chunk)


def test_an_uneven_count_keeps_the_memory_of_an_interleaved_schedule():
    assert in_flight("interleaved_1f1b", 4, 1001, chunk=0) == in_flight("interleaved_1f1b", 4, 8, chunk=0) == 8
