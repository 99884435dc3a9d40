"""Any model can be cut: every value that crosses a cut is sent, or the cut is refused."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel
from accel import ConfigurationError, Microbatch, PipelineAccelerator
from accel.data.microbatches import to_device
from accel.parallel.pipeline.messages import Messenger
from accel.testing.task import build_model, make_rows, pad
from tests.groups import RankGroup
from tests.pipeline.support import assert_gradients_match, held_by, wrap

on_two = RankGroup(2)
on_three = RankGroup(3)
VOCAB = 11


def inputs(*shapes):
    return [{"x": torch.randn(*shape, 4)} for shape in shapes or [(4, 3), (2, 5), (6, 1)]]


def token_batches():
    return [{"tokens": torch.randint(VOCAB, shape)} for shape in [(4, 3), (4, 5)]]


# Shapes and schedules.


def changing_shapes(job, **options):
    sizes = [(8, 5), (8, 9), (6, 30), (2, 3), (7, 4)]
    batches = [pad(make_rows(0, lengths=[length] * (rows - 1) + [2])) for rows, length in sizes]
    return assert_gradients_match(job, build_model(), [*batches, pad(make_rows(1))], **options)


@on_two.tests(
    {
        "gpipe": {"num_microbatches": 3, "schedule": "gpipe", "recompute": True},
        "interleaved": {"num_microbatches": 5, "schedule": "interleaved_1f1b"},
        "zero bubble": {"num_microbatches": 4, "schedule": "zero_bubble", "recompute": True},
        "by hand": {"num_microbatches": 2, "schedule": "interleaved_zero_bubble", "forward_backward": False},
    }
)
def test_new_shapes_one_row_few_microbatches_ties_and_skips(job, **options):
    wrapped = changing_shapes(job, **options)
    assert 0 < len(held_by(wrapped)) < len(list(build_model().parameters()))


@on_three.test
def test_a_cut_may_lie_within_a_block(job):
    wrapped = changing_shapes(job, num_microbatches=4, split_points=["blocks.1", "blocks.2.up"], recompute=True)
    firsts = [["embed.weight", "blocks.0.gate"], ["blocks.1.gate", "blocks.1.shift"], ["embed.weight", "blocks.2.gate"]]
    assert held_by(wrapped)[:2] == firsts[job.rank]


# A model of a user's own.


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, gradient: -2 * gradient)


reverse = Reversal.apply


class PairBlock(nn.Linear):
    def forward(self, hidden, memory):
        return reverse(super().forward(hidden)).tanh() + memory, {"memory": memory * 0.5 + hidden, "size": 4}


class Unruly(nn.Module):
    """Its blocks return tuples. It skips over them, branches on values, and has a custom gradient between them."""

    def __init__(self):
        super().__init__()
        self.entry = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(PairBlock(4, 4) for _ in range(4))
        self.rarely = nn.Linear(4, 4)

    def forward(self, x):
        hidden = first = self.entry(x)
        memory = torch.zeros_like(x)
        is_long = x.shape[1] > 3
        for number, block in enumerate(self.blocks):
            if number == 2 and hidden.abs().sum() * is_long > 0:
                continue
            hidden, state = block(hidden, memory)
            memory = reverse(state["memory"]) / state["size"]
        if hidden.square().sum().item() * is_long > 0:  # the first batch shows no use of `first` here
            hidden = self.rarely(hidden + first)
        return {"loss": (hidden * memory).mean()}


@on_two.tests({point: {"split_points": [point]} for point in ("blocks.0", "blocks.2", "blocks.3")} | {"searched": {}})
def test_tuples_skips_branches_and_custom_gradients(job, **options):
    assert_gradients_match(job, Unruly(), inputs(), num_microbatches=2, **options)


class Unlisted(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Linear(4, 30)
        self.act = nn.ReLU(inplace=True)
        self.middle = nn.LSTM(30, 30, batch_first=True)
        self.up = nn.Linear(30, 4)
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        low = self.act(self.down(x * self.scale))
        return {"loss": (self.up(self.middle(low)[0] + low) * self.scale - x).square().mean()}


@on_two.tests({"searched": {}, "before a module without weights": {"split_points": ["act"], "recompute": True}})
def test_a_model_with_no_list_of_blocks(job, **options):
    wrapped = assert_gradients_match(job, Unlisted(), inputs(), num_microbatches=2, **options)
    assert ("down.weight" in held_by(wrapped), "up.weight" in held_by(wrapped)) == (job.rank == 0, job.rank == 1)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.for_evaluation = nn.Linear(4, 4)
        self.table = torch.arange(4.0)

    def forward(self, inputs, mask, labels, names, scale, nothing=None):
        weights = torch.ones_like(mask)
        weights[:, 0] = 3  # a mask that is built in place
        hidden = self.layers[0](inputs["x"] if self.training else self.for_evaluation(inputs["x"]))
        choice, positive = hidden.argmax(-1), hidden > 0
        collected = torch.zeros_like(inputs["x"])
        collected[..., :2] += hidden[..., 2:]
        hidden = self.layers[1](hidden).mul_(2)
        with torch.no_grad():
            level = hidden.mean(-1, keepdim=True)
        hidden += self.table.to(hidden.device) * scale * len(names[0])
        hidden = self.layers[2](hidden - level) * positive + F.one_hot(choice, 4) + collected
        return {
            "loss": (((hidden.sum(-1) * mask * weights).sum(1) - labels) ** 2).mean() / 1000,
            "counts": {"rows": labels.shape[0]},
        }


@on_three.test
def test_every_kind_of_input_reaches_its_stage(job):
    def batch(rows):
        names = [f"{rows}{row}" for row in range(rows)]
        tensors = {"mask": torch.rand(rows, rows + 1), "labels": torch.randn(rows)}
        return {
            "inputs": {"x": torch.randn(rows, rows + 1, 4)},
            **tensors,
            "names": names,
            "scale": 0.5,
            "nothing": None,
        }

    batches = [batch(4), batch(6)]
    whole = copy.deepcopy(model := Awkward()).eval().to(job.device)
    wrapped = assert_gradients_match(job, model, batches, split_points=["layers.1", "layers.2"], num_microbatches=2)
    with torch.no_grad():
        output = wrapped.model.eval()(**to_device(batches[1], job.device))
        assert output["loss"].item() == pytest.approx(
            whole(**to_device(batches[1], job.device))["loss"].item(), rel=1e-5
        )
    assert output["counts"]["rows"] == 6


# Values that leave a module in another way than as its result.


@dataclass
class Boxed:
    hidden: torch.Tensor


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.outer = nn.Linear(4, 4)
        self.penalty = 0.0

    def forward(self, hidden, how, notes):
        inner = self.inner(hidden)
        if how == "attribute" or (how == "attribute, later" and hidden.shape[1] > 3):
            self.penalty = inner.square().mean()
        elif how == "attribute, later":
            self.penalty = 0.0
        elif how == "argument":
            notes.append(inner)
        elif how == "input":
            hidden.mul_(2)
        elif how == "number":
            notes.append(float(inner.detach().sum()))
        output = self.outer(inner.tanh())
        return Boxed(output) if how == "object" else output


class Leaking(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.entry = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Leaky() for _ in range(2))

    def forward(self, x):
        notes = []
        first = self.entry(x) + 1
        with self.blocks[0].inner.register_forward_hook(self.hook(notes)):
            hidden = first.clone() if self.how == "input" else first
            first = hidden
            for block in self.blocks:
                if self.how == "input":
                    hidden = block(hidden, "none", notes) if block is self.blocks[1] else self.doubling(hidden)
                    continue
                run = (
                    partial(checkpoint, block, use_reentrant=self.how == "reentrant")
                    if "entrant" in self.how
                    else block
                )
                hidden = run(hidden, self.how, notes)
                hidden = getattr(hidden, "hidden", hidden)
        extra = sum(torch.as_tensor(note).mean() for note in notes) + sum(block.penalty for block in self.blocks)
        return {"loss": (hidden * first).mean() + extra}

    def doubling(self, hidden):
        with torch.no_grad():
            return self.blocks[0](hidden, "input", [])

    def hook(self, notes):
        return lambda module, arguments, output: notes.append(output) if self.how == "hook" else None


WAYS_OUT = ["attribute", "attribute, later", "argument", "hook", "object", "input", "reentrant", "not reentrant"]


@on_two.tests({how: {"how": how} for how in WAYS_OUT})
def test_what_a_module_hands_on_in_another_way_reaches_later_stages(job, how):
    assert_gradients_match(job, Leaking(how), inputs((4, 3), (2, 5)), split_points=["blocks.1"], num_microbatches=1)


@on_two.test
def test_what_cannot_be_followed_is_refused(job):
    with pytest.raises(ConfigurationError, match=r"gives another result when it is cut before blocks\.1"):
        wrap(job, Leaking("number"), inputs()[0], split_points=["blocks.1"])


@on_two.test
def test_only_what_is_still_referred_to_is_sent(job):
    class Chain(nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    wrapped = wrap(
        job, Chain(*(nn.Linear(4, 4) for _ in range(6))), inputs()[0], split_points=["4"], num_microbatches=1
    )
    sent = []
    send = Messenger.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Messenger, "send", lambda *args, **kwargs: sent.append(len(args[1].tensors)) or send(*args, **kwargs)
        )
        wrapped.forward_backward([Microbatch(inputs()[0])])
    assert sent == [1]


# transformers' own models, unwrapped.

SIZES = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
T5 = {
    "vocab_size": 30,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 20,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
ARCHITECTURES = {
    "gpt2": ("AutoModelForCausalLM", SIZES | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "bert": ("AutoModelForMaskedLM", SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
    "t5": ("AutoModelForSeq2SeqLM", T5 | {"dropout_rate": 0.0, "use_cache": False}),
    "llama": ("AutoModelForCausalLM", SIZES | {"num_key_value_heads": 1, "use_cache": False}),
}


@on_two.tests({name: {"name": name} for name in ARCHITECTURES})
def test_transformers_models_match_one_process(job, name):
    auto_class, sizes = ARCHITECTURES[name]
    model = getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(name, **sizes)).train()
    batches = []
    for length in (7, 11):
        tokens, mask = torch.randint(1, 30, (4, length)), torch.ones(4, length, dtype=torch.long)
        mask[::2, -2:] = 0
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)})
    assert_gradients_match(job, model, batches, num_microbatches=2, schedule="interleaved_zero_bubble")


# Frozen parts, and a second pass over the same weights.

CONTEXTS = {
    "no context": nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
}


def tower():
    return nn.Sequential(nn.Embedding(VOCAB, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, VOCAB))


class Taught(nn.Module):
    """Without a teacher of its own, the student teaches itself, from the tokens in reverse."""

    def __init__(self, context, has_teacher=True):
        super().__init__()
        self.context = context
        self.student = tower()
        self.teacher = tower().requires_grad_(False) if has_teacher else None

    def forward(self, tokens):
        with CONTEXTS[self.context]():
            taught = (self.teacher or self.student)(tokens.flip(1))
        return {"loss": (self.student(tokens) - taught).square().mean()}


@on_two.tests({context: {"context": context} for context in CONTEXTS})
def test_a_teacher_can_be_cut_and_its_stage_has_nothing_to_train(job, context):
    options = {"split_points": ["teacher.3"], "recompute": context == "autocast", "num_microbatches": 2}
    wrapped = assert_gradients_match(job, Taught(context), token_batches(), **options)
    assert any(weight.requires_grad for weight in wrapped.model.parameters()) == (job.rank == 1)


@on_two.tests({context: {"context": context} for context in list(CONTEXTS)[:3]})
def test_a_second_pass_makes_another_lap_and_each_stage_holds_only_its_own(job, context):
    model = Taught(context, has_teacher=False)
    wrapped = assert_gradients_match(job, model, token_batches(), split_points=["student.3"], num_microbatches=3)
    assert len(held_by(wrapped)) == (3, 4)[job.rank]


@on_two.test
def test_a_frozen_stage_may_be_thawed(job):
    model = Taught("no_grad")
    model.student[:2].requires_grad_(False)
    plain = copy.deepcopy(model).to(job.device).requires_grad_(True)
    batch, _ = token_batches()
    wrapped = wrap(job, model, batch, split_points=["student.3"])

    wrapped.forward_backward([Microbatch(batch)])
    wrapped.model.zero_grad()
    for parameter in wrapped.model.parameters():
        parameter.requires_grad_(True)
    wrapped.forward_backward([Microbatch(batch)])

    plain(batch["tokens"].to(job.device))["loss"].backward()
    for name, parameter in wrapped.model.named_parameters():
        torch.testing.assert_close(parameter.grad, plain.get_parameter(name).grad)


class Preferring(nn.Module):
    """DPO on peft as its users write it."""

    def __init__(self):
        import peft

        super().__init__()
        config = transformers.LlamaConfig(**SIZES | {"vocab_size": VOCAB}, tie_word_embeddings=True, use_cache=False)
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        self.net = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)

    def forward(self, tokens):
        """`tokens`: (pairs, 2, length)."""
        policy = self.margin(tokens)
        with torch.no_grad(), self.net.disable_adapter():
            reference = self.margin(tokens)
        return {"loss": -F.logsigmoid(policy - reference).mean()}

    def margin(self, tokens):
        rows = tokens.flatten(0, 1)
        scores = self.net(input_ids=rows).logits.log_softmax(-1).gather(-1, rows[..., None]).sum((1, 2))
        return scores[0::2] - scores[1::2]


@on_two.test
def test_an_adapter_turned_off_for_a_second_pass_leaves_each_stage_only_its_own_blocks(job):
    batches = [{"tokens": torch.randint(VOCAB, (4, 2, length))} for length in (5, 7)]
    second_block = "net.base_model.model.model.layers.1"
    wrapped = assert_gradients_match(job, Preferring(), batches, num_microbatches=2, split_points=[second_block])
    assert {name.partition("layers.")[2][:1] for name in held_by(wrapped)} == {"", str(job.rank)}


# Errors at the start.


def test_the_models_own_bug_keeps_its_traceback():
    class Faulty(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum() + 1 / 0}

    with pytest.raises(ZeroDivisionError):
        PipelineAccelerator(example_batch=inputs()[0]).wrap_model(Faulty(4, 4))


def test_an_example_is_asked_for():
    with pytest.raises(accel.ConfigurationError, match="example_batch"):
        list(PipelineAccelerator().wrap_model(build_model())[1].model.parameters())
