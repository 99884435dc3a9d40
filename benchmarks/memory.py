"""Peak memory above an idle process, and the cost of saving: `python -m benchmarks.memory [--tiny] [CASE...]`."""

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
from accel.common.ranks import Ranks
from accel.common.storage.paths import local_path
from accel.testing import run_distributed
from benchmarks.harness import Workload, parse_command

LARGE = Workload(
    model={"hidden_size": 1024, "num_layers": 12, "num_heads": 16},
    reader={"sequence_length": 16},
    rows=16,
    batch_size=2,
)
MB = 2**20
RANKS = 4


def peak(job=None):
    return devices.peak_memory(devices.HOST) / MB


def train(folder, backend, is_tiny, **trainer):
    work = LARGE.tiny() if is_tiny else LARGE
    config = work.config(backend, enable_default_callbacks=False, **trainer)
    config["distributed"] |= {"num_processes": RANKS, "device": "cpu"}
    return accel.train(config, folder / "run", force=True)


def in_fresh_process(function):
    """A process's peak never falls, so each measurement needs its own."""
    [result] = run_distributed(function, 1, device="cpu")
    return result


def ranks(folder, is_tiny):
    print("\n150M parameters, AdamW, 4 ranks, two microbatches a step, three steps with saves")
    idle = max(run_distributed(peak, RANKS, device="cpu"))
    checkpointer = {"save_every_num_batches": 2, "keep_most_recent_by_count": 1}

    peaks = {}
    for name in ("torch", "fairscale_fsdp", "pipeline", "torch_fsdp"):
        backend = {"type": name, "num_stages": RANKS} if name == "pipeline" else name
        metrics = train(folder, backend, is_tiny, max_steps=3, checkpointer=checkpointer)
        peaks[name] = max(metrics[f"peak_worker_{rank}_memory_MB"] for rank in range(RANKS)) - idle
        print(f"  {name:<16}{peaks[name]:>7,.0f} MB  {peaks[name] / peaks['torch']:.2f} of DDP", flush=True)


def consolidation(folder, is_tiny):
    work = LARGE.tiny() if is_tiny else LARGE
    run_distributed(partial(_save_both_ways, folder, work), RANKS, time_limit=600, device="cpu")
    weights = sum(info.nbytes for info in open_saved([folder / "run"]).weights.catalog.tensors.values()) / MB
    print(f"\nConsolidating {weights:,.0f} MB of weights, five times each in turns")

    runs = {"accel": [], "dcp_to_torch_save": []}
    for _ in range(5):
        for name, results in runs.items():
            results.append(in_fresh_process(partial(_consolidate, folder, name)))

    for name, results in runs.items():
        seconds, memories = zip(*results, strict=True)
        times = f"{statistics.median(seconds):>5.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"  {name:<18}{times}  {max(memories):>5,.0f} MB, {max(memories) / weights:.2f} of the weights")


def _save_both_ways(folder, work, job):
    """The same sharded weights, and nothing else, in our format and in torch's."""
    backend = accel.TorchFsdpAccelerator()
    model = accel.Model.by_name("transformer_lm")(**work.model, ddp_accelerator=backend)
    model, wrapped = backend.wrap_model(model)
    write_checkpoint(folder / "run", wrapped.checkpoint_state(), Ranks())
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")


def _consolidate(folder, name, job):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    output = folder / ("out.safetensors" if name == "accel" else "out.pt")
    output.unlink(missing_ok=True)
    os.sync()  # or this run would pay for the last one's writes

    idle = peak()
    start = time.perf_counter()
    if name == "accel":
        consolidate(open_saved([folder / "run"]), output)
    else:
        dcp_to_torch_save(folder / "dcp", output)
    return time.perf_counter() - start, peak() - idle


@accel.TrainerCallback.register("pauses")
class Pauses(accel.TrainerCallback):
    """After each step, writes down the seconds that saves have taken so far."""

    def on_batch(self, trainer, is_primary, **kwargs):
        if is_primary:
            with open(Path(self.serialization_dir, "pauses"), "a") as file:
                print(trainer.clock.seconds["checkpoint"], file=file)


def saving(folder, is_tiny):
    print("\nHow long a save pauses training: torch_fsdp, 150M parameters, AdamW, 4 ranks")
    medians = {}
    for name, asynchronous in ("blocking", False), ("asynchronous", True):
        checkpointer = {"save_every_num_batches": 1, "asynchronous": asynchronous, "keep_most_recent_by_count": 1}
        train(folder / name, "torch_fsdp", is_tiny, max_steps=4, checkpointer=checkpointer, callbacks=["pauses"])

        totals = map(float, (folder / name / "run" / "pauses").read_text().split())
        pauses = [later - earlier for earlier, later in itertools.pairwise(totals)]
        medians[name] = statistics.median(pauses)
        listed = ", ".join(f"{pause:.2f} s" for pause in pauses)
        print(f"  {name:<14}{listed}", flush=True)
    print(f"  ratio of medians {medians['asynchronous'] / medians['blocking']:.2f}")


def loader(folder, is_tiny):
    print("\nThe loader over a whole shuffled epoch, tokenising included")
    text = local_path("pydoc:train").read_text() + "\n\n"
    for copies in (1,) if is_tiny else (25, 250):
        path = folder / f"corpus-{copies}.txt"
        path.write_text(text * copies)
        memory, rows = in_fresh_process(partial(_read_epoch, path))

        corpus = f"{path.stat().st_size / MB:>4.0f} MB of text, {rows:>7,} rows"
        print(f"  {corpus}: {memory:.1f} MB, of which the index is {rows * 16 / MB:.1f} MB")


def _read_epoch(path, job):
    def count_rows(location):
        reader = accel.DatasetReader.from_config({"type": "text", "sequence_length": 512})
        settings = accel.LoaderSettings(batch_size=64, shuffle=True, quiet=True)
        return sum(step.rows for step in accel.DataLoader(reader, location, settings).steps())

    os.environ["ACCEL_CACHE_DIR"] = str(path.parent / "cache")
    count_rows("pydoc:validation")  # what the first use imports is not the corpus's doing
    idle = peak()
    rows = count_rows(path)
    return peak() - idle, rows


def planning(folder, is_tiny):
    from transformers import LlamaConfig

    # The defaults are Llama's 7B.
    llama = LlamaConfig(num_hidden_layers=1) if is_tiny else LlamaConfig()
    llama.save_pretrained(folder / "llama")

    work = Workload(model={}, reader={"sequence_length": 2048}, rows=256, batch_size=4)
    config = work.config({"type": "pipeline", "memory_limit_gb": 72})
    config["model"] = {
        "type": "huggingface",
        "model_name": str(folder / "llama"),
        "task": "causal_lm",
        "pretrained": False,
    }
    (folder / "llama.json").write_text(json.dumps(config))

    arguments = [folder / "llama.json", "--world-size", "32", "--output", folder / "plan.json", "--estimate"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "accel", "partition", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    assert status == 0

    memory = usage.ru_maxrss / 1024
    print(f"\nPlanning a 7B Llama for 32 devices, start to finish: {seconds:.0f} s, {memory:,.0f} MB in all")


def main():
    cases = {function.__name__: function for function in (ranks, consolidation, saving, loader, planning)}
    command = parse_command(__doc__, cases)
    configure_logging(["warning"])
    torch.set_num_threads(1)
    for name in command.cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch), command.tiny)


if __name__ == "__main__":
    main()
