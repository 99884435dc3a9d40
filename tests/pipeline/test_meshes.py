"""Stages alone, and beside shards, tensor and context parallelism, against the same job in one process."""

from functools import partial

import pytest

from tests.mesh.jobs import TEXTS, Job, assert_alike, each, plain_loop, saved
from tests.support import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

STAGES = {"type": "mesh", "pipeline_parallel": 2}
LAYOUTS = {
    "shards": STAGES,
    "replicas": {"type": "pipeline", "num_stages": 2, "schedule": "gpipe"},
    "tensor": STAGES | {"tensor_parallel": 2},
    "context": STAGES | {"context_parallel": 2},
}
LORA = {"lora": {"r": 2, "dropout": 0.2}, "dropout": 0.2}
RECOMPUTED = {"activation_checkpointing": True}
JOBS = {
    "llama": (Job("llama"), LAYOUTS),
    "lora with dropout": (Job("gpt2", LORA, RECOMPUTED, validates=True), ["shards", "tensor", "context"]),
    "dpo with lora": (Job("llama", {"task": "preference", "lora": {"r": 2}}), LAYOUTS),
    "dpo": (Job("llama", {"task": "preference"}, validates=True), ["shards"]),
    "balanced experts": (Job("mixtral", {"config": {"output_router_logits": True}}, RECOMPUTED), LAYOUTS),
    "muon": (
        Job("transformer_lm", trainer={"optimizer": {"type": "muon", "lr": 0.01, "eps": 1e-3}}),
        ["shards", "tensor"],
    ),
}
CASES = [(name, layout) for name, (_, layouts) in JOBS.items() for layout in layouts]

# A step each, through the checkpoints.
RELAY = [
    STAGES | {"schedule": "interleaved_1f1b", "reshard_after_forward": False},
    "torch_fsdp",
    LAYOUTS["tensor"],
    LAYOUTS["context"],
    {"type": "pipeline", "num_stages": 4},
    STAGES | {"shard_size": 1, "schedule": "zero_bubble"},
    "torch",
]
ADAM = {"optimizer": {"type": "adamw", "lr": 0.01, "eps": 1e-3}, "num_epochs": 4}
RELAYED = Job("transformer_lm", {"num_layers": 4}, ADAM)


def relay(bases, run):
    return [RELAYED.train(bases, run, backend, max_steps=steps) for steps, backend in enumerate(RELAY, 1)][-1]


def answers(bases, run, backend):
    wrapped = Job("llama").make_trainer(bases, run, backend).wrapped
    wrapped.model.eval()
    return {"answers": wrapped.call_module(lambda model: model.generate([prompt for prompt, _, _ in TEXTS[:3]], 4))}


def run_all(bases, runs, job):
    cases = {
        (name, layout): partial(JOBS[name][0].train, bases, runs / name / layout, LAYOUTS[layout])
        for name, layout in CASES
    }
    cases["relay"] = partial(relay, bases, runs / "relay")
    cases["answers"] = partial(answers, bases, runs / "answers", LAYOUTS["tensor"])
    return each(cases)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name in ("llama", "gpt2", "mixtral"):
        saved(folder, name)
    return folder


@pytest.fixture(scope="module")
def on_four(bases, tmp_path_factory):
    return on_ranks(partial(run_all, bases, tmp_path_factory.mktemp("runs")), 4, time_limit=500, timeout=60)[0]


@pytest.mark.parametrize("name", JOBS)
def test_stages_train_as_one_process(on_four, bases, tmp_path, name):
    job, layouts = JOBS[name]
    wanted = plain_loop(name, bases) if name == "llama" else job.train(bases, tmp_path / "run")
    for layout in layouts:
        assert_alike(on_four[name, layout], wanted)


def test_a_run_passes_between_stages_and_other_layouts(on_four, bases, tmp_path):
    assert_alike(on_four["relay"], RELAYED.train(bases, tmp_path / "run", max_steps=len(RELAY)))


def test_stages_answer_as_a_whole_model(on_four, bases, tmp_path):
    assert_alike(on_four["answers"], answers(bases, tmp_path / "run", "torch"))
