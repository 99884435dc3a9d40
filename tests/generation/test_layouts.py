"""Every layout draws the samples of a whole model, whatever the other ranks' requests, and training goes on."""

from itertools import chain
from unittest.mock import patch

import pytest
import torch

from accel.common.ranks import Ranks
from accel.decoding.sampling import Request, Sampling
from accel.generation import generate
from accel.parallel.state.shards import gather_tensors
from accel.parallel.wrapped_model import DdpWrappedModel
from tests.groups import RankGroup
from tests.mesh.jobs import TEXTS, Job, saved
from tests.models.architectures import Architecture
from tests.support import TWO_RANK_LAYOUTS

on_two = RankGroup(2)
on_four = RankGroup(4)

SAMPLING = Sampling(temperature=1.2, top_p=0.95, seed=4)
REQUESTS = [Request(text[0], (0, number), 1 + number % 3, range(3, 10)) for number, text in enumerate(TEXTS[:4])]
STAGES = {"type": "mesh", "pipeline_parallel": 2}
LORA = {"lora": {"r": 2}}
NF4 = LORA | {"frozen_dtype": "nf4"}


def whole_copy(job, folder, wrapped):
    model = job.build(folder)
    model.load_state_dict(wrapped.full_state_dict())
    return DdpWrappedModel(model.to(wrapped.device))


def assert_same(got, wanted):
    assert [[each.tokens for each in samples] for samples in got] == [[each.tokens for each in row] for row in wanted]
    for own, other in zip(chain(*got), chain(*wanted), strict=True):
        assert own.log_probs == pytest.approx(other.log_probs, abs=1e-4)


@patch("accel.decoding.host_linear._SMALLEST_WEIGHT", 300)
def check(job, folder, backend, lends_weights=False):
    if job.base != "transformer_lm":
        Ranks().on_first(lambda: str(saved(folder, job.base)))
    trainer = job.make_trainer(folder, folder / "run", backend, max_steps=1)
    trainer.train()
    wrapped = trainer.wrapped
    expected = generate(whole_copy(job, folder, wrapped), REQUESTS, 6, SAMPLING)
    assert len({len(each.tokens) for samples in expected for each in samples}) > 1

    if wrapped.has_stages and not lends_weights:
        wrapped.call_module = None
    wrapped.model.train()
    parameter = next(each for each in wrapped.model.parameters() if each.requires_grad)
    parameter.grad = gradient = torch.ones_like(parameter)
    draws = torch.get_rng_state()
    rank, size = wrapped.data_parallel_rank, wrapped.data_parallel_size
    uneven = slice(0, 1) if rank < size - 1 else slice(size - 1, None)
    all_on_last = slice(0, 0) if rank < size - 1 else slice(None)
    for own, keep_sharded in [(uneven, False), (uneven, True), (all_on_last, True)][: 1 + size]:
        assert_same(generate(wrapped, REQUESTS[own], 6, SAMPLING, keep_sharded=keep_sharded), expected[own])
    assert parameter.grad is gradient
    assert wrapped.module.training
    assert torch.equal(torch.get_rng_state(), draws)


@on_two.tests(
    {name: {"case": Job("llama"), "backend": backend} for name, backend in TWO_RANK_LAYOUTS.items()}
    | {
        "experts": {"case": Job("mixtral"), "backend": {"type": "mesh", "expert_parallel": 2}},
        "qlora on shards": {"case": Job("llama", NF4), "backend": "torch_fsdp"},
        "qlora on fairscale": {"case": Job("llama", NF4), "backend": "fairscale_fsdp"},
        "sinks on tensor": {"case": Job("sinks", {"packing": False}), "backend": TWO_RANK_LAYOUTS["mesh"]},
        "no cache on shards": {"case": Job("transformer_lm"), "backend": "torch_fsdp"},
        "no cache on stages": {"case": Job("transformer_lm"), "backend": STAGES},
        "two laps of stages": {"case": Job("gpt2", LORA | {"task": "preference"}), "backend": STAGES},
        "balanced experts on stages": {
            "case": Job("mixtral", {"config": {"output_router_logits": True}}),
            "backend": STAGES,
        },
    }
)
def test_a_layout_draws_the_samples_of_a_whole_model(job, folder, case, backend):
    check(case, folder, backend)


@on_two.tests({name: {"backend": name} for name in ("torch_fsdp", "fairscale_fsdp")})
def test_a_reference_is_neither_gathered_nor_counted(job, folder, backend):
    Ranks().on_first(lambda: str(saved(folder, "llama")))
    case = Job("llama", {"task": "preference"})
    wrapped = case.make_trainer(folder, folder / "run", backend).wrapped
    expected = generate(whole_copy(case, folder, wrapped), REQUESTS, 6, SAMPLING)
    tensors = wrapped.catalog().tensors
    policy = {name: info for name, info in tensors.items() if name.startswith("pretrained.")}
    memory = 5 * sum(info.numel * info.dtype.itemsize for info in policy.values())  # too little for both
    with (
        patch("accel.generation.collective.least_usable_memory", lambda device: memory),
        patch("accel.parallel.sharded_model.gather_tensors", wraps=gather_tensors) as gather,
    ):
        assert_same(generate(wrapped, REQUESTS, 6, SAMPLING), expected)
    assert gather.call_args.args[0] == policy != tensors
    with wrapped.whole_model() as model:
        assert not any(weight.is_meta for weight in model.parameters())


@on_two.tests({"shards": {"backend": "torch_fsdp"}, "stages": {"backend": STAGES}})
def test_a_model_with_its_own_cache_does_too(job, folder, backend):
    Ranks().on_first(lambda: Architecture("bloom", "causal_lm", {"vocab_size": 41}).save(folder / "bloom"))
    check(Job("llama", {"model_name": str(folder / "bloom")}), folder, backend, lends_weights=True)


@pytest.mark.slow
@on_four.tests(
    {
        "stages and shards": {"base": "llama", "backend": STAGES},
        "stages and tensor": {"base": "llama", "backend": STAGES | {"tensor_parallel": 2}},
        "interleaved stages and context": {
            "base": "llama",
            "backend": STAGES | {"context_parallel": 2, "schedule": "interleaved_1f1b"},
        },
        "stages and experts": {"base": "mixtral", "backend": STAGES | {"expert_parallel": 2}},
        "replicas of stages": {"base": "llama", "backend": {"type": "pipeline", "num_stages": 2}},
        "experts and tensor": {
            "base": "mixtral",
            "backend": {"type": "mesh", "expert_parallel": 2, "tensor_parallel": 2},
        },
    }
)
def test_two_axes_do_too(job, folder, base, backend):
    check(Job(base), folder, backend)
