"""Fine-tuning against TRL, and against `packing: false`: `python -m benchmarks.packing [--tiny] [CASE...]`."""

import gc
import logging
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist
import transformers

from benchmarks.harness import Accel, is_a_rank, on_two_ranks, parse_command
from benchmarks.packing import peer
from benchmarks.packing.jobs import WARM_UP_STEPS, Job, tiny_model
from benchmarks.packing.limit import limit
from benchmarks.packing.plain_text import equal_rows, memory

SHORT = Job("chat, a system prompt of 6 words", "causal_lm", rows=16, system_words=6)
LONG = Job("chat, a system prompt of 190 words", "causal_lm", rows=16, system_words=190)
PAIRS = Job("DPO, prompts 60 words longer", "preference", rows=8, system_words=6, more_prompt_words=60)
ROUNDS = 3


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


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
