"""Plan a pipeline for a number of processes, in this one, and save the deployment."""

import argparse
from pathlib import Path

from accel.commands.arguments import add_config_arguments, add_link_arguments, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=positive_int, required=True, metavar="N", help="the number of processes")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--estimate",
        action=argparse.BooleanOptionalAction,
        help="count operations and run nothing (default: above 1B parameters)",
    )
    add_link_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from accel.common import outputs
    from accel.common.plugins import import_plugins
    from accel.experiment.config import Config
    from accel.experiment.partition import partition
    from accel.parallel.pipeline.plan.display import show_deployment

    output = outputs.claim(arguments.output, outputs.DEPLOYMENT, [arguments.config])
    import_plugins(arguments.include_package)
    config = Config.load(arguments.config, arguments.overrides)
    deployment, rows = partition(
        config, arguments.world_size, arguments.estimate, arguments.bandwidth, arguments.latency
    )
    deployment.write(output)
    show_deployment(output, rows)
