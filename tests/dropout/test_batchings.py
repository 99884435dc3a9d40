"""The same rows give the same gradient however they are batched, padded, recomputed or compiled."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint

from accel.data.microbatches import running
from accel.parallel.blocks import transform_blocks
from accel.parallel.dropout.portable import untied_modules
from accel.parallel.options import TrainingOptions
from tests.dropout.support import (
    ALL,
    BATCHINGS,
    WIDTH,
    Around,
    assert_batchings_agree,
    batch_of,
    gradient,
    keys_of,
    portable,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def drop(model, tensor):
    return F.dropout(tensor, 0.4, model.training)


def time_first(model, hidden, is_real):
    return drop(model, hidden.transpose(0, 1).contiguous()).transpose(0, 1)


def flattened(model, hidden, is_real):
    return drop(model, hidden.flatten(0, 1)).view_as(hidden)


def flattened_time_first(model, hidden, is_real):
    turned = hidden.transpose(0, 1)
    return drop(model, turned.flatten(0, 1)).view_as(turned).transpose(0, 1)


def channels_first(model, hidden, is_real):
    return F.dropout1d(drop(model, hidden.mT), 0.3, model.training).mT


def two_views(model, hidden, is_real):
    first, second = drop(model, torch.cat([hidden, hidden])).chunk(2)
    return first - 2 * second


def pooled_and_squeezed(model, hidden, is_real):
    return hidden * drop(model, hidden[:, 0].squeeze()).view(-1, 1, WIDTH)


def real_tokens(model, hidden, is_real):
    return hidden.masked_scatter(is_real[..., None], drop(model, hidden[is_real].tanh()))


def experts(model, hidden, is_real):
    tokens = hidden.flatten(0, 1)
    result = torch.zeros_like(tokens)
    for expert in range(WIDTH):
        (chosen,) = torch.where((tokens.topk(2).indices == expert).any(-1))
        if len(chosen):
            result.index_add_(0, chosen, model.expert(tokens[chosen]) * (expert + 1))
    return result.view_as(hidden)


def attention(model, hidden, is_real):
    turned = hidden.transpose(0, 1)
    return model.attention(turned, turned, turned, key_padding_mask=~is_real)[0].transpose(0, 1)


def encoder(model, hidden, is_real):
    if model.encoder.layers[0].self_attn.batch_first:
        return model.encoder(hidden, src_key_padding_mask=~is_real)
    return model.encoder(hidden.transpose(0, 1), src_key_padding_mask=~is_real).transpose(0, 1)


def build_encoder(batch_first=False, layers=2):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.3, batch_first=batch_first)
    return Around(encoder, encoder=nn.TransformerEncoder(layer, layers, enable_nested_tensor=False))


def build_experts():
    return Around(experts, expert=nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.4)))


PLAIN = [time_first, flattened, flattened_time_first, channels_first, two_views, pooled_and_squeezed, real_tokens]
MODELS = {
    **{function.__name__: lambda function=function: Around(function) for function in PLAIN},
    "experts": build_experts,
    "attention": lambda: Around(attention, attention=nn.MultiheadAttention(WIDTH, 2, 0.4)),
    "encoder": build_encoder,
    "encoder, rows first": lambda: build_encoder(batch_first=True),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_batchings_agree(build):
    model = portable(build().double())
    assert_batchings_agree(model)
    assert not untied_modules(model)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.permutations(range(8)), st.sets(st.integers(1, 7)))
def test_any_batching_agrees(order, cuts):
    model = portable(build_encoder(layers=1).double())
    ends = [0, *sorted(cuts), 8]
    batching = [order[start:end] for start, end in pairwise(ends)]
    torch.testing.assert_close(gradient(model, batching), gradient(model, ALL))


def in_another_thread(loss):
    """As on a device."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


def test_recomputed_blocks_draw_the_same():
    model = portable(build_encoder())
    wanted = gradient(model, ALL)
    transform_blocks(model, TrainingOptions(activation_checkpointing=True))
    assert torch.equal(gradient(model, ALL, in_another_thread), wanted)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # torch's, when they nest
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_models_own_checkpoints_draw_the_same(is_reentrant):
    def nested(model, hidden, is_real):
        def inner(hidden):
            return drop(model, model.dropout(hidden).sin()).sin()

        def outer(hidden):
            return inner(model.call(inner, inner(hidden)))

        hidden = model.call(outer, model.call(outer, hidden))
        return hidden.masked_scatter(is_real[..., None], model.call(inner, hidden[is_real]))

    model = Around(nested, dropout=nn.Dropout(0.1))
    model.call = lambda function, hidden: function(hidden)
    wanted = gradient(portable(model), ALL)
    model.call = lambda function, hidden: checkpoint(function, hidden, use_reentrant=is_reentrant)
    torch.testing.assert_close(gradient(model, ALL, in_another_thread), wanted)


@pytest.mark.slow
def test_compiled_blocks_draw_the_same_from_one_whole_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = portable(build_encoder(batch_first=True, layers=3))
    wanted = gradient(model, ALL)
    for layer in model.encoder.layers:
        layer.forward = torch.compile(layer.forward, backend=backend, fullgraph=True)
    torch.testing.assert_close(gradient(model, ALL), wanted)
    assert len(graphs) == 1


@pytest.mark.slow
def test_an_exported_graph_draws_the_same_for_any_rows():
    model = portable(build_encoder(layers=1))
    sizes = {"tokens": dict.fromkeys([0, 1], torch.export.Dim.AUTO)}
    graph = torch.export.export(model, (), batch_of([0, 1, 2]), dynamic_shapes=sizes, strict=False).module()
    for rows in BATCHINGS[1]:
        with running(keys_of(rows)):
            torch.testing.assert_close(graph(**batch_of(rows)), model(**batch_of(rows)))


def test_a_second_pass_and_a_copy_draw_the_same():
    model = portable(build_encoder())
    with running(keys_of([0, 1])):
        with torch.no_grad():
            first = model(**batch_of([0, 1]))
        torch.testing.assert_close(model(**batch_of([0, 1])), first)
        torch.testing.assert_close(copy.deepcopy(model)(**batch_of([0, 1])), first)


def test_without_keys_the_masks_are_random(caplog):
    model = portable(Around(flattened))
    assert model(**batch_of(ALL[0])) != model(**batch_of(ALL[0]))
    assert not caplog.records


def test_an_interrupt_leaves_later_passes_as_they_would_be():
    def interrupt(model, hidden, is_real):
        drop(model, hidden)
        raise KeyboardInterrupt

    model = portable(Around(flattened))
    wanted = gradient(model, ALL)
    model.function = interrupt
    with pytest.raises(KeyboardInterrupt):
        gradient(model, ALL)
    model.function = flattened
    assert torch.equal(gradient(model, ALL), wanted)
    assert not has_torch_function((wanted,))


def test_a_model_without_dropout_runs_under_no_mode_until_a_rate_rises():
    def watching(model, hidden, is_real):
        model.is_watched = has_torch_function((hidden,))
        return model.dropout(hidden)

    model = portable(Around(watching, dropout=nn.Dropout(0.0)))
    gradient(model, ALL)
    assert not model.is_watched
    assert not model.dropout._forward_pre_hooks

    model.dropout.p = 0.5
    assert_batchings_agree(model)


def test_looking_at_a_model_changes_nothing():
    model = Around(lambda model, hidden, _: drop(model, model.norm(hidden[:, 0]))[:, None], norm=nn.BatchNorm1d(WIDTH))
    before = copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    portable(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


class Replays(torch.autograd.Function):
    """As reversible layers do, it draws again in its backward pass from the same seed."""

    @staticmethod
    def forward(context, hidden):
        torch.manual_seed(1)
        return F.dropout(hidden)

    @staticmethod
    def backward(context, gradient):
        torch.manual_seed(1)
        return F.dropout(gradient)


class Part(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden):
        return self.function(hidden)


UNTIED = {
    "no rows": lambda: Part(lambda hidden: hidden * F.dropout(torch.ones(WIDTH, WIDTH)).sum(0)),
    "rows twice": lambda: Part(lambda hidden: hidden * F.dropout(hidden[:, 0] @ hidden[:, 0].T).mean()),
    "python": lambda: Part(lambda hidden: hidden * random.random()),
    "recurrent": lambda: nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5, batch_first=True),
    "autograd function": lambda: Part(Replays.apply),
}


@pytest.mark.parametrize("build", UNTIED.values(), ids=UNTIED)
def test_other_randomness_is_found_with_its_module(build):
    def layers(model, hidden, is_real):
        for layer in model.layers:
            hidden = layer(hidden)
            hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return drop(model, hidden)

    model = portable(Around(layers, layers=nn.ModuleList([build(), build()])))
    gradient(model, BATCHINGS[2])
    assert untied_modules(model) == ["layers.*"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda hidden: hidden + torch.randn_like(hidden),
        lambda hidden: hidden * torch.empty_like(hidden).uniform_(0.9, 1.1),
    ],
    ids=["noise", "jitter"],
)
def test_noise_is_the_same_in_any_batching(draw):
    model = portable(Around(lambda model, hidden, _: model.part(hidden), part=Part(draw)))
    assert_batchings_agree(model)
    assert not untied_modules(model)


def test_randomness_that_the_example_does_not_reach_is_found_when_it_comes():
    model = portable(Around(lambda _, hidden, is_real: hidden if is_real.all() else hidden + torch.randn(WIDTH)))
    assert not untied_modules(model)
    gradient(model, BATCHINGS[1])
    assert untied_modules(model)


def test_an_autograd_function_that_replays_its_draws_gets_the_right_gradient():
    model = portable(Around(lambda model, hidden, _: Replays.apply(drop(model, hidden))).double())

    def loss(weight):
        return torch.func.functional_call(model, {"embed.weight": weight}, (), batch_of([0, 1]))["loss"]

    with running(keys_of([0, 1])):
        assert torch.autograd.gradcheck(loss, model.embed.weight, fast_mode=True)
