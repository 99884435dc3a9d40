"""LoRA and DPO on every backend, against plain loops on transformers and peft, and against TRL."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import tuning
from tests.models.tuning import BETA, LEARNING_RATE, LORA, PAIRS, STEP_ROWS, Case
from tests.support import BACKENDS, on_ranks

CASES = {
    "lora": Case("causal_lm", LORA),
    "dpo": Case("preference"),
    "dpo-lora": Case("preference", LORA),
    "dpo-narrow": Case("preference", frozen_dtype="bfloat16"),
    "dpo-lora-narrow-recomputed": Case("preference", LORA, "bfloat16", {"activation_checkpointing": True}),
}
PLACED = [(backend, name) for backend in BACKENDS for name in CASES]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tuning.save_models(tmp_path_factory.mktemp("hub")) / "llama"


def train_everywhere(base, folder, job):
    for backend, name in PLACED:
        trainer = CASES[name].train(base, folder / f"{backend}-{name}", backend)
        state = trainer.wrapped.full_state_dict()
        if job.rank == 0:
            save_file({key: value.clone() for key, value in state.items()}, folder / f"{backend}-{name}.weights")


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    on_ranks(partial(train_everywhere, base, folder), time_limit=400)
    return folder


def assert_trained_as(losses, state, expected):
    expected_losses, expected_state = expected
    assert losses == pytest.approx(expected_losses, abs=1e-5)
    torch.testing.assert_close({name: state[name] for name in expected_state}, expected_state, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_one_process_equals_a_plain_loop(base, tmp_path, name):
    trainer = CASES[name].train(base, tmp_path)
    assert_trained_as(tuning.losses_of(tmp_path), trainer.model.state_dict(), tuning.plain_loop(CASES[name], base))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "name"), PLACED)
def test_backend_equals_a_plain_loop(base, runs, backend, name):
    state = load_file(runs / f"{backend}-{name}.weights")
    expected = tuning.plain_loop(CASES[name], base)
    assert_trained_as(tuning.losses_of(runs / f"{backend}-{name}"), state, expected)
    frozen = [tensor for key, tensor in state.items() if key not in expected[1] and "pretrained.lm_head" not in key]
    assert {tensor.dtype for tensor in frozen} == {getattr(torch, CASES[name].frozen_dtype)}


def trl_options(folder):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": STEP_ROWS,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "dpo", "dpo-lora"])
def test_every_step_equals_trl(base, tmp_path, name):
    """The first loss of DPO is log 2 whatever the code does, so later steps and the weights are compared too."""
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    case = CASES[name]
    policy = tuning.plain_policy(case, base)
    tokenizer = tuning.hf.AutoTokenizer.from_pretrained(base, eos_token="[SEP]")

    if case.task == "preference":

        class OnTheseTokens(trl.DPOTrainer):
            def _prepare_dataset(self, dataset, *args, **kwargs):
                return dataset

        rows = datasets.Dataset.from_list([{f"{key}_ids": ids for key, ids in pair.items()} for pair in PAIRS])
        reference = None if case.lora else tuning.load_plain(base)
        options = trl.DPOConfig(beta=BETA, **trl_options(tmp_path / "trl"))
        peer = OnTheseTokens(policy, reference, args=options, train_dataset=rows, processing_class=tokenizer)
    else:
        texts = [
            {"input_ids": pair["prompt"] + pair["chosen"], "labels": [-100] * len(pair["prompt"]) + pair["chosen"]}
            for pair in PAIRS
        ]
        options = trl.SFTConfig(**trl_options(tmp_path / "trl"))
        rows = datasets.Dataset.from_list(texts)
        peer = trl.SFTTrainer(policy, args=options, train_dataset=rows, processing_class=tokenizer)
    peer.train()
    peer_losses = [line["loss"] for line in peer.state.log_history if "loss" in line]

    trainer = case.train(base, tmp_path / "run")
    expected = (peer_losses, tuning.trained_weights(policy))
    assert_trained_as(tuning.losses_of(tmp_path / "run"), trainer.model.state_dict(), expected)
