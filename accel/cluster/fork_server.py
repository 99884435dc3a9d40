"""Imported first by the process that workers are forked from, and nowhere else.

A scheduler signals every process of a job. The server must live on to report how the workers exit.
"""

import os
import signal

from accel.common.processes import STOP_SIGNALS

signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS))
