"""Modes, torch's switches and the figures of metrics.json."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel.common.flops import FlopsPerToken, peak_flops
from accel.data.microbatches import running_keys
from accel.testing.task import Reference, TiedModel
from accel.training.prepare import Modes
from tests.support import BACKENDS, ROWS, assert_as_one_process, make_config


@accel.Model.register("with_teacher")
class WithTeacher(TiedModel):
    """Its first block is frozen and in evaluation mode, so its dropout must do nothing."""

    def __init__(self):
        super().__init__()
        self.blocks[0].dropout.p = 0.5
        self.blocks[0].requires_grad_(False).eval()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_part_stays_in_evaluation_mode(tmp_path, backend):
    config = make_config(tmp_path, backend, 2, model={"type": "with_teacher"})
    accel.train(config | {"validation_data_path": config["train_data_path"]}, tmp_path / "run")
    assert_as_one_process(tmp_path / "run", Reference(frozen=[r"blocks\.0\."]).train(ROWS, 7, epochs=2))


@accel.Model.register("checking_keys")
class CheckingKeys(TiedModel):
    """Without shuffling, a key's place is the row's in the file."""

    def forward(self, tokens, labels):
        keys = running_keys()
        for key, row in zip(keys, tokens.tolist(), strict=bool(keys)):
            assert [token for token in row if token] == ROWS[key.place]["tokens"]
        output = super().forward(tokens, labels)
        output["counts"]["keyed"] = len(keys)
        return output

    def summarize(self, counts):
        return counts


def test_an_example_keeps_its_key_into_the_forward_pass(tmp_path):
    config = make_config(tmp_path, "torch", 2, model={"type": "checking_keys"}, num_epochs=1)
    assert accel.train(config, tmp_path / "run")["training_keyed"] == len(ROWS)


def test_only_parts_that_were_meant_to_stay_do():
    def pretrained():
        return nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval()

    parts = {"tuned": pretrained(), "teacher": pretrained().requires_grad_(False), "norm": nn.BatchNorm1d(2).eval()}
    model = nn.ModuleDict(parts)
    modes = Modes(model)
    modes.train(model.eval())
    assert [name for name, module in model.named_modules() if module.training] == ["", "tuned", "tuned.0", "tuned.1"]


@accel.TrainerCallback.register("switches")
class Switches(accel.TrainerCallback):
    seen = set()

    def on_batch(self, *args, **kwargs):
        self.seen.add((torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()))


def test_torchs_switches_hold_for_the_run_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    config = make_config(tmp_path, matmul_precision="high", deterministic=True, callbacks=["switches"], max_steps=2)
    metrics = accel.train(config, tmp_path / "run")
    assert Switches.seen == {("high", True)}
    assert torch.get_float32_matmul_precision() == "highest" and not torch.are_deterministic_algorithms_enabled()
    weights_multiplied = 3 * 2 * 10 * 13 + 10 * 19
    assert metrics["flops_per_second"] == pytest.approx(6 * weights_multiplied * metrics["tokens_per_second"])
    assert metrics["peak_flops_share"] is None


def test_arithmetic_is_what_torch_counts():
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=4, attn_implementation="eager")
    )
    tokens = torch.ones(3, 40, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    # The rotary angles, which are left out, are a product too.
    assert FlopsPerToken.of(model).flops(120, rows=3) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_peaks_go_by_the_name_that_the_driver_gives():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA L40S", "NVIDIA L40", "EPYC"]
    assert [peak_flops(name) for name in names] == [989e12, 756e12, 312e12, 362e12, None, None]
