"""Garbage collection is off while torch loads. A model's reference cycles must still be freed in training."""

import gc
import subprocess
import sys

from accel.testing import run_distributed
from tests.support import environment, write_config


def collector_state(job):
    return gc.isenabled(), gc.get_freeze_count() > 0


def test_workers_collect_garbage():
    assert run_distributed(collector_state, 2, device="cpu") == [(True, True)] * 2


def test_the_command_collects_garbage(tmp_path):
    script = "import gc, accel.commands; print(accel.commands.main(), gc.isenabled(), gc.get_freeze_count() > 0)"
    words = ["train", write_config(tmp_path), "-s", tmp_path / "run", "--include-package", "tests.support"]
    output = subprocess.check_output([sys.executable, "-c", script, *words], env=environment(), text=True, timeout=200)
    assert output.splitlines()[-1] == "0 True True"
