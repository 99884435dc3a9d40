"""The `accel` command. Each subcommand parses, calls the library and prints; none imports torch to parse."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from accel import __version__
from accel.common.errors import EXIT_FAILURE, AccelError
from accel.common.streams import say, tolerant_streams

_COMMANDS = {
    "train": ["train"],
    "sweep": ["sweep"],
    "inference": ["evaluate", "predict"],
    "reports": ["preview", "compare", "list"],
    "checkpoints": ["consolidate", "inspect"],
    "layouts": ["verify", "check-accelerator", "partition", "show-deployment", "tune"],
    "cluster": ["launch", "job-script", "doctor"],
}
"""By module. A command NAME has the functions `add_NAME_arguments` and `run_NAME`, whose docstring is its help."""
_EXIT_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="accel", description="Train a PyTorch model on many processes, from a config."
    )
    parser.add_argument("--version", action="version", version=f"accel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module, names in _COMMANDS.items():
        for name in names:
            _add_command(commands, vars(import_module(f"accel.commands.{module}")), name)
    return parser


def _add_command(commands: Any, functions: dict[str, Any], name: str) -> None:
    identifier = name.replace("-", "_")
    run = functions[f"run_{identifier}"]
    summary = run.__doc__ or ""
    command = commands.add_parser(name, help=summary.partition("\n")[0], description=summary)
    functions[f"add_{identifier}_arguments"](command)
    command.add_argument(
        "--log-level",
        action="append",
        default=[],
        metavar="[LOGGER=]LEVEL",
        help="such as debug, or accel.data=warning",
    )
    command.set_defaults(run=run)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        with tolerant_streams(on_stdout_failure=_stop_printing):
            return _run(argv)
    except _NoOutput as failure:
        if not isinstance(failure.__cause__, BrokenPipeError):  # under `accel list | head`, the reader has enough
            say(f"Standard output can't be written: {failure}.")
        return EXIT_FAILURE


def _run(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and re.fullmatch(r"--local[-_]rank=\d+", words[0]):  # torch.distributed.launch puts this first
        del words[0]
    arguments = build_parser().parse_args(words or ["--help"])
    try:
        from accel.common.logs import configure_logging
        from accel.common.storage.files import reporting_full_disk

        configure_logging(arguments.log_level)
        with reporting_full_disk():
            return int(arguments.run(arguments) or 0)
    except AccelError as error:
        if not error.announced:
            say(str(error))
        elif argv is None:  # a rank of a failed job: an orderly exit could wait on the process group for ever
            with suppress(_NoOutput):
                sys.stdout.flush()
            os._exit(error.exit_status)
        return error.exit_status
    except KeyboardInterrupt:
        say("Interrupted.")
        return _EXIT_INTERRUPTED


class _NoOutput(BaseException):
    """The command's result can't be printed. Not an `Exception`, so that nothing on the way takes it for its own."""


def _stop_printing(error: OSError) -> None:
    raise _NoOutput(error.strerror) from error
