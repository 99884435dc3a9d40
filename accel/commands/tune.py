"""Find, on one device, where to split a run's gradients into all-reduces, and keep that in the tuning bank."""

import argparse

from accel.commands.arguments import add_config_arguments, add_link_arguments, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=positive_int, required=True, metavar="N", help="the number of processes")
    parser.add_argument("--force", action="store_true", help="tune again, although the bank has an entry")
    add_link_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from accel.common.plugins import import_plugins
    from accel.experiment.config import Config
    from accel.experiment.tune import describe_entry, tune

    import_plugins(arguments.include_package)
    config = Config.load(arguments.config, arguments.overrides)
    print(describe_entry(tune(config, arguments.world_size, arguments.force, arguments.bandwidth, arguments.latency)))
