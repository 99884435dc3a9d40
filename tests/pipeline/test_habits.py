"""What a forward pass may do beside computing a loss. Under a pipeline, each is exact or refused before training."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel import ConfigurationError, Microbatch, PipelineAccelerator
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.cuts import CutGraph
from accel.parallel.pipeline.graph.refusals import check_frequency_scaling, check_written_weights
from accel.testing.task import SEED, pad
from tests.support import ROWS, make_config, on_ranks, weights

VOCAB = 7


class Habit(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.embed = nn.Embedding(VOCAB, 4, max_norm=0.8 if "max_norm" in habit else None, sparse=habit == "sparse")
        self.teacher = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).requires_grad_(False).eval()
        self.probe = nn.Linear(4, 4)
        self.optional = nn.Linear(4, 4)
        self.first = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4)
        self.head = nn.Linear(4, VOCAB)
        self.register_buffer("level", torch.ones(4))
        self.register_buffer("deep_batches", torch.tensor(0))
        self.plain = torch.zeros(4)
        self.temperature = 1.0
        self.calls = 0
        if habit == "tied max_norm":
            self.head.weight = self.embed.weight
        if habit == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.first)

    def forward(self, tokens, labels, is_deep=False):
        hidden = self.embed(tokens)
        probed = self.probe(hidden)  # counted, but no part of the loss
        if is_deep:
            hidden = self.optional(hidden)
        hidden = self.misbehave(self.first(hidden).tanh())
        hidden = self.second(hidden).tanh()
        if is_deep:
            self.deep_batches.add_(1)  # in the last stage, though no stage had it on the example
        logits = self.head(hidden) / self.temperature
        return {
            "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
            "counts": {"probed": probed.detach().sum()},
        }

    def misbehave(self, hidden):
        match self.habit:
            case "frozen teacher":
                return hidden + self.teacher(hidden)
            case "reads .data":
                return hidden * self.first.bias.data
            case "moving average":
                with torch.no_grad():
                    self.level.lerp_(hidden.abs().mean((0, 1)), 0.5)
                return hidden * self.level
            case "moving average by .data":
                self.level.data.mul_(0.9)
                return hidden * self.level
            case "writes a slice":
                result = torch.zeros_like(hidden)
                result[..., :2] = hidden[..., 2:]
                return result
            case "clamps a weight":
                self.second.weight.data.clamp_(-0.1, 0.1)
            case "clamps a weight under no_grad":
                with torch.no_grad():
                    self.second.weight.clamp_(-0.1, 0.1)
            case "assigns .data":
                self.level.data = self.level * 2
            case "assigns a buffer":
                self.level = self.level * 2
            case "assigns a plain tensor":
                self.plain = self.plain + 1
            case "updates a plain tensor":
                self.plain.add_(1)
            case "counts its calls":
                self.calls += 1
        return hidden


def make_batch(**extra):
    return {"tokens": torch.randint(VOCAB, (2, 3)), "labels": torch.randint(VOCAB, (2, 3)), **extra}


class UnitSteps(torch.optim.SGD):
    """Needs each matrix whole, and tells a gradient of zeros from none by its weight decay."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                gradient = weight.grad.to_dense()
                weight.grad = gradient / (gradient.norm() + 0.1)
        super().step()


EXACT = {
    "max_norm": {"recompute": True},
    "sparse": {},
    "frozen teacher": {},
    "skips a layer": {},
    "annealed": {},
    "reads .data": {},
    "writes a slice": {},
    "moving average": {},
    "moving average by .data": {"recompute": True},
    "spectral norm": {"recompute": True, "schedule": "gpipe"},
}


def train_beside_a_plain_loop(habit, job):
    torch.manual_seed(0)
    model = Habit(habit)
    plain = copy.deepcopy(model).to(job.device)
    options = {"split_points": ["second"], "num_microbatches": 1, **EXACT[habit]}
    accelerator = PipelineAccelerator(example_batch=make_batch(), cuda_device=job.device, **options)
    _, wrapped = accelerator.wrap_model(model)
    optimizers = [UnitSteps(each.parameters(), lr=0.3, weight_decay=0.1) for each in (wrapped.model, plain)]

    for step in range(3):
        extra = {"is_deep": True} if habit == "skips a layer" and step == 1 else {}
        batches = [make_batch(), make_batch(**extra), make_batch()]
        wrapped.forward_backward([Microbatch(batch, 1 / 3) for batch in batches])
        for batch in batches:
            on_device = batch | {key: batch[key].to(job.device) for key in ("tokens", "labels")}
            (plain(**on_device)["loss"] / 3).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if habit == "annealed" and step == 0:
            model.temperature = plain.temperature = 0.5

    wanted = plain.cpu().state_dict()
    torch.testing.assert_close(wrapped.full_state_dict(), wanted, msg=lambda message: f"{habit}: {message}")


def train_each(job):
    for habit in EXACT:
        train_beside_a_plain_loop(habit, job)


@pytest.mark.slow
def test_habits_train_as_a_plain_loop():
    on_ranks(train_each, time_limit=220)


@accel.Model.register("distilled")
class Distilled(accel.Model):
    """A sparse embedding, and a teacher that must stay in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(19, 4, sparse=True)
        self.teacher = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).requires_grad_(False).eval()
        self.head = nn.Linear(4, 19)

    def forward(self, tokens, labels):
        logits = self.head(self.teacher(self.embed(tokens)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


@pytest.mark.slow
def test_the_trainer_clips_a_sparse_gradient_and_keeps_a_teacher_in_evaluation_mode(tmp_path):
    backend = {"type": "pipeline", "num_microbatches": 1}
    trainer = {"optimizer": {"type": "sgd", "lr": 0.5}, "grad_norm": 0.1}
    config = make_config(tmp_path, backend, 2, {"batch_size": 7}, {"type": "distilled"}, rows=ROWS[:7], **trainer)
    accel.train(config | {"validation_data_path": config["train_data_path"]}, tmp_path / "run")

    torch.manual_seed(SEED)
    plain = Distilled()
    plain.embed.sparse = False
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for _ in range(2):
        plain(**pad(ROWS[:7]))["loss"].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(tmp_path / "run"), plain.state_dict())


def graph_of(habit):
    return CutGraph(Habit(habit), FlatBatch.of(make_batch()), torch.device("cpu"), None)


@pytest.mark.parametrize(
    ("habit", "num_stages", "message"),
    [
        ("max_norm", 2, "max_norm rescales the rows of 'embed.weight'.*num_stages to the number of processes, 4"),
        ("tied max_norm", 4, "changes the weight 'embed.weight'.*max_norm"),
        ("clamps a weight", 4, "changes the weight 'second.weight'"),
        ("clamps a weight under no_grad", 4, "changes the weight 'second.weight'"),
        ("assigns .data", 4, r"test_habits.py:\d+: `self.level.data = .*copy_"),
        ("assigns a buffer", 4, "assigns a new tensor to 'level'.*copy_"),
        ("assigns a plain tensor", 4, "reads the attribute 'plain' and then changes it"),
        ("updates a plain tensor", 4, r"no buffer \('plain'\).*register_buffer"),
        ("counts its calls", 4, "reads the attribute 'calls' and then changes it"),
    ],
)
def test_an_update_that_would_be_lost_or_differ_is_refused(habit, num_stages, message):
    before = [dict(vars(owner)) for owner in (torch.Tensor, nn.Module, torch.autograd.Function)]
    with pytest.raises(ConfigurationError, match=re.compile(message, re.DOTALL)):
        check_written_weights(graph_of(habit), world_size=4, num_stages=num_stages)
    assert before == [dict(vars(owner)) for owner in (torch.Tensor, nn.Module, torch.autograd.Function)]


def test_scaling_by_frequency_is_refused():
    model = Habit("none")
    model.embed.scale_grad_by_freq = True
    with pytest.raises(ConfigurationError, match="scale_grad_by_freq would count the tokens of 'embed'"):
        check_frequency_scaling(CutGraph(model, FlatBatch.of(make_batch()), torch.device("cpu"), None))


class SharedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = self.norm(self.layers[0](x))
        x = self.norm(self.layers[1](x))
        return {"loss": self.layers[2](x).sum()}


def test_no_cut_parts_two_updates_of_one_buffer():
    graph = CutGraph(SharedNorm(), FlatBatch.of({"x": torch.ones(3, 4)}), torch.device("cpu"), None)
    assert [layer.module for layer in graph.layers()] == ["layers.0", "layers.2"]
