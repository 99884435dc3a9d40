"""Checks of a backend under the trainer."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.checkpoint.sources import open_saved
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.data.microbatches import running
from accel.data.order import ExampleKey
from accel.model import Model
from accel.parallel.dropout.portable import make_dropout_portable
from accel.parallel.spans.split import TokenSplit
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.testing.bench import ADAM, SGD, Bench, check
from accel.testing.task import (
    SEED,
    VOCAB,
    WIDTH,
    Reference,
    Row,
    TiedModel,
    build_model,
    make_rows,
    mixture_if_wanted,
    pad,
)
from accel.training.callbacks.base import TrainerCallback, TrainerView
from accel.training.trainer import GradientDescentTrainer


@check
def uneven_data(bench: Bench) -> None:
    """Rows that don't divide among the ranks, a last step of one row, and a stream train as usual."""
    rows = make_rows(8)
    for run, loader in ("indexed", {}), ("streamed", {"streaming": True}):
        trainer = bench.trainer(rows, loader={"global_batch_size": 7, **loader}, run=run, num_epochs=2)
        trainer.train()
        bench.expect_trained_as(trainer, Reference().train(rows, 7, epochs=2), run)


@check
def weighted_accumulation(bench: Bench) -> None:
    """Microbatches of 3 and 300 tokens give the gradient of one big batch, clipped by its norm."""
    rows = make_rows(0, lengths=[3, 300, 4, 3, 40, 3, 5, 300, 3, 7])
    trainer = bench.trainer(rows, loader={"global_batch_size": 10, "batch_size": 1}, grad_norm=0.2, num_epochs=2)
    trainer.train()
    bench.expect_trained_as(trainer, Reference(max_norm=0.2).train(rows, 10, epochs=2))


@check
def no_targets(bench: Bench) -> None:
    """A microbatch without targets adds nothing, and a step without any updates nothing."""
    rows = make_rows(15)
    for index in (0, 1, 2, 3, 5, 6, 7, 8, 9, 14):
        rows[index]["labels"] = [-100] * len(rows[index]["labels"])
    trainer = bench.trainer(rows, validation=rows)
    metrics = trainer.train()
    reference = Reference().train(rows, 5)
    bench.expect_trained_as(trainer, reference)
    bench.expect_close("validation loss", metrics["validation_loss"], reference.metrics(rows)["loss"])
    bench.expect_close("rows counted", [metrics["training_rows"], metrics["validation_rows"]], [15, 15])


@check
def validation_metrics(bench: Bench) -> None:
    """Each validation example is counted once, and F1 comes from summed counts."""
    rows = make_rows(5)
    validation = make_rows(7, seed=1)
    metrics = bench.trainer(rows, validation).train()
    wanted = Reference().train(rows, 5).metrics(validation)
    bench.expect_close("validation", {name: metrics[f"validation_{name}"] for name in wanted}, wanted)


@check
def groups_and_freezing(bench: Bench) -> None:
    """Parameter groups, frozen parameters and the rate's schedule are those of one process."""
    rows = make_rows(15)
    frozen = [r"blocks\.0\.", r"blocks\.1\.up\.weight"]
    undecayed = ["bias", "norm"]
    optimizer = SGD | {"parameter_groups": [[undecayed, {"weight_decay": 0}]]}
    schedule = {"type": "constant_with_warmup", "num_warmup_steps": 4}
    trainer = bench.trainer(rows, optimizer=optimizer, no_grad=frozen, learning_rate_scheduler=schedule)
    trainer.train()
    reference = Reference(frozen=frozen, undecayed=undecayed)
    rates = [0.05, 0.1, 0.15]
    for step, rate in enumerate(rates):
        reference.step(rows[5 * step :][:5], rate)
    bench.expect_trained_as(trainer, reference)
    bench.expect_close("rate of step", bench.logged("lr"), rates)


@check
def activation_checkpointing(bench: Bench) -> None:
    """Computing activations again changes nothing."""
    rows = make_rows(10)
    trainer = bench.trainer(rows, activation_checkpointing=True)
    trainer.train()
    bench.expect_trained_as(trainer, Reference().train(rows, 5))


class _StopOnLastRank(TrainerCallback):
    def on_batch(self, trainer: TrainerView, *args: Any, **kwargs: Any) -> None:
        if trainer.progress.step == 2 and trainer.ranks.rank == trainer.ranks.size - 1:
            trainer.request_stop()


@check
def stopping(bench: Bench) -> None:
    """When a callback on one rank asks to stop, or patience runs out, all stop at the same step."""
    asked = bench.trainer(make_rows(20), callbacks=[_StopOnLastRank()])
    settings: dict[str, Any] = {"run": "patient", "num_epochs": 9, "patience": 2, "validation_metric": "+rows"}
    patient = bench.trainer(make_rows(5), make_rows(3), **settings)
    for trainer, steps in (asked, 2), (patient, 3):
        trainer.train()
        bench.expect(trainer.progress.step == steps, f"a rank stopped at step {trainer.progress.step}, not {steps}")


@check
def buffers(bench: Bench) -> None:
    """Running statistics are updated, saved, and the same on all ranks in validation."""
    validation = make_rows(7, seed=1)
    metrics = bench.trainer(make_rows(10), validation, model={"batch_norm": True}, whole_step_statistics=False).train()
    reference = Reference(build=lambda: build_model(batch_norm=True).eval())
    state = open_saved([bench.folder / "run" / "best.safetensors"]).weights.state_dict()
    reference.model.load_state_dict(state)
    bench.expect(
        all(state[f"blocks.{i}.norm.num_batches_tracked"] > 0 for i in range(3)),
        "the saved statistics are the initial ones",
    )
    bench.expect_close("validation loss", metrics["validation_loss"], reference.metrics(validation)["loss"])


@check
def exact_resume(bench: Bench) -> None:
    """A run stopped in mid-epoch, with shuffling, dropout and Adam, ends with the very same bits."""
    bench.expect_exact_resume(make_rows(17), stop_after=3, num_epochs=2)


@check
def portable_checkpoints(bench: Bench) -> None:
    """A checkpoint, optimizer included, holds what one process would have, and loads into a plain model."""
    rows = make_rows(10)
    bench.trainer(rows, optimizer={"type": "adamw", **ADAM}, checkpointer={"asynchronous": True}).train()
    Ranks().barrier()
    reference = Reference(ADAM, adam=True).train(rows, 5)
    saved = open_saved([bench.folder / "run"])
    plain = DdpWrappedModel(build_model(seed=1))
    optimizer = torch.optim.AdamW([{"params": plain.model.parameters()}])
    assert saved.checkpoint is not None
    plain.load_checkpoint_state(saved.checkpoint, optimizer)
    bench.expect_close("weights", plain.state_dict(), reference.model.state_dict())
    wanted = {name: reference.optimizer.state[parameter] for name, parameter in reference.model.named_parameters()}
    bench.expect_close(
        "optimizer state", {name: optimizer.state[p] for name, p in plain.model.named_parameters()}, wanted
    )


@check
def mixed_precision(bench: Bench) -> None:
    """Under autocast the loss stays near float32's, and what is saved after validation is float32."""
    rows = make_rows(10)
    reference = Reference().train(rows, 5)
    for dtype in ("bfloat16", "float16"):
        bench.trainer(rows, rows[:3], run=dtype, use_amp=True, amp_dtype=dtype).train()
        bench.expect_close(f"{dtype} loss of step", bench.logged("loss", dtype), reference.losses, tolerance=0.03)
        weights = open_saved([bench.folder / dtype]).weights.read("blocks.1.up.weight")
        is_full = weights.dtype == torch.float32 and (weights != weights.to(getattr(torch, dtype)).float()).any()
        bench.expect(is_full, f"the weights saved under {dtype} have lost their precision")


# Checks that dropout draws the masks of one process, and a backward pass those of its forward pass.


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
        self.mixture = mixture_if_wanted(is_linear=True)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.dropout(self.mixture(self.mix(hidden)), 0.5, self.training)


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
        self.mixture = mixture_if_wanted()
        self.split = TokenSplit()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        attended = self.split.mix(self._attend, self.mix(self.dropout(hidden)))
        return hidden + self.dropout(self.mixture(attended.tanh()))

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


def _train_alone(rows: list[Row], step_size: int, epochs: int) -> Reference:
    """Train in a plain loop on the host, with each step as one batch and the keys that the trainer gives its rows."""
    reference = Reference({"lr": _RATE}, build=_Dropping)
    make_dropout_portable(reference.model, _TRAINERS_SEED, pad(rows), devices.HOST)
    for epoch, start in itertools.product(range(epochs), range(0, len(rows), step_size)):
        step = rows[start : start + step_size]
        with running(tuple(ExampleKey(epoch, start + row) for row in range(len(step)))):
            reference.step(step)
    return reference


@check
def portable_dropout(bench: Bench) -> None:
    """Dropout draws the masks of one process, also after a resume with another batch_size and recomputation."""
    rows = make_rows(9)
    reference = _train_alone(rows, step_size=5, epochs=2)
    settings: dict[str, Any] = {"optimizer": {"type": "sgd", "lr": _RATE}, "num_epochs": 2, "portable_dropout": True}
    bench.trainer(rows, model=_Dropping(), max_steps=1, **settings).train()
    resumed = bench.trainer(
        rows, model=_Dropping(), loader={"batch_size": 3}, activation_checkpointing=True, **settings
    )
    resumed.train()
    bench.expect_trained_as(resumed, reference)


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


# Checks of what mixes the rows of a step: a step loss, and batch statistics.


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
    """Compute the step loss in plain PyTorch, on one batch."""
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
    if not bench.accelerator().runs_step_losses:
        with suppress(ConfigurationError):
            bench.trainer(rows, validation, **settings)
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
    """With one microbatch a rank, batch norm has the statistics of the step. A backend that cuts those refuses it."""
    rows = make_rows(0, lengths=[6] * 8)
    loader = {"global_batch_size": 7, "batch_size": 7}
    settings: dict[str, Any] = {"loader": loader, "model": {"batch_norm": True}, "num_epochs": 2}
    if not bench.accelerator().runs_whole_microbatches:
        with suppress(ConfigurationError):
            bench.trainer(rows, **settings).train()
            bench.expect(False, "it cuts a step into microbatches, and took a model with batch norm")
        return

    trainer = bench.trainer(rows, **settings)
    trainer.train()
    reference = Reference(build=lambda: build_model(batch_norm=True)).train(rows, 7, epochs=2)
    bench.expect_trained_as(trainer, reference)
