"""What a GPU's defaults launch, keep and wait for. Nothing here reads a value, so the CUDA stand-in will do."""

import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel.common.devices import GPU
from accel.kernels.flex_attention import Flex
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from accel.training import rollouts
from benchmarks.gpu import contenders, jobs
from tests.gpu.support import needs_cuda, needs_stand_in
from tests.support import ROOT, make_config

pytestmark = [needs_cuda, pytest.mark.timeout(900)]

TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
MEMORY = {job.name: job for job in jobs.MEMORY}


@pytest.fixture(autouse=True)
def empty_device(caplog):
    yield
    contenders.release(GPU)
    assert [record.message for record in caplog.get_records("call") if record.levelname == "WARNING"] == []


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = Counter()

    def __torch_dispatch__(self, operation, classes, args=(), kwargs=None):
        self.types[operation._opname, getattr(args[0], "dtype", None) if args else None] += 1
        return operation(*args, **kwargs or {})

    def of(self, name):
        return {dtype for operation, dtype in self.types if operation == name}


@pytest.mark.parametrize("has_lora", [False, True])
def test_linear_layers_and_experts_multiply_in_bfloat16(has_lora):
    job = jobs.Job("mixture", jobs.MIXTURE_3B | TINY | {"num_key_value_heads": 2}, 4, 50, has_lora=has_lora)
    contenders.accel_trainer(job, GPU, operators := Operators(), compile=False)
    assert operators.of("mm") == operators.of("_grouped_mm") == {torch.bfloat16}


def test_an_encoder_gives_cudnn_no_shape_and_draws_no_mask_from_torch():
    job = replace(MEMORY["BERT, 2,048 ragged rows"], architecture=jobs.BERT | TINY, step_rows=16)
    contenders.accel_trainer(job, GPU, operators := Operators(), compile=False)
    names = {name for name, _ in operators.types}
    assert {"span_attention", "dropout_noise", "dropout_seeds"} <= names
    assert not [name for name in names if "scaled_dot_product" in name or name == "native_dropout"]


@needs_stand_in
def test_a_card_without_bfloat16_gets_none(tmp_path):
    config = make_config(tmp_path, distributed={"device": "cuda"})
    code = f"import tests.gpu.without_values, tests.support, accel; accel.train({config!r}, {str(tmp_path / 'run')!r})"
    settings = os.environ | {"STAND_IN_SM": "75", "STAND_IN_LOG": str(tmp_path / "log")}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=settings, check=True)
    launches = "".join(path.read_text() for path in tmp_path.glob("log.*"))
    assert "product cublasSgemm" in launches and not re.search("BFloat16|cublasGemmEx|triton_", launches)


@needs_stand_in
@pytest.mark.parametrize(("job", "most"), [(jobs.EQUAL_ROWS, 0.85), (jobs.CHATS, 0.5)], ids=["equal rows", "chats"])
def test_a_step_waits_once_and_asks_less_of_the_device_than_a_plain_loop(job, most):
    """The times are counted, and not measured."""
    from benchmarks.gpu.estimates import count

    job = replace(job, warm_up_steps=1, timed_steps=2)
    ours, plain = (count(contender, job) for contender in (contenders.accel_trainer, contenders.plain_loop))
    assert ours.waits == job.timed_steps
    assert ours.seconds["compiled"] > ours.seconds["elementwise"] and ours.seconds["attention"] > 0
    assert ours.seconds.total() <= most * plain.seconds.total()


@pytest.mark.parametrize(
    ("architecture", "options", "block_graphs"),
    [
        (jobs.LLAMA_1B | {"attention_dropout": 0.1}, {}, 1),
        (jobs.MIXTURE_3B, {}, 1),
        # The reference, the first block, whose input needs no gradient, and the others.
        (jobs.LLAMA_1B, {"task": "preference", "has_lora": True}, 3),
    ],
    ids=["dropout", "mixture", "DPO with LoRA"],
)
def test_all_blocks_and_ragged_batches_share_a_graph(architecture, options, block_graphs, monkeypatch):
    graphs = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graphs.append(graph) or graph)
    monkeypatch.setattr(Flex, "suits", lambda *_: False)
    small = architecture | TINY | {"num_hidden_layers": 5, "num_key_value_heads": 2}
    contenders.accel_trainer(
        replace(jobs.CHATS, architecture=small, step_rows=6, timed_steps=20, **options), GPU, nullcontext()
    )
    assert sum("span_attention" in graph.code for graph in graphs) == block_graphs
    assert len(graphs) <= block_graphs + 6  # the compiler's trial, two kernels for the head, three for the hash


@pytest.mark.parametrize(
    "name",
    [
        "1.1B, 64 chats",
        "1.1B, 8 rows of 16,384",
        "1.7B, 256 short chats, a prompt of 2,000",
        "a mixture of 3.6B, 32 rows of 2,048",
    ],
)
def test_the_peak_is_within_the_dry_runs_estimate(name, caplog):
    """`make estimates` runs all of the jobs."""
    from benchmarks.gpu.estimates import memory_of

    with caplog.at_level("INFO", "accel"):
        plan, estimate, peak, failures = memory_of(MEMORY[name])
    assert not failures and 0.7 * estimate <= peak <= estimate
    assert "Verdict  fits" in plan
    assert f"max_tokens is {re.search(r'rows and ([0-9,]+) tokens', plan)[1]}," in caplog.text


@needs_stand_in
@pytest.mark.parametrize(
    ("new_tokens", "settings"),
    [(32, {}), (64, {"activation_checkpointing": True, "compile": False, "no_grad": ["mlp|embed"]})],
    ids=["training sets the peak", "generation sets the peak"],
)
def test_a_grpo_step_is_within_its_estimate_and_seldom_waits(new_tokens, settings, monkeypatch):
    from benchmarks.gpu.estimates import memory_of
    from benchmarks.gpu.roofline import stand_in_counts

    waits = []
    generate = rollouts.generate

    def counted(*arguments, **options):
        before = stand_in_counts()[2]
        samples = generate(*arguments, **options)
        waits.append(stand_in_counts()[2] - before)
        return samples

    monkeypatch.setattr(rollouts, "generate", counted)
    job = replace(jobs.GRPO, new_tokens=new_tokens, step_rows=32, max_tokens=4096 if settings else None)
    plan, estimate, peak, failures = memory_of(job, **settings)
    assert "Verdict  fits" in plan and not failures and 0.7 * estimate <= peak <= estimate
    assert waits == [new_tokens // 8] * 3


def test_a_row_that_fits_no_other_way_turns_recomputation_on(caplog):
    from benchmarks.gpu.estimates import memory_of

    deep = replace(jobs.EQUAL_ROWS, architecture=jobs.LLAMA_1B | {"num_hidden_layers": 44}, step_rows=2, length=32768)
    with caplog.at_level("INFO", "accel"):
        plan, estimate, peak, failures = memory_of(deep)
    assert "with activation checkpointing" in plan and "activation_checkpointing is on" in caplog.text
    assert not failures and 0.7 * estimate <= peak <= estimate


def test_a_models_own_attention_with_dropout_holds_no_scores(tmp_path):
    (tmp_path / "text.txt").write_text("word " * 20_000)
    model = {"type": "transformer_lm", "hidden_size": 256, "num_layers": 2, "num_heads": 4, "dropout": 0.1}
    reader = accel.DatasetReader.from_config({"type": "text", "sequence_length": 32768})
    loader = accel.DataLoader(reader, tmp_path / "text.txt", accel.LoaderSettings(global_batch_size=1, batch_size=1))
    built = accel.Model.from_config(model | {"max_length": 32768}, dataset_reader=reader)
    accel.init_distributed(device="cuda")
    trainer = accel.GradientDescentTrainer(built, loader, tmp_path, accel.TrainerSettings(max_steps=1, compile=False))
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    assert torch.cuda.max_memory_allocated() < 32768**2 * 4  # which is one head's scores


def test_a_dry_run_says_what_would_fit(tmp_path):
    job = jobs.Job("8B", jobs.LLAMA_8B, 8, 2048, warm_up_steps=0, timed_steps=1)
    plan = describe_plan(Config.load(job.as_config(tmp_path, GPU)), 1, 1)
    verdict = plan.partition("Verdict  ")[2]
    assert verdict.startswith("does not fit")
    assert re.search(r"'torch_fsdp' on [24] ranks", verdict) and "model.lora" in verdict and "cpu_offload" in verdict
