"""Joined rows and attention over them, against each row alone."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import varlen

from accel.common.devices import HOST
from accel.parallel.dropout.hashing import span_mask
from accel.parallel.spans import attention, on_device, on_host, tiles
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tree import NO_PARENT, Order, lay_out

HEADS = 4
SIZE = 8

# Few distinct pieces make shared, nested and equal rows, and rows that are prefixes of others.
pieces = st.sampled_from([(1,), (2, 2), (3, 4, 5), (3, 4, 6, 7), (8,) * 6])
texts = st.lists(st.lists(pieces, max_size=4).map(lambda row: sum(row, ())), min_size=1, max_size=6).filter(any)
reaches = st.builds(Reach, st.booleans(), st.none() | st.integers(0, 7), st.none() | st.integers(1, 7))


def laid_out(rows, shares=True, shortest=1, fillers=0):
    arrays = [np.array(row, dtype=np.int64) for row in rows]
    order = Order.sharing(arrays, [range(len(rows))], shortest) if shares else Order.apart(list(map(len, rows)))
    return lay_out(order, (len(rows), max(map(len, rows))), order.tokens + fillers)


def row_by_row(query, key, value, spans, reach, scale, cap=None, sinks=None, seeds=None, dropout=0.0):
    """(tokens, heads, size) for each row's tokens in turn."""
    outputs = []
    for row in spans.grid:
        own = row[row >= 0]
        distance = torch.arange(len(own))[:, None] - torch.arange(len(own))
        allowed = (distance >= 0) | (not reach.is_causal)
        if reach.window is not None:
            allowed &= distance.abs() <= reach.window
        if reach.chunk is not None:
            allowed &= torch.block_diag(*[torch.ones(reach.chunk, reach.chunk)] * 30).bool()[: len(own), : len(own)]
        keys, values = (tensor[own].repeat_interleave(HEADS // key.shape[1], 1) for tensor in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[own], keys) * scale
        scores = (scores if cap is None else cap * torch.tanh(scores / cap)).masked_fill(~allowed, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(own), 1)], -1)
        weights = scores.softmax(-1)[..., : len(own)]
        if dropout:
            weights = weights * span_mask(seeds[0][:, own], torch.arange(len(own)), dropout) / (1 - dropout)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs)


def assert_as_row_by_row(attend, spans, reach, groups=2, value_size=SIZE, with_sinks=False, **options):
    generator = torch.Generator().manual_seed(0)
    tokens = len(spans.places)
    shapes = [(tokens, HEADS, SIZE), (tokens, groups, SIZE), (tokens, groups, value_size), *[(HEADS,)] * with_sinks]
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    sinks = {"sinks": inputs[3]} if with_sinks else {}
    expected = row_by_row(*inputs[:3], spans, reach, 0.4, **sinks, **options)
    options.pop("seeds", None)
    found = attend(*inputs[:3], spans, reach, 0.4, **sinks, **options)[spans.grid[spans.grid >= 0]]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    pull = torch.randn(expected.shape, generator=generator)
    gradients = [torch.autograd.grad(output, inputs, pull) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-5)


def on_the_host(query, key, value, *args, **options):
    as_in_a_model = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return attention.span_attention(*as_in_a_model, *args, **options)[0]


def documented_varlen(query, key, value, query_bounds, key_bounds, most_queries, most_keys, scale, window_size, **_):
    """Sequence by sequence. As in FlashAttention, the last query stands at the last key, and -1 is no limit."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    before, after = (limit if limit >= 0 else torch.inf for limit in window_size)
    outputs = []
    for ours, theirs in zip(*map(itertools.pairwise, (query_bounds.tolist(), key_bounds.tolist())), strict=True):
        queries, keys, values = query[slice(*ours)], key[slice(*theirs)], value[slice(*theirs)]
        assert 0 < len(queries) <= most_queries and len(keys) <= most_keys
        distance = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        by_head = (tensor.float().transpose(0, 1) for tensor in (queries, keys, values))
        mask = (distance <= before) & (-distance <= after)
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(texts, st.integers(1, 5))
def test_each_row_is_a_path_of_spans_with_its_own_tokens(rows, shortest):
    spans = laid_out(rows, shortest=shortest)
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True)
    joined = spans.join(padded)[0]
    span_of = torch.bucketize(torch.arange(len(joined)), spans.bounds[1:], right=True)
    for row, tokens in zip(spans.grid, rows, strict=True):
        own = row[row >= 0]
        assert tuple(joined[own].tolist()) == tokens
        assert (spans.places[own] % padded.shape[1]).tolist() == list(range(len(tokens)))
        path = span_of[own].unique_consecutive().tolist()
        assert spans.parents[path].tolist() == [NO_PARENT, *path][:-1]
        assert sum(spans.bounds[span + 1] - spans.bounds[span] for span in path) == len(tokens)
    if shortest == 1:
        assert len(joined) == len({row[:end] for row in rows for end in range(1, len(row) + 1)})


def test_a_short_prefix_is_not_shared():
    spans = laid_out([(0, 1, 2), (0, 3, 4), (0, 5, 6)], shortest=8)
    assert spans.bounds.tolist() == [0, 3, 6, 9]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(texts, reaches, st.sampled_from([1, 2, 4]), st.sampled_from([None, None, 2.0]), st.booleans(), st.integers(0, 9))
def test_attention_is_that_of_each_row_alone(rows, reach, groups, cap, with_sinks, fillers):
    spans = laid_out(rows, shares=reach.is_causal, fillers=fillers)
    for attend in (on_the_host, on_device.on_padded_rows):
        assert_as_row_by_row(attend, spans, reach, groups, with_sinks=with_sinks, cap=cap)


@pytest.mark.parametrize("reach", [Reach(True), Reach(True, 140), Reach(False, 20), Reach(True, chunk=100)], ids=str)
@pytest.mark.parametrize("value_size", [SIZE, 4])
def test_rows_longer_than_a_block(reach, value_size):
    rows = [(1,) * 150 + (2,) * 450, (1,) * 150 + (3,) * 140, (1,) * 30, (4,) * 129, (5,) * 129]
    assert_as_row_by_row(on_the_host, laid_out(rows, reach.is_causal), reach, value_size=value_size)


@pytest.mark.parametrize("is_causal", [True, False])
def test_dropout_draws_by_each_key_s_position(is_causal, monkeypatch):
    spans = laid_out([(1,) * 5 + (2,) * 130, (1,) * 5 + (3,) * 4, (4,) * 3], is_causal)
    seeds = torch.randint(2**31, (1, HEADS, len(spans.places)), generator=torch.Generator().manual_seed(1)).int()
    monkeypatch.setattr(attention, "attention_seeds", lambda query: seeds)
    assert_as_row_by_row(on_the_host, spans, Reach(is_causal), with_sinks=True, seeds=seeds, dropout=0.3)


def test_padded_rows_keep_no_more_for_the_backward_pass_than_the_joined_tokens():
    spans = laid_out([(0,) * 40 + (row,) for row in range(1, 21)])
    assert_as_row_by_row(on_device.on_padded_rows, spans, Reach(True), with_sinks=True, cap=2.0)
    query = torch.randn(60, HEADS, SIZE, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        on_device.on_padded_rows(query, query, query, spans, Reach(True), 1.0, cap=2.0)
    assert max(kept) <= query.numel()


def test_the_host_takes_one_call_for_each_span_and_one_for_equal_rows():
    def planned(rows):
        spans = laid_out(rows)
        return tiles.plan(tuple(spans.bounds.tolist()), tuple(spans.parents.tolist()), Reach(True), False).tiles

    assert len(planned([(row,) * 9 for row in range(50)])) == 1
    ragged = planned([(0,) * 9 + (row,) * row for row in range(1, 20)])
    assert len(ragged) == 20 and all(tile.positions is None for tile in ragged)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(texts, st.booleans(), st.none() | st.integers(0, 7), st.integers(0, 9))
def test_the_tables_of_the_variable_length_kernel(rows, is_causal, window, fillers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "varlen_attn", documented_varlen)
        spans = laid_out(rows, shares=is_causal, fillers=fillers)
        assert_as_row_by_row(on_device.variable_length, spans, Reach(is_causal, window))


def blind_to_windows(*args, window_size, **options):
    return documented_varlen(*args, window_size=(-1, window_size[1]), **options)


@pytest.mark.parametrize(("kernel", "is_used"), [(documented_varlen, True), (blind_to_windows, False), (None, False)])
def test_the_variable_length_kernel_is_used_only_after_its_trial(kernel, is_used, monkeypatch):
    monkeypatch.setattr(on_device, "_proven", set())
    if kernel:  # torch's own has no kernel for the host
        monkeypatch.setattr(varlen, "varlen_attn", kernel)
    on_device.try_kernel(HOST, SIZE)
    query = torch.zeros(1, HEADS, SIZE, dtype=torch.bfloat16)
    assert on_device.has_kernel(query, query) == is_used
    assert not on_device.has_kernel(query.float(), query.float())


@pytest.mark.parametrize("cap", [None, 3.0])
def test_mixed_precision(cap):
    spans = laid_out([(1,) * 5 + (2,) * 6, (1,) * 5 + (3,) * 4])
    inputs = [torch.randn(15, heads, SIZE, generator=torch.Generator().manual_seed(heads)) for heads in (HEADS, 2, 2)]
    results = []
    for is_mixed in (False, True):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        with torch.autocast(HOST.type, torch.bfloat16, enabled=is_mixed):
            output = on_the_host(*leaves, spans, Reach(True, 6), cap=cap)
        assert output.dtype == (torch.bfloat16 if is_mixed else torch.float32)
        results.append([output.float(), *torch.autograd.grad(output.float().square().sum(), leaves)])
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.02 * exact.norm()  # bfloat16 has 8 bits


def test_the_operator_says_what_it_returns():
    spans = laid_out([(1, 1, 2), (1, 1, 3, 3)])
    inputs = [torch.randn(5, heads, SIZE, requires_grad=True) for heads in (HEADS, 2, 2)]
    arguments = (*inputs, None, spans.bounds, spans.parents, None, None, True, None, None, 0.3, None, 0.0)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    assert set(torch.library.opcheck(on_host.attend, arguments, test_utils=checks).values()) == {"SUCCESS"}
