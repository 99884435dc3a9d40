import subprocess
import sys

import pytest

from accel import ConfigurationError
from accel.common.config.registrable import import_plugins
from tests.support import assert_as_one_process, environment, write_config

BACKEND = """
from torch.nn.parallel import DistributedDataParallel
from accel import DdpAccelerator, DdpWrappedModel

@DdpAccelerator.register("{name}")
class Plain(DdpAccelerator):
    def wrap_model(self, model):
        return model, DdpWrappedModel(DistributedDataParallel(model.to(self.device)))
"""


@pytest.mark.parametrize("way", ["flag", "file", "entry_point"])
def test_plugin_is_found_in_workers(tmp_path, monkeypatch, cli, way):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"by_{way}.py").write_text(BACKEND.format(name=way))
    if way == "file":
        (tmp_path / ".accel_plugins").write_bytes("\r\n# mine\r\nby_file\r\n".encode("utf-16"))
    if way == "entry_point":
        (info := tmp_path / "mine-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[accel.plugins]\nmine = by_entry_point\nbroken = not_installed\n")
    flags = ["--include-package", "by_flag"] * (way == "flag")
    assert cli("train", write_config(tmp_path, way, 2), "-s", "run", *flags)[0] == 0
    assert_as_one_process(tmp_path / "run", world_size=2)


@pytest.mark.slow
def test_backend_registered_in_the_users_script_is_found_in_workers(tmp_path):
    call = f"if __name__ == '__main__':\n    accel.train('{write_config(tmp_path, 'mine', 2)}', 'run')\n"
    (tmp_path / "script.py").write_text("import accel, tests.support\n" + BACKEND.format(name="mine") + call)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment(), check=True, timeout=120)
    assert_as_one_process(tmp_path / "run", world_size=2)


def test_missing_plugin_is_bad_input_but_its_own_import_error_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigurationError, match="not its file's"):
        import_plugins(["models/mine.py"])
    (tmp_path / "needy.py").write_text("import no_such_dependency")
    with pytest.raises(ModuleNotFoundError, match="no_such_dependency"):
        import_plugins(["needy"])
