"""Runs with a GPU's defaults on two ranks of the CUDA stand-in, over torch's own NCCL process group."""

import json
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import transformers

import accel
from accel.testing import run_distributed
from accel.testing.task import make_rows
from tests.gpu.support import nccl_calls, needs_stand_in, rank_logs, sections, waits
from tests.support import ACCEL, ROOT, TWO_RANK_LAYOUTS, environment, logged, write_rows

pytestmark = [needs_stand_in, pytest.mark.timeout(1500)]

LAYOUTS = TWO_RANK_LAYOUTS | {"auto": "auto"}
STEPS = 5


def on_two_gpus(folder, *command):
    settings = environment(STAND_IN_DEVICES="2", STAND_IN_LOG=str(folder / "log"))
    done = subprocess.run(list(map(str, command)), cwd=ROOT, env=settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def train_each(folder, job):
    from tests.gpu.without_values import mark

    failures = {}
    for name, backend in LAYOUTS.items():
        config = {
            "dataset_reader": "rows",
            "train_data_path": str(folder / "rows.jsonl"),
            "model": {"type": "huggingface", "model_name": str(folder), "task": "causal_lm", "pretrained": False},
            "data_loader": {"global_batch_size": 8, "max_tokens": 512},
            "trainer": {"optimizer": "adamw", "grad_norm": 1.0, "max_steps": STEPS},
            "distributed": {"ddp_accelerator": backend},
        }
        try:
            accel.train(config, folder / name)
        except Exception:
            failures[name] = traceback.format_exc()
        mark(f"run {name}")
    return failures


def main():
    by_rank = run_distributed(partial(train_each, Path(sys.argv[1])), 2, time_limit=1400, timeout=600, device="cuda")
    print(json.dumps(by_rank[1] | by_rank[0]))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes).save_pretrained(folder)
    write_rows(folder / "rows.jsonl", make_rows(0, lengths=[20 + 37 * row % 200 for row in range(8 * STEPS)]))
    done = on_two_gpus(folder, sys.executable, "-c", f"from {__name__} import main; main()", folder)
    logs = [sections(lines, "run ") for lines in rank_logs(folder)]
    return folder, json.loads(done.stdout.splitlines()[-1]), logs


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_ranks_make_the_same_nccl_calls(runs, name):
    folder, failures, logs = runs
    assert name not in failures, failures[name]
    first, second = (nccl_calls(log[name]) for log in logs)
    assert first and first == second
    assert logged(folder / name, "step") == list(range(1, STEPS + 1))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_step_is_compiled_and_waits_once(runs, name):
    folder, _, logs = runs
    assert "WARNING" not in (folder / name / "out.log").read_text()
    for log in logs:
        last = sections(log[name], "step ")[str(STEPS)]
        assert waits(last) == 1
        assert any("triton_" in line for line in last)


@pytest.mark.pretrained
def test_the_readmes_recipe(tmp_path):
    run = tmp_path / "run"
    plugin = ["--include-package", "tests.gpu.without_values"]
    on_two_gpus(tmp_path, *ACCEL, "train", "configs/recipes/chat_lora.jsonnet", "-s", run, *plugin)
    assert logged(run, "step") == list(range(1, 33)) and (run / "best.safetensors").exists()
    assert "WARNING" not in (run / "out.log").read_text()

    logs = rank_logs(tmp_path)
    assert len(logs) == 2 and nccl_calls(logs[0]) == nccl_calls(logs[1])
    for log in logs:
        steps = sections(log, "step ")
        # The first epoch compiles, and an epoch's first step follows a checkpoint.
        for number in (number for number in range(5, 33) if number % 4 != 1):
            lines = steps[str(number)]
            assert waits(lines) == 1, number
            assert sum("triton_tem" in line for line in lines) >= 3 * 30  # FlexAttention, for the system prompt
            in_float32 = sum(line.startswith("product cublasSgemm") for line in lines)
            assert in_float32 <= 1 < sum(line.startswith("product cublasGemmEx") for line in lines)  # rotary angles
