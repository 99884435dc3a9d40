"""A LoRA run stores only what trains, names its base, and exports as peft would."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import accel
from accel.checkpoint import tensors
from accel.training.run_folder import RunFolder
from accel.training.stored_weights import load_best_weights
from tests.models.tuning import LORA, PairsReader, save_models
from tests.support import BACKENDS, assert_same_bits, flip_bit, logged, placement, weights

TOKENS = torch.tensor([[5, 9, 7, 12, 6]])
NORM = "pretrained.model.norm.weight"

accel.DatasetReader.register("stored_pairs")(PairsReader)


@accel.TrainerCallback.register("touch_base")
class TouchBase(accel.TrainerCallback):
    """After step 2, changes a weight of the base, or deletes the base's `file`."""

    only_reports = True

    def __init__(self, serialization_dir: str, file: str | None = None):
        super().__init__(serialization_dir)
        self.file = file

    def on_batch(self, trainer, **kwargs):
        if trainer.progress.step == 2 and self.file:
            shutil.move(self.file, f"{self.file}.away")
        elif trainer.progress.step == 2:
            trainer.model.get_parameter(NORM).data.fill_(2.0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def base(models, tmp_path):
    return shutil.copytree(models / "llama", tmp_path / "base")


def config_for(base, backend="torch", processes=1, task="causal_lm", model=None, **trainer):
    """One epoch is three steps."""
    optimizer = {"type": "sgd", "lr": 0.3, "momentum": 0.5}
    return {
        "dataset_reader": {"type": "stored_pairs", "task": task},
        "train_data_path": __file__,
        "model": {"type": "huggingface", "model_name": str(base), "task": task, "lora": LORA, "dropout": 0.0}
        | (model or {}),
        "data_loader": {"global_batch_size": 5, "batch_size": 2},
        "trainer": {"optimizer": optimizer, "num_epochs": 1, "enable_default_callbacks": False, **trainer},
        "distributed": {"num_processes": processes, "ddp_accelerator": backend, **placement(processes)},
    }


def stored_names(checkpoint):
    """Of the weights in all files of a checkpoint."""
    names = {name for path in checkpoint.glob("*.safetensors") for name in load_file(path)}
    return {name.removeprefix("model/") for name in names if name.startswith("model/")}


def last_checkpoint(run):
    return max((run / "checkpoints").iterdir())


def best_model(config, run):
    model = accel.Model.from_config(config["model"]).eval()
    load_best_weights(RunFolder(run), model, accel.DdpWrappedModel(model))
    return model


def save_variant(models, folder, variant):
    """Bases whose files don't hold the tensors just as the model does."""
    if variant in ("llama", "gpt2"):
        return models / variant
    model = hf.AutoModelForCausalLM.from_pretrained(models / "gpt2")
    if variant == "bare body":
        model.transformer.save_pretrained(folder)
    elif variant == "half, in shards":
        model.bfloat16().save_pretrained(folder, max_shard_size="5KB")
    elif variant == "pickled":
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = hf.MixtralConfig(vocab_size=24, num_hidden_layers=1, num_local_experts=3, **sizes)
        hf.MixtralForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("variant", ["llama", "gpt2", "bare body", "half, in shards", "pickled", "fused experts"])
def test_only_the_adapter_is_stored_and_both_exports_compute_the_same(models, tmp_path, cli, monkeypatch, variant):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 100)  # so that a merge's chunks end in the middle of rows
    base = save_variant(models, tmp_path / "base", variant)
    run = tmp_path / "run"
    lora = LORA | ({"target_modules": ["q_proj", "v_proj"]} if variant == "fused experts" else {})
    config = config_for(base, model={"lora": lora})
    accel.train(config, run)

    best = set(load_file(run / "best.safetensors"))
    assert best == stored_names(last_checkpoint(run))
    assert best and all(".lora_" in name for name in best)

    assert cli("consolidate", run, "--output", tmp_path / "merged")[0] == 0
    assert cli("consolidate", run, "--output", tmp_path / "adapter", "--adapter", "--best")[0] == 0
    plain = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    untrained = plain(TOKENS).logits
    adapted = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter")
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")

    expected = best_model(config, run)(tokens=TOKENS)["logits"]
    assert not torch.allclose(untrained, expected, atol=1e-4)
    torch.testing.assert_close(adapted(TOKENS).logits, expected)
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())


def test_a_base_held_in_half_precision_is_merged_in_float32(base, tmp_path, cli):
    run = tmp_path / "run"
    config = config_for(base, model={"frozen_dtype": "bfloat16"})
    accel.train(config, run)
    assert all(".lora_" in name for name in stored_names(last_checkpoint(run)))

    cli("consolidate", run, "--output", tmp_path / "merged")
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, best_model(config, run)(tokens=TOKENS)["logits"])


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_changed_base_is_refused_everywhere_and_nothing_is_lost(base, tmp_path, cli, file):
    run = tmp_path / "run"
    accel.train(config_for(base, max_steps=2), run)
    original = (base / file).read_bytes()
    if file == "config.json":
        (base / file).write_text(json.dumps(json.loads(original) | {"rms_norm_eps": 0.5}))
    else:
        flip_bit(base / file)

    actions = [
        lambda: accel.train(config_for(base), run, recover=True),
        lambda: accel.train(config_for(base, initial_weights=str(run)), tmp_path / "next"),
        lambda: accel.train(config_for(base, model={"lora": None}, initial_weights=str(run)), tmp_path / "plain"),
        lambda: best_model(config_for(base), run),
    ]
    for action in actions:
        with pytest.raises(accel.ConfigurationError, match=f"its base model, .*base, has changed: {file}"):
            action()
    for words in (["consolidate", run, "--output", tmp_path / "out"], ["inspect", run, "--verify"]):
        status, _, message = cli(*words)
        assert status == 2
        assert f"has changed: {file}" in message
    assert not (tmp_path / "out").exists()
    assert json.loads((run / "huggingface" / "config.json").read_text())["rms_norm_eps"] != 0.5

    (base / file).write_bytes(original)
    accel.train(config_for(base), run, recover=True)
    accel.train(config_for(base), tmp_path / "whole")
    assert_same_bits(run, tmp_path / "whole")


def test_a_moved_base_is_missed_and_can_be_named(base, tmp_path, cli):
    run = tmp_path / "run"
    accel.train(config_for(base, max_steps=2), run)
    moved = base.rename(tmp_path / "moved")

    status, _, message = cli("consolidate", run, "--output", tmp_path / "out")
    assert status == 2
    assert f"{base}, is missing" in message
    shown = cli("inspect", run)[1]
    assert "left to the base  20 tensors" in shown
    assert str(base) in shown

    assert cli("consolidate", run, "--output", tmp_path / "out", "--base", moved)[0] == 0
    accel.train(config_for(moved), run, recover=True)
    assert logged(run, "step") == [1, 2, 3]
    assert cli("inspect", run, "--verify")[0] == 0


def test_a_changed_weight_of_the_base_is_stored_and_rules_out_a_bare_adapter(base, tmp_path, cli):
    run = tmp_path / "run"
    accel.train(config_for(base, callbacks=["touch_base"], max_steps=2), run)
    accel.train(config_for(base), run, recover=True)
    assert [name for name in stored_names(last_checkpoint(run)) if ".lora_" not in name] == [NORM]
    for location in (run, run / "best.safetensors"):
        assert weights(location)[NORM].unique().tolist() == [2.0]

    status, _, message = cli("consolidate", run, "--output", tmp_path / "out", "--adapter")
    assert status == 2
    assert f"other values of {NORM}" in message


def test_a_base_that_goes_during_the_run_costs_nothing(base, tmp_path, caplog):
    accel.train(config_for(base), tmp_path / "whole")
    expected = weights(tmp_path / "whole")
    remover = {"type": "touch_base", "file": str(base / "model.safetensors")}
    accel.train(config_for(base, callbacks=[remover]), tmp_path / "run")
    assert "has changed or gone" in caplog.text
    torch.testing.assert_close(weights(tmp_path / "run"), expected, atol=0, rtol=0)


def test_an_adapter_starts_a_run_with_or_without_lora(base, tmp_path, cli):
    run = tmp_path / "run"
    accel.train(config_for(base), run)
    accel.train(config_for(base, initial_weights=str(run / "best.safetensors"), max_steps=1), tmp_path / "lora")
    accel.train(config_for(base, model={"lora": None}, initial_weights=str(run), max_steps=1), tmp_path / "full")
    assert logged(tmp_path / "lora", "loss") == pytest.approx(logged(tmp_path / "full", "loss"), abs=1e-5)
    assert logged(tmp_path / "lora", "loss")[0] < logged(run, "loss")[0] - 0.01


def test_a_reference_is_in_the_checkpoint_and_in_no_export(base, tmp_path, cli):
    run = tmp_path / "run"
    config = config_for(base, task="preference", model={"lora": None})
    accel.train(config, run)
    assert all(name.startswith("pretrained.") for name in load_file(run / "best.safetensors"))
    torch.testing.assert_close(best_model(config, run).state_dict(), weights(run))

    shutil.rmtree(base)
    assert cli("inspect", run, "--verify")[0] == 0
    for options in ([], ["--best"]):
        assert cli("consolidate", run, "--output", tmp_path / "out.safetensors", *options)[0] == 0
        assert all(name.startswith("pretrained.") for name in load_file(tmp_path / "out.safetensors"))


def test_exports_that_make_no_sense_are_refused(models, tmp_path, cli):
    accel.train(config_for(models / "llama", model={"lora": None}, max_steps=1), tmp_path / "full")
    cli("consolidate", tmp_path / "full", "--output", tmp_path / "base")
    accel.train(config_for(tmp_path / "base", max_steps=1), tmp_path / "run")
    refusals = {
        "was not trained with `model.lora`": ["full", "out", "--adapter"],
        "peft loads a folder": ["run", "out.safetensors", "--adapter"],
        "Add --adapter": ["run", "out", "--optimizer"],
        "takes one run's folder": ["run/checkpoints/step-00000001", "out", "--best"],
        "one of the sources, and would be lost": ["run", "base"],
    }
    for cause, (source, output, *options) in refusals.items():
        status, _, message = cli("consolidate", tmp_path / source, "--output", tmp_path / output, *options)
        assert status == 2
        assert cause in message


@pytest.mark.slow
def test_an_adapter_resumes_on_every_backend(base, tmp_path):
    run = tmp_path / "run"
    accel.train(config_for(base, num_epochs=3, max_steps=len(BACKENDS)), tmp_path / "whole")
    for step, backend in enumerate(reversed(BACKENDS), 1):
        checkpointer = {"asynchronous": step % 2 == 1}
        accel.train(
            config_for(base, backend, 2, num_epochs=3, max_steps=step, checkpointer=checkpointer), run, recover=True
        )
        assert all(".lora_" in name for name in stored_names(last_checkpoint(run)))
    torch.testing.assert_close(weights(run), weights(tmp_path / "whole"), atol=1e-5, rtol=1e-5)
