"""What a large labelled file costs each rank: `python -m benchmarks.corpora [--rows N] [--ranks N] [--tokenizer NAME]`.

A start is all that a run does with its data before its first step: the digest, the labels, the loader and that step.
Each is measured in new processes, with a cache that is empty at first.
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

from accel.common import devices
from accel.common.ranks import Ranks
from accel.common.storage.paths import local_path
from accel.data.order import Position
from accel.run.config import Config
from accel.testing import run_distributed
from accel.training.data_fingerprints import fingerprint_on_all_nodes

MB = 2**20
STEP_ROWS = 64
STEPS_FOR_MEMORY = 300
HOURS_TO_WAIT = 3


def write_corpus(path, rows):
    """Each row has 8 to 40 words of English, and one of four labels."""
    words = local_path("pydoc:train").read_text().split()
    generator = random.Random(0)
    with open(path, "w") as file:
        for number in range(rows):
            start = generator.randrange(len(words))
            text = " ".join([str(number), *words[start : start + generator.randint(7, 39)]])
            file.write(json.dumps({"text": text, "label": generator.choice("abcd")}) + "\n")


def start(path, tokenizer, first_step, is_stream, job):
    """This rank's seconds until it has `first_step`, and its peak MB above idle after some more steps."""
    config = {
        "dataset_reader": {"type": "labelled_text", "tokenizer": tokenizer},
        "train_data_path": str(path),
        "model": "text_classifier",
        "data_loader": {"global_batch_size": STEP_ROWS, "shuffle": True, "streaming": is_stream, "quiet": True},
        "trainer": {"optimizer": "adam"},
    }
    experiment = Config.load(config).parse()
    experiment.dataset_reader.build()  # importing transformers is no cost of the data
    ranks = Ranks()
    ranks.barrier()
    idle = devices.peak_memory(devices.HOST)

    began = time.perf_counter()
    fingerprint_on_all_nodes({"train": str(path)}, job, path.with_name("run"))
    loader = experiment.training_loader(experiment.build_reader(None, ranks), STEP_ROWS, ranks)
    loader.distribute(job.rank, job.world_size)
    steps = loader.steps(Position(0, first_step), first_step)
    next(steps)
    seconds = time.perf_counter() - began

    for _ in itertools.islice(steps, STEPS_FOR_MEMORY):
        pass
    return seconds, (devices.peak_memory(devices.HOST) - idle) / MB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hugging Face model's (default: bytes)")
    arguments = parser.parse_args()
    tokenizer = {"type": "huggingface", "model_name": arguments.tokenizer} if arguments.tokenizer else "bytes"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["ACCEL_CACHE_DIR"] = str(folder / "cache")
        path = folder / "train.jsonl"
        write_corpus(path, arguments.rows)
        print(f"{arguments.rows:,} labelled rows, {path.stat().st_size / MB:,.0f} MB, on {arguments.ranks} ranks")
        print(f"{'':<44}{'seconds':>9}{'MB a rank':>11}")

        def measure(title, first_step=0, is_stream=False):
            on_rank = partial(start, path, tokenizer, first_step, is_stream)
            results = run_distributed(on_rank, arguments.ranks, time_limit=3600 * HOURS_TO_WAIT, device="cpu")
            seconds, megabytes = map(max, zip(*results, strict=True))
            print(f"{title:<44}{seconds:>9.2f}{megabytes:>11.0f}", flush=True)

        measure("first start")
        measure("second start")
        last_step = (arguments.rows - 1) // STEP_ROWS
        measure(f"a shuffled stream, from row {last_step * STEP_ROWS:,}", last_step, is_stream=True)
        cached = sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file())
        with open(path, "a") as file:
            file.write(json.dumps({"text": "one more", "label": "a"}) + "\n")
        measure("a start after a row was added")
        print(f"The cache takes {cached / MB:,.0f} MB.")


if __name__ == "__main__":
    main()
