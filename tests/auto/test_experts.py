"""Planning for a mixture of experts."""

from dataclasses import replace

import pytest
import transformers

import accel
from accel.common.flops import default_rates
from accel.costs.network import Link, Network
from accel.costs.pricing import Hardware
from accel.run.auto_backend import search_for
from accel.run.config import Config
from accel.run.planned_run import PlannedRun
from accel.testing.task import make_rows
from tests.support import write_rows

WIDTH = 256
EXPERTS = 64
TOP_K = 2
LAYERS = 2
LENGTH = 64
EXPERT_BYTES = 3 * WIDTH * WIDTH * 4


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """Four hosts, each with one rank and one row."""
    folder = tmp_path_factory.mktemp("mixture")
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "vocab_size": 64}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=EXPERTS, num_experts_per_tok=TOP_K).save_pretrained(
        folder
    )
    model = {"type": "huggingface", "model_name": str(folder), "task": "causal_lm", "pretrained": False}
    config = Config.load(
        {
            "dataset_reader": "rows",
            "train_data_path": write_rows(folder / "rows.jsonl", make_rows(0, lengths=[LENGTH] * 4)),
            "model": model | {"packing": False},
            "data_loader": {"global_batch_size": 4},
            "trainer": {"optimizer": "adamw", "use_amp": True, "amp_dtype": "bfloat16"},
            "distributed": {"device": "cpu", "ddp_accelerator": "auto"},
        }
    )
    network = Network.of_link(Link(bandwidth=1e9, latency=1e-5, source="as given"), 1, False, False)
    return search_for(
        config, PlannedRun.build(config, 4, allocate=False), Hardware(default_rates(False), network), None
    )


def test_a_token_is_counted_for_its_own_experts_alone(search):
    counts = search.survey.workload.at(LENGTH)
    attention = 4 * WIDTH * WIDTH
    weights_a_token = attention + EXPERTS * WIDTH + TOP_K * 3 * WIDTH * WIDTH
    assert counts.forward[0][counts.in_block > 0] == pytest.approx([2 * LENGTH * weights_a_token] * LAYERS, rel=0.01)


def test_with_many_experts_and_few_tokens_the_tokens_travel(search):
    candidates = search.ranking().candidates
    choice = candidates[0]
    assert accel.DdpAccelerator.from_config(choice.section, world_size=4).layout.experts == 4

    # Each weight has a gradient and two moments. FSDP also holds a whole layer, with its gradient.
    state = 4 * LAYERS * EXPERTS * EXPERT_BYTES / 4
    sharded = min(each.memory for each in candidates if each.backend == "torch_fsdp")
    assert state < choice.memory < sharded - EXPERTS * EXPERT_BYTES
    assert replace(search, memory_limit=1.2 * choice.memory).ranking().fitting[0] == choice
