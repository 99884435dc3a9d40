"""The cache of tokenised files."""

import errno
import fcntl
import os
import pickle
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel import ConfigurationError, DataError, DatasetReader
from accel.cluster.signals import stop_requests
from accel.common import data_warnings
from accel.common.errors import Preempted
from accel.common.ranks import Ranks
from accel.data.cache import rows
from accel.data.cache.entry import cut_into_chunks
from accel.data.cache.filling import DistributedMap, divide
from accel.data.cached_reader import fit_reader, load_files
from accel.data.readers.labelled_text import LabelledTextReader
from accel.data.readers.record_reader import Named, RecordReader
from accel.data.readers.text import TextReader
from accel.data.sources.records import Record, read_records
from accel.data.tokenizers import ByteTokenizer
from tests.common.test_paths import no_locks
from tests.data.corpus_support import TOKENISED, everything, loaded, plain, records, watched, write
from tests.support import on_ranks

ROWS = records("some words ", 1500)
FEW = len(ROWS) // 4


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def expected(rows):
    ids = [[byte + 2 for byte in row["text"].encode()] + [1] for row in rows]
    labels = sorted({row["label"] for row in rows})
    return [
        {"tokens": tokens, "mask": [1] * len(tokens), "labels": labels.index(row["label"])}
        for tokens, row in zip(ids, rows, strict=True)
    ]


def as_records(texts):
    return [Record(f"line {line}", (text,), line) for line, text in enumerate(texts, 1)]


@given(st.integers(1, 600), st.integers(0, 10**6), st.integers(0, 600), st.sampled_from(["add", "remove", "change"]))
def test_pieces_hold_each_record_once_and_an_edit_changes_few(count, salt, place, edit):
    texts = [f"{salt} {number}" for number in range(count)]
    runs = list(cut_into_chunks(as_records(texts), 1000, "key"))
    assert [record.values[0] for run in runs for record in run.records] == texts
    assert max(len(run.records) for run in runs) <= 3 * 1000 // 64

    place %= count
    edited = texts[:place] + ["new"] * (edit != "remove") + texts[place + (edit != "add") :]
    known = {run.digest: [record.values for record in run.records] for run in runs}
    after = list(cut_into_chunks(as_records(edited), 1000, "key"))
    assert all(known[run.digest] == [record.values for record in run.records] for run in after if run.digest in known)
    assert sum(run.digest not in known for run in after) <= 5
    assert not known.keys() & {run.digest for run in cut_into_chunks(as_records(texts), 1000, "other key")}


class Anything(RecordReader):
    def records(self, path):
        return read_records(path, None)

    def cache_key(self):
        return None

    def examples(self, record, cuts):
        if not record.values[0]["examples"]:
            cuts.note(record.place, "left out {} with nothing")
        return record.values[0]["examples"]


INTEGERS = st.integers(-(2**31), 2**31 - 1)
EXAMPLES = st.dictionaries(
    st.sampled_from("abc"), INTEGERS | st.floats(allow_nan=False) | st.lists(INTEGERS, max_size=5)
)


@given(st.lists(st.lists(EXAMPLES, max_size=2), min_size=1, max_size=4))
def test_any_examples_come_back_from_the_cache(tmp_path_factory, examples):
    # The long text gives most records a piece of their own.
    rows = [{"examples": each, "text": "x" * 9000} for each in examples]
    path = write(tmp_path_factory.getbasetemp() / "anything.jsonl", rows)
    dataset = pickle.loads(pickle.dumps(Anything().load(path)))
    assert everything(dataset) == plain(Anything().read(path)) == [example for each in examples for example in each]


def test_a_second_start_reads_nothing_and_warns_the_same(tmp_path, monkeypatch, caplog):
    path = write(tmp_path / "a.jsonl", [*ROWS, {"text": "x" * 40, "label": "a"}])
    with open(path, "a") as file:
        file.write("# the end\n")
    first = loaded(watched(sequence_length=32), path)
    warnings = {record.message for record in caplog.records if record.levelname == "WARNING"}
    assert first[:-1] == expected(ROWS)
    assert "starting at line 1501" in caplog.text and "1 line of comment (line 1502" in caplog.text

    caplog.clear()
    monkeypatch.setattr(data_warnings, "_given", set())
    monkeypatch.setattr("accel.data.sources.field_names.read_records", None)
    reader = watched(sequence_length=32)
    assert loaded(reader, path) == first and not TOKENISED
    assert {record.message for record in caplog.records} == warnings
    assert reader.cut_off[path].limits["sequence_length"].tokens_cut == 9


@pytest.mark.parametrize("name", ["labelled_text", "text"])
def test_a_bad_record_costs_no_tokenising_that_was_done(tmp_path, name):
    path = write(tmp_path / "a.jsonl", [*ROWS, {"text": ["a list"], "label": "a"}])
    with pytest.raises(DataError, match=r"a.jsonl: line 1501: 'text' must be text"):
        loaded(watched(name), path)
    write(tmp_path / "a.jsonl", ROWS[1:])  # every line has moved
    assert loaded(watched(name), path) == plain(DatasetReader.from_config(name).read(path))
    assert len(TOKENISED) < FEW


def test_other_labels_or_rows_of_another_length_need_no_tokenising(tmp_path):
    rows = [*ROWS, {"text": "last", "label": "A new one"}]
    path = write(tmp_path / "a.jsonl", rows)
    with pytest.raises(DataError, match=r"a.jsonl: line 1501: the label 'A new one' is not one of a, b, c"):
        loaded(watched(labels=["a", "b", "c"]), path)
    assert loaded(watched(labels=["A new one", "a", "b", "c"]), path) == expected(rows) and not TOKENISED

    loaded(watched("text"), path)
    assert loaded(watched("text", sequence_length=7), path) == plain(TextReader(7).read(path)) and not TOKENISED


def test_a_subclass_does_not_get_what_its_base_or_other_options_made(tmp_path):
    class Shifted(LabelledTextReader):
        def __init__(self, shift):
            super().__init__()
            self._shift = shift

        def examples(self, record, cuts):
            yield {"tokens": [self._shift], "labels": Named("a")}

    class Reversed(LabelledTextReader):
        def read(self, path):
            return reversed(list(super().read(path)))

    path = write(tmp_path / "a.jsonl", ROWS[:3])
    assert loaded(Reversed(), path) == loaded(LabelledTextReader(), path)[::-1]
    assert [loaded(Shifted(shift), path)[0]["tokens"] for shift in (5, 6)] == [[5], [6]]


def test_earlier_versions_of_a_file_leave_the_cache(tmp_path, cache):
    for count in (len(ROWS), 2):
        loaded(watched("text"), write(tmp_path / "a.jsonl", ROWS[:count]))
    assert len(list(cache.rglob("*.rows"))) == len(list(cache.glob("pieces/*/*"))) == 1


def test_more_files_than_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_open_map", lru_cache(maxsize=2)(rows._open_map.__wrapped__))
    for number in range(5):
        write(tmp_path / "data" / f"{number}.jsonl", ROWS[3 * number : 3 * number + 3])
    assert loaded(watched(), tmp_path / "data") == expected(ROWS[:15])


def test_without_locks_several_may_write_at_once(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    all_are_writing = threading.Barrier(3, timeout=60)
    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (all_are_writing.wait(), sync(descriptor)))
    path = write(tmp_path / "a.jsonl", ROWS[:30])
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda _: LabelledTextReader(labels=list("abc")).load(path), range(3)))
    assert list(map(everything, datasets)) == [expected(ROWS[:30])] * 3
    assert len(list(cache.rglob("*.rows"))) == 1 and not list(cache.rglob("*.partial"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_only_a_large_text_needs_room_in_the_cache(tmp_path, cache, monkeypatch, caplog, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    finished = write(tmp_path / "finished.jsonl", ROWS[:9])
    loaded(watched(), finished)
    monkeypatch.setattr(os, "fsync", fail)
    assert loaded(watched(), finished) == expected(ROWS[:9]) and "in memory" not in caplog.text

    path = write(tmp_path / "a.jsonl", ROWS[:30])
    assert loaded(watched(), path) == expected(ROWS[:30])
    assert os.strerror(code) in caplog.text and "in memory" in caplog.text
    monkeypatch.setattr(TextReader, "most_uncached_bytes", 4)
    with pytest.raises(ConfigurationError, match=r"cache can't be written.*ACCEL_CACHE_DIR"):
        loaded(watched("text"), path)
    assert not list(cache.rglob("*.partial"))


@pytest.mark.parametrize("size", [0, 16, -1])
def test_files_that_are_cut_short_are_made_again(tmp_path, cache, size):
    path = write(tmp_path / "a.jsonl", ROWS[:30])
    loaded(watched(), path)
    for damaged in [*cache.rglob("*.rows"), *cache.glob("pieces/*/*")]:
        os.truncate(damaged, size % damaged.stat().st_size)
    assert loaded(watched(), path) == expected(ROWS[:30])
    assert loaded(watched(), path) == expected(ROWS[:30]) and not TOKENISED


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    for module in ("accel.data.cache.filling", "accel.common.logs"):
        monkeypatch.setattr(f"{module}.is_interactive", lambda: True)
    DistributedMap(None, "Tokenising [/a].txt").run(lambda task: (task.expect(8), task.advance(8)))
    shown = capsys.readouterr().err
    assert "Tokenising [/a].txt" in shown and "100%" in shown


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=30), st.integers(1, 9))
def test_the_work_is_divided_evenly_within_a_team(sizes, ranks):
    named = {str(number): size for number, size in enumerate(sizes)}
    workers = divide([{}, *[named] * ranks])
    assert workers.keys() == named.keys() and all(team and 0 not in team for team in workers.values())
    for rank in range(1, ranks + 1):
        load = sum(named[name] / len(team) for name, team in workers.items() if rank in team)
        assert load <= 1.5 * sum(sizes) / ranks + len(sizes)


def load_in_each_situation(folder, job):
    ranks = Ranks()
    outcomes = {}

    def attempt(name, cache, files):
        os.environ["ACCEL_CACHE_DIR"] = str(folder / cache)
        reader = watched()
        try:
            fit_reader(reader, [str(folder / file) for file in files], ranks)
            dataset = load_files(reader, [str(folder / file) for file in files], ranks)
            outcomes[name] = [everything(dataset) == expected(ROWS), len(TOKENISED)]
        except ConfigurationError as error:
            outcomes[name] = str(error)

    attempt("bad record", "for-bad", ["bad.jsonl"])
    attempt("one file", "shared", ["all.jsonl"])
    attempt("again", "shared", ["all.jsonl"])
    attempt("many files", "for-many", [f"part-{number}.jsonl" for number in range(5)])
    attempt("own caches", f"own-{job.rank}", ["all.jsonl"])
    attempt("copied caches", f"copy-{job.rank}", ["all.jsonl"])
    attempt("one can't write", "all.jsonl/cache" if job.rank else "writable", ["all.jsonl"])
    fcntl.flock = no_locks
    attempt("no locks", "lockless", ["all.jsonl"])

    # One rank works on while the other has long finished.
    outcomes["slow"] = DistributedMap(ranks, "Waiting").run(lambda task: time.sleep(job.rank) or job.rank)
    return outcomes


@pytest.mark.slow
def test_ranks_divide_the_tokenising_and_none_hangs(tmp_path):
    write(tmp_path / "all.jsonl", ROWS)
    write(tmp_path / "bad.jsonl", [*ROWS[:700], {"text": " ", "label": "a"}, *ROWS[700:]])
    for number in range(5):
        write(tmp_path / f"part-{number}.jsonl", ROWS[300 * number : 300 * number + 300])
    (tmp_path / "copy-0" / "tokens").mkdir(parents=True)
    (tmp_path / "copy-0" / "tokens" / "identity").write_text("the same")
    shutil.copytree(tmp_path / "copy-0", tmp_path / "copy-1")

    first, second = on_ranks(partial(load_in_each_situation, tmp_path))
    assert "bad.jsonl: line 701: 'text' is empty" in first["bad record"] == second["bad record"]
    for name in ("one file", "many files", "no locks"):
        assert first[name][0] and second[name][0]
        assert first[name][1] + second[name][1] == len(ROWS) and min(first[name][1], second[name][1]) > FEW
    assert first["again"] == second["again"] == [True, 0]
    for name in ("own caches", "copied caches", "one can't write"):
        assert first[name] == second[name] == [True, len(ROWS)]
    assert [first["slow"], second["slow"]] == [0, 1]


def test_a_stop_signal_ends_the_work_of_tokenising():
    def work(task):
        os.kill(os.getpid(), signal.SIGTERM)
        for _ in range(3000):
            time.sleep(0.01)
            task.advance(1)

    started = time.monotonic()
    with stop_requests(), pytest.raises(Preempted, match="Tokenising: stopped by a signal"):
        DistributedMap(None, "Tokenising").run(work)
    assert time.monotonic() - started < 20


def test_any_option_of_a_tokenizer_tells_its_cache_apart():
    def fingerprint(option):
        tokenizer = ByteTokenizer()
        tokenizer.option = option
        return tokenizer.fingerprint()

    def options():
        return [(), ("a",), {"a"}, {"b", "c"}, re.compile("a"), re.compile("b"), str.lower, lambda: 1, lambda: 2]

    first, again = (list(map(fingerprint, options())) for _ in range(2))
    assert first == again and len(set(first)) == len(first)
