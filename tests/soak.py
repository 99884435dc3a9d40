"""Kill a run at random moments and resume it: `python -m tests.soak [KILLS]`.

On each backend, the run must end with the very bits of an undisturbed one. A last run changes backend and process
count at every restart, and must end as one process would.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import accel
from accel.common.logs import configure_logging
from accel.testing.task import Reference
from tests.support import BACKENDS, ROWS, assert_as_one_process, assert_same_bits, is_running, make_config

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


def main(folder, kills):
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


if __name__ == "__main__":
    configure_logging(["error"])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 50)
