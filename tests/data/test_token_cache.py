import errno
import fcntl
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accel import ConfigurationError
from accel.data import token_cache
from accel.data.token_cache import cached_rows
from tests.common.test_paths import no_locks

ROWS = [[1, 2, 3], [70_000], [4, 5]]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text("some text")
    return tmp_path / "cache" / "tokens"


def load(cache, make_rows=lambda: map(np.array, ROWS)):
    rows = cached_rows(str(cache.parents[1] / "a.txt"), "settings", 100_000, make_rows)
    rows = pickle.loads(pickle.dumps(rows))  # as for a loader's worker
    return [rows[index].tolist() for index in range(len(rows.lengths))]


def fill_disk(monkeypatch, code):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)


def test_without_locks_several_may_write_at_once(cache, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    all_are_writing = threading.Barrier(3, timeout=60)

    def make_rows():
        all_are_writing.wait()
        yield from map(np.array, ROWS)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: load(cache, make_rows), range(3))) == [ROWS] * 3
    assert sorted(path.suffix for path in cache.iterdir()) == [".index", ".lock", ".tokens"]
    assert load(cache, make_rows=None) == ROWS


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_only_a_large_text_needs_room_in_the_cache(cache, monkeypatch, caplog, code):
    fill_disk(monkeypatch, code)
    assert load(cache) == ROWS
    assert os.strerror(code) in caplog.text and "in memory" in caplog.text
    monkeypatch.setattr(token_cache, "_MAX_UNCACHED_BYTES", 4)
    with pytest.raises(ConfigurationError, match=r"cache can't be written.*ACCEL_CACHE_DIR"):
        load(cache)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def test_a_finished_entry_is_used_without_writing(cache):
    load(cache)
    next(cache.glob("*.lock")).unlink()
    assert load(cache, make_rows=None) == ROWS
    assert sorted(path.suffix for path in cache.iterdir()) == [".index", ".tokens"]


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("suffix", [".index", ".tokens"])
def test_a_cut_entry_is_made_again(cache, monkeypatch, suffix, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    load(cache)
    os.truncate(next(cache.glob(f"*{suffix}")), 16)
    assert load(cache) == ROWS
    assert load(cache, make_rows=None) == ROWS
