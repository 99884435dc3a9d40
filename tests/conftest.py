import os

import pytest
from hypothesis import HealthCheck, settings

from accel.cluster import workers

settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device type that the distributed tests run on, such as cuda")
    parser.addoption("--pretrained", action="store_true", help="also run the tests that download models")


def pytest_configure(config):
    os.environ["ACCEL_TEST_DEVICE"] = config.getoption("--device")
    # Hundreds of workers are forked from one server, which spares each of them these imports.
    workers._PRELOADED += ["torch.distributed.fsdp", "torch.distributed.pipelining", "torch.export._trace", "fairscale"]
    workers._PRELOADED += ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto", "tests.support"]
    config.addinivalue_line("markers", "pretrained: downloads a model from the Hugging Face hub")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "pretrained" in item.keywords and not config.getoption("--pretrained"):
            item.add_marker(pytest.mark.skip(reason="downloads models; pass --pretrained"))


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["ACCEL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("TUNE_BANK_PATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes compiles the package again
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_"))]:  # the suite may itself be a job
        del os.environ[name]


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
