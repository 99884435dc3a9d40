"""The nodes that Slurm or PBS has given a job, and how to start a command on each."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from accel.cluster.node_lists import expand_hosts
from accel.common.errors import ConfigurationError
from accel.common.text_files import read_lines


@dataclass(frozen=True)
class Allocation:
    scheduler: str
    job_id: str
    hosts: list[str]
    restart_count: int = 0

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        """What to run here so that `command` runs once on each node, with the node's index as its last argument."""
        raise NotImplementedError


@dataclass(frozen=True)
class SlurmAllocation(Allocation):
    cpus_per_node: int | None = None

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        nodes = len(self.hosts)
        # One task stands for the whole node, however the job's own tasks were laid out.
        options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL"]
        if self.cpus_per_node:
            options.append(f"--cpus-per-task={self.cpus_per_node}")
        return [["srun", *options, *command, "SLURM_NODEID"]]


@dataclass(frozen=True)
class PbsAllocation(Allocation):
    first_lines: tuple[int, ...] = ()
    """For each host, where it first stands in the node file: `pbsdsh -n` counts lines, and there may be one a core."""

    def commands(self, command: Sequence[str]) -> list[list[str]]:
        return [["pbsdsh", "-n", str(line), "--", *command, str(node)] for node, line in enumerate(self.first_lines)]


def detect_allocation(environment: Mapping[str, str] | None = None) -> Allocation | None:
    environment = os.environ if environment is None else environment
    if environment.get("SLURM_JOB_NODELIST"):
        counts = [entry.partition("(")[0] for entry in environment.get("SLURM_JOB_CPUS_PER_NODE", "").split(",")]
        restarts = environment.get("SLURM_RESTART_COUNT", "")
        return SlurmAllocation(
            "Slurm",
            environment.get("SLURM_JOB_ID", ""),
            expand_hosts(environment["SLURM_JOB_NODELIST"]),
            restart_count=int(restarts) if restarts.isdecimal() else 0,
            cpus_per_node=min(map(int, counts)) if all(map(str.isdecimal, counts)) else None,
        )
    if os.path.isfile(node_file := environment.get("PBS_NODEFILE", "")):
        first_lines: dict[str, int] = {}
        for index, host in enumerate(filter(None, map(str.strip, read_lines(node_file)))):
            first_lines.setdefault(host, index)
        if not first_lines:
            raise ConfigurationError(f"{node_file}: PBS's node file is empty.")
        return PbsAllocation("PBS", environment.get("PBS_JOBID", ""), list(first_lines), 0, tuple(first_lines.values()))
    return None
