"""Batch norm over the rows of all ranks, against one batch in plain PyTorch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.testing.bench import Bench
from accel.testing.task import SEED, VOCAB, WIDTH, Reference, build_model, make_rows, pad
from accel.testing.trainer_checks import batch_statistics, loss_over_step
from tests.support import on_ranks
from tests.training.test_step_losses import run_cases

ONE_MICROBATCH = {"global_batch_size": 7, "batch_size": 7}


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, values):
        return super().forward(values).tanh()


class Pooled(accel.Model):
    """Normalises a vector for each row, so that padding is of no account."""

    def __init__(self, first=nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(SEED)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        norms = [
            first(WIDTH),
            NormThenTanh(WIDTH, momentum=None, affine=False),
            nn.BatchNorm1d(WIDTH, eps=0.1, track_running_stats=False),
        ]
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), norm) for norm in norms)
        self.head = nn.Linear(WIDTH, VOCAB)

    def encode(self, tokens):
        hidden = (self.embed(tokens) * (tokens != 0)[..., None]).sum(1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden

    def forward(self, tokens, labels):
        total = F.cross_entropy(self.head(self.encode(tokens)), labels[:, 0], reduction="sum")
        return {"loss": total / (labels[:, 0] != -100).sum()}

    def loss_weight(self, batch):
        return int((batch["labels"][:, 0] != -100).sum())


class PooledAndMatched(Pooled):
    def __init__(self):
        super().__init__()
        self.last_norm = nn.BatchNorm1d(VOCAB)

    def forward(self, tokens, labels):
        return {"features": {"scores": self.head(self.encode(tokens)), "labels": labels[:, 0]}}

    def step_loss(self, features):
        return {"loss": F.cross_entropy(self.last_norm(features["scores"]), features["labels"])}


def ragged_rows_recomputed(bench):
    """The dealer would rather cut these. Some ranks have no targets, and in the last step one has no rows."""
    rows = make_rows(0, lengths=[300, 3, 4, 3, 5, 3, 3, 3, 200, 4, 3])
    for row in rows[:4]:
        row["labels"] = [-100] * len(row["labels"])
    loader = {"global_batch_size": 9, "batch_size": 9}
    validation = make_rows(5, seed=1)
    model = Pooled(nn.SyncBatchNorm if bench.job.world_size > 1 and bench.job.device.type == "cpu" else nn.BatchNorm1d)
    settings = {"activation_checkpointing": True, "optimizer": {"type": "sgd", "lr": 0.02}}
    trainer = bench.trainer(rows, model=model, loader=loader, **settings)
    trainer.train()
    loss = trainer.evaluate(bench.loader(validation, batch_size=5))["loss"]
    reference = Reference({"lr": 0.02}, build=Pooled).train(rows, 9)
    bench.expect_trained_as(trainer, reference)
    bench.expect_close("validation loss", loss, reference.model.eval()(**pad(validation))["loss"])


def with_a_step_loss(bench):
    rows = make_rows(14)
    trainer = bench.trainer(rows, model=PooledAndMatched(), loader=ONE_MICROBATCH)
    trainer.train()
    bench.expect_trained_as(trainer, Reference(build=PooledAndMatched, loss_of=loss_over_step).train(rows, 7))


def several_microbatches(bench):
    with pytest.raises(accel.ConfigurationError, match=r"'blocks\.0\.norm'.*several microbatches"):
        bench.trainer(make_rows(14), model={"batch_norm": True}, loader={"global_batch_size": 7}).train()


def unequal_padding(bench):
    rows = make_rows(0, lengths=[*range(3, 10)] * 2)
    with pytest.raises(accel.ConfigurationError, match=r"'blocks\.0\.norm' count the padding"):
        bench.trainer(rows, model={"batch_norm": True}, loader=ONE_MICROBATCH | {"balance": False}).train()


def frozen_statistics(bench):
    model = build_model(batch_norm=True)
    for block in model.blocks:
        block.norm.eval()
    bench.trainer(make_rows(7), model=model, loader={"global_batch_size": 7}).train()
    bench.expect(len(bench.logged("loss")) == 1, "the run did not end")


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, hidden):
        hidden = self.layer(hidden)  # (rows, length, width)
        return self.norm(hidden.mT).mT if hidden.shape[1] > 5 else hidden


class Skipping(Pooled):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Optional() for _ in range(2))

    def encode(self, tokens):
        return self.blocks[1](self.blocks[0](self.embed(tokens))).mean(1)


def skip_a_layer(backend, folder, job):
    bench = Bench(backend, job, folder)
    rows = make_rows(0, lengths=[8, 8, 8, 4, 4, 4, 4] * 2)
    trainer = bench.trainer(rows, model=Skipping(), loader=ONE_MICROBATCH | {"balance": False})
    trainer._runner._whole._synchronizer.rendezvous.patience = 1  # a sharded backend's other ranks can't come
    trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "torch_fsdp"])
def test_a_layer_that_some_ranks_skip_is_refused(tmp_path, backend):
    with pytest.raises(accel.ConfigurationError, match="don't all run the same layers"):
        on_ranks(partial(skip_a_layer, backend, tmp_path), 3)


EXACT = [batch_statistics, ragged_rows_recomputed, with_a_step_loss, several_microbatches, frozen_statistics]


def test_one_process_keeps_the_rows_of_a_step_together(tmp_path):
    assert on_ranks(partial(run_cases, {"torch": EXACT}, tmp_path), 1) == [{}]


@pytest.mark.slow
def test_three_ranks_have_the_statistics_of_one_batch_or_refuse(tmp_path):
    """The conformance suite has the plain case on each backend."""
    cases = {
        "torch": [ragged_rows_recomputed, several_microbatches, frozen_statistics, unequal_padding],
        "torch_fsdp": [ragged_rows_recomputed, with_a_step_loss],
        "fairscale_fsdp": [ragged_rows_recomputed],
    }
    assert on_ranks(partial(run_cases, cases, tmp_path), 3) == [{}] * 3
