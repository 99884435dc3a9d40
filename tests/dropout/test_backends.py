"""A run with dropout that resumes on another backend for each step, against the same run in one process."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import accel
from accel.data.loader import DataLoader
from accel.data.settings import LoaderSettings
from accel.training.settings import TrainerSettings
from tests.models.architectures import Architecture
from tests.support import BACKENDS, logged, on_ranks, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROWS_A_STEP = 4


class Rows(accel.DatasetReader):
    def read(self, path):
        return map(json.loads, Path(path).read_text().splitlines())


@dataclass
class Relay:
    folder: Path
    model: dict
    backends: list
    rate: float

    def train(self, run, accelerator, steps, batch_size, **settings):
        torch.manual_seed(0)  # of a new head, and of adapters
        model = accel.Model.by_name("huggingface")(**self.model, dataset_reader=Rows(), ddp_accelerator=accelerator)
        sizes = {"global_batch_size": ROWS_A_STEP, "batch_size": batch_size, "shuffle": True}
        loader = DataLoader(Rows(), self.folder / "rows.jsonl", LoaderSettings.from_config(sizes))
        defaults = {
            "optimizer": {"type": "sgd", "lr": self.rate},
            "max_steps": steps,
            "portable_dropout": True,
            "checkpointer": {"keep_most_recent_by_count": 1, "save_completed_epochs": False},
            "enable_default_callbacks": False,
        }
        trainer_settings = TrainerSettings.from_config(defaults | settings)
        accel.GradientDescentTrainer(
            model, loader, self.folder / run, trainer_settings, ddp_accelerator=accelerator
        ).train()

    def run(self, job):
        for step, backend in enumerate(self.backends, 1):
            accelerator = accel.DdpAccelerator.from_config(backend, cuda_device=job.device)
            self.train("relay", accelerator, step, batch_size=1 + step % 2, activation_checkpointing=step % 3 == 0)

    def assert_as_one_process(self):
        self.train("alone", accel.DdpAccelerator.from_config("torch"), len(self.backends), ROWS_A_STEP)
        for key in ("loss", "grad_norm"):
            wanted = logged(self.folder / "alone", key)
            print(key, logged(self.folder / "relay", key), "against", wanted)
            assert logged(self.folder / "relay", key) == pytest.approx(wanted, rel=1e-5)


@dataclass
class Relays:
    relays: list

    def __call__(self, job):
        for relay in self.relays:
            relay.run(job)


MESHES = [{"type": "mesh", "tensor_parallel": 2}, {"type": "mesh", "context_parallel": 2}]
LORA = {"r": 2, "dropout": 0.3}
TINY = {
    "t5": (Architecture("t5", "seq2seq", {"decoder_start_token_id": 1, "num_layers": 1}), {}, BACKENDS),
    "llama": (Architecture("llama", "causal_lm"), {"lora": LORA}, ["torch", *MESHES, "pipeline", *MESHES]),
    "dpo": (Architecture("gpt2", "causal_lm"), {"task": "preference"}, BACKENDS),
}


def as_pair(row):
    """The same prompt, of two tokens, with two answers."""
    pair = {}
    ids = [*row["tokens"], 2]
    for side, text in (("chosen", ids), ("rejected", [*ids[:2], 7, *ids[2:]])):
        pair[f"{side}_tokens"] = text[:-1]
        pair[f"{side}_labels"] = [-100, *text[2:]]
    return pair


@pytest.fixture(scope="module")
def tiny_relays(request, tmp_path_factory):
    """Runs, in one group of processes, those that the selected tests will ask about."""
    tests = [item for item in request.session.items if getattr(item, "function", None) is test_tiny_models]
    relays = {}
    for name in (test.callspec.params["name"] for test in tests):
        architecture, options, backends = TINY[name]
        folder = tmp_path_factory.mktemp(name)
        architecture.save(folder / "model")
        model = {"model_name": str(folder / "model"), "task": architecture.task, "dropout": 0.2, **options}
        rows = architecture.rows()
        write_rows(folder / "rows.jsonl", map(as_pair, rows) if model["task"] == "preference" else rows)
        relays[name] = Relay(folder, model, backends, rate=0.05)
    on_ranks(Relays(list(relays.values())), time_limit=600)
    return relays


@pytest.mark.parametrize("name", TINY)
def test_tiny_models(tiny_relays, name):
    tiny_relays[name].assert_as_one_process()


TEXTS = ["Boats wait.", "The tide turns twice a day.", "It is cold at sea.", "Go home now."]
GERMAN = ["Die Boote warten.", "Die Flut kommt zweimal am Tag.", "Auf See ist es kalt.", "Geh jetzt nach Hause."]
PRETRAINED = {
    "distilbert/distilbert-base-uncased": "sequence_classification",
    "distilbert/distilgpt2": "causal_lm",
    "google-t5/t5-small": "seq2seq",
}


def text_rows(name, task):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    texts, labels = tokenizer(TEXTS)["input_ids"], [0, 1, 1, 0]
    if task == "causal_lm":
        return [{"tokens": ids[:-1], "labels": ids[1:]} for ids in texts]
    if task == "seq2seq":
        # A task that T5 knows. On nonsense its gradient spikes, and float32 rounding alone then moves it by over 1e-5.
        texts = tokenizer([f"translate English to German: {text}" for text in TEXTS])["input_ids"]
        labels = tokenizer(GERMAN)["input_ids"]
    return [{"tokens": ids, "mask": [1] * len(ids), "labels": own} for ids, own in zip(texts, labels, strict=True)]


@pytest.mark.pretrained
@pytest.mark.parametrize(("name", "task"), PRETRAINED.items(), ids=[name.partition("/")[2] for name in PRETRAINED])
def test_pretrained_models_with_their_own_dropout(tmp_path, name, task):
    write_rows(tmp_path / "rows.jsonl", text_rows(name, task))
    relay = Relay(tmp_path, {"model_name": name, "task": task}, BACKENDS, rate=1e-4)
    try:
        on_ranks(Relays([relay]), time_limit=800)
        relay.assert_as_one_process()
    finally:
        shutil.rmtree(tmp_path)
