"""What a step asks of a device, seen on the simulated one."""

import itertools
import json
import subprocess
import sys

import pytest

from tests.support import TWO_RANK_LAYOUTS, environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]


@pytest.fixture(scope="module")
def ranks():
    command = [sys.executable, "-c", "from tests.device.on_simulated_device import main; main()"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("run", [*TWO_RANK_LAYOUTS, "float16", "llama"])
def test_a_step_reads_the_device_once(ranks, run):
    for rank in ranks:
        assert [len(places) for places in rank[run]["reads"]] == [1, 1, 1], rank[run]["reads"]


@pytest.mark.parametrize("run", TWO_RANK_LAYOUTS)
def test_rounded_lengths_train_as_a_plain_loop_on_the_cpu(ranks, run):
    for rank in ranks:
        assert rank[run]["faults"] == []
        assert all(len(step) == 1 for step in rank[run]["shapes"])
        longest = 90
        assert {length for _, length in itertools.chain(*rank[run]["shapes"])} <= {32, 64, longest}
