"""Checks that dropout draws the masks of one process, and a backward pass those of its forward pass."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.common import devices
from accel.data.order import ExampleKey
from accel.models.model import Model
from accel.parallel.dropout.portable import make_dropout_portable
from accel.parallel.microbatches import running
from accel.parallel.spans.split import TokenSplit
from accel.testing.bench import Bench, check
from accel.testing.task import SEED, VOCAB, WIDTH, Row, make_rows, pad
from accel.training.trainer import GradientDescentTrainer

_RATE = 0.5
_TRAINERS_SEED = inspect.signature(GradientDescentTrainer).parameters["seed"].default


class _Layered(Model):
    """An embedding and three layers, each with a linear one named `mix`. Ranks can split its layers and its rows."""

    def __init__(self, make_layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        torch.manual_seed(SEED)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(make_layer() for _ in range(3))
        self.split = TokenSplit()

    def tensor_parallel_plan(self) -> dict[str, str]:
        return {"layers.*.mix": "colwise_gather_output"}

    def split_tokens(self, split: TokenSplit) -> None:
        for module in (self, *self.layers):
            vars(module)["split"] = split

    def _hidden(self, tokens: torch.Tensor) -> torch.Tensor:
        with self.split.placing(tokens):
            hidden = self.embed(self.split.take(tokens))  # (rows, length, width)
            for layer in self.layers:
                hidden = layer(hidden=hidden)  # by keyword, where torch's checkpointing doesn't look for devices
        return self.split.gather(hidden, tokens.shape[1])


class _DroppingLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.uniform_(self.mix.weight, 0, 2 / WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.dropout(self.mix(hidden), 0.5, self.training)


class _LinearInEachWeight(_Layered):
    """For given masks the loss is linear in each weight, so each weight times its gradient sums to the loss."""

    def __init__(self) -> None:
        super().__init__(_DroppingLayer)
        nn.init.uniform_(self.embed.weight)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        is_real = labels != -100
        return {"loss": (self._hidden(tokens).mean(-1) * is_real).sum() / is_real.sum()}


class _AttendingLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.2)
        self.split = TokenSplit()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        attended = self.split.mix(self._attend, self.mix(self.dropout(hidden)))
        return hidden + self.dropout(attended.tanh())

    def _attend(self, hidden: torch.Tensor) -> torch.Tensor:
        head = hidden.unsqueeze(1)  # (rows, 1, length, width)
        rate = 0.2 if self.training else 0.0
        return F.scaled_dot_product_attention(head, head, head, dropout_p=rate, is_causal=True).squeeze(1)


class _Dropping(_Layered):
    """Has dropout as a layer that is used twice, in attention, and on rows that are flattened with their tokens."""

    def __init__(self) -> None:
        super().__init__(_AttendingLayer)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        logits = self.head(F.dropout(self._hidden(tokens).flatten(0, 1), 0.2, self.training))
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
