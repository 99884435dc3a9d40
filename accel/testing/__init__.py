"""For those who write backends: the conformance suite, and running a function on several real processes."""

from accel.testing import quantized_checks, rollout_checks, task_checks  # noqa: F401  (they add to the checks)
from accel.testing.conformance import Report, check_accelerator, run_distributed

__all__ = ["Report", "check_accelerator", "run_distributed"]
