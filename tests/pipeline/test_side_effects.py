"""What a forward pass may do beside computing a loss: stages train as a plain loop does, or refuse it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel import ConfigurationError, Microbatch, PipelineAccelerator
from accel.common.ranks import Ranks
from accel.costs.pricing import Hardware
from accel.data.microbatches import to_device
from tests.groups import RankGroup
from tests.pipeline.support import wrap

on_two = RankGroup(2)
VOCAB = 11


class Habit(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.embed = nn.Embedding(VOCAB, 4, max_norm=0.8 if "max_norm" in habit else None, sparse=habit == "sparse")
        self.embed.scale_grad_by_freq = habit == "scales by frequency"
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
        if self.habit == "updates a buffer twice":
            self.level.mul_(0.9)
        loss = F.cross_entropy((self.head(hidden) / self.temperature).flatten(0, 1), labels.flatten())
        return {"loss": loss, "counts": {"probed": probed.detach().sum()}}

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
            case "moving average by .data" | "updates a buffer twice":
                self.level.data.mul_(0.9)
                return hidden * self.level
            case "assigns a buffer":
                self.level = self.level * 2
                return hidden * self.level
            case "assigns .data":
                self.level.data = self.level * 2
            case "hooks a gradient":
                hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            case "clamps a weight":
                self.second.weight.data.clamp_(-0.1, 0.1)
            case "assigns a plain tensor":
                self.plain = self.plain + 1
            case "updates a plain tensor":
                self.plain.add_(1)
            case "counts its calls":
                self.calls += 1
            case "draws from Python":
                return hidden * random.random()
            case "takes a gradient":
                return hidden + torch.autograd.grad(hidden.sum(), self.embed.weight)[0].sum()
        return hidden


def labelled(**extra):
    return {"tokens": torch.randint(VOCAB, (2, 3)), "labels": torch.randint(VOCAB, (2, 3)), **extra}


class UnitSteps(torch.optim.SGD):
    """Needs each matrix whole, and tells a gradient of zeros from none by its weight decay."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                gradient = weight.grad.to_dense()
                weight.grad = gradient / (gradient.norm() + 0.1)
        super().step()


PLAIN = ["sparse", "frozen teacher", "skips a layer", "annealed", "reads .data", "moving average", "hooks a gradient"]
EXACT = {habit: {} for habit in [*PLAIN, "assigns a buffer", "assigns .data"]} | {
    "max_norm": {"recompute": True},
    "moving average by .data": {"recompute": True},
    "spectral norm": {"recompute": True, "schedule": "gpipe"},
}


@on_two.tests({habit: {"habit": habit, **options} for habit, options in EXACT.items()})
def test_habits_train_as_a_plain_loop(job, habit, **options):
    model = Habit(habit)
    plain = copy.deepcopy(model).to(job.device)
    wrapped = wrap(job, model, labelled(), split_points=["second"], num_microbatches=1, **options)
    optimizers = [UnitSteps(each.parameters(), lr=0.3, weight_decay=0.1) for each in (wrapped.model, plain)]

    for step in range(3):
        extra = {"is_deep": True} if habit == "skips a layer" and step == 1 else {}
        batches = [labelled(), labelled(**extra), labelled()]
        wrapped.forward_backward([Microbatch(batch, 1 / 3) for batch in batches])
        for batch in batches:
            (plain(**to_device(batch, job.device))["loss"] / 3).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if habit == "annealed" and step == 0:
            model.temperature = plain.temperature = 0.5
    torch.testing.assert_close(wrapped.full_state_dict(), plain.cpu().state_dict())


REFUSED = {
    "tied max_norm": "changes the weight 'embed.weight'.*max_norm",
    "clamps a weight": "changes the weight 'second.weight'",
    "scales by frequency": "scale_grad_by_freq would count the tokens of 'embed.weight'",
    "updates a buffer twice": "updates the buffer 'level' on one stage and needs it on another",
    "assigns a plain tensor": "changes the attribute 'plain' further",
    "updates a plain tensor": "changes the attribute 'plain' further.*register_buffer",
    "counts its calls": "changes the attribute 'calls' further",
    "draws from Python": "draws from Python's or NumPy's generator",
    "takes a gradient": "a gradient can't be taken across stages",
}


@on_two.tests({habit: {"habit": habit, "message": message} for habit, message in REFUSED.items()})
def test_what_stages_would_compute_otherwise_is_refused(job, habit, message):
    with pytest.raises(ConfigurationError, match=message):
        wrap(job, Habit(habit), labelled(), split_points=["second"])
    assert Ranks().any(True)  # all ranks refused, and are still in step


@on_two.test
def test_max_norm_is_refused_on_replicas(job):
    with pytest.raises(ConfigurationError, match=r"max_norm rescales the rows of 'embed\.weight'.*num_stages"):
        wrap(job, Habit("max_norm"), labelled(), type="pipeline", num_stages=1)


def test_the_search_plans_no_replicas_for_max_norm():
    backend = PipelineAccelerator(world_size=4)
    best, _ = backend.search(Habit("max_norm"), Hardware.typical(False, 4), None, labelled())
    assert best.offer.layout.stages == 4
