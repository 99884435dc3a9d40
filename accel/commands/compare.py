"""Show runs side by side: the config keys that differ, the metrics, and the loss curves."""

import argparse
import shutil
import sys

_WIDEST_PLOT = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--plot", metavar="FILE", help="draw the curves into this .png or .svg file")


def run(arguments: argparse.Namespace) -> None:
    from accel.experiment.compare.figure import write_figure
    from accel.experiment.compare.report import describe_runs
    from accel.experiment.compare.runs import read_runs

    runs = read_runs(arguments.folders)
    if arguments.plot is None:
        report = describe_runs(runs, plot_width=min(shutil.get_terminal_size().columns, _WIDEST_PLOT))
    else:
        write_figure(runs, arguments.plot)
        report = describe_runs(runs, plot_width=None)
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))
