"""Ctrl-C, a closed terminal, and the way out after a stop."""

import fcntl
import os
import signal
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress

import pytest

from accel.cluster.signals import stop_requests
from tests.cluster.rigs import TRAIN, free_port, processes_in
from tests.support import ACCEL, assert_as_one_process, checkpoints, environment, wait_for, write_config

CTRL_C = b"\x03"


@contextmanager
def handled_by(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def test_in_a_callers_process_the_second_ctrl_c_raises():
    with handled_by(signal.SIGINT, signal.default_int_handler):
        with stop_requests() as request:
            signal.raise_signal(signal.SIGINT)
            assert request.signal_number == signal.SIGINT
            time.sleep(0.1)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_under_nohup_a_hang_up_is_no_request():
    with handled_by(signal.SIGHUP, signal.SIG_IGN), stop_requests() as request:
        signal.raise_signal(signal.SIGHUP)
        assert request.signal_number == 0


@contextmanager
def on_terminal(folder, command):
    """The command in the foreground of a terminal, and the terminal's other end."""

    def prepare():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    master, slave = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
    options = {"cwd": folder, "env": environment(TERM="dumb"), "start_new_session": True, "preexec_fn": prepare}
    with open(master, "r+b", buffering=0) as terminal, subprocess.Popen(command, **streams, **options) as job:
        os.close(slave)
        try:
            yield job, terminal
            wait_for(lambda: not processes_in({job.pid}), 20)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def shown_on(terminal):
    """All that is written, until the last process has let go."""
    text = b""
    with suppress(OSError):
        while more := terminal.read(4096):
            text += more
    return text.decode()


@pytest.mark.slow
@pytest.mark.parametrize("event", ["ctrl-c", "closed"])
def test_the_terminal_stops_a_run_with_a_checkpoint(tmp_path, cli, event):
    config = write_config(
        tmp_path, "torch", 2, loader={"num_workers": 1}, callbacks=[{"type": "mishap", "what": "wait"}]
    )
    with on_terminal(tmp_path, [*ACCEL, *TRAIN]) as (job, terminal):
        wait_for((tmp_path / "run" / "mishap").exists, 200)
        terminal.write(CTRL_C) if event == "ctrl-c" else terminal.close()
        assert job.wait(100) == 75
        if event == "ctrl-c":
            shown = shown_on(terminal)
            assert shown.count("Ctrl-C again leaves at once") == 1 and "Traceback" not in shown
    assert checkpoints(tmp_path / "run") == ["step-00000002"]
    assert cli("train", config, "-s", tmp_path / "run", "-r")[0] == 0
    assert_as_one_process(tmp_path / "run")


@pytest.mark.slow
def test_a_second_ctrl_c_ends_ranks_that_cannot_finish_their_step(tmp_path):
    write_config(tmp_path, "torch", 2, callbacks=[{"type": "mishap", "what": "sleep"}])
    with on_terminal(tmp_path, [*ACCEL, *TRAIN]) as (job, terminal):
        wait_for((tmp_path / "run" / "mishap").exists, 200)
        terminal.write(CTRL_C)
        time.sleep(1)
        terminal.write(CTRL_C)
        assert job.wait(30) == 130
        assert "Traceback" not in shown_on(terminal)


STUCK_IN_C = """
import ctypes, pathlib
from accel.cluster.signals import SecondInterrupt, stop_requests

with stop_requests(SecondInterrupt.EXIT):
    pathlib.Path("stuck").touch()
    ctypes.CDLL(None).getchar()  # goes on after a signal, without a turn for Python's handlers
"""


def test_a_second_ctrl_c_ends_a_command_whose_main_thread_is_in_a_library(tmp_path):
    with on_terminal(tmp_path, [sys.executable, "-c", STUCK_IN_C]) as (job, terminal):
        wait_for((tmp_path / "stuck").exists)
        for _ in range(2):
            time.sleep(0.5)
            terminal.write(CTRL_C)
        assert job.wait(30) == 130


HANGS_IN_TEARDOWN = """
import atexit, time
import torch.distributed as dist
from accel.cluster import job

job._SECONDS_TO_LEAVE = 1
dist.destroy_process_group = lambda: time.sleep(600)
atexit.register(time.sleep, 600)  # as a group's destructor would
"""


@pytest.mark.slow
def test_the_exit_after_a_stop_does_not_wait_for_the_groups_teardown(tmp_path):
    write_config(tmp_path, processes=None, callbacks=[{"type": "mishap", "what": "SIGTERM"}])
    (tmp_path / "hangs.py").write_text(HANGS_IN_TEARDOWN)
    command = [*ACCEL, *TRAIN, "--include-package", "hangs"]
    variables = environment(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, env=variables | {"RANK": rank}, **options) for rank in "01"]
    try:
        messages = [rank.communicate(timeout=200)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [75, 75]
    assert "at step 2" in messages[0] and "at step 2" not in messages[1]
