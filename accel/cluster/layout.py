"""A process's rank and rendezvous address, read from its launcher: torchrun, Open MPI, MPICH, PALS or srun."""

import importlib.util
import os
import re
import shlex
import socket
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from accel.cluster.allocation import detect_allocation, expand_hosts, expand_task_counts
from accel.cluster.restarts import Attempt
from accel.common.config.registrable import Registrable
from accel.common.errors import ConfigurationError
from accel.common.processes import ancestors_commands

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Layout:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    """If the launcher doesn't give it, it is worked out at the rendezvous; so is `local_size`."""
    local_size: int | None = None
    address: str | None = None
    """The host of rank 0."""
    port: int | None = None
    """Unset: the ranks find each other among ports that are derived from `job_id`."""
    store_is_served: bool = False
    """Whether the launcher already listens at that port."""
    job_id: str = ""
    """The same for all ranks of a job, after a restart too."""
    launch_id: str = ""
    """Tells the ranks of this launch from those of another in the same job, such as a second `mpiexec`'s."""
    restart_count: int = 0
    """The restarts by the launcher or the scheduler."""
    attempt: Attempt = Attempt()  # noqa: RUF009
    """The command's own."""


class Launcher(Registrable):
    """A program that starts the ranks, recognised by the environment variables that it sets."""

    precedence: ClassVar[int] = 0
    """Launchers nest, and the innermost counts: of those that are detected, the lowest number wins."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment

    def detect(self) -> bool:
        """Whether this launcher started the process."""
        raise NotImplementedError

    def layout(self) -> Layout:
        raise NotImplementedError

    def number(self, name: str) -> int:
        value = self.environment.get(name)
        if value is None or not value.strip().isdecimal():
            found = "is not set" if value is None else f"is '{value}', not a number"
            raise ConfigurationError(f"The environment looks like {type(self).__name__}'s, but {name} {found}.")
        return int(value)

    def optional_number(self, name: str) -> int | None:
        return self.number(name) if self.environment.get(name) else None


def detect_layout(environment: Mapping[str, str] | None = None) -> Layout | None:
    """Return the layout that the innermost launcher gave this process; `None` if there is no launcher."""
    launchers = [
        Launcher.by_name(name)(os.environ if environment is None else environment) for name in Launcher.list_available()
    ]
    for launcher in sorted(launchers, key=lambda launcher: launcher.precedence):
        if launcher.detect():
            layout: Layout = launcher.layout()
            if layout.rank >= layout.world_size:
                raise ConfigurationError(
                    f"{layout.launcher} gives this process rank {layout.rank} of {layout.world_size}."
                )
            return layout
    return None


def is_first_rank() -> bool:
    """Whether this process is its launcher's rank 0, or has no launcher."""
    layout = detect_layout()
    return layout is None or layout.rank == 0


# The built-in launchers.


@Launcher.register("torchrun")
class Torchrun(Launcher):
    """torchrun, static or elastic; `torch.distributed.launch`; and whatever else sets RANK and WORLD_SIZE."""

    precedence = 10

    def detect(self) -> bool:
        return "RANK" in self.environment and "WORLD_SIZE" in self.environment

    def layout(self) -> Layout:
        restarts = ("TORCHELASTIC_RESTART_COUNT", "ACCEL_RESTART_COUNT", "SLURM_RESTART_COUNT")
        return Layout(
            launcher="torchrun",
            rank=self.number("RANK"),
            world_size=self.number("WORLD_SIZE"),
            local_rank=self.optional_number("LOCAL_RANK"),
            local_size=self.optional_number("LOCAL_WORLD_SIZE"),
            address=self.environment.get("MASTER_ADDR"),
            port=self.optional_number("MASTER_PORT"),
            store_is_served=self.environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            job_id=self.environment.get("TORCHELASTIC_RUN_ID", ""),
            restart_count=sum(self.optional_number(name) or 0 for name in restarts),
        )


class _Mpi(Launcher):
    """MPI launchers number the ranks, but don't say where rank 0 is."""

    def first_host(self, is_one_node: bool) -> str | None:
        if is_one_node:
            return LOOPBACK
        if "MASTER_ADDR" in self.environment:
            return self.environment["MASTER_ADDR"]
        if importlib.util.find_spec("mpi4py"):
            from mpi4py import MPI  # importing it initialises MPI, which is safe only here

            if MPI.COMM_WORLD.size > 1:
                name = bytearray(socket.gethostname().encode().ljust(256))
                MPI.COMM_WORLD.Bcast(name, root=0)
                return name.decode().strip()
        allocation = detect_allocation(self.environment)
        return allocation.hosts[0] if allocation else None

    def scheduler_job(self) -> str:
        return self.environment.get("SLURM_JOB_ID") or self.environment.get("PBS_JOBID", "")


@Launcher.register("openmpi")
class OpenMpi(_Mpi):
    """Open MPI's `mpirun`."""

    precedence = 20

    def detect(self) -> bool:
        return "OMPI_COMM_WORLD_RANK" in self.environment

    def layout(self) -> Layout:
        world_size = self.number("OMPI_COMM_WORLD_SIZE")
        local_size = self.number("OMPI_COMM_WORLD_LOCAL_SIZE")
        namespace = self.environment.get("PMIX_NAMESPACE", "")
        # Failing all else, rank 0 is most likely on the host of mpirun itself.
        mpirun_host = re.search(r"tcp://([\d.]+)", self.environment.get("OMPI_MCA_orte_hnp_uri", ""))
        return Layout(
            launcher="openmpi",
            rank=self.number("OMPI_COMM_WORLD_RANK"),
            world_size=world_size,
            local_rank=self.number("OMPI_COMM_WORLD_LOCAL_RANK"),
            local_size=local_size,
            address=self.first_host(local_size == world_size) or (mpirun_host[1] if mpirun_host else None),
            port=self.optional_number("MASTER_PORT"),
            job_id=f"{self.scheduler_job()}/{namespace}",
            launch_id=namespace,
        )


@Launcher.register("mpich")
class Mpich(_Mpi):
    """Hydra, the `mpiexec` of MPICH and Intel MPI."""

    precedence = 30

    def detect(self) -> bool:
        # `srun --mpi=pmi2` and PALS set PMI_RANK too, but not Hydra's local rank.
        is_other = "SLURM_STEP_ID" in self.environment or "PALS_RANKID" in self.environment
        is_hydra = "MPI_LOCALRANKID" in self.environment or not is_other
        return is_hydra and ("PMI_RANK" in self.environment or "PMI_ID" in self.environment)

    def layout(self) -> Layout:
        if "PMI_RANK" not in self.environment:
            raise ConfigurationError("`mpiexec -pmi-port` doesn't tell a process its rank. Leave that option out.")
        world_size = self.number("PMI_SIZE")
        local_size = self.optional_number("MPI_LOCALNRANKS")
        control = self._control_address()
        # Failing all else, rank 0 is most likely on the host of mpiexec itself.
        mpiexec_host = control.rpartition(":")[0] or None
        return Layout(
            launcher="mpich",
            rank=self.number("PMI_RANK"),
            world_size=world_size,
            local_rank=self.optional_number("MPI_LOCALRANKID"),
            local_size=local_size,
            address=self.first_host(world_size in (1, local_size)) or mpiexec_host,
            port=self.optional_number("MASTER_PORT"),
            job_id=self.scheduler_job(),
            launch_id=self.environment.get("I_MPI_HYDRA_UUID") or control or shlex.join([os.getcwd(), *sys.argv[1:]]),
        )

    @staticmethod
    def _control_address() -> str:
        """Return mpiexec's address from its proxy's command line. No environment variable identifies a launch."""
        for words in ancestors_commands():
            if "hydra" in os.path.basename(words[0]) and "--control-port" in words[:-1]:
                return words[words.index("--control-port") + 1]
        return ""


# The C structures of PALS's apinfo file. The header is the format's version and the file's size, and then for each
# table the size of an entry, the offset and the count. Versions differ only in what follows these four tables.
_PALS_HEADER = struct.Struct("@iN" + "NNi" * 4)  # network profiles, commands, ranks, nodes
_PALS_RANK = struct.Struct("@iii")  # local rank, command, node
_PALS_NODE = struct.Struct("@i64s")  # id, host name


def _read_apinfo(path: str) -> tuple[int, int, str]:
    """Return the numbers of ranks and of nodes, and rank 0's host, which PALS's variables don't always give."""
    try:
        data = Path(path).read_bytes()
        fields = _PALS_HEADER.unpack_from(data)
        _, ranks_offset, world_size = fields[8:11]
        node_size, nodes_offset, node_count = fields[11:14]
        _, _, first_node = _PALS_RANK.unpack_from(data, ranks_offset)
        if world_size < 1 or not 0 <= first_node < node_count:
            raise ValueError("its counts make no sense")
        _, name = _PALS_NODE.unpack_from(data, nodes_offset + first_node * node_size)
        return world_size, node_count, name.partition(b"\0")[0].decode()
    except (OSError, ValueError, OverflowError, struct.error) as error:
        raise ConfigurationError(
            f"PALS_APINFO: can't read the number of ranks from '{path}': {error}. Export it as PMI_SIZE."
        ) from None


@Launcher.register("pals")
class Pals(_Mpi):
    """HPE Cray's PALS: the `mpiexec` and `aprun` of Cray machines that run PBS."""

    precedence = 35

    def detect(self) -> bool:
        # srun sets PALS's variables too, for Cray's MPI library.
        return "PALS_RANKID" in self.environment and "SLURM_STEP_ID" not in self.environment

    def layout(self) -> Layout:
        local_size = self.optional_number("PALS_LOCAL_SIZE") or self.optional_number("PMI_LOCAL_SIZE")
        world_size = self.optional_number("PMI_SIZE")  # not set where PALS speaks PMIx
        try:
            world_size, node_count, first_host = _read_apinfo(self.environment.get("PALS_APINFO", ""))
        except ConfigurationError:
            if world_size is None:
                raise
            address = self.first_host(world_size in (1, local_size))
        else:
            address = LOOPBACK if node_count == 1 else self.environment.get("MASTER_ADDR") or first_host
        return Layout(
            launcher="pals",
            rank=self.number("PALS_RANKID"),
            world_size=world_size,
            local_rank=self.optional_number("PALS_LOCAL_RANKID"),
            local_size=local_size,
            address=address,
            port=self.optional_number("MASTER_PORT"),
            job_id=self.scheduler_job(),
            launch_id=self.environment.get("PALS_APID", ""),
        )


@Launcher.register("srun")
class Srun(Launcher):
    """Slurm's `srun`. A batch script has a rank and a task count too, but no step."""

    precedence = 40
    _FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps

    def detect(self) -> bool:
        if "SLURM_STEP_ID" not in self.environment or "SLURM_STEP_NUM_TASKS" not in self.environment:
            return False
        step = self.environment["SLURM_STEP_ID"]
        is_shell = "SLURM_PTY_PORT" in self.environment and self.number("SLURM_STEP_NUM_TASKS") == 1
        return step.isdecimal() and int(step) < self._FIRST_SPECIAL_STEP and not is_shell

    def layout(self) -> Layout:
        hosts = expand_hosts(self.environment.get("SLURM_STEP_NODELIST", ""))
        counts = expand_task_counts(self.environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        node = self.number("SLURM_NODEID")
        step = f"{self.environment.get('SLURM_JOB_ID')}.{self.environment['SLURM_STEP_ID']}"
        return Layout(
            launcher="srun",
            rank=self.number("SLURM_PROCID"),
            world_size=self.number("SLURM_STEP_NUM_TASKS"),
            local_rank=self.number("SLURM_LOCALID"),
            local_size=counts[node] if node < len(counts) else None,
            address=LOOPBACK if len(hosts) == 1 else self.environment.get("MASTER_ADDR") or next(iter(hosts), None),
            port=self.optional_number("MASTER_PORT"),
            job_id=step,
            launch_id=step,
            restart_count=self.optional_number("SLURM_RESTART_COUNT") or 0,
        )
