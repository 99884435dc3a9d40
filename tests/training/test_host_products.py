"""oneDNN's products on the CPU, against float64. They are forced on, whatever the processor."""

import multiprocessing
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from accel.common import devices
from accel.kernels.host_products import fast_products
from tests.groups import RankGroup
from tests.models import taught
from tests.support import DEVICE, TWO_RANK_LAYOUTS, assert_same_bits, weights

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()),
    reason="needs a CPU with MKL and oneDNN",
)
on_two = RankGroup(2)

WIDE = {"hidden_size": 256, "intermediate_size": 288, "vocab_size": 300, "initializer_range": 0.03}
CHATS = [{"messages": taught.chat_of(pair | {"chosen": "b c d " * 12})} for pair in taught.PAIRS]


@contextmanager
def forced():
    """Give the list of the shapes that oneDNN gets."""
    shapes = []
    linear = torch.ops.mkldnn._linear_pointwise
    original = linear.default

    def noting(left, right, *rest):
        shapes.append((*left.shape, len(right)))
        return original(left, right, *rest)

    with patch.object(devices, "has_slow_blas", devices.is_host), patch.object(linear, "default", noting):
        yield shapes


@pytest.fixture
def shapes():
    torch.manual_seed(0)
    with forced() as shapes, fast_products(devices.HOST):
        yield shapes


def assert_float32_of(got, exact):
    """bfloat16 or TensorFloat-32 would be off by 1e-4 and more."""
    assert got.dtype == torch.float32 and got.shape == exact.shape
    assert (got - exact).abs().max() < 5e-6 * exact.abs().max()


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "tiles"), [(32, 256, 256, 3), (513, 130, 2049, 12), (77, 2049, 129, 4)]
)
def test_a_linear_layer_and_its_gradients_are_those_of_float64(shapes, tokens, inputs, outputs, tiles):
    factors = [torch.randn(size, requires_grad=True) for size in [(tokens, inputs), (outputs, inputs), (outputs,)]]
    gradient = torch.randn(tokens, outputs)

    def results(factors):
        result = F.linear(*factors)
        return result, *torch.autograd.grad(result, factors, gradient.to(result.dtype))

    for got, exact in zip(results(factors), results([each.double() for each in factors]), strict=True):
        assert_float32_of(got, exact)
    assert len(shapes) == tiles


@pytest.mark.parametrize("is_left_transposed", [False, True])
@pytest.mark.parametrize("is_right_transposed", [False, True])
def test_every_form_of_a_product(shapes, is_left_transposed, is_right_transposed):
    left = torch.randn(600, 260).T if is_left_transposed else torch.randn(260, 700)[:, 100:]
    right = torch.randn(270, 600).T if is_right_transposed else torch.randn(600, 270)
    addend = torch.randn(260, 270)
    exact = left.double() @ right.double()
    unset = torch.full_like(addend, torch.nan)
    for compute, wanted in [
        (lambda: torch.mm(left, right, out=unset.clone()), exact),
        (lambda: torch.addmm(addend[0], left, right, out=unset.T.contiguous().T), addend[0] + exact),
        (lambda: addend.clone().addmm_(left, right), addend + exact),
        (lambda: unset.clone().addmm_(left, right, beta=0), exact),
    ]:
        shapes.clear()
        assert_float32_of(compute(), wanted)
        assert shapes
    assert_float32_of(torch.addmm(addend, left, right, beta=2, alpha=3), 2 * addend + 3 * exact)
    assert_float32_of(torch.mm(left, right, out=torch.empty(0)), exact)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.mm(left, right[1:])
    with pytest.raises(RuntimeError, match="dtype"):
        torch.mm(left, right.double())


def test_any_number_of_tokens_gives_few_shapes(shapes):
    weight = torch.ones(256, 256)
    for tokens in range(32, 1200, 23):
        hidden = torch.ones(tokens, 256)
        assert (hidden @ weight == 256).all() and (hidden.T @ hidden == tokens).all()
    assert len(set(shapes)) == 31  # 16 sizes for each, of which (256, 256, 256) is shared


def test_the_block_leaves_other_products_and_the_process_as_they_are():
    square = torch.randn(256, 256)
    before = square @ square

    def in_worker():
        torch.set_num_threads(1)
        square @ square
        assert not shapes

    with forced() as shapes, warnings.catch_warnings(action="error"):
        with fast_products(devices.HOST):
            square[:8] @ square, square @ square[:16].T
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
                square @ square
            with warnings.catch_warnings(action="ignore"):  # of forking with threads
                (worker := multiprocessing.get_context("fork").Process(target=in_worker, daemon=True)).start()
            worker.join(60)
            assert worker.exitcode == 0 and not shapes
            with fast_products(devices.HOST):
                pass
            square @ square
        assert torch.equal(square @ square, before) and len(shapes) == 1


@pytest.mark.slow
@on_two.tests(
    {name: {"backend": TWO_RANK_LAYOUTS[name], "lora": None} for name in ("torch_fsdp", "pipeline")}
    | {"lora": {"backend": "torch", "lora": taught.LORA}}
)
def test_a_wide_model_trains_as_a_plain_loop_in_float64_and_resumes_exactly(job, folder, backend, lora):
    base = taught.save_model(folder / "base", **WIDE)
    config = taught.config_of(folder, "chat", base, {"task": "causal_lm", "lora": lora}, CHATS)
    with forced() as shapes:
        taught.train_on(backend, config, folder / "run")
        if backend != TWO_RANK_LAYOUTS["pipeline"]:  # whose cuts are chosen by timing
            taught.train_on(backend, config, folder / "resumed", max_steps=1)
            shapes.clear()
            taught.train_on(backend, config, folder / "resumed")
            assert_same_bits(folder / "run", folder / "resumed")
    assert any(288 in shape for shape in shapes)

    plain = hf.AutoModelForCausalLM.from_pretrained(base)
    if lora:
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear"), plain)
        first = taught.build(config)[1].pretrained.state_dict()
        plain.load_state_dict({key: first[key] for key in first if "lora_A" in key}, strict=False)

    def losses_of(record):
        question, answer = (message["content"].split() for message in record["messages"])
        words = ("<user>", *question, "<end>", ".", "<assistant>", *answer, "<end>")
        tokens = torch.tensor([taught.WORDS.index(word) for word in words])
        return F.cross_entropy(plain(tokens[None, :-1]).logits[0], tokens[1:], reduction="none")[-len(answer) - 1 :]

    trained = {name: weight.double() for name, weight in weights(folder / "run").items()}
    taught.assert_as_plain_loop(folder / "run", trained, plain.double(), losses_of, CHATS)
