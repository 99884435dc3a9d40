"""Peak memory above an idle process, and the cost of saving: `python -m benchmarks.memory [CASE...]`."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import accel
from accel.checkpoint.consolidate import consolidate
from accel.checkpoint.sources import open_saved
from accel.checkpoint.writer import write_checkpoint
from accel.common import devices
from accel.common.logs import configure_logging
from accel.common.paths import local_path
from accel.common.ranks import Ranks
from accel.testing import run_distributed
from benchmarks.harness import Workload

LARGE = Workload(
    {"hidden_size": 1024, "num_layers": 12, "num_heads": 16}, {"sequence_length": 16}, rows=16, batch_size=2
)
MB = 2**20


def peak(job=None):
    return devices.peak_memory(devices.HOST) / MB


def train(folder, backend, work=LARGE, **trainer):
    config = work.config(backend, enable_default_callbacks=False, **trainer)
    config["distributed"] |= {"num_processes": 4, "device": "cpu"}
    return accel.train(config, folder / "run", force=True)


def ranks(folder):
    idle, peaks = max(run_distributed(peak, 4, device="cpu")), {}
    print("\n150M parameters, AdamW, 4 ranks, two microbatches a step, three steps with saves")
    for backend in ("torch", "fairscale_fsdp", "pipeline", "torch_fsdp"):
        config = {"type": backend, "num_stages": 4} if backend == "pipeline" else backend
        metrics = train(
            folder, config, max_steps=3, checkpointer={"save_every_num_batches": 2, "keep_most_recent_by_count": 1}
        )
        peaks[backend] = max(metrics[f"peak_worker_{rank}_memory_MB"] for rank in range(4)) - idle
        print(f"  {backend:<16}{peaks[backend]:>7,.0f} MB  {peaks[backend] / peaks['torch']:.2f} of DDP", flush=True)


def consolidation(folder):
    run_distributed(partial(_save_both_ways, folder), 4, time_limit=600, device="cpu")
    weights = sum(info.nbytes for info in open_saved([folder / "run"]).weights.catalog.tensors.values()) / MB
    print(f"\nConsolidating {weights:,.0f} MB of weights, five times each in turns")
    runs = [
        {
            name: run_distributed(partial(_consolidate, folder, name), 1, device="cpu")[0]
            for name in ("accel", "dcp_to_torch_save")
        }
        for _ in range(5)
    ]
    for name in runs[0]:
        seconds, memory = sorted(run[name][0] for run in runs), max(run[name][1] for run in runs)
        print(
            f"  {name:<18}{seconds[2]:>5.2f} s ({seconds[0]:.2f} to {seconds[-1]:.2f})  {memory:>5,.0f} MB, "
            f"{memory / weights:.2f} of the weights"
        )


def _save_both_ways(folder, job):
    """The same sharded weights, and nothing else, in our format and in torch's."""
    backend = accel.TorchFsdpAccelerator()
    model, wrapped = backend.wrap_model(accel.Model.by_name("transformer_lm")(**LARGE.model, ddp_accelerator=backend))
    write_checkpoint(folder / "run", wrapped.checkpoint_state(), Ranks())
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")


def _consolidate(folder, name, job):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    output = folder / ("out.safetensors" if name == "accel" else "out.pt")
    output.unlink(missing_ok=True)
    os.sync()
    idle, start = peak(), time.perf_counter()
    consolidate(open_saved([folder / "run"]), output) if name == "accel" else dcp_to_torch_save(folder / "dcp", output)
    return time.perf_counter() - start, peak() - idle


@accel.TrainerCallback.register("pauses")
class Pauses(accel.TrainerCallback):
    def on_batch(self, trainer, is_primary, **kwargs):
        if is_primary:
            with open(Path(self.serialization_dir, "pauses"), "a") as file:
                print(trainer.clock.seconds["checkpoint"], file=file)


def saving(folder):
    print("\nHow long a save pauses training: torch_fsdp, 150M parameters, AdamW, 4 ranks")
    medians = []
    for asynchronous in (False, True):
        checkpointer = {"save_every_num_batches": 1, "asynchronous": asynchronous, "keep_most_recent_by_count": 1}
        train(folder, "torch_fsdp", max_steps=4, checkpointer=checkpointer, callbacks=["pauses"])
        totals = list(map(float, (folder / "run" / "pauses").read_text().split()))
        pauses = [later - earlier for earlier, later in itertools.pairwise(totals)]
        medians.append(statistics.median(pauses))
        print(
            f"  {'asynchronous' if asynchronous else 'blocking':<14}" + ", ".join(f"{pause:.2f} s" for pause in pauses),
            flush=True,
        )
    print(f"  ratio of medians {medians[1] / medians[0]:.2f}")


def loader(folder):
    print("\nThe loader over a whole shuffled epoch, tokenising included")
    text = local_path("pydoc:train").read_text() + "\n\n"
    for copies in (25, 250):
        (path := folder / f"corpus-{copies}.txt").write_text(text * copies)
        memory, rows = run_distributed(partial(_read_epoch, path), 1, device="cpu")[0]
        print(
            f"  {path.stat().st_size / MB:>4.0f} MB of text, {rows:>7,} rows: {memory:.1f} MB, "
            f"of which the index is {rows * 16 / MB:.1f} MB"
        )


def _read_epoch(path, job):
    def read(location):
        reader = accel.DatasetReader.from_config({"type": "text", "sequence_length": 512})
        return sum(
            step.rows
            for step in accel.DataLoader(
                reader, location, accel.LoaderSettings(batch_size=64, shuffle=True, quiet=True)
            ).steps()
        )

    os.environ["ACCEL_CACHE_DIR"] = str(path.parent / "cache")
    read("pydoc:validation")
    idle = peak()
    rows = read(path)
    return peak() - idle, rows


def planning(folder):
    from transformers import LlamaConfig

    LlamaConfig().save_pretrained(folder / "llama")  # the defaults are Llama's 7B
    config = Workload({}, {"sequence_length": 2048}, rows=256, batch_size=4).config(
        {"type": "pipeline", "memory_limit_gb": 72}
    )
    config["model"] = {
        "type": "huggingface",
        "model_name": str(folder / "llama"),
        "task": "causal_lm",
        "pretrained": False,
    }
    (folder / "llama.json").write_text(json.dumps(config))
    command = [
        sys.executable,
        "-m",
        "accel",
        "partition",
        folder / "llama.json",
        "--world-size",
        "32",
        "--output",
        folder / "plan.json",
    ]
    start, process = (
        time.perf_counter(),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(
        f"\nPlanning a 7B Llama for 32 devices, start to finish: {time.perf_counter() - start:.0f} s, "
        f"{usage.ru_maxrss / 1024:,.0f} MB in all"
    )


if __name__ == "__main__":
    configure_logging(["warning"])
    torch.set_num_threads(1)
    cases = {function.__name__: function for function in (ranks, consolidation, saving, loader, planning)}
    for case in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[case](Path(scratch))
