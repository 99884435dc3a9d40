"""For those who write backends: the conformance suite, and running a function on several real processes."""

from accel.testing.conformance import Report, check_accelerator
from accel.testing.processes import run_distributed

__all__ = ["Report", "check_accelerator", "run_distributed"]
