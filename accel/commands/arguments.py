"""Arguments that several commands take."""

import argparse


def add_package_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--include-package",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first, for what it registers",
    )


def add_config_arguments(parser: argparse.ArgumentParser, with_path: bool = True) -> None:
    if with_path:
        parser.add_argument("config", metavar="CONFIG", help="a JSON or Jsonnet file")
    parser.add_argument("-o", "--overrides", metavar="JSONNET", help="""such as '{"trainer.optimizer.lr": 0.1}'""")
    add_package_argument(parser)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def natural_int(text: str) -> int:
    return 0 if text == "0" else positive_int(text)
