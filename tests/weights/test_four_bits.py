"""QLoRA, against plain loops on peft and weights that bitsandbytes has rounded."""

import gc
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from accel.checkpoint.base import BasePlace
from accel.checkpoint.sources import open_saved
from accel.commands import main
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.run.recovery import check_same_run
from accel.training.run_folder import RunFolder
from tests.groups import RankGroup
from tests.models import tuning
from tests.models.tuning import LORA, Case
from tests.support import ROOT, TWO_RANK_LAYOUTS

functional = pytest.importorskip("bitsandbytes.functional")

on_two = RankGroup(2)

SIZES = tuning.SIZES | {"hidden_size": 64, "initializer_range": 0.1, "bos_token_id": 2, "eos_token_id": 3}
DECODER = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
CONFIGS = {
    "llama": hf.LlamaConfig(**DECODER, attention_bias=True),
    "mixtral": hf.MixtralConfig(**DECODER, num_local_experts=4),
    "gpt2": hf.GPT2Config(**SIZES, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
}
QLORA = Case("causal_lm", LORA, "nf4")
TOKENS = torch.tensor([[5, 9, 7, 12, 6]])


def save_bases(folder, kind):
    """Write the base in bfloat16, and beside it the same with its layers' matrices rounded to NF4. Return both."""
    if Ranks().rank == 0:
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(CONFIGS[kind]).bfloat16()
        model.save_pretrained(folder / "base")
        for name, weight in model.float().named_parameters():
            if weight.dim() > 1 and (".layers." in name or ".h." in name) and not name.endswith(".gate.weight"):
                weight.data = functional.dequantize_4bit(*functional.quantize_4bit(weight.data, quant_type="nf4"))
        model.save_pretrained(folder / "rounded")
    Ranks().barrier()
    return folder / "base", folder / "rounded"


def plain_loop(case, base, rounded):
    """Return the losses, the trained weights and the trained model."""
    if not case.lora:
        policy = tuning.load_plain(base)
    else:
        built = case.build(base)
        config = peft.LoraConfig(**built.describe_adapter().config | {"inference_mode": False})
        config.base_model_name_or_path = None
        policy = peft.get_peft_model(tuning.load_plain(rounded), config)
        first = {name: tensor for name, tensor in built.pretrained.state_dict().items() if "lora_A" in name}
        assert not policy.base_model.model.load_state_dict(first, strict=False).unexpected_keys
    return *tuning.plain_loop(case, rounded, policy, tuning.load_plain(rounded)), policy


def assert_trained_as(run, expected):
    Ranks().barrier()
    losses, weights, _ = expected
    assert tuning.losses_of(run) == pytest.approx(losses, abs=1e-5)
    saved = open_saved([run]).weights
    torch.testing.assert_close({name: saved.read(name) for name in weights}, weights, atol=1e-5, rtol=0)


ALONE = {
    "transposed": ("gpt2", QLORA),
    "recomputed_experts": ("mixtral", Case("causal_lm", LORA, "nf4", {"activation_checkpointing": True})),
    "adapted_experts": ("mixtral", Case("causal_lm", LORA | {"target_parameters": ["experts.down_proj"]}, "nf4")),
    "dora": ("llama", Case("causal_lm", LORA | {"use_dora": True}, "nf4")),
    "dpo": ("llama", Case("preference", LORA, "nf4")),
    "dpo_with_a_copy": ("llama", Case("preference", None, "nf4")),
}


@pytest.mark.parametrize(("kind", "case"), ALONE.values(), ids=ALONE)
def test_one_process_equals_a_plain_loop(tmp_path, kind, case):
    base, rounded = save_bases(tmp_path, kind)
    case.train(base, tmp_path / "run")
    assert_trained_as(tmp_path / "run", plain_loop(case, base, rounded))


PLACED = {f"{name}-mixtral": {"layout": layout, "kind": "mixtral"} for name, layout in TWO_RANK_LAYOUTS.items()}
PLACED |= {f"mesh-{kind}": {"layout": TWO_RANK_LAYOUTS["mesh"], "kind": kind} for kind in ("llama", "gpt2")}


@pytest.mark.slow
@on_two.tests(PLACED)
def test_a_layout_equals_a_plain_loop_and_another_resumes_it(job, folder, layout, kind):
    base, rounded = save_bases(folder, kind)
    QLORA.train(base, folder / "run", layout, max_steps=2)
    QLORA.train(base, folder / "run", "fairscale_fsdp" if layout == "torch_fsdp" else "torch_fsdp")
    assert_trained_as(folder / "run", plain_loop(QLORA, base, rounded))
    assert not list((folder / "run").glob("checkpoints/*/frozen-*"))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_exports_are_the_trained_model(tmp_path, kind):
    base, rounded = save_bases(tmp_path, kind)
    run = tmp_path / "run"
    QLORA.train(base, run).model.save_files(run)
    expected = plain_loop(QLORA, base, rounded)[2](TOKENS).logits
    assert all("lora_" in name for name in load_file(run / "best.safetensors"))

    assert main(["consolidate", str(run), "--output", str(tmp_path / "merged")]) == 0
    torch.testing.assert_close(tuning.load_plain(tmp_path / "merged")(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert main(["consolidate", str(run), "--output", str(tmp_path / "adapter"), "--adapter"]) == 0
    adapted = peft.PeftModel.from_pretrained(tuning.load_plain(rounded), tmp_path / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("frozen_dtype", ["nf4", "float32"])
def test_a_run_from_its_weights_has_the_rounded_base_and_stores_none_of_it(tmp_path, frozen_dtype):
    base, _ = save_bases(tmp_path, "llama")
    first = QLORA.train(base, tmp_path / "first").model
    settings = {"initial_weights": str(tmp_path / "first"), "optimizer": {"type": "sgd", "lr": 0}}
    second = Case("causal_lm", LORA, frozen_dtype).train(base, tmp_path / "second", **settings).model
    torch.testing.assert_close(second(TOKENS)["logits"], first(TOKENS)["logits"], atol=1e-5, rtol=0)
    assert all("lora_" in name for name in load_file(tmp_path / "second" / "best.safetensors"))


def test_a_run_resumes_without_it(tmp_path):
    base, rounded = save_bases(tmp_path, "llama")
    QLORA.train(base, tmp_path / "run", max_steps=2)
    Case("causal_lm", LORA, "float32").train(base, tmp_path / "run")
    assert_trained_as(tmp_path / "run", plain_loop(QLORA, base, rounded))
    assert not list((tmp_path / "run").glob("checkpoints/*/frozen-*"))


def test_a_resume_may_leave_four_bits_but_not_take_them_up(tmp_path):
    four_bits, whole = ({"model": {"frozen_dtype": name}, "data_loader": {}} for name in ("nf4", "float32"))
    check_same_run(four_bits, whole, 4, RunFolder(tmp_path))
    with pytest.raises(ConfigurationError, match=r"changes model\.frozen_dtype"):
        check_same_run(whole, four_bits, 4, RunFolder(tmp_path))


def test_weights_without_a_base_are_stored_packed_and_exported_unpacked(tmp_path):
    base, _ = save_bases(tmp_path, "llama")
    model = tuning.train(QLORA.build(base, pretrained=False), "causal_lm", tmp_path / "run").model
    model.save_files(tmp_path / "run")
    stored = load_file(tmp_path / "run" / "best.safetensors")["pretrained.model.layers.0.mlp.up_proj.base_layer.weight"]
    assert (stored.dtype, stored.shape) == (torch.uint8, (128, 36))
    for flags in ([], ["--last"]):
        assert main(["consolidate", str(tmp_path / "run"), "--output", str(tmp_path / "merged"), *flags]) == 0
        exported = tuning.load_plain(tmp_path / "merged")(TOKENS).logits
        torch.testing.assert_close(exported, model(TOKENS)["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_no_unpacked_matrix_waits_for_the_backward_pass(tmp_path, monkeypatch, experts):
    model = QLORA.build(save_bases(tmp_path, "mixtral")[0])
    model.pretrained.set_experts_implementation(experts)
    storages = []

    def noting(*arguments):
        weights = dequantize(*arguments)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(weights.untyped_storage()))
        return weights

    dequantize = functional.dequantize_4bit
    monkeypatch.setattr(functional, "dequantize_4bit", noting)
    loss = model(TOKENS, TOKENS.roll(1))["loss"]
    gc.collect()
    assert len(storages) == 12 and all(storage.expired() for storage in storages)
    loss.backward()


def test_rows_of_another_length_keep_their_type(tmp_path, caplog):
    hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"intermediate_size": 96})).bfloat16().save_pretrained(tmp_path)
    model = QLORA.build(tmp_path).pretrained
    mlp = model.model.layers[0].mlp
    weights = (mlp.up_proj.weight, mlp.down_proj.weight, model.lm_head.weight, model.model.embed_tokens.weight)
    assert [weight.dtype for weight in weights] == [torch.uint8, *[torch.bfloat16] * 3]
    assert "keep their type: model.layers.0.mlp.down_proj" in caplog.text


def test_the_sample_of_version_4_opens(tmp_path):
    """It leaves one weight in NF4 to its base, and holds another packed. `expected` is bitsandbytes' rounding."""
    sample = shutil.copytree(ROOT / "tests" / "fixtures" / "v4" / "nf4", tmp_path / "sample")
    place = BasePlace.of_folder(str(sample / "base"))
    for saved in (sample / "step-00000001", sample / "best.safetensors"):
        weights = open_saved([saved], place).weights.state_dict()
        torch.testing.assert_close(weights, load_file(sample / "expected.safetensors"), rtol=0, atol=0)
