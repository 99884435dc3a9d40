"""Running a test's function on several processes."""

from collections.abc import Callable
from typing import Any, TypeVar

from accel.cluster.job import Job
from accel.cluster.settings import ClusterSettings
from accel.cluster.start import run_job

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
