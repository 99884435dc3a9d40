"""Packed passes against padded ones, and what the start-up check must find."""

import functools
import logging

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from accel.common.errors import ConfigurationError
from accel.data.batching.costs import Packing
from accel.data.collation import collate
from accel.data.microbatches import running
from accel.data.order import ExampleKey
from accel.kernels import device_attention
from accel.models.huggingface.tasks.preference import Preference
from accel.parallel.dropout.portable import make_dropout_portable
from tests.models.architectures import Architecture

ALL = Packing(joins_rows=True, shares_prefixes=True, chunks_head=True)
ONLY_HEAD = Packing(chunks_head=True)
PROMPT = list(range(5, 15))
LLAMA = Architecture("llama", "causal_lm", {"num_key_value_heads": 1})


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build(architecture, task=None, settles=True, **options):
        folder = tmp_path_factory.mktemp(architecture.name)
        architecture.save(folder)
        section = {"type": "huggingface", "model_name": str(folder), "task": task or architecture.task, "dropout": 0}
        model = accel.Model.from_config(section | options)
        if settles:
            model.settle_packing()
        return model

    return build


@pytest.fixture(scope="module")
def built_once(build):
    architectures = {
        "llama": LLAMA,
        "mistral": Architecture("mistral", "causal_lm"),
        "gpt2": Architecture("gpt2", "causal_lm"),
        "roberta": Architecture("roberta", "masked_lm"),
        "bert": Architecture("bert", "sequence_classification"),
    }
    return functools.cache(lambda name, task=None: moved(build(architectures[name], task)))


def moved(model):
    """As after some training: no adapter is zero, and the policy is not its reference."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def results(model, batch):
    model.zero_grad()
    output = model(**batch)
    output["loss"].backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return output["loss"].detach(), output["counts"], torch.cat(gradients)


def assert_as_padded(model, batch, join=True):
    loss, counts, gradient = results(model, batch)
    packed = model.pack_microbatch(batch, join)
    found_loss, found_counts, found_gradient = results(model, packed)
    torch.testing.assert_close((found_loss, found_counts), (loss, counts), atol=1e-5, rtol=1e-5)
    # A pair whose sides are equal has no gradient but rounding, so the scale has a floor.
    torch.testing.assert_close(found_gradient, gradient, atol=1e-5 * max(gradient.abs().max(), 0.1), rtol=0)
    return packed


def computed_tokens(packed):
    return len(packed["packed"]["joined"]["tokens"]["places"])


def chat(*answer, prompt=PROMPT):
    ids = [*prompt, *answer]
    return {"tokens": ids[:-1], "labels": [-100] * (len(prompt) - 1) + list(answer)}


def pair(chosen, rejected):
    sides = {"chosen": chosen, "rejected": rejected}
    return {f"{side}_{field}": values for side, row in sides.items() for field, values in row.items()}


CHATS = collate([chat(20, 21, 22), chat(23), chat(24, 25, prompt=[30, 31, 32])])
PAIRS = collate([pair(chat(20, 21, 22), chat(23, 24)), pair(chat(25, 26), chat(27, 28, 29, 30))])


@st.composite
def causal_rows(draw):
    """Few distinct pieces make shared, nested and equal rows. Labels are drawn apart from the tokens."""
    pieces = [(5,), (6, 7, 8), tuple(range(9, 18)), (*range(9, 17), 30, 31), (20,) * 8]
    tokens = sum(draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=4)), ())
    labels = st.sampled_from([-100, -100, 33, 34, 35])
    return {"tokens": list(tokens), "labels": draw(st.lists(labels, min_size=len(tokens), max_size=len(tokens)))}


def has_target(rows):
    return any(label >= 0 for row in rows for label in row["labels"])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["llama", "mistral", "gpt2"]), st.lists(causal_rows(), min_size=1, max_size=6).filter(has_target)
)
def test_random_rows_and_prefixes(built_once, name, rows):
    model = built_once(name)
    assert model.packed_parts == ALL
    packed = assert_as_padded(model, collate(rows))
    needed = [max((end for end, label in enumerate(row["labels"], 1) if label >= 0), default=0) for row in rows]
    assert computed_tokens(packed) <= sum(needed)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(causal_rows(), min_size=2, max_size=6).filter(lambda rows: has_target(rows[:2])))
def test_random_pairs(built_once, rows):
    pairs = [pair(*rows[start : start + 2]) for start in range(0, len(rows) - 1, 2)]
    assert "joined" in assert_as_padded(built_once("llama", "preference"), collate(pairs))["packed"]


@pytest.mark.parametrize(
    ("other", "wins"),
    [
        (chat(20, 21), 0),
        ({"tokens": [*chat(20, 21)["tokens"], 5, 5], "labels": [*chat(20, 21)["labels"], -100, -100]}, 0),
        (chat(20, 22), 1),
        (chat(20, 21, prompt=PROMPT[::-1]), 1),
    ],
    ids=["same", "same_up_to_the_last_target", "other_answer", "other_prompt"],
)
def test_sides_that_are_the_same_tie_however_they_are_rounded(built_once, monkeypatch, other, wins):
    model = built_once("llama", "preference")
    exact = Preference._log_probabilities

    def rounded(*arguments):
        scores = exact(*arguments)
        if scores.requires_grad:
            scores = scores + torch.tensor([[1e-6], [1e-6], [0], [0]])  # in favour of the chosen sides
        return scores

    monkeypatch.setattr(Preference, "_log_probabilities", rounded)
    both_ways = collate([pair(chat(20, 21), other), pair(other, chat(20, 21))])
    assert model(**both_ways)["counts"]["won_pairs"] == wins
    assert_as_padded(model, both_ways)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=12), min_size=1, max_size=5))
def test_random_rows_of_encoders(built_once, texts):
    """Token 1 is RoBERTa's padding, which its positions skip wherever it stands."""
    rows = [{"tokens": text, "mask": [1] * len(text), "token_types": [word % 2 for word in text]} for text in texts]
    hidden = [row | {"labels": [word + 9 if word % 3 else -100 for word in row["tokens"]]} for row in rows]
    if has_target(hidden):
        assert "joined" in assert_as_padded(built_once("roberta"), collate(hidden))["packed"]
    classified = collate([row | {"labels": row["tokens"][0] % 3} for row in rows])
    assert computed_tokens(assert_as_padded(built_once("bert"), classified)) == sum(map(len, texts))


def test_a_prefix_is_computed_once_and_nothing_after_the_last_target(built_once):
    trailing = {"tokens": [*PROMPT, 26, 27, 28], "labels": [-100] * 9 + [26, 27, -100, -100]}
    no_target = {"tokens": [35] * 14, "labels": [-100] * 14}
    batch = collate([chat(20, 21, 22), chat(23), chat(24), trailing, no_target])
    assert computed_tokens(assert_as_padded(built_once("llama"), batch, None)) == len(PROMPT) + 2 + 1


def test_rows_with_nothing_to_save_keep_the_model_s_own_attention(built_once):
    batch = collate([{"tokens": [row] * 9, "labels": [row + 1] * 9} for row in (5, 6, 7)])
    assert assert_as_padded(built_once("llama"), batch, None)["packed"].keys() == {"targets"}


@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [1, 0, 1, 1]])
def test_rows_with_padding_before_their_tokens_stay_padded(built_once, mask):
    rows = [
        {"tokens": [5, 6, 7, 8], "mask": mask, "labels": [-100, -100, 8, 9]},
        {"tokens": [5], "mask": [1], "labels": [6]},
    ]
    assert assert_as_padded(built_once("gpt2"), collate(rows))["packed"].keys() == {"targets"}


def test_both_sides_of_an_embedding_are_joined(build):
    model = build(Architecture("bert", "masked_lm"), "embedding")
    texts = [([5, 6, 7, 8], [9]), ([10], [11, 12, 13]), ([14, 15], [16, 17])]
    batch = collate(
        [{"tokens": a, "mask": [1] * len(a), "target_tokens": b, "target_mask": [1] * len(b)} for a, b in texts]
    )
    packed = model.pack_microbatch(batch)
    assert [len(spans["places"]) for spans in packed["packed"]["joined"].values()] == [7, 6]
    torch.testing.assert_close(model(**packed)["features"], model(**batch)["features"], atol=1e-6, rtol=0)


def test_tokens_of_another_type_are_not_shared(build):
    model = build(Architecture("bert", "causal_lm"))
    batch = collate([chat(20, 21) | {"token_types": [kind] * 11} for kind in (0, 1, 1)])
    assert computed_tokens(assert_as_padded(model, batch)) == 22


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
CHUNKED = {"attention_chunk_size": 16, "intermediate_size_mlp": 24, "attn_temperature_tuning": False}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {"sliding_window": 20}),
        ("gemma2", {"sliding_window": 20, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 20}),
        ("llama4_text", CHUNKED),
        ("phi3", {"original_max_position_embeddings": 40, "rope_parameters": LONG_ROPE}),
        ("llama", {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 9.0}}),
    ],
)
def test_what_shows_only_in_rows_longer_than_the_check_s(build, model_type, options):
    model = build(Architecture(model_type, "causal_lm", options))
    assert model.packed_parts == ALL
    prompt = list(range(5, 30))
    trailing = {"tokens": prompt + [31] * 20, "labels": [32] * 30 + [-100] * 15}
    batch = collate([chat(*range(10, 20), prompt=prompt), trailing, chat(20, 21)])
    found = results(model, model.pack_microbatch(batch))[2]  # first, since a dynamic scaling remembers the longest row
    expected = results(model, batch)[2]
    torch.testing.assert_close(found, expected, atol=1e-5 * expected.abs().max(), rtol=0)


def leak_into_the_next_token(model):
    """In an adapter, whose second matrix is zero as yet."""
    layer = model.pretrained.model.layers[1].mlp.up_proj.lora_B["default"]
    layer.register_forward_pre_hook(lambda module, args: (args[0].cumsum(1),))


def narrow_the_mask_far_away(model, patch):
    def mask(**options):
        near = lambda batch, head, query, key: query - key < 5000  # noqa: E731
        return hf.masking_utils.create_causal_mask(**options, and_mask_function=near)

    patch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", mask)


@pytest.mark.parametrize(
    ("architecture", "change", "reason"),
    [
        (Architecture("bloom", "causal_lm"), None, "attention interface"),
        (Architecture("lfm2", "causal_lm", {"layer_types": ["conv", "full_attention"]}), None, "'conv'"),
        (
            Architecture(
                "llama4_text", "causal_lm", CHUNKED | {"attn_temperature_tuning": True, "no_rope_layers": [0, 1]}
            ),
            None,
            "differ",
        ),
        (LLAMA, lambda model, patch: leak_into_the_next_token(model), "differ"),
        (LLAMA, narrow_the_mask_far_away, "mask is of an unknown kind"),
        (LLAMA, lambda model, patch: setattr(model.pretrained.config, "expert_capacity", 4096), "`expert_capacity`"),
    ],
    ids=["alibi", "convolution", "own numbers", "zero adapter", "far window", "capacity"],
)
def test_what_is_not_exact_is_off_with_one_line(build, caplog, monkeypatch, architecture, change, reason):
    model = build(architecture, settles=False, lora={"r": 2} if change else None)
    if change:
        change(model, monkeypatch)
    caplog.clear()
    with caplog.at_level(logging.INFO, "accel"):
        model.settle_packing(CHATS)
    assert model.packed_parts == ONLY_HEAD
    (line,) = caplog.messages
    assert "does not join rows or share prefixes" in line and reason in line
    assert assert_as_padded(model, CHATS)["packed"].keys() == {"targets"}


def test_true_is_refused_where_a_part_is_not_exact(build):
    with pytest.raises(ConfigurationError, match=r"model\.packing: BloomForCausalLM can't join rows.*Set it to 'auto'"):
        build(Architecture("bloom", "causal_lm"), settles=False, packing=True)
    model = build(LLAMA, packing=True)
    with pytest.raises(ConfigurationError, match="can't share prefixes, since a backend says so"):
        model.limit_packing("shares_prefixes", "a backend says so")


@pytest.mark.parametrize(
    ("packing", "by_default", "parts"), [(False, True, Packing()), ("auto", False, Packing()), (True, False, ALL)]
)
def test_false_and_the_plain_model_of_a_verification_pack_nothing(build, packing, by_default, parts):
    model = build(LLAMA, settles=False, packing=packing)
    model.packs_by_default = by_default
    model.settle_packing(CHATS)
    assert model.packed_parts == parts
    assert (model.pack_microbatch(CHATS) is CHATS) == (parts != ALL)


def test_a_subclass_that_does_not_know_of_packing_gets_padded_batches(tmp_path):
    class Reversed(accel.Model.by_name("huggingface")):
        def forward(self, **batch):
            return super().forward(**{name: values.flip(0) for name, values in batch.items()})

    LLAMA.save(tmp_path)
    model = Reversed(str(tmp_path), "causal_lm")
    model.settle_packing(CHATS)
    assert model.pack_microbatch(CHATS) is CHATS


def test_the_check_leaves_no_trace(build):
    model = build(Architecture("gpt2", "causal_lm"), settles=False, dropout=0.3).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    answers = model.eval().generate([PROMPT, PROMPT[:3]], 4)
    stored = model.train().pretrained.config.to_dict()
    draws = torch.get_rng_state()
    model.settle_packing(CHATS)
    assert model.packed_parts.joins_rows
    assert torch.equal(torch.get_rng_state(), draws)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.pretrained.config.to_dict() == stored
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.eval().generate([PROMPT, PROMPT[:3]], 4) == answers


def test_a_large_model_is_checked_without_its_weights(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    hf.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=32000).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = accel.Model.by_name("huggingface")(str(tmp_path), "causal_lm", packing=True)
    assert model.packed_parts == ALL


DROPPING = {
    "gpt2": (Architecture("gpt2", "causal_lm"), None, CHATS, 12 + 10 + 4),
    "opt": (Architecture("opt", "causal_lm"), None, CHATS, 12 + 10 + 4),
    "capped": (Architecture("gemma2", "causal_lm"), None, CHATS, 12 + 10 + 4),
    "pairs": (Architecture("gpt2", "causal_lm"), "preference", PAIRS, 13 + 14),
    "masked": (Architecture("bert", "masked_lm"), None, None, 31),
    "rows": (Architecture("distilbert", "sequence_classification"), None, None, 31),
    "words": (Architecture("xlm-roberta", "token_classification"), None, None, 31),
}


@pytest.mark.parametrize("as_on_a_device", [False, True])
@pytest.mark.parametrize("case", DROPPING)
def test_packing_changes_no_mask_of_dropout(build, case, as_on_a_device, monkeypatch):
    if as_on_a_device:
        monkeypatch.setattr("accel.parallel.spans.attention._kernel", device_attention.choose_kernel)
    architecture, task, batch, tokens = DROPPING[case]
    batch = batch or collate(architecture.rows())
    model = moved(build(architecture, task, settles=False, dropout=0.3, lora={"r": 2, "dropout": 0.3})).train()
    model.settle_packing(batch, portable_dropout=True)
    make_dropout_portable(model, 1, batch, torch.device("cpu"))
    with running(tuple(ExampleKey(0, place) for place in range(len(next(iter(batch.values())))))):
        assert computed_tokens(assert_as_padded(model, batch)) == tokens


def test_with_dropout_that_is_not_portable_only_evaluation_shares(build):
    model = build(LLAMA, "preference", dropout=0.3)
    assert model.packed_parts == Packing(joins_rows=True, chunks_head=True)
    assert computed_tokens(model.train().pack_microbatch(PAIRS)) == 12 + 11 + 11 + 13
    assert computed_tokens(model.eval().pack_microbatch(PAIRS)) == 10 + 2 + 1 + 1 + 3
