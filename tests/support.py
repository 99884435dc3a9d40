"""A plugin with the tests' task, and helpers that compare a run with a plain loop."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import accel
from accel.checkpoint.sources import open_saved
from accel.common import devices
from accel.testing import run_distributed
from accel.testing.bench import SGD
from accel.testing.task import SEED, Reference, RowsReader, TiedModel, make_rows

ROOT = Path(__file__).parent.parent
DEVICE = os.environ.get("ACCEL_TEST_DEVICE", "cpu")
ROWS = make_rows(23)
ACCEL = [sys.executable, "-m", "accel"]


def built_in_backends(has_trait=lambda backend: True):
    """From the registry, so that a new backend can't be left out. `auto` only chooses among them."""
    classes = {name: accel.DdpAccelerator.by_name(name) for name in accel.DdpAccelerator.list_available()}
    built_in = {name: cls for name, cls in classes.items() if cls.__module__.startswith("accel.") and name != "auto"}
    # By their places in the source, since the order of registration is that of the imports.
    modules = accel.DdpAccelerator.builtin_modules
    places = {
        name: (modules.index(cls.__module__), cls.__init__.__code__.co_firstlineno) for name, cls in built_in.items()
    }
    return sorted((name for name, cls in built_in.items() if has_trait(cls)), key=places.get)


BACKENDS = built_in_backends()
DATA_PARALLEL = built_in_backends(lambda backend: backend.runs_whole_microbatches)
SHARDED = built_in_backends(lambda backend: backend(world_size=2).describe_layout(None).gathers_units)
PARTITIONED = [name for name in BACKENDS if name in SHARDED or name not in DATA_PARALLEL]
"""Those on which no rank holds the whole model."""
TWO_RANK_LAYOUTS = {name: name for name in BACKENDS} | {
    "pipeline": {"type": "pipeline", "num_stages": 2, "num_microbatches": 1},
    "mesh": {"type": "mesh", "tensor_parallel": 2},
    "mesh_context": {"type": "mesh", "context_parallel": 2},
}
"""Every backend, set so that it does what is its own: without degrees, `mesh` is `torch_fsdp`."""

accel.DatasetReader.register("rows")(RowsReader)
accel.Model.register("tied")(TiedModel)


@accel.TrainerCallback.register("mishap")
class Mishap(accel.TrainerCallback):
    """After `step`, once in a run's life, something befalls `rank`."""

    only_reports = True

    def __init__(self, serialization_dir: str, what: str, step: int = 2, rank: int = 1):
        super().__init__(serialization_dir)
        self.what, self.step, self.rank = what, step, rank

    def on_start(self, trainer, **kwargs):
        Path(self.serialization_dir, f"pid-{trainer.ranks.rank}").write_text(str(os.getpid()))

    def on_batch(self, trainer, is_training, **kwargs):
        mark = Path(self.serialization_dir, "mishap")
        if not is_training or (trainer.progress.step, trainer.ranks.rank) != (self.step, self.rank) or mark.exists():
            return
        mark.write_text(str(time.time()))
        if self.what == "raise":
            raise ZeroDivisionError("the user's own fault")
        if self.what == "sleep":
            time.sleep(600)
        elif self.what == "wait":  # for a signal from outside
            deadline = time.time() + 60
            while not trainer._stop.signal.signal_number and time.time() < deadline:
                time.sleep(0.05)
        else:
            os.kill(os.getpid(), signal.Signals[self.what])


def need_devices(count):
    if DEVICE != "cpu" and count > devices.device_count():
        pytest.skip(f"needs {count} devices")


def placement(count):
    """Where that many ranks run. If there are too few devices for them, they share over Gloo."""
    must_share = DEVICE != "cpu" and count > devices.device_count()
    return {"device": DEVICE, "backend": "gloo"} if must_share else {"device": DEVICE}


def on_ranks(function, count=2, **settings):
    return run_distributed(function, count, **placement(count) | settings)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_config(folder, backend="torch", processes=1, loader=None, model=None, distributed=None, rows=ROWS, **trainer):
    """23 rows in steps of 7, for two epochs: eight steps."""
    exact = {"use_amp": False, "compile": False, "matmul_precision": "highest"} if DEVICE == "cuda" else {}
    return {
        "random_seed": SEED,
        "dataset_reader": "rows",
        "train_data_path": write_rows(folder / "train.jsonl", rows),
        "model": {"type": "tied", **(model or {})},
        "data_loader": {"global_batch_size": 7, "batch_size": 2, **(loader or {})},
        "trainer": {"optimizer": SGD, "num_epochs": 2, **exact, **trainer},
        "distributed": {
            "num_processes": processes,
            "ddp_accelerator": backend,
            **placement(processes or 1),
            "timeout": 60,
            **(distributed or {}),
        },
    }


def write_config(folder, *args, **kwargs):
    (path := folder / "config.json").write_text(json.dumps(make_config(folder, *args, **kwargs)))
    return path


def weights(run):
    return open_saved([run]).weights.state_dict()


def logged(run, key):
    return [json.loads(line)[key] for line in (run / "steps.jsonl").read_text().splitlines()]


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def assert_as_one_process(run, reference=None, world_size=None):
    reference = reference or Reference().train(ROWS, 7, epochs=2)
    assert logged(run, "step") == list(range(1, len(reference.losses) + 1))
    assert logged(run, "loss") == pytest.approx(reference.losses, abs=1e-5)
    torch.testing.assert_close(weights(run), reference.model.state_dict(), atol=1e-5, rtol=1e-5)
    assert world_size in (None, json.loads((run / "metrics.json").read_text())["world_size"])


def assert_same_bits(run, other):
    torch.testing.assert_close(weights(run), weights(other), atol=0, rtol=0)
    assert logged(run, "loss") == logged(other, "loss")


def flip_bit(path, offset=-3):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def environment(**extra):
    """For a subprocess that must find this module."""
    paths = [ROOT, ROOT / "plugins" / "mpi"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"} | extra
