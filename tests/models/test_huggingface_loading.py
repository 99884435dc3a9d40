"""The files of a Hugging Face model, against transformers used directly."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import accel
from accel.checkpoint.pretrained_layout import as_pretrained
from accel.checkpoint.sources import open_saved
from accel.checkpoint.tensors import TensorSource
from accel.models.huggingface.model import HuggingfaceModel
from tests.models.architectures import VOCABULARY
from tests.models.tiny_folders import BY_NAME, WORDS, files_of, reader_of, saved, word_pieces


@pytest.mark.parametrize("model_type", ["llama", "mixtral"], ids=["own_name", "renamed"])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_float32_tensors_in_a_half_precision_file_are_not_rounded(tmp_path, model_type, file):
    name = saved(tmp_path, model_type, "causal_lm")
    state = load_file(tmp_path / "model" / "model.safetensors")
    state = {key: value if "0.mlp.up" in key or "moe.gate" in key else value.bfloat16() for key, value in state.items()}
    (tmp_path / "model" / "model.safetensors").unlink()
    (torch.save if file.endswith(".bin") else save_file)(state, tmp_path / "model" / file)
    expected = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = HuggingfaceModel(name, "causal_lm").pretrained
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


def test_type_in_the_config_does_not_round_the_file(tmp_path):
    name = saved(tmp_path, "llama", "causal_lm")
    hf.AutoConfig.from_pretrained(name, dtype="bfloat16").save_pretrained(name)
    state = HuggingfaceModel(name, "causal_lm").pretrained.state_dict()
    torch.testing.assert_close(state, load_file(tmp_path / "model" / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mixtral-causal_lm", "gpt_neox-causal_lm", "nomic_bert-masked_lm"])
def test_stored_weights_are_translated_to_the_models_and_back(tmp_path, name):
    architecture = BY_NAME[name]
    architecture.save(tmp_path / "model")
    model = HuggingfaceModel(str(tmp_path / "model"), architecture.task, pretrained=False)
    stored = open_saved([tmp_path / "model"]).weights
    translated = model.translate_weights(stored).state_dict()
    assert translated.keys() != stored.catalog.tensors.keys()
    assert not model.load_state_dict(translated, strict=False).unexpected_keys
    expected = architecture.load(tmp_path / "model").state_dict()
    torch.testing.assert_close(model.pretrained.state_dict(), expected, rtol=0, atol=0)
    again = as_pretrained(TensorSource.of_state_dict(model.state_dict(), "model"), files_of(model, tmp_path))
    torch.testing.assert_close(again.state_dict(), stored.state_dict(), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("count", [1, 2])
def test_folder_of_bin_files_is_a_source_of_weights(tmp_path, count):
    state = {"a": torch.rand(2), "b": torch.rand(3)}
    if count == 1:
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        for key, value in state.items():
            torch.save({key: value}, tmp_path / f"pytorch_model-{key}.bin")
        index = {"weight_map": {key: f"pytorch_model-{key}.bin" for key in state}}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    torch.testing.assert_close(open_saved([tmp_path]).weights.state_dict(), state)


@pytest.mark.parametrize("index", [[], {"weight_map": ["a"]}, {"weight_map": {"a": 1}}])
def test_damaged_index_is_named(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(accel.ConfigurationError, match=r"index\.json: is damaged"):
        open_saved([tmp_path])


def test_added_tokens_get_rows_and_the_old_rows_stay(tmp_path):
    tokenizer = word_pieces()
    tokenizer.add_tokens([f"<{number}>" for number in range(30)])
    name = saved(tmp_path, "gpt2", "causal_lm", tokenizer)
    model = HuggingfaceModel(name, "causal_lm", dataset_reader=reader_of("text", name, sequence_length=8))
    rows = model.pretrained.get_input_embeddings().weight
    assert len(rows) == hf.AutoConfig.from_pretrained(files_of(model, tmp_path)).vocab_size == len(WORDS) + 30
    assert rows is model.pretrained.lm_head.weight
    assert torch.equal(rows[:VOCABULARY], hf.AutoModel.from_pretrained(name).wte.weight)


def test_weights_that_the_body_lacks_are_warned_of(tmp_path, caplog):
    HuggingfaceModel(saved(tmp_path, "qwen3", "causal_lm"), "causal_lm", config={"num_hidden_layers": 3})
    assert "no weights for model.layers.2" in caplog.text


def test_dry_run_builds_the_model_with_added_tokens_and_without_memory(tmp_path):
    tokenizer = word_pieces()
    tokenizer.add_tokens([f"<{number}>" for number in range(30)])
    name = saved(tmp_path, "mixtral", "causal_lm", tokenizer)
    reader = reader_of("text", name, sequence_length=8)
    with torch.device("meta"):
        model = HuggingfaceModel(name, "causal_lm", dataset_reader=reader)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert len(model.pretrained.lm_head.weight) == len(tokenizer)


def test_truncated_file_is_named(tmp_path):
    name = saved(tmp_path, "gpt2", "causal_lm")
    file = tmp_path / "model" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(accel.ConfigurationError, match=r"model\.safetensors: is truncated"):
        HuggingfaceModel(name, "causal_lm")


OWN_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel


class OwnConfig(GPT2Config):
    model_type = "own"


class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_own_code_runs_only_when_trusted_and_goes_with_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    name = saved(tmp_path, "gpt2", "causal_lm")
    (tmp_path / "model" / "own.py").write_text(OWN_CODE)
    path = tmp_path / "model" / "config.json"
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "own", "auto_map": classes}))
    with pytest.raises(accel.ConfigurationError, match="set `trust_remote_code` to true"):
        HuggingfaceModel(name, "causal_lm")
    for pretrained in (True, False):
        model = HuggingfaceModel(name, "causal_lm", pretrained=pretrained, trust_remote_code=True)
        assert type(model.pretrained).__name__ == "OwnModel"
        files = files_of(model, tmp_path / str(pretrained))
        assert (files / "own.py").read_text() == OWN_CODE
        assert json.loads((files / "config.json").read_text())["auto_map"] == classes
