"""The nodes that Slurm or PBS has given a job, and how to start a command on each."""

import itertools
import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from accel.common.errors import ConfigurationError
from accel.common.storage.text_files import read_lines

# Slurm's compact lists of hosts and of task counts.


MAX_HOSTS = 1 << 20

_ENTRY = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand_hosts(text: str) -> list[str]:
    """`gpu[08-10],login` gives gpu08, gpu09, gpu10 and login."""
    if _ENTRY.sub("", text).strip(", \t\r\n"):
        raise _refuse(text, "its brackets don't match")
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        parts = re.split(r"\[(.*?)\]", entry)  # text and ranges take turns
        choices = [_numbers(part, text) if index % 2 else [part] for index, part in enumerate(parts)]
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise _refuse(text, f"it has more than {MAX_HOSTS:,} hosts")
        hosts += map("".join, itertools.product(*choices))
    return hosts


def expand_task_counts(text: str) -> list[int]:
    """`2(x3),1` gives 2, 2, 2 and 1."""
    counts: list[int] = []
    for entry in filter(None, text.split(",")):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,6})\))?", entry)
        if not match:
            raise ConfigurationError(f"'{text[:80]}' is not a list of Slurm task counts.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise _refuse(text, f"'{part[:40]}' is not a range")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise _refuse(text, f"it has more than {MAX_HOSTS:,} hosts")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _refuse(text: str, cause: str) -> ConfigurationError:
    return ConfigurationError(f"Can't read the Slurm node list '{text[:80]}': {cause}.")


# The nodes that Slurm or PBS has given a job, and how to start a command on each.


_TASK_LAYOUT = re.compile(
    r"SLURM_(GPUS|GPUS_PER_(TASK|SOCKET)|(GPU|TRES)_BIND|TRES_PER_TASK|CPUS_PER_(GPU|TASK)"
    r"|NTASKS_PER_(GPU|SOCKET|CORE)|DISTRIBUTION|EXCLUSIVE|HOSTFILE)"
)
"""How the job's own tasks were laid out. srun reads these as options, which would bind or contradict ours."""


@dataclass(frozen=True)
class Allocation:
    scheduler: str
    job_id: str
    hosts: list[str]
    restart_count: int = 0

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        """Return the local commands that run `command` once on each node, with the node's index as last argument.

        That is one command for all nodes, or one for each.
        """
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        """Return the environment for `commands`."""
        return dict(os.environ)


@dataclass(frozen=True)
class SlurmAllocation(Allocation):
    """One task stands for a whole node, with all its GPUs, however the job's own tasks were laid out."""

    cpu_counts: tuple[int, ...] = ()
    """For each host; empty if Slurm didn't say."""

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        # Without --overlap, the step would wait for ever behind another that holds the resources, such as a shell's.
        srun = ["srun", "--overlap", "--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL"]
        gpu_counts = self._gpus_to_ask_for()
        if len(set(gpu_counts)) == 1:
            options = [f"--nodes={len(self.hosts)}", f"--ntasks={len(self.hosts)}"]
            if self.cpu_counts:
                options.append(f"--cpus-per-task={min(self.cpu_counts)}")
            if gpu_counts[0]:
                options.append(f"--gpus-per-node={gpu_counts[0]}")
            return [[*srun, *options, *command, "SLURM_NODEID"]]
        # One step can't have more GPUs on one node than on another.
        commands = []
        for node, host in enumerate(self.hosts):
            options = ["--nodes=1", "--ntasks=1", f"--nodelist={host}"]
            if self.cpu_counts:
                options.append(f"--cpus-per-task={self.cpu_counts[node]}")
            if gpu_counts[node]:
                options.append(f"--gpus={gpu_counts[node]}")
            commands.append([*srun, *options, *command, str(node)])
        return commands

    def environment(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if not _TASK_LAYOUT.fullmatch(name)}

    def _gpus_to_ask_for(self) -> list[int]:
        """Return the GPUs to request on each host. Without that, a step gets one task's share of per-task GPUs."""
        try:
            query = ["scontrol", "--details", "show", "job", self.job_id]
            details = subprocess.run(query, capture_output=True, text=True, errors="replace", check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            here = os.environ.get("SLURM_GPUS_ON_NODE", "")
            is_by_task = "SLURM_GPUS_PER_TASK" in os.environ or "SLURM_NTASKS_PER_GPU" in os.environ
            return [int(here) if is_by_task and here.isdecimal() else 0] * len(self.hosts)
        if re.search(r"TresPerNode=\S*gpu", details) and not re.search(r"TresPerTask=\S*gpu", details):
            return [0] * len(self.hosts)  # the step inherits a count by nodes, with its type
        counts = gpus_by_host(details)
        return [counts.get(host, 0) for host in self.hosts]


def gpus_by_host(details: str) -> dict[str, int]:
    """Parse the lines of `scontrol --details show job` like `Nodes=gpu[1-2] CPU_IDs=0-7 GRES=gpu:a100:2(IDX:0-1)`."""
    counts: dict[str, int] = {}
    for nodes, resources in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", details, re.MULTILINE):
        of_each_type = re.findall(r"(?:^|,)gpu(?::[^:,()]+)?:(\d+)(?=[(,]|$)", resources)
        for host in expand_hosts(nodes):
            counts.setdefault(host, sum(map(int, of_each_type)))  # an array's id also shows its other jobs
    return counts


@dataclass(frozen=True)
class PbsAllocation(Allocation):
    first_lines: tuple[int, ...] = ()
    """Each host's first line in the node file: `pbsdsh -n` counts lines, and there may be one for each core."""

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        return [["pbsdsh", "-n", str(line), "--", *command, str(node)] for node, line in enumerate(self.first_lines)]


def detect_allocation(environment: Mapping[str, str] | None = None) -> Allocation | None:
    environment = os.environ if environment is None else environment
    if environment.get("SLURM_JOB_NODELIST"):
        return _slurm_allocation(environment)
    if os.path.isfile(environment.get("PBS_NODEFILE", "")):
        return _pbs_allocation(environment)
    return None


def _slurm_allocation(environment: Mapping[str, str]) -> SlurmAllocation:
    hosts = expand_hosts(environment["SLURM_JOB_NODELIST"])
    cpu_counts = expand_task_counts(environment.get("SLURM_JOB_CPUS_PER_NODE", ""))
    restarts = environment.get("SLURM_RESTART_COUNT", "")
    return SlurmAllocation(
        "Slurm",
        environment.get("SLURM_JOB_ID", ""),
        hosts,
        restart_count=int(restarts) if restarts.isdecimal() else 0,
        cpu_counts=tuple(cpu_counts) if len(cpu_counts) == len(hosts) else (),
    )


def _pbs_allocation(environment: Mapping[str, str]) -> PbsAllocation:
    node_file = environment["PBS_NODEFILE"]
    first_lines: dict[str, int] = {}
    for index, host in enumerate(filter(None, map(str.strip, read_lines(node_file)))):
        first_lines.setdefault(host, index)
    if not first_lines:
        raise ConfigurationError(f"{node_file}: PBS's node file is empty.")
    job_id = environment.get("PBS_JOBID", "")
    return PbsAllocation("PBS", job_id, list(first_lines), first_lines=tuple(first_lines.values()))
