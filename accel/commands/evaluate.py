"""Print the metrics of a finished run's best weights on a data file, as JSON."""

import argparse
from pathlib import Path

from accel.commands.arguments import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder")
    parser.add_argument("data_path", metavar="DATA_PATH")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the JSON here too")
    parser.add_argument("--device", default="auto", help="a device type (default: an accelerator, if there is one)")
    add_config_arguments(parser, with_path=False)


def run(arguments: argparse.Namespace) -> None:
    from accel.common import outputs
    from accel.common.files import to_json
    from accel.common.plugins import import_plugins
    from accel.experiment.evaluation import evaluate

    output = arguments.output and outputs.claim(arguments.output, outputs.METRICS, [arguments.data_path])
    import_plugins(arguments.include_package)
    metrics = evaluate(arguments.folder, arguments.data_path, arguments.overrides, arguments.device)
    try:
        if output:
            outputs.write_metrics(output, metrics)
    finally:  # either may fail, and the other still gives the result
        print(to_json(metrics, indent=2))
