"""DDP and both FSDPs on a device that is not the CPU."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import accel
from tests.support import DATA_PARALLEL, ROOT, environment, on_ranks


@pytest.mark.slow
@pytest.mark.timeout(320)
def test_on_the_simulated_device(tmp_path):
    command = [sys.executable, "-m", "tests.parallel.on_a_device", str(tmp_path), "auto"]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    faults = json.loads(done.stdout.splitlines()[-1])
    assert faults and not any(faults.values()), "\n".join(faults.values())


def moving(recurrent):
    class Moving(recurrent):
        def flatten_parameters(self):
            """Moves the weights into one new buffer, as cuDNN does on a GPU."""
            with torch.no_grad():
                buffer = torch.cat([weight.reshape(-1) for weight in self._flat_weights])
                parts = buffer.split([weight.numel() for weight in self._flat_weights])
                for weight, part in zip(self._flat_weights, parts, strict=True):
                    weight.set_(part.view_as(weight))

    return Moving


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([layer(3, 3) for layer in [moving(nn.LSTM)] * 2 + [moving(nn.GRU)]])

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)[0]
        return (hidden - 1).square().mean()


def losses_of(model, device):
    inputs = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(4):
        loss = model(inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_recurrent(backends, job):
    wrappers = [accel.DdpAccelerator.from_config(backend).wrap_model(Recurrent())[1] for backend in backends]
    return [losses_of(wrapped.model, job.device) for wrapped in wrappers]


def test_recurrent_layers_train_on_the_gathered_weights():
    backends = [*DATA_PARALLEL, {"type": "fairscale_fsdp", "flatten_parameters": False}]
    expected = losses_of(Recurrent(), "cpu")
    for losses in on_ranks(partial(train_recurrent, backends))[0]:
        assert losses == pytest.approx(expected, rel=1e-4)
