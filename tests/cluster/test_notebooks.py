import json
import subprocess
import sys

import pytest

from tests.support import assert_as_one_process, environment, make_config

IPYTHON = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in json.load(open("cells.json")):
    shell.run_cell(cell).raise_error()
"""

SET_UP = """
from __future__ import annotations
import json, threading
from dataclasses import dataclass
from pathlib import Path
import accel
from accel.testing.task import RowsReader, TiedModel
config = json.load(open("config.json"))
lock = threading.Lock()
"""

CLASSES = """
@accel.DatasetReader.register("rows")
class Reader(RowsReader):
    pass

@accel.Model.register("tied")
class Mine(TiedModel):
    def forward(self, **batch):
        output = super().forward(**batch)
        return output | {"loss": output["loss"] * FACTOR}

@dataclass
class Note:
    word: str

@accel.TrainerCallback.register("sign")
class Sign(accel.TrainerCallback):
    def __init__(self, note: Note, serialization_dir: str):
        super().__init__(serialization_dir)
        self.word = note.word

    def on_start(self, trainer, **kwargs):
        Path(f"signed-{trainer.ranks.rank}").write_text(f"{self.word} {greeting}")

@accel.TrainerCallback.register("locked")
class Locked(accel.TrainerCallback):
    def on_start(self, trainer, **kwargs):
        lock.acquire()
"""

TRAIN = """
greeting = "from a later cell"
metrics = accel.train(config, "run")
assert metrics["world_size"] == 2
assert type(accel.load("run")) is Mine
"""

UNSENDABLE = """
try:
    accel.train(config, "other", {"trainer.callbacks": ["locked"]})
except accel.ConfigurationError as error:
    Path("refusal").write_text(str(error))
"""


@pytest.mark.slow
def test_classes_from_cells_train_on_several_processes(tmp_path):
    pytest.importorskip("IPython")
    config = make_config(tmp_path, "torch_fsdp", 2, callbacks=[{"type": "sign", "note": {"word": "hello"}}])
    (tmp_path / "config.json").write_text(json.dumps(config))
    # The cell of classes is run again with a correction, which must be what the workers get.
    cells = [SET_UP, CLASSES.replace("FACTOR", "2"), CLASSES.replace("FACTOR", "1"), TRAIN, UNSENDABLE]
    (tmp_path / "cells.json").write_text(json.dumps(cells))

    env = environment(IPYTHONDIR=str(tmp_path / "ipython"))
    subprocess.run([sys.executable, "-c", IPYTHON], cwd=tmp_path, env=env, check=True, timeout=200)
    assert_as_one_process(tmp_path / "run", world_size=2)
    assert (tmp_path / "signed-1").read_text() == "hello from a later cell"
    refusal = (tmp_path / "refusal").read_text()
    assert "'locked'" in refusal and "_thread.lock" in refusal
