"""The `sweep` command."""

import argparse
import json
import logging
import shutil
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from accel.commands.arguments import add_config_arguments, natural_int
from accel.commands.cluster import add_job_arguments, job_request, job_resources
from accel.common.errors import EXIT_BAD_INPUT, EXIT_FAILURE, EXIT_PREEMPTED, ConfigurationError
from accel.common.streams import say, tolerant_streams

if TYPE_CHECKING:
    from accel.run.job_size import Resources
    from accel.tools.sweep.run import Member, Sweep

logger = logging.getLogger(__name__)

_NARROWEST_TABLE = 120
_COST_NOTHING = ("optimizer.lr", "optimizer.weight_decay", "learning_rate_scheduler", "num_epochs", "max_steps")
"""Keys of the trainer that don't change a job's size."""


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("grid", nargs="+", metavar="KEY=A,B", help="a key of the config, and the values to try")
    parser.add_argument("-s", "--serialization-dir", required=True, metavar="DIR", help="the folder for the runs")
    parser.add_argument(
        "--max-restarts", type=natural_int, default=0, metavar="N", help="restarts of a run that loses a worker"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--report", action="store_true", help="train nothing: check the grid, and show the table")
    instead.add_argument(
        "--job-script",
        dest="scheduler",
        choices=["slurm", "pbs"],
        help="train nothing: print a job array for the runs that are left",
    )
    options = add_job_arguments(parser.add_argument_group("with --job-script, what each run asks for"))
    parser.set_defaults(job_options=options)


def run_sweep(arguments: argparse.Namespace) -> int:
    """Train a run for each point of a grid, and show the mean and the spread over seeds.

    For example: accel sweep config.jsonnet -s runs/rates trainer.optimizer.lr=1e-4,3e-4 random_seed=1,2.
    Run again, it does only what is left.
    """
    from accel.cluster.signals import SecondInterrupt, stop_requests

    for option in [] if arguments.scheduler else arguments.job_options:
        if getattr(arguments, option.dest) != option.default:
            raise ConfigurationError(f"{option.option_strings[0]} describes a job, so it needs --job-script.")
    if arguments.scheduler:
        _print_job_array(arguments, _open_sweep(arguments))
        return 0
    if arguments.report:
        sweep = _open_sweep(arguments)
        _report(sweep, to_file=sweep.table_path.exists())
        return 0
    with stop_requests(SecondInterrupt.EXIT), tolerant_streams():
        _warm_up(arguments)
        sweep = _open_sweep(arguments)
        sweep.run(arguments.max_restarts)
        _report(sweep, to_file=True)
    return _exit_status(sweep)


def _warm_up(arguments: argparse.Namespace) -> None:
    """Have the fork server import what every run needs, once, while this process checks the configs."""
    from accel.cluster.workers import warm_up
    from accel.common.config.loading import load_config

    uses_transformers = "huggingface" in json.dumps(
        [load_config(arguments.config, arguments.overrides), arguments.grid]
    )
    warm_up(*["transformers.modeling_utils"] * uses_transformers)


def _open_sweep(arguments: argparse.Namespace) -> "Sweep":
    from accel.common.config.registrable import import_plugins
    from accel.tools.sweep.grid import read_grid
    from accel.tools.sweep.run import Sweep

    import_plugins(arguments.include_package)
    return Sweep(read_grid(arguments.config, arguments.grid, arguments.overrides), arguments.serialization_dir)


def _report(sweep: "Sweep", to_file: bool) -> None:
    table = sweep.table()
    text = table.as_text(max(shutil.get_terminal_size().columns, _NARROWEST_TABLE))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if to_file:
        sweep.write(table)


def _exit_status(sweep: "Sweep") -> int:
    states = [member.state for member in sweep.members]
    failed = states.count("failed")
    left = len(states) - failed - states.count("finished")
    if failed:
        say(f"{failed} of {len(states)} runs failed. The same command tries them again.")
    if left:
        say(f"{left} of {len(states)} runs have not finished. The same command goes on with them.")
        return EXIT_PREEMPTED
    if all(isinstance(member.error, ConfigurationError) for member in sweep.members):
        return EXIT_BAD_INPUT
    return EXIT_FAILURE if failed else 0


def _print_job_array(arguments: argparse.Namespace, sweep: "Sweep") -> None:
    from accel.cluster.job_script import render

    left = [member for member in sweep.members if member.is_left]
    if not left:
        raise ConfigurationError(f"{sweep.path}: no run is left to submit. For the table, pass --report.")
    resources = _largest_resources(arguments, left)
    tasks = [
        [f"--serialization-dir={member.folder.path}", *(f"--overrides={each}" for each in member.point.overrides)]
        for member in left
    ]
    request = replace(job_request(arguments, resources), tasks=tasks)
    script = render(arguments.scheduler, request)
    sweep.begin(request.nodes * request.processes)
    print(script, end="")
    logger.info("The script has %d of the %d runs. For their table, pass --report.", len(left), len(sweep.members))


def _largest_resources(arguments: argparse.Namespace, members: "list[Member]") -> "Resources":
    """All tasks of an array get the same resources. Plan for each setting that may need its own, and take the most."""
    from accel.tools.sweep.grid import SEED_KEYS

    clusters = [member.point.experiment.cluster for member in members]
    if len({(cluster.num_nodes, cluster.processes_per_node, cluster.device) for cluster in clusters}) > 1:
        raise ConfigurationError(
            "The points differ in their nodes, processes or device, and the tasks of a job array can't. "
            "Write a script for each of those values, with the same -s."
        )
    cost_nothing = (*SEED_KEYS, *(f"trainer.{key}" for key in _COST_NOTHING))
    by_cost = {
        tuple(each for each in member.point.overrides if not each.startswith(cost_nothing)): member.point.overrides
        for member in members
    }
    variants = [vars(arguments) | {"overrides": [*arguments.overrides, *own]} for own in by_cost.values()]
    plans = [job_resources(argparse.Namespace(**variant)) for variant in variants]
    largest = max(plans, key=lambda plan: ((plan.nodes or 1) * (plan.processes or 1), plan.memory or 0))
    return replace(largest, memory=max(plan.memory or 0 for plan in plans) or None)
