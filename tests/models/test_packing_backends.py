"""Packed training on every backend, against padded rows in one process.

With plain gradient descent, the change of the weights is the gradient.
"""

import logging
import random
from dataclasses import dataclass, field
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
from safetensors.torch import load_file, save_file

import accel
from accel.data.batching.costs import Packing
from accel.data.collation import collate
from tests.models.architectures import Architecture
from tests.support import TWO_RANK_LAYOUTS, logged, on_ranks

pytestmark = pytest.mark.slow

# Its window is shorter than the prefixes, and its heads are grouped.
MISTRAL = Architecture("mistral", "causal_lm", {"num_attention_heads": 4, "sliding_window": 12})
STEP_ROWS = 8
STEPS = 2
RATE = 0.5

LAYOUTS = TWO_RANK_LAYOUTS | {"pipeline": {"type": "pipeline", "num_stages": 2, "num_microbatches": 2}}


@dataclass(frozen=True)
class Case:
    task: str
    lora: dict | None = None
    trainer: dict = field(default_factory=dict)

    def build(self, base, packing, accelerator=None):
        torch.manual_seed(0)
        section = {"type": "huggingface", "model_name": str(base), "task": self.task, "lora": self.lora}
        return accel.Model.from_config(section | {"packing": packing}, ddp_accelerator=accelerator)


CASES = {
    "chat": Case("causal_lm"),
    "dpo": Case("preference"),
    "dpo-lora-recomputed": Case("preference", {"r": 2}, {"activation_checkpointing": True}),
    "compiled": Case("causal_lm", trainer={"compile": True}),
}
PLACED = [
    *((backend, "chat") for backend in LAYOUTS),
    *((backend, name) for backend in LAYOUTS for name in ("dpo", "dpo-lora-recomputed")),
    ("torch", "compiled"),
    ("pipeline", "compiled"),
]


class RandomTrees(accel.DatasetReader):
    """Rows with one of two system prompts, then perhaps a document, and then a question and an answer."""

    def __init__(self, task):
        super().__init__()
        self.task = task

    def read(self, path):
        draws = random.Random(0)

        def words(fewest, most):
            return [draws.randrange(5, 40) for _ in range(draws.randint(fewest, most))]

        def answered(prompt):
            answer = words(2, 6)
            return {"tokens": (prompt + answer)[:-1], "labels": [-100] * (len(prompt) - 1) + answer}

        systems = [words(9, 12), words(9, 12)]
        documents = [[], words(9, 12)]
        for _ in range(STEPS * STEP_ROWS):
            prompt = draws.choice(systems) + draws.choice(documents) + words(0, 9)
            if self.task == "preference":
                yield {f"{side}_{key}": ids for side in ("chosen", "rejected") for key, ids in answered(prompt).items()}
            else:
                yield answered(prompt)


def note_padded_calls(model):
    """The list gets the fields of each batch that comes without packing's tables."""
    padded = []

    def note(module, args, batch):
        if "packed" not in batch:
            padded.append(list(batch))

    model.register_forward_pre_hook(note, with_kwargs=True)
    return padded


def train_everywhere(folder, job):
    torch.compiler.set_stance(force_backend="aot_eager")  # it traces as the default does, and needs no C++
    log = BufferingHandler(capacity=10_000)
    logging.getLogger("accel").addHandler(log)
    logging.getLogger("accel").setLevel(logging.DEBUG)
    for backend, name in PLACED:
        case = CASES[name]
        accelerator = accel.DdpAccelerator.from_config(LAYOUTS[backend], cuda_device=job.device)
        model = case.build(folder / "base", True, accelerator)
        shares = []

        def pack(batch, join=None, shares=shares, own=model.pack_microbatch):
            packed = own(batch, join)
            texts = packed.get("packed", {}).get("joined", {})
            shares.extend(bool((spans["parents"] >= 0).any()) for spans in texts.values())
            return packed

        model.pack_microbatch = pack
        loader = accel.DataLoader(RandomTrees(case.task), __file__, accel.LoaderSettings(global_batch_size=STEP_ROWS))
        section = {"optimizer": {"type": "sgd", "lr": RATE}, "num_epochs": 1, "checkpointer": None, **case.trainer}
        settings = accel.TrainerSettings.from_config(section | {"enable_default_callbacks": False})
        run = folder / f"{backend}-{name}"
        padded = note_padded_calls(model)
        trainer = accel.GradientDescentTrainer(model, loader, run, settings, ddp_accelerator=accelerator)
        # Whole logits at start-up would set the run's peak of memory. A mesh and a pipeline probe a short batch.
        assert not padded or backend.startswith(("mesh", "pipeline")), (backend, name)
        # The passes that watch the model only log their errors.
        assert not [record.getMessage() for record in log.buffer if "ended early" in record.msg], (backend, name)
        shares.clear()
        trainer.train()
        assert any(shares), (backend, name)
        state = trainer.wrapped.full_state_dict()
        if job.rank == 0:
            save_file({key: value.clone() for key, value in state.items()}, run / "weights")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    MISTRAL.save(folder / "base")
    on_ranks(partial(train_everywhere, folder), time_limit=500)
    return folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("backend", "name"), PLACED)
def test_packed_training_equals_a_padded_loop(folder, backend, name):
    model = CASES[name].build(folder / "base", False)
    assert model.packed_parts == Packing()
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=RATE)
    rows = list(RandomTrees(CASES[name].task).read(None))
    losses = []
    for start in range(0, len(rows), STEP_ROWS):
        optimizer.zero_grad()
        loss = model(**collate(rows[start : start + STEP_ROWS]))["loss"]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    run = folder / f"{backend}-{name}"
    assert logged(run, "loss") == pytest.approx(losses, abs=1e-5)
    state = load_file(run / "weights")
    torch.testing.assert_close({key: state[key] for key in trained}, trained, atol=1e-5 * RATE, rtol=0)
