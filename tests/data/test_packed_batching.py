"""Dealing for a model that joins rows, and the limit on a pass's tokens. What is computed is counted here by a trie."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.data.batching import partition
from accel.data.batching.costs import SHORTEST_SHARED_PREFIX, Packing, packed_cost, rounded_total
from accel.data.batching.packed import PackedPartitioner, split_batch
from accel.data.batching.padded import cheapest_cuts
from accel.data.batching.partition import Work
from accel.data.batching.prefix_tree import PrefixTree, batch_tokens, sorted_lcps, texts_of, worthwhile_lcps
from accel.data.collation import collate
from accel.data.readers.chat import PreferencesReader
from tests.data.test_padded_batching import Given, loader_of, ragged_lengths

ALL = Packing(joins_rows=True, shares_prefixes=True, chunks_head=True)
JOINED = Packing(joins_rows=True)

# Texts of a few pieces out of a few, which so begin alike at several depths.
PIECES = st.sampled_from([[1] * 9, [1] * 3 + [2] * 9, [3] * 20, [4], [5, 6]])
TEXTS = st.lists(PIECES, min_size=1, max_size=4).map(lambda pieces: list(itertools.chain(*pieces)))


def computed(texts, start=0, shared=0):
    """The tokens past `shared` of texts that agree up to `start`."""
    if len(texts) == 1:
        return len(texts[0]) - shared
    while len({tuple(text[start : start + 1]) for text in texts}) == 1 and start < len(texts[0]):
        start += 1
    fork = start if start - shared >= SHORTEST_SHARED_PREFIX else shared
    branches = {}
    for index, text in enumerate(texts):
        branches.setdefault(text[start] if start < len(text) else ("ends", index), []).append(text)
    return fork - shared + sum(computed(branch, start, fork) for branch in branches.values())


def row(tokens, targets=1, **more):
    return {"tokens": tokens, "labels": [-100] * (len(tokens) - targets) + [7] * targets, **more}


def tree_of(rows, packing=ALL, head_share=0.0):
    return PrefixTree.of_texts([texts_of(each) for each in rows], packing, head_share)


def first_steps(rows, ranks, limits, reader=Given, **how):
    loader = loader_of(rows, reader, global_batch_size=len(rows), **limits)
    for rank in range(ranks):
        loader.distribute(rank, ranks, **how)
        yield next(loader.steps())


def places(step):
    return [[key.place for key in keys] for keys in step.keys]


def words(seed, count):
    return np.random.RandomState(seed).randint(10, 50_000, count).tolist()


@given(st.lists(TEXTS, min_size=1, max_size=12))
def test_the_links_add_up_to_what_a_trie_saves(texts):
    _, links = sorted_lcps([np.array(text) for text in texts])
    assert sum(map(len, texts)) - sum(worthwhile_lcps(links)) == computed(texts)


@settings(max_examples=60)
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=24),
    ranks=st.integers(1, 4),
    limits=st.fixed_dictionaries(
        {
            "batch_size": st.none() | st.integers(1, 6),
            "max_tokens": st.none() | st.integers(1, 200),
            "balance": st.booleans(),
        }
    ),
    packing=st.sampled_from([Packing(), JOINED, ALL, Packing(True, True, True, repeats_shapes=True)]),
    lockstep=st.booleans(),
    rounds=st.booleans(),
    least=st.integers(1, 3),
)
def test_each_row_is_dealt_once_within_the_limits_and_counted(texts, ranks, limits, packing, lockstep, rounds, least):
    how = {"packing": packing, "lockstep": lockstep, "repeat_shapes": rounds, "least_microbatches": least}
    steps = list(first_steps([row(text) for text in texts], ranks, limits, **how))
    assert sorted(place for step in steps for batch in places(step) for place in batch) == list(range(len(texts)))

    total = 0
    for step in steps:
        for rows, batch in zip(places(step), step.batches, strict=True):
            own = [texts[place] for place in rows]
            assert [line[: len(text)] for line, text in zip(batch["tokens"].tolist(), own, strict=True)] == own
            tokens = batch["tokens"].numel()
            if packing.joins_rows:
                tokens = computed(own) if packing.shares_prefixes else sum(map(len, own))
                assert tokens == batch_tokens(batch, packing)
                tokens = rounded_total(tokens) if packing.repeats_shapes else tokens
            assert len(rows) <= (limits["batch_size"] or len(texts))
            assert len(rows) == 1 or tokens <= (limits["max_tokens"] or tokens)
            total += min(tokens, batch["tokens"].numel())
    work = sum((step.work for step in steps), Work())
    assert steps[0].padded_tokens + work.padding - work.skipped == total
    assert work.headless == (steps[0].tokens - work.skipped - len(texts) if packing.chunks_head else 0)


@given(st.lists(st.integers(1, 40), max_size=40), st.sampled_from([0, 5, 900]), st.integers(1, 200))
def test_cuts_within_a_limit_cost_what_trying_every_stop_gives(lengths, overhead, limit):
    prices = sorted(lengths, reverse=True)
    most = [max(limit // price, 1) for price in prices]
    least = [0] * (len(prices) + 1)
    for start in reversed(range(len(prices))):
        stops = range(start + 1, min(start + most[start], len(prices)) + 1)
        least[start] = min(overhead + (stop - start) * prices[start] + least[stop] for stop in stops)
    assert cheapest_cuts(prices, overhead, most).remaining == least


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("system", [0, 190])
def test_two_ranks_finish_within_a_percent_of_the_best_split(system, lockstep):
    sides = np.array(list(itertools.product([0, 1], repeat=12)))  # (splits, rows)
    ratios = []
    for seed in range(20):
        lengths = np.random.RandomState(seed).lognormal(3.6, 0.8, (12, 2)).astype(int) + 1
        rows = [row(words(0, system) + words(100 + n, ask + say), say) for n, (ask, say) in enumerate(lengths)]
        trunk = packed_cost(system, 0, 0.2) if system else 0
        own = np.array([packed_cost(system + ask + say, say, 0.2) - trunk for ask, say in lengths])
        best = trunk + np.maximum(sides @ own, (1 - sides) @ own).min()
        partition = PackedPartitioner(2, 12, lockstep=lockstep).partition(tree_of(rows, head_share=0.2))
        ratios.append(max(trunk + own[batch].sum() for (batch,) in partition) / best)
    assert np.mean(ratios) < 1.005 and max(ratios) < 1.03


@pytest.mark.parametrize(
    ("ranks", "batch_size", "lockstep"), [(1, 4, False), (2, 4, False), (2, 4, True), (2, 18, False), (3, 18, True)]
)
def test_questions_stay_with_their_document(ranks, batch_size, lockstep):
    rows = [row(words(0, 30) + words(1 + n % 6, 400) + words(100 + n, 10 + n)) for n in range(18)]
    partition = PackedPartitioner(ranks, batch_size, lockstep=lockstep).partition(tree_of(rows))
    documents = [{index % 6 for index in batch} for hand in partition for batch in hand]
    assert sum(map(len, documents)) == 6
    assert {sum(map(len, hand)) for hand in partition} == {18 // ranks}


def test_a_target_is_dearer_than_a_token_of_the_prompt():
    rows = [row(words(0, 100), 100), *(row(words(n, 100)) for n in (1, 2, 3))]
    assert sorted(len(batch) for (batch,) in PackedPartitioner(2, 4).partition(tree_of(rows, head_share=0.7))) == [1, 3]
    assert sorted(len(batch) for (batch,) in PackedPartitioner(2, 4).partition(tree_of(rows, JOINED, 0.7))) == [2, 2]


class Pairs(Given):
    length = PreferencesReader.length
    padded_length = PreferencesReader.padded_length


def pair(prompt, chosen, rejected):
    sides = {"chosen": row(prompt + words(1, chosen), chosen), "rejected": row(prompt + words(2, rejected), rejected)}
    return {f"{side}_{key}": value for side, fields in sides.items() for key, value in fields.items()}


@pytest.mark.parametrize(
    ("packing", "tokens"),
    [(ALL, 50 + 4 * 70), (Packing(True, True, shares_across_rows=False), 4 * 120), (JOINED, 4 * 190), (Packing(), 880)],
)
def test_a_pair_counts_as_it_is_computed(packing, tokens):
    rows = [pair(words(0, 50) + words(10 + n, 20), 40, 10) for n in range(4)]
    (whole,) = first_steps(rows, 1, {"max_tokens": tokens}, Pairs, packing=packing)
    (cut,) = first_steps(rows, 1, {"max_tokens": tokens - 1}, Pairs, packing=packing)
    assert (len(whole.batches), len(cut.batches)) == (1, 2)
    assert whole.padded_tokens + whole.work.padding - whole.work.skipped == tokens


@pytest.mark.parametrize("lockstep", [False, True])
def test_many_ranks_are_even_and_keep_to_one_round(lockstep):
    tree = PrefixTree.of_lengths(ragged_lengths(512))
    partition = PackedPartitioner(16, 32, lockstep=lockstep).partition(tree)
    loads = [sum(tree.costs[index] for batch in hand for index in batch) for hand in partition]
    assert max(loads) < 1.01 * np.mean(loads)
    assert not lockstep or {len(hand) for hand in partition} == {1}


@given(st.lists(TEXTS, min_size=1, max_size=12), st.integers(1, 6))
def test_a_batch_is_split_into_as_many_parts_as_are_asked_for(texts, parts):
    found = split_batch(collate([row(text) for text in texts]), parts, JOINED)
    assert sorted(itertools.chain(*found)) == list(range(len(texts)))
    assert len(found) == min(parts, len(texts))


@settings(max_examples=20)
@given(st.integers(1, 6000), st.integers(1, 40))
def test_pools_share_out_the_rows_in_proportion(count, ranks):
    lengths = ragged_lengths(count)
    found = {
        pool.ranks: pool.rows for pool in (partition.balancing_group_of(rank, ranks, lengths) for rank in range(ranks))
    }
    assert list(itertools.chain(*found)) == list(range(ranks))
    assert sorted(itertools.chain(*found.values())) == list(range(count))
    for members, rows in found.items():
        assert abs(len(rows) - count * len(members) / ranks) < 1
        assert sum(lengths[index] for index in rows) < 1.05 * sum(lengths) * len(members) / ranks


def test_a_rank_reads_only_its_pool(monkeypatch):
    monkeypatch.setattr(partition, "ROWS_IN_GROUP", 32)
    read = set()

    class Noted(list):
        lengths = np.full(128, 30)

        def __getitem__(self, index):
            read.add(index)
            return super().__getitem__(index)

    class Reader(Given):
        def load(self, path):
            return Noted(self.rows)

    dealt = []
    for step in first_steps([row(words(0, 20) + words(n + 1, 10)) for n in range(128)], 8, {}, Reader, packing=ALL):
        assert len(read) == 32
        read.clear()
        dealt += itertools.chain(*places(step))
    assert sorted(dealt) == list(range(128))


@pytest.mark.parametrize("streaming", [False, True])
def test_the_samples_keep_to_the_limit(streaming):
    rows = [row([1] * length) for length in [10] * 20 + [300] + [40] * 20]
    loader = loader_of(rows, global_batch_size=16, max_tokens=100, streaming=streaming)
    shapes = [batch["tokens"].shape for batch in loader.samples()]
    assert all(count == 1 or count * length <= 100 for count, length in shapes)
    assert (1, 300) in shapes
