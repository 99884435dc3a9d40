"""The pipeline on the simulated device, which can't be uninstalled and so lives in a subprocess."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch

from accel import Microbatch, PipelineAccelerator
from accel.common import devices
from accel.costs.calibration import Moment
from accel.costs.memory import least_usable_memory
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from accel.run.partition import partition
from accel.testing import run_distributed
from accel.testing.task import build_model, make_rows, pad
from tests.support import environment, make_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def ragged_step(seed):
    return [pad(make_rows(2 + index, seed + index)) for index in range(2 + seed % 2)]


def wrap(job, dropout=0.0, **options):
    accelerator = PipelineAccelerator(
        example_batch=ragged_step(0)[0], cuda_device=job.device, num_stages=2, split_points=["blocks.1"], **options
    )
    return accelerator.wrap_model(build_model(dropout=dropout))[1]


def gradients_of(model):
    return {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}


def steps_beside_a_plain_loop(job):
    """Returns where a later step read the device. Each replica has its own batches."""
    from accel.testing.simulated_device import counting_reads

    wrapped, plain = wrap(job, num_microbatches=2, schedule="zero_bubble"), build_model()
    replicas = wrapped.data_parallel_size
    for step in range(2):
        rank_batches = [ragged_step(step + 3 * replica) for replica in range(replicas)]
        share = 1 / sum(map(len, rank_batches))
        microbatches = [Microbatch(batch, share) for batch in rank_batches[wrapped.data_parallel_rank]]
        with counting_reads() as reads:
            results = [wrapped.forward_backward(microbatches), wrapped.evaluate(microbatches)]
        sum(plain(**batch)["loss"] * share for own in rank_batches for batch in own).backward()

    wanted = {name: plain.get_parameter(name).grad for name, _ in wrapped.model.named_parameters()}
    torch.testing.assert_close(gradients_of(wrapped.model), wanted)
    if job.rank % 2:
        assert all(r.loss.device.type == r.counts["both"].device.type == job.device.type for r in results)
    return {"reads": sorted({Path(place).name.partition(":")[0] for place in reads})}


def recomputing_with_dropout(job):
    gradients = []
    for recompute in (False, True):
        wrapped = wrap(job, dropout=0.5, num_microbatches=3, recompute=recompute)
        torch.manual_seed(job.rank)
        wrapped.forward_backward([Microbatch(batch, 1 / 3) for batch in ragged_step(1)])
        gradients.append(gradients_of(wrapped.model))
    torch.testing.assert_close(*gradients)


def on_a_rank(checks, job):
    found = {"memory": least_usable_memory(job.device) / devices.total_memory(job.device)}
    for check in checks:
        found |= check(job) or {}
    return found


def timed_by_a_slow_clock(device):
    """The device's events say 2 s, whatever the host's clock says."""
    event = torch.get_device_module(device).Event
    real, event.elapsed_time = event.elapsed_time, lambda start, end: 2000.0
    start = Moment(device)
    seconds, event.elapsed_time = [Moment(device).since(start)], real
    return seconds


def offline(folder):
    def config(device):
        data = make_config(folder, {"type": "pipeline", "num_stages": 2}, 2, distributed={"device": device})
        return Config.load(data)

    deployment, _ = partition(config("sim"), 2)
    return {
        "is_measured": deployment.is_measured,
        "dry_runs": [describe_plan(config(device), 2, 1).splitlines()[1] for device in ("sim", "cpu")],
    }


def main():
    run = partial(run_distributed, device="sim", time_limit=250)
    with tempfile.TemporaryDirectory() as folder:
        found = offline(Path(folder))
    found["seconds"] = timed_by_a_slow_clock(torch.device("sim", 0))
    found["own backend"] = run(partial(on_a_rank, [steps_beside_a_plain_loop]), 4)
    checks = [steps_beside_a_plain_loop, recomputing_with_dropout]
    found["gloo"] = run(partial(on_a_rank, checks), 2, backend="gloo", cuda_devices=[0, 0])
    print(json.dumps(found))


@pytest.fixture(scope="module")
def found():
    code = f"import accel.testing.simulated_device, {__name__} as tests; tests.main()"
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment(ACCEL_TEST_DEVICE="cpu"), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_replicas_with_a_tied_weight_match_one_process_and_never_read_the_device(found):
    assert found["own backend"] == [{"reads": [], "memory": pytest.approx(0.85)}] * 4


def test_two_ranks_on_one_device_send_through_the_host_and_plan_on_half_its_memory(found):
    assert found["gloo"] == [{"reads": ["messages.py"], "memory": pytest.approx(0.425)}] * 2


def test_a_device_is_timed_by_its_events(found):
    assert found["is_measured"] and found["seconds"] == [2.0]


def test_the_dry_run_goes_by_the_device_that_the_config_names(found):
    on_device, on_host = found["dry_runs"]
    assert on_device == "Device   sim (Simulated device), 16.0 GB for each rank"
    assert on_host.startswith("Device   cpu ")
