"""The commands that check or plan a layout: `verify`, `check-accelerator`, `partition`, `show-deployment`, `tune`."""

import argparse
from pathlib import Path

from accel.commands.arguments import (
    add_config_arguments,
    add_link_arguments,
    add_node_rank_argument,
    add_package_argument,
    config_from,
    positive_int,
)


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--steps", type=positive_int, metavar="N", help="how many to compare; 3 by default")
    parser.add_argument(
        "--against",
        choices=("auto", "one-process", "layout"),
        default="auto",
        help="auto takes one process if that has room for the model, and else another layout",
    )
    add_node_rank_argument(parser)


def run_verify(arguments: argparse.Namespace) -> int:
    """Check that a config's layout computes what one process would, on its own model and data.

    Takes a few steps on both, and writes nothing. Exits with 0 if they are equal. If not, it names the first parameter
    that differs and the likely cause, and exits with 1.
    """
    from accel.common.errors import EXIT_FAILURE
    from accel.tools.verify.run import DEFAULT_STEPS, verify

    verification = verify(
        arguments.config,
        arguments.overrides,
        steps=arguments.steps or DEFAULT_STEPS,
        against=arguments.against,
        include_package=arguments.include_package,
        node_rank=arguments.node_rank,
        show=True,
    )
    return 0 if verification else EXIT_FAILURE


def add_check_accelerator_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", help="a registered name, or a config such as '{type: \"pipeline\", num_stages: 3}'"
    )
    parser.add_argument("--num-processes", type=positive_int, default=3, metavar="N")
    parser.add_argument("--device", default="auto", help="a device type")
    parser.add_argument("--backend", default="auto", help="torch's communication backend")
    parser.add_argument("--only", action="append", metavar="CHECK", help="run just this check")
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="how long a rank waits for the others"
    )
    add_package_argument(parser)


def run_check_accelerator(arguments: argparse.Namespace) -> int:
    """Hold a backend to the conformance suite, and print what holds."""
    from accel.cluster.layout import is_first_rank
    from accel.common.config.jsonnet import evaluate
    from accel.common.config.registrable import import_plugins
    from accel.testing import check_accelerator

    import_plugins(arguments.include_package)
    config = evaluate(arguments.name, "NAME", Path.cwd()) if arguments.name.lstrip().startswith("{") else arguments.name
    options = {name: getattr(arguments, name) for name in ("device", "backend", "only", "timeout")}
    report = check_accelerator(config, arguments.num_processes, raise_on_failure=False, **options)
    if is_first_rank():
        print(report)
    return 0 if report else 1


def add_partition_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=positive_int, required=True, metavar="N", help="the number of processes")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--estimate",
        action=argparse.BooleanOptionalAction,
        help="take typical rates for the device, and don't time it",
    )
    add_link_arguments(parser)


def run_partition(arguments: argparse.Namespace) -> None:
    """Plan a pipeline for a number of processes, in this one, and save the deployment."""
    from accel.common.storage import outputs
    from accel.planning.deployment import show_deployment
    from accel.run.partition import partition

    output = outputs.claim(arguments.output, outputs.DEPLOYMENT, [arguments.config])
    config = config_from(arguments)
    deployment, rows = partition(
        config, arguments.world_size, arguments.estimate, arguments.bandwidth, arguments.latency
    )
    deployment.write(output)
    show_deployment(output, rows)


def add_show_deployment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a deployment, or the folder of a run that used one")
    parser.add_argument("batch_size", type=positive_int, metavar="BATCH_SIZE", help="rows in a step, over all replicas")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_show_deployment(arguments: argparse.Namespace) -> None:
    """Show a pipeline's stages, memory, microbatches and schedule."""
    from accel.planning.deployment import show_deployment

    show_deployment(arguments.file, arguments.batch_size, arguments.json)


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=positive_int, required=True, metavar="N", help="the number of processes")
    parser.add_argument("--force", action="store_true", help="tune again, although the bank has an entry")
    add_link_arguments(parser)


def run_tune(arguments: argparse.Namespace) -> None:
    """Find, on one device, where to split a run's gradients into all-reduces, and keep that in the tuning bank."""
    from accel.run.tune import describe_entry, tune

    config = config_from(arguments)
    print(describe_entry(tune(config, arguments.world_size, arguments.force, arguments.bandwidth, arguments.latency)))
