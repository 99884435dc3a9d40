import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel import ConfigurationError
from accel.costs.layers import LayerCost, ModelCosts, Weight
from accel.costs.link import Link
from accel.parallel.pipeline.plan.schedules import ChunkSeconds, in_flight, simulate
from accel.parallel.pipeline.plan.search import Problem, candidates, search
from accel.parallel.pipeline.plan.tables import Tables

INSTANT = Link(bandwidth=1e9, latency=0, source="")
SCHEDULES = st.sampled_from(["1f1b", "gpipe", "interleaved_1f1b", "zero_bubble", "interleaved_zero_bubble"])
LAYERS = st.lists(st.builds(LayerCost, *[st.floats(1e-3, 0.1)] * 2, *[st.floats(1e3, 1e7)] * 2), min_size=4, max_size=7)


def costs_of(layers, sizes):
    weights = [Weight(size, index != 1, (index,)) for index, size in enumerate(sizes[: len(layers)])]
    return ModelCosts(
        {4: layers},
        [*weights, Weight(10**6, True, (0, len(layers) - 1))],
        2,
        1e-10,
        Link(bandwidth=1e9, latency=1e-4, source=""),
    )


def deferrable_of(costs, share=0.4):
    profiles = {
        rows: [LayerCost(0, share * layer.backward, layer.activation_bytes, 0) for layer in layers]
        for rows, layers in costs.profiles.items()
    }
    return replace(costs, profiles=profiles, weights=[])


@given(
    LAYERS,
    st.lists(st.integers(1, 10**7), min_size=7, max_size=7),
    st.sampled_from([2, 4]),
    st.none() | SCHEDULES,
    st.floats(2e7, 2e8),
    st.booleans(),
)
def test_search_equals_brute_force(layers, sizes, world_size, schedule, limit, shard_optimizer):
    costs = costs_of(layers, sizes)
    deferrable = deferrable_of(costs)
    problem = Problem(world_size, schedule, limit, batch_size=4, global_batch_size=8, shard_optimizer=shard_optimizer)
    fastest = by_slowest_chunk = smallest = math.inf
    for candidate in candidates(problem, len(layers)):
        tables = Tables(costs, candidate, deferrable)
        for cuts in itertools.combinations(range(1, len(layers)), tables.chunks - 1):
            plan = tables.plan([0, *cuts, len(layers)])
            smallest = min(smallest, needed := max(plan.memory) * tables.per_rank)
            if needed <= limit:
                fastest = min(fastest, plan.seconds)
                slowest_chunk = max(tables.seconds[run] for run in itertools.pairwise(plan.bounds))
                by_slowest_chunk = min(by_slowest_chunk, tables.base + slowest_chunk)
    if fastest == math.inf:
        with pytest.raises(ConfigurationError, match=f"smallest needs {smallest / 2**30:.3g} GB"):
            search(costs, problem, deferrable)
    else:
        # The two bounds are one, unless a rank has several chunks.
        assert fastest - 1e-9 <= search(costs, problem, deferrable).seconds <= by_slowest_chunk + 1e-9


@given(SCHEDULES, st.integers(2, 4), st.integers(1, 9))
def test_formula_matches_the_simulated_schedule_when_stages_are_even(schedule, stages, rounds):
    chunks, count = stages * (2 if "interleaved" in schedule else 1), rounds * stages
    costs = ModelCosts({1: [LayerCost(1, 2, 0, 0)] * chunks}, [], 0, 0, INSTANT)
    plan = search(
        costs, Problem(stages, schedule, 1e9, 1, count, num_stages=stages, recompute=False), deferrable_of(costs)
    )
    timeline = simulate(schedule, stages, count, [ChunkSeconds(1, 2, 0.8)] * chunks)
    assert plan.seconds == pytest.approx(max(line[-1][2] for line in timeline), rel=1e-3)
    for chunk in range(chunks):
        tasks = [task for task, _, _ in timeline[chunk % stages] if task.chunk == chunk and not task.is_for_weights]
        changes = [-1 if task.is_backward else 1 for task in tasks]
        assert max(itertools.accumulate(changes)) <= in_flight(schedule, stages, count, chunk)


def test_recomputation_is_chosen_only_when_memory_needs_it():
    costs = ModelCosts({1: [LayerCost(1, 2, 100, 0)] * 4}, [], 0, 0, INSTANT)
    assert [search(costs, Problem(2, "gpipe", limit, 1, 8)).candidate.recompute for limit in (10**4, 300)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("share", "changes", "schedule"),
    [
        (0.4, {}, "interleaved_zero_bubble"),
        (0.4, {"cuts": (2,)}, "zero_bubble"),
        (0.4, {"can_defer": False}, "interleaved_1f1b"),
        (0.0, {"cuts": (2,)}, "1f1b"),  # all weights are frozen
    ],
)
def test_the_schedule_is_chosen_where_none_is_asked_for(share, changes, schedule):
    costs = ModelCosts({1: [LayerCost(1, 2, 100, 0)] * 4}, [], 0, 0, INSTANT)
    plan = search(costs, Problem(2, None, 1e9, 1, 8, **changes), deferrable_of(costs, share))
    assert plan.candidate.schedule == schedule


def test_a_divided_optimizer_leaves_a_rank_its_share_of_whole_weights():
    weights = [Weight(100, True, (0,)), Weight(100, True, (0,)), Weight(180, True, (1,)), Weight(20, True, (1,))]
    costs = ModelCosts({1: [LayerCost(1, 2, 0, 0)] * 2}, weights, 2, 0, INSTANT)
    problem = Problem(4, None, 790, 1, 8, num_stages=2)
    with pytest.raises(ConfigurationError, match="set shard_optimizer"):
        search(costs, problem)
    assert search(costs, replace(problem, shard_optimizer=True)).memory == [400 + 2 * 100, 400 + 2 * 180]
