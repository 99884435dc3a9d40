"""Packed batches and portable dropout in the pipeline, against padded batches on the `torch` backend."""

import random
from functools import partial

import pytest
import torch

import accel
from tests.models import tuning
from tests.support import on_ranks

ONE_BLOCK = {"num_hidden_layers": 1}
PREFIXES = [[5 + index % 7 for index in range(9)], [20 - index for index in range(9)]]


class PrefixedReader(accel.DatasetReader):
    """Rows of several lengths, most of which begin with one of two prefixes."""

    def __init__(self, task):
        super().__init__()
        self.task = task

    def read(self, path):
        draws = random.Random(0)

        def text():
            return [draws.randrange(5, len(tuning.WORDS)) for _ in range(draws.randint(1, 3))]

        for number in range(11):
            prompt = [*PREFIXES, []][number % 3] + text() + text()
            sides = {side: tuning.shifted(prompt, text()) for side in ("chosen", "rejected")}
            if self.task == "preference":
                yield {f"{side}_{key}": value for side, fields in sides.items() for key, value in fields.items()}
            elif self.task == "sequence_classification":
                yield {"tokens": prompt, "mask": [1] * len(prompt), "labels": number % 2}
            else:
                yield sides["chosen"]


def build_trainer(folder, run, backend, base, task, loading=None, **options):
    accelerator = accel.DdpAccelerator.from_config(backend)
    torch.manual_seed(tuning.SEED)
    section = {"type": "huggingface", "model_name": str(folder / base), "task": task, "config": ONE_BLOCK, **options}
    model = accel.Model.from_config(section, ddp_accelerator=accelerator)
    loading = accel.LoaderSettings(global_batch_size=7, **loading or {"batch_size": 7})
    settings = accel.TrainerSettings.from_config({"optimizer": {"type": "sgd", "lr": 0.1}, "num_epochs": 1})
    loader = accel.DataLoader(PrefixedReader(task), __file__, loading)
    return accel.GradientDescentTrainer(model, loader, folder / run, settings, ddp_accelerator=accelerator)


# The model, the pipeline's options, and the loader's.
CASES = {
    "shared prefixes": (
        {"base": "llama", "task": "causal_lm"},
        {"schedule": "interleaved_zero_bubble", "num_microbatches": 3},
        {"max_tokens": 32},
    ),
    "dropout and recomputation": (
        {"base": "gpt2", "task": "causal_lm", "dropout": 0.3, "config": None},
        {"schedule": "zero_bubble", "num_microbatches": 4, "recompute": True},
        None,
    ),
    "pairs with an adapter": (
        {"base": "llama", "task": "preference", "lora": tuning.LORA | {"dropout": 0.3}},
        {"num_microbatches": 3},
        None,
    ),
    "a classifier with dropout": (
        {"base": "bert", "task": "sequence_classification", "dropout": 0.3},
        {"num_microbatches": 4},
        None,
    ),
}


def train_both_ways(folder, job):
    for name, (model, options, loading) in CASES.items():
        plain = build_trainer(folder, f"{name}, plain", "torch", packing=False, **model)
        staged = build_trainer(folder, name, {"type": "pipeline", **options}, loading=loading, packing=True, **model)
        plain.train()
        staged.train()
        weights = [trainer.wrapped.full_state_dict() for trainer in (staged, plain)]
        torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-5, msg=partial("{}: {}".format, name))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tuning.save_models(tmp_path_factory.mktemp("models"))


@pytest.mark.slow
def test_stages_train_on_packed_batches_with_the_masks_of_one_process(folder):
    on_ranks(partial(train_both_ways, folder), device="cpu", time_limit=400)
    for name in CASES:
        assert tuning.losses_of(folder / name) == pytest.approx(tuning.losses_of(folder / f"{name}, plain"), abs=1e-5)
