"""What the jobs would cost an H100, with no GPU: `make estimates`, which runs this on the CUDA stand-in.

The times are estimates from counted bytes and operations. The peaks are those of torch's real allocator.
"""

import argparse
import random
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from unittest.mock import patch

import torch
import transformers

from accel.common import devices
from accel.decoding import decoder
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from benchmarks.gpu import contenders, jobs
from benchmarks.gpu.roofline import Roofline

GB = 2**30


@contextmanager
def random_samples():
    """Make up the tokens that are read back. The stand-in's are all alike, and would be packed as one shared prefix."""
    read_choices = decoder.read_choices
    generator = random.Random(0)

    def read(steps):
        return [[(generator.randrange(3, 1000), -1.0, 1.0) for _ in row] for row in read_choices(steps)]

    with patch.object(decoder, "read_choices", read):
        yield


def count(contender, job):
    roofline = Roofline()
    try:
        with random_samples():
            contender(job, devices.GPU, roofline)
    finally:
        contenders.release(devices.GPU)
    return roofline


def show_speed(job):
    job = replace(job, warm_up_steps=2, timed_steps=4 if job.is_ragged else 1)
    ways = {"accel": contenders.accel_trainer}
    if job.task == "causal_lm":
        ways["plain loop"] = contenders.plain_loop
        if job.is_ragged:
            ways["plain loop, sorted by length"] = partial(contenders.plain_loop, sort=True)
        ways[f"{list(ways)[-1]}, compiled"] = partial(contenders.plain_loop, sort=job.is_ragged, compile=True)

    print(job.name)
    steps = job.timed_steps
    ours = None
    for name, contender in ways.items():
        counted = count(contender, job)
        seconds = counted.seconds.total()
        ours = ours or seconds
        parts = ", ".join(f"{kind} {1e3 * each / steps:.0f}" for kind, each in sorted(counted.seconds.items()))
        print(
            f"  {name}: {1e3 * seconds / steps:.0f} ms ({parts}), accel takes {ours / seconds:.2f} of it; "
            f"{counted.launches / steps:,.0f} launches, {counted.waits / steps:.1f} waits, "
            f"{counted.nbytes / steps / 1e9:,.0f} GB moved, {counted.flops / steps / 1e12:.1f} TFLOP, "
            f"peak {counted.peak / GB:.1f} GB",
            flush=True,
        )


def memory_of(job, world_size=1, backend="torch", **settings):
    """The dry run's text and its figure, the peak of three steps, and how often the allocator ran out in the run."""
    job = replace(job, warm_up_steps=0, timed_steps=3)
    with tempfile.TemporaryDirectory() as folder:
        plan = describe_plan(Config.load(job.as_config(folder, devices.GPU, backend, **settings)), world_size, 1)
    estimate = int(re.search(r"([\d,]+) MB  \(chosen\)", plan)[1].replace(",", "")) * 2**20

    @contextmanager
    def from_first_step():
        torch.cuda.reset_peak_memory_stats()
        yield

    failures = torch.cuda.memory_stats().get("num_ooms", 0)
    try:
        with random_samples():
            contenders.accel_trainer(job, devices.GPU, from_first_step(), backend, **settings)
    finally:
        contenders.release(devices.GPU)
    return plan, estimate, torch.cuda.max_memory_allocated(), torch.cuda.memory_stats()["num_ooms"] - failures


def show_memory(job):
    plan, estimate, peak, failures = memory_of(job)
    limit, largest = re.search(r"rows and ([\d,]+) tokens.*microbatch of ([^\n]*)", plan, re.DOTALL).groups()
    print(
        f"{job.name}: max_tokens {limit}, a microbatch of {largest}; estimate {estimate / GB:.1f} GB, "
        f"peak {peak / GB:.1f} GB, or {peak / estimate:.2f}; out of memory {failures} times",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--job", default="", help="a regular expression for the jobs' names")
    arguments = parser.parse_args()
    for part, show, all_jobs in [("speed", show_speed, jobs.SPEED), ("memory", show_memory, jobs.MEMORY)]:
        for job in all_jobs:
            if arguments.only in (None, part) and re.search(arguments.job, job.name):
                # In a process of its own, since what one job leaves on the device would shrink the next one's plan.
                with ProcessPoolExecutor(1, get_context("spawn"), transformers.logging.set_verbosity_error) as process:
                    process.submit(show, job).result()


if __name__ == "__main__":
    main()
