"""One process on the CUDA stand-in as the first rank of a large job, whose other ranks are taken to be like it.

The device's collectives go through torch's real NCCL process group, over the stand-in. The hosts' go through torch's
fake one, which answers a gather with copies of this rank's part. What needs other ranks to exist is left out: the check
of their order, the commit of a checkpoint, and the digests of the base's files.
"""

import importlib
from collections import deque
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import _create_fake_pg

from accel.backends.auto import AutoAccelerator
from accel.checkpoint import writer
from accel.checkpoint.tensors import even_share
from accel.cluster import job as cluster_job
from accel.cluster.rendezvous import Member
from accel.common import devices
from accel.common.ranks import open_host_group
from accel.common.storage import cache
from accel.costs import bank, memory
from accel.costs.pricing import Hardware
from accel.parallel.data_parallel.collective_order import CollectiveOrder
from accel.parallel.expert import split
from accel.parallel.pipeline import stage
from accel.parallel.pipeline.messages import Message
from accel.run import train

_HOST_BACKEND = f"fake_{devices.HOST_BACKEND}"
_TIMEOUT = timedelta(hours=1)


class _LaterStages:
    """In the place of the first stage's messenger. Under 1F1B, gradients come back in the order of its messages."""

    def __init__(self, *unused):
        self._sent = deque()

    def send(self, message, receiver, lane):
        self._sent.append({number: tensor for number, tensor in message.tensors.items() if tensor.requires_grad})

    def receive(self, sender):
        return self

    def wait(self):
        return Message(None, {number: torch.empty_like(tensor) for number, tensor in self._sent.popleft().items()})

    def finish(self):
        self._sent.clear()


def stand_for(cluster):
    """From now on, `accel.train` runs this process as rank 0 of the cluster."""
    importlib.import_module("tests.gpu.without_values")
    device = devices.device_at(0)
    devices.activate(device)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=cluster.ranks, timeout=_TIMEOUT)
    dist.Backend.register_backend(_HOST_BACKEND, _create_fake_pg, extended_api=True, devices=[devices.HOST.type])
    new_group = dist.new_group

    def without_peers(ranks=None, timeout=None, backend=None, **options):
        return new_group(ranks, timeout, _HOST_BACKEND if backend == devices.HOST_BACKEND else backend, **options)

    dist.new_group = without_peers
    open_host_group(_TIMEOUT)
    job = cluster_job.Job(
        launcher="none",
        rank=0,
        world_size=cluster.ranks,
        local_rank=0,
        local_size=cluster.gpus,
        device=device,
        backend="nccl",
        address="localhost",
        timeout=_TIMEOUT.total_seconds(),
        members=[Member.this_process()] * cluster.ranks,
    )

    def stated_hardware(auto, amp_dtype):
        network = bank.choose_network(device, True, cluster.ranks, cluster.gpus, cluster.bandwidth, cluster.latency)
        return Hardware(bank.choose_rates(True, amp_dtype is not None), network), auto.memory_limit

    def write_own_part(write, commit, folder, staging, ranks):
        staging.mkdir(parents=True)
        write()

    def evenly(counts, ranks, pairs):
        """The router's choices have no values, so the tokens are taken to spread evenly over the experts."""
        return [[even_share(pairs, rank, ranks).numel for rank in range(ranks)]] * 2

    cluster_job._current = job
    train.run_job = lambda function, *unused, **unused_options: [function(job)]
    AutoAccelerator.measure = stated_hardware
    memory._least_share = lambda device, share: share(1)
    CollectiveOrder._agree_on = lambda *unused: None
    split.rows_by_rank = evenly
    stage.Messenger = _LaterStages
    writer._write_and_commit = write_own_part
    cache.file_digest = lambda path, part=None: "0" * 64
