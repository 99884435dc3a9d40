"""Write a finished run's prediction for each record of a data file, as JSON Lines. The records need no labels."""

import argparse

from accel.commands.arguments import positive_int
from accel.commands.inference import add_run_and_data, warm_up_workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_and_data(parser)
    parser.add_argument("--output", required=True, metavar="FILE", help="gets a line for each record, in their order")
    parser.add_argument(
        "--batch-size", type=positive_int, metavar="N", help="rows in one pass (default: the run's, up to 16)"
    )


def run(arguments: argparse.Namespace) -> None:
    warm_up_workers(arguments)
    from accel.experiment.predict.writing import predict
    from accel.training.generation import DEFAULT_NEW_TOKENS

    predict(
        arguments.folder,
        arguments.data_path,
        arguments.output,
        arguments.overrides,
        max_new_tokens=arguments.max_new_tokens or DEFAULT_NEW_TOKENS,
        batch_size=arguments.batch_size,
        num_processes=arguments.num_processes,
        device=arguments.device,
        include_package=arguments.include_package,
    )
