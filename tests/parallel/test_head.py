"""The chunked head against torch's linear layer and cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from accel.common.compilation import fusing, has_failed
from accel.kernels import chunked_head
from accel.parallel.head import score_targets

TOKENS, WIDTH, WORDS = 23, 8, 37


@pytest.fixture(params=[None, lambda function: function], ids=["in place", "as for the compiler"])
def either_form(request):
    with fusing(request.param):
        yield


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_head, "_FEWEST_TOKENS_ON_HOST", 5)
    monkeypatch.setattr(chunked_head, "_LOGITS_ON_HOST", 1)


def problem(tokens=TOKENS):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(tokens, WIDTH), (WORDS, WIDTH), (WORDS,)]]
    labels = torch.randint(WORDS, (tokens,))
    labels[::4] = -100
    return *leaves, labels


def plain(hidden, weight, bias, labels, scale=1.0, cap=None):
    logits = F.linear(hidden, weight, bias).float() * scale
    logits = cap * torch.tanh(logits / cap) if cap else logits
    return F.cross_entropy(logits, labels, reduction="none"), logits.argmax(-1)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("settings", [{}, {"scale": 0.3}, {"scale": 2.0, "cap": 3.0}])
@pytest.mark.parametrize("tokens", [0, 1, TOKENS])
def test_scores_and_gradients_are_the_plain_heads(summed, settings, tokens, either_form):
    *leaves, labels = problem(tokens)
    importance = torch.tensor(0.7) if summed else torch.randn(tokens)
    expected, argmax = plain(*leaves, labels, **settings)
    expected = expected.sum() if summed else expected
    nll, likeliest = score_targets(*leaves, labels, summed=summed, with_argmax=True, **settings)

    torch.testing.assert_close(nll, expected)
    assert torch.equal(likeliest, argmax)
    gradients = torch.autograd.grad(expected, leaves, importance)
    for retain_graph in (True, False):
        found = torch.autograd.grad(nll, leaves, importance, retain_graph=retain_graph)
        torch.testing.assert_close(found, gradients)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 2**-8), (torch.float16, 2**-11)])
def test_autocast_and_a_scaled_loss_give_the_plain_heads_gradients(dtype, rounding, either_form):
    hidden, weight, _, labels = problem()
    with torch.autocast("cpu", dtype):
        expected = plain(hidden, weight, None, labels)[0].sum()
        found = score_targets(hidden, weight, None, labels, summed=True).nll
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss * 64, [hidden, weight]) for loss in (found, expected)]
    for ours, theirs in zip(*gradients, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 2 * rounding * theirs.norm()


@pytest.mark.parametrize(
    ("summed", "trains", "has_gradients", "products"),
    [(True, True, True, 3), (True, False, True, 2), (True, True, False, 1), (False, True, True, 4)],
)
def test_no_product_is_made_that_the_gradient_does_not_need(summed, trains, has_gradients, products):
    hidden, weight, _, labels = problem()
    weight.requires_grad_(trains)

    def run():
        with torch.set_grad_enabled(has_gradients):
            nll = score_targets(hidden, weight, None, labels, summed=summed).nll
        if has_gradients:
            nll.sum().backward()

    with torch.profiler.profile() as profile:
        run()
    made = sum(event.count for event in profile.key_averages() if event.key in ("aten::mm", "aten::addmm_"))
    assert made == products * 5  # chunks
    with FlopCounterMode(display=False) as counter:
        run()
    assert counter.get_total_flops() == products * 2 * TOKENS * WIDTH * WORDS


def test_a_label_that_is_no_word_fails():
    *leaves, labels = problem()
    labels[1] = WORDS
    with pytest.raises(RuntimeError, match="out of bounds"):
        score_targets(*leaves, labels)


def test_a_second_derivative_is_refused():
    *leaves, labels = problem()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(score_targets(*leaves, labels, summed=True).nll, leaves, create_graph=True)


class Scorer(torch.nn.Module):
    def forward(self, hidden, weight, bias, labels):
        return score_targets(hidden, weight, bias, labels, summed=True).nll


def exported():
    """Without gradients and for another number of tokens: neither may stay in the graph."""
    tokens = {0: torch.export.Dim("tokens")}
    example = tuple(tensor.detach() for tensor in problem(7))
    with torch.no_grad():
        return torch.export.export(Scorer(), example, dynamic_shapes=(tokens, None, None, tokens)).module()


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(exported, marks=pytest.mark.slow),
        pytest.param(lambda: torch.compile(Scorer(), backend="aot_eager", fullgraph=True), marks=pytest.mark.slow),
        lambda: lambda *inputs: checkpoint(Scorer(), *inputs, use_reentrant=False),
    ],
    ids=["export", "compile", "recompute"],
)
def test_the_gradient_survives(build):
    *leaves, labels = problem()
    expected = torch.autograd.grad(plain(*leaves, labels)[0].sum() / 3, leaves)
    torch.testing.assert_close(torch.autograd.grad(build()(*leaves, labels) / 3, leaves), expected)


@pytest.mark.slow
def test_the_compiled_kernels_give_the_plain_heads_gradients():
    *leaves, labels = problem()
    expected = plain(*leaves, labels, scale=2.0, cap=3.0)[0].sum()
    with fusing():
        found = score_targets(*leaves, labels, summed=True, scale=2.0, cap=3.0).nll
    assert not has_failed()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in (found, expected)))
