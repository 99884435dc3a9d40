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
BASE = {"common", "costs", "cluster", "checkpoint", "pipeline", "tuning", "data"}
LAYERS = ["parallel", "models", "training", "offline", "testing", "commands"]
BACKEND_MODULES = {
    "torch": ("torch_ddp", "shared_memory"),
    "torch_fsdp": ("torch_fsdp",),
    "fairscale": ("fairscale_fsdp", "fairscale_cpu", "fairscale_unit"),
    "pipeline": ("pipeline", "pipeline_model", "pipeline_stage"),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        package = path.relative_to(ROOT / "accel").parts[0]
        allowed = (
            {package, "common", "costs"}
            if package in BASE
            else BASE | set(LAYERS[: LAYERS.index(package) + 1])
            if package in LAYERS
            else {"commands"}
        )
        used = {name.split(".")[1] for name in imports_of(path) if name.startswith("accel.")} - {"__version__"}
        assert used <= allowed, path


def test_no_backend_imports_another_and_training_knows_none():
    for path in SOURCES:
        if path.parent.name in ("parallel", "training", "models"):
            for modules in BACKEND_MODULES.values():
                if path.parent.name != "parallel" or path.stem not in modules:
                    assert not any(
                        name.startswith(f"accel.parallel.{m}.") for m in modules for name in imports_of(path)
                    ), path
    for path in (ROOT / "accel" / "training").glob("*.py"):
        assert not re.search(r"is_sharded|isinstance\((self\.)?_?(wrapped|accelerator)", path.read_text()), path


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


def test_installing_needs_no_compiler():  # G1
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    required = {re.match(r"[\w-]+", line)[0] for line in setup["options"]["install_requires"].split()}
    assert "rjsonnet" in required and not required & {"jsonnet", "mpi4py"}  # those two are built from source
    assert "ext_modules" not in (ROOT / "setup.py").read_text()
    assert {path.suffix for path in (ROOT / "accel").rglob("*.*")} <= {".py", ".pyc", ".pyi", ".typed"}
