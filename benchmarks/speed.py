"""accel against other loops on two processes: `python -m benchmarks.speed [--tiny] [CASE...]`."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from accel.parallel.data_parallel.shared_memory import SharedMemoryReducer
from benchmarks import loops
from benchmarks.harness import Accel, Workload, median_seconds, on_two_ranks, parse_command, race, report

FIXED = Workload(
    model={"hidden_size": 512, "num_layers": 6, "num_heads": 8, "vocab_size": 2048},
    reader={"sequence_length": 128},
    rows=4,
    batch_size=2,
)
RAGGED = Workload(
    model={"hidden_size": 256, "num_layers": 4},
    reader={"sequence_length": 512, "mode": "paragraphs"},
    rows=64,
    batch_size=8,
)
STAGED = Workload(
    model={"hidden_size": 256, "num_layers": 8, "tie_embeddings": False},
    reader={"sequence_length": 128},
    rows=32,
    batch_size=4,
)


def rivals(work):
    return {
        "accel": Accel(work),
        "stock DDP": loops.StockDdp(work),
        "Accelerate": loops.Accelerate(work),
        "Fabric": loops.Fabric(work),
        "DDP, fused AdamW, bucket views": loops.StockDdp(work, tuned=True),
    }


def fixed(work):
    contenders = rivals(work)
    contenders["accel, shared_memory off"] = Accel(work, {"shared_memory": False})
    contenders["accel, shard_optimizer"] = Accel(work, {"shard_optimizer": True})
    contenders["forward and backward alone"] = loops.PassesAlone(work)
    report("20M parameters, 2 x 128 tokens a rank", race(contenders, rounds=20))
    if dist.get_rank() == 0:
        print("  accel's step:", contenders["accel"].describe_step("data", "compute", "communication", "optimizer"))


def ragged(work):
    bucketed = "DDP, length-bucketed sampler"
    contenders = rivals(work)
    contenders[bucketed] = loops.StockDdp(work, bucketed=True)
    results = race(contenders, rounds=8, warm_up=1)
    report("Ragged paragraphs, 64 a step, at most 8 a microbatch", results, unpaired=[bucketed])


def sharded(name, bare_loop, work):
    contenders = {"accel": Accel(work, name), "bare loop": bare_loop(work)}
    if name == "fairscale_fsdp":
        contenders["bare loop, no bucket"] = bare_loop(work, bucket_cap_mb=0)
    results = race(contenders, rounds=20)
    report(f"{name}, 20M parameters, 2 x 128 tokens a rank", results)


def pipeline(work):
    backend = {"type": "pipeline", "num_microbatches": 8}
    ours = Accel(work, backend)
    contenders = {"accel": ours, "one process, one thread": loops.Alone(work)}
    contenders["half the passes on each core"] = loops.PassesAlone(work)
    for schedule in ("1f1b", "interleaved_1f1b", "zero_bubble", "interleaved_zero_bubble"):
        contenders[f"accel, {schedule}"] = Accel(work, backend | {"schedule": schedule})
    for schedule in loops.HandSplit.RANKS:
        contenders[f"hand-split, {schedule}"] = loops.HandSplit(work, schedule)
    results = race(contenders, rounds=20, warm_up=1)
    report("2 stages, 8 microbatches of 4 x 128 tokens, 6M parameters", results)

    print(f"  rank {dist.get_rank()}'s step: {ours.describe_step('compute', 'communication', 'optimizer')}", flush=True)
    if dist.get_rank() == 0:
        deployment = ours.trainer.wrapped.deployment
        predicted = deployment.predicted_seconds
        measured = median_seconds(results["accel"])
        error = predicted / measured - 1
        print(f"  chose {deployment.schedule}; predicted {predicted * 1e3:.0f} ms, {error:+.0%} from the measured")


def all_reduce(work):
    """It has no model, so it takes no notice of `work`."""
    reducer = SharedMemoryReducer.connect()
    tensor = torch.zeros(8 << 20)
    repeats = 5

    def repeated(reduce):
        for _ in range(repeats):
            reduce(tensor)
        return repeats

    contenders = {
        "accel": SimpleNamespace(step=partial(repeated, reducer.average)),
        "Gloo": SimpleNamespace(step=partial(repeated, dist.all_reduce)),
    }
    results = race(contenders, rounds=20)
    of_one_call = {name: [(1, seconds / repeats) for _, seconds in rounds] for name, rounds in results.items()}
    report("All-reduce of 32 MB", of_one_call, tokens=False)


CASES = {
    "fixed": (fixed, FIXED),
    "ragged": (ragged, RAGGED),
    "torch_fsdp": (partial(sharded, "torch_fsdp", loops.BareTorchFsdp), FIXED),
    "fairscale_fsdp": (partial(sharded, "fairscale_fsdp", loops.BareFairScale), FIXED),
    "pipeline": (pipeline, STAGED),
    "all_reduce": (all_reduce, FIXED),
}


def main():
    command = parse_command(__doc__, CASES)
    on_two_ranks("benchmarks.speed")
    for name in command.cases:
        case, work = CASES[name]
        case(work.tiny() if command.tiny else work)


if __name__ == "__main__":
    main()
