"""Optimizers that look at more than one element at a time. Each is exact, or refused before its first step."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import accel
from accel.parallel.state.optimizers import FLAT_RANGES, SOME_PARAMETERS, try_optimizer
from tests.support import on_ranks


class Scaled(torch.optim.Optimizer):
    """Gradient descent, with each gradient divided by what `measure(gradient, all gradients)` gives."""

    def __init__(self, parameters, measure):
        super().__init__(parameters, {"lr": 0.1})
        self.measure = measure

    @torch.no_grad()
    def step(self, closure=None):
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter -= self.param_groups[0]["lr"] * parameter.grad / self.measure(parameter.grad, gradients)


OPTIMIZERS = {
    "unit steps": partial(Scaled, measure=lambda own, every: own.norm()),
    "global norm": partial(Scaled, measure=lambda own, every: sum(g.square().sum() for g in every).sqrt()),
    "noisy": partial(Scaled, measure=lambda own, every: 1 + torch.rand(()).item()),
    "muon": partial(torch.optim.Muon, lr=0.1),
    "adafactor": partial(torch.optim.Adafactor, lr=0.1),
}
LAYOUTS = {
    "replicas": ("torch", {"noisy"}),
    "divided optimizer": ({"shard_optimizer": True}, {"noisy", "global norm"}),
    "rows": ("torch_fsdp", {"noisy", "adafactor"}),
    "flat": ("fairscale_fsdp", set(OPTIMIZERS)),
    "flat apart": ({"type": "fairscale_fsdp", "flatten_parameters": False}, set(OPTIMIZERS)),
}


def build_matrices():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 7, bias=False), nn.Tanh(), nn.Linear(7, 9, bias=False))


def train(model, optimizer, device):
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(1)).to(device)
    for _ in range(3):
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def train_on_each_layout(job):
    weights = {}
    for layout, (backend, _) in LAYOUTS.items():
        for name, make in OPTIMIZERS.items():
            _, wrapped = accel.DdpAccelerator.from_config(backend).wrap_model(build_matrices())
            try:
                optimizer = wrapped.build_optimizer(lambda named, make=make: make([p for _, p in named]))
            except accel.ConfigurationError as error:
                assert str(error).startswith("trainer.optimizer: ")
                continue
            train(wrapped.model, optimizer, job.device)
            weights[f"{layout}/{name}"] = {key: value.tolist() for key, value in wrapped.full_state_dict().items()}
    return weights


@pytest.mark.slow
def test_each_layout_trains_as_one_process_or_refuses():
    weights = on_ranks(train_on_each_layout)[0]
    taken = {f"{layout}/{name}" for layout, (_, refused) in LAYOUTS.items() for name in OPTIMIZERS.keys() - refused}
    assert weights.keys() == taken
    for key, got in weights.items():
        name = key.partition("/")[2]
        model = build_matrices()
        train(model, OPTIMIZERS[name](list(model.parameters())), "cpu")
        # Muon rounds 15 products in a row to bfloat16, each by up to 2**-8.
        tolerance = 15 * 2**-8 if name == "muon" else 1e-5
        for (part, wanted), start in zip(model.state_dict().items(), build_matrices().parameters(), strict=True):
            assert (torch.tensor(got[part]) - wanted).norm() < tolerance * (wanted - start).norm(), key


@pytest.mark.parametrize("holding", [FLAT_RANGES, SOME_PARAMETERS], ids=["flat", "some"])
def test_no_built_in_optimizer_is_refused(holding):
    for name in set(accel.Optimizer.list_available()) - {"muon"}:  # it gathers what it lacks, and has tests of its own
        settings = accel.Optimizer.from_config({"type": name, "lr": 0.1})
        built = []

        def build(named, settings=settings, built=built):
            built.append(settings.build(named))
            return built[-1]

        try_optimizer(build, {"weight": 2, "bias": 1, "gate": 0, "kernel": 4}, torch.device("cpu"), holding)
        assert len(built) == 2, name


def test_a_trial_leaves_parameters_alone_that_it_was_not_given():
    parameter = nn.Parameter(torch.ones(3))
    parameter.grad = torch.ones(3)
    try_optimizer(lambda named: torch.optim.SGD([parameter], lr=1), {"weight": 1}, parameter.device, FLAT_RANGES)
    assert parameter.tolist() == [1, 1, 1]


def test_memory_of_an_optimizer_that_takes_only_matrices_and_refusal_of_one_that_needs_a_closure():
    @dataclass(frozen=True, kw_only=True)
    class Muon(accel.Optimizer):
        torch_class = torch.optim.Muon

    @dataclass(frozen=True, kw_only=True)
    class Lbfgs(accel.Optimizer):
        torch_class = torch.optim.LBFGS

    assert Muon().states == 1
    with pytest.raises(accel.ConfigurationError, match="LBFGS evaluates the loss again"):
        _ = Lbfgs().states
