"""Show the launcher, ranks and devices that are detected, and time a collective.

Start it as you would start training: alone, under torchrun, srun or mpirun, or with `accel launch`.
"""

import argparse

from accel.commands.arguments import add_package_argument, natural_int, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibrate", action="store_true", help="measure the link, and keep it in the bank for `accel tune`"
    )
    parser.add_argument("--num-processes", type=positive_int, metavar="N", help="without a launcher, start this many")
    parser.add_argument("--num-nodes", type=positive_int, default=1, metavar="N")
    parser.add_argument("--node-rank", type=natural_int, default=0, metavar="N")
    parser.add_argument("--device", default="auto", help="a device type")
    parser.add_argument("--backend", default="auto", help="torch's communication backend")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS")
    add_package_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from functools import partial

    from accel.cluster.settings import ClusterSettings
    from accel.cluster.start import run_job
    from accel.common.plugins import import_plugins
    from accel.experiment.doctor import examine

    import_plugins(arguments.include_package)
    keys = ("num_processes", "num_nodes", "device", "backend", "timeout")
    settings = ClusterSettings.from_config({key: getattr(arguments, key) for key in keys})
    if report := run_job(partial(examine, arguments.calibrate), settings, arguments.node_rank, "doctor")[0]:
        print(report)
