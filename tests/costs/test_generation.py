"""A job that samples has its generation in its one figure for memory."""

import re

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.common.devices import HOST
from accel.costs.generation import Generation
from accel.decoding.decoder import Decoder, Row
from accel.run.auto_backend import predict_ranking
from accel.run.config import Config
from accel.run.dry_run import MemoryPlan, describe_plan
from accel.run.planned_run import PlannedRun
from tests.rl import repeat

MB = 2**20
LAYERS, WIDTH, SAMPLES, NEW_TOKENS, MAX_TOKENS = 32, 64, 16, 500, 1024
TOKEN_BYTES = 2 * LAYERS * WIDTH * 4


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    shape = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_key_value_heads": 4}
    return repeat.save_base(tmp_path_factory.mktemp("base"), **shape)


def config_for(base, folder, backend="torch", processes=1, prompts=1, **model):
    """Its blocks are recomputed, so a wave's cache is larger than a microbatch's activations."""
    model |= {"num_generations": SAMPLES, "max_new_tokens": NEW_TOKENS}
    loader = {"global_batch_size": prompts, "max_tokens": MAX_TOKENS}
    config = repeat.make_config(base, folder, model, loader, backend, processes, activation_checkpointing=True)
    return Config.load(config, {"distributed.device": "cpu"})


def needed(config):
    memory = MemoryPlan(PlannedRun.build(config, 1, allocate=False))
    return memory.needed(memory.chosen)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=12),
    samples=st.integers(1, 9),
    new_tokens=st.integers(1, 100),
    limit=st.integers(1, 4000),
)
def test_no_wave_is_larger_than_the_planned_one(lengths, samples, new_tokens, limit):
    decoder = Decoder(HOST, (), None)
    decoder.most_rows = 20
    sizes = {"prompts": len(lengths), "samples": samples, "prompt_tokens": max(lengths), "new_tokens": new_tokens}
    unused = dict.fromkeys(
        ["heads", "sampler_bytes", "cast_share", "scoring_bytes", "unused_bytes", "device_memory"], 0
    )
    planned = Generation(**sizes, **unused, most_rows=20, shares_prompts=True, token_bytes=1).wave(1, limit)

    prompts = enumerate(sorted(lengths, reverse=True))
    rows = [Row(at, [0] * length, frozenset(), 0, new_tokens) for at, length in prompts for _ in range(samples)]
    for wave in decoder.waves(rows, limit):
        cached = len({row.request for row in wave}) * len(wave[0].prompt) + len(wave) * new_tokens
        assert len(wave) <= planned.rows and cached <= planned.cache


def test_the_figure_holds_one_waves_cache_and_the_reward_models(base, tmp_path):
    weights = sum(weight.nbytes for weight in transformers.LlamaForCausalLM.from_pretrained(base).parameters())
    cache = SAMPLES * NEW_TOKENS * TOKEN_BYTES
    one_prompt = needed(config_for(base, tmp_path))
    assert weights + cache < one_prompt < weights + 1.2 * cache

    judge = repeat.save_base(tmp_path / "judge", transformers.LlamaForSequenceClassification, num_labels=1)
    judges_weights = transformers.LlamaForSequenceClassification.from_pretrained(judge).parameters()
    many_prompts = needed(config_for(base, tmp_path, prompts=8, rewards={str(judge): 1}))
    assert many_prompts - sum(weight.nbytes for weight in judges_weights) == pytest.approx(one_prompt, rel=0.03)
    assert many_prompts > one_prompt


@pytest.mark.parametrize("is_gathered", [True, False])
def test_auto_and_the_dry_run_of_each_candidate_agree(is_gathered, base, tmp_path, monkeypatch):
    monkeypatch.setattr("accel.costs.pricing.gathers_whole", lambda *unused: is_gathered)
    config = config_for(base, tmp_path, "auto", processes=2, prompts=2)
    ranking = predict_ranking(config, PlannedRun.build(config, 2, allocate=False))
    best_of_each = {candidate.backend: candidate for candidate in reversed(ranking.candidates)}
    assert best_of_each.keys() >= {"torch", "torch_fsdp", "mesh", "pipeline"}
    # Tensor-parallel ranks and stages each cache half of a wave, unless they gather the model and divide the prompts.
    cache = SAMPLES * NEW_TOKENS * TOKEN_BYTES
    assert (best_of_each["pipeline"].memory > cache) == is_gathered and best_of_each["torch_fsdp"].memory > cache
    for name in ("torch_fsdp", "pipeline"):
        plan = describe_plan(Config.load(config.data, best_of_each[name].overrides()), 2, 1)
        figure = int(re.search(r"([\d,]+) MB  \(chosen\)", plan)[1].replace(",", ""))
        assert figure == round(best_of_each[name].memory / MB), name
