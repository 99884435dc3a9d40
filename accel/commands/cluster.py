"""The commands for clusters: `launch`, `job-script` and `doctor`."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from accel.commands.arguments import (
    add_config_arguments,
    add_node_rank_argument,
    add_package_argument,
    config_from,
    natural_int,
    positive_int,
)
from accel.common.errors import ConfigurationError

if TYPE_CHECKING:
    from accel.cluster.job_script import Request
    from accel.run.job_size import Resources

logger = logging.getLogger(__name__)


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc-per-node", type=positive_int, metavar="N", help="default: one for each GPU, or else 1")
    parser.add_argument(
        "--max-restarts",
        type=natural_int,
        default=0,
        metavar="N",
        help="after a failure, go on from the last checkpoint",
    )
    parser.add_argument("--port", type=positive_int, help="where the nodes meet (default: a free one)")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="-- ARGS", help="the arguments of `accel`")


def run_launch(arguments: argparse.Namespace) -> int:
    """From a Slurm or PBS batch script, start an accel command on every node of the allocation.

    For example: accel launch --nproc-per-node 4 -- train config.jsonnet -s run --recover
    """
    from accel.cluster.launch import launch

    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise ConfigurationError("Nothing to launch. For example: accel launch -- train config.jsonnet -s run")
    return launch(words[words[0] == "accel" :], arguments.nproc_per_node, arguments.max_restarts, arguments.port)


def add_job_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scheduler", choices=["slurm", "pbs"])
    add_config_arguments(parser)
    parser.add_argument("-s", "--serialization-dir", metavar="DIR", help="default: runs/ and the config's name")
    parser.add_argument("--max-restarts", type=natural_int, default=0, metavar="N", help="restarts after a failure")
    add_job_arguments(parser)


def add_job_arguments(parser: "argparse._ActionsContainer") -> list[argparse.Action]:
    """Add the options that say what a job asks its scheduler for, and return them."""
    add = parser.add_argument
    return [
        add("--nodes", type=positive_int, metavar="N", help="default: the config's, or as planned"),
        add("--gpus-per-node", type=natural_int, metavar="N", help="default: one a process, if the job is for GPUs"),
        add("--gpu-memory", metavar="SIZE", help="of one GPU, such as 80GB, by which the job is sized"),
        add("--cpus-per-node", type=positive_int, metavar="N", help="default: one for each process"),
        add("--nproc-per-node", type=positive_int, metavar="N", help="default: the GPUs, the config's, or as planned"),
        add("--time", default="01:00:00", metavar="HH:MM:SS", help="the limit of one allocation"),
        add("--job-name", metavar="NAME"),
        add("--partition", "--queue", dest="queue", metavar="NAME"),
        add("--account", metavar="NAME"),
        add("--memory-per-node", "--mem", dest="memory", metavar="SIZE", help="such as 380GB; default: as planned"),
        add("--project", metavar="NAME", help="PBS's -P"),
        add("--site", choices=["gadi"], help="ask for resources as this PBS site wants"),
        add("--storage", metavar="LIST", help="such as scratch/ab12+gdata/ab12; implies --site gadi"),
        add("--directive", action="append", default=[], metavar="TEXT", help="a further #SBATCH or #PBS line"),
    ]


def run_job_script(arguments: argparse.Namespace) -> None:
    """Print a Slurm or PBS batch script that trains a config, and goes on after being pre-empted.

    The planner works out the nodes, the processes and the memory, where neither the options nor the config give them.
    """
    from accel.cluster.job_script import render

    folder = arguments.serialization_dir or f"runs/{Path(arguments.config).stem}"
    request = job_request(arguments, job_resources(arguments), f"--serialization-dir={folder}")
    print(render(arguments.scheduler, request), end="")


def job_request(arguments: argparse.Namespace, resources: "Resources", *options: str) -> "Request":
    """Describe a job that trains the config, with those further options of `accel train`."""
    from accel.cluster.job_script import Request

    processes = resources.processes or 1
    # With `=`, a value that starts with a dash is still a value.
    words = ["train", *options, "--recover"]
    words += [f"--overrides={override}" for override in arguments.overrides]
    words += [f"--include-package={package}" for package in arguments.include_package]
    return Request(
        words=[*words, f"./{arguments.config}" if arguments.config.startswith("-") else arguments.config],
        name=arguments.job_name or Path(arguments.config).stem,
        nodes=resources.nodes or 1,
        processes=processes,
        cpus=arguments.cpus_per_node,
        gpus=(arguments.gpus_per_node or processes) if resources.has_gpus else 0,
        time=arguments.time,
        queue=arguments.queue,
        account=arguments.account,
        max_restarts=arguments.max_restarts,
        directives=arguments.directive,
        memory=resources.memory,
        project=arguments.project,
        storage=arguments.storage,
        site=arguments.site,
        prediction=resources.prediction,
    )


def job_resources(arguments: argparse.Namespace) -> "Resources":
    """Take each size from the options, else from the config, and else from the planner."""
    from accel.cluster.job_script import parse_size
    from accel.cluster.placement import ClusterSettings
    from accel.common import devices
    from accel.common.config.blueprint import located
    from accel.common.config.loading import load_config
    from accel.run.job_size import DoesNotFit, Resources, size_job

    section = load_config(arguments.config, arguments.overrides).get("distributed")
    section = section if isinstance(section, dict) else {}
    stated = {key: section[key] for key in ("num_nodes", "num_processes", "cuda_devices", "device") if key in section}
    with located("distributed"):
        cluster = ClusterSettings.from_config(stated)
    names_gpus = cluster.device == devices.GPU.type or max(cluster.cuda_devices or [-1]) >= 0
    gpus = arguments.gpus_per_node
    given = Resources(
        nodes=arguments.nodes or stated.get("num_nodes"),
        processes=arguments.nproc_per_node or gpus or cluster.num_processes or len(cluster.cuda_devices or []) or None,
        memory=parse_size("--memory-per-node", arguments.memory),
        has_gpus=bool(names_gpus or arguments.gpu_memory) if gpus is None else gpus > 0,
        gpu_memory=parse_size("--gpu-memory", arguments.gpu_memory),
    )
    if given.nodes and given.processes and given.memory and not given.gpu_memory:
        return given
    try:
        return size_job(config_from(arguments), given)
    except ConfigurationError as error:
        # The data or the model may be there only when the job starts.
        if given.gpu_memory or isinstance(error, DoesNotFit):
            raise
        logger.warning("The job can't be planned here, so it asks only for what is given. %s", error)
        return given


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibrate", action="store_true", help="measure the link, and keep it in the bank for `accel tune`"
    )
    parser.add_argument("--num-processes", type=positive_int, metavar="N", help="without a launcher, start this many")
    parser.add_argument("--num-nodes", type=positive_int, default=1, metavar="N")
    add_node_rank_argument(parser)
    parser.add_argument("--device", default="auto", help="a device type")
    parser.add_argument("--backend", default="auto", help="torch's communication backend")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS")
    add_package_argument(parser)


def run_doctor(arguments: argparse.Namespace) -> None:
    """Show the launcher, ranks and devices that are detected, and time a collective.

    Start it as you would start training: alone, under torchrun, srun or mpirun, or with `accel launch`.
    """
    from accel.cluster.placement import ClusterSettings
    from accel.cluster.start import run_job
    from accel.common.config.registrable import import_plugins
    from accel.tools.doctor import examine

    import_plugins(arguments.include_package)
    keys = ("num_processes", "num_nodes", "device", "backend", "timeout")
    settings = ClusterSettings.from_config({key: getattr(arguments, key) for key in keys})
    if report := run_job(partial(examine, arguments.calibrate), settings, arguments.node_rank, "doctor")[0]:
        print(report)
