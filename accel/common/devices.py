"""The only module that names device types. All other code asks here, and so runs on any accelerator."""

import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from accel.common.errors import ConfigurationError
from accel.common.processes import usable_cores

HOST = torch.device("cpu")
META = torch.device("meta")
GPU = torch.device("cuda")
"""NVIDIA's or AMD's. A plan names it also on a machine that has none."""
HOST_BACKEND = "gloo"

# The CPU's allocator, a device's runtime and libraries such as cuBLAS raise a plain RuntimeError.
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory|std::bad_alloc|_ALLOC_FAILED")


class _Planning:
    """A plain object, which `torch.compile` can read."""

    is_for_accelerator = False


_planning = _Planning()


def is_host(device: torch.device) -> bool:
    return device.type == HOST.type


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU.type


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether it is a GPU that multiplies bfloat16 in hardware. One that is not on this machine is taken to."""
    if not is_gpu(device) or not torch.cuda.is_available():
        return is_gpu(device)
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def has_flash_attention(device: torch.device) -> bool:
    """It came with the same generation of GPUs as bfloat16."""
    return has_bfloat16(device) and torch.backends.cuda.is_flash_attention_available()


def has_host_kernels(device: torch.device) -> bool:
    """For code that computes in one way on the CPU, and in another on an accelerator."""
    return is_host(device) and not _planning.is_for_accelerator


def is_planning_for_accelerator() -> bool:
    return _planning.is_for_accelerator


@contextmanager
def planning_for_accelerator() -> Iterator[None]:
    """Have tensors on the host take an accelerator's code paths, so that its memory can be counted without one."""
    outer = _planning.is_for_accelerator
    _planning.is_for_accelerator = True
    try:
        yield
    finally:
        _planning.is_for_accelerator = outer


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype of matmuls under the active autocast, or None if autocast is off."""
    # The meta device has no autocast, and raises. Asking `is_autocast_available` would break a compiled graph.
    if device.type == META.type or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def accelerator_type() -> str | None:
    """The type of this machine's accelerators, if it has any that can take part in collectives."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None or found.type == "mps" else found.type


def device_count() -> int:
    return torch.accelerator.device_count() if accelerator_type() else 0


def device_at(index: int | torch.device) -> torch.device:
    """The device for AllenNLP's `cuda_device`: -1 is the CPU."""
    if isinstance(index, torch.device):
        return index
    if index < 0:
        return HOST
    if index >= device_count():
        raise ConfigurationError(f"Device {index} was asked for, but this process sees {device_count()} GPUs.")
    return torch.device(str(accelerator_type()), index)


def activate(device: torch.device) -> None:
    if not is_host(device):
        torch.accelerator.set_device_index(device)
    if is_gpu(device) and not any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
        # A saved activation that is cut from a huge free block pins all of it. On long rows that wastes a quarter of
        # the memory.
        torch._C._accelerator_setAllocatorSettings("max_split_size_mb:512")


def synchronize(device: torch.device) -> None:
    if not is_host(device):
        torch.accelerator.synchronize(device)


def read_numbers(*scalars: torch.Tensor | float) -> list[float]:
    """Return the values as floats, in one device-to-host copy, since each copy synchronises with the device."""
    on_device = [scalar for scalar in scalars if isinstance(scalar, torch.Tensor) and not is_host(scalar.device)]
    if not on_device:
        return [float(scalar) for scalar in scalars]
    values = torch.stack([scalar.double().reshape(()) for scalar in on_device]).to(HOST).tolist()
    read = dict(zip(map(id, on_device), values, strict=True))
    return [read[id(scalar)] if id(scalar) in read else float(scalar) for scalar in scalars]


def default_backend(device: torch.device) -> str:
    return HOST_BACKEND if is_host(device) else dist.get_default_backend_for_device(device)


def check_backend(backend: str, device: torch.device) -> None:
    if backend == "mpi" and not dist.is_mpi_available():
        raise ConfigurationError(
            "distributed.backend: this build of torch has no MPI. Install the plugin in plugins/mpi and set "
            "distributed.ddp_accelerator to 'mpi', which reduces gradients through mpi4py; or leave the backend "
            "as 'auto', which works under mpirun too."
        )
    usable = [
        name
        for name, types in dist.Backend.backend_capability.items()
        if device.type in types and name != "fake" and dist.is_backend_available(name)
    ]
    if backend not in usable:
        raise ConfigurationError(
            f"distributed.backend: '{backend}' is not available for {device.type} in this build of torch. "
            f"Choose from: auto, {', '.join(usable)}."
        )


def collective_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """Return the device that a tensor must be on for the group's collectives."""
    backend = str(dist.get_backend(group))
    if HOST_BACKEND in backend or backend == "mpi" or accelerator_type() is None:
        return HOST
    return device_at(torch.accelerator.current_device_index())


def rng_state(device: torch.device) -> dict[str, torch.Tensor]:
    """The state of torch's generators, by device type."""
    state = {HOST.type: torch.get_rng_state()}
    if not is_host(device):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(device: torch.device, state: dict[str, torch.Tensor]) -> None:
    torch.set_rng_state(state[HOST.type])
    if not is_host(device) and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether matrix products in this half-precision type have no hardware behind them."""
    if not is_host(device):
        return False
    flags = set(_cpu_info("flags").split()) | set(_cpu_info("Features").split())
    native = {"avx512_bf16", "amx_bf16", "bf16"} if dtype == torch.bfloat16 else {"avx512_fp16", "amx_fp16", "asimdhp"}
    return bool(flags) and not flags & native


def has_slow_blas(device: torch.device) -> bool:
    """Whether it is AMD's Zen 5 or later, whose 512-bit vector units oneDNN uses, and MKL doesn't."""
    if not (is_host(device) and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    is_recent_amd = _cpu_info("vendor_id") == "AuthenticAMD" and int(_cpu_info("cpu family") or 0) >= 26
    return is_recent_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def device_name(device: torch.device) -> str:
    if is_host(device):
        return _cpu_info("model name") or platform.machine()
    return str(torch.get_device_module(device).get_device_name(device))


def total_memory(device: torch.device) -> int:
    """Return the device's memory in bytes. The host's is shared by the ranks on it, and bounded by the job's cgroup."""
    if not is_host(device):
        return int(torch.get_device_module(device).get_device_properties(device).total_memory)
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):
                total = min(total, int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    return total


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if not is_host(device):
        return int(torch.accelerator.max_memory_allocated(device))
    with suppress(OSError, IndexError):  # getrusage would count what the process that started this one held
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_failure(error: BaseException | None) -> BaseException | None:
    """Return the error, or the one that it was raised from, if that says that the device's or host's memory ran out."""
    while error is not None:
        is_said = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
        if is_said or isinstance(error, torch.OutOfMemoryError | MemoryError):
            return error
        error = error.__cause__
    return None


def thread_share(processes: int) -> int:
    """Return the threads for each of `processes` that share this one's cores, unless OMP_NUM_THREADS is set."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked) if asked.isdecimal() else min(torch.get_num_threads(), len(usable_cores())) // processes)


def _cpu_info(field: str) -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            name, _, value = line.partition(":")
            if name.strip() == field:
                return value.strip()
    return ""
