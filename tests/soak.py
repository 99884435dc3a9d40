"""Disturb runs at random moments, and check how they end: `python -m tests.soak [--kills N] [--healed N]`.

First, runs are killed and resumed. On each backend, the run must end with the very bits of an undisturbed one. A last
run changes backend and process count at every restart, and must end as one process would.

Then seeded runs lose workers and run out of memory, and must heal themselves within one call.
"""

import argparse
import json
import os
import random
import re
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import accel
from accel.common.logs import configure_logging
from accel.testing.task import Reference
from tests.fragile import fragile_config, struck
from tests.support import (
    BACKENDS,
    ROWS,
    TWO_RANK_LAYOUTS,
    assert_as_one_process,
    assert_same_bits,
    is_running,
    logged,
    make_config,
    weights,
)

WATCH = [{"type": "mishap", "what": "none", "step": -1}]  # only to have each rank write down its process id


def kill_once(config, run, generator):
    """Returns the seconds from the kill until the whole job had ended; `None` if the run finished first."""
    for stale in run.glob("pid-*"):
        stale.unlink()
    count, killed_at, is_over = config["distributed"]["num_processes"], [], threading.Event()

    def pids():
        return [int(text) for path in run.glob("pid-*") if (text := path.read_text())]

    def strike():
        while len(pids()) < count and not is_over.wait(0.005):
            pass
        if not is_over.wait(generator.uniform(0, 0.5)):
            killed_at.append(time.monotonic())
            for pid in generator.sample(pids(), generator.choice([1, 1, count])):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    (killer := threading.Thread(target=strike)).start()
    try:
        accel.train(config, run, recover=True)
    except accel.TrainingError as error:
        assert killed_at and "killed by SIGKILL" in str(error), error
        assert not any(map(is_running, pids()))
        return time.monotonic() - killed_at[0]
    finally:
        is_over.set()
        killer.join()
    return None


def soak(folder, name, kills, make, check, generator):
    waits, number = [], 0
    while len(waits) < kills:
        run = folder / f"{name}-{(number := number + 1)}"
        while len(waits) < kills and (wait := kill_once(make(), run, generator)) is not None:
            waits.append(wait)
        accel.train(make(), run, recover=True)
        check(run)
    assert max(waits) < 10
    print(
        f"{name}: {kills} kills in {number} runs, all equal; every rank had ended within {max(waits):.1f} s", flush=True
    )


def kill_and_resume(folder, kills):
    generator = random.Random(0)

    def saving():
        return {"save_every_num_batches": 1, "asynchronous": generator.random() < 0.5}

    for name in BACKENDS:
        backend = {"type": name, "deployment_file": str(folder / "plan.json")} if name == "pipeline" else name

        def same(backend=backend):
            options = {"loader": {"shuffle": True}, "model": {"dropout": 0.2}, "optimizer": "adam", "num_epochs": 8}
            return make_config(
                folder, backend, 2 if "type" in backend else 3, checkpointer=saving(), callbacks=WATCH, **options
            )

        accel.train(same(), whole := folder / f"{name}-whole")
        soak(
            folder,
            name,
            -(-kills // len(BACKENDS)),
            same,
            lambda run, whole=whole: assert_same_bits(run, whole),
            generator,
        )

    def changing():
        return make_config(
            folder,
            generator.choice(BACKENDS),
            generator.choice([2, 3]),
            checkpointer=saving(),
            callbacks=WATCH,
            num_epochs=3,
        )

    soak(
        folder,
        "changing",
        max(kills // 10, 1),
        changing,
        lambda run: assert_as_one_process(run, Reference().train(ROWS, 7, 3)),
        generator,
    )


# Runs that heal.


LAYOUTS = [
    *((layout, 2) for layout in TWO_RANK_LAYOUTS.values()),
    ("auto", 2),
    ("torch", 1),
    *((name, 3) for name in BACKENDS if name != "mesh"),
]
MEMORY_FAULTS = ["device", "allocator", "python"]


def noisy_config(folder, faults=(), backend="torch", processes=1, workers=0, **trainer):
    """Twelve steps with shuffling, dropout and momentum, and a validation after every four."""
    loader = {"shuffle": True, "num_workers": workers}
    return fragile_config(folder, list(faults), backend, processes, loader, {"dropout": 0.2}, num_epochs=3, **trainer)


def random_faults(generator, processes):
    """A kill, a passing lack of memory and one more of either. In half of the runs, memory also shrinks for good."""
    kinds = ["kill", generator.choice(MEMORY_FAULTS), generator.choice(["kill", *MEMORY_FAULTS])]
    generator.shuffle(kinds)
    faults = [
        {
            "what": what,
            "rank": generator.randrange(processes),
            "step": 4 * third + generator.randrange(3),
            "skip": generator.randrange(12),
            "delay": generator.uniform(0, 0.1),
        }
        for third, what in enumerate(kinds)
    ]
    if generator.random() < 0.5:
        when = generator.choice(["forward", "backward", "validation"])
        where = {"rank": generator.randrange(processes), "step": generator.randrange(8), "when": when}
        faults.append({"what": generator.choice(MEMORY_FAULTS), "above": generator.randint(12, 24), **where})
    return faults


def train_unbroken(folder):
    accel.train(noisy_config(folder), folder / "run")
    return folder / "run"


def assert_ends_alike(run, unbroken):
    assert logged(run, "step") == logged(unbroken, "step")
    assert logged(run, "loss") == pytest.approx(logged(unbroken, "loss"), abs=1e-5)
    torch.testing.assert_close(weights(run), weights(unbroken), atol=1e-5, rtol=1e-5)
    got, wanted = (json.loads((each / "metrics.json").read_text()) for each in (run, unbroken))
    names = [name for name in wanted if name.endswith(("_loss", "_f1", "_rows", "_step", "_epoch"))]
    assert {name: got[name] for name in names} == pytest.approx({name: wanted[name] for name in names}, abs=1e-5)


def heal(folder, seed, unbroken):
    """Train with the seed's layout and faults, check the result, and return a line about the run."""
    generator = random.Random(seed)
    backend, processes = LAYOUTS[seed % len(LAYOUTS)]
    saving = {"save_every_num_batches": generator.choice([1, 3, None]), "asynchronous": generator.random() < 0.5}
    saving = saving if generator.random() < 0.8 else None
    faults = random_faults(generator, processes)
    config = noisy_config(folder, faults, backend, processes, generator.choice([0, 0, 1]), checkpointer=saving)
    accel.train(config, folder / "run", max_restarts=2)
    assert_ends_alike(folder / "run", unbroken)

    log = (folder / "run" / "out.log").read_text()
    kills = len(re.findall(r"Restart \d of 2: rank \d was killed by SIGKILL", log))
    shortages = len(re.findall(r"(Restarting|Repeating a step), since rank \d ran out of memory", log))
    assert kills and set(struck(folder)) - {"kill"}
    return f"seed {seed}, {backend} on {processes}: equal after {kills} kills and {shortages} memory faults"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="how often a run is killed and resumed")
    parser.add_argument("--healed", type=int, default=20, help="how many runs must heal themselves")
    arguments = parser.parse_args()
    configure_logging(["error"])
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.kills:
            kill_and_resume(Path(scratch), arguments.kills)
        configure_logging(["warning"])  # which a healed run's log must have
        whole_run = train_unbroken(Path(scratch, "unbroken"))
        for run_seed in range(arguments.healed):
            print(heal(Path(scratch, f"healed-{run_seed}"), run_seed, whole_run), flush=True)
