"""What tensor parallelism must carry: each style of transformers' plans, and each feature of the trainer."""

from functools import partial

import pytest

from accel.parallel.tensor import split
from tests.mesh.jobs import ARCHITECTURES, Job, assert_alike, each, plain_loop, saved
from tests.support import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

SPLIT = {"type": "mesh", "tensor_parallel": 2}
LORA = {"r": 2, "alpha": 6}
STYLES = ["gemma2", "phi3", "neox", "mixtral", "sinks", "deepseek"]
MUON = {"optimizer": {"type": "muon", "lr": 0.01, "eps": 1e-3}}
RECOMPUTED = {"activation_checkpointing": True, "portable_dropout": True}
FEATURES = {
    "lora_with_dropout": Job("llama", {"lora": LORA | {"dropout": 0.3}, "frozen_dtype": "bfloat16"}, RECOMPUTED),
    "lora_on_fused_layers": Job("gpt2", {"lora": LORA}),
    "lora_on_gathered_layers": Job("phi3", {"lora": LORA | {"dropout": 0.3}}, {"portable_dropout": True}),
    "preferences": Job("qwen3", {"task": "preference"}),
    "dropout": Job("gpt2", {"dropout": 0.2}, RECOMPUTED),
    "muon": Job("llama", trainer=MUON, validates=True),
    "recomputed_experts": Job("mixtral", trainer=RECOMPUTED),
    "built_in": Job("transformer_lm", {"dropout": 0.2}, RECOMPUTED, {"cpu_offload": True}, validates=True),
    "classifier": Job("text_classifier", {"num_labels": 3}, {"grad_norm": 0.1}, validates=True),
}
HALF = {
    "mixed_precision": Job("llama", backend={"mixed_precision": True}),
    "amp": Job("gpt2", trainer={"use_amp": True}),
}


def run_all(bases, runs, job):
    split.SMALLEST_SLICED = 1  # so that these tiny models keep slices, as large ones do
    jobs = {name: Job(name) for name in STYLES} | FEATURES | HALF
    return each({name: partial(job.train, bases, runs / name, SPLIT | job.backend) for name, job in jobs.items()})


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name in ARCHITECTURES:
        saved(folder, name)
    return folder


@pytest.fixture(scope="module")
def results(bases, tmp_path_factory):
    return on_ranks(partial(run_all, bases, tmp_path_factory.mktemp("runs")), time_limit=350)[0]


@pytest.mark.parametrize("name", STYLES)
def test_style_trains_as_transformers_does(results, bases, name):
    assert_alike(results[name], plain_loop(name, bases))


@pytest.mark.parametrize("name", FEATURES)
def test_feature_trains_as_in_one_process(results, bases, tmp_path, name):
    assert_alike(results[name], FEATURES[name].train(bases, tmp_path / "run"))


@pytest.mark.parametrize("name", HALF)
def test_half_precision_stays_near(results, bases, name):
    wanted = plain_loop(HALF[name].base, bases)
    assert_alike(results[name], {key: wanted[key] for key in ("losses", "norms")}, tolerance=0.05)
