"""Hold a backend to the conformance suite, and print what holds."""

import argparse
from pathlib import Path

from accel.commands.arguments import add_package_argument, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> int:
    from accel.cluster.layout import detect_layout
    from accel.common.config import evaluate
    from accel.common.plugins import import_plugins
    from accel.testing import check_accelerator

    import_plugins(arguments.include_package)
    config = evaluate(arguments.name, "NAME", Path.cwd()) if arguments.name.lstrip().startswith("{") else arguments.name
    options = {name: getattr(arguments, name) for name in ("device", "backend", "only", "timeout")}
    report = check_accelerator(config, arguments.num_processes, raise_on_failure=False, **options)
    if not (layout := detect_layout()) or layout.rank == 0:
        print(report)
    return 0 if report else 1
