"""A real GPU's kernels against the CPU's. The stand-in computes nothing, so only `make gpu` and the like run these."""

import pytest
import torch

from accel.common.compilation import fusing, has_failed
from accel.common.devices import GPU, HOST
from accel.kernels.dropout_masks import span_mask
from accel.kernels.spans import AttentionWindow, Order, Spans, lay_out
from accel.parallel.head import score_targets
from accel.parallel.spans import attention
from tests.gpu.support import needs_values

pytestmark = [needs_values, pytest.mark.timeout(600)]

SHARED = Order(list(range(512)), [0] + [200] * 511, [205] * 512)
APART = Order.apart([300, 14, 157])


def on_both(function, inputs):
    """The result and the gradients: in float64 on the CPU, and in the inputs' own types on the GPU."""
    results = []
    for leaves in ([each.double() for each in inputs], [each.to(GPU) for each in inputs]):
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        gradients = torch.autograd.grad(output.float().square().sum(), leaves)
        results.append([each.to(HOST, torch.float64) for each in (output, *gradients)])
    return results


@pytest.mark.parametrize(
    ("order", "reach", "dtype", "options"),
    [
        (APART, AttentionWindow(True, 40), torch.bfloat16, {}),
        (APART, AttentionWindow(False), torch.bfloat16, {"dropout": 0.2}),
        (SHARED, AttentionWindow(True), torch.bfloat16, {}),
        (SHARED, AttentionWindow(True, 100), torch.float32, {"cap": 5.0}),
    ],
)
def test_attention(order, reach, dtype, options, monkeypatch, caplog):
    torch.manual_seed(0)
    tables = lay_out(order, (len(order.rows), max(order.lengths))).as_dict()
    inputs = [torch.randn(1, heads, order.tokens, 64).to(dtype) for heads in (4, 2, 2)] + [torch.randn(4)]
    seeds = torch.randint(2**31, (1, 4, order.tokens)).int()
    monkeypatch.setattr(attention, "attention_seeds", lambda query: seeds.to(query.device))

    def attend(query, key, value, sinks):
        spans = Spans(**{name: table.to(query.device) for name, table in tables.items()})
        return attention.span_attention(query, key, value, spans, reach, sinks=sinks, **options)

    for exact, found in zip(*on_both(attend, inputs), strict=True):
        assert (found - exact).norm() <= (2**-6 if dtype == torch.bfloat16 else 1e-4) * exact.norm()
    assert "slower kernel" not in caplog.text


def test_the_compiled_head():
    torch.manual_seed(0)
    labels = torch.randint(50_000, (300,))

    def score(hidden, weight):
        with fusing() if hidden.is_cuda else fusing(None):
            return score_targets(hidden, weight, None, labels.to(hidden.device), cap=30.0, summed=True).nll

    for exact, found in zip(*on_both(score, [torch.randn(300, 32), torch.randn(50_000, 32)]), strict=True):
        assert (found - exact).norm() <= 1e-4 * exact.norm()
    assert not has_failed()


def test_the_compiled_hash_draws_the_cpus_masks():
    seeds = torch.randint(-(2**31), 2**31, (3, 500), generator=torch.Generator().manual_seed(0)).int()
    with fusing():
        found = span_mask(seeds.to(GPU), torch.arange(700, device=GPU), 0.1)
    assert torch.equal(found.to(HOST), span_mask(seeds, torch.arange(700), 0.1)) and not has_failed()
