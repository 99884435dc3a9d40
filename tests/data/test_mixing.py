"""Weighted mixes, and streams that go on where they were."""

import itertools
import pickle
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel import DataError
from accel.common.randomness import derive_seed
from accel.data.order import Position, numbers_through_buffer
from accel.data.shares import Shares
from tests.data.corpus_support import TOKENISED, Lines, epochs_of, loader_of, records, texts_in, watched, write

SIZES = {"a": 3, "b": 17, "c": 6}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: write(folder / f"{name}.jsonl", records(name, size)) for name, size in SIZES.items()}


def mix_of(files, weights):
    return [{"path": files[name], "weight": weight} for name, weight in zip(SIZES, weights, strict=True)]


def by_plain_buffer(count, capacity, seed):
    generator = random.Random(seed)
    held = list(range(min(count, capacity)))
    for number in range(len(held), count):
        index = int(generator.random() * len(held))
        yield held[index]
        held[index] = number
    yield from sorted(held, key=lambda _: generator.random())


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=12), st.integers(0, 10**15))
def test_shares_hold_over_every_stretch(weights, start):
    shares = Shares(weights)
    drawn = np.array([shares.source_at(place) for place in range(start, start + 300)])
    for source, weight in enumerate(weights):
        excess = np.cumsum([0, *((drawn == source) - weight / sum(weights))])
        assert np.ptp(excess) < (1 if len(weights) <= 2 else 4) + 1e-9
    taken = np.subtract(shares.taken_before(start + 300), shares.taken_before(start))
    assert taken.tolist() == np.bincount(drawn, minlength=len(weights)).tolist()


@given(st.integers(1, 900), st.integers(1, 60), st.integers(0, 2**32 - 1), st.integers(0, 900))
def test_skipping_through_a_buffer_gives_what_reading_through_it_does(count, capacity, seed, skip):
    whole = list(by_plain_buffer(count, capacity, seed))
    assert list(numbers_through_buffer(count, capacity, seed, skip)) == whole[skip:]


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 9), min_size=3, max_size=3),
    st.integers(1, 9),
    st.fixed_dictionaries({key: st.booleans() for key in ("shuffle", "streaming", "drop_last")}),
    st.integers(0, 100),
)
def test_a_mix_goes_through_each_source_and_resumes_anywhere(files, weights, step_size, options, stop):
    def make(reader):
        return loader_of(reader, mix_of(files, weights), batch_size=step_size, shuffle_buffer=4, **options)

    epochs = epochs_of(make(watched()), 3)
    steps = list(itertools.chain(*epochs))
    texts = texts_in(steps)
    total = sum(SIZES.values())
    assert len(texts_in(epochs[1])) == total - (total % step_size if options["drop_last"] else 0)
    for (name, size), weight in zip(SIZES.items(), weights, strict=True):
        own = [text for text in texts if text[0] == name]
        assert abs(len(own) - len(texts) * weight / sum(weights)) <= 1
        assert all(max(Counter(own[start : start + size]).values()) == 1 for start in range(0, len(own), size))
        assert options["shuffle"] or own == [f"{name}{number % size}" for number in range(len(own))]

    # A user's reader has no cache, and gives the same order.
    stop %= len(steps) - 1
    for reader in (watched(), Lines()):
        rest = list(make(reader).steps(steps[stop].following))
        assert texts_in(rest) == texts_in(steps[stop + 1 : stop + 1 + len(rest)])


def test_the_order_of_a_mix_depends_on_the_seed_alone(files):
    def texts(weights=(0.5, 0.3, 0.2), **options):
        loader = loader_of(watched(), mix_of(files, weights), shuffle=True, **options)
        pickle.dumps(loader.order)  # as for a loader's worker
        return texts_in(itertools.chain(*epochs_of(loader, 2)))

    assert texts() == texts(batch_size=7) == texts(weights=(5, 3, 2)) != texts(seed=4)


def test_a_source_without_examples_is_refused(files, tmp_path):
    (tmp_path / "none.csv").write_text("text,label\n")
    with pytest.raises(DataError, match=r"none.csv: holds no examples"):
        loader_of(watched(), mix_of(files | {"b": str(tmp_path / "none.csv")}, [1, 1, 1]))


@pytest.mark.parametrize("cache_stream", [True, False])
def test_a_stream_has_the_same_order_with_the_cache_and_without(files, cache_stream):
    def make():
        return loader_of(
            watched(), files["b"], streaming=True, shuffle=True, shuffle_buffer=5, cache_stream=cache_stream
        )

    for cycle, epoch in enumerate(epochs_of(make(), 2)):
        assert texts_in(epoch) == [f"b{number}" for number in by_plain_buffer(17, 5, derive_seed(3, cycle))]
    assert texts_in(make().steps(Position(1, 2))) == texts_in(epoch[2:])
    assert bool(TOKENISED) != cache_stream
    with pytest.raises(DataError, match="ends after 5 steps, but the run had read 5"):
        list(make().steps(Position(0, 5)))


class Counted(Lines):
    def __init__(self, log):
        self.log = log

    def read(self, path):
        with open(self.log, "a") as file:
            file.write("read\n")
        return super().read(path)


@pytest.mark.parametrize("workers", [0, 1])
def test_short_epochs_read_a_users_stream_once(files, tmp_path, workers):
    options = {"streaming": True, "batch_size": 2, "batches_per_epoch": 2, "num_workers": workers}
    loader = loader_of(Counted(tmp_path / "log"), files["b"], **options)
    assert texts_in(itertools.chain(*epochs_of(loader, 4))) == [f"b{number}" for number in range(16)]
    loader.close()
    assert (tmp_path / "log").read_text() == "read\n"
