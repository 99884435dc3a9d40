"""Tuned gradient splits between two hosts: `tests/rigs/two-hosts --rate 1gbit python -m benchmarks.splits`, as root.

It also prints the scaling that the cost model predicts from the tuned timings.
"""

import os
import tempfile

import torch
import torch.distributed as dist

import accel
from accel.common.ranks import Ranks
from accel.costs.network import Link
from accel.costs.splits import best_splits, finish_time
from accel.run.config import Config
from accel.run.tune import tune
from accel.tools.doctor import examine
from benchmarks import loops
from benchmarks.harness import Accel, Workload, parse_command, race, report

WORK = Workload(
    model={"hidden_size": 384, "num_layers": 4, "num_heads": 6},
    reader={"sequence_length": 128},
    rows=8,
    batch_size=4,
)


def predict_scaling(entry):
    alone = entry.forward_seconds + entry.gradients[-1].ready
    print(f"\nPredicted share of linear scaling ({alone * 1e3:.0f} ms of compute a step), on 8, 64 and 512 devices")
    for gbit, latency in (1, 100e-6), (10, 50e-6), (100, 5e-6):
        link = Link(bandwidth=gbit * 1e9 / 8, latency=latency, source="")
        shares = [f"{alone / predict_step(entry, link, world_size):.0%}" for world_size in (8, 64, 512)]
        print(f"  {gbit:>3} Gbit/s, {latency * 1e6:>3.0f} us: {'  '.join(shares)}")


def predict_step(entry, link, world_size):
    splits = best_splits(entry.gradients, link, world_size)
    return entry.forward_seconds + finish_time(entry.gradients, splits, link, world_size)


def main(work, bank):
    os.environ.update(RANK=os.environ["NODE_RANK"], WORLD_SIZE="2", OMP_NUM_THREADS="1", TUNE_BANK_PATH=bank)
    job = accel.init_distributed(device="cpu")

    # Built while the bank is empty, or it would take the tuned splits too.
    untuned = Accel(work)
    examine(should_calibrate=True, job=job)
    entry = tune(Config.load(work.config()), world_size=2) if job.rank == 0 else None
    Ranks().barrier()

    contenders = {
        "accel": Accel(work),
        "accel, DDP's default buckets": untuned,
        "stock DDP, default buckets": loops.StockDdp(work),
    }
    for size in (0.25, 1, 4):
        contenders[f"accel, bucket_cap_mb {size}"] = Accel(work, {"bucket_cap_mb": size})
    contenders["stock DDP, bucket_cap_mb 1"] = loops.StockDdp(work, bucket_cap_mb=1)
    report("7M parameters, 4 x 128 tokens a rank, two hosts; 'accel' has tuned splits", race(contenders, rounds=20))

    if entry:
        print(f"  link {entry.link}; splits {entry.split_indices}")
        predict_scaling(entry)
    dist.barrier()


if __name__ == "__main__":
    command = parse_command(__doc__)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main(WORK.tiny() if command.tiny else WORK, folder)
