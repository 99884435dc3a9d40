import itertools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from accel import DataLoader, DatasetReader, LoaderSettings
from accel.common.flops import FlopsPerToken
from accel.data.batching.costs import device_overhead, rounded_length
from accel.data.batching.padded import BatchPartitioner, cheapest_cuts


class Given(DatasetReader):
    def __init__(self, rows):
        self.rows = rows

    def read(self, path):
        return self.rows


def loader_of(rows, reader=Given, **settings):
    return DataLoader(reader(rows), __file__, LoaderSettings(quiet=True, **settings))


def ragged_lengths(count, seed=0):
    return np.random.RandomState(seed).lognormal(5, 0.8, count).clip(1, 1024).astype(int).tolist()


@given(st.lists(st.integers(1, 40), max_size=60), st.sampled_from([0, 5, 32, 900]), st.integers(1, 70))
def test_cuts_cost_what_trying_every_stop_gives(lengths, overhead, most_rows):
    prices = sorted(lengths, reverse=True)
    least = [0] * (len(prices) + 1)
    for start in reversed(range(len(prices))):
        stops = range(start + 1, min(start + most_rows, len(prices)) + 1)
        least[start] = min(overhead + (stop - start) * prices[start] + least[stop] for stop in stops)
    cuts = cheapest_cuts(prices, overhead, [most_rows] * len(prices))
    assert cuts.remaining == least
    assert sum(overhead + len(run) * prices[run.start] for run in cuts.runs) == least[0]
    assert all(len(run) <= most_rows for run in cuts.runs)


@given(st.integers(1, 300), st.integers(1, 4), st.integers(1, 400), st.booleans())
def test_bundles_give_each_row_once_within_the_batch_size(count, ranks, batch_size, lockstep):
    partition = BatchPartitioner(ranks, batch_size, lockstep=lockstep, repeat_shapes=True).partition(
        ragged_lengths(count)
    )
    batches = list(itertools.chain(*partition))
    assert sorted(itertools.chain(*batches)) == list(range(count))
    assert all(1 <= len(batch) <= batch_size for batch in batches)


@given(st.integers(1, 100_000))
def test_rounding_adds_little(length):
    assert length <= rounded_length(length) <= max(length + 31, length * 1.25)
    assert rounded_length(rounded_length(length)) == rounded_length(length)


def test_a_device_gets_few_microbatches_in_few_shapes():
    with torch.device("meta"):
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    on_device = BatchPartitioner(
        2, 64, device_overhead(FlopsPerToken.of(llama), is_half_precision=True), repeat_shapes=True
    )

    def shapes(dealer, rounding):
        steps = [ragged_lengths(64, seed) for seed in range(100)]
        return [
            (len(rows), rounding(max(lengths[row] for row in rows)))
            for lengths in steps
            for rows in dealer.partition(lengths)[0]
        ]

    few, many = shapes(on_device, rounded_length), shapes(BatchPartitioner(2, 64), int)
    assert 100 <= len(few) <= 250 and len(many) >= 500
    assert len(set(few)) < len(set(many)) / 8


def test_rounding_pads_only_what_batching_would():
    rows = [
        {"tokens": [7] * n, "labels": [5] * (n // 2), "features": [0.5] * 3, "name": str(n)} for n in (4, 9, 40, 70)
    ]
    loader = loader_of(rows, batch_size=2)
    loader.distribute(0, 1, repeat_shapes=True, overhead=1000)
    (short,), (long,) = (step.batches for step in loader.steps())
    assert short["tokens"].tolist() == [[7] * 9 + [0] * 23, [7] * 4 + [0] * 28]
    assert short["labels"].tolist() == [[5] * 4 + [-100] * 28, [5] * 2 + [-100] * 30]
    assert short["features"].shape == (2, 3) and short["name"] == ["9", "4"]
    assert long["tokens"].shape == (2, 70)  # never past the longest example, where a model's positions may end


class OwnCollate(Given):
    def collate(self, instances):
        return super().collate(instances)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [((5, 5, 50), {}), ((5, 4, 50), {"balance": False}), ((5, 4, 50), {"reader": OwnCollate})],
    ids=["one length", "no balance", "own collate"],
)
def test_no_rounding_where_padding_may_not_be_expected(lengths, options):
    loader = loader_of([{"tokens": [1] * length} for length in lengths], batch_size=2, **options)
    loader.distribute(0, 1, repeat_shapes=True, overhead=1000)
    assert next(loader.steps()).batches[0]["tokens"].shape == (2, 5)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_example_batch_is_no_more_than_a_ranks_share(streaming):
    even = loader_of([{"tokens": [1] * 50}] * 64, global_batch_size=64, streaming=streaming)
    assert next(even.samples(ranks=8))["tokens"].shape == (8, 50)
    one_long = [{"tokens": [1] * 500}] + [{"tokens": [1] * 10}] * 63
    assert next(loader_of(one_long, global_batch_size=64, streaming=streaming).samples())["tokens"].shape == (2, 500)


def test_each_row_keeps_its_key():
    rows = [{"place": place, "tokens": [1] * length} for place, length in enumerate(ragged_lengths(20))]
    loader = loader_of(rows, global_batch_size=8, batch_size=3)
    loader.distribute(1, 2)
    for step in loader.steps():
        assert [[key.place for key in keys] for keys in step.keys] == [b["place"].tolist() for b in step.batches]
