"""The example of a model with a frozen teacher."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import accel
from examples.distillation import DistilledLanguageModel
from tests.models import tuning
from tests.models.tuning import LEARNING_RATE, PAIRS, STEP_ROWS
from tests.support import BACKENDS, on_ranks


def distil(hub, folder, job):
    for backend in BACKENDS:
        accelerator = accel.DdpAccelerator.from_config(tuning.two_stages_if_pipeline(backend))
        model = DistilledLanguageModel(str(hub / "llama"), str(hub / "gpt2"), ddp_accelerator=accelerator)
        tuning.train(model, "causal_lm", folder / backend, accelerator)


def plain_losses(hub):
    student = tuning.load_plain(hub / "llama")
    teacher = tuning.load_plain(hub / "gpt2").eval()
    optimizer = torch.optim.SGD(student.parameters(), lr=LEARNING_RATE)
    losses = []
    for start in range(0, len(PAIRS), STEP_ROWS):

        def at_targets(model, pairs=PAIRS[start : start + STEP_ROWS]):
            texts = [(torch.tensor([pair["prompt"] + pair["chosen"]]), len(pair["prompt"])) for pair in pairs]
            return torch.cat([model(text).logits[0, given - 1 : -1] for text, given in texts]) / 2

        taught = at_targets(teacher).softmax(-1).detach()
        loss = 4 * F.kl_div(at_targets(student).log_softmax(-1), taught, reduction="batchmean")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_student_learns_as_in_a_plain_loop_on_every_backend(tmp_path):
    """The teacher has dropout, which would show if it were put in training mode."""
    hub = tuning.save_models(tmp_path / "hub")
    on_ranks(partial(distil, hub, tmp_path), time_limit=240)
    expected = plain_losses(hub)
    for backend in BACKENDS:
        assert tuning.losses_of(tmp_path / backend) == pytest.approx(expected, abs=1e-5), backend
