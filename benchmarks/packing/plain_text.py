"""Packing against `packing: false`, on text that gives it no padding and no prefix to leave out."""

from dataclasses import dataclass, replace
from functools import partial

import transformers

import accel
from accel.common import devices
from accel.testing import run_distributed
from benchmarks.harness import MAX_NORM, RATE, Accel, race, report
from benchmarks.packing.jobs import MODEL, TINY, save_small_model, tiny_model

SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


@dataclass(frozen=True)
class PlainText:
    """Rows of one length that share nothing, and whose tokens are all targets."""

    model_name: str
    rows: int
    length: int
    packing: str | bool = "auto"

    def config(self, accelerator="torch"):
        tokenizer = {"type": "huggingface", "model_name": self.model_name}
        model = {"type": "huggingface", "model_name": self.model_name, "task": "causal_lm", "packing": self.packing}
        trainer = {"optimizer": {"type": "adamw", "lr": RATE}, "grad_norm": MAX_NORM}
        return {
            "dataset_reader": {"type": "text", "tokenizer": tokenizer, "sequence_length": self.length},
            "train_data_path": "pydoc:train",
            "model": model,
            "data_loader": {"global_batch_size": self.rows, "batch_size": self.rows, "shuffle": True, "quiet": True},
            "trainer": trainer | {"enable_default_callbacks": False},
            "distributed": {"ddp_accelerator": accelerator, "device": "cpu"},
        }


def equal_rows(folder, is_tiny):
    work = PlainText(tiny_model(folder) if is_tiny else MODEL, rows=8, length=128)
    contenders = {"accel": Accel(work), "packing: false": Accel(replace(work, packing=False))}
    report("Rows of one length that share nothing, 4 x 128 tokens a rank", race(contenders, rounds=10, warm_up=1))


def memory(folder, is_tiny):
    work = PlainText(save_small_model(folder / "model", **TINY if is_tiny else SMALL), rows=8, length=512)
    print("\nPeak memory of one process, over two steps of 8 rows of 512 tokens with 49,152 words")
    peaks = {}
    for packing in (False, "auto"):
        # A process's peak never falls, so each needs its own.
        measure = partial(_peak_of_training, replace(work, packing=packing), folder / f"run-{packing}")
        [(idle, peak)] = run_distributed(measure, 1, time_limit=600, device="cpu")
        peaks[packing] = peak - idle
        share = peaks[packing] / peaks[False]
        print(f"  packing: {packing!s:<6}{peak - idle:>7,.0f} MB above {idle:,.0f} MB of libraries, {share:.2f}")


def _peak_of_training(work, folder, job):
    assert transformers.LlamaForCausalLM  # its modules are loaded on first use
    idle = devices.peak_memory(devices.HOST) / 2**20
    metrics = accel.train(work.config(), folder, {"trainer.max_steps": 2, "trainer.checkpointer": None})
    return idle, metrics["peak_worker_0_memory_MB"]
