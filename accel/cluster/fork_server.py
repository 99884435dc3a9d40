"""Imported first by the process that workers are forked from, and nowhere else.

A scheduler signals every process of a job. The server must live on to report how the workers exit.

The server collects no garbage, and workers leave its objects alone: they are modules that stay, and scanning them would
slow the imports and copy their pages into every worker.
"""

import gc
import os
import signal

from accel.common.processes import STOP_SIGNALS

_SERVER = os.getpid()


def _start_child() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if os.getppid() == _SERVER:  # a worker's own children run this too
        gc.freeze()
        gc.enable()


gc.disable()
signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
os.register_at_fork(after_in_child=_start_child)
