"""Every mesh of two and four ranks trains as one process does, and its checkpoints go anywhere."""

from functools import partial

import pytest
import torch

from tests.mesh.jobs import TEXTS, Job, as_arrays, assert_alike, each, plain_loop, saved
from tests.support import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MODELS = ["llama", "qwen3", "gpt2"]
# Shards, tensor, context.
MESHES = {2: ["2x1x1", "1x2x1", "1x1x2"], 4: ["4x1x1", "2x2x1", "2x1x2", "1x2x2", "1x4x1", "1x1x4"]}
MUON = {"optimizer": {"type": "muon", "lr": 0.01, "eps": 1e-3}}
DROPPING = {"activation_checkpointing": True, "portable_dropout": True}
ON_FOUR = {
    "hybrid_muon": (Job("transformer_lm", trainer=MUON, validates=True), "2x2x1", {"shard_size": 1}),
    "sharded_muon": (Job("transformer_lm", trainer=MUON), "2x2x1", {"reshard_after_forward": False}),
    "lora_dropout": (Job("gpt2", {"dropout": 0.2, "lora": {"r": 2, "dropout": 0.2}}, DROPPING, {}, True), "1x2x2", {}),
}


def section(mesh):
    _, tensor, context = map(int, mesh.split("x"))
    return {"type": "mesh", "tensor_parallel": tensor, "context_parallel": context}


# A step each. Adam's moments are carried along, and a large epsilon keeps it from blowing rounding up.
RELAY = [
    section("2x2x1"),
    "torch",
    section("1x2x2"),
    "fairscale_fsdp",
    section("1x4x1"),
    "torch_fsdp",
    section("2x1x2"),
]
RELAYED = Job("transformer_lm", trainer={"optimizer": {"type": "adamw", "lr": 0.01, "eps": 1e-3}, "num_epochs": 4})
PROMPTS = [prompt for prompt, _, _ in TEXTS[:3]]


def relay(bases, run):
    for steps, backend in enumerate(RELAY, 1):
        result = RELAYED.train(bases, run, backend, max_steps=steps)
    return result


def answer(model):
    return model.generate(PROMPTS, 4)


def answers_and_logits(bases, run, backend):
    """With the weights where they are, and then with all of them on each rank."""
    wrapped = Job("llama").make_trainer(bases, run, backend).wrapped
    wrapped.model.eval()
    with torch.no_grad():
        logits = wrapped.model(tokens=torch.tensor(PROMPTS[1:2], device=wrapped.device))["logits"].cpu()
        in_place = wrapped.call_module(answer)
    with wrapped.whole_model() as model:
        alone = answer(model) if wrapped.rank == 0 else None
    return {"in_place": in_place, "alone": alone} | as_arrays({"logits": logits})


def run_all(bases, runs, job):
    cases = {
        (mesh, name): partial(Job(name).train, bases, runs / f"{mesh}-{name}", section(mesh))
        for mesh in MESHES[job.world_size]
        for name in MODELS
    }
    if job.world_size == 4:
        for name, (work, mesh, options) in ON_FOUR.items():
            cases[name] = partial(work.train, bases, runs / name, section(mesh) | options)
        cases["relay"] = partial(relay, bases, runs / "relay")
        cases["answers"] = partial(answers_and_logits, bases, runs / "answers", section("1x2x2"))
    return each(cases)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name in MODELS:
        saved(folder, name)
    return folder


@pytest.fixture(scope="module")
def on_two(bases, tmp_path_factory):
    return on_ranks(partial(run_all, bases, tmp_path_factory.mktemp("runs")), 2, time_limit=500)[0]


@pytest.fixture(scope="module")
def on_four(bases, tmp_path_factory):
    return on_ranks(partial(run_all, bases, tmp_path_factory.mktemp("runs")), 4, time_limit=500)[0]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mesh", MESHES[2])
def test_two_ranks_train_as_transformers_does(on_two, bases, mesh, name):
    assert_alike(on_two[mesh, name], plain_loop(name, bases))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mesh", MESHES[4])
def test_four_ranks_train_as_transformers_does(on_four, bases, mesh, name):
    assert_alike(on_four[mesh, name], plain_loop(name, bases))


@pytest.mark.parametrize("name", ON_FOUR)
def test_features_hold_on_two_axes(on_four, bases, tmp_path, name):
    assert_alike(on_four[name], ON_FOUR[name][0].train(bases, tmp_path / "run"))


def test_run_passes_between_meshes_and_other_backends(on_four, bases, tmp_path):
    assert_alike(on_four["relay"], RELAYED.train(bases, tmp_path / "run", max_steps=len(RELAY)))


def test_split_model_answers_as_a_whole_one(on_four, bases, tmp_path):
    assert_alike(on_four["answers"], answers_and_logits(bases, tmp_path / "run", "torch"))
