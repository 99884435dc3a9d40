import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from accel import Box, CheckpointError, CheckpointState, FlatRange
from accel.checkpoint import reader, writer
from accel.checkpoint.base import BasePlace
from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.sources import open_saved, verify
from accel.checkpoint.tensors import TensorInfo, TensorSource, is_exact_cover, whole
from accel.checkpoint.writer import clean_up, write_checkpoint
from accel.common.ranks import Ranks
from tests.support import ROOT, flip_bit


@st.composite
def layouts(draw, shape):
    """Regions that cover the tensor: flat ranges, or a grid of boxes."""

    def cuts(size):
        ends = [0, *sorted(draw(st.lists(st.integers(0, size), max_size=3))), size]
        return list(zip(ends, ends[1:], strict=False))  # noqa: RUF007

    if draw(st.booleans()):
        return [FlatRange(*pair) for pair in cuts(math.prod(shape))]
    boxes = [Box((), ())]
    for spans in map(cuts, shape):
        boxes = [Box((*box.offsets, start), (*box.sizes, stop - start)) for box in boxes for start, stop in spans]
    return boxes


def select(tensor, region):
    if isinstance(region, FlatRange):
        return tensor.flatten()[region.start : region.stop]
    return tensor[tuple(slice(o, o + s) for o, s in zip(region.offsets, region.sizes, strict=True))]


def save(folder, tensor, regions=None, **values):
    state = CheckpointState()
    for region in regions or [whole(tensor.shape)]:
        state.add_piece("model/w", TensorInfo.of(tensor), region, select(tensor, region))
    for name, value in values.items():
        state.add_value(name, value)
    write_checkpoint(folder, state, Ranks())
    return folder


@given(
    st.data(),
    st.lists(st.integers(0, 5), max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
def test_any_layout_reads_as_any_other(tmp_path_factory, data, shape, dtype):
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 200).to(dtype)
    saved = Checkpoint(save(tmp_path_factory.mktemp("c") / "step", tensor, data.draw(layouts(shape)))).weights
    for region in data.draw(layouts(shape)):
        saved.read_into("w", region, got := torch.zeros_like(select(tensor, region)))
        assert torch.equal(got, select(tensor, region))


def test_gaps_and_overlaps_are_no_cover():
    assert is_exact_cover([Box((0, 0), (2, 1)), Box((0, 1), (2, 1))], (2, 2))
    assert not is_exact_cover([Box((0, 0), (2, 1)), FlatRange(0, 2)], (2, 2))
    assert not is_exact_cover([FlatRange(0, 2), FlatRange(0, 2)], (4,))
    assert not is_exact_cover([FlatRange(1, 5)], (4,))


def test_a_rank_reads_only_the_blocks_that_it_needs(tmp_path, monkeypatch):
    tensor, sizes, read_bytes = torch.arange(4 << 20, dtype=torch.float32), [], reader.read_bytes
    saved = Checkpoint(save(tmp_path / "step", tensor)).weights
    monkeypatch.setattr(
        reader, "read_bytes", lambda path, offset, size: sizes.append(size) or read_bytes(path, offset, size)
    )
    saved.read_into("w", FlatRange(3_000_000, 3_000_010), got := torch.empty(10))
    assert got[0] == 3_000_000 and sizes == [1 << 20]
    assert torch.equal(load_file(tmp_path / "step" / "rank-00000.safetensors")["model/w"], tensor)


def test_nested_values_come_back_without_pickle(tmp_path):
    value = {
        1: (math.inf, None),
        "$": Counter({3: 2}),
        "set": {1},
        "b": b"\0",
        "small": torch.ones(2),
        "large": torch.ones(99),
        "n": np.arange(3),
    }
    back = Checkpoint(save(tmp_path / "step", torch.ones(1), nest=value)).value("nest")
    assert all(np.array_equal(back.pop(key), value.pop(key)) for key in ("small", "large", "n")) and back == value
    with pytest.raises(CheckpointError, match="values/nest/0: a type can't be saved"):
        CheckpointState().add_value("nest", [int])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file, other: flip_bit(file), "rank-00000.safetensors: is corrupt: a checksum of 'model/w'"),
        (lambda file, other: flip_bit(file, 20), "rank-00000.safetensors: is corrupt"),
        (lambda file, other: file.write_bytes(file.read_bytes()[:-9]), "rank-00000.safetensors: is truncated"),
        (lambda file, other: file.unlink(), "rank-00000.safetensors: is missing"),
        (lambda file, other: shutil.copy(other / file.name, file), "belongs to another checkpoint"),
        (lambda file, other: flip_bit(file.with_name("manifest.json"), -20), "manifest.json: is .*corrupt"),
        (lambda file, other: file.with_name("manifest.json").write_text("{"), "manifest.json: is truncated"),
        (
            lambda file, other: file.with_name("manifest.json").write_text(json.dumps({"format_version": 9})),
            "format version 9",
        ),
    ],
)
def test_damage_is_found_and_named(tmp_path, damage, message):
    folder, other = (save(tmp_path / name, torch.ones(50)) for name in ("step", "other"))
    damage(folder / "rank-00000.safetensors", other)
    with pytest.raises(CheckpointError, match=message):
        verify(open_saved([folder]))


def test_a_crash_while_replacing_a_checkpoint_loses_nothing(tmp_path, monkeypatch):
    folder = save(tmp_path / "step-1", torch.ones(2))
    assert Checkpoint(save(folder, torch.zeros(2))).weights.read("w").tolist() == [0, 0]
    folder.rename(tmp_path / f"step-1{writer._REPLACED}")
    (tmp_path / ".step-1.abc.partial").mkdir()
    clean_up(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]


@pytest.mark.parametrize("name", ["step-00000001", "best.safetensors"])
def test_samples_with_a_base_an_adapter_and_frozen_weights_load(name):
    """They are never regenerated: a later release must still open them."""
    samples = ROOT / "tests" / "fixtures" / "v3"
    saved = open_saved([samples / name], BasePlace(str(samples / "base")))
    expected = {
        "layer.weight": torch.tensor([[0.5, 1.0, 1.5], [4.0, 4.0, 4.0]]),
        "teacher.weight": torch.tensor([7.0, 8.0]),
    }
    torch.testing.assert_close(saved.adapter.merged(saved.weights).state_dict(), expected)


def test_a_tied_tensor_stays_as_long_as_one_of_its_names_does():
    weight = torch.arange(6.0)
    source = TensorSource.of_state_dict({"a": weight, "b": weight, "c": weight}, "state").only({"b", "c"})
    assert source.catalog.ties == {"c": "b"}
    assert torch.equal(source.read("c"), weight)
