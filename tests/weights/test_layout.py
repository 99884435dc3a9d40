"""Ranges of rearranged tensors, against the same rearrangement of whole tensors by torch."""

import random

import pytest
import torch

from accel.checkpoint import pretrained_layout
from accel.checkpoint.pretrained_layout import Layout
from accel.checkpoint.tensors import FlatRange, TensorInfo, TensorSource
from accel.models.huggingface.export import _Tracer

SHAPES = {"a": (6, 8, 10), "b": (6, 8, 4)}


def by_expert(tensors):
    halves = [half.contiguous() for half in tensors["a"].chunk(2, dim=1)]
    parts = {f"{number}.{side}": half[number] for side, half in enumerate(halves) for number in range(len(half))}
    return parts | {"b": tensors["b"]}


def transposed(tensors):
    return {f"{name}.T": tensor.transpose(1, 2).contiguous() for name, tensor in tensors.items()}


def joined(tensors):
    return {"ab": torch.cat([tensors["a"], tensors["b"]], dim=-1)}


def interleaved(tensors):
    pairs = torch.stack([tensors["a"][..., :4], tensors["b"]], dim=-1).flatten(-2)
    return {"pairs": pairs.permute(2, 0, 1).contiguous(), "rest": tensors["a"][..., 4:].contiguous()}


def layout_of(rearrange, shapes):
    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    with _Tracer(empty) as tracer:
        stored = rearrange(empty)
    return Layout(shapes=shapes, stored={name: tracer.view_of(tensor) for name, tensor in stored.items()})


def counting(tensors, counts):
    def fetch_of(name):
        def fetch(start, stop):
            counts.append(stop - start)
            return tensors[name].reshape(-1)[start:stop]

        return fetch

    return TensorSource.computed("test", {name: TensorInfo.of(each) for name, each in tensors.items()}, fetch_of)


@pytest.mark.parametrize("slab", [1, 100, 1 << 18])
@pytest.mark.parametrize("rearrange", [by_expert, transposed, joined, interleaved])
def test_any_range_is_that_of_the_whole_tensor(monkeypatch, rearrange, slab):
    monkeypatch.setattr(pretrained_layout, "_LEAST_SLAB_ELEMENTS", slab)
    own = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    stored = rearrange(own)
    layout = layout_of(rearrange, SHAPES)
    draws = random.Random(0)
    for source, wanted in [
        (layout.to_stored(counting(own, [])), stored),
        (layout.from_stored(counting(stored, [])), own),
    ]:
        torch.testing.assert_close(source.state_dict(), wanted, rtol=0, atol=0)
        for name in list(wanted) * 10:
            start, stop = sorted(draws.sample(range(wanted[name].numel() + 1), 2))
            assert torch.equal(source.read(name, FlatRange(start, stop)), wanted[name].reshape(-1)[start:stop])


@pytest.mark.parametrize("rearrange", [by_expert, transposed])
def test_one_expert_is_read_without_the_others(monkeypatch, rearrange):
    monkeypatch.setattr(pretrained_layout, "_LEAST_SLAB_ELEMENTS", 1)
    own = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    layout = layout_of(rearrange, SHAPES)
    counts = []
    layout.from_stored(counting(rearrange(own), counts)).read("a", FlatRange(160, 240))
    assert sum(counts) == 80

    counts.clear()
    source = layout.to_stored(counting(own, counts))
    for name, info in source.catalog.tensors.items():
        for start in range(0, info.numel, 4):
            source.read(name, FlatRange(start, start + 4))
    assert sum(counts) == sum(tensor.numel() for tensor in own.values())
