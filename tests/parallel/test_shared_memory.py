import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import accel
from accel.parallel.data_parallel import shared_memory
from accel.parallel.data_parallel.shared_memory import SharedMemoryReducer
from accel.testing import run_distributed
from accel.testing.task import build_model, make_rows, pad
from tests.support import is_running

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="shared-memory reduction needs Linux")


def averages(hosts, job):
    shared_memory.host_identity = lambda: hosts[job.rank]
    reducer, crossing, all_reduce = SharedMemoryReducer.connect(), [], dist.all_reduce
    dist.all_reduce = lambda tensor, **options: crossing.append(tensor.numel()) or all_reduce(tensor, **options)
    sizes = [1, 2, 1000, 1_000_003, 5]
    for size, dtype in zip(
        sizes, [torch.float32, torch.float64, torch.bfloat16, torch.float32, torch.float32], strict=True
    ):
        parts = [
            torch.randn(size, generator=torch.Generator().manual_seed(rank)).to(dtype) for rank in range(job.world_size)
        ]
        reducer.average(mine := parts[job.rank].clone())
        torch.testing.assert_close(
            mine.double(), torch.stack(parts).double().mean(0), atol=0.03 if size == 1000 else 1e-6, rtol=0
        )
    return mine.tolist(), sum(crossing) / sum(sizes)


@pytest.mark.parametrize(
    ("hosts", "copies"), [("aa", [0, 0]), ("aaa", [0, 0, 0]), ("aaab", [1, 0, 0, 1]), ("abab", [1, 1, 0, 0])]
)
def test_average_is_right_and_one_copy_leaves_each_host(hosts, copies):
    results = run_distributed(partial(averages, hosts), len(hosts), device="cpu")
    assert all(values == results[0][0] for values, _ in results) and [crossed for _, crossed in results] == copies


def shared_files():
    """What this process has mapped as shared. A listing of /dev/shm would also show other programs' files."""
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return {fields[5] for fields in maps if fields[1].endswith("s")}


def lose_a_peer(number, folder, job):
    before = shared_files()
    reducer = SharedMemoryReducer.connect()
    (folder / str(os.getpid())).write_text("\n".join(shared_files() - before))
    dist.barrier()
    if job.rank == 1:
        os.kill(os.getpid(), number)
    reducer.average(torch.ones(9))


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "rank 1 was killed"), (signal.SIGSTOP, "rank 1 .* froze")]
)
@pytest.mark.slow
def test_lost_peer_ends_the_wait_and_leaves_nothing_behind(number, message, tmp_path):
    with pytest.raises(accel.TrainingError, match=message):
        run_distributed(partial(lose_a_peer, number, tmp_path), 3, device="cpu", timeout=3)
    # The memory has no name in any file system, so it is gone with the last process that mapped it.
    ranks = list(tmp_path.iterdir())
    assert [rank.read_text() for rank in ranks] == ["/memfd:accel-gradients (deleted)"] * 3
    assert not any(is_running(int(rank.name)) for rank in ranks)


def which_reduces(job):
    used = []
    for case in ("default", "off", "hook", "no memory"):
        _, wrapped = accel.TorchDdpAccelerator(shared_memory=case != "off").wrap_model(build_model())
        if case == "hook":
            wrapped.model.register_comm_hook(None, allreduce_hook)
        if case == "no memory" and job.rank == 0:
            os.posix_fallocate = lambda *arguments: os.close(-1)
        wrapped.model(**pad(make_rows(2, job.rank)))["loss"].backward()
        used.append((wrapped.communication_seconds > 0, round(float(wrapped.grad_norm()), 5)))
    return used


def test_it_is_the_default_and_gives_way():
    first, second = run_distributed(which_reduces, 2, device="cpu", timeout=5)
    assert (
        first == second
        and [shared for shared, _ in first] == [True, False, False, False]
        and len({norm for _, norm in first}) == 1
    )
