"""Joined rows and attention over them, against each row alone."""

import itertools
import logging
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.utils.flop_counter  # it must see the real operators, which some tests replace
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention

from accel.common import devices
from accel.common.compilation import autograd_within_operator
from accel.common.devices import HOST
from accel.kernels import attention as kernels
from accel.kernels import device_attention
from accel.kernels import flex_attention as flex
from accel.kernels.attention import Scoring
from accel.kernels.dropout_masks import span_mask
from accel.kernels.flex_attention import BLOCK, Visibility
from accel.kernels.spans import NO_PARENT, AttentionWindow, Order, lay_out
from accel.parallel.spans import attention

HEADS = 4
SIZE = 16

# Few distinct pieces make shared, nested and equal rows, and rows that are prefixes of others.
pieces = st.sampled_from([(1,), (2, 2), (3, 4, 5), (3, 4, 6, 7), (8,) * 6])
texts = st.lists(st.lists(pieces, max_size=4).map(lambda row: sum(row, ())), min_size=1, max_size=6).filter(any)
reaches = st.builds(AttentionWindow, st.booleans(), st.none() | st.integers(0, 7), st.none() | st.integers(1, 7))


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


@contextmanager
def with_kernel(make_kernel):
    """A device's kernel, on the host's tensors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_kernel", lambda inputs, *arguments, is_backward: make_kernel(*arguments))
        yield


@contextmanager
def in_small_tiles():
    with with_kernel(partial(device_attention.in_tiles, heads=HEADS)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_attention, "_SCORES_IN_A_TILE", HEADS * 7**2)
        yield


@pytest.fixture
def unfused_flex(monkeypatch):
    """torch's own reference for FlexAttention, which has a backward pass on the CPU if it is let through."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(flex, "_compiled_attention", lambda: flex._attention)
    # It traces the score's function itself, and fails on a cap that has become dynamic by changing between tests.
    with torch._dynamo.config.patch(specialize_float=True):
        yield


def documented_flash(query, key, value, bounds, key_bounds, longest, _, rate, is_causal, *unused, **options):
    """Sequence by sequence, as FlashAttention documents it: -1 is no limit, and the sums are (heads, tokens)."""
    assert bounds.dtype == torch.int32 and bounds is key_bounds and bounds[-1] == len(query) and not rate
    before, after = (options[f"window_size_{side}"] % 2**20 for side in ("left", "right"))
    results = []
    for run in itertools.starmap(slice, itertools.pairwise(bounds.tolist())):
        assert 0 < run.stop - run.start <= longest
        keys, values = (each[run].float().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        distance = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
        allowed = (distance <= before) & (-distance <= (0 if is_causal else after))
        scores = torch.einsum("qhd,khd->hqk", query[run].float(), keys).mul(options["scale"]).where(allowed, -torch.inf)
        results.append((torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)))
    outputs, sums = zip(*results, strict=True)
    return torch.cat(outputs).to(query.dtype), torch.cat(sums, 1)


def documented_flash_backward(gradient, query, key, value, output, log_sum, *sequences, **options):
    """It takes the weights from the sums that it is given, and their mean pull from the output that it is given."""
    with autograd_within_operator():
        inputs = [tensor.detach().float().requires_grad_() for tensor in (query, key, value)]
        own_output, own_sum = documented_flash(*inputs, *sequences, **options)
        share = (own_sum - log_sum).exp().t()
        pull = (gradient * output).sum(-1)
        return torch.autograd.grad((own_output * share[..., None] * gradient).sum() - (share * pull).sum(), inputs)


@pytest.fixture
def flash_as_documented(monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", documented_flash)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", documented_flash_backward)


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
    for kernel in (nullcontext, in_small_tiles):
        with kernel():
            assert_as_row_by_row(on_the_host, spans, reach, groups, with_sinks=with_sinks, cap=cap)


@pytest.mark.parametrize(
    "reach",
    [AttentionWindow(True), AttentionWindow(True, 140), AttentionWindow(False, 20), AttentionWindow(True, chunk=100)],
    ids=str,
)
@pytest.mark.parametrize("value_size", [SIZE, 4])
def test_rows_longer_than_a_block(reach, value_size):
    rows = [(1,) * 150 + (2,) * 450, (1,) * 150 + (3,) * 140, (1,) * 30, (4,) * 129, (5,) * 129]
    assert_as_row_by_row(on_the_host, laid_out(rows, reach.is_causal), reach, value_size=value_size)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "kernel", [nullcontext, in_small_tiles, partial(with_kernel, flex.Flex)], ids=["host", "tiles", "flex"]
)
@pytest.mark.parametrize("is_causal", [True, False])
def test_dropout_draws_by_each_key_s_position(is_causal, kernel, monkeypatch, unfused_flex):
    spans = laid_out([(1,) * 5 + (2,) * 130, (1,) * 5 + (3,) * 4, (4,) * 3], is_causal)
    seeds = torch.randint(2**31, (1, HEADS, len(spans.places)), generator=torch.Generator().manual_seed(1)).int()
    monkeypatch.setattr(attention, "attention_seeds", lambda query: seeds)
    with kernel():
        assert_as_row_by_row(on_the_host, spans, AttentionWindow(is_causal), with_sinks=True, seeds=seeds, dropout=0.3)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "reach",
    [AttentionWindow(True), AttentionWindow(True, 6), AttentionWindow(False, 3), AttentionWindow(True, chunk=5)],
    ids=str,
)
def test_flex_attention_is_that_of_each_row_alone(reach, unfused_flex):
    rows = [(1,) * 9 + (2,) * 8, (1,) * 9 + (2,) * 3 + (3,) * 4, (1,) * 4, (4,) * 7]
    with with_kernel(flex.Flex):
        assert_as_row_by_row(on_the_host, laid_out(rows, reach.is_causal, fillers=3), reach, with_sinks=True, cap=2.0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(texts, reaches, st.sampled_from([1, 19, 64]), st.integers(0, 200))
def test_blocks_are_skipped_or_unmasked_only_where_every_pair_allows_it(rows, reach, stretch, fillers):
    """The compiled kernel goes by the blocks, and torch's reference above only by the mask."""
    rows = [tuple(np.repeat(row, stretch)) for row in rows]
    reach = AttentionWindow(
        reach.is_causal, reach.window and reach.window * stretch, reach.chunk and reach.chunk * stretch
    )
    visibility = Visibility.of(laid_out(rows, reach.is_causal, fillers=fillers).for_attention(), reach)
    masked, full = visibility.blocks()
    tokens = torch.arange(len(visibility.positions))
    pairs = torch.zeros(len(full) * BLOCK, len(full) * BLOCK, dtype=torch.bool)
    pairs[: len(tokens), : len(tokens)] = visibility.allows(tokens[:, None], tokens)
    allowed = pairs.view(len(full), BLOCK, len(full), BLOCK).sum((1, 3))
    assert (allowed[full] == BLOCK**2).all() and not allowed[~(masked | full)].any() and not (masked & full).any()
    if not reach.is_local:
        whole = len(tokens) // BLOCK
        assert allowed[:whole, :whole][masked[:whole, :whole]].all()


def test_the_lists_of_blocks_are_those_that_torch_makes():
    spans = laid_out([(1,) * 300 + (2,) * 340, (1,) * 300 + (3,) * 212, (4,) * 172])
    visibility, blocks = flex.Flex(spans.for_attention(), AttentionWindow(True), Scoring(1.0))._mask()
    allows = lambda row, head, query, key: visibility.allows(query, key)  # noqa: E731
    expected = flex_attention.create_block_mask(allows, 1, 1, 1024, 1024, HOST)
    for name, table in zip(flex._BLOCK_LISTS, blocks, strict=True):
        torch.testing.assert_close(table, getattr(expected, name))


def test_a_prefix_is_kept_once_and_its_gradient_is_summed_in_float32():
    spans = laid_out([(0,) * 8 + (row,) for row in range(1, 513)])
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.rand(520, HEADS, SIZE, generator=generator).bfloat16().requires_grad_() for _ in range(3)]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    on_the_host(*exact, spans, AttentionWindow(True)).sum().backward()
    kept = []
    with with_kernel(partial(device_attention.in_tiles, heads=HEADS)):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda each: each):
            output = on_the_host(*inputs, spans, AttentionWindow(True))
        output.sum().backward()
    assert max(tensor.numel() for tensor in kept) == inputs[0].numel()
    torch.testing.assert_close(inputs[2].grad[:8].double(), exact[2].grad[:8], rtol=2**-8, atol=0)


def test_the_host_takes_one_call_for_each_span_and_one_for_equal_rows():
    def planned(rows):
        spans = laid_out(rows)
        return kernels.plan(tuple(spans.bounds.tolist()), tuple(spans.parents.tolist()), AttentionWindow(True), False)

    assert len(planned([(row,) * 9 for row in range(50)])) == 1
    ragged = planned([(0,) * 9 + (row,) * row for row in range(1, 20)])
    assert len(ragged) == 20 and all(tile.positions is None for tile in ragged)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(texts, st.booleans(), st.none() | st.integers(0, 7), st.integers(0, 9))
def test_the_tables_of_the_flash_kernel(flash_as_documented, rows, is_causal, window, fillers):
    with with_kernel(device_attention.Flash):
        spans = laid_out(rows, shares=False, fillers=fillers)
        assert_as_row_by_row(on_the_host, spans, AttentionWindow(is_causal, window), with_sinks=True)


def blind_to_windows(*args, **options):
    return documented_flash(*args, **options | {"window_size_left": -1})


@pytest.mark.parametrize(
    ("kernel", "fault"), [(documented_flash, None), (blind_to_windows, "results are wrong"), (None, "NotImplemented")]
)
def test_a_kernel_is_used_only_after_its_trial_and_a_failure_is_reported_once(kernel, fault, monkeypatch, caplog):
    monkeypatch.setattr(device_attention, "_passed_trial", {})
    monkeypatch.setattr(device_attention, "_reported", set())
    monkeypatch.setattr(devices, "has_flash_attention", lambda device: True)
    if kernel:  # torch's own has none for the host
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    tables = laid_out([(1, 2), (3,)]).for_attention()

    def chosen(dtype):
        inputs = [torch.zeros(3, HEADS, SIZE, dtype=dtype)] * 3
        return type(
            device_attention.choose_kernel(inputs, tables, AttentionWindow(True), Scoring(0.25), is_backward=False)
        )

    with caplog.at_level(logging.WARNING):
        assert (
            (chosen(torch.bfloat16) is device_attention.Flash)
            == (chosen(torch.float16) is device_attention.Flash)
            == (not fault)
        )
        assert chosen(torch.float32) is not device_attention.Flash
    assert [fault in message for message in caplog.messages] == [True] * bool(fault)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("kind", [device_attention.Flash, flex.Flex])
def test_a_right_kernel_passes_its_trial_in_bfloat16(kind, is_backward, flash_as_documented, unfused_flex):
    inputs = [torch.zeros(3, heads, SIZE, dtype=torch.bfloat16) for heads in (HEADS, 2, 2)]
    scoring = Scoring(1.0, 30.0, 0.1) if kind is flex.Flex else Scoring(1.0)
    assert device_attention._agrees_with_tiles(kind(None, AttentionWindow(True), scoring), inputs, is_backward)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_mixed_precision(cap):
    spans = laid_out([(1,) * 5 + (2,) * 6, (1,) * 5 + (3,) * 4])
    inputs = [torch.randn(15, heads, SIZE, generator=torch.Generator().manual_seed(heads)) for heads in (HEADS, 2, 2)]
    results = []
    for is_mixed in (False, True):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        with torch.autocast(HOST.type, torch.bfloat16, enabled=is_mixed):
            output = on_the_host(*leaves, spans, AttentionWindow(True, 6), cap=cap)
        assert output.dtype == (torch.bfloat16 if is_mixed else torch.float32)
        results.append([output.float(), *torch.autograd.grad(output.float().square().sum(), leaves)])
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.02 * exact.norm()  # bfloat16 has 8 bits


def test_the_operator_says_what_it_returns():
    spans = laid_out([(1, 1, 2), (1, 1, 3, 3)])
    inputs = [torch.randn(5, heads, SIZE, requires_grad=True) for heads in (HEADS, 2, 2)]
    arguments = (*inputs, None, None, None, list(spans.for_attention()), True, None, None, 0.3, None, 0.0)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    assert set(torch.library.opcheck(attention.attend, arguments, test_utils=checks).values()) == {"SUCCESS"}
