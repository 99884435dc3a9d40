"""Frozen weights are written once in a run, and every checkpoint still stands alone."""

import errno
import json
import os
import shutil

import pytest
import torch

import accel
from accel.checkpoint.sources import open_saved, verify
from tests.support import assert_same_bits, checkpoints, flip_bit, make_config, weights

NO_GRAD = ["embed", r"blocks\.0"]  # the embedding is tied to the head
KEEP_ALL = {"save_every_num_batches": 1, "keep_most_recent_by_count": None}


@accel.TrainerCallback.register("meddler")
class Meddler(accel.TrainerCallback):
    """Notes the weights after each step. After step 2 it does `what`, which is for one process."""

    only_reports = True
    seen = {}

    def __init__(self, serialization_dir: str, what: str = "nothing"):
        super().__init__(serialization_dir)
        self.what = what

    def on_batch(self, trainer, is_training, **kwargs):
        step = trainer.progress.step
        if step == 2 and self.what == "change":
            trainer.model.blocks[0].up.weight.data[3, 4] += 1
        if step == 2 and self.what == "unfreeze":
            trainer.model.blocks[0].up.weight.requires_grad_(True).data.neg_()
        if step == 2 and self.what == "damage":
            flip_bit(frozen_files(trainer.folder.path, 1)[0])
        self.seen[step] = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}


def config_for(folder, backend="torch", processes=1, **trainer):
    return make_config(folder, backend, processes, **{"no_grad": NO_GRAD, "checkpointer": KEEP_ALL} | trainer)


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:08d}"


def frozen_files(run, step):
    return sorted(checkpoint(run, step).glob("frozen-*.safetensors"))


def inodes(run, step):
    return {path.stat().st_ino for path in frozen_files(run, step)}


def written_names(run, step):
    """The weights in the checkpoint's rank files."""
    manifest = json.loads((checkpoint(run, step) / "manifest.json").read_text())
    return {name.removeprefix("model/") for name in manifest["tensors"] if name.startswith("model/")}


def assert_each_step_is_saved(run, steps):
    for step in steps:
        torch.testing.assert_close(weights(checkpoint(run, step)), Meddler.seen[step], atol=0, rtol=0)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_checkpoints_share_frozen_weights_and_stand_alone(tmp_path, cli, asynchronous):
    run = tmp_path / "run"
    checkpointer = KEEP_ALL | {"asynchronous": asynchronous}
    accel.train(config_for(tmp_path, checkpointer=checkpointer, callbacks=["meddler"], max_steps=5), run)

    assert len(inodes(run, 1)) == 1
    assert all(inodes(run, step) == inodes(run, 1) for step in range(2, 6))
    assert {"blocks.1.up.weight", "order"} <= written_names(run, 5)
    assert not {"blocks.0.up.weight", "embed.weight"} & written_names(run, 5)
    assert_each_step_is_saved(run, range(1, 6))
    assert json.loads(cli("inspect", run, "--json")[1])["tensors"]["embed.weight"]["frozen"]

    elsewhere = shutil.copytree(checkpoint(run, 5), tmp_path / "elsewhere")
    shutil.rmtree(run / "checkpoints")
    for location in (elsewhere, run / "best.safetensors"):
        torch.testing.assert_close(weights(location), Meddler.seen[5], atol=0, rtol=0)


def test_pruning_and_force_delete_frozen_files_and_spare_their_twins(tmp_path):
    run = tmp_path / "run"
    checkpointer = KEEP_ALL | {"keep_most_recent_by_count": 1}
    accel.train(config_for(tmp_path, checkpointer=checkpointer, callbacks=["meddler"], max_steps=3), run)
    assert checkpoints(run) == ["step-00000003"]
    assert_each_step_is_saved(run, [3])

    accel.train(config_for(tmp_path, max_steps=1), run, force=True)
    assert checkpoints(run) == ["step-00000001"]


def test_without_hard_links_they_are_copied(tmp_path, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    run = tmp_path / "run"
    accel.train(config_for(tmp_path, callbacks=["meddler"], max_steps=2), run)
    assert inodes(run, 1).isdisjoint(inodes(run, 2))
    assert_each_step_is_saved(run, [1, 2])


@pytest.mark.parametrize(("what", "files"), [("change", 2), ("unfreeze", 1)])
def test_a_weight_that_a_callback_touches_is_saved_as_it_then_is(tmp_path, what, files):
    run = tmp_path / "run"
    accel.train(config_for(tmp_path, callbacks=[{"type": "meddler", "what": what}], max_steps=3), run)
    assert not torch.equal(Meddler.seen[1]["blocks.0.up.weight"], Meddler.seen[2]["blocks.0.up.weight"])
    assert_each_step_is_saved(run, [1, 2, 3])
    assert inodes(run, 1) <= inodes(run, 2) == inodes(run, 3)  # the others are still shared
    assert len(inodes(run, 3)) == files


def test_damage_is_not_handed_on_to_the_next_checkpoint(tmp_path):
    run = tmp_path / "run"
    accel.train(config_for(tmp_path, callbacks=[{"type": "meddler", "what": "damage"}], max_steps=3), run)
    with pytest.raises(accel.CheckpointError, match=r"frozen-.*is corrupt"):
        verify(open_saved([checkpoint(run, 1)]))
    assert_each_step_is_saved(run, [2, 3])
    assert inodes(run, 1) != inodes(run, 2) == inodes(run, 3)


@pytest.mark.parametrize("damage", [flip_bit, os.remove, lambda path: os.truncate(path, 50)])
def test_resuming_mends_frozen_weights_from_the_model_as_built(tmp_path, caplog, damage):
    run = tmp_path / "run"
    accel.train(config_for(tmp_path, max_steps=3), tmp_path / "whole")
    accel.train(config_for(tmp_path, max_steps=2), run)
    damage(frozen_files(run, 2)[0])

    accel.train(config_for(tmp_path, max_steps=3), run, recover=True)
    assert "are written anew" in caplog.text
    assert "Skipping" not in caplog.text
    verify(open_saved([checkpoint(run, 2)]))
    assert_same_bits(run, tmp_path / "whole")


def test_other_weights_never_mend_a_checkpoint(tmp_path):
    """The built model lacks the change, so the run goes back to before it."""
    run = tmp_path / "run"
    accel.train(config_for(tmp_path, callbacks=[{"type": "meddler", "what": "change"}], max_steps=3), run)
    (changed,) = [path for path in frozen_files(run, 3) if path.stat().st_ino not in inodes(run, 1)]
    flip_bit(changed)

    accel.train(config_for(tmp_path, max_steps=1), run, recover=True)
    assert [name.partition("-0000000")[2][:9] for name in checkpoints(run)] == ["1", "2.damaged", "3.damaged"]


@pytest.mark.slow
def test_frozen_weights_are_written_once_across_layouts(tmp_path):
    run = tmp_path / "run"
    accel.train(config_for(tmp_path, max_steps=5), tmp_path / "whole")

    asynchronous = KEEP_ALL | {"asynchronous": True}
    accel.train(config_for(tmp_path, "torch_fsdp", 2, max_steps=2, checkpointer=asynchronous), run)
    accel.train(config_for(tmp_path, "pipeline", 2, max_steps=3), run, recover=True)
    assert len(inodes(run, 1)) == 2
    assert inodes(run, 1) == inodes(run, 2) == inodes(run, 3)

    flip_bit(frozen_files(run, 3)[1])
    accel.train(config_for(tmp_path, "fairscale_fsdp", 3, max_steps=4), run, recover=True)
    accel.train(config_for(tmp_path, max_steps=5), run, recover=True)
    assert len(inodes(run, 3)) == 3  # mended, by three ranks
    assert inodes(run, 3) == inodes(run, 4) == inodes(run, 5)
    torch.testing.assert_close(weights(run), weights(tmp_path / "whole"), atol=1e-5, rtol=1e-5)
