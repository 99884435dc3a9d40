"""Print a Slurm or PBS batch script that trains a config, and goes on after being pre-empted."""

import argparse
from pathlib import Path

from accel.commands.arguments import add_config_arguments, natural_int, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scheduler", choices=["slurm", "pbs"])
    add_config_arguments(parser)
    parser.add_argument("-s", "--serialization-dir", metavar="DIR", help="default: runs/ and the config's name")
    parser.add_argument("--nodes", type=positive_int, metavar="N", help="default: the config's num_nodes, or 1")
    parser.add_argument("--gpus-per-node", type=natural_int, default=0, metavar="N")
    parser.add_argument("--cpus-per-node", type=positive_int, metavar="N", help="default: one for each process")
    parser.add_argument(
        "--nproc-per-node", type=positive_int, metavar="N", help="default: the GPUs, or the config's num_processes"
    )
    parser.add_argument("--time", default="01:00:00", metavar="HH:MM:SS", help="the limit of one allocation")
    parser.add_argument("--job-name", metavar="NAME")
    parser.add_argument("--partition", "--queue", dest="queue", metavar="NAME")
    parser.add_argument("--account", metavar="NAME")
    parser.add_argument("--memory-per-node", "--mem", dest="memory", metavar="SIZE", help="such as 380GB")
    parser.add_argument("--project", metavar="NAME", help="PBS's -P")
    parser.add_argument("--site", choices=["gadi"], help="ask for resources as this PBS site wants")
    parser.add_argument("--storage", metavar="LIST", help="such as scratch/ab12+gdata/ab12; implies --site gadi")
    parser.add_argument("--max-restarts", type=natural_int, default=0, metavar="N", help="restarts after a failure")
    parser.add_argument(
        "--directive", action="append", default=[], metavar="TEXT", help="a further #SBATCH or #PBS line"
    )


def run(arguments: argparse.Namespace) -> None:
    from accel.cluster.job_script import Request, render
    from accel.cluster.settings import ClusterSettings
    from accel.common.blueprint import located
    from accel.common.config import load_config

    section = load_config(arguments.config, arguments.overrides).get("distributed")
    counts = ("num_nodes", "num_processes", "cuda_devices")
    given = section.items() if isinstance(section, dict) else []
    with located("distributed"):
        cluster = ClusterSettings.from_config({key: value for key, value in given if key in counts})
    name = Path(arguments.config).stem
    # With `=`, a value that starts with a dash is still a value.
    words = ["train", f"--serialization-dir={arguments.serialization_dir or f'runs/{name}'}", "--recover"]
    if arguments.overrides:
        words.append(f"--overrides={arguments.overrides}")
    words += [f"--include-package={package}" for package in arguments.include_package]
    processes = arguments.nproc_per_node or arguments.gpus_per_node or cluster.processes_per_node
    request = Request(
        words=[*words, f"./{arguments.config}" if arguments.config.startswith("-") else arguments.config],
        name=arguments.job_name or name,
        nodes=arguments.nodes or cluster.num_nodes,
        processes=processes,
        cpus=arguments.cpus_per_node,
        gpus=arguments.gpus_per_node,
        time=arguments.time,
        queue=arguments.queue,
        account=arguments.account,
        max_restarts=arguments.max_restarts,
        directives=arguments.directive,
        memory=arguments.memory,
        project=arguments.project,
        storage=arguments.storage,
        site=arguments.site,
    )
    print(render(arguments.scheduler, request), end="")
