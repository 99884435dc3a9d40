"""A model's step may generate tokens and call a second, frozen model, of which the trainer knows nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.testing.bench import SGD, Bench
from accel.testing.task import SEED, VOCAB, WIDTH, Block, make_rows
from tests.groups import RankGroup
from tests.support import DATA_PARALLEL

on_two = RankGroup(2)
ROWS = make_rows(11)
STEP_ROWS = 5  # the last step has one row, so a rank runs a dummy microbatch
MAX_NEW_TOKENS = 8
STOP_TOKENS = (1, 2)


class LanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(dropout, False), Block(dropout, False))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens))).float().log_softmax(-1)


def sample(model, prompt, key):
    """Continue the prompt up to a stop token. The noise depends on the example's key alone."""
    generator = torch.Generator().manual_seed(hash(tuple(key)))
    text = prompt
    with torch.no_grad():
        for _ in range(MAX_NEW_TOKENS):
            token = torch.multinomial(model(text[None])[0, -1].exp().cpu(), 1, generator=generator)
            text = torch.cat([text, token.to(text.device)])
            if token.item() in STOP_TOKENS:
                break
    return text


def reverse_kl(student, teacher, text, prompt_length):
    """Return the mean divergence over the positions at which a token was sampled."""
    own, taught = (model(text[None])[0, prompt_length - 1 : -1] for model in (student, teacher))
    return F.kl_div(taught, own, reduction="batchmean", log_target=True)


class OnPolicyDistillation(accel.Model):
    def __init__(self):
        super().__init__()
        torch.manual_seed(SEED)
        self.student = LanguageModel(dropout=0.0)
        self.teacher = LanguageModel(dropout=0.5).requires_grad_(False).eval()

    def forward(self, tokens, labels):
        prompts = [row[row != 0] for row in tokens]
        keys = accel.running_keys() or [(0, 0)] * len(prompts)  # a dummy microbatch has none
        texts = [sample(self.student, prompt, key) for prompt, key in zip(prompts, keys, strict=True)]
        # One call of the teacher for all rows, so that its sharded blocks are gathered equally often on every rank.
        padded = nn.utils.rnn.pad_sequence(texts, batch_first=True)
        divergences = F.kl_div(self.teacher(padded), self.student(padded), reduction="none", log_target=True).sum(-1)
        spans = [slice(len(prompt) - 1, len(text) - 1) for prompt, text in zip(prompts, texts, strict=True)]
        loss = torch.stack([row[span].mean() for row, span in zip(divergences, spans, strict=True)]).mean()
        return {"loss": loss, "counts": {"sampled": sum(span.stop - span.start for span in spans), "rows": len(texts)}}

    def loss_weight(self, batch):
        return len(batch["tokens"])

    def summarize(self, counts):
        return {"completion_length": counts["sampled"] / counts["rows"]}


def plain_loop():
    """A row at a time, on one process. Return the model, each step's loss, and each completion's length."""
    model = OnPolicyDistillation()
    optimizer = torch.optim.SGD(model.student.parameters(), **{key: SGD[key] for key in SGD.keys() - {"type"}})
    losses = []
    lengths = []
    for start in range(0, len(ROWS), STEP_ROWS):
        divergences = []
        for place, row in enumerate(ROWS[start : start + STEP_ROWS], start):
            prompt = torch.tensor(row["tokens"])
            text = sample(model.student, prompt, key=(0, place))
            divergences.append(reverse_kl(model.student, model.teacher, text, len(prompt)))
            lengths.append(len(text) - len(prompt))
        loss = torch.stack(divergences).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses, lengths


@on_two.tests({backend: {"backend": backend} for backend in DATA_PARALLEL})
def test_sampling_and_a_frozen_teacher_train_as_in_a_plain_loop(job, folder, backend):
    bench = Bench(backend, job, folder)
    trainer = bench.trainer(ROWS, model=OnPolicyDistillation(), loader={"global_batch_size": STEP_ROWS})
    metrics = trainer.train()

    model, losses, lengths = plain_loop()
    assert len(set(lengths)) > 2  # so the ranks call the student unequally often
    assert metrics["training_completion_length"] == pytest.approx(sum(lengths) / len(lengths))
    bench.expect_close("loss of step", bench.logged("loss"), losses)
    bench.expect_close("weights", trainer.wrapped.full_state_dict(), model.state_dict())
    assert not bench.faults
