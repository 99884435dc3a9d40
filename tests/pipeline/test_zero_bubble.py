"""Backward passes that leave the weights' products for later."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import accel
from accel import PipelineAccelerator
from accel.parallel.options import TrainingOptions
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.deferral import WeightProducts
from accel.parallel.pipeline.graph.subgraphs import Subgraph
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.program import Program
from accel.testing.task import build_model, make_rows, pad
from tests.pipeline.test_execution import assert_gradients_match
from tests.support import ROOT, on_ranks

HOST = torch.device("cpu")


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.Linear(3, 4)
        self.twice = nn.Linear(4, 4, bias=False)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.updated_in_place = nn.Linear(4, 4)
        self.hooked = nn.Linear(4, 4)
        self.transposed = nn.Parameter(torch.randn(4, 2))
        self.shift = nn.Parameter(torch.randn(2))

    def forward(self, inputs):
        hidden = self.twice(self.twice(self.plain(inputs)).tanh())
        hidden = self.hooked(self.updated_in_place(self.frozen(hidden)).relu_())
        return {"loss": torch.addmm(self.shift, hidden.flatten(0, 1), self.transposed).float().square().mean()}


@pytest.mark.parametrize("amp_dtype", [None, torch.bfloat16])
def test_the_weights_of_products_get_their_gradients_only_when_asked(amp_dtype):
    torch.manual_seed(0)
    model = Products()
    plain = copy.deepcopy(model)
    for weight in (model.hooked.weight, plain.hooked.weight):
        weight.register_hook(lambda gradient: 3 * gradient)
    program = Program(model, HOST)
    program.follow(amp_dtype)
    autocast = torch.autocast("cpu", amp_dtype, cache_enabled=False) if amp_dtype else nullcontext()

    for number in range(2):  # the second adds to the gradients of the first
        inputs = torch.randn(2, 5, 3)
        bound = program.bind(FlatBatch.of({"inputs": inputs}))
        graph = bound.variant.graph
        whole = Subgraph(graph, 0, len(graph.nodes))
        products = WeightProducts()
        with autocast:
            [loss] = whole.deferring(products, *whole.arguments(model.get_parameter, [inputs], bound.sizes, HOST))
            wanted = plain(inputs)["loss"]
        loss.backward()
        wanted.backward()
        if number == 0:
            waiting = {
                name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None
            }
            assert waiting == {"plain.weight", "twice.weight", "transposed"}
        products.finish()

        for name, weight in model.named_parameters():
            torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad)
    assert whole.deferred(bound.sizes).nbytes == 10 * (7 + 8 + 8 + 8 + 6) * (2 if amp_dtype else 4)


class Positioned(nn.Module):
    """For one row, the gradient of `positions` is a view of that of the second product."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.positions = nn.Parameter(torch.randn(5, 4))

    def forward(self, inputs):
        for layer in self.layers:
            inputs = layer(inputs)
        return {"loss": (inputs + self.positions[None]).square().mean()}


def every_way(job):
    torch.manual_seed(0)
    rows = [{"inputs": torch.randn(3, 5, 4)}]
    assert_gradients_match(
        job, Positioned(), rows, schedule="zero_bubble", num_microbatches=3, split_points=["layers.1", "layers.2"]
    )

    batches = [pad(make_rows(rows, seed=rows)) for rows in (7, 2, 5)]
    for schedule, recompute, frozen in [("zero_bubble", True, None), ("interleaved_zero_bubble", False, "blocks.1")]:
        model = build_model()
        if frozen:
            model.get_submodule(frozen).requires_grad_(False)
        assert_gradients_match(job, model, batches, schedule=schedule, recompute=recompute, num_microbatches=4)


@pytest.mark.slow
def test_three_stages_match_one_process_with_recomputation_and_frozen_weights():
    on_ranks(every_way, 3, time_limit=200)


def test_compilation_is_refused():
    with pytest.raises(accel.ConfigurationError, match="Turn compile off"):
        PipelineAccelerator(schedule="zero_bubble").configure(build_model(), TrainingOptions(compile=True))


def test_a_deployment_of_version_2_loads_and_is_shown(capsys):
    path = ROOT / "tests" / "fixtures" / "v2" / "deployment.json"
    deployment = Deployment.read(path)
    assert (deployment.schedule, deployment.shard_optimizer) == ("zero_bubble", True)
    accel.show_deployment(path, 16)
    first, second = (line.split()[-1] for line in capsys.readouterr().out.splitlines()[-2:])
    assert first == first.lower() and second != second.lower()  # only the second stage puts anything off
