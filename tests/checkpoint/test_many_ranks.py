"""Tensors with so many pieces that they get a table, and manifests that can't be true."""

import json
import shutil
import zlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from accel import Box, CheckpointState, FlatRange, TrainingError
from accel.checkpoint import manifest, reader
from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.tensors import TensorInfo, even_share
from accel.checkpoint.writer import write_checkpoint
from accel.common.errors import ConfigurationError, DamagedCheckpoint
from accel.common.ranks import Ranks
from benchmarks.manifest import PlayedRank
from tests.support import ROOT, flip_bit, on_ranks

RANKS = 12
WHOLE = {name: torch.arange(RANKS * RANKS * 1.0).view(RANKS, RANKS) + index for index, name in enumerate("abc")}


def state_of(rank, world_size=RANKS):
    """`a` is cut as if flat, `b` into columns, and `c` not at all."""
    state = CheckpointState()
    info = TensorInfo.of(WHOLE["a"])
    flat = even_share(info.numel, rank, world_size)
    state.add_piece("model/a", info, flat, WHOLE["a"].flatten()[flat.start : flat.stop])
    columns = even_share(RANKS, rank, world_size)
    for column in range(columns.start, columns.stop):
        state.add_piece("model/b", info, Box((0, column), (RANKS, 1)), WHOLE["b"][:, column : column + 1])
    if rank == 1:
        state.add_piece("model/c", info, FlatRange(0, info.numel), WHOLE["c"])
    state.add_value("same", {"nothing": None})
    state.add_value(f"ranks/{rank}", rank)
    return state


def save(folder, states):
    announcement = []
    for rank in reversed(range(len(states))):
        write_checkpoint(folder, states[rank], PlayedRank(rank, len(states), announcement))
    return folder


@pytest.fixture
def saved(tmp_path):
    return save(tmp_path / "step-00000001", [state_of(rank) for rank in range(RANKS)])


def tamper(folder, change):
    """Change the manifest, and give it the right checksum."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    change(manifest)
    manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_tables_read_as_the_tensors_that_were_saved(saved):
    checkpoint = Checkpoint(saved)
    torch.testing.assert_close(checkpoint.weights.state_dict(), WHOLE, atol=0, rtol=0)
    for name in WHOLE:
        checkpoint.weights.read_into(name, Box((3, 2), (4, 7)), box := torch.empty(4, 7))
        assert torch.equal(box, WHOLE[name][3:7, 2:9])
    assert [bool(tensor.table) for tensor in checkpoint.manifest.tensors.values()] == [True, True, False]
    assert checkpoint.value("same") == {"nothing": None}
    assert checkpoint.values_under("ranks/") == {str(rank): rank for rank in range(RANKS)}
    assert len(list(saved.iterdir())) == RANKS + 2


def test_checkpoint_of_version_2_loads():
    checkpoint = Checkpoint(ROOT / "tests" / "fixtures" / "v2" / "step-00000001")
    torch.testing.assert_close(checkpoint.weights.state_dict(), WHOLE, atol=0, rtol=0)


def save_and_measure_traffic(folder, job):
    sent = []

    class Counting(Ranks):
        def gather(self, value):
            sent.append(len(json.dumps(value)))
            return super().gather(value)

    write_checkpoint(folder, state_of(job.rank, job.world_size), Counting())
    return max(sent)


def test_real_ranks_send_each_other_no_part_of_the_manifest(tmp_path):
    assert on_ranks(partial(save_and_measure_traffic, tmp_path / "step"), 2) == [len("null")] * 2
    torch.testing.assert_close(Checkpoint(tmp_path / "step").weights.state_dict(), WHOLE, atol=0, rtol=0)


def test_a_resuming_rank_opens_only_its_own_file_and_parses_only_its_own_piece(saved, monkeypatch):
    files = set()
    parsed = []
    read_bytes = reader.read_bytes
    parse = manifest.PieceEntry.model_validate_json
    monkeypatch.setattr(reader, "read_bytes", lambda path, *place: files.add(path.name) or read_bytes(path, *place))
    monkeypatch.setattr(manifest.PieceEntry, "model_validate_json", lambda text: parsed.append(text) or parse(text))
    Checkpoint(saved, 5, RANKS).weights.read_into("a", FlatRange(60, 72), row := torch.empty(12))
    assert torch.equal(row, WHOLE["a"][5])
    assert files == {"rank-00005.safetensors"}
    assert len(parsed) == 1


def test_ranks_that_share_the_checking_find_a_missing_file_between_them(saved):
    (saved / "rank-00007.safetensors").unlink()
    Checkpoint(saved, 0, 2)
    with pytest.raises(DamagedCheckpoint, match=r"rank-00007\.safetensors: is missing"):
        Checkpoint(saved, 1, 2)


@pytest.mark.parametrize("name", ["model/a", "model/b"])
def test_a_save_in_which_two_ranks_hold_the_same_piece_fails(tmp_path, name):
    states = [state_of(rank) for rank in range(RANKS)]
    states[4].pieces = [piece for piece in states[4].pieces if piece.name != name]
    states[4].pieces += [piece for piece in states[3].pieces if piece.name == name]
    with pytest.raises(TrainingError, match=f"the pieces of '{name}' don't make up"):
        save(tmp_path / "step", states)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [flip_bit, lambda path: flip_bit(path, 30), lambda path: path.write_bytes(b""), lambda path: path.unlink()],
)
def test_damaged_table_is_named(saved, damage):
    damage(saved / "pieces.bin")
    with pytest.raises(DamagedCheckpoint, match=r"pieces\.bin: "):
        Checkpoint(saved).weights.state_dict()


LISTED = ("tensors", "model/c")
PIECE = (*LISTED, "pieces", 0)
TABLE = ("tensors", "model/a", "table")


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("block_bytes",), 0),
        (("block_bytes",), 3),
        (("world_size",), -1),
        (("files",), []),
        (("files", "rank-00001.safetensors", "header_size"), 10**12),
        (("files", "rank-00001.safetensors", "size"), 10**30),
        (("files", "../other"), {"size": 9, "header_size": 8, "header_checksum": 0}),
        (("ties", "model/d"), "model/nothing"),
        (("ties", "model/a"), "model/b"),
        ((*LISTED, "shape"), [-RANKS, -RANKS]),
        ((*LISTED, "shape"), [10**6, 10**6]),
        ((*LISTED, "shape"), [0, 10**30]),
        ((*LISTED, "shape"), [1] * 100 + [RANKS * RANKS]),
        ((*LISTED, "dtype"), "nn"),
        ((*LISTED, "dtype"), "qint32"),
        ((*LISTED, "pieces"), []),
        ((*PIECE, "offset"), 10**30),
        ((*PIECE, "offset"), -1),
        ((*PIECE, "file"), "../other"),
        ((*PIECE, "checksums"), []),
        ((*PIECE, "region"), {"offsets": [0], "sizes": [0, 0, 0]}),
        ((*TABLE, "count"), 10**30),
        ((*TABLE, "position"), 10**30),
        (("tensors", "model/a", "shape"), [RANKS, RANKS + 1]),
        (("values", "model_extra_state/x"), {"$": "unknown", "value": 1}),
        (("values", "model_extra_state/x"), {"$": "stored", "value": "nothing"}),
        (("values", "model_extra_state/x"), {"$": "tensor", "value": [1], "dtype": "int64", "shape": [5]}),
    ],
    ids=str,
)
def test_absurd_manifest_is_refused_and_leaves_no_output(saved, cli, place, value):
    def change(node):
        for key in place[:-1]:
            node = node[key]
        node[place[-1]] = value

    tamper(saved, change)
    status, _, err = cli("consolidate", saved, "--output", saved.with_name("out.pt"))
    assert status == 2 and saved.name in err
    assert list(saved.parent.iterdir()) == [saved]
    with pytest.raises(DamagedCheckpoint):  # so that a resume goes back to the checkpoint before
        Checkpoint(saved).extra_state()


def test_sound_manifest_of_a_later_release_is_not_taken_for_damage(saved):
    tamper(saved, lambda manifest: manifest.update(format_version=9))
    with pytest.raises(ConfigurationError, match="Upgrade accel") as raised:
        Checkpoint(saved)
    assert not isinstance(raised.value, DamagedCheckpoint)


def test_malformed_trainer_state_is_refused_by_inspect(saved, cli):
    tamper(saved, lambda manifest: manifest["values"].update(trainer={"progress": 3}))
    status, _, err = cli("inspect", saved)
    assert status == 2 and "its value 'trainer' is malformed" in err


def test_tables_consolidate(saved, cli):
    copy = shutil.copytree(saved, saved.with_name("copy"))
    assert cli("consolidate", copy, "--output", saved.with_name("out.safetensors"))[0] == 0
    torch.testing.assert_close(load_file(saved.with_name("out.safetensors")), WHOLE, atol=0, rtol=0)
