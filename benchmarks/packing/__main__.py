"""Fine-tuning against TRL, and against `packing: false`: `python -m benchmarks.packing [--tiny] [CASE...]`."""

import gc
import logging
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.distributed as dist
import transformers

import accel
from accel.common import devices
from accel.testing import run_distributed
from benchmarks.harness import MAX_NORM, RATE, Accel, is_a_rank, on_two_ranks, parse_command, race, report
from benchmarks.packing import peer
from benchmarks.packing.jobs import MODEL, WARM_UP_STEPS, Job, save_small_model
from benchmarks.packing.limit import limit

SHORT = Job("chat, a system prompt of 6 words", "causal_lm", rows=16, system_words=6)
LONG = Job("chat, a system prompt of 190 words", "causal_lm", rows=16, system_words=190)
PAIRS = Job("DPO, prompts 60 words longer", "preference", rows=8, system_words=6, more_prompt_words=60)
ROUNDS = 3
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def tiny_model(folder):
    """Collective. transformers saves on the first rank alone."""
    names = [save_small_model(folder / "model", **TINY)]
    dist.broadcast_object_list(names)
    return names[0]


def against_trl(job, folder, is_tiny):
    """TRL runs one step in each way of batching. Its best way then takes turns with accel, on the same steps."""
    if is_tiny:
        job = replace(job, model_name=tiny_model(folder))
    job = job.written_to(folder / "records.jsonl", ROUNDS)
    steps = job.steps()
    say(f"\n{job.title}: {job.rows} rows a step")

    tried = {}
    for batching in peer.batchings(job):
        [tried[batching]] = peer.train(job, steps[: WARM_UP_STEPS + 1], batching)
        say(f"  TRL, {batching.name:<34}{tried[batching].seconds:>6.2f} s")
        gc.collect()
    choice = [min(tried, key=lambda batching: tried[batching].seconds)]
    dist.broadcast_object_list(choice)

    ours = Accel(job)
    own_seconds = []

    def take_turn():
        dist.barrier()
        start = time.perf_counter()
        ours.step()
        dist.barrier()
        own_seconds.append(time.perf_counter() - start)

    theirs = peer.train(job, steps, choice[0], take_turn)
    if dist.get_rank() == 0:
        _report_rounds(job, choice[0], steps[WARM_UP_STEPS:], theirs, own_seconds[WARM_UP_STEPS:], ours)


def _report_rounds(job, batching, steps, theirs, own_seconds, ours):
    own_losses = ours.losses()[WARM_UP_STEPS:]
    limits = [limit(job.model_name, step, timed.tokens) for step, timed in zip(steps, theirs, strict=True)]
    for timed, seconds, loss, most in zip(theirs, own_seconds, own_losses, limits, strict=True):
        times = f"TRL {timed.seconds:.2f} s, accel {seconds:.2f} s: {timed.seconds / seconds:.2f}x of {most:.2f}x"
        print(f"  {times}; losses {timed.loss:.4f} and {loss:.4f}")
    ratio = sum(timed.seconds for timed in theirs) / sum(own_seconds)
    print(f"  accel is {ratio:.2f}x TRL with {batching.name}; counting tokens gives {statistics.mean(limits):.2f}x")
    print("  accel's step, warm-up included:", ours.describe_step("compute", "communication", "optimizer"), flush=True)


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


ON_TWO_RANKS = {
    "short": partial(against_trl, SHORT),
    "long": partial(against_trl, LONG),
    "dpo": partial(against_trl, PAIRS),
    "short_lora": partial(against_trl, SHORT.with_lora()),
    "long_lora": partial(against_trl, LONG.with_lora()),
    "dpo_lora": partial(against_trl, PAIRS.with_lora()),
    "equal_rows": equal_rows,
}


def main():
    command = parse_command(__doc__, [*ON_TWO_RANKS, "memory"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("trl").setLevel(logging.ERROR)

    if "memory" in command.cases and not is_a_rank():
        with tempfile.TemporaryDirectory() as folder:
            memory(Path(folder), command.tiny)
    for name in filter(ON_TWO_RANKS.__contains__, command.cases):
        on_two_ranks("benchmarks.packing")
        with tempfile.TemporaryDirectory() as folder:
            ON_TWO_RANKS[name](Path(folder), command.tiny)
        gc.collect()


if __name__ == "__main__":
    main()
