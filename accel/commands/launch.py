"""From a Slurm or PBS batch script, start an accel command on every node of the allocation.

For example: accel launch --nproc-per-node 4 -- train config.jsonnet -s run --recover
"""

import argparse

from accel.commands.arguments import natural_int, positive_int
from accel.common.errors import ConfigurationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> int:
    from accel.cluster.launch import launch

    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise ConfigurationError("Nothing to launch. For example: accel launch -- train config.jsonnet -s run")
    return launch(words[words[0] == "accel" :], arguments.nproc_per_node, arguments.max_restarts, arguments.port)
