"""A device's attention with portable dropout, against attention that is written out whole."""

import pytest
import torch

from accel.kernels.dropout_masks import span_mask
from accel.parallel.dropout import attention

ROWS, HEADS, QUERIES, SIZE, RATE = 2, 3, 11, 4, 0.3


def masks(keys):
    is_key = (torch.arange(keys) < torch.tensor([[keys], [0]]))[:, None, None]  # the second row sees no key at all
    bias = torch.randn(1, HEADS, QUERIES, keys, requires_grad=True)
    return {"none": None, "padding": is_key, "trained bias": bias, "table": torch.randn(QUERIES, keys)}


@pytest.mark.parametrize("keys", [QUERIES, 7])
@pytest.mark.parametrize(("kind", "is_causal"), [("none", True), *((kind, False) for kind in masks(1))])
def test_blocks_of_queries_give_the_whole_result_and_keep_no_scores(kind, is_causal, keys, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_IN_A_BLOCK", 1)
    monkeypatch.setattr(attention, "_FEWEST_QUERIES", 4)
    torch.manual_seed(0)
    inputs = [torch.randn(ROWS, HEADS, length, SIZE, requires_grad=True) for length in (QUERIES, keys, keys)]
    mask = masks(keys)[kind]
    seeds = torch.randint(2**31, (ROWS, HEADS, QUERIES)).int()
    positions = torch.arange(keys)[None]

    # With the identity for values, torch's attention gives its weights.
    identity = torch.eye(keys).expand(ROWS, HEADS, keys, keys)
    weights = torch.nn.functional.scaled_dot_product_attention(*inputs[:2], identity, mask, 0, is_causal, scale=0.4)
    expected = (weights * span_mask(seeds, positions[0], RATE) / (1 - RATE)) @ inputs[2]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda each: each):
        found = attention.attend_in_blocks(*inputs, mask, seeds, positions, is_causal, 0.4, RATE)

    torch.testing.assert_close(found, expected)
    assert all(tensor.shape != weights.shape for tensor in kept)
    leaves = [*inputs, mask] if kind == "trained bias" else inputs
    pull = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(output, leaves, pull) for output in (found, expected)))
