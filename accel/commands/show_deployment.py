"""Show a pipeline's stages, memory, microbatches and schedule."""

import argparse

from accel.commands.arguments import positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a deployment, or the folder of a run that used one")
    parser.add_argument("batch_size", type=positive_int, metavar="BATCH_SIZE", help="rows in a step, over all replicas")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from accel.parallel.pipeline.plan.display import show_deployment

    show_deployment(arguments.file, arguments.batch_size, arguments.json)
