"""Timing several training loops in turns, in one run, so that the machine's drift hits all alike."""

import argparse
import json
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
from accel.run.config import Config

MAX_NORM = 1.0
RATE = 1e-4

_STEPS_A_BUCKET = 10


@dataclass(frozen=True)
class Workload:
    model: dict
    reader: dict
    rows: int
    """In a step, over all ranks."""
    batch_size: int

    def tiny(self):
        """The same kind of work at a size that shows only whether a benchmark still runs."""
        length = min(self.reader["sequence_length"], 32)
        model = self.model | {"hidden_size": 16, "num_layers": 4, "num_heads": 2}
        return replace(self, model=model, reader=self.reader | {"sequence_length": length})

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
        """Each step's rows, in the order that accel's loader gives them; or with some steps sorted by length."""
        experiment = Config.load(self.config()).parse()
        loader = experiment.training_loader(experiment.build_reader(), self.rows)
        full_steps = [step for step in loader.order.cycle(Position()) if len(step.lengths) == self.rows]
        rows = [step.instance(index) for step in full_steps for index in range(self.rows)]

        for pool in runs_of(rows, _STEPS_A_BUCKET * self.rows):
            if bucketed:
                pool.sort(key=lambda row: len(row["tokens"]))
            yield from runs_of(pool, self.rows)


def runs_of(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def pad(rows):
    def padded(key, fill):
        columns = [torch.as_tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(columns, batch_first=True, padding_value=fill)  # (rows, length)

    return {"tokens": padded("tokens", 0), "labels": padded("labels", -100)}


class Accel:
    """The real trainer, with its loader, logging and agreement between ranks, a step at a time."""

    def __init__(self, work, accelerator="torch"):
        job = accel.init_distributed()
        experiment = Config.load(work.config(accelerator)).parse()
        backend = experiment.build_accelerator(job.world_size, job.local_rank)
        reader = experiment.build_reader()
        model = experiment.build_model(reader, backend)
        loader = experiment.training_loader(reader, work.rows)

        self._folder = tempfile.TemporaryDirectory()
        self.trainer = accel.GradientDescentTrainer(
            model, loader, self._folder.name, experiment.trainer, ddp_accelerator=backend
        )

    def step(self):
        before = self.trainer.progress.tokens
        self.trainer.settings = replace(self.trainer.settings, max_steps=self.trainer.progress.step + 1)
        with self.trainer._numerics():
            self.trainer._train_epoch()
        return self.trainer.progress.tokens - before

    def losses(self):
        """Of each step so far. Only the first rank has them."""
        return [json.loads(line)["loss"] for line in self.trainer.folder.steps.read_text().splitlines()]

    def describe_step(self, *parts):
        """Where an average step's time went."""
        seconds = self.trainer.clock.seconds
        steps = self.trainer.progress.step
        return ", ".join(f"{part} {seconds[part] / steps * 1e3:.0f} ms" for part in parts)


def race(contenders, rounds, warm_up=2):
    """Each contender's `step()` returns the tokens that it trained on. Gives their (tokens, seconds) in each round."""
    results = {name: [] for name in contenders}
    for number in range(-warm_up, rounds):
        # Each round starts with the next contender, so that none always follows the same one.
        names = list(contenders)
        first = number % len(names)
        for name in names[first:] + names[:first]:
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
    ours = results[subject]
    for name, rounds in results.items():
        line = f"  {name:<34}{median_seconds(rounds) * 1e3:>8.1f} ms"
        if tokens:
            line += f" {_speed(rounds):>9,.0f} tokens/s"
        if name in unpaired:
            line += f"   {subject} is {_speed(ours) / _speed(rounds):.2f}x"
        elif name != subject:
            ratios = [theirs / own for (_, theirs), (_, own) in zip(rounds, ours, strict=True)]
            line += f"   {subject} is {spread(ratios)}"
        print(line, flush=True)


def median_seconds(rounds):
    return statistics.median(seconds for _, seconds in rounds)


def _speed(rounds):
    return sum(tokens for tokens, _ in rounds) / sum(seconds for _, seconds in rounds)


def parse_command(description, cases=()):
    """Gives `cases`, the chosen names or else all, and `tiny`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="shrink the work, to check only that the benchmark runs")
    if not cases:
        return parser.parse_args()

    parser.add_argument("cases", nargs="*", default=list(cases), metavar="CASE", help=", ".join(cases))
    command = parser.parse_args()
    if unknown := [name for name in command.cases if name not in cases]:
        parser.error(f"no case is named '{unknown[0]}'. Choose from: {', '.join(cases)}.")
    return command


def is_a_rank():
    return "RANK" in os.environ


def on_two_ranks(module):
    """Start `module` again under torchrun, unless it already is; then join the group, with one thread a rank."""
    if not is_a_rank():
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run([*torchrun, "-m", module, *sys.argv[1:]], env=environment, check=False)
        sys.exit(done.returncode)
    accel.init_distributed(device="cpu")
