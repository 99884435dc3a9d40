import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from accel.cluster import workers
from accel.common.config.registrable import registering_modules

settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Markers whose tests run only with the option of the same name. CI runs them all.
ON_REQUEST = {"pretrained": "downloads models", "slow": "takes long"}
# What workers import only once they train.
IMPORTED_LATE = [
    *("torch.distributed.optim", "peft", "peft.tuners.lora.bnb"),
    *("transformers.models.auto.tokenization_auto", "transformers.tokenization_utils_tokenizers"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "mixtral", "bert", "t5")),
    *("accel.models.huggingface.model", "accel.data.readers.chat", "accel.backends.fairscale_unit"),
]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device type of the distributed tests, such as cuda or sim")
    for marker, reason in ON_REQUEST.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"also run each test that {reason}")


def pytest_configure(config):
    os.environ["ACCEL_TEST_DEVICE"] = config.getoption("--device")
    if config.getoption("--device") == "sim":
        import accel.testing.simulated_device  # noqa: F401
    # The tests start more ranks than there are cores. A Gloo thread that preempts the sender spins on the sender's
    # lock, and under this policy none preempts. Small collectives then take a quarter of the time.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Side by side, each process's threads would spin while they wait for a core that another has.
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks and commands that it starts
    for marker, reason in ON_REQUEST.items():
        config.addinivalue_line("markers", f"{marker}: {reason}")


def pytest_collection_modifyitems(config, items):
    for marker, reason in ON_REQUEST.items():
        for item in items:
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"{reason}; pass --{marker}"))


def pytest_collection_finish(session):
    # Hundreds of workers are forked from one server. Each would import every test module that registers a class.
    workers._PRELOADED += ["torch.distributed.fsdp", "transformers.modeling_utils", "tests.support"]
    if not torch.cuda.is_available():  # some of these ask for the GPU, after which a process can't fork
        modules = sorted({item.module.__name__ for item in session.items})
        workers._PRELOADED += [*IMPORTED_LATE, *registering_modules(), *modules]
    # The server takes its path from the environment.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(session.config.rootpath), os.getenv("PYTHONPATH")]))
    gc.freeze()  # the imported modules stay, and each full garbage collection would scan their million objects


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["ACCEL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("TUNE_BANK_PATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes compiles the package again
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_"))]:  # the suite may itself be a job
        del os.environ[name]


@pytest.fixture(autouse=True, scope="session")
def _fork_server(_own_cache):
    """It imports from its working directory first, so it must start before a test changes that."""
    workers.warm_up()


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
