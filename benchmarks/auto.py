"""`auto`'s choice against trying every layout, and its predictions against what is measured.

    python -m benchmarks.auto [--tiny] [--only memory|time] [--backend NAME] [CASE...]
    tests/rigs/two-hosts --rate 1gbit python -m benchmarks.auto two_hosts    (as root)

Memory is the peak of a rank's resident set as the kernel counts it, less what the process had before the model was
built: weights, gradients, optimizer state, activations, messages, and whatever else the backend keeps. The C library is
told to hand back freed blocks at once, so that the peak is of memory in use. It runs from the building of the model
through the first steps. "later" leaves out the start-up and the first step.

Time is taken with the C library's usual habits. Each layout is tried from its largest microbatch down, until that makes
it slower, and with recomputation where it doesn't fit without. The quickest few then take turns with `auto`'s choice.
"""

import argparse
import ctypes
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import accel
from accel.common import devices
from accel.common.ranks import Ranks
from accel.costs.calibration import measure_network, measure_rates_together
from accel.costs.memory import least_free_memory
from accel.costs.pricing import Hardware
from accel.run.auto_backend import search_for
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from accel.run.planned_run import PlannedRun
from benchmarks.harness import Accel, is_a_rank, median_seconds, race

MB = 2**20
_FINALISTS = 3
_RAGGED_STEPS = 8
_NEAR_THE_LIMIT = 1.15
"""What is predicted to take more than this many times the limit is not tried."""
_C_LIBRARY = ctypes.CDLL(None)
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Case:
    title: str
    width: int
    layers: int
    length: int
    rows: int
    limit_mb: float | None = None
    llama_words: int | None = None
    """Unset: the built-in model."""
    is_ragged: bool = False
    changes: dict = field(default_factory=dict)

    @property
    def work(self):
        """The same for cases that differ only in their limit, which therefore share their measurements."""
        return self.width, self.layers, self.length, self.rows, self.llama_words, self.is_ragged

    def tiny(self):
        return replace(self, width=32, layers=2, length=16, rows=2, limit_mb=None)

    def config(self, accelerator="auto"):
        config = {
            "dataset_reader": {
                "type": "text",
                "sequence_length": self.length,
                "mode": "paragraphs" if self.is_ragged else "packed",
            },
            "train_data_path": "pydoc:train",
            "model": self._model(),
            "data_loader": {"global_batch_size": self.rows, "shuffle": True},
            "trainer": {"optimizer": "adamw", "grad_norm": 1.0, "enable_default_callbacks": False},
            "distributed": {"device": "cpu", "ddp_accelerator": accelerator},
        }
        return Config.load(config, self.changes).data

    def _model(self):
        if not self.llama_words:
            return {"type": "transformer_lm", "hidden_size": self.width, "num_layers": self.layers}
        sizes = {"hidden_size": self.width, "intermediate_size": 3 * self.width, "num_hidden_layers": self.layers}
        return llama(vocab_size=self.llama_words, num_attention_heads=4, **sizes)


CASES = {
    "small": Case("3M parameters, 4 rows of 64", width=320, layers=2, length=64, rows=4),
    "large": Case("28M parameters, 4 rows of 16", width=768, layers=4, length=16, rows=4),
    "long": Case("A small Llama, 2 rows of 1,024", width=192, layers=2, length=1024, rows=2, llama_words=512),
    "ragged": Case(
        "A Llama with 8,192 words, 8 paragraphs of up to 256, packed",
        width=192,
        layers=2,
        length=256,
        rows=8,
        llama_words=8192,
        is_ragged=True,
    ),
    "tight_weights": Case("28M parameters, 4 rows of 16", width=768, layers=4, length=16, rows=4, limit_mb=350),
    "tight_rows": Case("1M parameters, 2 rows of 1,024", width=128, layers=6, length=1024, rows=2, limit_mb=45),
    "two_hosts": Case("7M parameters, 4 rows of 128, two hosts", width=512, layers=2, length=128, rows=4),
}
_MODELS = tempfile.TemporaryDirectory()


def llama(**sizes):
    folder = Path(_MODELS.name, "-".join(map(str, sizes.values())))
    if not folder.exists():
        transformers.LlamaConfig(max_position_embeddings=8192, **sizes).save_pretrained(folder)
    return {"type": "huggingface", "model_name": str(folder), "task": "causal_lm", "pretrained": False}


def say(text=""):
    if dist.get_rank() == 0:
        print(text, flush=True)


def label(candidate):
    recompute = ", recomputed" if candidate.recompute else ""
    return f"{candidate.backend}: {candidate.layout}; {candidate.describe_microbatches()}{recompute}"


def candidates_for(case, backends):
    """Collective. As `auto` ranks them, with its choice first."""
    config = Config.load(case.config())
    # Anew for each case, and with the C library's habits of the moment.
    hardware = Hardware(measure_rates_together(devices.HOST, None), measure_network(devices.HOST))
    limit = case.limit_mb * MB if case.limit_mb else least_free_memory(devices.HOST)
    rehearsal = PlannedRun.build(config, dist.get_world_size(), allocate=False)
    search = search_for(config, rehearsal, hardware, limit)
    say(f"\n{case.title}" + (f", within {case.limit_mb} MB" if case.limit_mb else ""))
    rates = hardware.rates
    say(f"  {rates}, {rates.attention_share:.2f} in attention, {rates.operation_seconds * 1e6:.1f} us an operation")
    links = hardware.network.between
    say("  " + ", ".join(f"{kind} {link}".removesuffix(" (measured)") for kind, link in links.items()))

    # Recomputation only adds work, so it is of no use to a layout that fits without.
    everything = [each for each in search.all_candidates() if each.memory <= _NEAR_THE_LIMIT * limit]
    everything = [each for each in everything if each.backend in (backends or [each.backend])]
    fitting = {label(each) for each in everything if each.fits}
    return [each for each in everything if not each.recompute or label(_plain(each)) not in fitting]


def _plain(candidate):
    return candidate.model_copy(update={"recompute": False})


def by_layout(candidates):
    """Each layout's, in the order in which they came."""
    key = lambda each: (each.backend, each.layout, each.recompute)  # noqa: E731
    return [list(group) for _, group in groupby(sorted(candidates, key=key), key)]


def start(case, candidate):
    """`None` if the backend refuses."""
    try:
        return Accel(replace(case, changes=candidate.overrides()))
    except accel.ConfigurationError as error:
        say(f"  {label(candidate):<74}refused: {error}")
        return None


# Memory.


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def forget_peak():
    gc.collect()
    _C_LIBRARY.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def measure_memory(case, candidate):
    """Collective. The most of any rank: after the first step, and in all."""
    forget_peak()
    idle = resident_bytes()
    if not (run := start(case, candidate)):
        return None
    run.step()
    at_first = devices.peak_memory(devices.HOST)
    forget_peak()
    # The prediction is for the largest microbatch that the data can make, and ragged rows seldom make that.
    for _ in range(_RAGGED_STEPS if case.is_ragged and case.length > 16 else 1):
        run.step()
    in_steps = devices.peak_memory(devices.HOST)
    return Ranks().table([in_steps - idle, max(at_first, in_steps) - idle]).amax(0).tolist()


def compare_memory(case, backends, warmed, known):
    """Of each backend's best, and of all that would beat the choice if they fitted. Returns their peaks, by label."""
    candidates = candidates_for(case, backends)
    bests = {(each.backend, each.backend == "mesh" and each.layout): each for each in reversed(candidates)}
    doubtful = [each for each in candidates if not each.fits and each.seconds < 1.1 * candidates[0].seconds]
    chosen = {label(each): each for each in [candidates[0], *bests.values(), *doubtful]}

    if case.llama_words and "llama" not in warmed:
        measure_memory(replace(case, length=16, width=32), candidates[0])
        warmed.add("llama")

    say(f"  {'MB':<72}{'predicted':>11}{'measured':>10}{'ratio':>7}{'later':>8}")
    peaks = {}
    for name, candidate in chosen.items():
        kind = (candidate.backend, candidate.layout if candidate.backend == "mesh" else "")
        if kind not in warmed:  # what a library loads once belongs to the idle process
            measure_memory(replace(case, length=16, width=32), candidate)
            warmed.add(kind)
        if (case.work, name) not in known:
            known[case.work, name] = measure_memory(case, candidate)
        if measured := known[case.work, name]:
            later, peak = measured
            peaks[name] = peak
            figures = f"{candidate.memory / MB:>9.1f}{peak / MB:>10.1f}{candidate.memory / peak:>7.2f}"
            mark = "*" if candidate is candidates[0] else " "
            say(f"{mark} {name:<74}{figures}{later / MB:>8.1f}")
    return peaks


# Time.


def first_seconds(run):
    """Collective."""
    return Ranks().broadcast(median_seconds(race({"": run}, rounds=2, warm_up=1)[""]))


def compare_time(case, backends, peaks, known):
    candidates = candidates_for(case, backends)
    choice = candidates[0]

    def fits(candidate):
        peak = peaks.get(label(candidate))
        return candidate.fits if peak is None or not case.limit_mb else peak <= case.limit_mb * MB

    say(f"  {'ms a step':<72}{'predicted':>11}{'measured':>10}{'ratio':>7}")
    finalists = []
    for group in by_layout([each for each in candidates if fits(each) or each is choice]):
        # One microbatch leaves a pipeline's stages taking turns.
        useful = [each for each in group if each.microbatches > 1 or each.backend != "pipeline"] or group
        before = float("inf")
        for candidate in sorted(useful, key=lambda each: each.microbatches):
            key = (case.work, label(candidate))
            run = None
            if key not in known:
                if not (run := start(case, candidate)):
                    break
                known[key] = first_seconds(run)
            seconds = known[key]
            figures = f"{candidate.seconds * 1e3:>9.0f}{seconds * 1e3:>10.0f}{candidate.seconds / seconds:>7.2f}"
            say(f"{'*' if candidate is choice else ' '} {label(candidate):<74}{figures}")

            # The choice goes on to the final whatever its time.
            finalists.append((0 if candidate is choice else seconds, candidate, run))
            finalists = sorted(finalists, key=lambda each: each[0])[: _FINALISTS + 1]
            if seconds > before:
                break
            before = seconds

    runs = {label(choice): None} | {label(candidate): run for _, candidate, run in finalists}
    for candidate in candidates:
        if label(candidate) in runs and runs[label(candidate)] is None:
            runs[label(candidate)] = start(case, candidate)
            first_seconds(runs[label(candidate)])  # all must be at the same place in the data
    results = race(runs, rounds=10, warm_up=0)
    ours = results[label(choice)]
    ratios = {
        name: statistics.median(mine / theirs for (_, mine), (_, theirs) in zip(ours, rounds, strict=True))
        for name, rounds in results.items()
    }
    best = max(ratios, key=ratios.get)
    verdict = f"{ratios[best]:.2f}x the time of the best ({best}, {median_seconds(results[best]) * 1e3:.0f} ms)"
    if case.limit_mb and label(choice) in peaks:
        verdict += f", and {peaks[label(choice)] / MB:.0f} of {case.limit_mb} MB"
    say(f"  auto takes {verdict}")
    return verdict


# A cluster that isn't there.


def plan_large_model(is_tiny):
    sizes = {"hidden_size": 8192, "intermediate_size": 28_672, "num_attention_heads": 64, "num_key_value_heads": 8}
    changes = {
        "model": llama(vocab_size=128_256, num_hidden_layers=2 if is_tiny else 80, **sizes),
        "train_data_path": ["pydoc:train"] * 12,
        "trainer.use_amp": True,
        "distributed.device": "xpu" if devices.accelerator_type() == "cuda" else "cuda",
    }
    case = Case("", width=0, layers=0, length=4096, rows=1024, changes=changes)
    config = Config.load(case.config({"type": "auto", "memory_limit_gb": 72}))
    print(describe_plan(config, world_size=512, nodes=64, bandwidth=400e9, latency=10e-6))
    print(f"Peak memory of the process: {devices.peak_memory(devices.HOST) / MB:,.0f} MB")


def on_each_rank(command):
    if "NODE_RANK" in os.environ and not is_a_rank():
        os.environ.update(RANK=os.environ["NODE_RANK"], WORLD_SIZE="2", OMP_NUM_THREADS="1")
    accel.init_distributed(device="cpu")
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would go through all of torch and transformers
    began = time.perf_counter()
    cases = {name: CASES[name].tiny() if command.tiny else CASES[name] for name in command.cases if name in CASES}

    # Memory comes first, while the heap has no holes.
    peaks = {}
    if command.only != "time":
        _C_LIBRARY.mallopt(_M_MMAP_THRESHOLD, 32 << 10)
        warmed = set()
        known = {}
        peaks = {name: compare_memory(case, command.backend, warmed, known) for name, case in cases.items()}
    if command.only != "memory":
        # Where glibc's own thresholds end up in a process that trains.
        _C_LIBRARY.mallopt(_M_MMAP_THRESHOLD, 32 * MB)
        _C_LIBRARY.mallopt(_M_TRIM_THRESHOLD, 64 * MB)
        known = {}
        verdicts = {
            name: compare_time(case, command.backend, peaks.get(name, {}), known) for name, case in cases.items()
        }
        say("\n" + "\n".join(f"{name:<15}{verdict}" for name, verdict in verdicts.items()))
    say(f"This took {time.perf_counter() - began:.0f} s.")
    dist.barrier()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="shrink the work, to check only that the benchmark runs")
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--backend", action="append", help="leave out all others; may be given again")
    parser.add_argument("--plan", action="store_true", help=argparse.SUPPRESS)
    usual = [*(name for name in CASES if name != "two_hosts"), "70b"]
    parser.add_argument("cases", nargs="*", default=usual, metavar="CASE", help=", ".join([*CASES, "70b"]))
    command = parser.parse_args()
    if unknown := [name for name in command.cases if name not in [*CASES, "70b"]]:
        parser.error(f"no case is named '{unknown[0]}'. Choose from: {', '.join(CASES)}, 70b.")

    if command.plan:
        return plan_large_model(command.tiny)
    if is_a_rank() or "NODE_RANK" in os.environ:
        return on_each_rank(command)

    again = ["-m", "benchmarks.auto", *sys.argv[1:]]
    if "70b" in command.cases:  # in a process of its own, whose start counts too
        began = time.perf_counter()
        subprocess.run([sys.executable, *again, "--plan"], check=True)
        print(f"Planning a 70B Llama for 512 devices took {time.perf_counter() - began:.0f} s", flush=True)
    if set(command.cases) & set(CASES):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        subprocess.run([*torchrun, *again], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return None


if __name__ == "__main__":
    main()
