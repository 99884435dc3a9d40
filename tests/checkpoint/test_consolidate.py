import json
import os
import pickle
import random
import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import accel
from accel.checkpoint import consolidate, tensors
from accel.checkpoint.shard_files import pack_shard
from accel.checkpoint.tensors import Catalog, Piece, even_share
from accel.testing.task import build_model
from tests.support import ROOT, flip_bit, make_config, weights

FOREIGN = ROOT / "tests" / "fixtures" / "foreign"
EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    accel.train(make_config(folder, "fairscale_fsdp", 2, optimizer="adam", num_epochs=1), folder / "run")
    return folder / "run"


@pytest.mark.parametrize("name", ["flat-2", "unflat-3", "nested-tied-3", "dcp-2"])
def test_other_libraries_checkpoints_consolidate_bit_for_bit(tmp_path, cli, name):
    files = sorted(FOREIGN.glob(f"{name}/*.th")) or sorted(FOREIGN.glob(f"{name}/*.distcp"))
    for sources in ([FOREIGN / name], files[::-1], files[1:] + files[:1]):
        assert cli("consolidate", *sources, "--output", tmp_path / "out.safetensors")[0] == 0
        torch.testing.assert_close(
            load_file(tmp_path / "out.safetensors"), load_file(FOREIGN / name / "expected.safetensors"), **EXACT
        )
    assert cli("inspect", FOREIGN / name, "--verify")[0] == 0


def corrupt_data(path):
    with zipfile.ZipFile(path) as archive:
        record = archive.read(next(name for name in archive.namelist() if name.endswith("data/0")))
    flip_bit(path, path.read_bytes().index(record) + 1)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("nested-tied-3", lambda f: f[1].unlink(), "rank 1 is missing"),
        ("nested-tied-3", lambda f: f[2].unlink(), "rank 2 is missing"),
        ("flat-2", lambda f: f[0].unlink(), "rank 0 is missing"),
        ("unflat-3", lambda f: shutil.copy(f[0], f[1]), "w1.th: holds the same data as"),
        ("unflat-3", lambda f: shutil.copy(FOREIGN / "nested-tied-3" / f[1].name, f[1]), "w1.th: does not belong"),
        ("unflat-3", lambda f: f[1].rename(f[1].with_name("model_state_e2_b0_w1.th")), "e2_b0_w1.th: does not belong"),
        ("unflat-3", lambda f: f[2].write_bytes(f[2].read_bytes()[:5000]), "w2.th: is truncated"),
        ("flat-2", lambda f: corrupt_data(f[1]), "w1.th: is corrupt"),
        ("flat-2", lambda f: torch.save({"weights": os.system}, f[1]), "w1.th: holds a pickled"),
        ("dcp-2", lambda f: f[1].unlink(), "__1_0.distcp: is missing"),
        ("dcp-2", lambda f: f[1].write_bytes(f[1].read_bytes()[:-50]), "__1_0.distcp: is truncated"),
        ("dcp-2", lambda f: shutil.copy(f[0], f[1]), "__1_0.distcp: is another"),
        ("dcp-2", lambda f: flip_bit(f[1], 800), "__1_0.distcp: is"),
        (
            "dcp-2",
            lambda f: f[0].with_name(".metadata").write_bytes(pickle.dumps(os.system)),
            "system, which no checkpoint needs",
        ),
    ],
)
def test_bad_foreign_shard_is_named_and_leaves_no_output(tmp_path, cli, name, damage, message):
    folder = shutil.copytree(FOREIGN / name, tmp_path / "in")
    damage(sorted([*folder.glob("*.th"), *folder.glob("*.distcp")]))
    status, _, err = cli(
        "consolidate", *(list(folder.glob("*.th")) or [folder]), "--output", tmp_path / "out.safetensors"
    )
    assert (status, os.listdir(tmp_path)) == (2, ["in"]) and message in err and "Traceback" not in err


@pytest.mark.parametrize("count", [12, 101])
def test_many_shards_in_any_order_and_faults_among_them(tmp_path, count):
    full = {"w": torch.randn(37, 11), "tiny": torch.tensor([1, 2])}

    def write(rank, name, save_id="a"):
        regions = {key: even_share(value.numel(), rank, count) for key, value in full.items()}
        pieces = [Piece(key, r, full[key].flatten()[r.start : r.stop].clone()) for key, r in regions.items()]
        torch.save(pack_shard(Catalog.of(full), pieces, list(full), rank, count, save_id), tmp_path / name)
        return tmp_path / name

    files, join = (
        sorted(write(rank, f"w{rank}.pt") for rank in range(count)),
        accel.DdpWrappedModel.consolidate_sharded_state,
    )
    for order in (files, random.Random(0).sample(files, count)):
        torch.testing.assert_close(join(order), full, **EXACT)
    for given, message in [
        ([file for file in files if file.name != "w10.pt"], "rank 10 is missing"),
        ([*files, write(3, "copy.pt")], r"copy\.pt: rank 3's shard is given twice"),
        ([*files, files[0]], "is given twice"),
        ([write(0, "alien.pt", "b"), *files[1:]], r"alien\.pt: does not belong"),
    ]:
        with pytest.raises(accel.CheckpointError, match=message):
            join(given)


def test_every_kind_of_output(tmp_path, cli, run, monkeypatch):
    wanted = load_file(run / "best.safetensors")
    build_model().load_state_dict(wanted)
    assert cli("consolidate", run, "--output", tmp_path / "a.th", "--optimizer")[0] == 0
    state = torch.load(tmp_path / "a.th")
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert state["optimizer/head.bias/step"] == 4 and state["optimizer/embed.weight/exp_avg"].shape == (19, 10)
    assert "head.bias" in state["optimizer/param_groups"][0]["params"]
    torch.testing.assert_close(weights(tmp_path / "a.th"), wanted, **EXACT)

    assert (
        cli(
            "consolidate", *run.glob("checkpoints/*/rank-*"), "--output", tmp_path / "b.safetensors", "--dtype", "bf16"
        )[0]
        == 0
    )
    halved = {key: value.bfloat16() if value.is_floating_point() else value for key, value in wanted.items()}
    torch.testing.assert_close(load_file(tmp_path / "b.safetensors"), halved, **EXACT)

    for limit, is_split in (2000, True), (10**9, False):  # the second replaces the first
        monkeypatch.setattr(consolidate, "MAX_HUGGINGFACE_FILE_BYTES", limit)
        assert cli("consolidate", run, "--output", tmp_path / "folder")[0] == 0
        index = json.loads((tmp_path / "folder" / "model.safetensors.index.json").read_text())["weight_map"]
        assert {path.name for path in tmp_path.glob("folder/*.safetensors")} == set(index.values())
        assert (len(set(index.values())) > 1) == is_split
        torch.testing.assert_close(
            weights(tmp_path / "folder"), {k: v for k, v in wanted.items() if k != "head.weight"}, **EXACT
        )


def test_consolidation_streams(tmp_path, cli, run, monkeypatch):
    sizes, bytes_of = [], consolidate.bytes_of
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 64)
    monkeypatch.setattr(
        consolidate, "bytes_of", lambda chunk: sizes.append(chunk.untyped_storage().nbytes()) or bytes_of(chunk)
    )
    assert cli("consolidate", run, "--output", tmp_path / "a.safetensors", "--optimizer")[0] == 0
    assert max(sizes) == 64 and torch.equal(
        load_file(tmp_path / "a.safetensors")["embed.weight"], weights(run)["embed.weight"]
    )


@pytest.mark.parametrize("output", ["a.safetensors", "a.pt", "folder"])
def test_corruption_found_in_mid_write_leaves_no_output(tmp_path, cli, run, output):
    copy = shutil.copytree(run, tmp_path / "run")
    (manifest,) = copy.glob("checkpoints/*/manifest.json")
    piece = json.loads(manifest.read_text())["tensors"]["model/head.bias"]["pieces"][-1]
    flip_bit(manifest.with_name(piece["file"]), piece["offset"])
    status, _, err = cli("consolidate", copy, "--output", tmp_path / output, "--optimizer")
    assert (status, os.listdir(tmp_path)) == (2, ["run"]) and "rank-00001.safetensors: is corrupt" in err


def test_outputs_that_would_lose_something_are_refused(tmp_path, cli, run):
    (tmp_path / "notes.txt").write_text("mine")
    best = run / "best.safetensors"
    for words, message in [
        ([run, "--output", tmp_path], "is not empty"),
        ([run, "--output", tmp_path / "a.safetensor"], "Did you mean '.safetensors'"),
        ([best, "--output", best], "is one of the sources"),
        ([best, "--output", tmp_path / "a.pt", "--optimizer"], "no optimizer state"),
        ([tmp_path, "--output", tmp_path / "a.pt"], "holds no checkpoint"),
    ]:
        status, _, err = cli("consolidate", *words)
        assert status == 2 and message in err


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_wrappers_prefixes_are_dropped_from_foreign_keys(tmp_path):
    plain = {"a.weight": torch.randn(3, 4).t(), "b": torch.arange(6)[2:]}
    wrapped = {f"module._orig_mod.{key}": value for key, value in plain.items()}
    torch.save({"model": wrapped, "epoch": 3}, tmp_path / "a.pt")
    dcp.save(
        {"model": wrapped, "optimizer": {"state": {"b": {"sum": torch.ones(4)}}}, "step": 3},
        checkpoint_id=tmp_path / "dcp",
    )
    for name in ("a.pt", "dcp"):
        torch.testing.assert_close(weights(tmp_path / name), plain, **EXACT)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_folder_opens_whose_enums_were_pickled_by_name(tmp_path, monkeypatch):
    """As Python 3.11.2, which Debian 12 has, writes them."""
    memory_formats = dcp.metadata._MEM_FORMAT_ENCODING
    monkeypatch.setattr(memory_formats, "__reduce_ex__", lambda self, _: (getattr, (memory_formats, self.name)))
    plain = {"weight": torch.randn(3, 4)}
    dcp.save({"model": plain}, checkpoint_id=tmp_path)
    assert b"getattr" in (tmp_path / ".metadata").read_bytes()
    torch.testing.assert_close(weights(tmp_path), plain, **EXACT)


def test_inspect(cli, run):
    summary = json.loads(cli("inspect", run, "--json", "--verify")[1])
    assert (summary["step"], summary["world_size"], summary["accelerator"]) == (4, 2, "fairscale_fsdp")
    assert summary["ties"] == {"head.weight": "embed.weight"} and summary["tensors"]["embed.weight"]["shape"] == [
        19,
        10,
    ]
    assert "tied to embed.weight" in cli("inspect", run)[1]
