import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel import ConfigurationError
from accel.costs.layers import LayerCost, ModelCosts, Weight
from accel.costs.link import Link
from accel.parallel.pipeline.plan.schedules import in_flight, simulate
from accel.parallel.pipeline.plan.search import Problem, candidates, search
from accel.parallel.pipeline.plan.tables import Tables

INSTANT = Link(bandwidth=1e9, latency=0, source="")
SCHEDULES = st.sampled_from(["1f1b", "gpipe", "interleaved_1f1b"])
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


@given(
    LAYERS,
    st.lists(st.integers(1, 10**7), min_size=7, max_size=7),
    st.sampled_from([2, 4]),
    SCHEDULES,
    st.floats(2e7, 2e8),
)
def test_search_equals_brute_force(layers, sizes, world_size, schedule, limit):
    costs, problem = costs_of(layers, sizes), Problem(world_size, schedule, limit, batch_size=4, global_batch_size=8)
    fastest, smallest = math.inf, math.inf
    for candidate in candidates(problem, len(layers)):
        tables = Tables(costs, schedule, candidate)
        for cuts in itertools.combinations(range(1, len(layers)), tables.chunks - 1):
            plan = tables.plan([0, *cuts, len(layers)])
            smallest = min(smallest, needed := max(plan.memory) * tables.per_rank)
            fastest = min(fastest, plan.seconds if needed <= limit else math.inf)
    if fastest == math.inf:
        with pytest.raises(ConfigurationError, match=f"smallest needs {smallest / 2**30:.3g} GB"):
            search(costs, problem)
    else:
        assert search(costs, problem).seconds == pytest.approx(fastest)


@given(SCHEDULES, st.integers(2, 4), st.integers(1, 9))
def test_formula_matches_the_simulated_schedule_when_stages_are_even(schedule, stages, rounds):
    chunks, count = stages * (2 if "interleaved" in schedule else 1), rounds * stages
    costs = ModelCosts({1: [LayerCost(1, 2, 0, 0)] * chunks}, [], 0, 0, INSTANT)
    plan = search(costs, Problem(stages, schedule, 1e9, 1, count, num_stages=stages, recompute=False))
    timeline = simulate(schedule, stages, count, [(1, 2)] * chunks)
    assert plan.seconds == pytest.approx(max(line[-1][2] for line in timeline), rel=1e-3)
    for chunk in range(chunks):
        changes = [-1 if task.is_backward else 1 for task, _, _ in timeline[chunk % stages] if task.chunk == chunk]
        assert max(itertools.accumulate(changes)) <= in_flight(schedule, stages, count, chunk)


def test_recomputation_is_chosen_only_when_memory_needs_it():
    costs = ModelCosts({1: [LayerCost(1, 2, 100, 0)] * 4}, [], 0, 0, INSTANT)
    assert [search(costs, Problem(2, "gpipe", limit, 1, 8)).candidate.recompute for limit in (10**4, 300)] == [
        False,
        True,
    ]
