import os
import signal

import pytest

from accel import DataLoader, DatasetReader, LoaderSettings, TrainingError


class Fatal(DatasetReader):
    """The worker that comes to example 5 is killed, as it would be for want of memory."""

    def __init__(self, mark):
        self.mark = mark

    def read(self, path):
        return [{"number": number} for number in range(12)]

    def randomize(self, instance, seed):
        if instance["number"] == 5 and not (self.mark and self.mark.exists()):
            if self.mark:
                self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return instance


def numbers(reader, **settings):
    loader = DataLoader(reader, __file__, LoaderSettings(batch_size=2, num_workers=2, **settings))
    try:
        return [number for step in loader.steps() for number in step.batches[0]["number"].tolist()]
    finally:
        loader.close()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_dead_worker_costs_no_example(tmp_path, caplog, capfd, persistent):
    assert numbers(Fatal(tmp_path / "died"), persistent_workers=persistent) == list(range(12))
    assert "was killed by SIGKILL" in caplog.text
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_step_that_kills_every_worker_is_an_error():
    with pytest.raises(TrainingError, match="num_workers to 0"):
        numbers(Fatal(None))
