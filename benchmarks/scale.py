"""What must not grow faster than the job: `python -m benchmarks.scale`. The manifest has a benchmark of its own."""

import statistics
import time

import numpy as np

import accel
from accel.data.dealing import Dealer


class Rows(accel.DatasetReader):
    def __init__(self, lengths):
        super().__init__()
        self.lengths = lengths

    def read(self, path):
        return ({"tokens": np.ones(length, dtype=np.int64)} for length in self.lengths)


def ragged_lengths(count):
    return np.random.RandomState(0).lognormal(4.5, 1, count).clip(1, 2048).astype(int).tolist()


def seconds_to_deal(dealer, lengths):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        dealer.deal(lengths)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def dealing():
    print("Dealing ragged rows: the slowest of 1, 8 and 512 ranks, with and without batch_size and lockstep")
    for count in (1024, 4096, 16384, 65536):
        dealers = [
            Dealer(ranks, batch_size, lockstep=lockstep)
            for ranks in (1, 8, 512)
            for batch_size in (8, count)
            for lockstep in (False, True)
        ]
        slowest = max(seconds_to_deal(dealer, ragged_lengths(count)) for dealer in dealers)
        print(f"  {count:>6,} rows  {slowest * 1e3:>6.1f} ms")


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
    start_up()
