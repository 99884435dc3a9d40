"""Checks that dropout draws the masks of one process, and a backward pass those of its forward pass."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.common import devices
from accel.data.order import ExampleKey
from accel.models.model import Model
from accel.parallel.dropout.portable import make_dropout_portable
from accel.parallel.microbatches import running
from accel.testing.bench import Bench, check
from accel.testing.task import SEED, VOCAB, WIDTH, Row, make_rows, pad
from accel.training.trainer import GradientDescentTrainer

_RATE = 0.5
_TRAINERS_SEED = inspect.signature(GradientDescentTrainer).parameters["seed"].default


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


class _AttendingLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.2)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        head = self.mix(self.dropout(hidden)).unsqueeze(1)  # (rows, 1, length, width)
        rate = 0.2 if self.training else 0.0
        attended = F.scaled_dot_product_attention(head, head, head, dropout_p=rate, is_causal=True)
        return hidden + self.dropout(attended.squeeze(1).tanh())


class _Dropping(Model):
    """Has dropout as a layer that is used twice, in attention, and on rows that are flattened with their tokens."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(SEED)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(_AttendingLayer() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        hidden = self.embed(tokens)  # (rows, length, width)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(F.dropout(hidden.flatten(0, 1), 0.2, self.training))
        return {"loss": F.cross_entropy(logits, labels.flatten())}


def _train_alone(rows: list[Row], step_size: int, epochs: int) -> tuple[list[float], nn.Module]:
    """A plain loop on the host, with each step as one batch. Gives the losses and the model."""
    model = _Dropping()
    make_dropout_portable(model, _TRAINERS_SEED, pad(rows), devices.HOST)
    optimizer = torch.optim.SGD(model.parameters(), lr=_RATE)
    losses = []
    for epoch in range(epochs):
        for start in range(0, len(rows), step_size):
            step = rows[start : start + step_size]
            with running(tuple(ExampleKey(epoch, start + row) for row in range(len(step)))):
                loss = model(**pad(step))["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, model


@check
def portable_dropout(bench: Bench) -> None:
    """Dropout draws the masks of one process, also after a resume with another batch_size and recomputation."""
    rows = make_rows(9)
    losses, model = _train_alone(rows, step_size=5, epochs=2)
    settings: dict[str, Any] = {"optimizer": {"type": "sgd", "lr": _RATE}, "num_epochs": 2, "portable_dropout": True}
    bench.trainer(rows, model=_Dropping(), max_steps=1, **settings).train()
    resumed = bench.trainer(
        rows, model=_Dropping(), loader={"batch_size": 3}, activation_checkpointing=True, **settings
    )
    resumed.train()
    bench.expect_close("loss of step", bench.logged("loss"), losses)
    bench.expect_close("weights", resumed.wrapped.full_state_dict(), model.state_dict())


@check
def recomputed_dropout(bench: Bench) -> None:
    """Computing activations again draws the dropout masks of the first pass, portable or torch's own."""
    before = _LinearInEachWeight().state_dict()
    for run, is_portable in (("portable", True), ("torch", False)):
        trainer = bench.trainer(
            make_rows(5),
            model=_LinearInEachWeight(),
            run=run,
            optimizer={"type": "sgd", "lr": _RATE},
            activation_checkpointing=True,
            portable_dropout=is_portable,
        )
        trainer.train()
        (loss,) = bench.logged("loss", run)
        for name, after in trainer.wrapped.full_state_dict().items():
            gradient = (before[name] - after) / _RATE
            bench.expect_close(f"{name} times its gradient ({run})", (before[name] * gradient).sum(), loss)


@check
def all_options_resumed(bench: Bench) -> None:
    """With mixed precision, recomputation and dropout together, a resumed run ends with the very same bits."""
    # torch's own masks need the generators' state, which portable ones would not show to be lost.
    options: dict[str, Any] = {"use_amp": True, "activation_checkpointing": True, "portable_dropout": False}
    bench.expect_exact_resume(make_rows(12), stop_after=2, **options)
