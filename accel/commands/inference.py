"""What `evaluate` and `predict` share on the command line."""

import argparse

from accel.commands.arguments import add_config_arguments, positive_int


def add_run_and_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder")
    parser.add_argument("data_path", metavar="DATA_PATH", help="a file, a folder, a glob or a URL")
    parser.add_argument(
        "--max-new-tokens", type=positive_int, metavar="N", help="the most tokens of a generated answer (default: 128)"
    )
    parser.add_argument(
        "-n", "--num-processes", type=positive_int, metavar="N", help="on this machine (default: 1, or a launcher's)"
    )
    parser.add_argument("--device", default="auto", help="a device type (default: an accelerator, if there is one)")
    add_config_arguments(parser, with_path=False)


def warm_up_workers(arguments: argparse.Namespace) -> None:
    """If there will be workers, let their server import torch while this process does."""
    from accel.cluster.layout import detect_layout
    from accel.cluster.workers import warm_up

    if (arguments.num_processes or 1) > 1 and detect_layout() is None:
        warm_up()
