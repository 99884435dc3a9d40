"""Backward passes that leave the weights' products for later."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import accel
from accel.parallel.pipeline.weight_gradients import WeightGradients, allow_deferral
from accel.testing.task import build_model, make_rows, pad
from tests.groups import RankGroup
from tests.pipeline.support import assert_gradients_match

on_three = RankGroup(3)


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.Linear(3, 4)
        self.twice = nn.Linear(4, 4, bias=False)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.updated_in_place = nn.Linear(4, 4)
        self.hooked = nn.Linear(4, 4)
        self.transposed = Conv1D(2, 4)

    def forward(self, inputs):
        hidden = self.twice(self.twice(self.plain(inputs)).tanh())
        hidden = self.hooked(self.updated_in_place(self.frozen(hidden)).relu_())
        return self.transposed(hidden).float().square().mean()


@pytest.mark.parametrize("amp_dtype", [None, torch.bfloat16])
def test_the_weights_of_products_get_their_gradients_only_when_asked(amp_dtype):
    torch.manual_seed(0)
    model = Products()
    plain = copy.deepcopy(model)
    for weight in (model.hooked.weight, plain.hooked.weight):
        weight.register_hook(lambda gradient: 3 * gradient)
    allow_deferral([model])
    autocast = torch.autocast("cpu", amp_dtype, cache_enabled=False) if amp_dtype else nullcontext()

    for number in range(3):  # later ones add to the first's gradients, and the last defers nothing
        inputs = torch.randn(2, 5, 3)
        with autocast:
            loss, wanted = model(inputs), plain(inputs)
        deferred = WeightGradients()
        with deferred.deferring(model.parameters()) if number < 2 else nullcontext():
            loss.backward()
        wanted.backward()
        if number == 0:
            waiting = {
                name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None
            }
            assert waiting == {"plain.weight", "twice.weight", "updated_in_place.weight", "transposed.weight"}
        deferred.finish()
        for name, weight in model.named_parameters():
            torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad)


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


@on_three.test
def test_a_deferred_factor_is_not_changed_with_a_gradient(job):
    options = {"schedule": "zero_bubble", "num_microbatches": 3, "split_points": ["layers.1", "layers.2"]}
    assert_gradients_match(job, Positioned(), [{"inputs": torch.randn(3, 5, 4)}], **options)


@on_three.tests(
    {"recomputed": {"schedule": "zero_bubble", "recompute": True}, "frozen": {"schedule": "interleaved_zero_bubble"}}
)
def test_three_stages_match_one_process(job, **options):
    model = build_model()
    model.blocks[1].requires_grad_("recompute" in options)
    batches = [pad(make_rows(rows, seed=rows)) for rows in (7, 2, 5)]
    assert_gradients_match(job, model, batches, num_microbatches=4, **options)


def test_compilation_is_refused():
    with pytest.raises(accel.ConfigurationError, match="Turn compile off"):
        accel.PipelineAccelerator(schedule="zero_bubble").configure(build_model(), accel.TrainingOptions(compile=True))
