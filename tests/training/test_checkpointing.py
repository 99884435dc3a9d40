import errno
import json
import os
import signal
import threading

import pytest

import accel
from accel.checkpoint import writer
from accel.testing.task import Reference
from tests.support import ROWS, assert_as_one_process, checkpoints, flip_bit, make_config, write_config

EVERY_STEP = {"save_every_num_batches": 1}


@accel.TrainerCallback.register("failing_disk")
class FailingDisk(accel.TrainerCallback):
    """From step 3 on, rank 1's writes of tensors fail."""

    only_reports = True

    def __init__(self, serialization_dir: str, kill: bool = False):
        super().__init__(serialization_dir)
        self.kill = kill

    def on_batch(self, trainer, **kwargs):
        def fail(tensor):
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if trainer.progress.step == 3 and trainer.ranks.rank == 1:
            trainer.checkpointer.wait()
            writer.bytes_of = fail


@pytest.mark.parametrize(
    ("backend", "asynchronous", "kill", "message"),
    [
        ("torch", False, False, "No space left"),
        ("torch_fsdp", True, False, "No space left"),
        ("fairscale_fsdp", False, True, "killed by SIGKILL"),
    ],
)
@pytest.mark.slow
def test_failed_save_is_reported_and_prunes_nothing(tmp_path, backend, asynchronous, kill, message):
    checkpointer = EVERY_STEP | {"keep_most_recent_by_count": 1, "asynchronous": asynchronous}
    with pytest.raises(accel.TrainingError, match=f"rank 1 .*{message}"):
        accel.train(
            make_config(
                tmp_path, backend, 2, checkpointer=checkpointer, callbacks=[{"type": "failing_disk", "kill": kill}]
            ),
            tmp_path / "run",
        )
    assert [name for name in checkpoints(tmp_path / "run") if not name.startswith(".")] == ["step-00000002"]
    accel.train(make_config(tmp_path, backend, 2), tmp_path / "run", recover=True)
    assert_as_one_process(tmp_path / "run")
    assert checkpoints(tmp_path / "run") == ["step-00000004", "step-00000008"]


@pytest.mark.parametrize(
    ("backend", "damage"),
    [
        ("torch_fsdp", flip_bit),
        ("torch", lambda path: path.write_bytes(path.read_bytes()[:99])),
        ("pipeline", os.remove),
        ("fairscale_fsdp", flip_bit),
    ],
)
@pytest.mark.slow
def test_recover_skips_a_damaged_checkpoint_and_says_so(tmp_path, cli, backend, damage):
    run = tmp_path / "run"
    accel.train(make_config(tmp_path, backend, 2, checkpointer=EVERY_STEP, max_steps=3), run)
    manifest = json.loads((run / "checkpoints" / "step-00000003" / "manifest.json").read_text())
    piece = manifest["tensors"]["model/head.bias"]["pieces"][-1]
    path = run / "checkpoints" / "step-00000003" / piece["file"]
    flip_bit(path, piece["offset"]) if damage is flip_bit else damage(path)
    with open(run / "steps.jsonl", "a") as steps:
        steps.write('{"step": 4, "lo')
    status, _, log = cli("train", write_config(tmp_path, backend, 2), "-s", run, "-r")
    assert status == 0 and "Skipping the damaged checkpoint step-00000003" in log and "step-00000002." in log
    assert_as_one_process(run)
    assert checkpoints(run)[0].startswith("step-00000003.damaged")


def test_with_no_sound_checkpoint_nothing_is_touched(tmp_path, cli):
    config, run = write_config(tmp_path, max_steps=1), tmp_path / "run"
    cli("train", config, "-s", run)
    (run / "checkpoints" / "step-00000001" / "manifest.json").write_text("")
    status, _, err = cli("train", config, "-s", run, "-r")
    assert status == 2 and "No earlier checkpoint is sound" in err and checkpoints(run) == ["step-00000001"]


@pytest.mark.parametrize(
    ("checkpointer", "kept"),
    [
        (
            {"save_every_num_batches": 1, "keep_most_recent_by_count": 3},
            [10, 11, 12],
        ),  # step 1 goes, step 10 stays
        ({"save_every_num_batches": 5, "keep_most_recent_by_count": None}, [4, 5, 8, 10, 12]),
        ({"keep_most_recent_by_count": 0, "keep_most_recent_by_age": 3600}, [4, 8, 12]),
        ({"keep_most_recent_by_count": None, "keep_most_recent_by_age": 1e-9}, [12]),
        ({"save_every_num_seconds": 1e-9, "keep_most_recent_by_count": 2, "asynchronous": True}, [11, 12]),
        (None, []),
    ],
)
def test_pruning(tmp_path, checkpointer, kept):
    accel.train(make_config(tmp_path, checkpointer=checkpointer, num_epochs=3), tmp_path / "run")
    assert (
        checkpoints(tmp_path / "run") == [f"step-{step:08d}" for step in kept]
        and (tmp_path / "run" / "best.safetensors").exists()
    )


def test_background_save_holds_the_weights_of_its_own_step(tmp_path, monkeypatch):
    moved_on, bytes_of = threading.Event(), writer.bytes_of

    class Release(accel.TrainerCallback):
        def on_batch(self, trainer, **kwargs):
            if trainer.progress.step == 3:
                moved_on.set()

    monkeypatch.setitem(accel.TrainerCallback._registry(), "release", (Release, None))
    monkeypatch.setattr(writer, "bytes_of", lambda tensor: moved_on.wait(30) and bytes_of(tensor))
    checkpointer = {"save_every_num_batches": 2, "asynchronous": True}
    accel.train(make_config(tmp_path, checkpointer=checkpointer, callbacks=["release"], max_steps=3), tmp_path / "run")
    writer.remove_checkpoint(tmp_path / "run" / "checkpoints" / "step-00000003")
    accel.train(make_config(tmp_path, callbacks=["release"], max_steps=2), tmp_path / "run", recover=True)
    assert_as_one_process(tmp_path / "run", Reference().train(ROWS[:14], 7))
