"""What trains under LoRA, what is held in a half type, and what an export gives to peft and transformers."""

import peft
import pytest
import torch
import transformers as hf

import accel
from tests.models import tuning
from tests.models.test_huggingface import TASKS
from tests.models.tuning import LORA, Case
from tests.support import ROOT

TOKENS = torch.tensor([[2, 7, 9, 11, 3]])


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tuning.save_models(tmp_path_factory.mktemp("hub"))
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "llama")
    tokenizer.add_tokens(["<tool>", "<end>"])
    tokenizer.save_pretrained(folder / "more-tokens")
    return folder


def config_for(tmp_path, task, base, tokenizer=None):
    (tmp_path / "data").write_text(TASKS[task][2])
    return {
        "model.model_name": str(base),
        "model.dropout": 0,
        "model.lora": LORA,
        "dataset_reader.tokenizer.model_name": str(tokenizer or base),
        "dataset_reader.sequence_length": 12,
        "train_data_path": str(tmp_path / "data"),
        "validation_data_path": None,
        "data_loader.global_batch_size": 8,
        "trainer.num_epochs": 1,
        "trainer.optimizer": {"type": "sgd", "lr": 0.3},
        "trainer.learning_rate_scheduler": None,
        "distributed": None,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name", "tokenizer", "whole"),
    [
        ("causal_lm", "gpt2", None, set()),
        ("causal_lm", "llama", "more-tokens", {"embed_tokens"}),
        ("masked_lm", "bert", None, set()),
        ("seq2seq", "t5", None, set()),
        ("sequence_classification", "llama", None, {"score"}),
        ("regression", "bert", None, {"classifier", "dense"}),  # the base has no pooler
        ("token_classification", "bert", None, {"classifier"}),
    ],
)
def test_task_trains_what_is_new_and_exports_both_ways(tmp_path, cli, hub, task, name, tokenizer, whole):
    overrides = config_for(tmp_path, task, hub / name, tokenizer and hub / tokenizer)
    run = tmp_path / "run"
    accel.train(ROOT / "configs" / "huggingface" / f"{task}.jsonnet", run, overrides)
    model = accel.load(run)
    trained = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    assert {key.split(".")[-2] for key in trained if ".lora_" not in key} == whole
    assert all(parameter.any() for key, parameter in model.named_parameters() if ".lora_B." in key)

    more = {"decoder_input_ids": torch.tensor([[0]])} if task == "seq2seq" else {}
    expected = model(tokens=TOKENS)["logits"]
    auto = getattr(hf, TASKS[task][1])
    assert cli("consolidate", run, "--output", tmp_path / "merged")[0] == 0
    merged, report = auto.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(merged(TOKENS, **more).logits, expected, atol=1e-5, rtol=1e-5)

    assert cli("consolidate", run, "--output", tmp_path / "adapter", "--adapter")[0] == 0
    base = auto.from_pretrained(hub / name, dtype=torch.float32, num_labels=merged.config.num_labels)
    base.resize_token_embeddings(merged.config.vocab_size)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(input_ids=TOKENS, **more).logits, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
@pytest.mark.parametrize("autocast", [False, True])
def test_narrow_weights_compute_as_rounded_ones_and_leave_no_wide_copy(hub, name, autocast):
    task = {"bert": "masked_lm", "t5": "seq2seq"}.get(name, "causal_lm")
    narrow = Case(task, LORA, "bfloat16").build(hub / name, dropout=0)
    wide = Case(task, LORA).build(hub / name, dropout=0)
    for key, parameter in narrow.named_parameters():
        if ".lora_B." in key:
            torch.nn.init.normal_(parameter, std=0.1)
    wide.load_state_dict(narrow.state_dict())
    matrices = [parameter for parameter in narrow.parameters() if parameter.dtype == torch.bfloat16]
    assert len(matrices) > 10

    kept = []
    results = []
    for model in (wide, narrow):
        kept.clear()
        keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
        with keeping, torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(tokens=TOKENS, labels=TOKENS.flip(1))["loss"]
        loss.backward()
        results.append([loss, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)])
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=1e-5)
    assert not any(tensor.dtype == torch.float32 and tensor.shape == (16, 16) for tensor in kept)


def test_frozen_dtype_covers_no_grad(hub, tmp_path):
    case = Case("causal_lm", frozen_dtype="bfloat16", trainer={"no_grad": [r"layers\.0\.", "embed_tokens"]})
    model = case.train(hub / "llama", tmp_path).model
    assert all((p.dtype == torch.bfloat16) != p.requires_grad for p in model.parameters())

    policy = tuning.load_plain(hub / "llama")
    for parameter in [*policy.model.layers[0].parameters(), policy.model.embed_tokens.weight]:
        parameter.requires_grad_(False).copy_(parameter.bfloat16())
    assert tuning.losses_of(tmp_path) == pytest.approx(tuning.plain_loop(case, hub / "llama", policy)[0], abs=1e-5)


def test_adapters_start_the_same_whatever_type_the_base_is_held_in(hub):
    def first_values(frozen_dtype):
        state = Case("masked_lm", LORA, frozen_dtype).build(hub / "bert").state_dict()
        return torch.cat([tensor.flatten() for name, tensor in state.items() if ".lora_A." in name])

    values = first_values("float32")
    assert torch.equal(values, first_values("float16"))
    assert not torch.equal(values, values.bfloat16().float())  # the base's file is in bfloat16


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["q_proj", "1.mlp.up_proj"], ["0.self_attn.q_proj", "1.self_attn.q_proj", "1.mlp.up_proj"]),
        (r".*\.0\..*\.[kv]_proj", ["0.self_attn.k_proj", "0.self_attn.v_proj"]),
    ],
)
def test_target_modules_choose_the_layers(hub, targets, expected):
    model = Case("causal_lm", {"target_modules": targets}).build(hub / "llama")
    layers = model.pretrained.model.layers.named_modules()
    assert [name for name, layer in layers if isinstance(layer, peft.tuners.lora.Linear)] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": {"target_modules": ["q_proj", "v_prj"]}}, "lora.target_modules: 'v_prj' matches no .* 'v_proj'"),
        ({"lora": {"target_modules": "q_proj"}}, r"Write it as a list: \['q_proj'\]"),
        ({"lora": {"target_modules": ["lm_head"]}}, "neither tied, nor trained whole"),
        ({"lora": {"target_modules": "("}}, "not a regular expression"),
        ({"lora": {"target_modules": []}}, "names no layer"),
        ({"lora": {"rank": 4}}, "lora.rank: unknown key"),
        ({"lora": {"r": 0}}, "lora.r: should be greater than 0"),
        ({"beta": 0.1}, "`beta` is for the task 'preference'"),
        ({"frozen_dtype": "int8"}, "frozen_dtype: should be"),
    ],
)
def test_bad_settings_are_refused(hub, options, message):
    with pytest.raises(accel.ConfigurationError, match=message):
        Case("causal_lm").build(hub / "llama", **options)


def test_a_mixture_of_experts_gets_adapters_on_its_attention(tmp_path):
    sizes = {**tuning.SIZES, "num_key_value_heads": 2, "intermediate_size": 8, "num_local_experts": 2}
    hf.MixtralForCausalLM(hf.MixtralConfig(**sizes)).save_pretrained(tmp_path)
    model = Case("causal_lm", LORA, "bfloat16").build(tmp_path)
    model(tokens=TOKENS, labels=TOKENS.flip(1))["loss"].backward()
    trained = {name.split(".")[-4] for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert trained == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_an_adapter_that_peft_saved_can_be_the_initial_weights(hub, tmp_path):
    case = Case("causal_lm", LORA)
    policy = tuning.plain_policy(case, hub / "llama")
    tuning.plain_loop(case, hub / "llama", policy)
    policy.save_pretrained(tmp_path / "adapter")
    case.train(hub / "llama", tmp_path / "run", initial_weights=str(tmp_path / "adapter" / "adapter_model.safetensors"))
    expected, _ = tuning.plain_loop(case, hub / "llama", policy)
    assert tuning.losses_of(tmp_path / "run") == pytest.approx(expected, abs=1e-5)
