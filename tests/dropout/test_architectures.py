"""Each architecture with dropout: its rows one by one, against the same rows together and padded."""

import dataclasses

import pytest
import torch

import accel
from accel.data.collation import collate
from accel.data.microbatches import running
from accel.parallel.dropout.portable import untied_modules
from tests.dropout.support import HOST, flat_gradient, keys_of, portable
from tests.models.architectures import ARCHITECTURES

pytestmark = pytest.mark.slow


NOT_PORTABLE = {"xlnet", "convbert"}
"""Their rows depend on their padding, so the trainer runs each alone."""


def gradient(model, rows, batching):
    model.zero_grad()
    for numbers in batching:
        batch = collate([rows[number] for number in numbers])
        with running(keys_of(numbers)):
            (model(**model.pack_microbatch(batch))["loss"] * model.loss_weight(batch)).backward()
    return flat_gradient(model).double()


def difference(one, other):
    return float((one - other).norm() / other.norm())


def build(architecture, folder, **options):
    # A balancing loss mixes rows, with or without dropout.
    own = {key: value for key, value in architecture.options.items() if key != "output_router_logits"}
    dataclasses.replace(architecture, options=own).config().save_pretrained(folder)
    torch.manual_seed(0)
    return accel.Model.by_name("huggingface")(str(folder), architecture.task, pretrained=False, **options).train()


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda entry: entry.name)
def test_an_architecture_has_the_same_masks_in_any_batching(architecture, tmp_path):
    rows = architecture.rows()
    model = portable(build(architecture, tmp_path, dropout=0.3, packing=False), example=collate(rows[2:]))
    alone = gradient(model, rows, [[0], [1], [2], [3]])
    error = max(difference(gradient(model, rows, batching), alone) for batching in ([[3, 2, 1, 0]], [[1, 3], [0, 2]]))

    if architecture.model_type in NOT_PORTABLE:
        assert error > 1e-3
    else:
        assert error < 1e-5
        assert not untied_modules(model)


PACKED = ["gpt2-causal_lm", "opt-causal_lm", "roberta-masked_lm", "distilbert-sequence_classification"]


@pytest.mark.parametrize("architecture", [a for a in ARCHITECTURES if a.name in PACKED], ids=lambda entry: entry.name)
def test_packing_changes_no_mask(architecture, tmp_path):
    rows = architecture.rows()
    example = collate(rows[2:])
    model = build(architecture, tmp_path, dropout=0.3, packing=True)
    model.settle_packing(example, HOST, portable_dropout=True)
    portable(model, example=example)
    packed = gradient(model, rows, [[0, 1, 2, 3]])
    assert model.packed_parts.joins_rows

    padded = portable(build(architecture, tmp_path, dropout=0.3, packing=False), example=example)
    assert difference(packed, gradient(padded, rows, [[0, 1, 2, 3]])) < 1e-5
