"""What unset keys stand for on each kind of device, and for a run that began with other defaults."""

import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import accel
from accel.common import compilation, devices
from accel.migrations.runs import read_run
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from accel.run.trained import TrainedRun
from accel.testing.task import Reference
from accel.training.run_folder import RunFolder, RunRecord
from accel.training.settings import Defaults
from tests.support import ROOT, ROWS, assert_as_one_process, logged, make_config

MODERN = Defaults(use_amp=True, compile=True, matmul_precision="high", frozen_dtype="auto")


@pytest.fixture
def modern_gpu(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", devices.is_gpu)


def test_only_a_gpu_with_bfloat16_gets_it(modern_gpu, monkeypatch):
    assert Defaults.of(devices.GPU) == MODERN
    assert Defaults.of(devices.HOST).model_dump() == {
        "use_amp": False,
        "compile": False,
        "matmul_precision": None,
        "portable_dropout": True,
        "frozen_dtype": "float32",
    }
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: False)
    assert Defaults.of(devices.GPU) == Defaults(matmul_precision="high", frozen_dtype="auto")


def test_what_a_config_sets_is_kept():
    settings = accel.TrainerSettings(use_amp=False, portable_dropout=False).with_defaults(MODERN)
    assert (settings.use_amp, settings.portable_dropout, settings.compile) == (False, False, True)


@pytest.mark.parametrize("sample", ["v1/run", "v2", "v3"])
def test_a_run_of_an_earlier_release_gains_nothing_on_a_gpu(sample, modern_gpu, tmp_path):
    def defaults_on(device):
        folder = RunFolder(ROOT / "tests" / "fixtures" / sample)
        return read_run(folder, make_config(tmp_path), device).defaults_on(device)

    assert defaults_on(devices.GPU) == Defaults(matmul_precision="highest", portable_dropout=False)
    assert defaults_on(devices.HOST).portable_dropout == (sample == "v3")


def test_a_run_keeps_its_precision_when_it_moves(modern_gpu):
    from_gpu = RunFolder(ROOT / "tests" / "fixtures" / "v4").read_record()
    assert from_gpu.defaults_on(devices.GPU) == MODERN
    assert from_gpu.defaults_on(devices.HOST) == Defaults(use_amp=True, frozen_dtype="auto")
    from_cpu = RunRecord(global_batch_size=1, defaults=Defaults.of(devices.HOST))
    assert from_cpu.defaults_on(devices.GPU) == Defaults(matmul_precision="highest")


def test_a_resume_goes_by_the_stored_defaults(tmp_path, monkeypatch):
    """The run begins where bfloat16 is the default, and goes on where it isn't."""
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(Defaults, "of", lambda device: Defaults(use_amp=True))
        accel.train(make_config(tmp_path, max_steps=2), tmp_path / "moved")
    accel.train(make_config(tmp_path, max_steps=4), tmp_path / "moved", recover=True)
    accel.train(make_config(tmp_path, max_steps=4, use_amp=True), tmp_path / "asked")
    assert logged(tmp_path / "moved", "loss") == logged(tmp_path / "asked", "loss")
    # On a CPU, which may emulate bfloat16, its model is evaluated in float32.
    trained = TrainedRun.open(tmp_path / "moved").build(devices.HOST)
    trained.load_weights()
    assert trained.wrapped.options.amp_dtype is None


def test_verify_compares_in_full_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(Defaults, "of", lambda device: Defaults(use_amp=True, matmul_precision="high"))
    verification = accel.verify(make_config(tmp_path), steps=1)
    assert verification and verification.precision == "float32"


def test_frozen_weights_keep_the_types_of_their_file(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=19, **sizes)).save_pretrained(tmp_path)
    stored = {name: weight.bfloat16() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    stored["model.norm.weight"] = torch.rand(8)  # and its config says float32 for all
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})

    section = {"type": "huggingface", "model_name": str(tmp_path), "task": "causal_lm", "lora": {"r": 2}}
    model = accel.Model.from_config(section | {"frozen_dtype": "auto"}).pretrained
    frozen = {name.replace(".base_layer", ""): each for name, each in model.named_parameters() if "lora" not in name}
    torch.testing.assert_close(frozen, stored, atol=0, rtol=0)
    assert {weight.dtype for weight in accel.Model.from_config(section).parameters()} == {torch.float32}


def test_without_a_compiler_the_run_says_so_once_and_goes_on(tmp_path, monkeypatch, caplog):
    def missing(*args, **options):
        raise OSError("no C compiler\nand many more lines")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", missing)
    torch.compiler.reset()
    with caplog.at_level(logging.WARNING):
        accel.train(make_config(tmp_path, compile=True), tmp_path / "run")
    assert caplog.messages == ["Compiling failed (OSError: no C compiler), so the model runs eagerly."]
    assert_as_one_process(tmp_path / "run")


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_block_that_fails_to_compile_runs_eagerly(tmp_path, monkeypatch, caplog, recomputes):
    def fails_on_blocks(graph, inputs, **options):
        if len(inputs) > 1:
            raise NotImplementedError("no lowering")
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fails_on_blocks)
    monkeypatch.setattr(compilation, "_state", compilation._State())
    torch.compiler.reset()
    with caplog.at_level(logging.WARNING):
        accel.train(make_config(tmp_path, compile=True, activation_checkpointing=recomputes), tmp_path / "run")
    torch.compiler.reset()
    assert len(caplog.messages) == 1 and "NotImplementedError: no lowering" in caplog.text
    assert_as_one_process(tmp_path / "run", Reference().train(ROWS, 7, epochs=2))


def test_a_function_that_keeps_recompiling_is_reported_and_runs_eagerly(monkeypatch, caplog):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **options: graph.forward)
    monkeypatch.setattr(compilation, "_state", compilation._State())
    monkeypatch.setattr(compilation, "MOST_GRAPHS", 3)
    function = compilation.compiled(lambda values, name: values + len(name))
    with caplog.at_level(logging.WARNING):
        results = [int(function(torch.ones(()), "x" * length)) for length in range(6)]
    assert results == [1, 2, 3, 4, 5, 6]
    assert len(caplog.messages) == 1 and "more than 3 graphs" in caplog.text


def test_a_dry_run_plans_with_the_defaults_of_a_gpu_that_is_not_there(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("this machine has one")
    config = make_config(tmp_path, distributed={"device": "cuda"})
    lines = describe_plan(Config.load(config), 1, 1).splitlines()
    assert "Compute  bfloat16 autocast, compiled" in lines and lines[-1].startswith("Verdict  unknown")
