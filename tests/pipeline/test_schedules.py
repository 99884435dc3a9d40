import itertools
from collections import deque
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel.costs.schedules import (
    ChunkSeconds,
    Schedule,
    Task,
    actions_of,
    chunks_per_rank,
    deferred_in_flight,
    defers_weights,
    idle_seconds,
    in_flight,
    messages_held,
    simulate,
    tasks_of,
)

SCHEDULES = get_args(Schedule)
LAYOUTS = [
    (schedule, stages, count)
    for schedule in SCHEDULES
    for stages in range(1, 6)
    for count in [*range(3 * stages + 2), 37]
]


def play(schedule, stages, count, directions, laps):
    """Run the stages under the strictest rules that a backend may have, and return the tasks that got done.

    A send and a receive both block until the peer is at the other half, and are matched by their order alone.
    """
    chunks = stages * chunks_per_rank(schedule, stages) * laps
    programs = [deque() for _ in range(stages)]
    for stage, program in enumerate(programs):
        for task, is_receive in actions_of(schedule, stages, count, stage, laps):
            step = -1 if task.is_backward else 1
            if task.is_backward not in directions:
                continue
            if is_receive:
                program.append(("receive", task, (task.chunk - step) % stages))
                continue
            program.append(("run", task, None))
            if not task.is_for_weights and 0 <= task.chunk + step < chunks:
                following = Task(task.chunk + step, task.microbatch, task.is_backward)
                program.append(("send", following, following.chunk % stages))

    done, delivered = {}, set()
    while any(programs):
        left = sum(map(len, programs))
        for stage, program in enumerate(programs):
            kind, task, peer = program[0] if program else (None, None, None)
            if kind == "run":
                assert task not in done
                if task.is_for_weights:
                    assert Task(task.chunk, task.microbatch, True) in done
                else:
                    assert task in delivered or task.chunk == (chunks - 1 if task.is_backward else 0)
                if task.is_backward and False in directions:
                    assert Task(task.chunk, task.microbatch, False) in done
                done[program.popleft()[1]] = None
            elif kind == "send" and programs[peer] and programs[peer][0][::2] == ("receive", stage):
                assert programs[peer].popleft()[1] == task
                delivered.add(program.popleft()[1])
        assert sum(map(len, programs)) < left, f"{schedule} on {stages} stages hangs with {count} microbatches"
    return done


def assert_all_gets_done(schedule, stages, count, directions, laps=1):
    chunks = stages * chunks_per_rank(schedule, stages) * laps
    wanted = {Task(*fields) for fields in itertools.product(range(chunks), range(count), directions)}
    if "zero_bubble" in schedule:
        wanted |= {Task(task.chunk, task.microbatch, True, True) for task in wanted if task.is_backward and task.chunk}
    assert set(play(schedule, stages, count, directions, laps)) == wanted


@pytest.mark.parametrize("directions", [(False, True), (False,), (True,)], ids=["training", "forward", "backward"])
def test_no_schedule_hangs_even_if_every_message_blocks(directions):
    for layout in LAYOUTS:
        assert_all_gets_done(*layout, directions)


@given(st.sampled_from(SCHEDULES[-2:]), st.integers(1, 10), st.integers(0, 24))
def test_no_zero_bubble_schedule_hangs_on_any_stages_and_microbatches(schedule, stages, count):
    assert_all_gets_done(schedule, stages, count, (False, True))


@given(st.sampled_from(SCHEDULES), st.integers(2, 5), st.integers(0, 16), st.integers(2, 4))
def test_several_laps_neither_hang_nor_need_more_memory_than_is_priced(schedule, stages, count, laps):
    assert_all_gets_done(schedule, stages, count, (False, True), laps)
    for chunk in range(stages * chunks_per_rank(schedule, stages) * laps):
        tasks = [task for task in tasks_of(schedule, stages, count, chunk % stages, laps) if task.chunk == chunk]
        changes = [-1 if task.is_backward else 1 for task in tasks if not task.is_for_weights]
        assert max(itertools.accumulate(changes, initial=0)) <= in_flight(schedule, stages, count, chunk, laps)


@pytest.mark.parametrize("schedule", SCHEDULES[-2:])
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_with_three_equal_parts_a_stage_waits_only_for_its_first_input(schedule, stages):
    per_rank = chunks_per_rank(schedule, stages)
    seconds = ChunkSeconds(1, 2, 1)
    count = 4 * stages
    timelines = simulate(schedule, stages, count, [seconds] * stages * per_rank)
    idle = max(timeline[-1].end for timeline in timelines) - 3 * count * per_rank
    assert idle == stages - 1 == idle_seconds(schedule, stages, count, seconds)


def test_no_number_of_microbatches_needs_more_memory_than_is_priced():
    for schedule, stages, count in LAYOUTS:
        for chunk in range(stages * chunks_per_rank(schedule, stages)):
            tasks = [task for task in tasks_of(schedule, stages, count, chunk % stages) if task.chunk == chunk]
            changes = [-1 if task.is_backward else 1 for task in tasks if not task.is_for_weights]
            assert max(itertools.accumulate(changes, initial=0)) <= in_flight(schedule, stages, count, chunk)

            waiting = 0
            for task in tasks:
                if task.is_for_weights:
                    waiting -= 1
                    continue
                assert waiting <= deferred_in_flight(schedule, stages, count, chunk)
                waiting += task.is_backward and defers_weights(schedule, stages, chunk)

            # An input is held from when its receive is posted until the backward pass.
            held = [0]
            for task, is_receive in actions_of(schedule, stages, count, chunk % stages):
                if task.chunk == chunk and chunk and is_receive != task.is_backward and not task.is_for_weights:
                    held.append(held[-1] + (1 if is_receive else -1))
            assert max(held) <= messages_held(schedule, stages, count, chunk)


def test_an_uneven_count_keeps_the_memory_of_an_interleaved_schedule():
    assert in_flight("interleaved_1f1b", 4, 1001, chunk=0) == in_flight("interleaved_1f1b", 4, 8, chunk=0) == 8
