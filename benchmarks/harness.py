"""Timing several training loops in turns, in one run, so that the machine's drift hits all alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

import accel
from accel.data.order import Position
from accel.experiment.config import Config

MAX_NORM, RATE = 1.0, 1e-4


@dataclass(frozen=True)
class Workload:
    model: dict
    reader: dict
    rows: int
    """In a step, over all ranks."""
    batch_size: int

    def config(self, accelerator="torch", **trainer):
        return {
            "dataset_reader": {"type": "text", **self.reader},
            "train_data_path": "pydoc:train",
            "model": {"type": "transformer_lm", **self.model},
            "data_loader": {"global_batch_size": self.rows, "batch_size": self.batch_size, "shuffle": True},
            "trainer": {"optimizer": {"type": "adamw", "lr": RATE}, "grad_norm": MAX_NORM, **trainer},
            "distributed": {"ddp_accelerator": accelerator},
        }

    def build_model(self):
        experiment = Config.load(self.config()).parse()
        return experiment.build_model(experiment.build_reader(), accel.DdpAccelerator())

    def steps(self, bucketed=False):
        """Each step's rows, in the order that accel's loader gives them.

        `bucketed` sorts ten steps at a time by length.
        """
        experiment = Config.load(self.config()).parse()
        loader = experiment.training_loader(experiment.build_reader(), self.rows)
        steps = [
            [rows.instance(i) for i in range(self.rows)]
            for rows in loader.order.cycle(Position())
            if len(rows.lengths) == self.rows
        ]
        for start in range(0, len(steps), 10):
            pool = [row for step in steps[start : start + 10] for row in step]
            pool = sorted(pool, key=lambda row: len(row["tokens"])) if bucketed else pool
            yield from (pool[first : first + self.rows] for first in range(0, len(pool), self.rows))


def pad(rows):
    fills = {"tokens": 0, "labels": -100}
    return {
        key: torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row[key]) for row in rows], True, fill)
        for key, fill in fills.items()
    }


class Accel:
    """The real trainer, with its loader, logging and agreement between ranks, a step at a time."""

    def __init__(self, work, accelerator="torch"):
        job, experiment = accel.init_distributed(), Config.load(work.config(accelerator)).parse()
        backend, reader = experiment.build_accelerator(job.world_size, job.local_rank), experiment.build_reader()
        self._folder = tempfile.TemporaryDirectory()
        model, loader = experiment.build_model(reader, backend), experiment.training_loader(reader, work.rows)
        self.trainer = accel.GradientDescentTrainer(
            model, loader, self._folder.name, experiment.trainer, ddp_accelerator=backend
        )

    def step(self):
        before = self.trainer.progress.tokens
        self.trainer.settings = replace(self.trainer.settings, max_steps=self.trainer.progress.step + 1)
        self.trainer._train_epoch()
        return self.trainer.progress.tokens - before


def race(contenders, rounds, warm_up=2):
    """Each contender's `step()` returns the tokens that it trained on. Gives their (tokens, seconds) in each round."""
    results = {name: [] for name in contenders}
    for number in range(-warm_up, rounds):
        names = list(contenders)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            dist.barrier()
            start = time.perf_counter()
            tokens = contenders[name].step()
            dist.barrier()
            if number >= 0:
                results[name].append((tokens, time.perf_counter() - start))
    return results


def spread(ratios):
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f}x (quartiles {low:.2f} to {high:.2f})"


def report(title, results, subject="accel", unpaired=(), tokens=True):
    """Ratios are taken round by round; for those in `unpaired`, whose rows differ, over all rounds."""
    if dist.get_rank():
        return
    print(f"\n{title}")
    speed = {
        name: sum(count for count, _ in rounds) / sum(seconds for _, seconds in rounds)
        for name, rounds in results.items()
    }
    for name, rounds in results.items():
        line = f"  {name:<34}{statistics.median(s for _, s in rounds) * 1e3:>8.1f} ms"
        line += f" {speed[name]:>9,.0f} tokens/s" * tokens
        if name in unpaired:
            line += f"   {subject} is {speed[subject] / speed[name]:.2f}x"
        elif name != subject:
            line += (
                f"   {subject} is "
                f"{spread([theirs / ours for (_, theirs), (_, ours) in zip(rounds, results[subject], strict=True)])}"
            )
        print(line, flush=True)


def on_two_ranks(module):
    """Start `module` again under torchrun, unless it already is; then join the group, with one thread a rank."""
    if "RANK" not in os.environ:
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
            "-m",
            module,
            *sys.argv[1:],
        ]
        sys.exit(subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False).returncode)
    accel.init_distributed(device="cpu")
