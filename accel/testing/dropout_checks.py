"""Checks that a backward pass sees the dropout masks of its forward pass, whatever is recomputed or resumed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.models.model import Model
from accel.testing.bench import Bench, check
from accel.testing.task import SEED, VOCAB, WIDTH, make_rows

_RATE = 0.5


class _DroppingLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH, WIDTH) / WIDTH * 2)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.dropout(F.linear(hidden, self.weight), 0.5, self.training)


class _LinearInEachWeight(Model):
    """For given masks the loss is linear in each weight, so each weight times its gradient sums to the loss."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(SEED)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.uniform_(self.embed.weight)
        self.layers = nn.ModuleList(_DroppingLayer() for _ in range(3))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        hidden = self.embed(tokens)  # (rows, length, width)
        for layer in self.layers:
            hidden = layer(hidden=hidden)  # by keyword, where torch's checkpointing doesn't look for devices
        is_real = labels != -100
        return {"loss": (hidden.mean(-1) * is_real).sum() / is_real.sum()}


@check
def recomputed_dropout(bench: Bench) -> None:
    """Computing activations again draws the dropout masks of the first pass."""
    before = _LinearInEachWeight().state_dict()
    optimizer = {"type": "sgd", "lr": _RATE}
    trainer = bench.trainer(
        make_rows(5), model=_LinearInEachWeight(), optimizer=optimizer, activation_checkpointing=True
    )
    trainer.train()
    (loss,) = bench.logged("loss")
    for name, after in trainer.wrapped.full_state_dict().items():
        gradient = (before[name] - after) / _RATE
        bench.expect_close(f"{name} times its gradient", (before[name] * gradient).sum(), loss)


@check
def all_options_resumed(bench: Bench) -> None:
    """With mixed precision, recomputation and dropout together, a resumed run ends with the very same bits."""
    bench.expect_exact_resume(make_rows(12), stop_after=2, use_amp=True, activation_checkpointing=True)
