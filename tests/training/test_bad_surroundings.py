"""A closed terminal, a full disk, a file system without locks, and NFS's caches."""

import errno
import fcntl
import json
import os
import pty
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import accel
from accel.common import ranks
from accel.common.ranks import Ranks
from accel.training.run_folder import StepLog
from tests.support import ACCEL, assert_as_one_process, environment, make_config, on_ranks, write_config


@accel.TrainerCallback.register("chatty")
class Chatty(accel.TrainerCallback):
    def on_batch(self, trainer, **kwargs):
        print("a line of the user's own", flush=True)


@accel.TrainerCallback.register("no_room")
class NoRoom(accel.TrainerCallback):
    def on_batch(self, trainer, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "samples.txt")


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def abandoned(make_pair):
    """The writing end of a pipe or a terminal whose other end is closed."""
    other, own = make_pair()
    os.close(other)
    return own


@pytest.mark.slow
@pytest.mark.parametrize(("how", "processes"), [("closed", 2), ("pipe", 2), ("terminal", 1), ("full", 1)])
def test_run_outlives_its_output(tmp_path, how, processes):
    config = write_config(tmp_path, processes=processes, callbacks=["chatty"])
    command = [*ACCEL, "train", config, "-s", tmp_path / "run", "--include-package", __name__]
    if how == "closed":
        command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-", *command]
    pairs = {"pipe": os.pipe, "terminal": pty.openpty}
    output = abandoned(pairs[how]) if how in pairs else os.open("/dev/full", os.O_WRONLY)
    try:
        done = subprocess.run(command, stdout=output, stderr=output, env=environment(), timeout=200, check=False)
    finally:
        os.close(output)
    assert done.returncode == 0
    assert_as_one_process(tmp_path / "run")


def test_closed_streams_are_opened_so_that_workers_inherit_them():
    code = "import os, accel.common.streams as streams; streams.open_closed_streams()\n"
    code += "assert all(map(os.get_inheritable, (0, 1, 2)))"
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-", sys.executable, "-c", code]
    subprocess.run(command, env=environment(), timeout=60, check=True)


@pytest.mark.parametrize(("how", "message"), [("pipe", ""), ("full", "Standard output can't be written: No space")])
def test_a_result_that_cannot_be_printed_is_a_failure_without_a_traceback(how, message):
    output = abandoned(os.pipe) if how == "pipe" else os.open("/dev/full", os.O_WRONLY)
    done = subprocess.run(
        [*ACCEL, "--help"], stdout=output, stderr=subprocess.PIPE, env=environment(), text=True, timeout=60, check=False
    )
    os.close(output)
    assert done.returncode == 1
    assert done.stderr.startswith(message) and len(done.stderr.splitlines()) == bool(message)


def test_run_goes_on_without_its_log_and_its_curves(tmp_path, cli, monkeypatch):
    from tensorboard.summary.writer.record_writer import RecordWriter

    run = tmp_path / "run"
    accel.train(make_config(tmp_path, max_steps=1), run)
    (run / "out.log").unlink()
    (run / "out.log").symlink_to("/dev/full")
    write = RecordWriter.write

    def fill_up(writer, data):
        if b"batch_loss" in data:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(writer, data)

    tracebacks = []
    monkeypatch.setattr(RecordWriter, "write", fill_up)
    monkeypatch.setattr(threading, "excepthook", tracebacks.append)
    config = write_config(tmp_path, callbacks=[{"type": "tensorboard", "summary_interval": 1}])
    status, _, log = cli("train", config, "-s", run, "--recover")
    assert status == 0 and "Traceback" not in log and not tracebacks
    assert log.count("out.log: can't be written") == log.count("/log: can't be written") == 1
    assert_as_one_process(run)


def test_steps_wait_for_room_and_none_is_lost(tmp_path, caplog):
    log = StepLog(tmp_path / "steps.jsonl")
    with files_of_at_most(17):  # in the middle of the second line
        for step in (1, 2, 3):
            log.append({"step": step})
        with pytest.raises(OSError, match="too large"):
            log.flush()
    log.append({"step": 4})
    lines = (tmp_path / "steps.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]
    assert caplog.text.count("can't be written") == 1


def test_anyones_write_to_a_full_disk_is_one_message(tmp_path, cli):
    status, _, err = cli("train", write_config(tmp_path, callbacks=["no_room"]), "-s", tmp_path / "run")
    assert status == 1 and "samples.txt: can't be written: No space" in err and "Traceback" not in err


@pytest.mark.parametrize("name", ["b.safetensors", "b.pt", "folder"])
def test_export_to_a_full_disk_leaves_nothing(tmp_path, cli, name):
    torch.save({"w": torch.ones(1 << 20)}, tmp_path / "a.pt")
    with files_of_at_most(1 << 20):
        status, _, err = cli("consolidate", tmp_path / "a.pt", "--output", tmp_path / name)
    assert status == 2 and f"{name}: can't be written" in err
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_run_needs_no_locks(tmp_path, monkeypatch, caplog, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    accel.train(make_config(tmp_path), tmp_path / "run")
    assert "can't be locked" in caplog.text
    assert_as_one_process(tmp_path / "run")


def look_through_a_stale_cache(folder, job):
    """Rank 1 is told that a new folder is absent until it has opened the one above; of another, for ever."""
    opened = set()
    scandir = os.scandir
    exists = Path.exists
    if job.rank == 1:
        os.scandir = lambda path: opened.add(path) or scandir(path)
        Path.exists = lambda path: folder in opened and path.name != "unshared" and exists(path)
    late = ranks.wait_until_all_see(Ranks(), folder / "new" / "shared")
    ranks.SECONDS_TO_SEE = 0
    return late, ranks.wait_until_all_see(Ranks(), folder / "new" / "unshared")


def test_a_folder_that_shows_late_is_shared_and_one_that_never_does_is_not(tmp_path):
    for name in ("shared", "unshared"):
        (tmp_path / "new" / name).mkdir(parents=True)
    assert on_ranks(partial(look_through_a_stale_cache, tmp_path), 2) == [([], [1])] * 2
