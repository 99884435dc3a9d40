"""The `mpi` backend: DistributedDataParallel whose gradients are reduced by MPI, through mpi4py."""

import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel import ConfigurationError, DdpAccelerator, DdpWrappedModel, TorchDdpAccelerator, init_distributed

_MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")


@DdpAccelerator.register("mpi")
class MpiAccelerator(TorchDdpAccelerator):
    """As `torch`, with gradients reduced by MPI; everything else stays on torch's backend. Start it with mpirun.

    Gradients on a GPU pass through main memory, unless `device_aware` says that the MPI library can read them.
    """

    def __init__(self, *, device_aware: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.device_aware = device_aware

    def wrap_model(self, model: nn.Module) -> tuple[nn.Module, DdpWrappedModel]:
        model, wrapped = super().wrap_model(model)
        if self.world_size > 1:
            wrapped.model.register_comm_hook(_Reducer(self.world_size, self.device_aware), _Reducer.hook)
        return model, wrapped


class _Reducer:
    def __init__(self, world_size: int, device_aware: bool) -> None:
        if not any(name in os.environ for name in _MPI_VARIABLES):
            raise ConfigurationError(
                "The 'mpi' backend needs its ranks to be started by mpirun, or by srun --mpi=pmix."
            )
        from mpi4py import MPI  # importing it initialises MPI, so that waits until a run asks for it

        if MPI.COMM_WORLD.size != world_size:
            raise ConfigurationError(
                f"MPI sees {MPI.COMM_WORLD.size} ranks, and the job has {world_size}. "
                "Is mpi4py using the same MPI library as the launcher?"
            )
        self._mpi = MPI
        self._world_size = world_size
        self._device_aware = device_aware
        self._pending: list[tuple[Any, torch.Tensor, torch.Tensor, torch.futures.Future]] = []

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Starts each bucket's all-reduce without waiting, and finishes them all at the last."""
        gradients = bucket.buffer().div_(self._world_size)
        future = torch.futures.Future[torch.Tensor]()
        sent = gradients if self._device_aware else gradients.cpu()
        sent = sent.float() if sent.element_size() < 4 else sent  # MPI has no half-precision sum
        if not sent.is_cpu:
            torch.accelerator.synchronize()
        request = self._mpi.COMM_WORLD.Iallreduce(self._mpi.IN_PLACE, sent.numpy() if sent.is_cpu else sent)
        self._pending.append((request, sent, gradients, future))
        self._mpi.Request.Testall([request for request, *_ in self._pending])  # MPI makes progress only when called
        if bucket.is_last():
            self._wait()
        return future

    def _wait(self) -> None:
        pending = self._pending
        self._pending = []
        deadline = time.monotonic() + init_distributed().timeout
        while not self._mpi.Request.Testall([request for request, *_ in pending]):  # MPI's own wait has no timeout
            if time.monotonic() > deadline:
                raise dist.DistBackendError("Timed out waiting for an MPI all-reduce.")
            os.sched_yield()
        for _, sent, gradients, future in pending:
            future.set_result(gradients if sent is gradients else gradients.copy_(sent))
