"""Models of which only a part trains: adapters, frozen teachers, and a second pass over the same weights."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel import Microbatch, PipelineAccelerator
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.program import Program
from tests.pipeline.test_execution import assert_gradients_match
from tests.support import on_ranks

VOCAB = 11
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


def make_batches():
    return [{"tokens": torch.randint(VOCAB, shape)} for shape in [(4, 3), (4, 5)]]


def graph_of(model):
    program = Program(model, torch.device("cpu"))
    program.follow(None)
    return program.bind(FlatBatch.of(make_batches()[0])).variant.graph


def test_a_teacher_can_be_cut_and_no_gradient_is_sent_back_into_it():
    graph = graph_of(Taught("no context"))
    layers = graph.layers()
    assert [layer.module for layer in layers[:5]] == ["teacher.0", "teacher.1", "teacher.3", "teacher.4", "student.0"]
    gradients = [sum(node in graph.differentiated for node in graph.crossing(layer.start)) for layer in layers]
    assert gradients == [0, 0, 0, 0, 0, 1, 1, 1]


def test_a_second_pass_goes_through_the_layers_beside_the_first():
    layers = graph_of(Taught("no_grad", has_teacher=False)).layers()
    assert [layer.module for layer in layers] == [f"student.{index}" for index in (0, 0, 1, 1, 3, 3, 4, 4)]


def thaw_the_first_stage(job):
    torch.manual_seed(0)
    model = Taught("no_grad")
    model.student[:2].requires_grad_(False)
    plain = copy.deepcopy(model).to(job.device).requires_grad_(True)
    batch, _ = make_batches()
    accelerator = PipelineAccelerator(example_batch=batch, cuda_device=job.device, split_points=["student.3"])
    _, wrapped = accelerator.wrap_model(model)

    wrapped.forward_backward([Microbatch(batch)])
    wrapped.model.zero_grad()
    for parameter in wrapped.model.parameters():
        parameter.requires_grad_(True)
    wrapped.forward_backward([Microbatch(batch)])

    plain(batch["tokens"].to(job.device))["loss"].backward()
    for name, parameter in wrapped.model.named_parameters():
        torch.testing.assert_close(parameter.grad, plain.get_parameter(name).grad)


def train_with_teachers(job):
    torch.manual_seed(0)
    check = partial(assert_gradients_match, job, batches=make_batches(), num_microbatches=2)
    for context in CONTEXTS:
        wrapped = check(Taught(context), split_points=["teacher.3"], recompute=context == "autocast")
        assert any(weight.requires_grad for weight in wrapped.model.parameters()) == (job.rank == 1)
    for context in ("no_grad", "inference_mode"):
        wrapped = check(Taught(context, has_teacher=False), split_points=["student.3"])
        assert len(list(wrapped.model.parameters())) == (3, 4)[job.rank]
    thaw_the_first_stage(job)


@pytest.mark.slow
def test_teachers_train_as_in_one_process():
    on_ranks(train_with_teachers, time_limit=200)


class Preferring(nn.Module):
    """DPO on peft as its users write it."""

    def __init__(self):
        import peft
        import transformers

        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=VOCAB, tie_word_embeddings=True, use_cache=False, **sizes)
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
        logits = self.net(input_ids=rows).logits
        scores = logits.log_softmax(-1).gather(-1, rows[..., None]).sum((1, 2))
        return scores[0::2] - scores[1::2]


def train_an_adapter(job):
    torch.manual_seed(0)
    batches = [{"tokens": torch.randint(VOCAB, (4, 2, length))} for length in (5, 7)]
    second_block = "net.base_model.model.model.layers.1"
    wrapped = assert_gradients_match(job, Preferring(), batches, num_microbatches=2, split_points=[second_block])
    blocks = {name.partition("layers.")[2][:1] for name, _ in wrapped.model.named_parameters()}
    return wrapped.program.captures, sorted(blocks - {""})


@pytest.mark.slow
def test_an_adapter_turned_off_for_a_second_pass_leaves_each_stage_only_its_own_blocks():
    assert on_ranks(train_an_adapter, time_limit=220) == [(1, ["0"]), (1, ["1"])]
