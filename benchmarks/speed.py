"""accel against other loops on two processes: `python -m benchmarks.speed [CASE...]`."""

import statistics
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from accel.parallel.ddp.shared_memory import SharedMemoryReducer
from benchmarks import loops
from benchmarks.harness import Accel, Workload, on_two_ranks, race, report

FIXED = Workload(
    {"hidden_size": 512, "num_layers": 6, "num_heads": 8, "vocab_size": 2048}, {"sequence_length": 128}, 4, 2
)
RAGGED = Workload({"hidden_size": 256, "num_layers": 4}, {"sequence_length": 512, "mode": "paragraphs"}, 64, 8)
STAGED = Workload({"hidden_size": 256, "num_layers": 8, "tie_embeddings": False}, {"sequence_length": 128}, 32, 4)


def rivals(work):
    return {
        "accel": Accel(work),
        "stock DDP": loops.StockDdp(work),
        "Accelerate": loops.Accelerate(work),
        "Fabric": loops.Fabric(work),
        "DDP, fused AdamW, bucket views": loops.StockDdp(work, tuned=True),
    }


def fixed():
    contenders = rivals(FIXED) | {"accel, shared_memory off": Accel(FIXED, {"shared_memory": False})}
    contenders["accel, shard_optimizer"] = Accel(FIXED, {"shard_optimizer": True})
    contenders["forward and backward alone"] = loops.PassesAlone(FIXED)
    report("20M parameters, 2 x 128 tokens a rank", race(contenders, rounds=20))
    trainer = contenders["accel"].trainer
    if dist.get_rank() == 0:
        parts = ("data", "compute", "communication", "optimizer")
        print(
            "  accel's step:",
            ", ".join(f"{part} {trainer.clock.seconds[part] / trainer.progress.step * 1e3:.0f} ms" for part in parts),
        )


def ragged():
    bucketed = "DDP, length-bucketed sampler"
    results = race(rivals(RAGGED) | {bucketed: loops.StockDdp(RAGGED, bucketed=True)}, rounds=8, warm_up=1)
    report("Ragged paragraphs, 64 a step, at most 8 a microbatch", results, unpaired=[bucketed])


def sharded(name, bare):
    results = race({"accel": Accel(FIXED, name), "bare loop": bare(FIXED)}, rounds=20)
    report(f"{name}, 20M parameters, 2 x 128 tokens a rank", results)


def pipeline():
    ours = Accel(STAGED, {"type": "pipeline", "num_microbatches": 8})
    contenders = {
        "accel": ours,
        "one process, one thread": loops.Alone(STAGED),
        "hand-split pipeline": loops.HandSplit(STAGED),
        "accel, interleaved_1f1b": Accel(
            STAGED, {"type": "pipeline", "num_microbatches": 8, "schedule": "interleaved_1f1b"}
        ),
        "accel, cut at the middle block": Accel(
            STAGED, {"type": "pipeline", "num_microbatches": 8, "split_points": ["blocks.4"]}
        ),
    }
    results = race(contenders, rounds=12, warm_up=1)
    report("2 stages, 8 microbatches of 4 x 128 tokens, 6M parameters", results)
    predicted = ours.trainer.wrapped.deployment.predicted_seconds
    measured = statistics.median(seconds for _, seconds in results["accel"])
    seconds, steps = ours.trainer.clock.seconds, ours.trainer.progress.step
    parts = ", ".join(
        f"{part} {seconds[part] / steps * 1e3:.0f} ms" for part in ("compute", "communication", "optimizer")
    )
    print(f"  rank {dist.get_rank()}'s step: {parts}", flush=True)
    if dist.get_rank() == 0:
        print(f"  predicted {predicted * 1e3:.0f} ms, {predicted / measured - 1:+.0%} from the measured")


def all_reduce():
    reducer, tensor = SharedMemoryReducer.connect(), torch.zeros(8 << 20)

    def timed(reduce):
        return SimpleNamespace(step=lambda: [reduce(tensor) for _ in range(5)] and 5)

    results = race({"accel": timed(reducer.average), "Gloo": timed(dist.all_reduce)}, rounds=20)
    report(
        "All-reduce of 32 MB",
        {name: [(1, seconds / 5) for _, seconds in rounds] for name, rounds in results.items()},
        tokens=False,
    )


CASES = {
    "fixed": fixed,
    "ragged": ragged,
    "torch_fsdp": lambda: sharded("torch_fsdp", loops.BareTorchFsdp),
    "fairscale_fsdp": lambda: sharded("fairscale_fsdp", loops.BareFairScale),
    "pipeline": pipeline,
    "all_reduce": all_reduce,
}

if __name__ == "__main__":
    on_two_ranks("benchmarks.speed")
    for case in sys.argv[1:] or CASES:
        CASES[case]()
