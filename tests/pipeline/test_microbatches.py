import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel import Microbatch
from accel.data.batching.costs import Packing
from accel.data.batching.prefix_tree import batch_tokens
from accel.data.microbatches import default_loss_weight
from accel.data.order import ExampleKey
from accel.parallel.pipeline.microbatches import Largest, cut_finer


def microbatch(rows, length, targetless=()):
    labels = torch.ones(rows, length, dtype=torch.long)
    labels[list(targetless)] = -100
    keys = tuple(ExampleKey(0, row) for row in range(rows))
    return Microbatch({"labels": labels, "names": [f"row {row}" for row in range(rows)]}, share=0.5, keys=keys)


def rows_of(microbatches):
    return [len(part.batch["labels"]) for part in microbatches]


def test_a_microbatch_larger_than_planned_is_cut_though_there_are_enough():
    dealt = [microbatch(13, 10), microbatch(1, 10), microbatch(1, 10), microbatch(8, 5)]
    finer = cut_finer(dealt, 4, default_loss_weight, Largest(rows=4, row_size=10))
    assert rows_of(finer) == [3, 3, 3, 4, 1, 1, 8]  # rows of half the length may be twice as many


def test_a_row_without_targets_joins_its_neighbour_and_the_rest_is_still_cut():
    whole = microbatch(6, 3, targetless=[0, 5])
    finer = cut_finer([whole], 6, default_loss_weight)
    assert rows_of(finer) == [2, 1, 1, 2]
    assert [part.share for part in finer] == pytest.approx([0.125] * 4)
    assert [name for part in finer for name in part.batch["names"]] == whole.batch["names"]
    assert [part.keys for part in finer] == [whole.keys[:2], whole.keys[2:3], whole.keys[3:4], whole.keys[4:]]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), min_size=1, max_size=9), st.integers(1, 5))
def test_joined_rows_keep_their_keys_and_shares_and_fit_the_plan(kinds, count):
    """Each row is one of three prefixes, and a tail that holds its number."""
    texts = [torch.tensor([prefix] * 10 + [10 + row] * tail) for row, (prefix, tail) in enumerate(kinds)]
    tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
    keys = tuple(ExampleKey(0, row) for row in range(len(kinds)))
    whole = Microbatch({"tokens": tokens.clamp(min=0), "labels": tokens}, keys=keys)
    packing = Packing(joins_rows=True, shares_prefixes=True)

    finer = cut_finer([whole], count, default_loss_weight, Largest(rows=2, row_size=19), packing)
    assert len(finer) >= min(count, len(kinds))
    assert sorted(key for part in finer for key in part.keys) == list(keys)
    for part in finer:
        assert [key.place for key in part.keys] == (part.batch["tokens"][:, 10] - 10).tolist()
        assert part.share == pytest.approx(default_loss_weight(part.batch) / default_loss_weight(whole.batch))
        assert batch_tokens(part.batch, packing) <= 38
