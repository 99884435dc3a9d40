import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from accel.costs.layers import LayerCost, ModelCosts, Weight
from accel.costs.link import DEFAULT_LINK
from accel.costs.memory import ModelSize, rank_bytes
from accel.costs.passes import estimate_passes, time_memory, with_activation_bytes
from accel.costs.rates import Rates

LAYERS = 5
USES = st.sets(st.integers(0, LAYERS - 1), min_size=1).map(sorted).map(tuple)


@given(st.lists(st.builds(Weight, st.integers(1, 10**9), st.booleans(), USES), max_size=6))
def test_weight_tables_equal_counting_each_run_of_layers(weights):
    costs = ModelCosts({1: [LayerCost(1, 1, 1, 1)] * LAYERS}, weights, 2, 0, DEFAULT_LINK)
    for start, stop in itertools.combinations(range(LAYERS + 1), 2):
        run = set(range(start, stop))
        held = [weight for weight in weights if run.intersection(weight.layers)]
        trainable = [weight for weight in held if weight.is_trainable]
        shared = [weight for weight in trainable if not run.issuperset(weight.layers)]

        counted = [sum(weight.nbytes for weight in kind) for kind in (held, trainable, shared)]
        assert [table[start, stop] for table in costs.weight_tables] == counted


def test_a_whole_model_takes_what_a_step_of_adam_leaves():
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False).bfloat16(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model[1].parameters())
    model[1](torch.ones(2, 8)).sum().backward()
    optimizer.step()

    tensors = [*model.parameters(), *(weight.grad for weight in model[1].parameters())]
    tensors += [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    size = ModelSize.of(model, blocks=[], activations=0)
    assert rank_bytes(size, optimizer_states=2) == sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(
    ("division", "expected"),
    [
        ({}, 1000 + 400 + 800 + 7),
        ({"optimizer_shards": 4}, 1000 + 400 + 200 + 7),
        ({"stages": 4}, 550 + 7),
        ({"shards": 4}, 550 + 2 * 30 + 7),
        ({"shards": 4, "is_offloaded": True}, 2 * 30 + 7),
        ({"stages": 2, "shards": 2}, 550 + 2 * 30 + 7),
    ],
)
def test_each_way_of_dividing_a_model_divides_its_own_part(division, expected):
    size = ModelSize(parameters=1000, trainable=400, largest_unit=30, activations=7)
    assert rank_bytes(size, 2, **division) == expected


@pytest.mark.parametrize("trains", [True, False])
def test_only_a_layer_that_needs_a_gradient_keeps_its_input_and_has_a_backward_pass(trains):
    layer = nn.Linear(8, 4, bias=False).requires_grad_(trains)
    inputs = torch.ones(3, 8)

    def forward():
        return [layer(inputs)]

    _, kept = with_activation_bytes(forward, layer.parameters())
    seconds = estimate_passes(forward, moved_bytes=0, rates=Rates(flops=1, bytes_per_second=1))
    assert kept == (inputs.nbytes if trains else 0)
    assert seconds == pytest.approx((2 * 3 * 8 * 4, 4 * 3 * 8 * 4 if trains else 0))


@pytest.mark.parametrize(("weight_bytes", "expected"), [(0, 8), (4000, 8000), (2**40, 32 << 20)])
def test_timing_an_update_allocates_no_more_than_its_weights_and_gradients(weight_bytes, expected):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        time_memory(torch.device("cpu"), weight_bytes)
    assert max(event.cpu_memory_usage for event in profile.events()) == expected
