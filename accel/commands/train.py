"""The `train` command, and its dry run."""

import argparse
import gc
import math
import os
import sys
from contextlib import suppress
from importlib import import_module

from accel.commands.arguments import (
    add_config_arguments,
    add_link_arguments,
    add_node_rank_argument,
    config_from,
    natural_int,
    positive_int,
)
from accel.common.errors import ConfigurationError
from accel.common.streams import tolerant_streams


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("-s", "--serialization-dir", required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("-r", "--recover", action="store_true", help="go on from the folder's last checkpoint, if any")
    parser.add_argument("-f", "--force", action="store_true", help="delete the run that the folder holds")
    parser.add_argument(
        "--from",
        dest="fork_from",
        metavar="RUN",
        help="fork: begin at RUN's newest checkpoint, or at one that you name, under this config. RUN stays as it is",
    )
    parser.add_argument(
        "--allow-changed-data",
        action="store_true",
        help="with --recover or --from, go on from the same place although a data file was corrected",
    )
    parser.add_argument(
        "--max-restarts",
        type=natural_int,
        default=0,
        metavar="N",
        help="when a worker is lost, start all again from the last checkpoint, up to N times",
    )
    parser.add_argument("--dry-run", action="store_true", help="check everything, print the plan, and write nothing")
    add_node_rank_argument(parser)
    parser.add_argument("--file-friendly-logging", action="store_true", help="plain lines, even on a terminal")
    parser.add_argument("--world-size", type=positive_int, metavar="N", help="with --dry-run, plan for N processes")
    parser.add_argument("--nodes", type=positive_int, metavar="N", help="with --world-size, on that many nodes")
    add_link_arguments(parser)


def run_train(arguments: argparse.Namespace) -> None:
    """Train a model from a config.

    Starts its own workers, unless torchrun, srun or mpirun already did.
    """
    if arguments.dry_run:
        _print_plan(arguments)
        return
    for name in ("world_size", "nodes", "bandwidth", "latency"):
        if getattr(arguments, name) is not None:
            raise ConfigurationError(
                f"--{name.replace('_', '-')} describes a cluster to --dry-run. A real run takes its processes from "
                "the config's `distributed` section or its launcher, and measures its link."
            )
    from accel.cluster.signals import SecondInterrupt, stop_requests

    if arguments.file_friendly_logging:
        os.environ["FILE_FRIENDLY_LOGGING"] = "true"
    # Signals are heard from before torch loads, so that an early one is not a plain kill.
    with stop_requests(SecondInterrupt.EXIT), tolerant_streams():
        _load_torch(will_train_here=not _warm_up_for_training(arguments))
        from accel.run.train import train

        train(
            arguments.config,
            arguments.serialization_dir,
            arguments.overrides,
            recover=arguments.recover,
            force=arguments.force,
            include_package=arguments.include_package,
            node_rank=arguments.node_rank,
            allow_changed_data=arguments.allow_changed_data,
            max_restarts=arguments.max_restarts,
            fork_from=arguments.fork_from,
        )


def _load_torch(will_train_here: bool) -> None:
    """Keep the garbage collector off torch's modules: scanning them again and again is a third of the start-up."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module("accel.run.train")
        if will_train_here:
            import_module("torch._dynamo")  # every optimizer needs it
        gc.freeze()
    finally:
        gc.enable()


def _warm_up_for_training(arguments: argparse.Namespace) -> bool:
    """If there will be workers, let their server import torch while this process does. Return whether there will."""
    from accel.cluster.layout import detect_layout
    from accel.cluster.workers import warm_up
    from accel.common.config.loading import load_config

    if arguments.max_restarts:
        warm_up()
        return True
    if not os.path.isfile(arguments.config) or detect_layout() is not None:
        return False
    config = load_config(arguments.config, arguments.overrides)
    with suppress(AttributeError, TypeError, ValueError):  # `train` reports a wrong section properly
        section = config.get("distributed") or {}
        processes = section.get("num_processes") or len(section.get("cuda_devices") or [])
        if max(int(processes), int(section.get("num_nodes") or 1)) > 1:
            warm_up()
            return True
    return False


def _print_plan(arguments: argparse.Namespace) -> None:
    from accel.cluster.layout import detect_layout
    from accel.run.dry_run import describe_plan
    from accel.run.forks import plan_fork

    config = config_from(arguments)
    cluster = config.parse().cluster
    layout = detect_layout()
    if layout:
        world_size = layout.world_size
        nodes = math.ceil(world_size / (layout.local_size or world_size))
    else:
        world_size = cluster.processes_per_node * cluster.num_nodes
        nodes = cluster.num_nodes
    if arguments.world_size:  # more ranks then mean more nodes of the same size
        nodes = math.ceil(arguments.world_size / math.ceil(world_size / nodes))
        world_size = arguments.world_size
    nodes = arguments.nodes or nodes
    if nodes > world_size:
        raise ConfigurationError(f"--nodes: {nodes} nodes need as many processes, and there are {world_size}.")
    fork = ""
    if arguments.fork_from is not None:
        config, fork = plan_fork(config, arguments.fork_from, arguments.serialization_dir, world_size)
    if not layout or layout.rank == 0:
        print(fork + describe_plan(config, world_size, nodes, arguments.bandwidth, arguments.latency))
