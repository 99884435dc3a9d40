"""The demo, the kernels' values and the conformance suite, each as the command that a user would type."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accel import DdpAccelerator
from accel.common import devices
from accel.common.processes import usable_cores

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "configs" / "demo.jsonnet"
SECONDS_FOR_A_COMMAND = 300


@dataclass(frozen=True)
class Line:
    part: str
    what: str
    result: str
    has_passed: bool = True


def run_all(device):
    jobs = [partial(demo, device), *[kernels] * devices.is_gpu(device)]
    for backend in reversed(DdpAccelerator.list_available()):  # the pipeline, which takes longest, starts first
        jobs += [partial(conformance, backend, device, *layout) for layout in layouts(device)]
    with ThreadPoolExecutor(max(1, len(usable_cores()) * 2 // 3)) as pool:
        yield from pool.map(lambda job: job(), jobs)


def layouts(device):
    """Pairs of a process count and a communication backend."""
    own = devices.default_backend(device)
    if devices.is_host(device) or devices.device_count() > 1:
        return [(2, own)]
    return [(1, own), (2, devices.HOST_BACKEND)]  # NCCL refuses two ranks on one GPU


def demo(device):
    overrides = {"distributed.device": device.type}
    if devices.is_host(device):
        overrides["trainer.max_steps"] = 30
    else:
        overrides["distributed.num_processes"] = min(2, devices.device_count())
    with tempfile.TemporaryDirectory() as folder:
        status, _ = accel("train", DEMO, "-s", folder, "-o", json.dumps(overrides))
        if status:
            return Line("demo", "training", f"FAILED with status {status}", has_passed=False)
        losses = [json.loads(line)["loss"] for line in Path(folder, "steps.jsonl").read_text().splitlines()]
    result = f"loss {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
    return Line("demo", "training", result, has_passed=losses[-1] < 0.8 * losses[0])


def kernels():
    """The compiled kernels and torch's attention, against the CPU."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu/test_values.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout[-8000:], done.stderr[-2000:], file=sys.stderr)
    verdict = done.stdout.strip().rpartition("\n")[2]
    return Line("kernels", "values", f"FAILED: {verdict}" if done.returncode else verdict, not done.returncode)


def conformance(backend, device, processes, transport):
    options = ["--device", device.type, "--num-processes", processes, "--backend", transport, "--timeout", 120]
    if devices.is_host(device):
        options += ["--only", "global_norm"]
    status, output = accel("check-accelerator", backend, *options)
    verdict = output.strip().rpartition("\n")[2]
    what = f"{backend}, {processes} over {transport}"
    return Line("conformance", what, f"FAILED: {verdict}" if status else verdict, has_passed=not status)


def accel(*words):
    """The status and the output. All that a failed command printed is shown."""
    command = [sys.executable, "-m", "accel", *map(str, words)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_FOR_A_COMMAND, check=False)
    except subprocess.TimeoutExpired as error:
        print(f"$ {' '.join(command)}\n{(error.stderr or b'')[-4000:].decode(errors='replace')}", file=sys.stderr)
        return 1, f"not done in {SECONDS_FOR_A_COMMAND} s"
    if done.returncode:
        print(f"$ {' '.join(command)}\n{done.stderr[-4000:]}{done.stdout}", file=sys.stderr)
    return done.returncode, done.stdout
