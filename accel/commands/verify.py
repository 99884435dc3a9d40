"""Check that a config's layout computes what one process would, on its own model and data.

Takes a few steps on both, and writes nothing. Exits with 0 if they are equal. If not, it names the first parameter
that differs and the likely cause, and exits with 1.
"""

import argparse

from accel.commands.arguments import add_config_arguments, natural_int, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--steps", type=positive_int, metavar="N", help="how many to compare; 3 by default")
    parser.add_argument(
        "--against",
        choices=("auto", "one-process", "layout"),
        default="auto",
        help="auto takes one process if that has room for the model, and else another layout",
    )
    parser.add_argument(
        "--node-rank", type=natural_int, default=0, metavar="N", help="which of distributed.num_nodes this is"
    )


def run(arguments: argparse.Namespace) -> int:
    from accel.common.errors import EXIT_FAILURE
    from accel.experiment.verify.run import DEFAULT_STEPS, verify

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
