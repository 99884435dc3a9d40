"""Comparing a pipeline's step with the same step on a whole copy of the model."""

import copy

import pytest
import torch

import accel
from accel.common.ranks import Ranks
from accel.data.microbatches import to_device


def wrap(job, model, example, **options):
    section = {"type": "pipeline", "num_stages": job.world_size} if "type" not in options else {}
    accelerator = accel.DdpAccelerator.from_config(section | options, example_batch=example, cuda_device=job.device)
    return accelerator.wrap_model(model)[1]


def held_by(wrapped):
    return [name for name, _ in wrapped.model.named_parameters()]


def assert_gradients_match(job, model, batches, forward_backward=True, **options):
    """Each of `batches` is one step. Returns the wrapper."""
    whole = copy.deepcopy(model).to(job.device)
    wrapped = wrap(job, model, batches[0], **options)
    for batch in to_device(batches, job.device):
        (wanted := whole(**batch)["loss"]).backward()
        if forward_backward:
            loss = Ranks().sum([float(wrapped.forward_backward([accel.Microbatch(batch)]).loss)])[0]
        else:
            (loss := wrapped.model(**batch)["loss"]).backward()
        assert float(loss) == pytest.approx(wanted.item(), abs=1e-5)
        gradients = {name: parameter.grad for name, parameter in wrapped.model.named_parameters()}
        torch.testing.assert_close(
            gradients, {name: whole.get_parameter(name).grad for name in gradients}, atol=1e-5, rtol=1e-4
        )
        whole.zero_grad()
        wrapped.model.zero_grad()
    return wrapped
