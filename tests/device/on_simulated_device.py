"""For a process of its own, since the simulated device stays installed. Prints what the trainer did, as JSON."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import transformers

import accel
from accel.testing import run_distributed
from accel.testing.bench import Bench
from accel.testing.simulated_device import counting_reads
from accel.testing.task import Reference, make_rows
from tests.support import TWO_RANK_LAYOUTS

STEPS = 4


class Watcher(accel.TrainerCallback):
    def __init__(self, reads):
        self.reads = reads
        self.reads_by_step = []
        self.shapes = []

    def on_batch(self, trainer, batch_inputs, **kwargs):
        self.reads_by_step.append(self.reads.copy())
        self.reads.clear()
        self.shapes.append([list(batch["tokens"].shape) for batch in batch_inputs])


def watch(folder, job):
    rows = make_rows(0, lengths=[3 + 17 * number % 90 for number in range(8 * STEPS)])
    reference = Reference(max_norm=0.5).train(rows, 8)
    runs = {name: (layout, {}) for name, layout in (TWO_RANK_LAYOUTS | {"auto": "auto"}).items()}
    runs["float16"] = ("torch_fsdp", {"use_amp": True, "amp_dtype": "float16"})
    seen = {}
    for name, (backend, settings) in runs.items():
        bench = Bench(backend, job, Path(folder, name))
        bench.folder.mkdir(exist_ok=True)
        with counting_reads() as reads:
            watcher = Watcher(reads)
            loader = {"global_batch_size": 8, "batch_size": 8}
            trainer = bench.trainer(rows, loader=loader, grad_norm=0.5, callbacks=[watcher], **settings)
            trainer.train()
        if not settings:
            bench.expect_trained_as(trainer, reference)
        # The first step's reads are mixed with those of starting up.
        seen[name] = {"reads": watcher.reads_by_step[1:], "shapes": watcher.shapes, "faults": bench.faults}
    seen["llama"] = watch_llama(Bench("torch_fsdp", job, Path(folder, "llama")), rows)
    return seen


def watch_llama(bench, rows):
    """The main job: a Hugging Face decoder, in mixed precision, on ragged rows."""
    folder = bench.folder / f"model-{bench.job.rank}"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaConfig(vocab_size=19, **sizes).save_pretrained(folder)
    section = {"type": "huggingface", "model_name": str(folder), "task": "causal_lm", "pretrained": False}
    with counting_reads() as reads:
        watcher = Watcher(reads)
        model = accel.Model.from_config(section)
        bench.trainer(rows, model=model, loader={"global_batch_size": 8}, use_amp=True, callbacks=[watcher]).train()
    return {"reads": watcher.reads_by_step[1:]}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        json.dump(run_distributed(partial(watch, scratch), 2, time_limit=400, device="sim"), sys.stdout)
