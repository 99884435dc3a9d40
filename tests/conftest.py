import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from accel.cluster import workers

settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Markers whose tests run only with the option of the same name. CI runs them all.
ON_REQUEST = {"pretrained": "downloads models", "slow": "takes long"}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device type of the distributed tests, such as cuda or sim")
    for marker, reason in ON_REQUEST.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"also run each test that {reason}")


def pytest_configure(config):
    os.environ["ACCEL_TEST_DEVICE"] = config.getoption("--device")
    if config.getoption("--device") == "sim":
        import accel.testing.simulated_device  # noqa: F401
    # Hundreds of workers are forked from one server, which spares each of them these imports.
    workers._PRELOADED += ["torch.distributed.fsdp", "torch.export._trace", "fairscale"]
    workers._PRELOADED += ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto", "tests.support"]
    workers._PRELOADED += ["sympy.sets.setexpr", "sympy.tensor.tensor", "torch._inductor.sizevars"]  # for a capture
    for marker, reason in ON_REQUEST.items():
        config.addinivalue_line("markers", f"{marker}: {reason}")


def pytest_collection_modifyitems(config, items):
    for marker, reason in ON_REQUEST.items():
        for item in items:
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"{reason}; pass --{marker}"))


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["ACCEL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("TUNE_BANK_PATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes compiles the package again
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_"))]:  # the suite may itself be a job
        del os.environ[name]


@pytest.fixture(autouse=True)
def _own_log_level():
    """A command raises the level for good, and what a test sees in the log would depend on those before it."""
    logging.getLogger("accel").setLevel(logging.NOTSET)


@pytest.fixture
def cli(capfd, caplog):
    """Runs the command in this process. Gives its status, its output, and its messages and log together."""
    from accel.commands import main

    def run(*words):
        capfd.readouterr()
        caplog.clear()
        status = main([str(word) for word in words])
        out, err = capfd.readouterr()
        return status, out, err + caplog.text

    return run
