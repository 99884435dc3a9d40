"""Transformers models with their heads in chunks, against their own logits."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from accel.models.huggingface.head import Head, UnknownHead
from accel.models.huggingface.lora import Adapters, LoraSettings
from accel.transforms.frozen import hold_downcast

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}


def build(kind, auto="AutoModelForCausalLM", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, initializer_range=0.5, **settings)
    return getattr(transformers, auto).from_config(config).eval()


def assert_scores_like_its_logits(model, head):
    tokens = torch.randint(1, 50, (2, 6))
    places = torch.tensor([1, 4, 4, 7, 11])
    labels = torch.randint(50, (5,))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    logits = model(input_ids=tokens).logits.flatten(0, 1)[places]
    expected = F.cross_entropy(logits, labels, reduction="none")
    gradients = torch.autograd.grad(expected.sum(), trained, materialize_grads=True)

    for summed in (False, True):
        with head.scoring(model, labels, places, summed=summed, with_argmax=True) as scored:
            model(input_ids=tokens)
        torch.testing.assert_close(scored.nll, expected.sum() if summed else expected)
        assert torch.equal(scored.likeliest, logits.argmax(-1))
        found = torch.autograd.grad(scored.nll.sum(), trained, materialize_grads=True)
        difference = torch.cat([(ours - theirs).flatten() for ours, theirs in zip(found, gradients, strict=True)])
        assert difference.norm() < 1e-5 * torch.cat([gradient.flatten() for gradient in gradients]).norm()
    assert model(input_ids=tokens).logits.shape == (2, 6, 50)


@pytest.mark.parametrize(
    ("kind", "settings", "scale", "cap"),
    [
        ("llama", DECODER, 1, None),
        ("gpt2", {}, 1, None),
        ("opt", {"ffn_dim": 16}, 1, None),
        ("phi", {"intermediate_size": 16}, 1, None),
        ("granite", DECODER | {"logits_scaling": 8.0}, 0.125, None),
        ("cohere", DECODER | {"logit_scale": 0.0625}, 0.0625, None),
        ("gemma2", DECODER | {"final_logit_softcapping": 2.0}, 1, 2),
    ],
)
def test_a_decoders_scale_and_cap_are_found(kind, settings, scale, cap):
    model = build(kind, **settings)
    head = Head.find(model)
    assert (head.scale, head.cap) == (scale, cap)
    assert_scores_like_its_logits(model, head)


@pytest.mark.parametrize(
    ("kind", "entry"),
    [("bert", "cls.predictions.transform"), ("roberta", "lm_head.dense"), ("distilbert", "vocab_transform")],
)
def test_targets_are_taken_before_an_encoders_transform(kind, entry):
    model = build(kind, "AutoModelForMaskedLM", intermediate_size=16)
    head = Head.find(model)
    assert head.entry == entry
    assert_scores_like_its_logits(model, head)


def test_a_head_with_an_adapter_and_a_narrow_weight():
    model = build("llama", **DECODER)
    head = Head.find(model)
    Adapters(model, LoraSettings(r=2, target_modules=["lm_head", "q_proj"]), [], [])
    torch.nn.init.normal_(model.lm_head.lora_B.default.weight, std=0.1)
    hold_downcast(model, {parameter: torch.bfloat16 for parameter in model.parameters() if not parameter.requires_grad})
    assert_scores_like_its_logits(model, head)


def test_a_head_is_found_without_weights():
    with torch.device("meta"):
        assert Head.find(build("granite", logits_scaling=4.0, **DECODER)).scale == 0.25


def test_a_head_that_does_more_is_not_taken():
    with pytest.raises(UnknownHead):  # it adds a bias of its own, which starts at zero
        Head.find(build("esm", "AutoModelForMaskedLM", intermediate_size=16))

    model = build("llama", **DECODER)
    model.register_forward_hook(lambda module, args, output: type(output)(logits=output.logits.clamp(max=100)))
    with pytest.raises(UnknownHead, match="more to its logits"):
        Head.find(model)
