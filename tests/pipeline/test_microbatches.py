import pytest
import torch

from accel import Microbatch
from accel.data.order import ExampleKey
from accel.parallel.microbatches import default_loss_weight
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
