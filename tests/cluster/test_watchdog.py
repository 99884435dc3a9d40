"""NCCL's way of failing, acted out: a rank waits in one call, and at the timeout another thread aborts it."""

import faulthandler
import os
import resource
import signal
import threading
import time
from functools import partial

import pytest
import torch.distributed as dist

import accel
from accel.testing import run_distributed

TIMEOUT = 4


def abort():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def freeze(frozen, how, job):
    if job.rank != frozen:
        threading.Timer(TIMEOUT + 0.5, abort).start()
    elif how == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(100)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["asleep", "stopped"])
@pytest.mark.parametrize("frozen", [0, 2])
def test_the_frozen_rank_is_blamed_and_not_those_that_the_watchdog_aborts(frozen, how):
    with pytest.raises(accel.TrainingError, match=rf"^rank {frozen} \(on \S+\) froze: .* was then aborted"):
        run_distributed(partial(freeze, frozen, how), 3, device="cpu", timeout=TIMEOUT)


def crash_while_working(job):
    if job.rank == 1:
        threading.Timer(TIMEOUT + 0.5, abort).start()
    while True:  # nearly always in the same call, as a rank is that waits for its device in each step
        time.sleep(0.2)
        dist.barrier()


@pytest.mark.slow
def test_a_rank_that_aborts_in_a_working_job_is_blamed_itself():
    with pytest.raises(accel.TrainingError, match=r"^rank 1 was killed by SIGABRT"):
        run_distributed(crash_while_working, 3, device="cpu", timeout=TIMEOUT)
