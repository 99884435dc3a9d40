"""List the registered names, with their options and defaults."""

import argparse

from accel.commands.arguments import add_package_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="such as accelerators, models, optimizers or trainer")
    parser.add_argument("--markdown", action="store_true", help="print the reference page of the config")
    add_package_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from accel.common.plugins import import_plugins
    from accel.experiment.reference import as_markdown, as_text

    import_plugins(arguments.include_package)
    print(as_markdown() if arguments.markdown else as_text(arguments.kind))
