"""Holding a backend to the promise: the same training as in one process."""

import json
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from accel.backends.accelerator import DdpAccelerator
from accel.cluster.job import Job
from accel.cluster.layout import detect_layout
from accel.cluster.placement import ClusterSettings
from accel.cluster.start import run_job
from accel.common.config.blueprint import Blueprint
from accel.common.config.registrable import import_plugins
from accel.common.errors import ConfigurationError, TrainingError
from accel.common.ranks import Ranks
from accel.testing import loop_checks, trainer_checks  # noqa: F401  (they fill CHECKS)
from accel.testing.bench import CHECKS, Bench
from accel.testing.task import build_model, expert_count
from accel.testing.task_checks import TASK_CHECKS

T = TypeVar("T")


def run_distributed(
    function: Callable[[Job], T], num_processes: int = 2, time_limit: float = 120, **settings: Any
) -> list[T]:
    """Call `function(job)` in that many processes, joined in a process group, and return the result of each.

    The function must be importable. `settings` are keys of a config's `distributed` section. If a rank fails, or
    `time_limit` seconds pass, all are ended and a `TrainingError` says why.
    """
    checked = ClusterSettings.from_config({"num_processes": num_processes, "timeout": min(time_limit, 60), **settings})
    return run_job(function, checked, time_limit=time_limit)


@dataclass(frozen=True)
class Report:
    faults: dict[str, str]
    """For each check, what went wrong; empty if it holds."""

    @property
    def failed(self) -> list[str]:
        return [name for name, fault in self.faults.items() if fault]

    def __bool__(self) -> bool:
        return not self.failed

    def __str__(self) -> str:
        lines = []
        for name, fault in self.faults.items():
            lines.append(f"{'FAILS' if fault else 'holds'}  {name:<25} {CHECKS[name].__doc__}")
            if fault:
                lines.append(f"{'':<33}-> {fault}")
        return "\n".join([*lines, f"{len(self.faults) - len(self.failed)} of {len(self.faults)} hold."])


def check_accelerator(
    name_or_config: str | Mapping[str, Any],
    num_processes: int = 3,
    *,
    device: str = "auto",
    only: Sequence[str] | None = None,
    raise_on_failure: bool = True,
    timeout: float = 60,
    backend: str = "auto",
) -> Report:
    """Run the conformance suite on real processes. Raises an `AssertionError` with the table if anything fails.

    A rank waits `timeout` seconds for the others. Under a launcher, that launcher's ranks run it. `backend` is
    torch's communication backend: over Gloo, ranks can share a GPU.
    """
    import_plugins()
    Blueprint.parse(DdpAccelerator, name_or_config).build(world_size=num_processes, local_rank=0)
    if unknown := set(only or []) - CHECKS.keys():
        raise ConfigurationError(f"There is no check named {min(unknown)}. Choose from: {', '.join(CHECKS)}.")
    # Cuts that are given by name are those of the suite's own model, which the tasks' checks don't use.
    has_cuts = isinstance(name_or_config, Mapping) and name_or_config.keys() & {"split_points", "deployment"}
    names = [name for name in CHECKS if (name in only if only is not None else not (has_cuts and name in TASK_CHECKS))]
    cluster: dict[str, Any] = {"device": device, "backend": backend, "timeout": timeout}
    faults: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="accel-check-") as folder:
        while waiting := [name for name in names if name not in faults]:
            run = partial(_run_checks, name_or_config, waiting, Path(folder))
            try:
                time_limit = timeout * (len(waiting) + 1)
                faults |= run_distributed(run, num_processes, time_limit, **cluster)[0]
            except TrainingError as error:  # one check broke the job; the rest get a new one
                if detect_layout():
                    raise
                faults |= {file.stem: json.loads(file.read_text()) for file in Path(folder).glob("*.json")}
                faults[next((name for name in waiting if name not in faults), waiting[-1])] = str(error)
    report = Report({name: faults[name] for name in names})
    if raise_on_failure and not report:
        raise AssertionError(f"{name_or_config} does not conform:\n{report}")
    return report


def _run_checks(config: Any, names: list[str], folder: Path, job: Job) -> dict[str, str]:
    import_plugins()
    logging.getLogger("accel").setLevel(logging.ERROR)
    ranks = Ranks()
    faults = {}
    folder = Path(ranks.broadcast(str(folder)))
    layout = Bench(config, job, folder).accelerator().describe_layout(build_model())
    expert_count.set(2 * layout.experts * layout.tensor if layout.experts > 1 else 0)
    for name in names:
        bench = Bench(config, job, folder / name)
        bench.folder.mkdir(parents=True, exist_ok=True)
        try:
            CHECKS[name](bench)
        except ConfigurationError as error:
            raise TrainingError(str(error)) from error
        found = [fault for theirs in ranks.gather(bench.faults[:1]) for fault in theirs]
        faults[name] = found[0] if found else ""
        if job.rank == 0:
            (folder / f"{name}.json").write_text(json.dumps(faults[name]))
        ranks.barrier()
    return faults
