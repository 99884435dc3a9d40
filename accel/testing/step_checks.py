"""Checks of what mixes the rows of a step: a step loss, and batch statistics."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.common.errors import ConfigurationError
from accel.models.model import Model
from accel.testing.bench import Bench, check
from accel.testing.task import SEED, VOCAB, Reference, Row, TiedModel, build_model, make_rows, pad


class MatchingModel(TiedModel):
    """Each row must be matched with the next one of its step, so the loss depends on all rows and on their order.

    It has a learned temperature, features of several types and lengths, and a loss of its own beside them.
    """

    def __init__(self) -> None:
        torch.manual_seed(SEED)
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        hidden = self._hidden(tokens)  # (rows, length, width)
        total = F.cross_entropy(self.head(hidden).flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return {
            "loss": total / (labels != -100).sum(),
            "counts": {"rows": tokens.shape[0]},
            "features": {"first": hidden[:, 0], "tokens": hidden, "is_real": tokens != 0, "ids": tokens[:, 0]},
        }

    def step_loss(self, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        is_real = features["is_real"][..., None]  # (rows, length, 1)
        means = (features["tokens"] * is_real).sum(1) / is_real.sum(1)  # (rows, width)
        scores = F.normalize(features["first"]) @ F.normalize(means).T * self.log_scale.exp()  # (rows, rows)
        following = torch.arange(len(scores), device=scores.device).roll(-1)
        loss = (F.cross_entropy(scores.float(), following, reduction="none") * features["ids"] / VOCAB).mean()
        return {"loss": loss, "counts": {"steps": 1, "pairs": scores.numel()}}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return counts


def loss_over_step(model: Model, rows: Sequence[Row]) -> torch.Tensor:
    """In plain PyTorch, on one batch."""
    output = model(**pad(rows))
    loss: torch.Tensor = output.get("loss", 0.0) + model.step_loss(output["features"])["loss"]
    return loss


@check
def step_loss(bench: Bench) -> None:
    """A loss over all rows of a step is that of one batch, also in validation; or it is refused before training."""
    rows = make_rows(12)
    for index in (0, 2, 3, 5, 6):  # these count in the step loss alone
        rows[index]["labels"] = [-100] * len(rows[index]["labels"])
    validation = make_rows(5, seed=1)
    settings: dict[str, Any] = {"model": MatchingModel(), "loader": {"global_batch_size": 10}, "num_epochs": 2}
    if not bench.accelerator().runs_whole_microbatches:
        try:
            bench.trainer(rows, validation, **settings)
        except ConfigurationError:
            return
        bench.expect(False, "it says that it can't run a step loss, and took one")
        return

    trainer = bench.trainer(rows, validation, **settings)
    metrics = trainer.train()
    reference = Reference(build=MatchingModel, loss_of=loss_over_step).train(rows, 10, epochs=2)
    bench.expect_trained_as(trainer, reference)
    counted = [metrics[f"training_{name}"] for name in ("rows", "steps", "pairs")]
    bench.expect_close("count", counted, [12, 2, 10**2 + 2**2])
    bench.expect_close("validation loss", metrics["validation_loss"], loss_over_step(reference.model, validation))


@check
def batch_statistics(bench: Bench) -> None:
    """With one microbatch a rank, batch norm has the statistics of the step, unless the backend cuts microbatches."""
    if not bench.accelerator().runs_whole_microbatches:
        return
    rows = make_rows(0, lengths=[6] * 8)
    loader = {"global_batch_size": 7, "batch_size": 7}
    trainer = bench.trainer(rows, loader=loader, model={"batch_norm": True}, num_epochs=2)
    trainer.train()
    reference = Reference(build=lambda: build_model(batch_norm=True)).train(rows, 7, epochs=2)
    bench.expect_trained_as(trainer, reference)
