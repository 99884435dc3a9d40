"""Which device a rank takes. The simulated device can't be uninstalled, so it lives in subprocesses."""

import subprocess
import sys

import pytest
import torch

from accel import ConfigurationError
from accel.cluster.placement import ClusterSettings, choose_device
from accel.common import devices
from tests.support import ACCEL, environment

SIMULATED = "accel.testing.simulated_device"


@pytest.mark.parametrize(
    ("count", "mask", "is_launched", "settings", "wanted"),
    [
        (4, None, True, {}, 2),
        (1, "2", True, {}, 0),
        (2, "2,3", True, {}, 0),
        (1, None, True, {}, "4 processes on this node need a device each.*backend to 'gloo'"),
        (1, "2", False, {}, "4 processes on this node need a device each"),
        (1, None, False, {"backend": "gloo"}, 0),
        (4, None, False, {"cuda_devices": [3, 1]}, "lists 2 devices for 4 processes.*backend to 'gloo'"),
        (4, None, False, {"cuda_devices": [3, 1], "backend": "gloo"}, 3),
    ],
)
def test_the_third_of_four_processes_finds_its_device(monkeypatch, count, mask, is_launched, settings, wanted):
    monkeypatch.setattr(devices, "accelerator_type", lambda: "cuda")
    monkeypatch.setattr(devices, "device_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    if isinstance(wanted, str):
        with pytest.raises(ConfigurationError, match=wanted):
            choose_device(ClusterSettings(**settings), 2, 4, is_launched)
    else:
        assert choose_device(ClusterSettings(**settings), 2, 4, is_launched) == torch.device("cuda", wanted)


RANKS = """
import sys
from functools import partial
import torch, torch.distributed as dist
import accel
from accel.common.config.registrable import import_plugins
from accel.testing import run_distributed

def total(offset, job):
    dist.all_reduce(number := torch.tensor([job.rank + offset], device=job.device))
    return f"{job.device}={number.item()}"

if __name__ == "__main__":
    import_plugins([sys.argv[1]])
    for settings in ({}, {"cuda_devices": [1, 1]}, {"cuda_devices": [1, 1], "backend": "gloo"}):
        try:
            print(*run_distributed(partial(total, 1.0), 2, device="sim", **settings))
        except accel.ConfigurationError as error:
            print(error)
"""


@pytest.mark.slow
def test_workers_get_a_plugins_device_and_share_it_only_over_gloo(tmp_path):
    (tmp_path / "brings_a_device.py").write_text(f"import {SIMULATED}")
    (tmp_path / "ranks.py").write_text(RANKS)
    command = [sys.executable, "ranks.py", "brings_a_device"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment(), text=True, timeout=200)
    apart, refused, shared = output.splitlines()
    assert apart == "sim:0=3.0 sim:1=3.0"
    assert "Ranks 0, 1" in refused and "have the same device" in refused and "backend to 'gloo'" in refused
    assert shared == "sim:1=3.0 sim:1=3.0"


@pytest.mark.slow
def test_a_launchers_ranks_that_are_shown_one_device_are_refused(tmp_path):
    (tmp_path / ".accel_plugins").write_text(SIMULATED)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", *ACCEL[1:], "doctor"]
    variables = environment(ACCEL_SIMULATED_DEVICES="1", CUDA_VISIBLE_DEVICES="3")
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode and "have the same device, and simccl needs one for each rank" in done.stderr
