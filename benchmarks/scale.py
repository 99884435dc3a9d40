"""What must not grow faster than the job: `python -m benchmarks.scale`. The manifest has a benchmark of its own."""

import statistics
import time
from functools import partial

import numpy as np

import accel
from accel.data.batching.costs import Packing
from accel.data.batching.padded import BatchPartitioner
from accel.data.batching.partition import MicrobatchPlanner


class Rows(accel.DatasetReader):
    def __init__(self, lengths):
        super().__init__()
        self.lengths = lengths

    def read(self, path):
        return ({"tokens": np.ones(length, dtype=np.int64)} for length in self.lengths)


def ragged_lengths(count):
    return np.random.RandomState(0).lognormal(4.5, 1, count).clip(1, 2048).astype(int).tolist()


def median_seconds(function):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def dealing():
    print("Dealing ragged rows: the slowest of 1, 8 and 512 ranks, with and without batch_size and lockstep")
    for count in (1024, 4096, 16384, 65536):
        dealers = [
            BatchPartitioner(ranks, batch_size, lockstep=lockstep)
            for ranks in (1, 8, 512)
            for batch_size in (8, count)
            for lockstep in (False, True)
        ]
        slowest = max(median_seconds(partial(dealer.partition, ragged_lengths(count))) for dealer in dealers)
        print(f"  {count:>6,} rows  {slowest * 1e3:>6.1f} ms")


def packed_dealing():
    print("A rank's deal of 16,384 ragged rows that are joined and begin with one of 16 prompts, 8,192 tokens a pass")
    draws = np.random.RandomState(0)
    prompts = draws.randint(1000, size=(16, 200))
    texts = [np.concatenate([prompts[draws.randint(16)], draws.randint(1000, size=n)]) for n in ragged_lengths(16384)]
    lengths = list(map(len, texts))
    packing = Packing(joins_rows=True, shares_prefixes=True, chunks_head=True)

    def read(row):
        return {"tokens": texts[row], "labels": texts[row]}

    for ranks in (1, 8, 512):
        hands = MicrobatchPlanner(
            BatchPartitioner(ranks, len(texts), max_tokens=8192), Rows(lengths), packing, head_share=0.2
        )
        seconds = median_seconds(partial(hands.partition, 0, lengths, read))
        print(f"  {ranks:>3} ranks  {seconds * 1e3:>6.1f} ms")


def start_up():
    print("The batch that a rank runs at start-up, with batch_size unset and 256 rows in a step")
    for name, lengths in ("rows of 500", [500] * 1024), ("ragged rows", ragged_lengths(1024)):
        loader = accel.DataLoader(Rows(lengths), __file__, accel.LoaderSettings(global_batch_size=256, quiet=True))
        for ranks in (1, 16):
            rows, length = next(loader.samples(ranks))["tokens"].shape
            share = statistics.mean(lengths) * 256 / ranks
            print(f"  {name}, {ranks:>2} ranks: {rows} x {length} tokens, {rows * length / share:.2f} of a rank's step")


if __name__ == "__main__":
    dealing()
    packed_dealing()
    start_up()
