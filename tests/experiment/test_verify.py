import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import accel
from accel.commands import main
from accel.common.config.loading import load_config
from accel.costs import memory
from accel.tools.verify.run import verify
from tests.models.tuning import LORA, PairsReader, save_models
from tests.support import environment, on_ranks

WIDTH = 16


@accel.DatasetReader.register("verified_rows")
class Rows(accel.DatasetReader):
    def __init__(self, is_noisy: bool = False):
        super().__init__()
        self.is_noisy = is_noisy

    def read(self, path):
        generator = np.random.RandomState(0)
        for length in generator.randint(2, 14, 20):
            yield {"tokens": generator.randint(1, 12, length), "labels": generator.randint(0, 5, length)}

    def randomize(self, instance, seed):
        return instance | {"tokens": np.random.permutation(instance["tokens"])} if self.is_noisy else instance


@accel.DatasetReader.register("verified_pairs")
class Pairs(PairsReader):
    def __init__(self, task: str):
        super().__init__(task)


class Noise(nn.Module):
    def __init__(self, generator=None):
        super().__init__()
        self.generator = generator

    def forward(self, states):
        return states + 0.1 * torch.randn(states.shape, generator=self.generator)


class Centring(nn.Module):
    def forward(self, summary):
        return summary - summary.mean(0)


@accel.Model.register("verified")
class Planted(accel.Model):
    """A tagger with attention, whose key has a bias that can't have a gradient. `fault` says what is wrong with it."""

    def __init__(self, fault: str = ""):
        super().__init__()
        self.fault = fault
        self.embedding = nn.Embedding(12, WIDTH)
        noises = {"noise": Noise(), "own generator": Noise(torch.Generator())}
        self.noise = noises.get(fault, nn.Dropout(0.2 if fault == "dropout" else 0))
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.norm = {"batch norm": nn.BatchNorm1d(WIDTH), "centring": Centring()}.get(fault, nn.LayerNorm(WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 5)

    def loss_weight(self, batch):
        weights = {"weight of rows": len(batch["labels"]), "weight of shape": batch["labels"].numel()}
        return weights.get(self.fault) or super().loss_weight(batch)

    def forward(self, tokens, labels):
        is_real = tokens > 0
        states = self.noise(self.embedding(tokens))
        scores = self.query(states) @ self.key(states).transpose(1, 2) / 4
        states = states + scores.masked_fill(~is_real[:, None], -1e4).softmax(-1) @ states
        pooled = torch.ones_like(is_real) if self.fault == "leak" else is_real
        summary = self.norm((states * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True))
        logits = self.head(self.mix(states + summary[:, None]).relu())
        loss = F.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), reduction="sum" if self.fault == "sum" else "mean"
        )
        counts = {"correct": (logits.argmax(-1) == labels).sum(), "targets": is_real.sum()}
        if self.fault == "mean as count":
            counts["correct"] = loss.detach()
        return {"loss": self.finish(loss, summary, logits), "counts": counts}

    def finish(self, loss, summary, logits):
        if self.fault == "contrast":
            return loss + F.cross_entropy(summary @ summary.T / WIDTH, torch.arange(len(summary)))
        if self.fault == "two means":
            return loss + logits[:, 0].square().mean()
        if self.fault == "root":
            return (loss - 1).square()
        if self.fault == "rank":
            return loss * (1 + dist.get_rank())
        return loss

    def summarize(self, counts):
        return {"accuracy": counts["correct"] / counts["targets"]}


@accel.Model.register("verified_step_loss")
class Contrastive(accel.Model):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, WIDTH, padding_idx=0)

    def forward(self, tokens, labels):
        return {"features": {"summary": self.embedding(tokens).sum(1) / 8}}

    def step_loss(self, features):
        summary = features["summary"]
        return {"loss": F.cross_entropy(summary @ summary.roll(1, 1).T, torch.arange(len(summary)))}


def config(fault="", backend="torch", **overrides):
    return {
        "dataset_reader": "verified_rows",
        "train_data_path": __file__,
        "model": {"type": "verified", "fault": fault},
        "data_loader": {"global_batch_size": 10, "batch_size": 3},
        "trainer": {"optimizer": {"type": "adam", "lr": 0.05}, "num_epochs": 1},
        "distributed": {"device": "cpu", "ddp_accelerator": backend, "timeout": 60},
    } | overrides


UNPROBED = {"trainer.whole_step_statistics": False}
"""Otherwise the trainer would find that a model reads its padding, and give it none."""


def kinds(verification):
    assert bool(verification) == (not verification.causes), verification
    return [cause.kind for cause in verification.causes]


@pytest.mark.parametrize(
    ("fault", "kind", "detail"),
    [
        ("noise", "randomness", "'noise'"),
        ("own generator", "randomness", "generator of its own"),
        ("batch norm", "batch statistics", "'norm'"),
        ("centring", "batch statistics", "'norm'"),
        ("leak", "padding", "'norm'"),
        ("weight of rows", "loss_weight", "says 17%, 17%"),
        ("weight of shape", "loss_weight", "with the same loss"),
        ("sum", "loss_weight", "Return a mean"),
        ("two means", "loss_weight", "means over different things"),
        ("contrast", "mixed rows", "step_loss"),
        ("root", "mixed rows", "step_loss"),
    ],
)
def test_a_planted_fault_is_named(fault, kind, detail):
    overrides = {"data_loader.batch_size": 5, "trainer.portable_dropout": fault != "noise"} | UNPROBED
    verification = verify(config(fault), overrides)
    assert kinds(verification) == [kind]
    assert detail in verification.causes[0].explanation
    assert verification.first_parameter == "embedding.weight" and verification.steps == 1


def test_faults_outside_the_gradient_and_the_model_are_named():
    only_metrics = verify(config("mean as count"))
    assert kinds(only_metrics) == ["counts"] and only_metrics.first_parameter is None
    in_reader = verify(config(dataset_reader={"type": "verified_rows", "is_noisy": True}))
    assert kinds(in_reader) == ["randomness"] and "in Rows" in str(in_reader)
    unportable = verify(config("dropout"), {"trainer.portable_dropout": False})
    assert kinds(unportable) == ["randomness"] and "portable_dropout" in str(unportable)


@pytest.mark.parametrize(
    ("fault", "overrides"),
    [
        ("", {}),
        ("dropout", {}),
        ("", {"data_loader.batch_size": None}),
        ("", {"model": "verified_step_loss"}),
        ("", {"trainer.use_amp": True}),
        ("", {"trainer.use_amp": True, "trainer.amp_dtype": "float16"}),
        ("noise", {}),
        ("leak", {}),
        ("leak", {"data_loader.batch_size": 1} | UNPROBED),  # no layout pads a single row
    ],
)
def test_a_sound_model_passes_for_several_epochs_of_adam(fault, overrides):
    verification = verify(config(fault), overrides, steps=4)
    assert verification and verification.steps == 4, verification


@pytest.mark.parametrize(("fault", "kind"), [("leak", "padding"), ("weight of rows", "loss_weight")])
def test_mixed_precision_hides_no_plain_fault(fault, kind):
    assert kinds(verify(config(fault), {"trainer.use_amp": True} | UNPROBED)) == [kind]


def test_one_pass_on_one_process_is_held_against_two():
    assert kinds(verify(config("contrast"), {"data_loader.batch_size": None})) == ["mixed rows"]


def test_without_room_for_a_copy_the_rows_are_dealt_another_way(monkeypatch):
    monkeypatch.setattr(memory, "least_free_memory", lambda device: 1000)
    sound = verify(config())
    assert sound and "same backend" in sound.reference
    assert kinds(verify(config("leak"), UNPROBED)) == ["padding"]


def test_the_command_prints_the_verdict_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trainer = {"optimizer": {"type": "sgd", "lr": 0.1}, "callbacks": ["tensorboard"], "profile": True}
    (tmp_path / "config.json").write_text(json.dumps(config(trainer=trainer)))
    assert main(["verify", "config.json", "--steps", "2"]) == 0
    assert "in 2 steps" in capsys.readouterr().out
    assert main(["verify", "config.json", "-o", "model.fault=leak", "-o", json.dumps(UNPROBED)]) == 1
    printed = capsys.readouterr().out
    assert "First parameter that differs: embedding.weight" in printed and "Likely cause: padding" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    with pytest.raises(accel.ConfigurationError, match="steps must be"):
        verify(config(), steps=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"task": "causal_lm"}), ("llama", {"task": "preference", "lora": LORA})],
    ids=["with dropout", "with ties at the start"],
)
def test_packed_models_of_transformers_pass(tmp_path, name, options):
    model = {"type": "huggingface", "model_name": str(save_models(tmp_path) / name), **options}
    reader = {"type": "verified_pairs", "task": options["task"]}
    verification = verify(config(model=model, dataset_reader=reader), steps=2)
    assert verification, verification


HALF = {"mixed_precision": True}
ON_TWO_RANKS = [
    # The fault, the backend, the overrides, what it is held against, and the causes.
    ("", {"type": "torch", "shard_optimizer": True}, {}, "auto", []),
    ("dropout", "torch_fsdp", {}, "auto", []),
    ("", {"type": "pipeline", "num_stages": 2}, {}, "auto", []),
    ("", {"type": "torch_fsdp", **HALF}, {}, "auto", []),
    ("", "torch", {"model": "verified_step_loss"}, "auto", []),
    ("batch norm", "torch", {"data_loader.batch_size": None}, "auto", []),
    ("", "fairscale_fsdp", {}, "layout", []),
    ("batch norm", "torch", {}, "auto", ["batch statistics"]),
    ("contrast", "torch_fsdp", {"data_loader.batch_size": None}, "auto", ["mixed rows"]),
    ("rank", "torch", {}, "auto", ["backend"]),
    ("leak", "torch", UNPROBED, "layout", ["padding"]),
    ("weight of rows", "torch_fsdp", {}, "layout", ["loss_weight"]),
]


def verify_all(job):
    cases = [(config(fault, backend), overrides, against) for fault, backend, overrides, against, _ in ON_TWO_RANKS]
    found = [verify(section, overrides, steps=2, against=against) for section, overrides, against in cases]
    return [(kinds(verification), str(verification)) for verification in found]


@pytest.mark.slow
def test_layouts_of_two_ranks():
    first, second = on_ranks(verify_all, device="cpu", time_limit=280)
    assert first == second
    for case, (causes, text) in zip(ON_TWO_RANKS, first, strict=True):
        assert causes == case[-1], f"{case}\n{text}"
        assert ("Reference  one process" in text) == (case[-2] == "auto")


@pytest.mark.slow
def test_under_a_launcher_one_rank_prints(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(load_config(config("leak"), UNPROBED)))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "accel", "verify", "config.json", "--include-package", __name__]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=240)
    assert result.returncode == 1
    assert result.stdout.count("Likely cause: padding") == 1 and "on 2 processes" in result.stdout, result.stderr
