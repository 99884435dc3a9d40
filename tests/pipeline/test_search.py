"""The planner's choice of cuts, against brute force and the simulated schedules."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel.common.flops import Rates
from accel.costs.counts import LayerCounts, PassCounts
from accel.costs.layouts import Layout
from accel.costs.network import Link, Network
from accel.costs.pricing import CostContext, Hardware
from accel.costs.schedules import ChunkSeconds, chunks_per_rank, simulate
from accel.costs.stage_pricing import StageCosts, tabulate_weights
from accel.costs.workload import Load, Weight, Workload

SCHEDULES = st.sampled_from(["1f1b", "gpipe", "interleaved_1f1b", "zero_bubble", "interleaved_zero_bubble"])
INSTANT = Network.of_link(Link(bandwidth=1e30, latency=0, source=""), 8, True, False)
HARDWARE = Hardware(Rates(flops=1, bytes_per_second=1e30), INSTANT)


def situation(flops, kept, weight_sizes, count, memory_limit=math.inf, recompute=False):
    """Each layer takes its `flops` in seconds forward, and twice that backward."""
    layers = len(flops)
    forward = np.zeros((4, layers))
    forward[0] = flops
    zeros, ones = np.zeros(layers), np.ones(layers)
    counts = LayerCounts(forward, 2 * forward, np.array(kept, float), zeros, zeros, ones, ones)
    users = {torch.nn.Parameter(torch.empty(size, device="meta")): (layer,) for layer, size in enumerate(weight_sizes)}
    counted = PassCounts(counts, users, [None, *map(str, range(1, layers))])
    workload = Workload(lambda tokens: counted, [1], length=1, optimizer_states=2)
    return CostContext(workload, HARDWARE, Load.of_size(1, count), recompute, memory_limit)


@given(
    st.lists(st.tuples(st.integers(1, 100), st.integers(1, 1000), st.integers(1, 100)), min_size=4, max_size=7),
    st.sampled_from(["1f1b", "gpipe", "zero_bubble"]),
    st.integers(2, 4),
    st.floats(1e3, 1e4),
    st.booleans(),
)
def test_the_cuts_are_those_that_brute_force_finds(layers, schedule, stages, limit, recompute):
    job = situation(*zip(*layers, strict=True), count=8, memory_limit=limit, recompute=recompute)
    layout = Layout(stages=stages, schedule=schedule)
    all_cuts = itertools.combinations(map(str, range(1, len(layers))), stages - 1)
    estimates = [StageCosts(replace(layout, split_points=cuts), job).estimate() for cuts in all_cuts]
    chosen = StageCosts(layout, job).estimate()
    if fitting := [each.seconds for each in estimates if each.memory <= limit]:
        assert chosen.memory <= limit and chosen.seconds == pytest.approx(min(fitting))
    else:
        assert chosen.memory == min(each.memory for each in estimates)


@given(SCHEDULES, st.integers(2, 4), st.integers(1, 9))
def test_the_estimate_matches_the_simulated_schedule_when_stages_are_even(schedule, stages, rounds):
    chunks, count = stages * chunks_per_rank(schedule, stages), rounds * stages
    job = situation([1] * chunks, [0] * chunks, [1] * chunks, count)
    estimate = StageCosts(Layout(stages=stages, schedule=schedule), job).estimate()
    timelines = simulate(schedule, stages, count, [ChunkSeconds(1, 2, 0.8)] * chunks)
    assert estimate.seconds == pytest.approx(max(timeline[-1].end for timeline in timelines), rel=0.01)


USES = st.sets(st.integers(0, 4), min_size=1).map(sorted).map(tuple)


@given(st.lists(st.builds(Weight, st.integers(1, 10**9), st.booleans(), USES), max_size=6))
def test_weight_tables_equal_counting_each_run_of_layers(weights):
    tables = tabulate_weights(tuple(weights), 5)
    for start, stop in itertools.combinations(range(6), 2):
        run = set(range(start, stop))
        held = [weight for weight in weights if run.intersection(weight.layers)]
        trainable = [weight for weight in held if weight.is_trainable]
        shared = [weight for weight in trainable if not run.issuperset(weight.layers)]
        counted = [sum(weight.nbytes for weight in kind) for kind in (held, trainable, shared)]
        assert [table[start, stop] for table in tables] == counted


def test_a_sharded_optimizer_leaves_a_replica_its_share_of_the_states():
    job = situation([1, 1], [0, 0], [100, 100], count=1)
    whole, sharded = (
        StageCosts(Layout(stages=2, replicas=4, shard_optimizer=each), job).estimate() for each in (False, True)
    )
    assert whole.memory - sharded.memory == 2 * 400 * 3 / 4


def test_a_size_that_can_be_traced_needs_no_trace_of_its_neighbours():
    counted = situation([1, 1], [0, 0], [1, 1], count=1).workload.first
    traced = []
    workload = Workload(lambda tokens: traced.append(tokens) or counted, [1, 4, 16, 64], length=1, optimizer_states=2)
    workload.at(64)
    assert traced == [1, 64]
