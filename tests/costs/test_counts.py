import itertools

import pytest
import torch
import transformers
from torch import nn

import accel
from accel.costs.counts import count_pass
from accel.costs.op_trace import Work
from accel.models.transformer import TransformerLanguageModel
from accel.parallel.blocks import transform_blocks
from accel.parallel.options import TrainingOptions
from accel.transforms.patching import find_blocks

TOKENS = torch.arange(4 * 64).remainder(200).view(4, 64)
BATCH = {"tokens": TOKENS, "labels": TOKENS}


def language_model(layers=4):
    return TransformerLanguageModel(hidden_size=32, num_layers=layers, vocab_size=200, max_length=64)


def allocator_peak(model, batch):
    """Of a pass that adds to existing gradients, as torch's profiler sees it."""
    model(**batch)["loss"].backward()
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**batch)["loss"].backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("frozen", ["", "embeddings blocks.0 blocks.1"])
def test_a_pass_without_memory_predicts_the_peak_of_a_real_one(recompute, frozen):
    with torch.device("meta"):
        hollow = language_model()
    real = language_model()
    for model, name in itertools.product([hollow, real], frozen.split()):
        model.get_submodule(name).requires_grad_(False)
    transform_blocks(real, TrainingOptions(activation_checkpointing=recompute))

    predicted = count_pass(hollow, BATCH, find_blocks(hollow), None).layers.peak(recompute)
    assert predicted == pytest.approx(allocator_peak(real, BATCH), rel=0.1)


def test_one_block_is_run_for_all_that_are_like_it():
    model = language_model(layers=6)
    runs = []
    for block in model.blocks:
        block.up.register_forward_hook(lambda *_: runs.append(1))
    layers = count_pass(model, BATCH, find_blocks(model), None).layers

    products = 2 * TOKENS.numel() * (4 * 32 * 32 + 2 * 32 * 128)
    assert len(runs) == 1
    assert Work(*layers.forward).flops[1:-1].tolist() == [products] * 6
    assert Work(*layers.backward).flops[1:-1].tolist() == [2 * products] * 6


class Mixture(nn.Module):
    """It sizes its work by its batch and by its router, counts its calls, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4, bias=False)
        self.experts = nn.Parameter(torch.ones(4, 8, 8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, inputs, mask):
        self.calls += 1
        self.last = inputs[mask] + torch.rand(8)
        shares, chosen = self.router(self.last).topk(1)
        outputs = [self.last[chosen[:, 0] == number] @ expert for number, expert in enumerate(self.experts)]
        return {"loss": torch.cat(outputs).sum() + shares.sum()}


def test_a_model_may_size_its_work_by_its_batch_and_its_router_and_is_left_as_it_was():
    model = Mixture()
    draws = torch.get_rng_state()
    counts = count_pass(model, {"inputs": torch.ones(20, 8), "mask": torch.arange(20) < 12}, [], None)

    assert counts.obstacle is None
    assert Work(*counts.layers.forward).flops.sum() == 2 * 12 * (8 * 4 + 8 * 8)
    assert model.calls == 0 and not hasattr(model, "last") and model.experts.grad is None
    assert type(model.experts) is nn.Parameter and torch.equal(draws, torch.get_rng_state())


def test_a_model_that_needs_its_values_is_guessed_at_and_says_why():
    class Picky(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            return {"loss": outputs[outputs > 0].sum()}

    counts = count_pass(Picky(8, 4), {"inputs": torch.ones(10, 8)}, [], None)
    assert counts.obstacle and Work(*counts.layers.forward).flops.sum() == 2 * 10 * 8 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"task": "causal_lm"},
        {"task": "causal_lm", "lora": {"r": 4}, "frozen_dtype": "bfloat16"},
        {"task": "preference", "lora": {"r": 4}},
    ],
    ids=["packed", "narrow_lora", "pairs"],
)
def test_a_packed_llama_is_followed_into_its_attention_and_its_head(tmp_path, options):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
    transformers.LlamaConfig(vocab_size=1000, **sizes).save_pretrained(tmp_path)
    model = accel.Model.from_config(
        {"type": "huggingface", "model_name": str(tmp_path), "pretrained": False, **options}
    )

    is_real = torch.arange(64) < torch.tensor([[64], [40], [30], [12]])
    labels = TOKENS.masked_fill(~is_real, -100)
    batch = {"tokens": TOKENS, "labels": labels}
    if options["task"] == "preference":
        batch = {"chosen_tokens": TOKENS, "chosen_labels": labels}
        batch |= {"rejected_tokens": TOKENS + 1, "rejected_labels": labels}
    model.settle_packing(batch)
    packed = model.pack_microbatch(batch, join=True)

    counts = count_pass(model, packed, find_blocks(model), None)
    assert counts.laps == (2 if options["task"] == "preference" else 1)
    assert counts.obstacle is None and Work(*counts.layers.forward).attention_flops[1:-1].all()
    assert counts.layers.in_use(recompute=False).max() == pytest.approx(allocator_peak(model, packed), rel=0.1)


class Generating(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=200, **sizes))

    def forward(self, tokens, labels):
        longer = self.model.generate(tokens, max_new_tokens=2, do_sample=False, pad_token_id=0)
        return {"loss": self.model(longer, labels=longer).loss}


class Converging(nn.Linear):
    def forward(self, tokens, labels):
        hidden = tokens.float()
        while not (hidden := super().forward(hidden).tanh()).abs().max() < 1:
            pass
        return {"loss": hidden.sum()}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("build", [Generating, lambda: Converging(64, 64)], ids=["generate", "a loop"])
def test_a_pass_that_runs_until_its_values_say_so_ends_with_a_guess(build):
    model = build()
    counts = count_pass(model, BATCH, find_blocks(model), None)
    assert counts.obstacle and counts.layers.peak(recompute=False) > 0


class Attending(nn.Linear):
    def forward(self, queries):
        query = super().forward(queries)
        key = query[:, : self.groups]
        return {"loss": nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True).sum()}


@pytest.mark.parametrize(
    ("groups", "amp_dtype", "keeps_scores"), [(2, None, True), (2, torch.bfloat16, False), (4, None, False)]
)
def test_a_gpu_keeps_all_scores_of_grouped_heads_in_float32(groups, amp_dtype, keeps_scores):
    model = Attending(8, 8)
    model.groups = groups
    counts = count_pass(model, {"queries": torch.ones(1, 4, 1024, 8)}, [], amp_dtype, is_on_host=False)
    assert counts.obstacle is None
    assert (counts.layers.kept.sum() > 4 * 1024**2 * 4) == keeps_scores
