import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel import DataError, DataLoader, DatasetReader, LoaderSettings
from accel.data.batching.costs import PLAIN_OVERHEAD, row_cost
from accel.data.batching.padded import BatchPartitioner
from accel.data.collation import collate


class Numbered(DatasetReader):
    def __init__(self, count, fail_at=None):
        self.count, self.fail_at = count, fail_at

    def read(self, path):
        for number in range(self.count):
            if number == self.fail_at:
                raise DataError("line 9 is bad")
            yield {"number": number, "tokens": [1] * (1 + number * 7 % 11), "noise": random.random()}


def epochs(count, ranks=1, number=1, key="number", lockstep=False, **settings):
    """The examples of each step of each epoch, over all ranks."""
    per_rank = []
    for rank in range(ranks):
        loader = DataLoader(Numbered(count), __file__, LoaderSettings(quiet=True, **settings), seed=3)
        loader.distribute(rank, ranks, lockstep=lockstep)
        found, start = [], ()
        for _ in range(number):
            steps = list(loader.steps(*start))
            assert [step.ends_epoch for step in steps] == [False] * (len(steps) - 1) + [True]
            found.append([[n for batch in step.batches for n in batch[key].tolist()] for step in steps])
            start = (steps[-1].following,)
        loader.close()
        per_rank.append(found)
    return [
        [sorted(itertools.chain(*step)) for step in zip(*epoch, strict=True)] for epoch in zip(*per_rank, strict=True)
    ]


@given(
    st.integers(1, 30),
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(2, 4),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_steps_hold_the_same_examples_on_any_number_of_ranks(
    count, rows, batch_size, ranks, shuffle, streaming, lockstep
):
    settings = {"global_batch_size": rows, "shuffle": shuffle, "streaming": streaming, "shuffle_buffer": 5}
    (alone,) = epochs(count, **settings)
    assert epochs(count, ranks, batch_size=batch_size, lockstep=lockstep, **settings) == [alone]
    assert sorted(itertools.chain(*alone)) == list(range(count))
    assert shuffle or alone == [list(range(start, min(start + rows, count))) for start in range(0, count, rows)]


@pytest.mark.parametrize("streaming", [False, True])
def test_each_epoch_has_a_new_order_and_resumes_where_it_stopped(streaming):
    first, second = epochs(20, number=2, batch_size=4, shuffle=True, streaming=streaming)
    assert first != second and sorted(itertools.chain(*second)) == list(range(20))
    loader = DataLoader(Numbered(20), __file__, LoaderSettings(batch_size=4, shuffle=True, streaming=streaming), seed=3)
    rest = loader.steps(list(loader.steps())[1].following, 2)
    assert [sorted(n for batch in step.batches for n in batch["number"].tolist()) for step in rest] == first[2:]


@pytest.mark.parametrize("streaming", [False, True])
def test_drop_last_and_batches_per_epoch(streaming):
    assert epochs(5, batch_size=2, drop_last=True, streaming=streaming) == [[[0, 1], [2, 3]]]
    assert epochs(5, number=2, batch_size=2, batches_per_epoch=2, streaming=streaming) == [
        [[0, 1], [2, 3]],
        [[4], [0, 1]],
    ]
    with pytest.raises(DataError, match="drop_last"):
        epochs(1, batch_size=2, drop_last=True, streaming=streaming)
    with pytest.raises(DataError, match="no examples"):
        epochs(0, batch_size=2, streaming=streaming)


@pytest.mark.parametrize("settings", [{"persistent_workers": True}, {"streaming": True}])
def test_workers_change_nothing_even_for_a_reader_that_draws_random_numbers(settings):
    common = {"number": 2, "key": "noise", "batch_size": 3, "shuffle": True, **settings}
    assert epochs(10, 2, num_workers=2, **common) == epochs(10, **common)


def test_bad_data_in_a_worker_keeps_its_message():
    loader = DataLoader(Numbered(20, fail_at=9), __file__, LoaderSettings(batch_size=2, streaming=True, num_workers=1))
    with pytest.raises(DataError, match=r"^line 9 is bad$"):
        list(loader.steps())
    loader.close()


@given(st.lists(st.integers(1, 500), min_size=1, max_size=70), st.integers(1, 6), st.integers(1, 9), st.booleans())
def test_deal_gives_each_row_once_within_the_batch_size(lengths, ranks, batch_size, lockstep):
    partition = BatchPartitioner(ranks, batch_size, lockstep=lockstep).partition(lengths)
    batches = list(itertools.chain(*partition))
    assert len(partition) == ranks and partition[0] and sorted(itertools.chain(*batches)) == list(range(len(lengths)))
    assert all(1 <= len(batch) <= batch_size for batch in batches)


def slowest_rank(partition, lengths):
    def cost(rows):
        return PLAIN_OVERHEAD + len(rows) * row_cost(max(lengths[row] for row in rows))

    return max(sum(map(cost, batches)) for batches in partition)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(1, 4))
def test_one_ranks_deal_is_the_cheapest_by_brute_force(lengths, batch_size):
    partitioner, order = BatchPartitioner(1, batch_size), sorted(range(len(lengths)), key=lengths.__getitem__)
    costs = []
    for cuts in itertools.chain(*(itertools.combinations(range(1, len(order)), n) for n in range(len(order)))):
        batches = [order[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(order)])]
        if max(map(len, batches)) <= batch_size:
            costs.append(slowest_rank([batches], lengths))
    assert slowest_rank(partitioner.partition(lengths), lengths) == pytest.approx(min(costs))


def test_dealing_saves_padding_and_minds_what_a_microbatch_costs():
    lengths = np.random.RandomState(0).lognormal(4.5, 1, 64).clip(1, 512).astype(int).tolist()
    cheap, dear, plain = (
        BatchPartitioner(2, 8),
        BatchPartitioner(2, 8, overhead=2000, lockstep=True),
        BatchPartitioner(2, 8, balance=False),
    )
    assert slowest_rank(cheap.partition(lengths), lengths) < 0.5 * slowest_rank(plain.partition(lengths), lengths)
    assert len(dear.partition(lengths)[0]) == 4 < sum(map(len, cheap.partition(lengths))) / 2


def test_collate_pads_each_kind_of_field():
    batch = collate(
        [
            {
                "labels": [1],
                "grid": [[1], [2, 3]],
                "x": 1,
                "name": "a",
                "inner": {"v": np.ones(1, np.float32)},
                "some": [],
            },
            {"labels": [1, 2], "grid": [[4]], "x": 0.5, "name": "b", "inner": {"v": torch.ones(2)}, "some": [7]},
        ]
    )
    assert batch["labels"].tolist() == [[1, -100], [1, 2]] and batch["grid"].tolist() == [
        [[1, 0], [2, 3]],
        [[4, 0], [0, 0]],
    ]
    assert (batch["x"].tolist(), batch["name"], batch["inner"]["v"].tolist()) == (
        [1, 0.5],
        ["a", "b"],
        [[1, 0], [1, 1]],
    )
    assert batch["some"].dtype == torch.long and batch["some"].tolist() == [[0], [7]]
    for bad, message in (
        ([{"a": 1}, {"b": 1}], "same fields"),
        ([{"a": 1}, {"a": None}], "None"),
        ([{"a": 1}, {"a": [1]}], "dimensions"),
    ):
        with pytest.raises(DataError, match=message):
            collate(bad)


def test_longest_batch_repeats_the_longest_example():
    loader = DataLoader(Numbered(11), __file__, LoaderSettings(quiet=True, global_batch_size=2))
    assert loader.longest_batch(3)["tokens"].tolist() == [[1] * 11] * 3
