"""Ways of writing a model that shards or stages could get wrong. Each trains as one process, or is refused."""

import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel
from accel.testing.task import SEED, VOCAB, Reference, pad
from tests.support import PARTITIONED, ROWS, SHARDED, assert_as_one_process, make_config, on_ranks


@dataclass
class Boxed:
    hidden: torch.Tensor


class Layer(nn.Linear):
    def forward(self, hidden, box=None):
        return box(hidden=super().forward(hidden)) if box else super().forward(hidden)


def looping(block, hidden):
    return torch.stack([block(column) for column in hidden.unbind(1)], 1)


def adversarial(block, hidden):
    return hidden + torch.autograd.grad(block(hidden).sum(), hidden)[0]


# How a model calls each of its blocks, and whether the block can then be gathered on its own.
CALLS = {
    "in place": (lambda block, hidden: block(hidden).tanh_(), True),
    "isinstance": (lambda block, hidden: block(hidden) if isinstance(block, nn.Linear) else hidden, True),
    "dataclass": (lambda block, hidden: block(hidden, Boxed).hidden, True),
    "twice": (lambda block, hidden: block(block(hidden).tanh()), True),
    "checkpoint": (partial(checkpoint, use_reentrant=False), True),
    "reentrant checkpoint": (partial(checkpoint, use_reentrant=True), True),
    "functional": (lambda block, hidden: hidden @ block.weight + block.bias, False),
    "object": (lambda block, hidden: block(hidden, SimpleNamespace).hidden, False),
    "loop": (looping, False),
    "python's random": (lambda block, hidden: block(hidden) if random.random() < 0.5 else hidden, True),
    "inner gradient": (adversarial, True),
}
EXACT = [*list(CALLS)[:9], "penalty", "plain list", "sparse"]


@accel.Model.register("habit")
class Habit(accel.Model):
    def __init__(self, habit: str):
        super().__init__()
        self.habit = habit
        self.embed = nn.Embedding(VOCAB, 6, sparse=habit == "sparse")
        self.blocks = nn.ModuleList(Layer(6, 6) for _ in range(2))
        self.head = nn.Linear(6, VOCAB)
        self.order = list(self.blocks) if habit == "plain list" else None
        self.decayed = [self.head.weight] if habit == "kept parameter" else []
        if habit == "hook":
            self.head.weight.register_hook(torch.tril)
        if habit == "lazy":
            self.head = nn.LazyLinear(VOCAB)

    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        for block in self.order or self.blocks:
            hidden = CALLS[self.habit][0](block, hidden) if self.habit in CALLS else block(hidden)
        penalty = sum(p.square().sum() for p in (self.parameters() if self.habit == "penalty" else self.decayed))
        return {"loss": nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten()) + penalty / 100}


def reference_for(habit):
    reference = Reference()
    torch.manual_seed(SEED)
    reference.model = Habit(habit)
    reference.model.embed.sparse = False
    reference.optimizer = torch.optim.SGD(reference.model.parameters(), **reference.optimizer_options)
    return reference.train(ROWS[:14], 7)


def train_each(configs, folder, job):
    for habit, config in configs.items():
        accel.train(config, folder / habit)


def config_for(folder, backend, habit, processes=2):
    model = {"type": "habit", "habit": habit}
    return make_config(folder, backend, processes, model=model, rows=ROWS[:14], num_epochs=1)


@pytest.mark.parametrize("backend", PARTITIONED)
def test_habits_train_as_one_process(tmp_path, backend):
    habits = [*EXACT, "hook"] if backend == "pipeline" else EXACT
    on_ranks(partial(train_each, {habit: config_for(tmp_path, backend, habit) for habit in habits}, tmp_path))
    for habit in habits:
        assert_as_one_process(tmp_path / habit, reference_for(habit))


def count_units(job):
    counts = {}
    for habit in sorted(CALLS.keys() & EXACT):
        accelerator = accel.TorchFsdpAccelerator(cuda_device=job.device, example_batch=pad(ROWS[:7]))
        counts[habit] = 1 + len(
            accelerator.sharding.choose_units(Habit(habit).to(job.device), accelerator.options, accelerator.example)
        )
    return counts


def test_only_blocks_that_must_be_are_gathered_with_their_parent():
    assert on_ranks(count_units, 1) == [{habit: 3 if CALLS[habit][1] else 1 for habit in CALLS.keys() & EXACT}]


@pytest.mark.parametrize(
    ("backend", "habit", "message"),
    [
        *((backend, "kept parameter", "read each from its module") for backend in SHARDED),
        *((backend, "hook", r"hook on head\.weight would be lost") for backend in SHARDED),
        ("pipeline", "python's random", "randomness in Habit can't be tied to an example"),
        ("torch", "lazy", r"'head\.weight' is lazy"),
    ],
)
def test_what_would_train_differently_is_refused(tmp_path, backend, habit, message):
    with pytest.raises(accel.ConfigurationError, match=message):
        accel.train(config_for(tmp_path, backend, habit, processes=1), tmp_path / "run")
