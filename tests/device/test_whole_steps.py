"""Step losses and batch statistics on the simulated device."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.support import environment


def watch(folder, job):
    # The simulated device stays installed once it is imported, so only a process of its own may do that.
    from accel.testing.bench import Bench
    from accel.testing.simulated_device import counting_reads
    from accel.testing.task import Reference, build_model, make_rows
    from accel.testing.trainer_checks import MatchingModel, loss_over_step
    from tests.device.on_simulated_device import Watcher
    from tests.training.test_step_losses import both_passes_agree

    rows = make_rows(0, lengths=[6] * 15)
    normalizing = partial(build_model, batch_norm=True)
    cases = {
        "step_loss": (Reference(build=MatchingModel, loss_of=loss_over_step), 2),
        "statistics": (Reference(build=normalizing), 7),
    }
    seen = {}
    for backend in ("torch", "torch_fsdp"):
        bench = Bench(backend, job, Path(folder, backend))
        bench.folder.mkdir(exist_ok=True)
        both_passes_agree(bench)
        for name, (reference, batch_size) in cases.items():
            if not reference.losses:
                reference.train(rows, 7)
            with counting_reads() as reads:
                watcher = Watcher(reads)
                loader = {"global_batch_size": 7, "batch_size": batch_size}
                trainer = bench.trainer(rows, loader=loader, model=reference.build(), run=name, callbacks=[watcher])
                trainer.train()
            bench.expect_trained_as(trainer, reference, name)
            # The first step's reads are mixed with those of starting up.
            seen[f"{backend}, {name}"] = {"reads": watcher.reads_by_step[1:], "faults": bench.faults}
    return seen


def main():
    import accel.testing.simulated_device

    with tempfile.TemporaryDirectory() as scratch:
        json.dump(accel.testing.run_distributed(partial(watch, scratch), 2, time_limit=200, device="sim"), sys.stdout)


@pytest.mark.slow
def test_a_step_is_exact_and_reads_the_device_once():
    command = [sys.executable, "-c", f"from {__name__} import main; main()"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for rank in json.loads(done.stdout):
        for name, run in rank.items():
            assert run["faults"] == [], name
            assert [len(places) for places in run["reads"]] == [1, 1], (name, run["reads"])
