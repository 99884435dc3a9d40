import ast
import configparser
import re
import subprocess
import sys

import pytest

import accel
from tests.support import ROOT

SOURCES = sorted((ROOT / "accel").rglob("*.py"))
STUB = (ROOT / "accel" / "__init__.pyi").read_text()


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_trainer_has_no_branch_on_the_backend():
    """import-linter holds the layers, by the contracts in pyproject.toml."""
    paths = [path for path in SOURCES if path.is_relative_to(ROOT / "accel" / "training")]
    assert ROOT / "accel" / "training" / "trainer.py" in paths
    for path in paths:
        assert not re.search(r"is_sharded|isinstance\((self\.)?_?(wrapped|accelerator)", path.read_text()), path


def test_the_source_does_not_use_mock():
    assert [path for path in SOURCES if any(name.startswith("unittest") for name in imports_of(path))] == []


def test_only_one_module_names_a_device_type():
    for path in SOURCES:
        if path.name not in ("devices.py", "fairscale_cpu.py"):  # the second stands in for what FairScale itself names
            for node in ast.walk(ast.parse(path.read_text())):
                name = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)
                assert name not in ("cpu", "cuda", "npu", "xpu", "nccl", "gloo", "is_cuda", "is_cpu"), (
                    f"{path}:{node.lineno}"
                )


def test_help_does_not_import_torch():
    code = (
        "import sys, accel.commands as c; c.build_parser(); assert not {'torch', 'pydantic', "
        "'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", accel.__all__)
def test_public_name_resolves(name):
    assert f"from {getattr(accel, name).__module__} import {name} as" in STUB or name == "StateDictType"


@pytest.mark.parametrize(
    "path", [*ROOT.glob("plugins/*/accel_*.py"), *ROOT.glob("examples/*.py")], ids=lambda path: path.name
)
def test_plugins_use_public_names_only(path):
    assert {name.removeprefix("accel.") for name in imports_of(path) if name.startswith("accel.")} <= set(accel.__all__)


def test_installing_needs_no_compiler():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    required = {re.match(r"[\w-]+", line)[0] for line in setup["options"]["install_requires"].split()}
    assert "rjsonnet" in required and not required & {"jsonnet", "mpi4py"}  # those two are built from source
    assert "ext_modules" not in (ROOT / "setup.py").read_text()
    assert {path.suffix for path in (ROOT / "accel").rglob("*.*")} <= {".py", ".pyc", ".pyi", ".typed"}
