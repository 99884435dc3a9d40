"""What frozen weights cost on disk and in memory, on SmolLM2-135M-Instruct: `python -m benchmarks.adapters`."""

import tempfile
from pathlib import Path

import accel
from accel.checkpoint.consolidate import consolidate
from accel.checkpoint.reader import list_checkpoints
from accel.checkpoint.sources import open_saved
from accel.common.logs import configure_logging

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 2
MB = 10**6


def train(run, processes, model, trainer):
    tokenizer = {"type": "huggingface", "model_name": MODEL}
    config = {
        "dataset_reader": {"type": "text", "sequence_length": 32, "tokenizer": tokenizer},
        "train_data_path": "pydoc:validation",
        "model": {"type": "huggingface", "model_name": MODEL, "task": "causal_lm", **model},
        "data_loader": {"global_batch_size": RANKS, "quiet": True},
        "trainer": {"optimizer": {"type": "adamw", "lr": 1e-3}, "enable_default_callbacks": False, **trainer},
        "distributed": {"num_processes": processes, "ddp_accelerator": "torch", "device": "cpu"},
    }
    return accel.train(config, run)


def train_lora(run, frozen_dtype):
    """Returns a rank's peak memory, in MB. The ranks are new processes, so no earlier run's peak counts."""
    model = {"lora": {"r": 16, "alpha": 32}, "frozen_dtype": frozen_dtype}
    metrics = train(run, RANKS, model, {"max_steps": 1})
    peak = max(metrics[f"peak_worker_{rank}_memory_MB"] for rank in range(RANKS))
    return peak * 2**20 / MB


def sizes_by_inode(folder):
    statuses = [path.stat() for path in folder.iterdir()]
    return {status.st_ino: status.st_size for status in statuses}


def show(label, megabytes, remark=""):
    print(f"  {label:<44}{megabytes:>9,.1f} MB  {remark}".rstrip(), flush=True)


def lora(folder):
    print(f"\nLoRA of rank 16 on all linear layers, AdamW, {RANKS} ranks of `torch`, one short step and a save")
    wide = train_lora(folder / "float32", "float32")
    narrow = train_lora(folder / "bfloat16", "bfloat16")
    show("a rank's peak memory, with torch's own", wide)
    show("the same with frozen_dtype bfloat16", narrow, f"{narrow / wide:.2f} of it")

    run = folder / "float32"
    saved = open_saved([run])
    consolidate(saved, folder / "adapter", adapter_only=True)
    adapter = (folder / "adapter" / "adapter_model.safetensors").stat().st_size
    checkpoint = sum(sizes_by_inode(saved.checkpoint.folder).values())
    best = (run / "best.safetensors").stat().st_size
    show("the whole model in float32", saved.weights.catalog.nbytes / MB)
    show("the adapter, as peft loads it", adapter / MB)
    show("a checkpoint, with AdamW's state", checkpoint / MB, f"{checkpoint / adapter:.2f} times the adapter")
    show("best.safetensors", best / MB, f"{best / adapter:.2f} times the adapter")


def no_grad(folder):
    print("\n`no_grad` on all but the last block, AdamW, one process, a save after each of two steps")
    trainer = {
        "no_grad": [r"^(?!.*layers\.29\.)"],
        "max_steps": 2,
        "checkpointer": {"save_every_num_batches": 1},
    }
    train(folder / "no_grad", 1, {}, trainer)
    first, second = map(sizes_by_inode, list_checkpoints(folder / "no_grad" / "checkpoints"))
    new = sum(size for inode, size in second.items() if inode not in first)
    show("written by the first save", sum(first.values()) / MB)
    show("written by the second save", new / MB, f"its folder holds {sum(second.values()) / MB:,.1f} MB")


if __name__ == "__main__":
    configure_logging(["warning"])
    print(MODEL)
    for case in (lora, no_grad):
        with tempfile.TemporaryDirectory() as scratch:
            case(Path(scratch))
